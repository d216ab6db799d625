"""Generates varied pydantic models from a seed, and validates outputs against their schemas.

benchmarks.schemas and the tests of structured outputs use it. The types are pydantic's documented
ones, weighted roughly as applications use them. Some ask more of a value than their schema says.
"""

import datetime
import enum
import ipaddress
import json
import random
import re
import uuid
from collections import deque
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Optional, Union
from zoneinfo import ZoneInfo

import jsonschema
import pydantic
from pydantic import BaseModel, ConfigDict, Field, create_model

_WORDS = (
    "name city price tags owner status count notes start end "
    "kind size rank email lane team score level code url"
)
_FIELD_NAMES = _WORDS.split()
_LABELS = [
    "red",
    "green",
    "grey",
    "blue",
    "low",
    "lower",
    "high",
    "open",
    "closed",
    "n/a",
    "déjà vu",
    "接力",
    'say "hi"',
]
_PATTERNS: list[Any] = [
    r"^[A-Z]{2}-\d{4}$",
    r"^\+?[1-9]\d{6,14}$",
    r"^[a-z0-9]+(?:-[a-z0-9]+)*$",
    r"^#[0-9a-fA-F]{6}$",
    r"^\w+@\w+\.\w{2,3}$",
    r"(?i)^(yes|no|maybe)$",
    r"^v\d+\.\d+(\.\d+)?",
    r"^\S+$",
    r"^[^\d\s]{2,8}$",
    r"\bTODO\b",
    re.compile(r"^(?=.*[A-Z])(?=.*\d)[A-Za-z\d]{8,16}$"),
    re.compile(r"^(?!000|666)\d{3}-(?!00)\d{2}$"),
    re.compile(r"^(?!-)[a-z-]{1,12}(?<!-)$"),
]
_COMMON_TYPES = [str, str, str, int, int, float, bool, datetime.date, datetime.datetime]
_RARE_TYPES = [
    datetime.time,
    datetime.timedelta,
    pydantic.AwareDatetime,
    uuid.UUID,
    pydantic.UUID4,
    pydantic.UUID1,
    Decimal,
    Path,
    bytes,
    Any,
    None,
    Fraction,
    ZoneInfo,
    re.Pattern,
    pydantic.SecretStr,
    pydantic.Base64Bytes,
    pydantic.HttpUrl,
    pydantic.AnyUrl,
    pydantic.PositiveInt,
    pydantic.NegativeFloat,
    pydantic.NonNegativeFloat,
    pydantic.StrictInt,
    pydantic.JsonValue,
    pydantic.IPvAnyAddress,
    pydantic.IPvAnyNetwork,
    ipaddress.IPv4Address,
    ipaddress.IPv6Address,
    ipaddress.IPv4Network,
    ipaddress.IPv6Interface,
    pydantic.Json[list[int]],
    Annotated[str, Field(pattern=re.compile(r"^(\w)\w*\1$"))],
]


class Verdict(NamedTuple):
    """The result of validating one output.

    "Valid for the schema only" means that pydantic refused it for a rule that the schema lacks.
    """

    kind: Literal["Valid", "Valid for the schema only", "Invalid"]
    cause: str = ""


def random_model(seed: int) -> type[BaseModel]:
    """Returns a random pydantic model, which is always the same for one seed."""
    return _ModelGenerator(seed).model(depth=0)


def validate_output(
    text: str, schema: dict[str, Any], model: type[BaseModel] | None = None
) -> Verdict:
    """Validates an output with jsonschema, and with the schema's pydantic model if there is one."""
    dialect = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    validator = jsonschema.validators.extend(
        dialect, {"multipleOf": _check_multiple_of, "propertyNames": _check_property_names}
    )
    try:
        validator(schema, format_checker=dialect.FORMAT_CHECKER).validate(json.loads(text))
        if model:
            model.model_validate_json(text)
    except pydantic.ValidationError as error:
        # A union reports an error for each case, so one excusable error excuses its whole field.
        excused = {
            detail["loc"][:1]
            for detail in error.errors()
            if _is_beyond_schema(detail["type"], detail["loc"])
        }
        is_beyond_schema = all(detail["loc"][:1] in excused for detail in error.errors())
        return Verdict("Valid for the schema only" if is_beyond_schema else "Invalid", str(error))
    except (jsonschema.ValidationError, json.JSONDecodeError) as error:
        return Verdict("Invalid", str(error))
    return Verdict("Valid")


