"""Runs `baton verify`'s checks on real workers, with no Ray."""

import asyncio
import threading
from contextlib import suppress

from baton.errors import UnavailableError
from orchestrator.cli.verify.checks import verify
from orchestrator.cli.verify.workers import WorkerUnderTest
from tests.support.pipeline import Pipeline


class LocalWorkerHandle:
    """A WorkerHandle for a worker of a Pipeline."""

    def __init__(self, worker):
        self._worker = worker

    async def call_link_tester(self, step, *args):
        return await asyncio.to_thread(self._worker.call_link_tester, step, *args)

    def start_serving(self, on_report):
        loop = asyncio.get_running_loop()
        self._cause = asyncio.Queue()

        def pass_reports():
            with suppress(Exception):  # the loop has closed
                try:
                    while True:
                        loop.call_soon_threadsafe(on_report, self._worker.next_report())
                except UnavailableError as error:
                    loop.call_soon_threadsafe(self._cause.put_nowait, str(error))

        threading.Thread(target=pass_reports, daemon=True).start()

    async def wait_for_death(self):
        return await self._cause.get()

    def send(self, commands):
        self._worker.submit(commands)


class VerifyPipeline(Pipeline):
    """A Pipeline whose workers are verified. Its dispatcher gets no reports, and is not used.

    A test may alter `under_test` before it calls `verify`, which works once.
    """

    def __init__(self, config, **options):
        super().__init__(config, **{"staging_bytes": 8192} | options)
        self._max_links = config.max_links
        self.under_test = {}
        for settings in self.settings:
            info = self.dispatcher.workers[settings.name].info
            handle = LocalWorkerHandle(self.workers[settings.name])
            self.under_test[settings.name] = WorkerUnderTest(settings, info, handle)

    def verify(self):
        return asyncio.run(verify(list(self.under_test.values()), self._max_links))

    def _listen_to(self, name):
        pass


def run_verify(config, **options):
    """Starts the workers, and returns their VerifyResult."""
    with VerifyPipeline(config, **options) as cluster:
        return cluster.verify()


def results_of(result):
    """Returns each pair's words in the PATTERN and ANSWERS columns, without the numbers."""
    return {
        str(outcome.pair): (outcome.pattern, outcome.answers.split(" (")[0])
        for outcome in result.outcomes
    }
