r"""Parses the regexes of JSON schemas, and writes them in the syntax of llguidance (Rust's).

A schema's regex may be meant for JavaScript, Python or Rust, which disagree on what `\d`, `\w`,
`\s`, `.` and `$` match. Each is read here in its narrowest sense, and under a negation in its
widest (`is_wide`), so that whatever matches the result matches the original in all three.
"""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import product

from orchestrator.inputs.structured_outputs.schema_errors import SchemaError, WorkBudget

Ranges = tuple[tuple[int, int], ...]  # of code points: sorted, disjoint, and inclusive
_LAST_CODE = 0x10FFFF


@dataclass(frozen=True, eq=False)
class Chars:
    """A character class, which matches one character."""

    ranges: Ranges
    properties: str = ""  # such as \p{L}, which only llguidance can look up
    is_negated: bool = False  # only with properties


@dataclass(frozen=True, eq=False)
class Alternation:
    """A choice between branches: `a|b`."""

    branches: "tuple[Nodes, ...]"


@dataclass(frozen=True, eq=False)
class Repeat:
    """A body with a quantifier: `*`, `+`, `?` or `{m,n}`."""

    body: "Nodes"
    min_count: int
    max_count: int | None  # None is unbounded


@dataclass(frozen=True, eq=False)
class Lookaround:
    """A look-ahead or a look-behind."""

    body: "Nodes"
    is_behind: bool
    is_negated: bool


Node = Chars | Alternation | Repeat | Lookaround
Nodes = tuple[Node, ...]

ANY_CHAR = Chars(((0, _LAST_CODE),))
ANY_TEXT = Repeat((ANY_CHAR,), min_count=0, max_count=None)
# The anchors are look-arounds too: no character comes before START, or after END.
START = Lookaround((ANY_CHAR,), is_behind=True, is_negated=True)
END = Lookaround((ANY_CHAR,), is_behind=False, is_negated=True)

