"""Enforces what no grammar can say: that the items of a JSON array, or the keys of an object, all differ.

A schema with such arrays or objects has them marked, and follows a rule that matches nothing but is reported as a
capture. From there on the answer's bytes are read along the schema. A token is banned if it would complete a duplicate,
or if the grammar would allow only duplicates after it, as it does after `["red", "r` when the other label is "blue".
"""

import hashlib
import json
import math
import re
from collections.abc import Hashable, Iterator
from contextlib import suppress
from decimal import Decimal
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from model_engine.structured_outputs.grammar import GrammarError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

DISTINCT_ITEMS = "x-distinct-items"
DISTINCT_KEYS = "x-distinct-keys"

_CAPTURE_PREFIX = "__LIST_APPEND:"  # without it, llguidance reports a capture only the first time
_MARKED_SCHEMA = re.compile(r"\b(distinct_[0-9a-f]{16}) %json (?=\{\")")
_SPACE = b" \t\r\n"
_NUMBER_BYTES = b"0123456789+-.eE"
_MAX_PADDING = 16  # zeros after a number's last digit, beyond which no digit can change its value
# A token that ends the string it is in: the string's last characters, then punctuation, and perhaps the next quote.
_STRING_END = re.compile(rb'((?:[^"\\]|\\[^u])*)("[\s\[\]{},:]*"?)')
_STRING_REST = re.compile(rb'(?:[^"\\]|\\.)*')
_PUNCTUATION = re.compile(rb'[\s\[\]{},:]*"?')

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
    # so far, without white space between tokens, and with each number in its shortest spelling
    text: bytes = b""
    number: bytes = b""  # as far as it is written, and not yet in the text
    in_string: bool = False
    is_escaped: bool = False

    def distinct_containers(self) -> Iterator[_Container]:
        """The open containers whose members must differ, from the innermost."""
        container = self.container
        while container:
            if container.is_distinct:
                yield container
            container = container.outer

    def rests_of_duplicates(self) -> Iterator[bytes]:
        """What would make each unfinished member equal to an earlier one."""
        for container in self.distinct_containers():
            if container.member_start is None:
                continue
            for number in {self.number, _shortest(self.number)}:
                begun = self.text[container.member_start :] + number
                yield from (
                    text[len(begun) :] for text in container.texts if text.startswith(begun)
                )

    def rests_of_earlier_strings(self) -> set[bytes]:
        """What would make the open string equal to one anywhere in an earlier member, up to its closing quote."""
        begun = self.text[self.text.rindex(b'"') :]
        earlier = b",".join(
            text for container in self.distinct_containers() for text in container.texts
        )
        rests = set()
        start = earlier.find(begun)
        while start >= 0:
            if rest := _STRING_REST.match(earlier, start + len(begun)):
                rests.add(rest[0])
            start = earlier.find(begun, start + 1)
        return rests

    @property
    def may_repeat(self) -> bool:
        return next(self.rests_of_duplicates(), None) is not None

    @property
    def is_in_distinct(self) -> bool:
        return next(self.distinct_containers(), None) is not None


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


class _TokenGroups:
    """Tokens in groups, such that one token of a group can be read for all of it."""

    def __init__(self, keys: dict[int, Hashable]) -> None:
        """Tokens with equal keys form a group."""
        numbers: dict[Hashable, int] = {}
        self._token_ids = np.array(list(keys), np.int64)
        self._group_numbers = np.array(
            [numbers.setdefault(key, len(numbers)) for key in keys.values()], np.int64
        )

    def allowed(self, mask: bytes, without: set[int]) -> list[list[int]]:
        is_allowed = _are_allowed(self._token_ids, mask)
        token_ids = self._token_ids[is_allowed].tolist()
        groups: dict[int, list[int]] = {}
        for token_id, number in zip(
            token_ids, self._group_numbers[is_allowed].tolist(), strict=True
        ):
            if token_id not in without:
                groups.setdefault(number, []).append(token_id)
        return list(groups.values())


