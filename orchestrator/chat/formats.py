"""The ways in which models write tool calls and reasoning."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

THINK_OPENING, THINK_CLOSING = "<think>", "</think>"
PYTHON_TAG = "<|python_tag|>"


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """A call is a JSON object. Between tags it may stand anywhere; without them it has to begin the answer."""

    arguments_key: str
    separator: str  # between two calls
    opening: str = ""
    closing: str = ""

    def head(self, name: str) -> str:
        """A call's object, up to its arguments."""
        return f'{{"name": {json.dumps(name)}, "{self.arguments_key}": '

    def write(self, name: str, arguments: Any) -> str:
        call = self.head(name) + json.dumps(arguments, ensure_ascii=False) + "}"
        return f"{self.opening}\n{call}\n{self.closing}" if self.opening else call

    def grammar(self, argument_rules: Mapping[str, str], may_repeat: bool, added_token_ids: Mapping[str, int]) -> str:
        """Allows what `write` gives. `argument_rules` has the body of a Lark rule for each function's name."""

        def tag(text: str) -> str:  # llguidance never matches an added token by its spelling
            return f"<[{added_token_ids[text]}]>" if text in added_token_ids else json.dumps(text)

        call = rf'{tag(self.opening)} "\n" object "\n" {tag(self.closing)}' if self.opening else "object"
        objects = (f'{json.dumps(self.head(name))} arguments_{at} "}}"' for at, name in enumerate(argument_rules))
        rules = [
            f"start: call ({json.dumps(self.separator)} call)*" if may_repeat else "start: call",
            f"call: {call}",
            f"object: {' | '.join(objects)}",
            *(f"arguments_{at}: {rule}" for at, rule in enumerate(argument_rules.values())),
        ]
        return "\n".join(rules)


HERMES = CallFormat(arguments_key="arguments", separator="\n", opening="<tool_call>", closing="</tool_call>")
LLAMA3 = CallFormat(arguments_key="parameters", separator="; ")
CALL_FORMATS = {"hermes": HERMES, "llama3": LLAMA3}

# An answer's text must show these. PYTHON_TAG is optional, so it is no loss where it is dropped as a special token.
TAGS = frozenset({HERMES.opening, HERMES.closing, THINK_OPENING, THINK_CLOSING})
