"""Shares among prompts the tokens that a step has left after its decodes."""

from collections.abc import Callable

from model_engine.request import EngineRequest

MUCH_SHORTER = 4  # times


class PromptShares:
    """First come, first served, except that a prompt which outlasts the step leaves up to half to much shorter ones.

    Those share their half by the same rule, so a short prompt waits neither for a long one nor for a middling one.
    """

    def __init__(self, begun: list[EngineRequest], admit: Callable[[int | None], EngineRequest | None]) -> None:
        """`admit` begins a waiting prompt of at most that length. It is called only when there is budget for one."""
        self._unserved, self._admit = begun, admit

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