class TokenIndex:
    """Finds the few tokens of a vocabulary that can complete a duplicate, or lead towards one."""

    def __init__(self, tokenizer: "LLTokenizer") -> None:
        self.bytes_of: list[bytes] = []
        self.by_unspaced_bytes: dict[bytes, list[int]] = {}
        for token_id in range(tokenizer.vocab_size):
            data = (
                b"" if tokenizer.is_special_token(token_id) else tokenizer.decode_bytes([token_id])
            )
            self.bytes_of.append(data)
            if data:
                self.by_unspaced_bytes.setdefault(data.translate(None, _SPACE), []).append(token_id)
        self.longest = max(map(len, self.bytes_of))
        self.single_bytes = self._matching(rb"(?s)\A.\Z")
        self.quotes = self._matching(rb'"')
        # only these can both open a container and repeat
        self.second_members = self._matching(rb"(?s)[\[{].*,")
        # 5, 50 and 500 mean the same after a decimal point
        self.by_unpadded_digits: dict[bytes, list[int]] = {}
        for token_id in self._matching(rb"\A\d+\Z").tolist():
            self.by_unpadded_digits.setdefault(self.bytes_of[token_id].rstrip(b"0"), []).append(
                token_id
            )
        # the tokens that end a string, by what they add to it
        self.by_last_characters: dict[bytes, list[int]] = {}
        self.string_ends = self._group_string_ends()
        self.punctuation = self._group_punctuation()

    def _group_string_ends(self) -> _TokenGroups:
        """The tokens that end the string they are in, grouped by the punctuation that follows it."""
        keys: dict[int, Hashable] = {}
        for token_id in self.quotes.tolist():
            data = self.bytes_of[token_id]
            if found := _STRING_END.fullmatch(data):
                self.by_last_characters.setdefault(found[1], []).append(token_id)
                keys[token_id] = found[2].translate(None, _SPACE)
            elif not _STRING_REST.fullmatch(data):
                keys[token_id] = token_id
        return _TokenGroups(keys)

    def _group_punctuation(self) -> _TokenGroups:
        """The tokens that matter outside a string, grouped where they differ only in white space.

        Left out are those that only begin a string or only add digits: they are looked up by what they would repeat.
        """
        keys: dict[int, Hashable] = {}
        for token_id in self._matching(rb'["\[\]{},:]|\A[\s\d+\-.]+\Z').tolist():
            data = self.bytes_of[token_id]
            if _PUNCTUATION.fullmatch(data):
                keys[token_id] = data.translate(None, _SPACE)
            elif not re.fullmatch(rb'\s*"[^"]*|\d+', data):
                keys[token_id] = token_id
        return _TokenGroups(keys)

    def _matching(self, pattern: bytes) -> np.ndarray:
        search = re.compile(pattern).search
        return np.array(
            [token_id for token_id, data in enumerate(self.bytes_of) if search(data)], np.int64
        )


