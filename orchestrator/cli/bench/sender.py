"""Sends requests at their arrival times, or so many at a time, and keeps their timelines."""

import asyncio
from collections.abc import Callable, Iterable

from orchestrator.cli.bench.endpoint import Endpoint, now
from orchestrator.cli.bench.timeline import RequestTiming
from orchestrator.cli.bench.workload import Prompts, RequestShape


class Sender:
    """`timelines` is in order of sending, and stays valid if the run is cancelled."""

    def __init__(
        self,
        endpoint: Endpoint,
        prompts: Prompts,
        on_end: Callable[[RequestTiming], None] = lambda timeline: None,
    ) -> None:
        self._endpoint = endpoint
        self._prompts = prompts
        self._on_end = on_end
        self.timelines: list[RequestTiming] = []
        self.longest_delay_s = 0.0  # behind an arrival time: the load generator's own fault

    async def concurrently(self, shapes: Iterable[RequestShape], streams: int) -> None:
        """Each stream sends its next request when its last one ends."""
        unsent = iter(shapes)

        async def stream() -> None:
            for shape in unsent:
                await self._send(shape, self._prompts.draw(shape))

        async with asyncio.TaskGroup() as tasks:
            for _ in range(streams):
                tasks.create_task(stream())

    async def on_schedule(self, shapes: Iterable[RequestShape], *, skip_idle: bool = False) -> None:
        """Arrivals do not wait for answers. `skip_idle` cuts out the time in which no request is open."""
        started_at = now()
        in_flight: set[asyncio.Task[None]] = set()
        async with asyncio.TaskGroup() as tasks:
            for shape in shapes:
                prompt = self._prompts.draw(shape)
                due_at = started_at + shape.arrival_s
                if skip_idle:
                    if in_flight:
                        await asyncio.wait(in_flight, timeout=due_at - now())
                    if not in_flight:
                        due_at = now()
                        started_at = due_at - shape.arrival_s
                await asyncio.sleep(due_at - now())
                self.longest_delay_s = max(self.longest_delay_s, now() - due_at)
                task = tasks.create_task(self._send(shape, prompt))
                in_flight.add(task)
                task.add_done_callback(in_flight.discard)

    async def _send(self, shape: RequestShape, prompt: list[int]) -> None:
        timeline = RequestTiming(shape, sent_at=now(), ended_at=now())
        self.timelines.append(timeline)
        await self._endpoint.complete(prompt, timeline)
        self._on_end(timeline)
