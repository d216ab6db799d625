"""Who has waited longest for a request, which stays fair when the candidates vary."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count

from orchestrator.requests.workers import WorkerRecord


class Rota:
    def __init__(self) -> None:
        self._turns = count(1)
        self._last_turn: dict[str, int] = defaultdict(int)  # by name, which keeps no removed worker alive

    def in_order(self, candidates: Sequence[WorkerRecord]) -> list[WorkerRecord]:
        return sorted(candidates, key=lambda worker: self._last_turn[worker.name])

    def take_turn(self, worker: WorkerRecord) -> WorkerRecord:
        self._last_turn[worker.name] = next(self._turns)
        return worker