def _is_beyond_schema(error_type: str, location: tuple[int | str, ...]) -> bool:
    """Returns whether a pydantic error is for a rule that the model's schema does not state.

    pydantic's schema for a Decimal is that of `float | str`, and its schema for `dict[int, X]` is
    that of `dict[str, X]`.
    """
    return error_type == "decimal_parsing" or (
        error_type == "int_parsing" and location[-1:] == ("[key]",)
    )


def _check_multiple_of(validator: Any, step: float, value: Any, schema: Any) -> list[Any]:
    """Checks the `multipleOf` keyword in exact arithmetic.

    jsonschema's own check divides floats, and so finds that 0.07 is no multiple of 0.01.
    """
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        return [jsonschema.ValidationError(f"{value} is not a multiple of {step}")]
    return []


def _check_property_names(validator: Any, names: Any, value: Any, schema: Any) -> Iterator[Any]:
    """Checks the `propertyNames` keyword, and lets a key such as "1" pass as the number 1.

    pydantic describes the keys of `dict[IntEnum, X]` as numbers, which no JSON key is, and reads
    "1" as the key 1.
    """
    if not validator.is_type(value, "object"):
        return
    for key in value:
        errors = list(validator.descend(key, names))
        if errors and re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?", key):
            errors = list(validator.descend(json.loads(key), names))
        yield from errors


