"""Rewrites a schema's regex into plain ones: without look-around, which llguidance lacks.

A look-around at either end of the string becomes a regex of its own that must match too. Any other
goes through a DFA, which is built from Brzozowski derivatives and then turned back into a regex.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from orchestrator.inputs.structured_outputs.regex_syntax import (
    ANY_TEXT,
    END,
    START,
    Alternation,
    Chars,
    Lookaround,
    Node,
    Nodes,
    Ranges,
    Repeat,
    parse,
    union,
    write_chars,
    write_regex,
)
from orchestrator.inputs.structured_outputs.schema_errors import SchemaError, WorkBudget

_MAX_STATES = 200  # each can add a level of groups, and Rust's parser allows 250 levels
_END_OF_TEXT = -1


def to_plain_patterns(pattern: str, budget: WorkBudget) -> list[str]:
    """Rewrites a regex into plain ones. A string that matches them all matches `pattern`."""
    nodes = parse(pattern, budget)
    first = 0
    while first < len(nodes) and isinstance(nodes[first], Lookaround):
        first += 1
    last = len(nodes)
    while last > first and isinstance(nodes[last - 1], Lookaround):
        last -= 1
    leading = nodes[:first]
    trailing = nodes[last:]
    parts: list[Nodes] = []
    # With several look-aheads and no `^`, as in rules for passwords, the match is taken to begin
    # at the start.
    if START in leading or len(leading) > 1:
        parts += [_at_start(look) for look in leading if look is not START]
        leading = (START,)
    if END in trailing:
        parts += [(look, END) for look in trailing if look is not END]
        trailing = (END,)
    parts.append(leading + nodes[first:last] + trailing)
    return [_remove_lookaround(part, budget) for part in parts]


def to_plain_pattern(pattern: str, budget: WorkBudget) -> str:
    """Rewrites a regex into a single plain one, which can be far longer than several would be."""
    return _remove_lookaround(parse(pattern, budget), budget)


def find_matching_shape(pattern: str, shapes: list[str], budget: WorkBudget) -> str | None:
    """Returns the first of the shapes in which the pattern is found, or None.

    A shape is a sample text in which any digit can stand for any other.
    """
    nodes = parse(pattern, budget)
    if any(isinstance(node, Chars) and node.properties for node in _walk(nodes)):
        return shapes[0]  # only llguidance can look such a class up
    derivatives = _Derivatives((ANY_TEXT, *_widen_digits(nodes), ANY_TEXT), budget)
    return next(filter(derivatives.matches, shapes), None)


def _widen_digits(nodes: Nodes) -> Nodes:
    """Widens each class that has a digit to have them all.

    A negative look-around stays as it is, since it would otherwise ban more.
    """
    widened: list[Node] = []
    for node in nodes:
        if isinstance(node, Chars):
            if any(low <= ord("9") and high >= ord("0") for low, high in node.ranges):
                widened.append(replace(node, ranges=union([*node.ranges, (ord("0"), ord("9"))])))
            else:
                widened.append(node)
        elif isinstance(node, Alternation):
            widened.append(Alternation(tuple(map(_widen_digits, node.branches))))
        elif node is ANY_TEXT or (isinstance(node, Lookaround) and node.is_negated):
            widened.append(node)
        else:
            widened.append(replace(node, body=_widen_digits(node.body)))
    return tuple(widened)


def _at_start(look: Node) -> Nodes:
    """Returns the regex that enforces a look-around at the start of the string."""
    assert isinstance(look, Lookaround)
    return (START, look) if look.is_negated or look.is_behind else (START, *look.body)


def _remove_lookaround(nodes: Nodes, budget: WorkBudget) -> str:
    """Writes nodes as a plain regex, by way of a DFA if they hold a look-around."""
    if len(nodes) == 1 and isinstance(nodes[0], Alternation):
        return "|".join(_remove_lookaround(branch, budget) for branch in nodes[0].branches)
    has_start = nodes[:1] == (START,)
    has_end = nodes[-1:] == (END,)
    inner = nodes[has_start : len(nodes) - has_end]
    if not any(isinstance(node, Lookaround) for node in _walk(inner)):
        return "^" * has_start + write_regex(inner, budget) + "$" * has_end
    before = () if has_start else (ANY_TEXT,)
    after = () if has_end else (ANY_TEXT,)
    dfa = _Derivatives(before + inner + after, budget).build_dfa()
    return f"^{_dfa_to_regex(dfa, budget)}$"


def _walk(nodes: Nodes) -> Iterator[Node]:
    """Yields every node, each after those inside it."""
    for node in nodes:
        if isinstance(node, Alternation):
            for branch in node.branches:
                yield from _walk(branch)
        elif not isinstance(node, Chars):
            yield from _walk(node.body)
        yield node


@dataclass(frozen=True)
class _Not:
    """A term that matches whatever its formula does not."""

    formula: "_Formula"


# A formula is what the rest of the text must match, as an OR of ANDs of terms. A term is a sequence
# of nodes that must match all of that rest, or a negated formula.
_Formula = frozenset[frozenset[Nodes | _Not]]
_State = tuple[_Formula, ...]
_FALSE: _Formula = frozenset()
_TRUE: _Formula = frozenset({frozenset()})


@dataclass
class _Dfa:
    """A deterministic finite automaton, which starts in state 0."""

    symbols: list[Ranges]  # the alphabet: each symbol is a set of characters
    transitions: list[list[int]]  # by state and symbol
    accepts: list[bool]  # by state


class _Derivatives:
    """The Brzozowski derivatives of a regex with look-around, as the states of an automaton.

    A state has the formula for the whole regex, and then one for each look-behind, which tracks the
    text so far.
    """

    def __init__(self, nodes: Nodes, budget: WorkBudget) -> None:
        self._nodes = nodes
        self._budget = budget
        distinct = list(dict.fromkeys(_walk(nodes)))
        self._lookbehinds = [
            node for node in distinct if isinstance(node, Lookaround) and node.is_behind
        ]
        self._classes = [node for node in distinct if isinstance(node, Chars)]
        if any(chars.properties for chars in self._classes):
            raise SchemaError(
                r"the pattern has a class such as \p{L} with look-around; "
                "list the characters instead"
            )
        # These are the look-behinds whose body ends at the current position.
        self._true_lookbehinds: set[Lookaround] = set()
        self._decremented: dict[Repeat, Repeat] = {}
        self._transitions: dict[tuple[_State, int], _State] = {}  # a cache for `matches`

    def build_dfa(self) -> _Dfa:
        dfa = _Dfa(symbols=self._build_alphabet(), transitions=[], accepts=[])
        states = [self._start_state()]
        numbers = {states[0]: 0}
        for state in states:
            self._update_lookbehinds(state)
            dfa.accepts.append(bool(self._derive(state[0], _END_OF_TEXT)))
            dfa.transitions.append([])
            for ranges in dfa.symbols:
                target = tuple(self._derive(formula, ranges[0][0]) for formula in state)
                if target not in numbers:
                    numbers[target] = len(states)
                    states.append(target)
                dfa.transitions[-1].append(numbers[target])
        return dfa

    def matches(self, text: str) -> bool:
        """Returns whether the regex matches all of a text, without building the whole DFA."""
        state = self._start_state()
        for code in [*map(ord, text), _END_OF_TEXT]:
            self._budget.spend(1)
            if (state, code) not in self._transitions:
                self._update_lookbehinds(state)
                self._transitions[state, code] = tuple(
                    self._derive(formula, code) for formula in state
                )
            state = self._transitions[state, code]
        return bool(state[0])

    def _start_state(self) -> _State:
        return (_term(self._nodes), *(_term((ANY_TEXT, *look.body)) for look in self._lookbehinds))

    def _update_lookbehinds(self, state: _State) -> None:
        """Records which look-behinds hold in this state. Call this before deriving from it."""
        self._true_lookbehinds = set()
        for look, formula in zip(self._lookbehinds, state[1:], strict=True):
            if self._derive(formula, _END_OF_TEXT):
                self._true_lookbehinds.add(look)

    def _build_alphabet(self) -> list[Ranges]:
        """Partitions the characters into the sets that no class of the regex tells apart."""
        classes = list(dict.fromkeys(chars.ranges for chars in self._classes))
        edges = {edge for ranges in classes for low, high in ranges for edge in (low, high + 1)}
        edges |= {0, 0x110000}
        self._budget.spend(len(edges) * sum(map(len, classes)) // 4)
        symbols: dict[tuple[bool, ...], list[tuple[int, int]]] = {}
        for low, end in pairwise(sorted(edges)):
            membership = tuple(_contains(ranges, low) for ranges in classes)
            symbols.setdefault(membership, []).append((low, end - 1))
        return [tuple(ranges) for ranges in symbols.values()]

    def _derive(self, formula: _Formula, code: int) -> _Formula:
        """Returns what is left to match after one character.

        After _END_OF_TEXT, that is _TRUE or _FALSE.
        """
        result = _FALSE
        for terms in formula:
            product = _TRUE
            for term in terms:
                if isinstance(term, _Not):
                    derived = _negate(self._derive(term.formula, code))
                else:
                    derived = self._derive_nodes(term, code, ())
                product = self._conjoin(product, derived)
            result |= product
        return _TRUE if frozenset() in result else result

    def _derive_nodes(self, nodes: Nodes, code: int, entered: tuple[Nodes, ...]) -> _Formula:
        """Returns what is left of a sequence of nodes after one character.

        `entered` has the loops that were begun since the last character. Beginning one again would
        recurse without end.
        """
        self._budget.spend(3 + len(nodes) // 16)
        if nodes == (ANY_TEXT,):
            return _TRUE
        if not nodes:
            return _TRUE if code == _END_OF_TEXT else _FALSE
        node = nodes[0]
        rest = nodes[1:]
        if isinstance(node, Chars):
            return _term(rest) if _contains(node.ranges, code) else _FALSE
        if isinstance(node, Alternation):
            return _FALSE.union(
                *(self._derive_nodes(branch + rest, code, entered) for branch in node.branches)
            )
        if isinstance(node, Repeat):
            result = _FALSE if node.min_count else self._derive_nodes(rest, code, entered)
            if node.max_count != 0 and nodes not in entered:
                unrolled = (*node.body, self._decrement(node), *rest)
                result |= self._derive_nodes(unrolled, code, (*entered, nodes))
            return result
        if node.is_behind:
            condition = _TRUE if node in self._true_lookbehinds else _FALSE
        else:
            condition = self._derive_nodes((*node.body, ANY_TEXT), code, ())
        if node.is_negated:
            condition = _negate(condition)
        if not condition:
            return _FALSE
        return self._conjoin(condition, self._derive_nodes(rest, code, entered))

    def _decrement(self, repeat: Repeat) -> Repeat:
        """Returns what is left of a repetition after its body has matched once.

        Nodes compare by identity, so the result is cached to keep equal states equal.
        """
        if repeat.min_count == 0 and repeat.max_count is None:
            return repeat
        if repeat not in self._decremented:
            max_count = None if repeat.max_count is None else repeat.max_count - 1
            self._decremented[repeat] = Repeat(repeat.body, max(repeat.min_count - 1, 0), max_count)
        return self._decremented[repeat]

    def _conjoin(self, first: _Formula, second: _Formula) -> _Formula:
        self._budget.spend(1 + len(first) * len(second))
        return frozenset(left | right for left in first for right in second)


def _term(term: Nodes | _Not) -> _Formula:
    return frozenset({frozenset({term})})


def _negate(formula: _Formula) -> _Formula:
    if frozenset() in formula:
        return _FALSE
    return _term(_Not(formula)) if formula else _TRUE


def _contains(ranges: Ranges, code: int) -> bool:
    return any(low <= code <= high for low, high in ranges)


def _merge_equal_states(dfa: _Dfa, budget: WorkBudget) -> list[int]:
    """Returns each state's number in the minimal DFA, by Moore's algorithm. The start keeps 0."""
    groups = [int(accepts) for accepts in dfa.accepts]
    while True:
        budget.spend(len(groups) * (1 + len(dfa.symbols) // 8))
        numbers: dict[tuple[int, ...], int] = {}
        refined = []
        for group, row in zip(groups, dfa.transitions, strict=True):
            signature = (group, *(groups[target] for target in row))
            refined.append(numbers.setdefault(signature, len(numbers)))
        if len(numbers) == len(set(groups)):
            return refined
        groups = refined


def _dfa_to_regex(dfa: _Dfa, budget: WorkBudget) -> str:
    """Converts a DFA into a regex, by state elimination.

    States are removed one by one, each time joining the regexes on the edges into and out of one.
    """
    groups = _merge_equal_states(dfa, budget)
    states = set(groups)
    if len(states) > _MAX_STATES:
        raise SchemaError(
            "the pattern's look-around is too complex; move it to the start, after `^`"
        )
    source = -1
    sink = -2
    edges = {(source, 0): ""}
    for group in states:
        state = groups.index(group)
        ranges_to: dict[int, list[tuple[int, int]]] = {}
        for ranges, target in zip(dfa.symbols, dfa.transitions[state], strict=True):
            ranges_to.setdefault(groups[target], []).extend(ranges)
        for target, listed in ranges_to.items():
            edges[group, target] = write_chars(Chars(union(listed)))
        if dfa.accepts[state]:
            edges[group, sink] = ""
    while states:
        budget.spend(len(edges))
        state = _cheapest_to_remove(states, edges)
        states.remove(state)
        loop = f"(?:{edges.pop((state, state))})*" if (state, state) in edges else ""
        incoming = {start: edges.pop((start, end)) for start, end in list(edges) if end == state}
        outgoing = {end: edges.pop((start, end)) for start, end in list(edges) if start == state}
        for start, before in incoming.items():
            for end, after in outgoing.items():
                path = before + loop + after
                if (start, end) in edges:
                    path = f"(?:{edges[start, end]}|{path})"
                edges[start, end] = path
                budget.spend(1 + len(edges[start, end]) // 16)
    return edges.get((source, sink), write_chars(Chars(())))


def _cheapest_to_remove(states: set[int], edges: dict[tuple[int, int], str]) -> int:
    """Returns the state whose elimination adds the least to the length of the regexes."""
    incoming: dict[int, list[int]] = {state: [] for state in states}
    outgoing: dict[int, list[int]] = {state: [] for state in states}
    for (start, end), regex in edges.items():
        if start != end:
            outgoing.get(start, []).append(len(regex))
            incoming.get(end, []).append(len(regex))

    def added_length(state: int) -> int:
        into = incoming[state]
        out = outgoing[state]
        loop = len(edges.get((state, state), ""))
        return (
            sum(into) * (len(out) - 1)
            + sum(out) * (len(into) - 1)
            + loop * (len(into) * len(out) - 1)
        )

    return min(sorted(states), key=added_length)
