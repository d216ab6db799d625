"""Error messages for bad JSON: why a text is not JSON, or why a value does not fit its type.

They replace msgspec's messages with ones that say where the problem is and what to send instead.
"""

import codecs
import re
from itertools import filterfalse
from typing import Any

import msgspec
from msgspec import inspect

from baton.errors import InvalidRequestError

MAX_QUOTED_CHARS = 100
_EXCERPT_BYTES = 20

_TYPE_DESCRIPTIONS: dict[type[inspect.Type], str] = {
    inspect.BoolType: "true or false",
    inspect.IntType: "a whole number",
    inspect.FloatType: "a number",
    inspect.StrType: "a string",
    inspect.ListType: "a list",
}
# This maps words in msgspec's message to advice about that mistake.
_SYNTAX_ADVICE = {
    "trailing comma": "remove the comma before the closing bracket",
    "keys must be strings": "put the field's name in double quotes",
    "trailing characters": "send one object, with nothing after it",
    "escape": "write a backslash in a string as \\\\",
    "surrogate": "a \\u escape has only half of a character; send the whole character",
    "number": "write the number as in 12, -0.5 or 1e-3",
    "expected": "a comma, colon, quote or bracket is missing",
}
_GENERAL_ADVICE = (
    "put strings in double quotes, write a line break as \\n, "
    "and use no bare word but true, false and null"
)
_WHOLE_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,17})")
_LONE_SURROGATE = re.compile(rb"(?<!\\)\\u[dD][89abAB][0-9a-fA-F]{2}(?!\\u[dD][c-fC-F])")


def quoted(text: str) -> str:
    """Quotes a client's text, short and printable enough for a log or an error message."""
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
        problem = _explain_syntax_error(data, str(error))
    else:
        if isinstance(value, dict):
            return value
        problem = f"it is {_describe_value(value)}; send the fields between {{ and }}"
    raise InvalidRequestError(f"{what} is not a valid JSON object: {problem}")


def _explain_syntax_error(data: bytes | bytearray, message: str) -> str:
    """Says what is wrong with text that msgspec could not decode, given msgspec's `message`."""
    if not data.strip():
        return "it is empty; send the fields between { and }"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or 0 in data[:2]:
        return "it seems to be UTF-16; encode it as UTF-8"
    try:
        data.decode()
    except UnicodeDecodeError as error:
        position = _describe_position(data, error.start)
        return f"the byte {position} is not UTF-8; encode the text as UTF-8"
    if "out of range" in message:
        return "it has a number that is too large; send a smaller one"
    offset = re.search(r"\(byte (\d+)\)", message)
    # msgspec reports a lone surrogate as a bad escape, or as the end of the text.
    surrogate = _LONE_SURROGATE.search(data)
    if surrogate and (not offset or surrogate.start() <= int(offset[1])):
        position = _describe_position(data, surrogate.start())
        return f"it breaks {position}; {_SYNTAX_ADVICE['surrogate']}"
    if offset:
        position = _describe_position(data, int(offset[1]))
        matching = (advice for words, advice in _SYNTAX_ADVICE.items() if words in message)
        return f"it breaks {position}; {next(matching, _GENERAL_ADVICE)}"
    return "it ends too early; close every string, list and object"


def _describe_position(data: bytes | bytearray, offset: int) -> str:
    """Describes a byte offset by its line, its column and the text around it."""
    line = data.count(b"\n", 0, offset) + 1
    line_start = data.rfind(b"\n", 0, offset) + 1
    column = len(data[line_start:offset].decode(errors="replace")) + 1
    excerpt_start = max(line_start, offset - _EXCERPT_BYTES)
    excerpt = data[excerpt_start : offset + _EXCERPT_BYTES].decode(errors="replace")
    return f"at line {line}, column {column} (near {quoted(excerpt)})"


def explain_mismatch(
    error: msgspec.ValidationError, fields: dict[str, Any], type_info: inspect.Type
) -> str:
    """Says where `fields` do not fit their type, what is there and what belongs there.

    Only the path, such as `$.stop[1]`, is taken from msgspec's error. Following it is quick even in
    a list of millions.
    """
    problem, _, location = str(error).rpartition(" - at `")
    steps = re.findall(r"\.(\w+)|\[(\d+|\.\.\.)\]", location.partition("$")[2]) if problem else []
    value: Any = fields
    expected = type_info
    path = ""
    for name, index in steps:
        container = find_container_type(expected, value)
        if isinstance(container, inspect.ListType):
            key: int | str = int(index)
            expected = container.item_type
            path += f"[{index}]"
        elif isinstance(container, inspect.DictType):
            expected = container.value_type
            key = _find_mismatched_key(value, expected)
            path += f"[{quoted(key)}]"
        else:
            key = name
            expected = field_types(container).get(name) or _tag_type(expected)
            path += f".{name}"
        value = value[key]
    is_about_key = location.startswith("key`")
    return _explain_value(path.removeprefix("."), value, expected, is_about_key)


