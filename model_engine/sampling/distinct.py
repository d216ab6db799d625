"""Enforces what no grammar can say: that the items of a JSON array, or the keys of an object, all differ.

A schema with such arrays or objects has them marked, and follows a rule that matches nothing but is reported as a
capture. From there on the answer's bytes are read along the schema. A token is banned if it would complete a duplicate,
or if the grammar would allow only duplicates after it, as it does after `["red", "r` when the other label is "blue".
"""

import hashlib
import json
import math
import re
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from model_engine.sampling.grammar import GrammarError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

DISTINCT_ITEMS = "x-distinct-items"
DISTINCT_KEYS = "x-distinct-keys"

_CAPTURE_PREFIX = "__LIST_APPEND:"  # without it, llguidance reports a capture only the first time
_MARKED_SCHEMA = re.compile(r"\b(distinct_[0-9a-f]{16}) %json (?=\{\")")
_SPACE = b" \t\r\n"
_NUMBER_BYTES = b"0123456789+-.eE"
_MAX_PADDING = 16  # zeros after a number's last digit, beyond which no digit can change its value

Parts = tuple[dict[str, Any], ...]  # the parts of a schema that may apply to one value


def marked_rule(schema_json: str, field: str) -> str:
    """The body of a Lark rule for a schema with marks, and on a second line the rule that announces it."""
    name = "distinct_" + hashlib.sha256(f"{field} {schema_json}".encode()).hexdigest()[:16]
    # llguidance would remove a rule that is simply empty.
    return f'{name} %json {schema_json}\n{name}[capture="{_CAPTURE_PREFIX}{name}"]: /[^\\s\\S]/?'


def comparable(value: Any) -> Hashable:
    """Equal for the JSON values that JSON Schema calls equal: 1 and 1.0, but not 1 and true."""
    if isinstance(value, dict):
        return frozenset((key, comparable(each)) for key, each in value.items())
    if isinstance(value, list):
        return tuple(map(comparable, value))
    return (bool, value) if isinstance(value, bool) else value


class _Container(NamedTuple):
    """An array or object that is still open. Its members are its items, or its keys."""

    outer: "_Container | None"
    parts: Parts
    is_object: bool
    is_distinct: bool
    member_start: int | None  # in the text; None between a key and the next comma
    num_members: int = 0  # before this one
    key: str = ""
    texts: tuple[bytes, ...] = ()  # of the earlier members, if it is distinct
    values: frozenset[Hashable] = frozenset()  # likewise


class _Position(NamedTuple):
    """How far a JSON value has been read. It is immutable, so that any token can be tried from it."""

    root: Parts = ()  # empty while no marked schema is being followed
    container: _Container | None = None
    text: bytes = b""  # so far, without white space between tokens, and with each number in its shortest spelling
    number: bytes = b""  # as far as it is written, and not yet in the text
    in_string: bool = False
    is_escaped: bool = False

    def rests_of_duplicates(self) -> Iterator[bytes]:
        """What would make each unfinished member equal to an earlier one."""
        container = self.container
        while container:
            if container.texts and container.member_start is not None:
                begun = self.text[container.member_start :] + _shortest(self.number)
                yield from (text[len(begun) :] for text in container.texts if text.startswith(begun))
            container = container.outer

    @property
    def may_repeat(self) -> bool:
        return next(self.rests_of_duplicates(), None) is not None

    @property
    def is_in_distinct(self) -> bool:
        container = self.container
        while container and not container.is_distinct:
            container = container.outer
        return container is not None


def _shortest(number: bytes) -> bytes:
    """Also for the beginning of a number: 1.50, 1. and -0 give 1.5, 1 and 0."""
    if b"." in number and b"e" not in number.lower():
        number = number.rstrip(b"0").rstrip(b".")
    return b"0" if number == b"-0" else number


def _as_read(number: bytes) -> bytes:
    """One spelling for all that a reader takes for the same number, such as 1e1 and 10."""
    if number.strip(b"-0123456789"):
        with suppress(ValueError):
            if math.isfinite(value := float(number)):
                number = f"{Decimal(repr(value)):f}".encode()
    return _shortest(number)