class MarkedSchemas:
    """The schemas with marks in one grammar. Where the cases of a union disagree, a mark in any of them counts."""

    def __init__(self, grammar: str) -> None:
        self.roots: dict[str, Parts] = {}  # by the name of the capture
        self._targets: dict[int, Any] = {}  # of each part with a `$ref`, by its id()
        for found in _MARKED_SCHEMA.finditer(grammar):
            self.roots[_CAPTURE_PREFIX + found[1]] = self._expand(
                [self._read(grammar, found.end())]
            )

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
                schemas += [
                    *part.get("allOf", ()),
                    *part.get("anyOf", ()),
                    self._targets.get(id(part)),
                ]
        return tuple(parts.values())

    def _parts_inside(self, container: _Container) -> Parts:
        """For the value that is being written in it."""
        schemas = []
        for part in container.parts:
            if container.is_object:
                schemas.append(
                    part.get("properties", {}).get(container.key, part.get("additionalProperties"))
                )
                schemas += part.get("patternProperties", {}).values()
            else:
                leading = part.get("prefixItems", ())
                schemas.append(
                    leading[container.num_members]
                    if container.num_members < len(leading)
                    else part.get("items")
                )
        return self._expand(schemas)

    def read(self, position: _Position, data: bytes) -> _Position | None:
        """The position after these bytes, or None if they complete a duplicate."""
        for index in range(len(data)):
            if not position.root:
                break
            after = self._read_byte(position, data[index : index + 1])
            if after is None:
                return None
            position = after
        return position

    def _read_byte(self, position: _Position, byte: bytes) -> _Position | None:
        if position.in_string:
            return _read_in_string(position, byte)
        if position.container is None and byte not in b"[{":  # the value has not begun
            return position
        if byte in _NUMBER_BYTES and (position.number or byte not in b"eE"):  # `true` has an e too
            return position._replace(number=position.number + byte)
        if position.number:
            position = position._replace(text=position.text + _as_read(position.number), number=b"")
        if byte in _SPACE:
            return position
        if byte in b"[{":
            return self._open_container(position, byte)
        if byte in b",:]}":
            return _end_member(position, byte)
        return position._replace(text=position.text + byte, in_string=byte == b'"')

    def _open_container(self, position: _Position, bracket: bytes) -> _Position:
        is_object = bracket == b"{"
        parts = self._parts_inside(position.container) if position.container else position.root
        is_distinct = any(
            (DISTINCT_KEYS if is_object else DISTINCT_ITEMS) in part for part in parts
        )
        text = position.text + bracket
        container = _Container(
            position.container, parts, is_object, is_distinct, member_start=len(text)
        )
        return position._replace(container=container, text=text)


def _read_in_string(position: _Position, byte: bytes) -> _Position:
    in_string = position.is_escaped or byte != b'"'
    is_escaped = not position.is_escaped and byte == b"\\"
    return _Position(
        position.root, position.container, position.text + byte, b"", in_string, is_escaped
    )


def _end_member(position: _Position, byte: bytes) -> _Position | None:
    """The position after a comma, a colon or a closing bracket, or None if what it ends is a duplicate."""
    assert position.container
    container = _after_member(position.container, position.text)
    if container is None:
        return None
    text = position.text + byte
    if byte == b",":
        container = container._replace(
            member_start=len(text), num_members=container.num_members + 1
        )
    if byte in b",:":
        return position._replace(container=container, text=text)
    outer = container.outer
    if outer is None:  # the whole value has ended
        return _Position()
    # Equal objects can differ in their order, so the text has given no warning of this.
    if outer.values and _after_member(outer, text) is None:
        return None
    return position._replace(container=outer, text=text)


