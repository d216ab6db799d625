"""Chunked prefill: divides among prompts the token budget that a step has left after its decodes.

`context_chunking_policy` chooses the policy. The scheduler builds one for each step, from the
prefills that are running and a function that admits one more. Its `divide` returns the number of
tokens that each request may compute.
"""

from collections.abc import Callable
from itertools import chain

from baton.config import ChunkingPolicy
from model_engine.request import EngineRequest

MUCH_SHORTER = 4  # a request may overtake one that is this many times as long
_MIN_EQUAL_SHARE = 16  # in tokens; no prompt is admitted once the shares would be smaller

# Admits a waiting request of at most that length. It is called only when there is budget for one.
AdmitPrefill = Callable[[int | None], EngineRequest | None]


class FirstComeFirstServed:
    """Serves prompts in order, except that a long one shares the step with much shorter ones.

    A prompt that outlasts the step leaves them up to half of the budget. They divide that by the
    same rule, so a short prompt waits neither for a long one nor for a middling one.
    """

    def __init__(self, prefills: list[EngineRequest], admit: AdmitPrefill) -> None:
        self._unserved = prefills
        self._admit = admit

    def divide(self, budget: int, max_length: int | None = None) -> dict[EngineRequest, int]:
        shares: dict[EngineRequest, int] = {}
        while budget and (request := self._take_next(max_length)):
            num_wanted = request.num_unscheduled
            shorter_shares = {}
            if num_wanted > budget:
                shorter_shares = self.divide(budget // 2, num_wanted // MUCH_SHORTER)
            budget -= sum(shorter_shares.values())
            shares[request] = min(num_wanted, budget)
            budget -= shares[request]
            shares |= shorter_shares
        return shares

    def _take_next(self, max_length: int | None) -> EngineRequest | None:
        """Returns the first running prefill that is short enough, or else admits one."""
        for index, request in enumerate(self._unserved):
            if max_length is None or request.num_unscheduled <= max_length:
                return self._unserved.pop(index)
        return self._admit(max_length)


class EqualProgress:
    """Gives all prompts the same share. What a short one leaves goes to the others."""

    def __init__(self, prefills: list[EngineRequest], admit: AdmitPrefill) -> None:
        self._prefills = prefills
        self._admit = admit

    def divide(self, budget: int) -> dict[EngineRequest, int]:
        prefills = self._prefills[:budget]
        num_promised = sum(min(request.num_unscheduled, _MIN_EQUAL_SHARE) for request in prefills)
        while num_promised < budget and (request := self._admit(None)):
            prefills.append(request)
            num_promised += min(request.num_unscheduled, _MIN_EQUAL_SHARE)
        shares: dict[EngineRequest, int] = {}
        for request in sorted(prefills, key=lambda request: request.num_unscheduled):
            equal_share = budget // (len(prefills) - len(shares))
            shares[request] = min(request.num_unscheduled, equal_share)
            budget -= shares[request]
        return shares


class WholePrompts:
    """Serves as many whole prompts as fit, in order, for models with bidirectional attention.

    The first is always served, whatever the budget has been tuned to.
    """

    def __init__(self, prefills: list[EngineRequest], admit: AdmitPrefill) -> None:
        self._prefills = chain(prefills, iter(lambda: admit(None), None))

    def divide(self, budget: int) -> dict[EngineRequest, int]:
        shares: dict[EngineRequest, int] = {}
        while budget > 0:
            request = next(self._prefills, None)
            if request is None or (shares and request.num_unscheduled > budget):
                break
            shares[request] = request.num_unscheduled
            budget -= shares[request]
        return shares


ChunkingPolicyClass = type[FirstComeFirstServed | EqualProgress | WholePrompts]

CHUNKING_POLICIES: dict[ChunkingPolicy, ChunkingPolicyClass] = {
    "FIRST_COME_FIRST_SERVED": FirstComeFirstServed,
    "EQUAL_PROGRESS": EqualProgress,
}
