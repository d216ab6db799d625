"""Narrows a schema's limits on a number, so that they hold after it is rounded to a double."""

import math
from decimal import Decimal
from typing import Any

from orchestrator.inputs.structured_outputs.schema_errors import SchemaError

MAX_EXACT_INTEGER = 2**53 - 1  # llguidance too reads every number as a double
_EXACT_DIGITS = 15  # the decimal digits that survive rounding to a double
# For each bound, this is the sign of a step from it into the allowed range.
_INWARDS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}


def narrow_number_limits(limits: dict[str, Any], is_integer: bool) -> dict[str, Any]:
    """Returns the bounds and `multipleOf` that llguidance should enforce for these limits."""
    narrowed: dict[str, Any] = {}
    for keyword, inwards in _INWARDS.items():
        if keyword not in limits:
            continue
        if limits[keyword] * inwards > MAX_EXACT_INTEGER:
            raise SchemaError(
                f"`{keyword}` leaves only numbers beyond 2^53, which cannot be enforced; "
                "use a string"
            )
        narrowed[keyword] = max(-MAX_EXACT_INTEGER, min(limits[keyword], MAX_EXACT_INTEGER))
    for keyword in ("exclusiveMinimum", "exclusiveMaximum"):
        inwards = _INWARDS[keyword]
        # On the side towards zero, llguidance lets the bound itself through if the other bound has
        # the same whole part.
        if not is_integer and keyword in narrowed and narrowed[keyword] * inwards >= 0:
            bound = _just_inside(narrowed, keyword)
            del narrowed[keyword]
            tighter = max if inwards > 0 else min
            narrowed[_inclusive(keyword)] = tighter(bound, narrowed.get(_inclusive(keyword), bound))
    if "multipleOf" in limits:
        step = Decimal(str(limits["multipleOf"])).normalize()
        num_decimals = len(f"{step:f}".partition(".")[2])
        if not 0 < step < 10**9 or num_decimals > 9 or step.scaleb(num_decimals) >= 10**9:
            raise SchemaError("`multipleOf` must be more than 0, and have at most 9 digits")
        narrowed["multipleOf"] = limits["multipleOf"]
        if num_decimals and not is_integer:
            largest = 10 ** (_EXACT_DIGITS - num_decimals)
            narrowed["minimum"] = max(narrowed.get("minimum", -math.inf), -largest)
            narrowed["maximum"] = min(narrowed.get("maximum", math.inf), largest)
        return narrowed
    exclusive = [keyword for keyword in narrowed if keyword.startswith("exclusive")]
    if exclusive and not is_integer:
        # 0.99999999999999999 is read as 1, so the bounds move inwards. But llguidance would not
        # count 0.9 as at most 0.999, so short numbers are a case of their own.
        inside = {_inclusive(keyword): _just_inside(narrowed, keyword) for keyword in exclusive}
        is_large = any(abs(narrowed[keyword]) >= 1e9 for keyword in exclusive)
        narrowed["anyOf"] = [inside, {"multipleOf": 1 if is_large else 1e-6}]
    return narrowed


def _inclusive(keyword: str) -> str:
    """Returns the inclusive keyword for an exclusive one: `minimum` for `exclusiveMinimum`."""
    return keyword.removeprefix("exclusive").lower()


def _just_inside(limits: dict[str, Any], keyword: str) -> float:
    """Returns the number just inside an exclusive bound, by one in its last exact digit."""
    bound = Decimal(str(limits[keyword]))
    last_place = bound.adjusted() + 1 - _EXACT_DIGITS if bound else -2 * _EXACT_DIGITS
    return float(bound + Decimal(_INWARDS[keyword]).scaleb(last_place))