def _after_member(container: _Container, text: bytes) -> _Container | None:
    """Notes the member that ends the text, if one does. None if it is a duplicate."""
    if container.member_start is None or not (container.is_distinct or container.is_object):
        return container
    member = text[container.member_start :]
    try:
        value = json.loads(member)
    # the container is empty, or the schema allowed a string and this is inside it
    except ValueError:
        return container._replace(member_start=None)
    container = container._replace(member_start=None, key=str(value) if container.is_object else "")
    if not container.is_distinct:
        return container
    if comparable(value) in container.values:
        return None
    return container._replace(
        texts=(*container.texts, member), values=container.values | {comparable(value)}
    )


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
        if root := tuple(
            part for name in sorted(names) for part in self._schemas.roots.get(name, ())
        ):
            self._position = _Position(root)

    def consume(self, token_id: int, matcher: "LLMatcher") -> None:
        """Call this once the matcher has consumed the token."""
        self.note_captures(matcher)
        position = self._schemas.read(self._position, self._tokens.bytes_of[token_id])
        if position is None:
            raise GrammarError("the answer repeats an item that must be unique")
        self._position = position

    def narrow(self, mask: bytes, matcher: "LLMatcher") -> bytes:
        """The matcher's mask without the tokens that lead to a duplicate. Raises GrammarError if that leaves none."""
        if not self._position.root:
            return mask
        narrowed = bytearray(mask)
        known: dict[tuple[bytes, bytes], bool] = {}
        for group in self._groups_to_read(mask):
            for token_id in group:
                position = self._schemas.read(self._position, self._tokens.bytes_of[token_id])
                if position and self._can_avoid_duplicates(position, matcher, token_id, known):
                    break  # the rest of its group can too
                narrowed[token_id >> 3] &= ~(1 << (token_id & 7))
        if narrowed.count(0) == len(narrowed):
            raise GrammarError(
                "the schema asks for more different items or keys than it allows; lower its minimum"
            )
        return bytes(narrowed)

    def _groups_to_read(self, mask: bytes) -> list[list[int]]:
        """The allowed tokens that may lead to a duplicate: after any other, no member is the start of an earlier one.

        There can be thousands, and reading holds the GIL. So those that fare alike come as one group.
        """
        position = self._position
        tokens = self._tokens
        if not position.is_in_distinct:
            return [[token_id] for token_id in _allowed_among(tokens.second_members, mask)]
        alone = self._continuations_of_duplicates()
        if not position.in_string:
            groups = tokens.punctuation.allowed(mask, without=set())
            alone.difference_update(*groups)
        # then equal strings may be spelled differently
        elif position.is_escaped or b"\\u" in position.text:
            groups = []
            alone.update(tokens.quotes.tolist())
        else:
            for rest in position.rests_of_earlier_strings():
                alone.update(tokens.by_last_characters.get(rest, ()))
            # each of these makes a new string
            groups = tokens.string_ends.allowed(mask, without=alone)
        return groups + [
            [token_id] for token_id in _allowed_among(np.array(sorted(alone), np.int64), mask)
        ]

    def _continuations_of_duplicates(self) -> set[int]:
        """The tokens that go on as an earlier member does, whether the mask allows them or not."""
        tokens = self._tokens
        rests = set(self._position.rests_of_duplicates())
        unspaced = {rest.translate(None, _SPACE)[: tokens.longest] for rest in rests}
        prefixes = {rest[:length] for rest in unspaced for length in range(len(rest) + 1)}
        found = {
            token_id for prefix in prefixes for token_id in tokens.by_unspaced_bytes.get(prefix, ())
        }
        if self._position.in_string:  # where white space counts
            spaces = tokens.by_unspaced_bytes.get(b"", ())
            return (
                found if any(rest.startswith(b" ") for rest in rests) else found.difference(spaces)
            )
        return found.union(
            *(tokens.by_unpadded_digits.get(prefix, ()) for prefix in prefixes | {b""})
        )

    def _can_avoid_duplicates(
        self,
        position: _Position,
        matcher: "LLMatcher",
        token_id: int,
        known: dict[tuple[bytes, bytes], bool],
    ) -> bool:
        """Whether, after this token, the grammar allows some bytes that make every open member new.

        It searches depth first, a byte at a time. `known` keeps the answers by text, for the other tokens of this step.
        """
        if not position.may_repeat:
            return True
        visited = set()
        pending = [(position, matcher, token_id)]
        while pending:
            at, before, last_id = pending.pop()
            key = (at.text, at.number)
            if known.get(key):
                return True
            if (
                key in known
                or key in visited
                or len(at.number) - len(_shortest(at.number)) > _MAX_PADDING
            ):
                continue
            visited.add(key)
            after = before.deep_copy()
            after.consume_token(last_id)
            for next_id in _allowed_among(self._tokens.single_bytes, after.compute_bitmask()):
                further = self._schemas.read(at, self._tokens.bytes_of[next_id])
                if further and not further.may_repeat:
                    known[position.text, position.number] = True
                    return True
                if further:
                    pending.append((further, after, next_id))
        known |= dict.fromkeys(visited, False)
        return False


def _are_allowed(token_ids: np.ndarray, mask: bytes) -> np.ndarray:
    return (np.frombuffer(mask, np.uint8)[token_ids >> 3] >> (token_ids & 7) & 1).astype(bool)


def _allowed_among(token_ids: np.ndarray, mask: bytes) -> list[int]:
    return token_ids[_are_allowed(token_ids, mask)].tolist()
