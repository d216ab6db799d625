"""Rewrites a schema's regex without look-around, which llguidance lacks.

A look-around at either end of the string becomes a regex of its own that must match too. Any other goes through a DFA,
which is built from Brzozowski derivatives and then turned back into a regex.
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
    spell,
    spell_chars,
    union,
)
from orchestrator.inputs.structured_outputs.schema_errors import SchemaError, WorkBudget

_MAX_STATES = 200  # each can add a level of groups, of which Rust's parser takes 250
_END_OF_TEXT = -1


def plain_patterns(pattern: str, budget: WorkBudget) -> list[str]:
    """Regexes without look-around. A string that matches them all matches `pattern`."""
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
    # With several look-aheads and no `^`, as in rules for passwords, the match is taken to begin at the start.
    if START in leading or len(leading) > 1:
        parts += [_at_start(look) for look in leading if look is not START]
        leading = (START,)
    if END in trailing:
        parts += [(look, END) for look in trailing if look is not END]
        trailing = (END,)
    parts.append(leading + nodes[first:last] + trailing)
    return [_without_lookaround(part, budget) for part in parts]


def plain_pattern(pattern: str, budget: WorkBudget) -> str:
    """The same as one regex, which can be far longer."""
    return _without_lookaround(parse(pattern, budget), budget)


def first_shape_matching(pattern: str, shapes: list[str], budget: WorkBudget) -> str | None:
    """The first of these texts in which the pattern is found, where any digit can stand for any other."""
    nodes = parse(pattern, budget)
    if any(isinstance(node, Chars) and node.properties for node in _walk(nodes)):
        return shapes[0]  # only llguidance can look such a class up
    derivatives = _Derivatives((ANY_TEXT, *_with_any_digit(nodes), ANY_TEXT), budget)
    return next(filter(derivatives.matches, shapes), None)


def _with_any_digit(nodes: Nodes) -> Nodes:
    """Widens each class that has a digit to have them all. A negative look-around stays, or it would ban more."""
    widened: list[Node] = []
    for node in nodes:
        if isinstance(node, Chars):
            has_digit = any(low <= ord("9") and high >= ord("0") for low, high in node.ranges)
            widened.append(
                replace(node, ranges=union([*node.ranges, (ord("0"), ord("9"))]))
                if has_digit
                else node
            )
        elif isinstance(node, Alternation):
            widened.append(Alternation(tuple(map(_with_any_digit, node.branches))))
        elif node is ANY_TEXT or (isinstance(node, Lookaround) and node.is_negated):
            widened.append(node)
        else:
            widened.append(replace(node, body=_with_any_digit(node.body)))
    return tuple(widened)


def _at_start(look: Node) -> Nodes:
    assert isinstance(look, Lookaround)
    return (START, look) if look.is_negated or look.is_behind else (START, *look.body)


def _without_lookaround(nodes: Nodes, budget: WorkBudget) -> str:
    if len(nodes) == 1 and isinstance(nodes[0], Alternation):
        return "|".join(_without_lookaround(branch, budget) for branch in nodes[0].branches)
    has_start = nodes[:1] == (START,)
    has_end = nodes[-1:] == (END,)
    inner = nodes[has_start : len(nodes) - has_end]
    if not any(isinstance(node, Lookaround) for node in _walk(inner)):
        return "^" * has_start + spell(inner, budget) + "$" * has_end
    before = () if has_start else (ANY_TEXT,)
    after = () if has_end else (ANY_TEXT,)
    return f"^{_regex_of(_Derivatives(before + inner + after, budget).dfa(), budget)}$"


def _walk(nodes: Nodes) -> Iterator[Node]:
    """Every node, each after those inside it."""
    for node in nodes:
        if isinstance(node, Alternation):
            for branch in node.branches:
                yield from _walk(branch)
        elif not isinstance(node, Chars):
            yield from _walk(node.body)
        yield node


@dataclass(frozen=True)
class _Not:
    formula: "_Formula"


# What the rest of the text must match, as an OR of ANDs. A term is a run of nodes that must match all of that rest.
_Formula = frozenset[frozenset[Nodes | _Not]]
_State = tuple[_Formula, ...]
_FALSE: _Formula = frozenset()
_TRUE: _Formula = frozenset({frozenset()})


@dataclass
class _Dfa:
    """It starts in state 0."""

    symbols: list[Ranges]
    moves: list[list[int]]  # by state and symbol
    accepts: list[bool]


class _Derivatives:
    """A state is the formula for the whole regex, and one for the text so far as each look-behind sees it."""

    def __init__(self, nodes: Nodes, budget: WorkBudget) -> None:
        self._nodes = nodes
        self._budget = budget
        distinct = list(dict.fromkeys(_walk(nodes)))
        self._behinds = [
            node for node in distinct if isinstance(node, Lookaround) and node.is_behind
        ]
        self._classes = [node for node in distinct if isinstance(node, Chars)]
        if any(chars.properties for chars in self._classes):
            raise SchemaError(
                r"the pattern has a class such as \p{L} with look-around; list the characters instead"
            )
        # the look-behinds whose body ends at the position being worked on
        self._holding: set[Lookaround] = set()
        self._shorter: dict[Repeat, Repeat] = {}
        self._moves: dict[tuple[_State, int], _State] = {}  # those that `matches` has made

    def dfa(self) -> _Dfa:
        dfa = _Dfa(self._symbols(), [], [])
        states = [self._start()]
        numbers = {states[0]: 0}
        for state in states:
            self._enter(state)
            dfa.accepts.append(bool(self._after(state[0], _END_OF_TEXT)))
            dfa.moves.append([])
            for ranges in dfa.symbols:
                target = tuple(self._after(formula, ranges[0][0]) for formula in state)
                if target not in numbers:
                    numbers[target] = len(states)
                    states.append(target)
                dfa.moves[-1].append(numbers[target])
        return dfa

    def matches(self, text: str) -> bool:
        """Whether the regex matches all of this text. It works out only the moves that the text makes."""
        state = self._start()
        for code in [*map(ord, text), _END_OF_TEXT]:
            self._budget.spend(1)
            if (state, code) not in self._moves:
                self._enter(state)
                self._moves[state, code] = tuple(self._after(formula, code) for formula in state)
            state = self._moves[state, code]
        return bool(state[0])

    def _start(self) -> _State:
        return (_term(self._nodes), *(_term((ANY_TEXT, *look.body)) for look in self._behinds))

    def _enter(self, state: _State) -> None:
        """Notes which look-behinds hold in this state."""
        self._holding = set()
        for look, formula in zip(self._behinds, state[1:], strict=True):
            if self._after(formula, _END_OF_TEXT):
                self._holding.add(look)

    def _symbols(self) -> list[Ranges]:
        """The sets of characters that no class tells apart."""
        classes = list(dict.fromkeys(chars.ranges for chars in self._classes))
        edges = {0, 0x110000} | {
            edge for ranges in classes for low, high in ranges for edge in (low, high + 1)
        }
        self._budget.spend(len(edges) * sum(map(len, classes)) // 4)
        symbols: dict[tuple[bool, ...], list[tuple[int, int]]] = {}
        for low, end in pairwise(sorted(edges)):
            symbols.setdefault(tuple(_contains(ranges, low) for ranges in classes), []).append(
                (low, end - 1)
            )
        return [tuple(ranges) for ranges in symbols.values()]

    def _after(self, formula: _Formula, code: int) -> _Formula:
        """What is left to match after this character. After _END_OF_TEXT, that is _TRUE or _FALSE."""
        result = _FALSE
        for terms in formula:
            product = _TRUE
            for term in terms:
                if isinstance(term, _Not):
                    product = self._both(product, _negated(self._after(term.formula, code)))
                else:
                    product = self._both(product, self._step(term, code, ()))
            result |= product
        return _TRUE if frozenset() in result else result

    def _step(self, nodes: Nodes, code: int, entered: tuple[Nodes, ...]) -> _Formula:
        """`entered` has the loops begun since the last character, which it is no use to begin again."""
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
                *(self._step(branch + rest, code, entered) for branch in node.branches)
            )
        if isinstance(node, Repeat):
            result = _FALSE if node.least else self._step(rest, code, entered)
            if node.most != 0 and nodes not in entered:
                result |= self._step(
                    (*node.body, self._once_less(node), *rest), code, (*entered, nodes)
                )
            return result
        if node.is_behind:
            condition = _TRUE if node in self._holding else _FALSE
        else:
            condition = self._step((*node.body, ANY_TEXT), code, ())
        if node.is_negated:
            condition = _negated(condition)
        return self._both(condition, self._step(rest, code, entered)) if condition else _FALSE

    def _once_less(self, repeat: Repeat) -> Repeat:
        if repeat.least == 0 and repeat.most is None:
            return repeat
        if repeat not in self._shorter:
            most = None if repeat.most is None else repeat.most - 1
            self._shorter[repeat] = Repeat(repeat.body, max(repeat.least - 1, 0), most)
        return self._shorter[repeat]

    def _both(self, first: _Formula, second: _Formula) -> _Formula:
        self._budget.spend(1 + len(first) * len(second))
        return frozenset(left | right for left in first for right in second)


def _term(term: Nodes | _Not) -> _Formula:
    return frozenset({frozenset({term})})


def _negated(formula: _Formula) -> _Formula:
    if frozenset() in formula:
        return _FALSE
    return _term(_Not(formula)) if formula else _TRUE


def _contains(ranges: Ranges, code: int) -> bool:
    return any(low <= code <= high for low, high in ranges)


def _merge_equal_states(dfa: _Dfa, budget: WorkBudget) -> list[int]:
    """Each state's number in the minimal DFA, by Moore's algorithm. The start keeps 0."""
    groups = [int(accepts) for accepts in dfa.accepts]
    while True:
        budget.spend(len(groups) * (1 + len(dfa.symbols) // 8))
        numbers: dict[tuple[int, ...], int] = {}
        refined = []
        for group, row in zip(groups, dfa.moves, strict=True):
            refined.append(
                numbers.setdefault((group, *(groups[target] for target in row)), len(numbers))
            )
        if len(numbers) == len(set(groups)):
            return refined
        groups = refined


def _regex_of(dfa: _Dfa, budget: WorkBudget) -> str:
    """Removes the states one by one, each time joining the regexes on the edges into and out of it."""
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
        for ranges, target in zip(dfa.symbols, dfa.moves[state], strict=True):
            ranges_to.setdefault(groups[target], []).extend(ranges)
        for target, listed in ranges_to.items():
            edges[group, target] = spell_chars(Chars(union(listed)))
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
                edges[start, end] = (
                    f"(?:{edges[start, end]}|{path})" if (start, end) in edges else path
                )
                budget.spend(1 + len(edges[start, end]) // 16)
    return edges.get((source, sink), spell_chars(Chars(())))


def _cheapest_to_remove(states: set[int], edges: dict[tuple[int, int], str]) -> int:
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
