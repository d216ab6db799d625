"""Parses the YAML of a cluster file or of `--set`.

Every scalar stays text, so that the setting's type decides what `no`, `1e5` or `0123456` means. No
error quotes the input or is chained to PyYAML's error, which does: the faulty line is often the one
that holds the API key.
"""

import re
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import yaml

from baton.errors import ConfigError

MAX_FILE_BYTES = 1 << 20

_TAG_PREFIX = "tag:yaml.org,2002:"
_QUOTE_IT = "put the value in quotes"
# This maps a part of PyYAML's message to what the user is told. The first match applies.
_EXPLANATIONS = {
    r"'\t'": "use spaces, not tabs",
    "'`'": f"remove the ``` of a Markdown block, or {_QUOTE_IT}",
    "undefined alias": (
        f"a value that starts with * is an alias, and this one has no anchor; {_QUOTE_IT}"
    ),
    "an alias": f"a value that starts with * is an alias; {_QUOTE_IT}",
    "duplicate anchor": "this anchor is defined twice",
    "an anchor": f"a value that starts with & is an anchor; {_QUOTE_IT}",
    "tag": f"a value that starts with ! is a tag; {_QUOTE_IT}",
    "single document": "the file has a second document; remove the line with ---",
    "escape": "a backslash in double quotes starts an escape; use single quotes",
    "quoted scalar": "a quote is not closed",
    "simple key": "this line is not `key: value`, with a space after the colon",
    "mapping values": (
        "this colon is not expected; check this line's indentation and the colon in the line above"
    ),
    "merging": "<< takes an alias of `key: value` settings",
    "flow": f"a bracket or comma is missing or misplaced; if this is text, {_QUOTE_IT}",
    "unhashable": f"a value that starts with a brace holds settings; if this is text, {_QUOTE_IT}",
    "block mapping": "this is not `key: value` at the indentation of the keys above",
    "block collection": "this is not `- item` at the indentation of the items above",
}


class Scalar(str):
    """A YAML key or value as it was written, with its position in the input."""

    position: str  # such as "cluster.yaml, line 3, column 7"


def error_at(item: object, message: str) -> ConfigError:
    """Returns a ConfigError about a key or value, with its position if it came from YAML."""
    return ConfigError(f"{item.position}: {message}" if isinstance(item, Scalar) else message)


def read_settings(path: Path) -> dict[str, Any]:
    """Reads and parses a cluster file, which must hold a mapping."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    if len(content) > MAX_FILE_BYTES:
        raise ConfigError(f"{path} is larger than a cluster YAML may be ({MAX_FILE_BYTES} bytes)")
    settings = parse_yaml(content, str(path))
    if not isinstance(settings, dict):
        raise ConfigError(f"{path} holds no `key: value` settings, with a space after each colon")
    return settings


def parse_yaml(content: bytes | str, origin: str) -> Any:
    """Returns nested dicts and lists of Scalar and None. `origin` names the input in errors."""
    try:
        return _TextLoader(content, origin).get_single_data()
    except ConfigError as error:
        message = str(error)
    except yaml.MarkedYAMLError as error:
        message = _explain_yaml_error(error, origin)
    except yaml.reader.ReaderError as error:
        problem = "has a control character" if error.encoding == "unicode" else "is not UTF-8 text"
        message = f"{origin} {problem} at offset {error.position}; save it as plain UTF-8"
    except RecursionError:
        message = f"{origin}: not valid YAML: it is nested too deeply"
    except (ValueError, OverflowError):
        # PyYAML lets these errors through for an escape such as "\UFFFFFFFF".
        message = f"{origin}: not valid YAML: {_EXPLANATIONS['escape']}"
    raise ConfigError(message)  # outside the handlers, so that it has no __context__


def _explain_yaml_error(error: yaml.MarkedYAMLError, origin: str) -> str:
    yaml_message = f"{error.context} {error.problem}"
    fallback = f"a value cannot start with this character; {_QUOTE_IT}"
    explanation = next(
        (text for part, text in _EXPLANATIONS.items() if part in yaml_message), fallback
    )
    # PyYAML notices these two mistakes only at a later line. Its context mark is where they began.
    began_earlier = "quoted scalar" in yaml_message or "simple key" in yaml_message
    mark = error.context_mark if began_earlier else error.problem_mark
    return f"{_format_position(origin, mark)}: not valid YAML: {explanation}"


def _format_position(origin: str, mark: Any) -> str:
    return f"{origin}, line {mark.line + 1}, column {mark.column + 1}"


class _TextLoader(yaml.SafeLoader):
    """A YAML loader that keeps every scalar as text, in a Scalar.

    It also refuses what PyYAML would silently misread, such as a repeated key, or two lines taken
    for one value.
    """

    def __init__(self, content: bytes | str, origin: str) -> None:
        super().__init__(content)
        self._origin = origin

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        is_text = kind is yaml.ScalarNode and not tag.endswith((":null", ":merge"))
        return self.DEFAULT_SCALAR_TAG if is_text else tag

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark = self.peek_event().start_mark
        node = super().compose_node(parent, index)
        if node is not None and node.end_mark is None:
            self._refuse(mark, "an alias is inside its own anchor")
        return node

    def scan_plain(self) -> Any:
        token = super().scan_plain()
        if "\N{NO-BREAK SPACE}" in token.value:
            self._refuse(
                token.start_mark,
                "this line has a no-break space, as web pages do; type a plain space",
            )
        # Before a colon PyYAML has an error of its own, at a better place.
        if token.end_mark.line > token.start_mark.line and self.peek() != ":":
            self._refuse(
                token.start_mark,
                f"this value runs on to line {token.end_mark.line + 1}. If that line is a "
                f"setting, unindent it and put a space after its colon; otherwise {_QUOTE_IT}",
            )
        return token

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        first_lines: dict[str, int] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            if key.value in first_lines:
                is_name = re.fullmatch(r"[a-z_]+", key.value) and not value.tag.endswith(":null")
                shown = f"the key {key.value!r}" if is_name else "this key"
                self._refuse(
                    key.start_mark,
                    f"{shown} is given twice, first in line {first_lines[key.value]}",
                )
            first_lines[key.value] = key.start_mark.line + 1
        return node

    def _construct_text(self, node: Any) -> Scalar:
        scalar = Scalar(self.construct_scalar(node))
        scalar.position = _format_position(self._origin, node.start_mark)
        return scalar

    def _refuse(self, mark: Any, problem: str) -> NoReturn:
        raise ConfigError(f"{_format_position(self._origin, mark)}: not valid YAML: {problem}")

    yaml_constructors: ClassVar[dict[Any, Any]] = {
        **dict.fromkeys(
            [f"{_TAG_PREFIX}{name}" for name in ("str", "int", "float", "bool")], _construct_text
        ),
        f"{_TAG_PREFIX}null": yaml.SafeLoader.construct_yaml_null,
        f"{_TAG_PREFIX}seq": yaml.SafeLoader.construct_yaml_seq,
        f"{_TAG_PREFIX}map": yaml.SafeLoader.construct_yaml_map,
        None: yaml.SafeLoader.construct_undefined,
    }
