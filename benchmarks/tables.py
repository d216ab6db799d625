"""Prints benchmark results as Markdown tables, ready for the docs.

Each row is printed as soon as it is measured, since a benchmark can run for a long time.
"""

import statistics
from collections.abc import Sequence


def print_header(*columns: str) -> None:
    print()
    print_row(*columns)
    print("|---" * len(columns) + "|", flush=True)


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def median_and_range(values: Sequence[float], digits: int = 1) -> str:
    """Formats repeated measurements as "median (min to max)", or a single one as itself."""
    spec = f",.{digits}f"
    median = format(statistics.median(values), spec)
    if len(values) == 1:
        return median
    return f"{median} ({min(values):{spec}} to {max(values):{spec}})"
