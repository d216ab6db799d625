"""One run of `baton batch`: checks the files, sends the lines that have no row yet, and sums up."""

import logging
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing
from functools import cache

from baton.errors import BatonError, ConfigError
from orchestrator.cli.batch.grpc_caller import GrpcCaller
from orchestrator.cli.batch.input_file import InputLine, read_lines, scan_input
from orchestrator.cli.batch.output import BatchOutput
from orchestrator.cli.batch.output_rows import RowCounts
from orchestrator.cli.batch.progress import progress_display
from orchestrator.cli.batch.runner import BatchRunner
from orchestrator.cli.batch.served_model import ServedModel
from orchestrator.cli.batch.storage import check_ray_job_files, locate
from orchestrator.supervision.ray_session import is_ray_job

log = logging.getLogger("baton")

CALLS_PER_WORKER = 128


def run_batch(
    arguments: Namespace,
    connect: Callable[[str | None], AbstractContextManager[GrpcCaller]],
    identify_model: Callable[[], ServedModel],
) -> None:
    """Completes the output, resuming after the rows that it has.

    `connect` may start a cluster, so it is called only if lines are left. It is given the model
    that every line names, if there is one. `identify_model` says what that cluster would serve,
    without starting it.
    """
    get_served_model = cache(identify_model)
    source = locate(arguments.input)
    target = locate(arguments.output)
    if target.is_same_file(source):
        raise ConfigError(f"{target.name} is the input; name another output")
    if is_ray_job():
        check_ray_job_files(source, target)
    summary = scan_input(source)
    with closing(read_lines(source)) as lines, closing(BatchOutput(target)) as output:
        output.skip_finished_lines(lines, get_served_model)
        num_kept = output.counts.num_rows
        if num_kept < summary.num_lines:
            output.prepare()
            if num_kept:
                log.info("Resuming after %s of %s rows", f"{num_kept:,}", f"{summary.num_lines:,}")
            with connect(summary.only_model) as caller:
                # A wrong address or key fails here, without retries.
                num_workers = len(caller.status()["workers"])
                runner = BatchRunner(
                    caller,
                    get_served_model(),
                    concurrency=arguments.concurrency or CALLS_PER_WORKER * num_workers,
                    max_wait_s=arguments.wait,
                    only_model=summary.only_model,
                )
                _run_lines(lines, runner, output, summary.num_lines)
        output.finish()
    _report_result(target.name, output.counts, num_kept)


def _run_lines(
    lines: Iterator[InputLine], runner: BatchRunner, output: BatchOutput, num_lines: int
) -> None:
    """Adds a row to the output for each of `lines`, and shows the progress."""
    # The progress counts finished lines. The output's own counts lag behind a slow line.
    num_rows = output.counts.num_rows
    num_errors = output.counts.num_errors
    try:
        with progress_display(total=num_lines, initial=num_rows) as show_progress:
            for finished in runner.run(lines):
                if finished:
                    index, row = finished
                    output.add(index, row)
                    num_rows += 1
                    num_errors += row.failure is not None
                output.save_if_due()
                show_progress(num_rows, num_errors)
    except BaseException:
        if output.counts.num_rows:
            log.info("Stopped before the end; the same command resumes")
        raise


def _report_result(output_name: str, counts: RowCounts, num_kept: int) -> None:
    """Logs the totals, and raises if no line has succeeded."""
    num_succeeded = counts.num_rows - counts.num_errors
    totals = f"{num_succeeded:,} succeeded, {counts.num_errors:,} failed"
    if num_kept:
        totals += f" ({num_kept:,} from earlier runs)"
    log.info("%s is complete: %s", output_name, totals)
    if not num_succeeded:
        raise BatonError(f"every row is an error, such as {counts.first_error}")
    if counts.num_errors:
        log.info("The first error is in %s", counts.first_error)
