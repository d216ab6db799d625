"""Finished prompts that keep their blocks until another worker pulls them."""

from collections import Counter
from collections.abc import Callable

from model_engine.request import EngineRequest
from model_engine.waiting_queue import SortedRequests, by_age


class Holds:
    def __init__(self) -> None:
        self.num_awaited_by: Counter[str] = Counter()
        self._awaited, self._leased = SortedRequests(by_age), SortedRequests(by_age)
        self._on_given_up: dict[EngineRequest, Callable[[], object]] = {}

    @property
    def awaited(self) -> list[EngineRequest]:
        """Those whose pull is sure to come, oldest first."""
        return self._awaited.requests

    @property
    def leased(self) -> list[EngineRequest]:
        """Those that nobody may ever collect, oldest first."""
        return self._leased.requests

    def add(self, request: EngineRequest, on_given_up: Callable[[], object]) -> None:
        self._on_given_up[request] = on_given_up
        if request.awaited_by:
            self._awaited.add(request)
            self.num_awaited_by[request.awaited_by] += 1
        else:
            self._leased.add(request)

    def discard(self, request: EngineRequest) -> None:
        if self._on_given_up.pop(request, None) is None:
            return
        if request.awaited_by:
            self._awaited.remove(request)
            self.num_awaited_by[request.awaited_by] -= 1
        else:
            self._leased.remove(request)

    def give_up(self, request: EngineRequest) -> None:
        """Its holder must end the request."""
        self._on_given_up[request]()
