"""Sends a workload's requests, at their arrival times or at a fixed concurrency."""

import asyncio
from collections.abc import Callable, Iterable

from orchestrator.cli.bench.endpoint import CompletionsEndpoint, now
from orchestrator.cli.bench.timing import RequestTiming
from orchestrator.cli.bench.workload import RandomPrompts, RequestShape


class LoadGenerator:
    """A source of load on one endpoint, which records a `RequestTiming` for each request.

    `timings` is in order of sending, and stays valid if the run is cancelled.
    """

    def __init__(
        self,
        endpoint: CompletionsEndpoint,
        prompts: RandomPrompts,
        on_end: Callable[[RequestTiming], None] = lambda timing: None,
    ) -> None:
        self._endpoint = endpoint
        self._prompts = prompts
        self._on_end = on_end
        self.timings: list[RequestTiming] = []
        # This is how late a request has left, at worst. It is our own fault, and not the server's.
        self.max_send_delay_s = 0.0

    async def send_concurrently(self, shapes: Iterable[RequestShape], streams: int) -> None:
        """Runs a closed loop: each of `streams` sends its next request when its last one ends."""
        unsent = iter(shapes)

        async def run_stream() -> None:
            for shape in unsent:
                await self._send(shape, self._prompts.generate(shape))

        async with asyncio.TaskGroup() as tasks:
            for _ in range(streams):
                tasks.create_task(run_stream())

    async def send_on_schedule(
        self, shapes: Iterable[RequestShape], *, skip_idle: bool = False
    ) -> None:
        """Runs an open loop: each request is sent at its `arrival_s`, however many are open.

        `skip_idle` cuts out the time in which no request is open.
        """
        started_at = now()
        in_flight: set[asyncio.Task[None]] = set()
        async with asyncio.TaskGroup() as tasks:
            for shape in shapes:
                prompt = self._prompts.generate(shape)
                due_at = started_at + shape.arrival_s
                if skip_idle:
                    if in_flight:
                        await asyncio.wait(in_flight, timeout=due_at - now())
                    if not in_flight:
                        due_at = now()
                        started_at = due_at - shape.arrival_s
                await asyncio.sleep(due_at - now())
                self.max_send_delay_s = max(self.max_send_delay_s, now() - due_at)
                task = tasks.create_task(self._send(shape, prompt))
                in_flight.add(task)
                task.add_done_callback(in_flight.discard)

    async def _send(self, shape: RequestShape, prompt: list[int]) -> None:
        timing = RequestTiming(shape, sent_at=now(), ended_at=now())
        self.timings.append(timing)
        await self._endpoint.complete(prompt, timing)
        self._on_end(timing)
