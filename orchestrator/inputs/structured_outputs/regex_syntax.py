r"""Parses the regexes of JSON schemas, which are written for JavaScript, Python or Rust, and spells them for Rust.

Those dialects disagree on what `\d`, `\w`, `\s`, `.` and `$` match. Each is read here in its narrowest sense, and under
a negation in its widest, so that whatever matches the result matches the original in all three.
"""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import product

from orchestrator.inputs.structured_outputs.schema_errors import SchemaError, WorkBudget

Ranges = tuple[tuple[int, int], ...]  # of code points: sorted, apart, and with both ends included
_LAST_CODE = 0x10FFFF


@dataclass(frozen=True, eq=False)
class Chars:
    """One character of a set."""

    ranges: Ranges
    properties: str = ""  # such as \p{L}, which only llguidance can look up
    is_negated: bool = False  # only with properties


@dataclass(frozen=True, eq=False)
class Alternation:
    branches: "tuple[Nodes, ...]"


@dataclass(frozen=True, eq=False)
class Repeat:
    body: "Nodes"
    least: int
    most: int | None


@dataclass(frozen=True, eq=False)
class Lookaround:
    """A look-ahead or a look-behind."""

    body: "Nodes"
    is_behind: bool
    is_negated: bool


Node = Chars | Alternation | Repeat | Lookaround
Nodes = tuple[Node, ...]

ANY_CHAR = Chars(((0, _LAST_CODE),))
ANY_TEXT = Repeat((ANY_CHAR,), 0, None)
START = Lookaround((ANY_CHAR,), is_behind=True, is_negated=True)
END = Lookaround((ANY_CHAR,), is_behind=False, is_negated=True)

_QUANTIFIER = re.compile(r"[*+?]|\{(\d{1,9})(,(\d{0,9}))?\}")
_GROUP_START = re.compile(
    r"\?(?:(?P<look><?[=!])|P?<(?P<name>\w+)>|(?P<on>[aimsux]*)(?:-(?P<off>[imsx]+))?(?P<end>[:)]))"
)
_BACK_REFERENCE = re.compile(r"\\([1-9]\d?)|\\k<(\w+)>|\(\?P=(\w+)\)")
_CODE_ESCAPE = re.compile(
    r"[xuU]\{([0-9a-fA-F]{1,6})\}|x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})"
)
_LOW_SURROGATE = re.compile(r"\\u([dD][c-fC-F][0-9a-fA-F]{2})")
_PROPERTY = re.compile(r"[pP](?:\{[\w= -]+\}|[A-Z])")
_POSIX_CLASS = re.compile(r"\[:\^?[a-z]+:\]")
_IGNORED_IF_VERBOSE = re.compile(r"(?:\s|#.*)*")
_CONTROLS = {"0": 0, "a": 7, "b": 8, "t": 9, "n": 10, "v": 11, "f": 12, "r": 13}
_WORD_EDGES = {"b": r"(?<=\w)(?!\w)|(?<!\w)(?=\w)", "B": r"(?<=\w)(?=\w)|(?<!\w)(?!\w)"}
_WORD: Ranges = ((48, 57), (65, 90), (95, 95), (97, 122))
_NARROW_CLASSES: dict[str, Ranges] = {"d": ((48, 57),), "w": _WORD, "s": ((9, 13), (32, 32))}
_NEWLINE: Ranges = ((10, 10),)
_LINE_ENDS: Ranges = ((10, 10), (13, 13), (0x2028, 0x2029))
_MAX_REFERENCED_TEXTS = 128
_LAST_CASED_CODE = 0x58F  # Latin, Greek, Cyrillic and Armenian


def parse(pattern: str, budget: WorkBudget, is_wide: bool = False) -> Nodes:
    """A back-reference is written out: the pattern is read again for each text that its group can match."""
    parser = _Parser(pattern, budget, {})
    nodes = parser.whole(is_wide)
    if not parser.referenced:
        return nodes
    groups = {number: parser.groups[number] for number in sorted(parser.referenced)}
    always_matched = set(nodes)
    if not all(always_matched.issuperset(body) for body in groups.values()):
        raise SchemaError(
            "the pattern refers back to a group that may be skipped or repeated; write the cases out"
        )
    texts = _combinations([_texts_of(body, budget) for body in groups.values()])
    cases = [
        _Parser(pattern, budget, dict(zip(groups, each, strict=True))).whole(is_wide)
        for each in texts
    ]
    return (Alternation(tuple(cases)),)


