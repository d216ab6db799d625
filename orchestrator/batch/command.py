"""`baton batch`: checks the files, runs the lines that have no row yet, and sums up."""

import logging
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from baton.errors import BatonError, ConfigError
from orchestrator.batch.lines import Line, read_lines, survey
from orchestrator.batch.output import Output
from orchestrator.batch.server import Server
from orchestrator.batch.storage import locate
from orchestrator.batch.traffic import Traffic

log = logging.getLogger("baton")

CALLS_PER_WORKER = 128

# Given the model that every line names, if there is one.
Connect = Callable[[str | None], AbstractContextManager[Server]]


def run(arguments: Namespace, connect: Connect) -> None:
    source, target = locate(arguments.input), locate(arguments.output)
    if target.is_same_file(source):
        raise ConfigError(f"{target.name} is the input; name another output")
    found = survey(source)
    with closing(read_lines(source)) as lines, closing(Output(target)) as output:
        output.skip_answered(lines)
        num_kept = output.tally.rows
        if num_kept < found.num_lines:
            output.prepare()
            if num_kept:
                log.info("Resuming after %s of %s rows", f"{num_kept:,}", f"{found.num_lines:,}")
            with connect(found.only_model) as server:
                num_workers = len(server.status()["workers"])  # a wrong address or key fails here, without retries
                concurrency = arguments.concurrency or CALLS_PER_WORKER * num_workers
                _answer(lines, Traffic(server, concurrency, arguments.wait, found.only_model), output, found.num_lines)
        output.finish()
    tally = output.tally
    summary = f"{target.name} is complete: {tally.rows - tally.errors:,} succeeded, {tally.errors:,} failed"
    log.info("%s%s", summary, f" ({num_kept:,} from earlier runs)" if num_kept else "")
    if tally.errors == tally.rows:
        raise BatonError(f"every row is an error, such as {tally.first_error}")
    if tally.errors:
        log.info("The first error is in %s", tally.first_error)


def _answer(lines: Iterator[Line], traffic: Traffic, output: Output, num_lines: int) -> None:
    num_errors = output.tally.errors
    interval_s = 0.5 if sys.stderr.isatty() else 10  # a log keeps every redraw
    bar = tqdm(total=num_lines, initial=output.tally.rows, unit="row", mininterval=interval_s, miniters=0, smoothing=0)
    try:
        with bar, logging_redirect_tqdm([log]):
            for finished in traffic.run(lines):
                if finished:
                    index, row = finished
                    output.add(index, row)
                    num_errors += row.error is not None
                    bar.set_postfix_str(f"{num_errors:,} failed", refresh=False)
                output.save_if_due()
                bar.update(1 if finished else 0)
    except BaseException:
        if output.tally.rows:
            log.info("Stopped before the end; the same command resumes")
        raise
