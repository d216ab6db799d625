"""Says in Baton's words why a text is not JSON, or why a JSON value does not fit its type."""

import codecs
import re
from itertools import filterfalse
from typing import Any

import msgspec
from msgspec import inspect

from baton.errors import InvalidRequestError

MAX_QUOTED_CHARS = 100
_EXCERPT_BYTES = 20

_PLAIN_TYPES: dict[type[inspect.Type], str] = {
    inspect.BoolType: "true or false",
    inspect.IntType: "a whole number",
    inspect.FloatType: "a number",
    inspect.StrType: "a string",
    inspect.ListType: "a list",
}
# Words of msgspec's message, and what to do about that mistake.
_SYNTAX_ADVICE = {
    "trailing comma": "remove the comma before the closing bracket",
    "keys must be strings": "put the field's name in double quotes",
    "trailing characters": "send one object, with nothing after it",
    "escape": "write a backslash in a string as \\\\",
    "surrogate": "a \\u escape has only half of a character; send the whole character",
    "number": "write the number as in 12, -0.5 or 1e-3",
    "expected": "a comma, colon, quote or bracket is missing",
}
_GENERAL_ADVICE = "put strings in double quotes, write a line break as \\n, and use no bare word but true, false and null"
_WHOLE_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,17})")
_LONE_SURROGATE = re.compile(rb"(?<!\\)\\u[dD][89abAB][0-9a-fA-F]{2}(?!\\u[dD][c-fC-F])")


def quoted(text: str) -> str:
    """A client's text, made short and printable enough for a log or an error."""
    return repr(text[:MAX_QUOTED_CHARS])


def decode_object(data: bytes | bytearray, what: str) -> dict[str, Any]:
    """Decodes one JSON object. `what` names the text in an error, as in "the body"."""
    if data.startswith(codecs.BOM_UTF8):
        data = data[len(codecs.BOM_UTF8) :]
    try:
        value = msgspec.json.decode(data)
    except RecursionError:
        problem = "its lists and objects are nested too deeply; flatten them"
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        problem = _syntax_problem(data, str(error))
    else:
        if isinstance(value, dict):
            return value
        problem = f"it is {describe_value(value)}; send the fields between {{ and }}"
    raise InvalidRequestError(f"{what} is not a valid JSON object: {problem}")


def _syntax_problem(data: bytes | bytearray, message: str) -> str:
    if not data.strip():
        return "it is empty; send the fields between { and }"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or 0 in data[:2]:
        return "it seems to be UTF-16; encode it as UTF-8"
    try:
        data.decode()
    except UnicodeDecodeError as error:
        return (
            f"the byte {_place_in_text(data, error.start)} is not UTF-8; encode the text as UTF-8"
        )
    if "out of range" in message:
        return "it has a number that is too large; send a smaller one"
    offset = re.search(r"\(byte (\d+)\)", message)
    # msgspec reports it as a bad escape, or as the end of the text
    surrogate = _LONE_SURROGATE.search(data)
    if surrogate and (not offset or surrogate.start() <= int(offset[1])):
        return f"it breaks {_place_in_text(data, surrogate.start())}; {_SYNTAX_ADVICE['surrogate']}"
    if offset:
        advice = next(
            (advice for words, advice in _SYNTAX_ADVICE.items() if words in message),
            _GENERAL_ADVICE,
        )
        return f"it breaks {_place_in_text(data, int(offset[1]))}; {advice}"
    return "it ends too early; close every string, list and object"


def _place_in_text(data: bytes | bytearray, offset: int) -> str:
    line = data.count(b"\n", 0, offset) + 1
    line_start = data.rfind(b"\n", 0, offset) + 1
    column = len(data[line_start:offset].decode(errors="replace")) + 1
    excerpt = data[max(line_start, offset - _EXCERPT_BYTES) : offset + _EXCERPT_BYTES].decode(
        errors="replace"
    )
    return f"at line {line}, column {column} (near {quoted(excerpt)})"