def _explain_value(path: str, value: Any, expected: inspect.Type, is_about_key: bool) -> str:
    """Says why the value at `path`, or with `is_about_key` one of its keys, has the wrong type."""
    container = find_container_type(expected, value)
    if is_about_key and isinstance(container, inspect.DictType):
        key = next(filterfalse(_WHOLE_NUMBER.fullmatch, value), "")
        key_type = _describe_type(container.key_type)
        return f"each key of `{path}` must be {key_type}, not {quoted(key)}"
    for field in getattr(container, "fields", ()):
        if field.required and field.name not in value:
            field_path = f"{path}.{field.name}" if path else field.name
            return f"`{field_path}` is missing; set it to {_describe_type(field.type)}"
    if container is None:
        return f"`{path}` must be {_describe_type(expected)}, not {_describe_value(value)}"
    # What remains is an object with a field too many, or a list of the wrong length.
    if names := ", ".join(field_types(container)):
        return f"`{path}` must be an object with the fields {names}"
    return f"`{path}` must be {_describe_type(expected)}"


def _find_mismatched_key(values: dict[str, Any], expected: inspect.Type) -> str:
    """Returns the first key whose value has the wrong type, which msgspec does not report."""
    is_number = isinstance(expected, inspect.IntType | inspect.FloatType)
    allowed_types = (int, float) if is_number else (str,)
    mismatched = (
        key
        for key, value in values.items()
        if type(value) not in allowed_types or (is_number and abs(value) > 1e308)
    )
    return next(mismatched, next(iter(values)))


def _tag_type(expected: inspect.Type) -> inspect.Type:
    """Returns the type of the tag field, which tells the Structs of a union apart."""
    members = union_members(expected)
    tags = [member.tag for member in members if isinstance(member, inspect.StructType)]
    return inspect.LiteralType(tuple(map(str, tags)))


def union_members(expected: inspect.Type) -> tuple[inspect.Type, ...]:
    """Returns the types of a union, or else the type itself."""
    return expected.types if isinstance(expected, inspect.UnionType) else (expected,)


def find_container_type(expected: inspect.Type, value: object) -> inspect.Type | None:
    """Returns the member of `expected` that a list or an object would be converted to.

    Returns None if there is no such member, or if the value is neither a list nor an object.
    """
    for member in union_members(expected):
        if isinstance(value, list) and isinstance(member, inspect.ListType):
            return member
        if isinstance(value, dict) and isinstance(member, inspect.DictType | inspect.DataclassType):
            return member
        if not (isinstance(value, dict) and isinstance(member, inspect.StructType)):
            continue
        if member.tag_field is None or value.get(member.tag_field, member.tag) == member.tag:
            return member
    return None


def field_types(type_info: inspect.Type | None) -> dict[str, inspect.Type]:
    """Returns the field types of a Struct or a dataclass by name. Other types have none."""
    return {field.name: field.type for field in getattr(type_info, "fields", ())}


def _describe_type(expected: inspect.Type) -> str:
    """Describes a type in JSON's terms, as in "a string or a list"."""
    choices: list[str] = []
    for member in union_members(expected):
        if isinstance(member, inspect.LiteralType):
            choices += [msgspec.json.encode(value).decode() for value in member.values]
        elif isinstance(member, inspect.IntType) and member.ge is not None:
            choices.append(f"a whole number from {member.ge} up")
        elif not isinstance(member, inspect.NoneType):
            choices.append(_TYPE_DESCRIPTIONS.get(type(member), "an object"))
    *others, last = dict.fromkeys(choices)
    return f"{', '.join(others)} or {last}" if others else last


def _describe_value(value: object) -> str:
    if isinstance(value, str):
        return f"the string {quoted(value)}"
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    text = msgspec.json.encode(value).decode()
    return text if len(text) <= MAX_QUOTED_CHARS else f"a number of {len(text)} digits"