class TokenIndex:
    """Finds the few tokens of a vocabulary that can complete a duplicate, or lead towards one."""

    def __init__(self, tokenizer: "LLTokenizer") -> None:
        self.bytes_of: list[bytes] = []
        self.by_unspaced_bytes: dict[bytes, list[int]] = {}
        for token_id in range(tokenizer.vocab_size):
            data = b"" if tokenizer.is_special_token(token_id) else tokenizer.decode_bytes([token_id])
            self.bytes_of.append(data)
            if data:
                self.by_unspaced_bytes.setdefault(data.translate(None, _SPACE), []).append(token_id)
        self.longest = max(map(len, self.bytes_of))
        self.single_bytes = self._matching(rb"(?s)\A.\Z")
        self.quotes = self._matching(rb'"')
        self.punctuation_and_numbers = self._matching(rb'["\[\]{},:]|\A[\s\d+\-.]+\Z')
        self.second_members = self._matching(rb"(?s)[\[{].*,")  # only these can both open a container and repeat

    def _matching(self, pattern: bytes) -> np.ndarray:
        search = re.compile(pattern).search
        return np.array([token_id for token_id, data in enumerate(self.bytes_of) if search(data)], np.int64)


class MarkedSchemas:
    """The schemas with marks in one grammar. Where the cases of a union disagree, a mark in any of them counts."""

    def __init__(self, grammar: str) -> None:
        self.roots: dict[str, Parts] = {}  # by the name of the capture
        self._targets: dict[int, Any] = {}  # of each part with a `$ref`, by its id()
        for found in _MARKED_SCHEMA.finditer(grammar):
            self.roots[_CAPTURE_PREFIX + found[1]] = self._expand([self._read(grammar, found.end())])

    def _read(self, grammar: str, start: int) -> Any:
        references = []

        def note_reference(part: dict[str, Any]) -> dict[str, Any]:
            if isinstance(part.get("$ref"), str) and len(part) == 1:
                references.append(part)
            return part

        schema, _ = json.JSONDecoder(object_hook=note_reference).raw_decode(grammar, start)
        for part in references:
            self._targets[id(part)] = schema["$defs"].get(part["$ref"].removeprefix("#/$defs/"))
        return schema

    def _expand(self, schemas: list[Any]) -> Parts:
        """With all that they include through `$ref`, `allOf` and `anyOf`."""
        parts = {}
        while schemas:
            part = schemas.pop()
            if isinstance(part, dict) and id(part) not in parts:
                parts[id(part)] = part
                schemas += [*part.get("allOf", ()), *part.get("anyOf", ()), self._targets.get(id(part))]
        return tuple(parts.values())

    def _parts_inside(self, container: _Container) -> Parts:
        """For the value that is being written in it."""
        schemas = []
        for part in container.parts:
            if container.is_object:
                schemas.append(part.get("properties", {}).get(container.key, part.get("additionalProperties")))
                schemas += part.get("patternProperties", {}).values()
            else:
                leading = part.get("prefixItems", ())
                schemas.append(
                    leading[container.num_members] if container.num_members < len(leading) else part.get("items")
                )
        return self._expand(schemas)

    def read(self, position: _Position, data: bytes) -> _Position | None:
        """The position after these bytes, or None if they complete a duplicate."""
        root, container, text, number, in_string, is_escaped = position
        for byte in data:
            if not root:
                break
            if in_string:
                text += bytes((byte,))
                in_string = is_escaped or byte != ord('"')
                is_escaped = not is_escaped and byte == ord("\\")
                continue
            if container is None and byte not in b"[{":
                continue
            if byte in _NUMBER_BYTES and (number or byte not in b"eE"):
                number += bytes((byte,))
                continue
            text += _as_read(number)
            number = b""
            if byte in _SPACE:
                continue
            if byte in b"[{":
                is_object = byte == ord("{")
                parts = self._parts_inside(container) if container else root
                is_distinct = any((DISTINCT_KEYS if is_object else DISTINCT_ITEMS) in part for part in parts)
                container = _Container(container, parts, is_object, is_distinct, len(text) + 1)
            elif container and byte in b",:]}":
                container = _after_member(container, text)
                if container is None:
                    return None
                if byte == ord(","):
                    container = container._replace(member_start=len(text) + 1, num_members=container.num_members + 1)
                elif byte != ord(":"):
                    container = container.outer
                    root = root if container else ()
            text += bytes((byte,))
            # Equal objects can differ in their order, so the text has given no warning of this.
            if byte in b"]}" and container and container.values and _after_member(container, text) is None:
                return None
            in_string = byte == ord('"')
        return _Position(root, container, text, number, in_string, is_escaped) if root else _Position()


