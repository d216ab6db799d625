"""`baton batch`: checks the files, runs the lines that have no row yet, and sums up."""

import logging
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing
from functools import cache

from baton.errors import BatonError, ConfigError
from orchestrator.cli.batch.grpc_caller import GrpcCaller
from orchestrator.cli.batch.input_file import InputLine, read_lines, survey
from orchestrator.cli.batch.output import BatchOutput
from orchestrator.cli.batch.progress import progress_display
from orchestrator.cli.batch.runner import BatchRunner
from orchestrator.cli.batch.served_model import ServedModel
from orchestrator.cli.batch.storage import check_job_files, locate
from orchestrator.supervision.ray_session import is_ray_job

log = logging.getLogger("baton")

CALLS_PER_WORKER = 128

# Given the model that every line names, if there is one.
Connect = Callable[[str | None], AbstractContextManager[GrpcCaller]]


def run_batch(arguments: Namespace, connect: Connect, identify: Callable[[], ServedModel]) -> None:
    """`identify` says what `connect` would serve, without starting a cluster."""
    served_model = cache(identify)
    source = locate(arguments.input)
    target = locate(arguments.output)
    if target.is_same_file(source):
        raise ConfigError(f"{target.name} is the input; name another output")
    if is_ray_job():
        check_job_files(source, target)
    found = survey(source)
    with closing(read_lines(source)) as lines, closing(BatchOutput(target)) as output:
        output.skip_answered(lines, served_model)
        num_kept = output.tally.rows
        if num_kept < found.num_lines:
            output.prepare()
            if num_kept:
                log.info("Resuming after %s of %s rows", f"{num_kept:,}", f"{found.num_lines:,}")
            with connect(found.only_model) as server:
                # a wrong address or key fails here, without retries
                num_workers = len(server.status()["workers"])
                concurrency = arguments.concurrency or CALLS_PER_WORKER * num_workers
                traffic = BatchRunner(
                    server, served_model(), concurrency, arguments.wait, found.only_model
                )
                _answer(lines, traffic, output, found.num_lines)
        output.finish()
    tally = output.tally
    summary = f"{target.name} is complete: {tally.rows - tally.errors:,} succeeded, {tally.errors:,} failed"
    log.info("%s%s", summary, f" ({num_kept:,} from earlier runs)" if num_kept else "")
    if tally.errors == tally.rows:
        raise BatonError(f"every row is an error, such as {tally.first_error}")
    if tally.errors:
        log.info("The first error is in %s", tally.first_error)


def _answer(
    lines: Iterator[InputLine], traffic: BatchRunner, output: BatchOutput, num_lines: int
) -> None:
    num_rows = output.tally.rows
    num_errors = output.tally.errors
    try:
        with progress_display(num_lines, num_rows) as show:
            for finished in traffic.run(lines):
                if finished:
                    index, row = finished
                    output.add(index, row)
                    num_rows += 1
                    num_errors += row.failure is not None
                output.save_if_due()
                show(num_rows, num_errors)
    except BaseException:
        if output.tally.rows:
            log.info("Stopped before the end; the same command resumes")
        raise
