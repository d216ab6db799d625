"""`baton bench`: runs the load, shows its progress, and writes the results."""

import asyncio
import sys
from argparse import Namespace

from tqdm import tqdm

from orchestrator.cli.bench.api_keys import key_from_environment
from orchestrator.cli.bench.endpoint import as_error, connect
from orchestrator.cli.bench.report import BenchReport
from orchestrator.cli.bench.sender import Sender
from orchestrator.cli.bench.settings import BenchSettings, plan_run
from orchestrator.cli.bench.timeline import LatencyLimits, RequestTiming
from orchestrator.cli.bench.workload import Prompts, RequestShape
from orchestrator.cli.output_paths import require_plot_path, writing
from orchestrator.utils.open_files import raise_open_file_limit


def run_bench(arguments: Namespace) -> None:
    settings, shapes = plan_run(arguments)
    if arguments.plot:
        require_plot_path(arguments.plot)
    raise_open_file_limit()
    measurement = _Measurement(arguments, settings)
    try:
        asyncio.run(measurement.run(shapes))
    finally:  # an interrupted run still reports what it has sent
        if measurement.report:
            _write(measurement.report, arguments)
    report = measurement.report
    if report and not report.summary.succeeded and (failure := report.timelines[0].failure):
        raise as_error("every request failed", failure)


class _Measurement:
    def __init__(self, arguments: Namespace, settings: BenchSettings) -> None:
        self._arguments = arguments
        self._settings = settings
        self._limits = LatencyLimits(arguments.ttft_ms, arguments.gap_ms)
        self.report: BenchReport | None = None

    async def run(self, shapes: list[RequestShape]) -> None:
        arguments = self._arguments
        settings = self._settings
        api_key = arguments.api_key or key_from_environment(arguments.url)
        async with connect(arguments.url, arguments.model, api_key) as endpoint:
            progress = _Progress(len(shapes), self._limits)
            sender = Sender(endpoint, Prompts(settings.seed), progress.count)
            try:
                streams = settings.concurrency
                await (
                    sender.concurrently(shapes, streams) if streams else sender.on_schedule(shapes)
                )
            finally:
                progress.close()
                if sender.timelines:
                    self.report = BenchReport(
                        url=endpoint.url,
                        model=endpoint.model,
                        dialect=endpoint.dialect,
                        settings=settings,
                        limits=self._limits,
                        timelines=sender.timelines,
                        longest_delay_s=sender.longest_delay_s,
                    )


class _Progress:
    def __init__(self, total: int, limits: LatencyLimits) -> None:
        self._limits = limits
        self._slow = self._failed = 0
        interval_s = 0.5 if sys.stderr.isatty() else 10  # a log keeps every redraw
        self._bar = tqdm(
            total=total, unit=" requests", mininterval=interval_s, miniters=1, smoothing=0
        )

    def count(self, timeline: RequestTiming) -> None:
        if timeline.failure:
            self._failed += 1
        elif not self._limits.met_by(timeline):
            self._slow += 1
        self._bar.set_postfix_str(
            f"{self._slow} over a limit, {self._failed} failed", refresh=False
        )
        self._bar.update()

    def close(self) -> None:
        self._bar.close()


def _write(report: BenchReport, arguments: Namespace) -> None:
    print(report.table(), file=sys.stderr if arguments.json else sys.stdout, flush=True)
    if arguments.json:
        print(report.json(), flush=True)
    if arguments.plot:
        from orchestrator.cli.bench.plot import save_plot  # matplotlib takes a second to load

        with writing(arguments.plot):
            save_plot(report, arguments.plot)
