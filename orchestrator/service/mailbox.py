"""Where responses wait for the caller that they belong to."""

import asyncio
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from baton.request import RequestType
from baton.response import Response, Result
from orchestrator.dispatch.dispatcher import SubmittedRequest
from orchestrator.outputs.parsers.parsed_output import merged_calls

MERGE_ABOVE_BYTES = 64 << 10  # of one request's waiting responses: about 120 with a token each
MAX_MERGED_TOKENS = 1024
_RESPONSE_BYTES = 512  # as Python objects
_TOKEN_BYTES = 40
_LOG_PROB_BYTES = 100  # for the token, and for each of the likeliest
_MAX_BYTES_TAKEN = 2 << 20  # keeps a reply under gRPC's default limit of 4 MiB


@dataclass(frozen=True)
class ResponseFilter:
    """An empty field matches every request."""

    global_ids: frozenset[int] = frozenset()
    type: RequestType | None = None
    worker: int | None = None

    def among(self, tickets: dict[int, SubmittedRequest]) -> Iterator[int]:
        """The global IDs that match, at the cost of the shorter list."""
        global_ids: Collection[int] = tickets
        if 0 < len(self.global_ids) < len(tickets):
            global_ids = sorted(self.global_ids)
        for global_id in global_ids:
            ticket = tickets.get(global_id)
            is_named = not self.global_ids or global_id in self.global_ids
            if (
                ticket
                and is_named
                and self.type in (None, ticket.type)
                and self.worker in (None, ticket.worker)
            ):
                yield global_id


class _Backlog(list[Response]):
    """One request's waiting responses. Most streamed tokens get a new one, and a deque is far dearer to make."""

    __slots__ = ("num_bytes",)
    num_bytes: int


class Mailbox:
    """A caller that falls behind gets a request's tokens in fewer responses, which cost little memory."""

    def __init__(self) -> None:
        self.running: dict[int, SubmittedRequest] = {}
        self.num_bytes = 0  # about what the waiting responses take
        self.kept_bytes = 0  # likewise, those that the caller has taken and still keeps
        self._waiting: dict[int, SubmittedRequest] = {}
        self._backlogs: dict[int, _Backlog] = {}
        self._changed = asyncio.Event()

    def put(self, response: Response) -> None:
        global_id = response.global_id
        backlog = self._backlogs.get(global_id)
        if backlog is None:
            backlog = self._backlogs[global_id] = _Backlog()
            backlog.num_bytes = 0
            self._waiting[global_id] = self.running[global_id]
        elif backlog.num_bytes > MERGE_ABOVE_BYTES and response.result:
            response = replace(
                response, result=self._absorb(backlog, response.result, self.running[global_id])
            )
        backlog.append(response)
        self._account(backlog, _size_of(response))
        if response.is_final:
            del self.running[global_id]
        self._changed.set()

    def count(self, wanted: ResponseFilter) -> int:
        return sum(len(self._backlogs[global_id]) for global_id in wanted.among(self._waiting))

    async def take_all(self, will_keep: bool = False) -> list[Response]:
        """Waits for a response while a request is running. This is each streamed token's way, so it filters nothing.

        If the caller `will_keep` the responses until its last, they go on counting as its memory.
        """
        while self.running and not self._waiting:
            self._changed.clear()
            await self._changed.wait()
        taken: list[Response] = []
        for backlog in self._backlogs.values():
            taken += backlog
        if will_keep:
            self.kept_bytes += self.num_bytes
        self.clear()
        return taken

    async def take(self, wanted: ResponseFilter, timeout_s: float | None = None) -> list[Response]:
        """Waits for a wanted response. With no timeout, it waits only while a wanted request is running."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not any(wanted.among(self._waiting)) and (
                    timeout_s is not None or any(wanted.among(self.running))
                ):
                    self._changed.clear()
                    await self._changed.wait()
        taken = []
        emptied = []
        enough = self.num_bytes - _MAX_BYTES_TAKEN
        for global_id in wanted.among(self._waiting):
            backlog = self._backlogs[global_id]
            while backlog and self.num_bytes > enough:
                taken.append(backlog.pop(0))
                self._account(backlog, -_size_of(taken[-1]))
            if backlog:
                break
            emptied.append(global_id)
        for global_id in emptied:
            del self._waiting[global_id], self._backlogs[global_id]
        return taken

    def discard(self, global_id: int) -> None:
        """Drops one request's waiting responses."""
        if (backlog := self._backlogs.pop(global_id, None)) is not None:
            self.num_bytes -= backlog.num_bytes
            del self._waiting[global_id]

    def clear(self) -> None:
        """Drops the waiting responses."""
        self._waiting.clear()
        self._backlogs.clear()
        self.num_bytes = 0

    def _account(self, backlog: _Backlog, num_bytes: int) -> None:
        backlog.num_bytes += num_bytes
        self.num_bytes += num_bytes

    def _absorb(self, backlog: _Backlog, later: Result, ticket: SubmittedRequest) -> Result:
        """Takes the last result of the same sequence out of the backlog, if the two can be one."""
        for steps_back, response in enumerate(reversed(backlog), 1):
            if (earlier := response.result) is None or earlier.is_final:
                break
            if earlier.sequence_index == later.sequence_index:
                if merged := _merged(earlier, later, ticket.repeats_tokens):
                    del backlog[-steps_back]
                    self._account(backlog, -_size_of(response))
                return merged or later
        return later


def _merged(earlier: Result, later: Result, repeats_tokens: bool) -> Result | None:
    if (
        earlier.prompt_log_probs
        or earlier.context_logits
        or earlier.generation_logits
        or earlier.embeddings
    ):
        return None
    if repeats_tokens:
        return later
    if len(earlier.output_token_ids[0]) >= MAX_MERGED_TOKENS:
        return None
    return replace(
        later,
        output_token_ids=[earlier.output_token_ids[0] + later.output_token_ids[0]],
        text=earlier.text + later.text,
        reasoning=earlier.reasoning + later.reasoning,
        tool_calls=merged_calls(earlier.tool_calls + later.tool_calls),
        log_probs=[old + new for old, new in zip(earlier.log_probs, later.log_probs, strict=True)],
    )


def log_probs_bytes(result: Result) -> int:
    runs = [run for run in (*result.log_probs, result.prompt_log_probs) if run]
    return _LOG_PROB_BYTES * sum(len(run) * (1 + len(run[0].top)) for run in runs)


def _size_of(response: Response) -> int:
    if (result := response.result) is None:
        return _RESPONSE_BYTES
    size = _RESPONSE_BYTES + _TOKEN_BYTES * sum(map(len, result.output_token_ids))
    size += len(result.text) + len(result.reasoning)
    if result.log_probs or result.prompt_log_probs:
        size += log_probs_bytes(result)
    if result.generation_logits or result.context_logits:
        size += sum(
            len(logits.data)
            for logits in (*result.generation_logits, result.context_logits)
            if logits
        )
    return size + len(result.embeddings.data) if result.embeddings else size
