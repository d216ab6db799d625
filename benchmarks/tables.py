"""Results as Markdown, ready for the docs."""

import statistics
from collections.abc import Sequence


def print_header(*columns: str) -> None:
    print()
    print_row(*columns)
    print("|---" * len(columns) + "|", flush=True)


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def median_and_range(values: Sequence[float], digits: int = 1) -> str:
    median, least, most = (
        f"{value:,.{digits}f}" for value in (statistics.median(values), min(values), max(values))
    )
    return f"{median} ({least} to {most})" if len(values) > 1 else median
