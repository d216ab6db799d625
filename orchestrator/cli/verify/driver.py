"""Runs single requests on chosen workers, in the dispatcher's place.

It relays the messages that their links need, but recovers from nothing, so every fault shows.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from itertools import count

from baton import messages
from baton.messages import LinkName, RequestKey, Token, TokenizedRequest, WorkerEvent, WorkerReport
from baton.request import OutputConfig
from baton.response import LogProb
from orchestrator.cli.verify.causes import LOST_WORKER, LinkFault, likely_cause
from orchestrator.cli.verify.link_check import LINK_TIMEOUT_S, PATTERN_EPOCH
from orchestrator.cli.verify.workers import WorkerPair, WorkerUnderTest

SampledTokens = list[LogProb]  # a request's output: each token with its log-prob


class NoOutputError(Exception):
    """A request, or the link that it needs, failed. It carries the words for the report."""

    def __init__(self, symptom: str, cause: str) -> None:
        self.symptom = symptom
        self.cause = cause


class VerifyDriver:
    """An async context manager, in which the workers serve and requests can be run on them.

    A worker may take part in only one request, or the making of one link, at a time.
    """

    def __init__(self, workers: Sequence[WorkerUnderTest]) -> None:
        self._workers = {worker.name: worker for worker in workers if not worker.loss}
        self._readers: dict[WorkerUnderTest, _EventReader] = {}  # who gets each worker's events
        self._global_ids = count(1)

    async def __aenter__(self) -> "VerifyDriver":
        self._tasks = [
            asyncio.create_task(self._serve_until_death(worker))
            for worker in self._workers.values()
        ]
        return self

    async def __aexit__(self, *exception: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    @asynccontextmanager
    async def open_link(self, pair: WorkerPair) -> AsyncIterator[None]:
        """Makes the pair's link as a serving cluster would, and closes it on leaving."""
        link = LinkName(pair.first.name, pair.second.name, PATTERN_EPOCH + 1)
        reader = self._start_reading(pair.ends, LINK_TIMEOUT_S)
        pair.first.handle.send([messages.OpenLink(link, pair.second.info.kv_format)])
        try:
            num_up = 0
            while num_up < len(pair.ends):
                event = await reader.next_event()
                if event == messages.LinkDown(link):
                    cause = likely_cause(pair, LinkFault.NOT_MADE)
                    raise NoOutputError("the link could not be made a second time", cause)
                if event == messages.LinkUp(link):
                    num_up += 1
            yield
        finally:
            for end in pair.ends:
                end.handle.send([messages.CloseLink(link)])

    async def generate_alone(
        self, worker: WorkerUnderTest, tokenized: TokenizedRequest
    ) -> SampledTokens:
        """Runs both prefill and decode on one worker."""
        async with self._request(tokenized, worker) as (reader, key, salted):
            worker.handle.send([messages.Generate(key, salted, [[]])])
            events = await reader.events_until(key, salted.max_tokens - 1)
        return _extract_tokens(events)

    async def generate_split(self, pair: WorkerPair, tokenized: TokenizedRequest) -> SampledTokens:
        """Runs prefill on the first worker and decode on the second. Call it inside `open_link`."""
        sender, receiver = pair.ends
        async with self._request(tokenized, sender, receiver) as (reader, key, salted):
            sender.handle.send([messages.Prefill(key, salted, awaited_by=receiver.name)])
            [first_token] = _extract_tokens(await reader.events_until(key, position=0))
            generate = messages.Generate(key, salted, [[first_token.token_id]], source=sender.name)
            receiver.handle.send([generate])
            events = await reader.events_until(key, salted.max_tokens - 1)
        if not any(isinstance(event, messages.KvReceived) for event in events):
            symptom = f"a prompt's KV did not arrive, and {receiver.name} computed it again"
            raise NoOutputError(symptom, likely_cause(pair, LinkFault.STALLED))
        return [first_token, *_extract_tokens(events)]

    async def score(
        self, worker: WorkerUnderTest, prompt: list[int], token_ids: list[int]
    ) -> SampledTokens:
        """Returns the worker's log-prob for each token, after the prompt and the tokens before."""
        tokenized = TokenizedRequest(
            [*prompt, *token_ids], max_tokens=1, output_config=OutputConfig(prompt_log_probs=0)
        )
        async with self._request(tokenized, worker) as (reader, key, salted):
            worker.handle.send([messages.Generate(key, salted, [[]])])
            events = await reader.events_until(key, position=0)
        log_probs = [
            log_prob
            for event in events
            if isinstance(event, messages.PromptScores)
            for log_prob in event.log_probs
        ]
        return log_probs[-len(token_ids) :]

    @asynccontextmanager
    async def _request(
        self, tokenized: TokenizedRequest, *workers: WorkerUnderTest
    ) -> AsyncIterator[tuple["_EventReader", RequestKey, TokenizedRequest]]:
        """Yields a reader of events, a new key and the request to send. Cancels it if it fails.

        The request gets a cache salt of its own, so that no cached block can stand in for one that
        should be computed or moved.
        """
        key = RequestKey(next(self._global_ids), attempt=0)
        settings = workers[0].settings
        reader = self._start_reading(
            workers, settings.step_timeout_seconds + settings.transfer_timeout_seconds
        )
        try:
            yield reader, key, replace(tokenized, cache_salt=str(key.global_id))
        except NoOutputError:
            for worker in workers:
                worker.handle.send([messages.Cancel(key)])
            raise

    def _start_reading(
        self, workers: Sequence[WorkerUnderTest], timeout_s: float
    ) -> "_EventReader":
        """Returns a new reader, which gets the workers' events from now on."""
        reader = _EventReader(workers, timeout_s)
        self._readers |= dict.fromkeys(workers, reader)
        return reader

    async def _serve_until_death(self, worker: WorkerUnderTest) -> None:
        worker.handle.start_serving(partial(self._on_report, worker))
        cause = await worker.handle.wait_for_death()
        worker.loss = f"{worker.name} was lost: {cause}"
        if reader := self._readers.get(worker):
            reader.queue.put_nowait(None)

    def _on_report(self, worker: WorkerUnderTest, report: WorkerReport) -> None:
        for event in report.events:
            if isinstance(event, messages.PeerMessage):
                self._workers[event.recipient].handle.send([event])
            elif isinstance(event, messages.JoinLink):
                self._workers[event.link.receiver].handle.send([event])
            else:
                self._readers[worker].queue.put_nowait(event)