def _after_member(container: _Container, text: bytes) -> _Container | None:
    """Notes the member that ends the text, if one does. None if it is a duplicate."""
    if container.member_start is None or not (container.is_distinct or container.is_object):
        return container
    member = text[container.member_start :]
    try:
        value = json.loads(member)
    except ValueError:  # the container is empty, or the schema allowed a string and this is inside it
        return container._replace(member_start=None)
    container = container._replace(member_start=None, key=str(value) if container.is_object else "")
    if not container.is_distinct:
        return container
    if comparable(value) in container.values:
        return None
    return container._replace(texts=(*container.texts, member), values=container.values | {comparable(value)})


class DuplicateFilter:
    """Follows one sequence beside its matcher. What it bans depends on the grammar and the tokens alone."""

    def __init__(self, schemas: MarkedSchemas, tokens: TokenIndex) -> None:
        self._schemas = schemas
        self._tokens = tokens
        self._position = _Position()
        self._num_captures = 0

    def note_captures(self, matcher: "LLMatcher") -> None:
        """Begins to read afresh if the matcher has come to where a marked schema may start."""
        captures = matcher.get_captures()
        names = {name for name, _ in captures[self._num_captures :]}
        self._num_captures = len(captures)
        if root := tuple(part for name in sorted(names) for part in self._schemas.roots.get(name, ())):
            self._position = _Position(root)

    def consume(self, token_id: int, matcher: "LLMatcher") -> None:
        """Call this once the matcher has consumed the token."""
        self.note_captures(matcher)
        position = self._schemas.read(self._position, self._tokens.bytes_of[token_id])
        if position is None:
            raise GrammarError("the answer repeats an item that must be unique")
        self._position = position

    def narrow(self, mask: bytes, matcher: "LLMatcher") -> bytes:
        """The matcher's mask without the tokens that lead to a duplicate."""
        if not self._position.root:
            return mask
        narrowed = bytearray(mask)
        outlooks: dict[tuple[bytes, bytes], bool] = {}
        for token_id in self._suspects(mask):
            position = self._schemas.read(self._position, self._tokens.bytes_of[token_id])
            if position is None or not self._has_way_out(position, matcher, token_id, outlooks):
                narrowed[token_id >> 3] &= ~(1 << (token_id & 7))
        return bytes(narrowed)

    def _suspects(self, mask: bytes) -> set[int]:
        """The allowed tokens that are worth reading: after any other, no member is the start of an earlier one."""
        position = self._position
        tokens = self._tokens
        if not position.is_in_distinct:
            return set(_allowed_among(tokens.second_members, mask))
        suspects = set(_allowed_among(tokens.quotes if position.in_string else tokens.punctuation_and_numbers, mask))
        for rest in position.rests_of_duplicates():
            unspaced = rest.translate(None, _SPACE)[: tokens.longest]
            for length in range(len(unspaced) + 1):
                for token_id in tokens.by_unspaced_bytes.get(unspaced[:length], ()):
                    if mask[token_id >> 3] >> (token_id & 7) & 1:
                        suspects.add(token_id)
        return suspects

    def _has_way_out(
        self, position: _Position, matcher: "LLMatcher", token_id: int, outlooks: dict[tuple[bytes, bytes], bool]
    ) -> bool:
        """Whether, after this token, the grammar allows some bytes that make every open member new.

        `outlooks` keeps the answers by text, for the other tokens of this step.
        """
        if not position.may_repeat:
            return True
        visited = set()
        pending = [(position, matcher, token_id)]
        while pending:
            at, before, last_id = pending.pop()
            key = (at.text, at.number)
            if outlooks.get(key):
                return True
            if key in outlooks or key in visited or len(at.number) - len(_shortest(at.number)) > _MAX_PADDING:
                continue
            visited.add(key)
            after = before.deep_copy()
            after.consume_token(last_id)
            for next_id in _allowed_among(self._tokens.single_bytes, after.compute_bitmask()):
                further = self._schemas.read(at, self._tokens.bytes_of[next_id])
                if further and not further.may_repeat:
                    outlooks[position.text, position.number] = True
                    return True
                if further:
                    pending.append((further, after, next_id))
        outlooks |= dict.fromkeys(visited, False)
        return False


def _allowed_among(token_ids: np.ndarray, mask: bytes) -> Iterable[int]:
    bits = np.frombuffer(mask, np.uint8)[token_ids >> 3] >> (token_ids & 7) & 1
    return token_ids[bits.astype(bool)].tolist()