_QUANTIFIER = re.compile(r"[*+?]|\{(\d{1,9})(,(\d{0,9}))?\}")
_GROUP_START = re.compile(
    r"\?(?:(?P<look><?[=!])"
    r"|P?<(?P<name>\w+)>"
    r"|(?P<on>[aimsux]*)(?:-(?P<off>[imsx]+))?(?P<end>[:)]))"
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
    """Parses a regex into a sequence of nodes.

    Back-references are expanded: the pattern is parsed again for each text that their groups can
    match.
    """
    parser = _RegexParser(pattern, budget, fixed_groups={})
    nodes = parser.parse(is_wide)
    if not parser.referenced:
        return nodes
    groups = {number: parser.groups[number] for number in sorted(parser.referenced)}
    always_matched = set(nodes)
    if not all(always_matched.issuperset(body) for body in groups.values()):
        raise SchemaError(
            "the pattern refers back to a group that may be skipped or repeated; "
            "write the cases out"
        )
    cases = []
    for texts in _combinations([_enumerate_texts(body, budget) for body in groups.values()]):
        fixed_groups = dict(zip(groups, texts, strict=True))
        cases.append(_RegexParser(pattern, budget, fixed_groups).parse(is_wide))
    return (Alternation(tuple(cases)),)


def _enumerate_texts(nodes: Nodes, budget: WorkBudget) -> list[Nodes]:
    """Lists every text that the nodes match, each as a sequence of single characters."""
    options: list[list[Nodes]] = []
    for node in nodes:
        if isinstance(node, Chars) and not node.properties:
            _check_num_texts(sum(high - low + 1 for low, high in node.ranges))
            codes = [code for low, high in node.ranges for code in range(low, high + 1)]
            options.append([(_single_char(code),) for code in codes])
        elif isinstance(node, Alternation):
            options.append(
                [text for branch in node.branches for text in _enumerate_texts(branch, budget)]
            )
        elif isinstance(node, Repeat) and node.max_count is not None and node.max_count <= 2:
            counts = range(node.min_count, node.max_count + 1)
            options.append(
                [text for count in counts for text in _enumerate_texts(node.body * count, budget)]
            )
        else:
            _check_num_texts(math.inf)
        budget.spend(_MAX_REFERENCED_TEXTS + sum(map(len, options[-1])))
    return [tuple(node for text in texts for node in text) for texts in _combinations(options)]


def _single_char(code: int) -> Chars:
    return Chars(((code, code),))


def _combinations(options: list[list[Nodes]]) -> Iterable[tuple[Nodes, ...]]:
    _check_num_texts(math.prod(map(len, options)))
    return product(*options)


def _check_num_texts(num_texts: float) -> None:
    if num_texts > _MAX_REFERENCED_TEXTS:
        raise SchemaError(
            f"the pattern refers back to groups that match more than {_MAX_REFERENCED_TEXTS} "
            "texts, which no grammar can enforce; remove the back-reference"
        )


def write_regex(nodes: Nodes, budget: WorkBudget) -> str:
    """Writes nodes in the syntax of Rust's regex crate. They must hold no Lookaround."""
    parts = []
    for node in nodes:
        if isinstance(node, Chars):
            budget.spend(2 * len(node.ranges) - 1)
            parts.append(write_chars(node))
        elif isinstance(node, Alternation):
            parts.append(f"(?:{'|'.join(write_regex(branch, budget) for branch in node.branches)})")
        else:
            assert isinstance(node, Repeat)
            max_count = "" if node.max_count is None else node.max_count
            parts.append(f"(?:{write_regex(node.body, budget)}){{{node.min_count},{max_count}}}")
    return "".join(parts)


def write_chars(chars: Chars) -> str:
    ranges = chars.ranges
    if len(ranges) == 1 and ranges[0][0] == ranges[0][1] and not chars.properties:
        return _write_code_point(ranges[0][0])
    if ranges and ranges[-1][1] >= 0xD800:  # Rust has no surrogates
        ranges = complement(union([*complement(ranges), (0xD800, 0xDFFF)]))
    listed = "".join(
        _write_code_point(low) + (f"-{_write_code_point(high)}" if high > low else "")
        for low, high in ranges
    )
    if not (listed or chars.properties):
        return r"[^\s\S]"
    return f"[{'^' * chars.is_negated}{listed}{chars.properties}]"


def union(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """Sorts ranges, and merges those that overlap or touch."""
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


def _write_code_point(code: int) -> str:
    return chr(code) if code < 128 and chr(code).isalnum() else f"\\x{{{code:X}}}"


@cache
def _class_ranges(letter: str, is_wide: bool) -> Ranges:
    r"""Returns the ranges of `\d`, `\w`, `\s` or their capitals, in the narrow or wide sense."""
    if letter.isupper():
        return complement(_class_ranges(letter.lower(), not is_wide))
    if not is_wide:
        return _NARROW_CLASSES[letter]
    if letter == "w":
        return (*_WORD, (128, _LAST_CODE))
    characters = "".join(map(chr, range(0x20000)))
    runs = re.finditer(r"\d+" if letter == "d" else r"[\s\ufeff]+", characters)
    return tuple((run.start(), run.end() - 1) for run in runs)


class _RegexParser:
    """A recursive-descent parser for one regex.

    `fixed_groups` has, by group number, the one text that a group and its back-references stand
    for.
    """

    def __init__(self, pattern: str, budget: WorkBudget, fixed_groups: dict[int, Nodes]) -> None:
        budget.spend(6 * len(pattern))
        self.groups: dict[int, Nodes] = {}  # the bodies of the closed capturing groups, by number
        self.referenced: set[int] = set()  # the groups that have a back-reference
        self._fixed_groups = fixed_groups
        self._group_numbers: dict[str, int] = {}  # by name, and by number as a string
        self._num_groups = 0
        self._pattern = pattern
        self._budget = budget
        self._position = 0
        self._flags: set[str] = set()

    def parse(self, is_wide: bool) -> Nodes:
        nodes = self._parse_alternation(is_wide)
        if self._position < len(self._pattern):
            raise self._error("a `)` that closes nothing")
        return nodes

    def _error(self, what: str) -> SchemaError:
        return SchemaError(f"the pattern has {what}, near character {self._position}")

    def _take(self, text: str) -> bool:
        """Consumes `text` if it comes next, and returns whether it did."""
        is_next = self._pattern.startswith(text, self._position)
        if is_next:
            self._position += len(text)
        return is_next

    def _match(self, syntax: re.Pattern[str]) -> re.Match[str] | None:
        """Consumes and returns a match of `syntax`, if one comes next."""
        found = syntax.match(self._pattern, self._position)
        if found:
            self._position = found.end()
        return found

    def _next_char(self) -> str:
        if self._position == len(self._pattern):
            raise self._error("an unfinished escape or `[`")
        self._position += 1
        return self._pattern[self._position - 1]

    def _parse_alternation(self, is_wide: bool) -> Nodes:
        branches = [self._parse_sequence(is_wide)]
        while self._take("|"):
            branches.append(self._parse_sequence(is_wide))
        return branches[0] if len(branches) == 1 else (Alternation(tuple(branches)),)

    def _parse_sequence(self, is_wide: bool) -> Nodes:
        nodes: list[Node] = []
        self._skip_comments()
        while self._pattern[self._position : self._position + 1] not in ("", "|", ")"):
            atom = self._parse_atom(is_wide)
            self._skip_comments()
            while quantifier := self._match(_QUANTIFIER):
                atom = (self._parse_repeat(atom, quantifier),)
            self._skip_comments()
            nodes += atom
        return tuple(nodes)

    def _skip_comments(self) -> None:
        if "x" in self._flags:
            self._match(_IGNORED_IF_VERBOSE)

    def _parse_repeat(self, body: Nodes, quantifier: re.Match[str]) -> Repeat:
        if self._take("+"):
            raise self._error("a possessive quantifier, which cannot be enforced")
        self._take("?")  # a lazy quantifier matches the same strings
        if quantifier[1] is None:
            min_count = 1 if quantifier[0] == "+" else 0
            return Repeat(body, min_count, max_count=1 if quantifier[0] == "?" else None)
        min_count = int(quantifier[1])
        if not quantifier[2]:
            return Repeat(body, min_count, min_count)
        max_count = int(quantifier[3]) if quantifier[3] else None
        if max_count is not None and max_count < min_count:
            raise self._error("a repetition whose bounds are out of order")
        return Repeat(body, min_count, max_count)

    def _parse_atom(self, is_wide: bool) -> Nodes:
        if reference := self._match(_BACK_REFERENCE):
            number = self._group_numbers.get("".join(reference.groups("")), 0)
            if is_wide or number not in self.groups:
                raise self._error(
                    "a back-reference under a negation or before its group, "
                    "which cannot be enforced"
                )
            self.referenced.add(number)
            return self._fixed_groups.get(number, ())
        char = self._next_char()
        if char == "(":
            return self._parse_group(is_wide)
        if char == "[":
            return (self._parse_bracketed_class(is_wide),)
        if char == ".":
            if "s" in self._flags:
                return (ANY_CHAR,)
            return (Chars(complement(_NEWLINE if is_wide else _LINE_ENDS)),)
        if char in "^$":
            return self._parse_anchor(char, is_wide)
        if char in "*+?":
            raise self._error(f"a `{char}` that repeats nothing")
        if char != "\\":
            return (self._literal(ord(char)),)
        letter = self._pattern[self._position : self._position + 1]
        if letter in ("A", "z", "Z"):
            self._position += 1
            return (START if letter == "A" else END,)
        if letter in _WORD_EDGES:
            self._position += 1
            return parse(_WORD_EDGES[letter], self._budget, is_wide)
        escaped = self._parse_escape(is_wide)
        return (self._literal(escaped) if isinstance(escaped, int) else escaped,)

    def _literal(self, code: int) -> Chars:
        return Chars(self._with_other_cases(((code, code),)))

    def _parse_anchor(self, char: str, is_wide: bool) -> Nodes:
        if "m" in self._flags:
            not_newline = Chars(complement(_NEWLINE))
            return (Lookaround((not_newline,), is_behind=char == "^", is_negated=True),)
        if char == "^":
            return (START,)
        if is_wide:  # Python's `$` also matches before a last line break
            optional_newline = Repeat((Chars(_NEWLINE),), min_count=0, max_count=1)
            return (Lookaround((optional_newline, END), is_behind=False, is_negated=False),)
        return (END,)

    def _parse_group(self, is_wide: bool) -> Nodes:
        """Parses a group, a look-around or inline flags, after the opening parenthesis."""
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
        number = 0  # for a group that does not capture
        if start is None or start["name"]:
            number = self._number_group(start["name"] if start else "")
        body = self._parse_alternation(is_wide != is_negated)
        if not self._take(")"):
            raise self._error("a `(` that is never closed")
        self._flags = outer_flags
        if look:
            return (Lookaround(body, is_behind=look.startswith("<"), is_negated=is_negated),)
        if number:
            self.groups[number] = body
        return self._fixed_groups.get(number, body)

    def _number_group(self, name: str) -> int:
        self._num_groups += 1
        self._group_numbers[name] = self._num_groups
        self._group_numbers[str(self._num_groups)] = self._num_groups
        return self._num_groups

    def _parse_bracketed_class(self, is_wide: bool) -> Chars:
        is_negated = self._take("^")
        start = self._position
        if (
            is_negated
            and self._pattern.startswith("]", start)
            and "]" not in self._pattern[start + 1 : start + 9]
        ):
            self._position += 1
            return ANY_CHAR  # JavaScript's [^]
        ranges: list[tuple[int, int]] = []
        properties = ""
        while self._position == start or not self._take("]"):
            member = self._parse_class_member(is_wide != is_negated)
            if isinstance(member, Chars):
                ranges += member.ranges
                properties += member.properties
            elif self._pattern.startswith("-]", self._position) or not self._take("-"):
                ranges.append((member, member))
            else:
                last = self._parse_class_member(is_wide)
                if isinstance(last, Chars) or last < member:
                    raise self._error("a range of characters that is out of order")
                ranges.append((member, last))
        source = self._pattern[start : self._position - 1]
        if "[" in source and re.search(r"(?:&&|--|~~)\[", source):
            raise self._error("an operation on classes, which validators read differently")
        # A class beside its complement, such as [\s\S], matches any character in every dialect.
        if source.lower() in (r"\s\s", r"\d\d", r"\w\w") and source[1] != source[3]:
            ranges = list(ANY_CHAR.ranges)
        members = self._with_other_cases(union(ranges))
        if properties:
            return Chars(members, properties, is_negated)
        return Chars(complement(members) if is_negated else members)

    def _parse_class_member(self, is_wide: bool) -> int | Chars:
        if posix := self._match(_POSIX_CLASS):
            return Chars((), posix[0])
        char = self._next_char()
        return self._parse_escape(is_wide) if char == "\\" else ord(char)

    def _parse_escape(self, is_wide: bool) -> int | Chars:
        """Parses what follows a backslash, into one code point or a class."""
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
        """Adds each letter's other case to the ranges, if the `i` flag is on."""
        if "i" not in self._flags:
            return ranges
        codes = [
            code for low, high in ranges for code in range(low, min(high, _LAST_CASED_CODE) + 1)
        ]
        self._budget.spend(2 * len(codes))
        swapped = (chr(code).swapcase() for code in codes)
        others = [ord(other) for other in swapped if len(other) == 1]
        return union([*ranges, *((code, code) for code in others)])
