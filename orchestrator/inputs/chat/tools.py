"""Validates a request's tools and `tool_choice`, and says which calls they allow or force."""

import json
import re
from typing import Any, NamedTuple

from baton.errors import InvalidRequestError
from baton.request import ToolConfig

MAX_TOOLS = 128
MAX_TOOLS_CHARS = 256 << 10  # for all of a request's tools, as compact JSON
MAX_NAME_CHARS = 128

_NAME = re.compile(rf"[A-Za-z0-9_.-]{{1,{MAX_NAME_CHARS}}}")
_NO_PARAMETERS = {"type": "object", "additionalProperties": False}


class ToolFunction(NamedTuple):
    """A function that a request offers as a tool."""

    schema: dict[str, Any]  # of its arguments
    field: str  # the schema's path in the request, for errors
    is_strict: bool


def parse_callable_functions(config: ToolConfig) -> dict[str, ToolFunction]:
    """Returns, by name, the functions that the model may call under this `tool_choice`.

    All of the tools are validated, whatever the choice.
    """
    _check_size(config.tools)
    functions: dict[str, ToolFunction] = {}
    for index, tool in enumerate(config.tools):
        name, function = _parse_tool(tool, f"tools[{index}]")
        if name in functions:
            raise InvalidRequestError(
                f"tools[{index}].function.name is {name!r}, which an earlier tool has too"
            )
        functions[name] = function
    if config.choice not in ("auto", "none", "required"):
        raise InvalidRequestError("tools.choice (tool_choice) must be auto, none or required")
    if config.allowed_names is not None:
        functions = _select_allowed(functions, config.allowed_names)
    if config.name is not None:
        if config.choice == "none":
            raise InvalidRequestError("tools.name asks for a call, and tools.choice is none")
        if config.name not in functions:
            name = config.name[:MAX_NAME_CHARS]
            raise InvalidRequestError(
                f"tools.name (tool_choice) is {name!r}, which is not among the tools on offer"
            )
        return {config.name: functions[config.name]}
    if config.choice == "required" and not functions:
        raise InvalidRequestError("tools.choice (tool_choice) is required, but there are no tools")
    return {} if config.choice == "none" else functions


def may_call(config: ToolConfig | None) -> bool:
    return config is not None and bool(parse_callable_functions(config))


def forces_call(config: ToolConfig) -> bool:
    """Returns whether `tool_choice` is "required" or names a function."""
    return config.choice == "required" or config.name is not None


def needs_grammar(config: ToolConfig) -> bool:
    """Returns whether the tools need constrained decoding.

    They do if a call is forced, a tool is strict, or the model may call only some of the tools that
    it is shown.
    """
    functions = parse_callable_functions(config)
    is_restricted = 0 < len(functions) < len(config.tools)
    has_strict = any(function.is_strict for function in functions.values())
    return forces_call(config) or is_restricted or has_strict


def allows_several_calls(config: ToolConfig) -> bool:
    return config.parallel_calls and config.name is None


def _select_allowed(
    functions: dict[str, ToolFunction], names: list[str]
) -> dict[str, ToolFunction]:
    if not names:
        raise InvalidRequestError(
            'tools.allowed_names is empty; to allow no call, set tools.choice to "none"'
        )
    for name in names:
        if name not in functions:
            raise InvalidRequestError(
                f"tools.allowed_names (tool_choice) has {name[:MAX_NAME_CHARS]!r}, "
                "which is not among the tools"
            )
    return {name: functions[name] for name in names}


def _check_size(tools: list[dict[str, Any]]) -> None:
    if len(tools) > MAX_TOOLS:
        raise InvalidRequestError(f"tools has {len(tools)} entries, and the limit is {MAX_TOOLS}")
    try:
        size = len(json.dumps(tools, ensure_ascii=False, separators=(",", ":"), allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"tools cannot be written as JSON: {error}") from None
    if size > MAX_TOOLS_CHARS:
        raise InvalidRequestError(
            f"tools has {size} characters, and the limit is {MAX_TOOLS_CHARS}"
        )


def _parse_tool(tool: Any, where: str) -> tuple[str, ToolFunction]:
    """Validates one tool, and returns its name and function. `where` names it in errors."""
    if (
        not isinstance(tool, dict)
        or tool.get("type") != "function"
        or not isinstance(tool.get("function"), dict)
    ):
        raise InvalidRequestError(
            f'{where} must have the form {{"type": "function", "function": {{...}}}}'
        )
    function = tool["function"]
    name = function.get("name")
    description = function.get("description")
    schema = function.get("parameters")
    strict = function.get("strict")
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise InvalidRequestError(
            f"{where}.function.name must be 1 to {MAX_NAME_CHARS} of A-Z, a-z, 0-9, _, . and -"
        )
    if not isinstance(description, str | None):
        raise InvalidRequestError(f"{where}.function.description must be a string")
    if not isinstance(strict, bool | None):
        raise InvalidRequestError(f"{where}.function.strict must be true or false")
    field = f"{where}.function.parameters"
    if schema is None:
        return name, ToolFunction(_NO_PARAMETERS, field, bool(strict))
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise InvalidRequestError(f"{field} must be the JSON schema of an object")
    return name, ToolFunction({"type": "object"} | schema, field, bool(strict))
