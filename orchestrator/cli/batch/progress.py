"""Shows how far a batch is: a bar on a terminal, and whole lines in a log, which would keep every redraw."""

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

Show = Callable[[int, int], None]  # given the rows so far, and how many of them failed


def progress_display(total: int, initial: int) -> AbstractContextManager[Show]:
    """Call what it gives as often as you like: it keeps its own pace."""
    return _bar(total, initial) if sys.stderr.isatty() else _lines(total, initial)


@contextmanager
def _bar(total: int, initial: int) -> Iterator[Show]:
    def show(rows: int, failed: int) -> None:
        bar.set_postfix_str(f"{failed:,} failed", refresh=False)
        bar.update(rows - bar.n)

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
def _lines(total: int, initial: int) -> Iterator[Show]:
    began = shown_at = time.monotonic()
    shown_rows = initial

    def show(rows: int, failed: int) -> None:
        nonlocal shown_at, shown_rows
        now = time.monotonic()
        if now - shown_at >= LINE_INTERVAL_S or shown_rows < rows == total:
            shown_at = now
            shown_rows = rows
            line = tqdm.format_meter(
                rows,
                total,
                now - began,
                unit="row",
                bar_format=_LINE_FORMAT,
                postfix=f"{failed:,} failed",
                initial=initial,
            )
            log.info("%s", line)

    yield show
