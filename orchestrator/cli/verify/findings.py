"""What the checks come to."""

from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.cli.verify.workers import WorkerPair


class Fault(NamedTuple):
    subject: str  # a pair, or a version
    symptom: str
    advice: str  # the likely cause, or what follows from it
    is_failure: bool = True  # or else only a warning


@dataclass
class CheckOutcome:
    """Of one pair. A check that it never got to has no verdict."""

    pair: WorkerPair
    num_routes: int = 0
    pattern: str = ""
    bytes_per_s: float | None = None
    answers: str = ""
    is_exact: bool | None = None  # how its answers were compared
    faults: list[Fault] = field(default_factory=list)

    def fail(self, symptom: str, cause: str) -> None:
        self.faults.append(Fault(str(self.pair), symptom, f"Likely cause: {cause}"))
