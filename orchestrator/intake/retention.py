"""Checks how long a request wants its blocks kept."""

from itertools import pairwise

from baton.errors import InvalidRequestError
from baton.request import MAX_RETENTION_PRIORITY, Retention
from orchestrator.intake.limits import require_duration, require_range

MAX_RETENTION_RANGES = 256
MAX_POSITION = 2**31 - 1


def check_retention(retention: Retention) -> None:
    if len(retention.ranges) > MAX_RETENTION_RANGES:
        raise InvalidRequestError(f"retention.ranges may have at most {MAX_RETENTION_RANGES} entries")
    for index, each in enumerate(retention.ranges):
        name = f"retention.ranges[{index}]"
        require_range(f"{name}.start", each.start, 0, MAX_POSITION)
        require_range(f"{name}.end", each.end, each.start + 1, MAX_POSITION)
        _check_wish(f"{name}.", each.priority, each.duration_ms)
    in_order = sorted(enumerate(retention.ranges), key=lambda pair: pair[1].start)
    for (index, each), (next_index, following) in pairwise(in_order):
        if each.end is None or each.end > following.start:
            raise InvalidRequestError(
                f"retention.ranges[{index}] and retention.ranges[{next_index}] overlap at token {following.start}"
            )
    if retention.generated_priority is not None:
        _check_wish("retention.generated_", retention.generated_priority, retention.generated_duration_ms)
    elif retention.generated_duration_ms is not None:
        raise InvalidRequestError("retention.generated_duration_ms needs generated_priority")


def _check_wish(prefix: str, priority: int, duration_ms: float | None) -> None:
    require_range(f"{prefix}priority", priority, 0, MAX_RETENTION_PRIORITY)
    require_duration(f"{prefix}duration_ms", duration_ms)
