"""Enforces what no grammar can: that a JSON array's items, or an object's keys, all differ.

The orchestrator marks such arrays and objects in the schema. In the grammar, a marked schema
follows a rule that matches nothing but is reported as a capture. From that capture on,
`DuplicateFilter` reads the output's bytes along the schema. It bans a token that would complete a
duplicate, or after which the grammar would allow only duplicates, as it does after `["red", "r`
when the only other label is "blue".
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
# This matches a token that ends the string it is in: the string's last characters, then
# punctuation, and perhaps the next quote.
_STRING_END = re.compile(rb'((?:[^"\\]|\\[^u])*)("[\s\[\]{},:]*"?)')
_STRING_BODY = re.compile(rb'(?:[^"\\]|\\.)*')
_PUNCTUATION = re.compile(rb'[\s\[\]{},:]*"?')

Parts = tuple[dict[str, Any], ...]  # the parts of a schema that may apply to one value


def build_marked_rule(schema_json: str, field: str) -> str:
    """Builds the body of a Lark rule for a marked schema, and on a second line its capture rule."""
    name = "distinct_" + hashlib.sha256(f"{field} {schema_json}".encode()).hexdigest()[:16]
    # llguidance would remove a rule that is simply empty.
    return f'{name} %json {schema_json}\n{name}[capture="{_CAPTURE_PREFIX}{name}"]: /[^\\s\\S]/?'


def comparison_key(value: Any) -> Hashable:
    """Returns a key that is equal for the values that JSON Schema calls equal.

    1 and 1.0 are equal, but 1 and true are not.
    """
    if isinstance(value, dict):
        return frozenset((key, comparison_key(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(comparison_key, value))
    return (bool, value) if isinstance(value, bool) else value


class _Container(NamedTuple):
    """An array or object that is still open. Its members are its items, or its keys."""

    outer: "_Container | None"
    parts: Parts
    is_object: bool
    is_distinct: bool  # whether its members must differ
    member_start: int | None  # in the text; None between a key and the next comma
    num_members: int = 0  # before the current one
    key: str = ""  # an object's latest key
    texts: tuple[bytes, ...] = ()  # of the earlier members, kept only if `is_distinct`
    values: frozenset[Hashable] = frozenset()  # the comparison keys of those texts


class _Position(NamedTuple):
    """The state of the JSON reader. It is immutable, so that any token can be tried from it."""

    root: Parts = ()  # empty outside a marked schema
    container: _Container | None = None  # the innermost open one
    # The text so far has no white space outside strings, and each number in its canonical spelling.
    text: bytes = b""
    number: bytes = b""  # an unfinished number, which is not yet in `text`
    in_string: bool = False
    is_escaped: bool = False

    def distinct_containers(self) -> Iterator[_Container]:
        """Yields the open containers whose members must differ, from the innermost outwards."""
        container = self.container
        while container:
            if container.is_distinct:
                yield container
            container = container.outer

    def duplicate_suffixes(self) -> Iterator[bytes]:
        """Yields the bytes that would make an unfinished member equal to an earlier one."""
        for container in self.distinct_containers():
            if container.member_start is None:
                continue
            for number in {self.number, _shortest_spelling(self.number)}:
                written = self.text[container.member_start :] + number
                yield from (
                    text[len(written) :] for text in container.texts if text.startswith(written)
                )

    def earlier_string_suffixes(self) -> set[bytes]:
        """Returns the bytes that would make the open string equal to any in an earlier member.

        Each suffix stops before the closing quote.
        """
        written = self.text[self.text.rindex(b'"') :]
        earlier = b",".join(
            text for container in self.distinct_containers() for text in container.texts
        )
        suffixes = set()
        start = earlier.find(written)
        while start >= 0:
            if suffix := _STRING_BODY.match(earlier, start + len(written)):
                suffixes.add(suffix[0])
            start = earlier.find(written, start + 1)
        return suffixes

    @property
    def may_repeat(self) -> bool:
        """Whether some unfinished member is, so far, the start of an earlier one."""
        return next(self.duplicate_suffixes(), None) is not None

    @property
    def is_in_distinct(self) -> bool:
        return next(self.distinct_containers(), None) is not None


def _shortest_spelling(number: bytes) -> bytes:
    """Shortens a number, or the start of one: 1.50, 1. and -0 become 1.5, 1 and 0."""
    if b"." in number and b"e" not in number.lower():
        number = number.rstrip(b"0").rstrip(b".")
    return b"0" if number == b"-0" else number


def _canonical_number(number: bytes) -> bytes:
    """Returns one spelling for all that a JSON reader takes for the same number: 10 for 1e1."""
    if number.strip(b"-0123456789"):
        with suppress(ValueError):
            value = float(number)
            if math.isfinite(value):
                number = f"{Decimal(repr(value)):f}".encode()
    return _shortest_spelling(number)


class _TokenGroups:
    """Tokens grouped by equal keys, so that one token of a group can be read for all of them."""

    def __init__(self, keys: dict[int, Hashable]) -> None:
        numbers: dict[Hashable, int] = {}
        self._token_ids = np.array(list(keys), np.int64)
        self._group_numbers = np.array(
            [numbers.setdefault(key, len(numbers)) for key in keys.values()], np.int64
        )

    def allowed(self, mask: bytes, without: set[int]) -> list[list[int]]:
        """Returns the groups, with only the tokens that are in `mask` and not in `without`."""
        is_allowed = _are_allowed(self._token_ids, mask)
        token_ids = self._token_ids[is_allowed].tolist()
        group_numbers = self._group_numbers[is_allowed].tolist()
        groups: dict[int, list[int]] = {}
        for token_id, number in zip(token_ids, group_numbers, strict=True):
            if token_id not in without:
                groups.setdefault(number, []).append(token_id)
        return list(groups.values())


class TokenIndex:
    """An index of the few tokens in a vocabulary that can complete a duplicate, or lead to one."""

    def __init__(self, tokenizer: "LLTokenizer") -> None:
        self.token_bytes: list[bytes] = []
        self.by_unspaced_bytes: dict[bytes, list[int]] = {}
        for token_id in range(tokenizer.vocab_size):
            is_special = tokenizer.is_special_token(token_id)
            data = b"" if is_special else tokenizer.decode_bytes([token_id])
            self.token_bytes.append(data)
            if data:
                self.by_unspaced_bytes.setdefault(data.translate(None, _SPACE), []).append(token_id)
        self.max_token_bytes = max(map(len, self.token_bytes))
        self.single_bytes = self._find_tokens(rb"(?s)\A.\Z")
        self.quotes = self._find_tokens(rb'"')
        # Only these tokens can both open a container and repeat a member in it.
        self.opening_with_comma = self._find_tokens(rb"(?s)[\[{].*,")
        # After a decimal point, 5, 50 and 500 mean the same.
        self.by_unpadded_digits: dict[bytes, list[int]] = {}
        for token_id in self._find_tokens(rb"\A\d+\Z").tolist():
            digits = self.token_bytes[token_id].rstrip(b"0")
            self.by_unpadded_digits.setdefault(digits, []).append(token_id)
        # `_group_string_ends` fills this with the tokens that end a string, by what they add to it.
        self.by_last_characters: dict[bytes, list[int]] = {}
        self.string_ends = self._group_string_ends()
        self.punctuation = self._group_punctuation()

    def _group_string_ends(self) -> _TokenGroups:
        """Groups the tokens that end the string they are in, by the punctuation after it."""
        keys: dict[int, Hashable] = {}
        for token_id in self.quotes.tolist():
            data = self.token_bytes[token_id]
            if found := _STRING_END.fullmatch(data):
                self.by_last_characters.setdefault(found[1], []).append(token_id)
                keys[token_id] = found[2].translate(None, _SPACE)
            elif not _STRING_BODY.fullmatch(data):
                keys[token_id] = token_id
        return _TokenGroups(keys)

    def _group_punctuation(self) -> _TokenGroups:
        """Groups the tokens that matter outside a string, where they differ only in white space.

        Tokens that only begin a string or only add digits are left out: they are looked up by what
        they would repeat.
        """
        keys: dict[int, Hashable] = {}
        for token_id in self._find_tokens(rb'["\[\]{},:]|\A[\s\d+\-.]+\Z').tolist():
            data = self.token_bytes[token_id]
            if _PUNCTUATION.fullmatch(data):
                keys[token_id] = data.translate(None, _SPACE)
            elif not re.fullmatch(rb'\s*"[^"]*|\d+', data):
                keys[token_id] = token_id
        return _TokenGroups(keys)

    def _find_tokens(self, pattern: bytes) -> np.ndarray:
        search = re.compile(pattern).search
        return np.array(
            [token_id for token_id, data in enumerate(self.token_bytes) if search(data)], np.int64
        )


class MarkedSchemas:
    """The marked schemas of one grammar, and a JSON reader that follows them.

    Where the cases of a union disagree, a mark in any of them counts.
    """

    def __init__(self, grammar: str) -> None:
        self.roots: dict[str, Parts] = {}  # by the name of the capture
        self._targets: dict[int, Any] = {}  # of each part with a `$ref`, by its id()
        for found in _MARKED_SCHEMA.finditer(grammar):
            schema = self._parse_schema(grammar, found.end())
            self.roots[_CAPTURE_PREFIX + found[1]] = self._expand([schema])

    def _parse_schema(self, grammar: str, start: int) -> Any:
        """Parses the schema at `start` in the grammar, and records the targets of its `$ref`s."""
        references = []

        def collect_reference(part: dict[str, Any]) -> dict[str, Any]:
            if isinstance(part.get("$ref"), str) and len(part) == 1:
                references.append(part)
            return part

        schema, _ = json.JSONDecoder(object_hook=collect_reference).raw_decode(grammar, start)
        for part in references:
            self._targets[id(part)] = schema["$defs"].get(part["$ref"].removeprefix("#/$defs/"))
        return schema

    def _expand(self, schemas: list[Any]) -> Parts:
        """Returns the schemas, with all that they include through `$ref`, `allOf` and `anyOf`."""
        parts = {}
        while schemas:
            part = schemas.pop()
            if isinstance(part, dict) and id(part) not in parts:
                parts[id(part)] = part
                schemas += part.get("allOf", ())
                schemas += part.get("anyOf", ())
                schemas.append(self._targets.get(id(part)))
        return tuple(parts.values())

    def _parts_inside(self, container: _Container) -> Parts:
        """Returns the parts that may apply to the value that is being written in a container."""
        schemas = []
        for part in container.parts:
            if container.is_object:
                other = part.get("additionalProperties")
                schemas.append(part.get("properties", {}).get(container.key, other))
                schemas += part.get("patternProperties", {}).values()
            elif container.num_members < len(part.get("prefixItems", ())):
                schemas.append(part["prefixItems"][container.num_members])
            else:
                schemas.append(part.get("items"))
        return self._expand(schemas)

    def read(self, position: _Position, data: bytes) -> _Position | None:
        """Returns the position after these bytes, or None if they complete a duplicate."""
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
            position = position._replace(
                text=position.text + _canonical_number(position.number), number=b""
            )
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
        mark = DISTINCT_KEYS if is_object else DISTINCT_ITEMS
        text = position.text + bracket
        container = _Container(
            outer=position.container,
            parts=parts,
            is_object=is_object,
            is_distinct=any(mark in part for part in parts),
            member_start=len(text),
        )
        return position._replace(container=container, text=text)


def _read_in_string(position: _Position, byte: bytes) -> _Position:
    in_string = position.is_escaped or byte != b'"'
    is_escaped = not position.is_escaped and byte == b"\\"
    # This runs for most bytes, and positional arguments are quicker than `_replace` or keywords.
    return _Position(
        position.root, position.container, position.text + byte, b"", in_string, is_escaped
    )


def _end_member(position: _Position, byte: bytes) -> _Position | None:
    """Returns the position after a comma, colon or closing bracket, or None for a duplicate."""
    assert position.container
    container = _record_member(position.container, position.text)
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
    # Equal objects can differ in the order of their keys, so the text so far may not have looked
    # like a duplicate. The closed container is therefore checked now, not at the next comma.
    if outer.values and _record_member(outer, text) is None:
        return None
    return position._replace(container=outer, text=text)


def _record_member(container: _Container, text: bytes) -> _Container | None:
    """Returns the container with the member that ends the text, or None if that is a duplicate."""
    if container.member_start is None or not (container.is_distinct or container.is_object):
        return container
    member = text[container.member_start :]
    try:
        value = json.loads(member)
    except ValueError:
        # Either the container is empty, or the schema allowed a string and this is inside it.
        return container._replace(member_start=None)
    container = container._replace(member_start=None, key=str(value) if container.is_object else "")
    if not container.is_distinct:
        return container
    if comparison_key(value) in container.values:
        return None
    return container._replace(
        texts=(*container.texts, member), values=container.values | {comparison_key(value)}
    )


class DuplicateFilter:
    """The filter that removes duplicates from one sequence's token masks, beside its matcher.

    What it bans depends on the grammar and the sequence's tokens alone.
    """

    def __init__(self, schemas: MarkedSchemas, tokens: TokenIndex) -> None:
        self._schemas = schemas
        self._tokens = tokens
        self._position = _Position()
        self._num_captures = 0

    def check_captures(self, matcher: "LLMatcher") -> None:
        """Restarts the reader if the matcher has reached the start of a marked schema."""
        captures = matcher.get_captures()
        names = {name for name, _ in captures[self._num_captures :]}
        self._num_captures = len(captures)
        root = tuple(part for name in sorted(names) for part in self._schemas.roots.get(name, ()))
        if root:
            self._position = _Position(root)

    def consume(self, token_id: int, matcher: "LLMatcher") -> None:
        """Reads a token. Call this after the matcher has consumed it."""
        self.check_captures(matcher)
        position = self._schemas.read(self._position, self._tokens.token_bytes[token_id])
        if position is None:
            raise GrammarError("the output repeats an item that must be unique")
        self._position = position

    def narrow_mask(self, mask: bytes, matcher: "LLMatcher") -> bytes:
        """Returns the matcher's mask without the tokens that lead to a duplicate.

        Raises GrammarError if that leaves no token.
        """
        if not self._position.root:
            return mask
        narrowed = bytearray(mask)
        cache: dict[tuple[bytes, bytes], bool] = {}
        for group in self._groups_to_read(mask):
            for token_id in group:
                position = self._schemas.read(self._position, self._tokens.token_bytes[token_id])
                if position and self._can_avoid_duplicates(position, matcher, token_id, cache):
                    break  # so can the rest of its group
                narrowed[token_id >> 3] &= ~(1 << (token_id & 7))
        if narrowed.count(0) == len(narrowed):
            raise GrammarError(
                "the schema asks for more different items or keys than it allows; lower its minimum"
            )
        return bytes(narrowed)

    def _groups_to_read(self, mask: bytes) -> list[list[int]]:
        """Returns the allowed tokens that may lead to a duplicate, in groups that fare alike.

        After any other token, no member is the start of an earlier one. There can be thousands of
        these tokens, and reading holds the GIL, so the groups let one be read for many.
        """
        position = self._position
        tokens = self._tokens
        if not position.is_in_distinct:
            return [[token_id] for token_id in _allowed_among(tokens.opening_with_comma, mask)]
        singles = self._continuations_of_duplicates()
        if not position.in_string:
            groups = tokens.punctuation.allowed(mask, without=set())
            singles.difference_update(*groups)
        elif position.is_escaped or b"\\u" in position.text:
            # With escapes, equal strings may be spelled differently.
            groups = []
            singles.update(tokens.quotes.tolist())
        else:
            for suffix in position.earlier_string_suffixes():
                singles.update(tokens.by_last_characters.get(suffix, ()))
            # Any other token that ends the string makes a new one.
            groups = tokens.string_ends.allowed(mask, without=singles)
        allowed_singles = _allowed_among(np.array(sorted(singles), np.int64), mask)
        return groups + [[token_id] for token_id in allowed_singles]

    def _continuations_of_duplicates(self) -> set[int]:
        """Returns the tokens that continue as an earlier member does, whether allowed or not."""
        tokens = self._tokens
        suffixes = set(self._position.duplicate_suffixes())
        unspaced = {suffix.translate(None, _SPACE)[: tokens.max_token_bytes] for suffix in suffixes}
        prefixes = {suffix[:length] for suffix in unspaced for length in range(len(suffix) + 1)}
        found = {
            token_id for prefix in prefixes for token_id in tokens.by_unspaced_bytes.get(prefix, ())
        }
        if not self._position.in_string:
            digit_tokens = (
                tokens.by_unpadded_digits.get(prefix, ()) for prefix in prefixes | {b""}
            )
            return found.union(*digit_tokens)
        # White space counts inside a string, so it continues only a duplicate that has it next.
        if any(suffix.startswith(b" ") for suffix in suffixes):
            return found
        return found.difference(tokens.by_unspaced_bytes.get(b"", ()))

    def _can_avoid_duplicates(
        self,
        position: _Position,
        matcher: "LLMatcher",
        token_id: int,
        cache: dict[tuple[bytes, bytes], bool],
    ) -> bool:
        """Returns whether, after this token, the grammar lets every open member still be new.

        It searches depth first, a byte at a time. `cache` keeps the results by text, for the other
        tokens of this step.
        """
        if not position.may_repeat:
            return True
        visited = set()
        pending = [(position, matcher, token_id)]
        while pending:
            current, parent_matcher, last_id = pending.pop()
            key = (current.text, current.number)
            if cache.get(key):
                return True
            if key in cache or key in visited:
                continue
            if len(current.number) - len(_shortest_spelling(current.number)) > _MAX_PADDING:
                continue
            visited.add(key)
            child_matcher = parent_matcher.deep_copy()
            child_matcher.consume_token(last_id)
            mask = child_matcher.compute_bitmask()
            for next_id in _allowed_among(self._tokens.single_bytes, mask):
                next_position = self._schemas.read(current, self._tokens.token_bytes[next_id])
                if next_position and not next_position.may_repeat:
                    cache[position.text, position.number] = True
                    return True
                if next_position:
                    pending.append((next_position, child_matcher, next_id))
        cache |= dict.fromkeys(visited, False)
        return False


def _are_allowed(token_ids: np.ndarray, mask: bytes) -> np.ndarray:
    return (np.frombuffer(mask, np.uint8)[token_ids >> 3] >> (token_ids & 7) & 1).astype(bool)


def _allowed_among(token_ids: np.ndarray, mask: bytes) -> list[int]:
    return token_ids[_are_allowed(token_ids, mask)].tolist()
