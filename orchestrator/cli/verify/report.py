"""A verdict, as `baton verify` prints it."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

from baton.errors import BatonError
from orchestrator.cli.verify.checks import VerifyResult
from orchestrator.cli.verify.findings import CheckOutcome, Fault
from orchestrator.cli.verify.workers import WorkerUnderTest

_COMPARISONS = {
    True: "Exact comparison: a greedy and a sampled answer must have the second worker's own tokens and log-probs.",
    False: (
        "Tolerant comparison, where equal answers are not promised: the second worker scores a greedy and a sampled\n"
        "answer's tokens alone, and the mean difference of their log-probs must stay under the limit."
    ),
}


def report(verdict: VerifyResult) -> str:
    made = {outcome.is_exact for outcome in verdict.outcomes}
    notes = [text for is_exact, text in _COMPARISONS.items() if is_exact in made]
    if not any(outcome.pair.is_link for outcome in verdict.outcomes):
        notes.append(
            "This layout moves no KV, so it has no link to test, and each worker answered alone."
        )
    pairs = _table(
        ["PAIR", "NODES", "ROUTES", "PATTERN", "GB/S", "ANSWERS"],
        list(map(_cells_of, verdict.outcomes)),
    )
    parts = [
        *_inventories(verdict.subjects),
        pairs,
        "\n".join(notes),
        *map(_described, verdict.faults),
    ]
    return "\n\n".join(filter(None, [*parts, "" if verdict.failures else "Every check passed."]))


def require_passed(verdict: VerifyResult) -> None:
    if verdict.failures:
        first, *others = verdict.failures
        more = f" (and {len(others)} more, listed above)" if others else ""
        raise BatonError(
            f"{first.subject} failed{more}: {first.symptom.splitlines()[0]}. {first.advice}"
        )


def _inventories(subjects: Sequence[WorkerUnderTest]) -> list[str]:
    """A table for each set of versions, with a row for each node and device."""
    kinds: dict[str, dict[tuple[str, str], list[tuple[WorkerUnderTest, int]]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for subject in subjects:
        for rank, (process, inventory) in enumerate(
            zip(subject.process.ranks, subject.inventories, strict=True)
        ):
            versions = ", ".join(
                f"{what} {value}" for what, value in inventory.items() if what != "device"
            )
            kinds[versions][process.node, inventory["device"]].append((subject, rank))
    return [
        f"{versions}\n"
        + _table(
            ["NODE", "DEVICE", "RANKS"], [[*at, _named(ranks)] for at, ranks in places.items()]
        )
        for versions, places in kinds.items()
    ]


def _named(ranks: Sequence[tuple[WorkerUnderTest, int]]) -> str:
    return " ".join(
        f"{subject.name}[{','.join(str(rank) for _, rank in own)}]"
        if len(subject.inventories) > 1
        else subject.name
        for subject, own in groupby(ranks, key=lambda each: each[0])
    )


def _cells_of(outcome: CheckOutcome) -> list[str]:
    pair = outcome.pair
    speed = "-" if outcome.bytes_per_s is None else f"{outcome.bytes_per_s / 1e9:.3g}"
    pattern = outcome.pattern or ("not tested" if pair.is_link else "-")
    return [
        str(pair),
        pair.nodes,
        str(outcome.num_routes or "-"),
        pattern,
        speed,
        outcome.answers or "not compared",
    ]


def _described(fault: Fault) -> str:
    lines = [
        f"{'FAILED' if fault.is_failure else 'Warning'}: {fault.subject}",
        *fault.symptom.splitlines(),
        fault.advice,
    ]
    return "\n  ".join(lines)


def _table(heads: list[str], rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(heads, *rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in (heads, *rows))
