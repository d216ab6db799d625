"""Formats a VerifyResult as `baton verify` prints it, and raises if a check failed."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

from baton.errors import BatonError
from orchestrator.cli.verify.checks import VerifyResult
from orchestrator.cli.verify.findings import CheckOutcome, Fault
from orchestrator.cli.verify.workers import WorkerUnderTest
from orchestrator.utils.tables import align_columns

_EXACT_NOTE = (
    "Exact comparison: a greedy and a sampled answer must have the second worker's own tokens and "
    "log-probs."
)
_TOLERANT_NOTE = (
    "Tolerant comparison, where equal answers are not promised: the second worker scores a greedy "
    "and a sampled\n"
    "answer's tokens alone, and the mean difference of their log-probs must stay under the limit."
)
_NO_LINK_NOTE = (
    "This layout moves no KV, so it has no link to test, and each worker answered alone."
)

_WorkerRanks = list[tuple[WorkerUnderTest, int]]


def format_report(result: VerifyResult) -> str:
    """Returns the versions and devices, a table of the pairs, and each failure or warning."""
    outcomes = result.outcomes
    notes = []
    if any(outcome.is_exact for outcome in outcomes):
        notes.append(_EXACT_NOTE)
    if any(outcome.is_exact is False for outcome in outcomes):
        notes.append(_TOLERANT_NOTE)
    if not any(outcome.pair.is_link for outcome in outcomes):
        notes.append(_NO_LINK_NOTE)

    sections = _format_inventories(result.workers)
    header = ["PAIR", "NODES", "ROUTES", "PATTERN", "GB/S", "ANSWERS"]
    sections.append(_format_table(header, [_build_row(outcome) for outcome in outcomes]))
    if notes:
        sections.append("\n".join(notes))
    sections += map(_format_fault, result.faults)
    if not result.failures:
        sections.append("Every check passed.")
    return "\n\n".join(sections)


def require_passed(result: VerifyResult) -> None:
    """Raises a BatonError of one line, about the first failure, if there is any."""
    if result.failures:
        first, *others = result.failures
        more = f" (and {len(others)} more, listed above)" if others else ""
        raise BatonError(
            f"{first.subject} failed{more}: {first.symptom.splitlines()[0]}. {first.advice}"
        )


def _format_inventories(workers: Sequence[WorkerUnderTest]) -> list[str]:
    """Returns a table for each set of versions, with a row for each node and device."""
    ranks_by_versions: dict[str, dict[tuple[str, str], _WorkerRanks]] = {}
    for worker in workers:
        for rank, inventory in enumerate(worker.inventories):
            versions = ", ".join(
                f"{name} {version}" for name, version in inventory.items() if name != "device"
            )
            ranks_by_device = ranks_by_versions.setdefault(versions, defaultdict(list))
            node = worker.info.ranks[rank].node
            ranks_by_device[node, inventory["device"]].append((worker, rank))
    tables = []
    for versions, ranks_by_device in ranks_by_versions.items():
        rows = [
            [node, device, _format_ranks(ranks)]
            for (node, device), ranks in ranks_by_device.items()
        ]
        table = _format_table(["NODE", "DEVICE", "RANKS"], rows)
        tables.append(f"{versions}\n{table}")
    return tables


def _format_ranks(ranks: _WorkerRanks) -> str:
    """Returns names such as "context-0[0,1] context-1". A worker of one rank has no brackets."""
    names = []
    for worker, entries in groupby(ranks, key=lambda entry: entry[0]):
        numbers = ",".join(str(rank) for _, rank in entries)
        names.append(f"{worker.name}[{numbers}]" if len(worker.inventories) > 1 else worker.name)
    return " ".join(names)


def _build_row(outcome: CheckOutcome) -> list[str]:
    pair = outcome.pair
    num_routes = str(outcome.num_routes or "-")
    pattern = outcome.pattern or ("not tested" if pair.is_link else "-")
    speed = "-" if outcome.bytes_per_s is None else f"{outcome.bytes_per_s / 1e9:.3g}"
    return [str(pair), pair.nodes, num_routes, pattern, speed, outcome.answers or "not compared"]


def _format_fault(fault: Fault) -> str:
    heading = f"{'FAILED' if fault.is_failure else 'Warning'}: {fault.subject}"
    return "\n  ".join([heading, *fault.symptom.splitlines(), fault.advice])


def _format_table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(align_columns([header, *rows]))
