"""Runs single requests on chosen workers. It relays what their links need, and recovers from nothing."""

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
from orchestrator.cli.verify.causes import LOST_WORKER, Trouble, likely_cause
from orchestrator.cli.verify.link_check import MAKING_LIMIT_S, PATTERN_EPOCH
from orchestrator.cli.verify.workers import WorkerPair, WorkerUnderTest

Answer = list[LogProb]  # of each token


class NoAnswerError(Exception):
    def __init__(self, symptom: str, cause: str) -> None:
        self.symptom = symptom
        self.cause = cause


class VerifyDriver:
    """A context manager, in which the workers serve. Each may be in only one call at a time."""

    def __init__(self, subjects: Sequence[WorkerUnderTest]) -> None:
        self._subjects = {each.name: each for each in subjects if not each.loss}
        # None tells of a loss
        self._inboxes: dict[WorkerUnderTest, asyncio.Queue[WorkerEvent | None]] = {}
        self._global_ids = count(1)

    async def __aenter__(self) -> "VerifyDriver":
        self._serving = [asyncio.create_task(self._serve(each)) for each in self._subjects.values()]
        return self

    async def __aexit__(self, *exception: object) -> None:
        for task in self._serving:
            task.cancel()
        await asyncio.gather(*self._serving, return_exceptions=True)

    @asynccontextmanager
    async def linked(self, pair: WorkerPair) -> AsyncIterator[None]:
        link = LinkName(pair.first.name, pair.second.name, PATTERN_EPOCH + 1)
        call = self._call(*pair.ends, patience_s=MAKING_LIMIT_S)
        pair.first.handle.send([messages.OpenLink(link, pair.second.process.kv_format)])
        try:
            num_up = 0
            while num_up < len(pair.ends):
                event = await call.next_event()
                if event == messages.LinkDown(link):
                    raise NoAnswerError(
                        "the link could not be made a second time",
                        likely_cause(pair, Trouble.UNMADE),
                    )
                num_up += event == messages.LinkUp(link)
            yield
        finally:
            for end in pair.ends:
                end.handle.send([messages.CloseLink(link)])

    async def answer_alone(self, worker: WorkerUnderTest, tokenized: TokenizedRequest) -> Answer:
        async with self._request(tokenized, worker) as (call, key, tokenized):
            worker.handle.send([messages.Generate(key, tokenized, [[]])])
            return _answer_in(await call.events_until(key, tokenized.max_tokens - 1))

    async def answer_split(self, pair: WorkerPair, tokenized: TokenizedRequest) -> Answer:
        """While they are `linked`."""
        sender, receiver = pair.ends
        async with self._request(tokenized, sender, receiver) as (call, key, tokenized):
            sender.handle.send([messages.Prefill(key, tokenized, awaited_by=receiver.name)])
            [first] = _answer_in(await call.events_until(key, 0))
            receiver.handle.send(
                [messages.Generate(key, tokenized, [[first.token_id]], source=sender.name)]
            )
            events = await call.events_until(key, tokenized.max_tokens - 1)
        if not any(isinstance(event, messages.KvReceived) for event in events):
            symptom = f"a prompt's KV did not arrive, and {receiver.name} computed it again"
            raise NoAnswerError(symptom, likely_cause(pair, Trouble.STALLED))
        return [first, *_answer_in(events)]

    async def score(
        self, worker: WorkerUnderTest, prompt: list[int], token_ids: list[int]
    ) -> Answer:
        """How likely that worker finds each of the tokens, after the prompt and those before it."""
        tokenized = TokenizedRequest(
            [*prompt, *token_ids], max_tokens=1, output_config=OutputConfig(prompt_log_probs=0)
        )
        async with self._request(tokenized, worker) as (call, key, tokenized):
            worker.handle.send([messages.Generate(key, tokenized, [[]])])
            events = await call.events_until(key, 0)
        scores = [
            each
            for event in events
            if isinstance(event, messages.PromptScores)
            for each in event.log_probs
        ]
        return scores[-len(token_ids) :]

    @asynccontextmanager
    async def _request(
        self, tokenized: TokenizedRequest, *workers: WorkerUnderTest
    ) -> AsyncIterator[tuple["_Call", RequestKey, TokenizedRequest]]:
        """Its salt is its own, so that no cached block can stand in for one that should be computed or moved."""
        key = RequestKey(next(self._global_ids), attempt=0)
        settings = workers[0].settings
        call = self._call(
            *workers, patience_s=settings.step_timeout_s + settings.transfer_timeout_s
        )
        try:
            yield call, key, replace(tokenized, cache_salt=str(key.global_id))
        except NoAnswerError:
            for worker in workers:
                worker.handle.send([messages.Cancel(key)])
            raise

    def _call(self, *workers: WorkerUnderTest, patience_s: float) -> "_Call":
        call = _Call(workers, patience_s)
        self._inboxes |= dict.fromkeys(workers, call.inbox)
        return call

    async def _serve(self, worker: WorkerUnderTest) -> None:
        cause = await worker.handle.serve(partial(self._on_report, worker))
        worker.loss = f"{worker.name} was lost: {cause}"
        if inbox := self._inboxes.get(worker):
            inbox.put_nowait(None)

    def _on_report(self, worker: WorkerUnderTest, report: WorkerReport) -> None:
        for event in report.events:
            if isinstance(event, messages.PeerMessage):
                self._subjects[event.recipient].handle.send([event])
            elif isinstance(event, messages.JoinLink):
                self._subjects[event.link.receiver].handle.send([event])
            else:
                self._inboxes[worker].put_nowait(event)


class _Call:
    """What some workers say from now on."""

    def __init__(self, workers: Sequence[WorkerUnderTest], patience_s: float) -> None:
        self.inbox: asyncio.Queue[WorkerEvent | None] = asyncio.Queue()
        self._workers = workers
        self._patience_s = patience_s

    async def next_event(self) -> WorkerEvent:
        while not (loss := next((each.loss for each in self._workers if each.loss), None)):
            try:
                if event := await asyncio.wait_for(self.inbox.get(), self._patience_s):
                    return event
            except TimeoutError:
                symptom = f"nothing happened for {self._patience_s:g} s"
                raise NoAnswerError(symptom, "a device hangs, or its node is overloaded") from None
        raise NoAnswerError(loss, LOST_WORKER)

    async def events_until(self, key: RequestKey, position: int) -> list[WorkerEvent]:
        """Those of one request, up to its token at that position."""
        events: list[WorkerEvent] = []
        while not (events and isinstance(events[-1], Token) and events[-1].position == position):
            event = await self.next_event()
            if not isinstance(event, messages.LinkMessage) and event.key == key:
                if isinstance(event, messages.Failed):
                    cause = "KV is damaged now and then, a device is faulty, or the model overflows its dtype"
                    raise NoAnswerError(f"a request failed: {event.reason}", cause)
                events.append(event)
        return events


def _answer_in(events: list[WorkerEvent]) -> Answer:
    return [event.log_prob for event in events if isinstance(event, Token) and event.log_prob]
