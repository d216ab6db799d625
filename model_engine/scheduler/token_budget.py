"""Shares among prompts the tokens that a step has left after its decodes."""

from collections.abc import Callable
from itertools import chain

from baton.config import ChunkingPolicy
from model_engine.request import EngineRequest

MUCH_SHORTER = 4  # times
_MIN_EQUAL_SHARE = 16  # tokens, below which no further prompt begins

# Begins a waiting prompt of at most that length. It is called only when there is budget for one.
Admit = Callable[[int | None], EngineRequest | None]


class FirstComeFirstServed:
    """In order, except that a prompt which outlasts the step leaves up to half to much shorter ones.

    Those share their half by the same rule, so a short prompt waits neither for a long one nor for a middling one.
    """

    def __init__(self, begun: list[EngineRequest], admit: Admit) -> None:
        self._unserved = begun
        self._admit = admit

    def divide(self, budget: int, max_length: int | None = None) -> dict[EngineRequest, int]:
        shares: dict[EngineRequest, int] = {}
        while budget and (prompt := self._next(max_length)):
            wanted = prompt.num_unscheduled
            shorter = self.divide(budget // 2, wanted // MUCH_SHORTER) if wanted > budget else {}
            budget -= sum(shorter.values())
            shares[prompt] = min(wanted, budget)
            budget -= shares[prompt]
            shares |= shorter
        return shares

    def _next(self, max_length: int | None) -> EngineRequest | None:
        for index, prompt in enumerate(self._unserved):
            if max_length is None or prompt.num_unscheduled <= max_length:
                return self._unserved.pop(index)
        return self._admit(max_length)


class EqualProgress:
    """All prompts get the same share, and what a short one leaves goes to the others."""

    def __init__(self, begun: list[EngineRequest], admit: Admit) -> None:
        self._prompts = begun
        self._admit = admit

    def divide(self, budget: int) -> dict[EngineRequest, int]:
        prompts = self._prompts[:budget]
        taken = sum(min(prompt.num_unscheduled, _MIN_EQUAL_SHARE) for prompt in prompts)
        while taken < budget and (prompt := self._admit(None)):
            prompts.append(prompt)
            taken += min(prompt.num_unscheduled, _MIN_EQUAL_SHARE)
        shares: dict[EngineRequest, int] = {}
        for prompt in sorted(prompts, key=lambda each: each.num_unscheduled):
            shares[prompt] = min(prompt.num_unscheduled, budget // (len(prompts) - len(shares)))
            budget -= shares[prompt]
        return shares


class WholePrompts:
    """For two-way attention: in order, as many as fit. The first always goes, whatever the budget has been tuned to."""

    def __init__(self, begun: list[EngineRequest], admit: Admit) -> None:
        self._prompts = chain(begun, iter(lambda: admit(None), None))

    def divide(self, budget: int) -> dict[EngineRequest, int]:
        shares: dict[EngineRequest, int] = {}
        while (
            budget > 0
            and (prompt := next(self._prompts, None))
            and not (shares and prompt.num_unscheduled > budget)
        ):
            shares[prompt] = prompt.num_unscheduled
            budget -= shares[prompt]
        return shares


Chunking = type[FirstComeFirstServed | EqualProgress | WholePrompts]

CHUNKING_POLICIES: dict[ChunkingPolicy, Chunking] = {
    "FIRST_COME_FIRST_SERVED": FirstComeFirstServed,
    "EQUAL_PROGRESS": EqualProgress,
}