def explain_mismatch(
    error: msgspec.ValidationError, fields: dict[str, Any], shape: inspect.Type
) -> str:
    """Says where `fields` do not fit `shape`, what is there and what belongs there.

    Only the path is taken from msgspec's error. Following it is quick even in a list of millions.
    """
    problem, _, location = str(error).rpartition(" - at `")
    steps = re.findall(r"\.(\w+)|\[(\d+|\.\.\.)\]", location.partition("$")[2]) if problem else []
    value: Any = fields
    expected = shape
    place = ""
    for name, index in steps:
        container = member_for(expected, value)
        if isinstance(container, inspect.ListType):
            key: int | str = int(index)
            expected = container.item_type
            place += f"[{index}]"
        elif isinstance(container, inspect.DictType):
            expected = container.value_type
            key = _first_misfit(value, expected)
            place += f"[{quoted(key)}]"
        else:
            key = name
            expected = field_types(container).get(name) or _tag_type(expected)
            place += f".{name}"
        value = value[key]
    return _explain(place, value, expected, is_about_key=location.startswith("key`"))


def _explain(place: str, value: Any, expected: inspect.Type, is_about_key: bool) -> str:
    container = member_for(expected, value)
    if is_about_key and isinstance(container, inspect.DictType):
        key = next(filterfalse(_WHOLE_NUMBER.fullmatch, value), "")
        return f"each key of `{place[1:]}` must be {describe_type(container.key_type)}, not {quoted(key)}"
    for field in getattr(container, "fields", ()):
        if field.required and field.name not in value:
            return (
                f"`{f'{place}.{field.name}'[1:]}` is missing; set it to {describe_type(field.type)}"
            )
    if container is not None:  # an object with a field too many, or a list of the wrong length
        names = ", ".join(field_types(container))
        return f"`{place[1:]}` must be {f'an object with the fields {names}' if names else describe_type(expected)}"
    return f"`{place[1:]}` must be {describe_type(expected)}, not {describe_value(value)}"


def _first_misfit(values: dict[str, Any], expected: inspect.Type) -> str:
    """msgspec does not say under which key of a dict it met a wrong value."""
    is_number = isinstance(expected, inspect.IntType | inspect.FloatType)
    fitting = (int, float) if is_number else (str,)
    misfits = (
        key
        for key, value in values.items()
        if type(value) not in fitting or (is_number and abs(value) > 1e308)
    )
    return next(misfits, next(iter(values)))


def _tag_type(expected: inspect.Type) -> inspect.Type:
    """The values of the field that tells the structs of a union apart."""
    tags = [each.tag for each in members(expected) if isinstance(each, inspect.StructType)]
    return inspect.LiteralType(tuple(map(str, tags)))


def members(expected: inspect.Type) -> tuple[inspect.Type, ...]:
    """The types of a union, or else the type itself."""
    return expected.types if isinstance(expected, inspect.UnionType) else (expected,)


def member_for(expected: inspect.Type, value: object) -> inspect.Type | None:
    """The type that `expected` has for this list or object. None for other values, or if it has none."""
    for member in members(expected):
        if isinstance(value, list) and isinstance(member, inspect.ListType):
            return member
        if isinstance(value, dict) and isinstance(member, inspect.DictType | inspect.DataclassType):
            return member
        if not (isinstance(value, dict) and isinstance(member, inspect.StructType)):
            continue
        if member.tag_field is None or value.get(member.tag_field, member.tag) == member.tag:
            return member
    return None


def field_types(shape: inspect.Type | None) -> dict[str, inspect.Type]:
    """Empty for anything but a struct or a dataclass."""
    return {field.name: field.type for field in getattr(shape, "fields", ())}


def describe_type(expected: inspect.Type) -> str:
    choices: list[str] = []
    for member in members(expected):
        if isinstance(member, inspect.LiteralType):
            choices += [msgspec.json.encode(each).decode() for each in member.values]
        elif isinstance(member, inspect.IntType) and member.ge is not None:
            choices.append(f"a whole number from {member.ge} up")
        elif not isinstance(member, inspect.NoneType):
            choices.append(_PLAIN_TYPES.get(type(member), "an object"))
    *others, last = dict.fromkeys(choices)
    return f"{', '.join(others)} or {last}" if others else last


def describe_value(value: object) -> str:
    if isinstance(value, str):
        return f"the string {quoted(value)}"
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    text = msgspec.json.encode(value).decode()
    return text if len(text) <= MAX_QUOTED_CHARS else f"a number of {len(text)} digits"