def _texts_of(nodes: Nodes, budget: WorkBudget) -> list[Nodes]:
    """Each text that they match, as single characters."""
    options: list[list[Nodes]] = []
    for node in nodes:
        if isinstance(node, Chars) and not node.properties:
            _check_few(sum(high - low + 1 for low, high in node.ranges))
            options.append(
                [
                    (Chars(((code, code),)),)
                    for low, high in node.ranges
                    for code in range(low, high + 1)
                ]
            )
        elif isinstance(node, Alternation):
            options.append([text for branch in node.branches for text in _texts_of(branch, budget)])
        elif isinstance(node, Repeat) and node.most is not None and node.most <= 2:
            counts = range(node.least, node.most + 1)
            options.append(
                [text for count in counts for text in _texts_of(node.body * count, budget)]
            )
        else:
            _check_few(math.inf)
        budget.spend(_MAX_REFERENCED_TEXTS + sum(map(len, options[-1])))
    return [tuple(node for text in each for node in text) for each in _combinations(options)]


def _combinations(options: list[list[Nodes]]) -> Iterable[tuple[Nodes, ...]]:
    _check_few(math.prod(map(len, options)))
    return product(*options)


def _check_few(num_texts: float) -> None:
    if num_texts > _MAX_REFERENCED_TEXTS:
        raise SchemaError(
            f"the pattern refers back to groups that match more than {_MAX_REFERENCED_TEXTS} texts, "
            "which no grammar can enforce; remove the back-reference"
        )


def spell(nodes: Nodes, budget: WorkBudget) -> str:
    """In the syntax of Rust's regex crate. The nodes must hold no Look."""
    parts = []
    for node in nodes:
        if isinstance(node, Chars):
            budget.spend(2 * len(node.ranges) - 1)
            parts.append(spell_chars(node))
        elif isinstance(node, Alternation):
            parts.append(f"(?:{'|'.join(spell(branch, budget) for branch in node.branches)})")
        else:
            assert isinstance(node, Repeat)
            most = "" if node.most is None else node.most
            parts.append(f"(?:{spell(node.body, budget)}){{{node.least},{most}}}")
    return "".join(parts)


def spell_chars(chars: Chars) -> str:
    ranges = chars.ranges
    if len(ranges) == 1 and ranges[0][0] == ranges[0][1] and not chars.properties:
        return _spell_code(ranges[0][0])
    if ranges and ranges[-1][1] >= 0xD800:  # Rust has no surrogates
        ranges = complement(union([*complement(ranges), (0xD800, 0xDFFF)]))
    listed = "".join(
        _spell_code(low) + (f"-{_spell_code(high)}" if high > low else "") for low, high in ranges
    )
    if not (listed or chars.properties):
        return r"[^\s\S]"
    return f"[{'^' * chars.is_negated}{listed}{chars.properties}]"


