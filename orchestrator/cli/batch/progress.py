"""Shows a batch's progress: a bar on a terminal, or whole lines where stderr is a log.

A log would keep every redraw of a bar.
"""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

log = logging.getLogger("baton")

LINE_INTERVAL_S = 10.0
_BAR_INTERVAL_S = 0.5
_LINE_FORMAT = "{n_fmt}/{total_fmt} rows [{elapsed}<{remaining}, {rate_fmt}{postfix}]"

# It is called with the number of rows so far, and how many of those failed.
ShowProgress = Callable[[int, int], None]


def progress_display(total: int, initial: int) -> AbstractContextManager[ShowProgress]:
    """Gives a function that shows the progress. It limits its own rate, so call it freely."""
    return _show_bar(total, initial) if sys.stderr.isatty() else _log_lines(total, initial)


@contextmanager
def _show_bar(total: int, initial: int) -> Iterator[ShowProgress]:
    def show(num_rows: int, num_failed: int) -> None:
        bar.set_postfix_str(f"{num_failed:,} failed", refresh=False)
        bar.update(num_rows - bar.n)

    bar = tqdm(
        total=total,
        initial=initial,
        unit="row",
        mininterval=_BAR_INTERVAL_S,
        miniters=0,
        smoothing=0,
    )
    with bar, logging_redirect_tqdm([log]):
        yield show


@contextmanager
def _log_lines(total: int, initial: int) -> Iterator[ShowProgress]:
    began_at = shown_at = time.monotonic()
    num_shown_rows = initial

    def show(num_rows: int, num_failed: int) -> None:
        nonlocal shown_at, num_shown_rows
        now = time.monotonic()
        has_just_finished = num_shown_rows < num_rows == total
        if now - shown_at >= LINE_INTERVAL_S or has_just_finished:
            shown_at = now
            num_shown_rows = num_rows
            line = tqdm.format_meter(
                n=num_rows,
                total=total,
                elapsed=now - began_at,
                unit="row",
                bar_format=_LINE_FORMAT,
                postfix=f"{num_failed:,} failed",
                initial=initial,
            )
            log.info("%s", line)

    yield show
