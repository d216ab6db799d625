"""One run of `baton bench`: sends the load, shows its progress, and writes the results."""

import asyncio
import sys
from argparse import Namespace

from tqdm import tqdm

from orchestrator.cli.bench.api_keys import key_from_environment
from orchestrator.cli.bench.endpoint import connect, failure_to_error
from orchestrator.cli.bench.load_generator import LoadGenerator
from orchestrator.cli.bench.report import BenchReport
from orchestrator.cli.bench.settings import BenchSettings, build_workload
from orchestrator.cli.bench.timing import LatencyLimits, RequestTiming
from orchestrator.cli.bench.workload import RandomPrompts, RequestShape
from orchestrator.cli.output_paths import require_plot_path, write_errors
from orchestrator.utils.open_files import raise_open_file_limit


def run_bench(arguments: Namespace) -> None:
    """Measures the server and prints the report. It raises if no request has succeeded."""
    settings, shapes = build_workload(arguments)
    if arguments.plot:
        require_plot_path(arguments.plot)
    raise_open_file_limit()
    measurement = _Measurement(arguments, settings)
    try:
        asyncio.run(measurement.run(shapes))
    finally:  # an interrupted run still reports what it has sent
        report = measurement.report
        if report:
            _write_report(report, arguments)
    if report and not report.summary.succeeded:
        first_failure = report.timings[0].failure
        assert first_failure
        raise failure_to_error("every request failed", first_failure)


class _Measurement:
    """A run against the server. Its `report` is set even if the run is interrupted."""

    def __init__(self, arguments: Namespace, settings: BenchSettings) -> None:
        self._arguments = arguments
        self._settings = settings
        self._limits = LatencyLimits(arguments.ttft_ms, arguments.gap_ms)
        self.report: BenchReport | None = None  # None until a request has been sent

    async def run(self, shapes: list[RequestShape]) -> None:
        arguments = self._arguments
        settings = self._settings
        api_key = arguments.api_key or key_from_environment(arguments.url)
        async with connect(arguments.url, arguments.model, api_key) as endpoint:
            progress = _ProgressBar(len(shapes), self._limits)
            generator = LoadGenerator(endpoint, RandomPrompts(settings.seed), on_end=progress.add)
            try:
                if settings.concurrency:
                    await generator.send_concurrently(shapes, settings.concurrency)
                else:
                    await generator.send_on_schedule(shapes)
            finally:
                progress.close()
                if generator.timings:
                    self.report = BenchReport(
                        url=endpoint.url,
                        model=endpoint.model,
                        features=endpoint.features,
                        settings=settings,
                        limits=self._limits,
                        timings=generator.timings,
                        max_send_delay_s=generator.max_send_delay_s,
                    )


class _ProgressBar:
    """A bar of the finished requests, which also counts the slow and the failed ones."""

    def __init__(self, total: int, limits: LatencyLimits) -> None:
        self._limits = limits
        self._num_slow = 0
        self._num_failed = 0
        interval_s = 0.5 if sys.stderr.isatty() else 10  # a log keeps every redraw
        self._bar = tqdm(
            total=total, unit=" requests", mininterval=interval_s, miniters=1, smoothing=0
        )

    def add(self, timing: RequestTiming) -> None:
        if timing.failure:
            self._num_failed += 1
        elif not self._limits.met_by(timing):
            self._num_slow += 1
        counts = f"{self._num_slow} over a limit, {self._num_failed} failed"
        self._bar.set_postfix_str(counts, refresh=False)
        self._bar.update()

    def close(self) -> None:
        self._bar.close()


def _write_report(report: BenchReport, arguments: Namespace) -> None:
    print(report.format_table(), file=sys.stderr if arguments.json else sys.stdout, flush=True)
    if arguments.json:
        print(report.to_json(), flush=True)
    if arguments.plot:
        from orchestrator.cli.bench.plot import save_plot  # matplotlib takes a second to load

        with write_errors(arguments.plot):
            save_plot(report, arguments.plot)