class _ModelGenerator:
    """A seeded generator of pydantic models. Most methods return a random type of one kind.

    Every choice comes from one random stream, so reordering any two changes the seed's model.
    """

    def __init__(self, seed: int) -> None:
        self._rng = random.Random(seed)
        self._num_classes = 0

    def model(
        self, depth: int, fields: dict[str, Any] | None = None, is_frozen: bool = False
    ) -> Any:
        """Returns a model with `fields` and random others. A frozen model can be a set's item."""
        name = self._class_name("Model")
        fields = dict(fields or {})
        for field_name in self._rng.sample(_FIELD_NAMES, self._rng.randint(1, 3 if depth else 6)):
            annotation = self._scalar() if is_frozen else self._type(depth)
            fields[field_name] = self._field(annotation, field_name)
        if not is_frozen and self._rng.random() < 0.12:
            fields["children"] = (self._rng.choice([list[name], Optional[name]]), None)  # type: ignore[valid-type]  # noqa: UP045
        config = ConfigDict(
            extra=self._rng.choice(["ignore", "ignore", "forbid", "allow"]), frozen=is_frozen
        )
        return create_model(name, __config__=config, **fields)

    def _class_name(self, kind: str) -> str:
        self._num_classes += 1
        return f"{kind}{self._num_classes}"

    def _field(self, annotation: Any, name: str) -> tuple[Any, Any]:
        options: dict[str, Any] = {}
        if self._rng.random() < 0.3:
            options["description"] = f"The {name}."
        if self._rng.random() < 0.1:
            options["alias"] = f"{name}-{self._rng.choice(['id', 'é', '$ref'])}"
        if self._rng.random() < 0.25:
            return _union(annotation, None), Field(None, **options)
        return annotation, Field(**options)

    def _type(self, depth: int) -> Any:
        if depth >= 3 or self._rng.random() < 0.45 + 0.15 * depth:
            return self._scalar()
        makers = [
            self._list,
            self._list,
            self._set,
            self._dict,
            self._tuple,
            self._plain_union,
            self._tagged_union,
        ]
        return self._rng.choice([*makers, self.model, self.model])(depth + 1)

    def _scalar(self) -> Any:
        kind = self._rng.random()
        if kind < 0.4:
            return self._rng.choice(_COMMON_TYPES)
        if kind < 0.58:
            return self._rng.choice(_RARE_TYPES)
        return self._rng.choice([self._string, self._number, self._enum, self._literal])()

    def _string(self) -> Any:
        if self._rng.random() < 0.5:
            return Annotated[str, Field(pattern=self._rng.choice(_PATTERNS))]
        min_length = self._rng.randint(0, 3)
        max_length = self._rng.choice([5, 40, 500])
        return Annotated[str, Field(min_length=min_length, max_length=max_length)]

    def _number(self) -> Any:
        kind = self._rng.choice([int, int, float, float, Decimal])
        low = self._rng.choice([-273, -1, 0, 0, 1, 18] if kind is int else [-90, -0.5, 0, 0, 0.25])
        limits: dict[str, Any] = {self._rng.choice(["ge", "gt"]): low}
        if self._rng.random() < 0.7:
            limits[self._rng.choice(["le", "lt"])] = low + self._rng.choice([12, 100, 65535])
            if self._rng.random() < 0.3:
                limits["multiple_of"] = self._rng.choice(
                    [2, 5] if kind is int else [0.5, 0.25, 0.01]
                )
        return Annotated[kind, Field(**limits)]

    def _labels(self) -> list[str]:
        return self._rng.sample(_LABELS, self._rng.randint(2, 6))

    def _enum(self, is_key: bool = False) -> Any:
        """Returns an Enum of strings or of integers.

        One of integers that keys a dict is an IntEnum. pydantic reads no JSON key as a plain Enum
        of integers, not even the keys that it writes itself.
        """
        values: Any = self._rng.choice([self._labels(), self._labels(), [1, 2, 10, 12]])
        base: Any = enum.IntEnum if is_key and isinstance(values[0], int) else enum.Enum
        return base(
            self._class_name("Enum"),
            {f"member{index}": value for index, value in enumerate(values)},
        )

    def _literal(self) -> Any:
        choices: list[Any] = [self._labels(), self._labels(), ["auto", 0, 1, None], [True]]
        return Literal[tuple(self._rng.choice(choices))]

    def _with_length_limits(self, annotation: Any) -> Any:
        limits: list[dict[str, Any]] = [
            {},
            {},
            {"min_length": 1},
            {"max_length": 3},
            {"min_length": 2, "max_length": 5},
        ]
        return Annotated[annotation, Field(**self._rng.choice(limits))]

    def _list(self, depth: int) -> Any:
        container: Any = self._rng.choice([list, list, list, deque])
        return self._with_length_limits(container[self._type(depth)])

    def _set(self, depth: int) -> Any:
        container: Any = self._rng.choice([set, set, frozenset])
        items = [str, str, int, float, uuid.UUID, tuple[int, bool], self._enum(), self._string()]
        if self._rng.random() < 0.1:
            return container[self.model(depth, is_frozen=True)] if depth > 2 else container[bool]
        return self._with_length_limits(container[self._rng.choice(items)])

    def _dict(self, depth: int) -> Any:
        enums = [self._enum(is_key=True), self._enum(is_key=True)]
        keys = [str, str, str, str, *enums, Literal[tuple(self._labels())], self._string()]
        container: Any = dict
        key_type = self._rng.choice([*keys, uuid.UUID, datetime.date, int])
        return self._with_length_limits(container[key_type, self._type(depth)])

    def _tuple(self, depth: int) -> Any:
        container: Any = tuple
        items = [self._type(depth) for _ in range(self._rng.randint(1, 3))]
        kind = self._rng.random()
        if kind < 0.2:
            return container[items[0], ...]
        if kind < 0.4:
            named_tuple: Any = NamedTuple
            return named_tuple(
                self._class_name("Row"), list(zip(_FIELD_NAMES, items, strict=False))
            )
        return container[tuple(items)]

    def _plain_union(self, depth: int) -> Any:
        return _union(*(self._type(depth) for _ in range(self._rng.randint(2, 3))))

    def _tagged_union(self, depth: int) -> Any:
        cases = []
        for label in self._labels()[:4]:
            default = label if self._rng.random() < 0.5 else ...
            cases.append(self.model(depth, {"type": (Literal[label], default)}))
        return Annotated[_union(*cases), Field(discriminator="type")]


def _union(*annotations: Any) -> Any:
    return Union[annotations]  # noqa: UP007