def union(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        else:
            merged.append((low, high))
    return tuple(merged)


def complement(ranges: Ranges) -> Ranges:
    lows = [0, *(high + 1 for _, high in ranges)]
    highs = [*(low - 1 for low, _ in ranges), _LAST_CODE]
    return tuple((low, high) for low, high in zip(lows, highs, strict=True) if low <= high)


def _spell_code(code: int) -> str:
    return chr(code) if code < 128 and chr(code).isalnum() else f"\\x{{{code:X}}}"


@cache
def _class_ranges(letter: str, is_wide: bool) -> Ranges:
    r"""Of `\d`, `\w`, `\s` or their capitals."""
    if letter.isupper():
        return complement(_class_ranges(letter.lower(), not is_wide))
    if not is_wide:
        return _NARROW_CLASSES[letter]
    if letter == "w":
        return (*_WORD, (128, _LAST_CODE))
    characters = "".join(map(chr, range(0x20000)))
    runs = re.finditer(r"\d+" if letter == "d" else r"[\s\ufeff]+", characters)
    return tuple((run.start(), run.end() - 1) for run in runs)


class _Parser:
    def __init__(self, pattern: str, budget: WorkBudget, fixed_groups: dict[int, Nodes]) -> None:
        """`fixed_groups` has, by number, the one text that some groups are to match."""
        budget.spend(6 * len(pattern))
        self.groups: dict[int, Nodes] = {}  # the capturing ones that have been closed, by number
        self.referenced: set[int] = set()
        self._fixed_groups = fixed_groups
        self._group_numbers: dict[str, int] = {}  # by name, and by their digits
        self._num_groups = 0
        self._pattern = pattern
        self._budget = budget
        self._at = 0
        self._flags: set[str] = set()

    def whole(self, is_wide: bool) -> Nodes:
        nodes = self._choice(is_wide)
        if self._at < len(self._pattern):
            raise self._error("a `)` that closes nothing")
        return nodes

    def _error(self, what: str) -> SchemaError:
        return SchemaError(f"the pattern has {what}, near character {self._at}")

    def _take(self, text: str) -> bool:
        is_next = self._pattern.startswith(text, self._at)
        if is_next:
            self._at += len(text)
        return is_next

    def _match(self, syntax: re.Pattern[str]) -> re.Match[str] | None:
        found = syntax.match(self._pattern, self._at)
        if found:
            self._at = found.end()
        return found

    def _next_char(self) -> str:
        if self._at == len(self._pattern):
            raise self._error("an unfinished escape or `[`")
        self._at += 1
        return self._pattern[self._at - 1]

    def _choice(self, is_wide: bool) -> Nodes:
        branches = [self._sequence(is_wide)]
        while self._take("|"):
            branches.append(self._sequence(is_wide))
        return branches[0] if len(branches) == 1 else (Alternation(tuple(branches)),)

    def _sequence(self, is_wide: bool) -> Nodes:
        nodes: list[Node] = []
        self._skip_comments()
        while self._pattern[self._at : self._at + 1] not in ("", "|", ")"):
            atom = self._atom(is_wide)
            self._skip_comments()
            while quantifier := self._match(_QUANTIFIER):
                atom = (self._repeat(atom, quantifier),)
            self._skip_comments()
            nodes += atom
        return tuple(nodes)

    def _skip_comments(self) -> None:
        if "x" in self._flags:
            self._match(_IGNORED_IF_VERBOSE)

    def _repeat(self, body: Nodes, quantifier: re.Match[str]) -> Repeat:
        if self._take("+"):
            raise self._error("a possessive quantifier, which cannot be enforced")
        self._take("?")  # a lazy quantifier matches the same strings
        if quantifier[1] is None:
            return Repeat(body, int(quantifier[0] == "+"), 1 if quantifier[0] == "?" else None)
        least = int(quantifier[1])
        if not quantifier[2]:
            return Repeat(body, least, least)
        most = int(quantifier[3]) if quantifier[3] else None
        if most is not None and most < least:
            raise self._error("a repetition whose bounds are out of order")
        return Repeat(body, least, most)

    def _atom(self, is_wide: bool) -> Nodes:
        if reference := self._match(_BACK_REFERENCE):
            number = self._group_numbers.get("".join(reference.groups("")), 0)
            if is_wide or number not in self.groups:
                raise self._error(
                    "a back-reference under a negation or before its group, which cannot be enforced"
                )
            self.referenced.add(number)
            return self._fixed_groups.get(number, ())
        char = self._next_char()
        if char == "(":
            return self._group(is_wide)
        if char == "[":
            return (self._bracketed_class(is_wide),)
        if char == ".":
            return (
                ANY_CHAR
                if "s" in self._flags
                else Chars(complement(_NEWLINE if is_wide else _LINE_ENDS)),
            )
        if char in "^$":
            return self._anchor(char, is_wide)
        if char in "*+?":
            raise self._error(f"a `{char}` that repeats nothing")
        if char != "\\":
            return (Chars(self._with_other_cases(((ord(char), ord(char)),))),)
        letter = self._pattern[self._at : self._at + 1]
        if letter in ("A", "z", "Z"):
            self._at += 1
            return (START if letter == "A" else END,)
        if letter in _WORD_EDGES:
            self._at += 1
            return parse(_WORD_EDGES[letter], self._budget, is_wide)
        escaped = self._escape(is_wide)
        return (
            Chars(self._with_other_cases(((escaped, escaped),)))
            if isinstance(escaped, int)
            else escaped,
        )

    def _anchor(self, char: str, is_wide: bool) -> Nodes:
        if "m" in self._flags:
            return (
                Lookaround((Chars(complement(_NEWLINE)),), is_behind=char == "^", is_negated=True),
            )
        if char == "^":
            return (START,)
        if is_wide:  # Python's `$` also matches before a last line break
            return (
                Lookaround(
                    (Repeat((Chars(_NEWLINE),), 0, 1), END), is_behind=False, is_negated=False
                ),
            )
        return (END,)

    def _group(self, is_wide: bool) -> Nodes:
        outer_flags = self._flags
        start = self._match(_GROUP_START)
        if start is None and self._take("?"):
            raise self._error("a kind of group that cannot be enforced")
        if start and start["end"]:
            self._flags = (self._flags | set(start["on"])) - set(start["off"] or "")
            if start["end"] == ")":  # the flags hold to the end of the enclosing group
                return ()
        look = start["look"] if start else None
        is_negated = bool(look and look.endswith("!"))
        number = (
            self._number_group(start["name"] if start else "")
            if start is None or start["name"]
            else 0
        )
        body = self._choice(is_wide != is_negated)
        if not self._take(")"):
            raise self._error("a `(` that is never closed")
        self._flags = outer_flags
        if look:
            return (Lookaround(body, look.startswith("<"), is_negated),)
        if number:
            self.groups[number] = body
        return self._fixed_groups.get(number, body)

    def _number_group(self, name: str) -> int:
        self._num_groups += 1
        self._group_numbers[name] = self._num_groups
        self._group_numbers[str(self._num_groups)] = self._num_groups
        return self._num_groups

    def _bracketed_class(self, is_wide: bool) -> Chars:
        is_negated = self._take("^")
        start = self._at
        if (
            is_negated
            and self._pattern.startswith("]", start)
            and "]" not in self._pattern[start + 1 : start + 9]
        ):
            self._at += 1
            return ANY_CHAR  # JavaScript's [^]
        ranges: list[tuple[int, int]] = []
        properties = ""
        while self._at == start or not self._take("]"):
            member = self._class_member(is_wide != is_negated)
            if isinstance(member, Chars):
                ranges += member.ranges
                properties += member.properties
            elif self._pattern.startswith("-]", self._at) or not self._take("-"):
                ranges.append((member, member))
            else:
                last = self._class_member(is_wide)
                if isinstance(last, Chars) or last < member:
                    raise self._error("a range of characters that is out of order")
                ranges.append((member, last))
        source = self._pattern[start : self._at - 1]
        if "[" in source and re.search(r"(?:&&|--|~~)\[", source):
            raise self._error("an operation on classes, which validators read differently")
        # such as [\s\S]
        if source.lower() in (r"\s\s", r"\d\d", r"\w\w") and source[1] != source[3]:
            ranges = list(ANY_CHAR.ranges)
        members = self._with_other_cases(union(ranges))
        if properties:
            return Chars(members, properties, is_negated)
        return Chars(complement(members) if is_negated else members)

    def _class_member(self, is_wide: bool) -> int | Chars:
        if posix := self._match(_POSIX_CLASS):
            return Chars((), posix[0])
        char = self._next_char()
        return self._escape(is_wide) if char == "\\" else ord(char)

    def _escape(self, is_wide: bool) -> int | Chars:
        """What follows a backslash: one code point, or a class."""
        if named := self._match(_PROPERTY):
            return Chars((), "\\" + named[0])
        if digits := self._match(_CODE_ESCAPE):
            code = int("".join(digits.groups("")), 16)
            if 0xD800 <= code < 0xDC00 and (low := self._match(_LOW_SURROGATE)):
                return 0x10000 + ((code - 0xD800) << 10) + int(low[1], 16) - 0xDC00
            if code > _LAST_CODE:
                raise self._error("an escape beyond Unicode")
            return code
        char = self._next_char()
        if char in "dDwWsS":
            ranges = _class_ranges(char, is_wide)
            self._budget.spend(len(ranges))
            return Chars(ranges)
        if char.isascii() and char.isalnum() and char not in _CONTROLS:
            raise self._error(f"the unknown escape \\{char}")
        return _CONTROLS.get(char, ord(char))

    def _with_other_cases(self, ranges: Ranges) -> Ranges:
        if "i" not in self._flags:
            return ranges
        codes = [
            code for low, high in ranges for code in range(low, min(high, _LAST_CASED_CODE) + 1)
        ]
        self._budget.spend(2 * len(codes))
        others = [ord(other) for code in codes if len(other := chr(code).swapcase()) == 1]
        return union([*ranges, *((code, code) for code in others)])
