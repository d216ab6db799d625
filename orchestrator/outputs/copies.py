"""Makes Result objects cheaply, since every streamed token needs one."""

from typing import Any

from baton.response import Result

# Its copies share its empty lists. That is safe, since a result leaves the orchestrator only as
# protobuf or JSON.
BLANK_RESULT = Result(output_token_ids=[[]], text="", is_final=False)


def copy_with(original: Result, **changes: Any) -> Result:
    """Does what `dataclasses.replace` does, several times as fast as even Result's constructor."""
    copy = object.__new__(Result)
    object.__setattr__(copy, "__dict__", original.__dict__ | changes)
    return copy
