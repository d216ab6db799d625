"""`baton verify`'s checks on real workers, with no Ray."""

import asyncio
import threading
from contextlib import suppress

from baton.errors import UnavailableError
from orchestrator.cli.verify.checks import verify
from orchestrator.cli.verify.workers import WorkerUnderTest
from tests.support.pipeline import Pipeline


class Handle:
    def __init__(self, worker):
        self._worker = worker

    async def examine(self, step, *arguments):
        return await asyncio.to_thread(self._worker.examine, step, *arguments)

    async def serve(self, on_report):
        loop = asyncio.get_running_loop()
        cause = asyncio.Queue()

        def hear():
            with suppress(Exception):  # the loop has closed
                try:
                    while True:
                        loop.call_soon_threadsafe(on_report, self._worker.next_report())
                except UnavailableError as error:
                    loop.call_soon_threadsafe(cause.put_nowait, str(error))

        threading.Thread(target=hear, daemon=True).start()
        return await cause.get()

    def send(self, commands):
        self._worker.submit(commands)


class Verifying(Pipeline):
    """Its dispatcher hears nothing and is not used. `subjects` may be altered before `verdict`, which works once."""

    def __init__(self, config, **options):
        super().__init__(config, **{"staging_bytes": 8192} | options)
        self._max_links = config.max_links
        self.subjects = {
            each.name: WorkerUnderTest(
                each, self.dispatcher.workers[each.name].process, Handle(self.workers[each.name])
            )
            for each in self.settings
        }

    def verdict(self):
        return asyncio.run(verify(list(self.subjects.values()), self._max_links))

    def _listen_to(self, name):
        pass


def verdict_on(config, **options):
    with Verifying(config, **options) as cluster:
        return cluster.verdict()


def results_of(verdict):
    return {
        str(each.pair): (each.pattern, each.answers.split(" (")[0]) for each in verdict.outcomes
    }