class _EventReader:
    """A queue of some workers' events. Reading raises if one is lost, or if all stay silent."""

    def __init__(self, workers: Sequence[WorkerUnderTest], timeout_s: float) -> None:
        # A None wakes the reader when a worker has been lost.
        self.queue: asyncio.Queue[WorkerEvent | None] = asyncio.Queue()
        self._workers = workers
        self._timeout_s = timeout_s

    async def next_event(self) -> WorkerEvent:
        while True:
            for worker in self._workers:
                if worker.loss:
                    raise NoOutputError(worker.loss, LOST_WORKER)
            try:
                event = await asyncio.wait_for(self.queue.get(), self._timeout_s)
            except TimeoutError:
                symptom = f"nothing happened for {self._timeout_s:g} s"
                raise NoOutputError(symptom, "a device hangs, or its node is overloaded") from None
            if event:
                return event

    async def events_until(self, key: RequestKey, position: int) -> list[WorkerEvent]:
        """Returns one request's events, up to its token at that position."""
        events: list[WorkerEvent] = []
        while True:
            event = await self.next_event()
            if isinstance(event, messages.LinkMessage) or event.key != key:
                continue
            if isinstance(event, messages.Failed):
                cause = (
                    "KV is damaged now and then, a device is faulty, "
                    "or the model overflows its dtype"
                )
                raise NoOutputError(f"a request failed: {event.reason}", cause)
            events.append(event)
            if isinstance(event, Token) and event.position == position:
                return events


def _extract_tokens(events: list[WorkerEvent]) -> SampledTokens:
    return [event.log_prob for event in events if isinstance(event, Token) and event.log_prob]
