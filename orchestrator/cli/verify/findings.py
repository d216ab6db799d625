"""The records in which the checks write down what they find."""

from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.cli.verify.workers import WorkerPair


class Fault(NamedTuple):
    """A failure or a warning in the report."""

    subject: str  # a pair, a worker, or what differs in version
    symptom: str
    advice: str  # the likely cause, or what follows from it
    is_failure: bool = True  # False for a warning


@dataclass
class CheckOutcome:
    """One pair's row of the report. A check that never ran leaves its fields at their defaults."""

    pair: WorkerPair
    num_routes: int = 0
    pattern: str = ""  # the link check's result, such as "intact"
    bytes_per_s: float | None = None
    answers: str = ""  # the output check's result, such as "equal"
    is_exact: bool | None = None  # whether the outputs were compared exactly
    faults: list[Fault] = field(default_factory=list)

    def fail(self, symptom: str, cause: str) -> None:
        self.faults.append(Fault(str(self.pair), symptom, f"Likely cause: {cause}"))
