"""Names the differences between ranks' devices and versions, and says which of them matter."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from orchestrator.cli.verify.findings import Fault
from orchestrator.cli.verify.workers import WorkerPair, WorkerUnderTest
from worker_process.settings import answer_alike

_MOST_NAMES = 3


def differences(
    subjects: Sequence[WorkerUnderTest], links: Sequence[WorkerPair], own_build: str
) -> list[Fault]:
    """`own_build` is the orchestrator's Baton."""
    is_promised = answer_alike([each.settings for each in subjects])
    talking = [*(pair.ends for pair in links), *([each] for each in subjects)]
    faults = []
    for what in subjects[0].inventories[0]:
        holders = defaultdict(list, {own_build: ["the orchestrator"]} if what == "Baton" else {})
        for subject in subjects:
            for rank, inventory in enumerate(subject.inventories):
                holders[inventory[what]].append(subject.settings.name_of(rank))
        if len(holders) == 1:
            continue
        symptom = "; ".join(f"{value} on {some_of(names)}" for value, names in holders.items())
        if what == "Baton":
            faults.append(
                Fault(
                    what,
                    symptom,
                    "Their messages and kernels may not agree: install one build everywhere.",
                )
            )
        elif what == "NCCL" and any(_differ(what, group) for group in talking):
            faults.append(
                Fault(
                    what,
                    symptom,
                    "Ranks that talk need the same NCCL: install one torch everywhere.",
                )
            )
        elif is_promised and what in _deciding_bits(subjects[0]):
            advice = (
                "Equal answers cannot be promised: make them alike, or set deterministic to false."
            )
            faults.append(Fault(what, symptom, advice))
        else:
            faults.append(
                Fault(what, symptom, "That alone breaks no link and no promise.", is_failure=False)
            )
    return faults


def must_be_exact(pair: WorkerPair) -> bool:
    alike = answer_alike([end.settings for end in pair.ends])
    return alike and not any(_differ(what, pair.ends) for what in _deciding_bits(pair.first))


def some_of(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


def _deciding_bits(subject: WorkerUnderTest) -> tuple[str, ...]:
    """The CPU kernels sum in one order on every processor. torch makes the rotary tables on either device."""
    return ("torch",) if subject.settings.engine.device == "cpu" else ("torch", "Triton", "device")


def _differ(what: str, subjects: Iterable[WorkerUnderTest]) -> bool:
    return len({inventory[what] for each in subjects for inventory in each.inventories}) > 1
