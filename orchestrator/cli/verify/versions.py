"""Finds the differences between ranks' devices and versions, and says which of them matter."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from orchestrator.cli.verify.findings import Fault
from orchestrator.cli.verify.workers import WorkerPair, WorkerUnderTest
from worker_process.settings import promise_equal_outputs

_MAX_NAMES = 3


def compare_versions(
    workers: Sequence[WorkerUnderTest], links: Sequence[WorkerPair], orchestrator_build: str
) -> list[Fault]:
    """Returns a fault for each component, such as "torch" or "device", that is not alike on all.

    It is a failure if it can break a link or the promise of equal outputs, and else a warning.
    """
    promises_equal_outputs = _promise_equal_outputs(workers)
    # NCCL connects the two ends of each link, and the ranks within each worker.
    nccl_groups = [*(pair.ends for pair in links), *([worker] for worker in workers)]
    faults = []
    for component in workers[0].inventories[0]:
        names_by_version = defaultdict(list)
        if component == "Baton":
            names_by_version[orchestrator_build].append("the orchestrator")
        for worker in workers:
            for rank, inventory in enumerate(worker.inventories):
                names_by_version[inventory[component]].append(worker.settings.rank_name(rank))
        if len(names_by_version) == 1:
            continue
        symptom = "; ".join(
            f"{version} on {abbreviate_names(names)}" for version, names in names_by_version.items()
        )
        is_failure = True
        if component == "Baton":
            advice = "Their messages and kernels may not agree: install one build everywhere."
        elif component == "NCCL" and any(_differs(component, group) for group in nccl_groups):
            advice = "Ranks that talk need the same NCCL: install one torch everywhere."
        elif promises_equal_outputs and component in _components_affecting_outputs(workers[0]):
            advice = (
                "Equal answers cannot be promised: make them alike, or set deterministic to false."
            )
        else:
            advice = "That alone breaks no link and no promise."
            is_failure = False
        faults.append(Fault(component, symptom, advice, is_failure))
    return faults


def must_be_exact(pair: WorkerPair) -> bool:
    """Returns whether the two workers' settings and versions promise equal outputs, bit for bit."""
    if not _promise_equal_outputs(pair.ends):
        return False
    components = _components_affecting_outputs(pair.first)
    return not any(_differs(component, pair.ends) for component in components)


def abbreviate_names(names: Sequence[str]) -> str:
    """Lists the first few names, and counts the rest."""
    more = f" and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else ""
    return ", ".join(names[:_MAX_NAMES]) + more


def _promise_equal_outputs(workers: Sequence[WorkerUnderTest]) -> bool:
    settings = [worker.settings for worker in workers]
    return promise_equal_outputs(settings, [worker.info for worker in workers])


def _components_affecting_outputs(worker: WorkerUnderTest) -> tuple[str, ...]:
    """Returns the components on which an output's bits depend.

    The CPU kernels sum in one order on every processor, but torch, which the fallback computes
    with, does not. torch makes the rotary tables on either kind of device.
    """
    engine = worker.settings.engine
    if engine.device != "cpu":
        return "torch", "Triton", "device"
    return ("torch", "device") if engine.spec.fallback else ("torch",)


def _differs(component: str, workers: Iterable[WorkerUnderTest]) -> bool:
    versions = {inventory[component] for worker in workers for inventory in worker.inventories}
    return len(versions) > 1
