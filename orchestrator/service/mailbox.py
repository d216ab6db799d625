"""The queue in which responses wait for their caller, such as an HTTP call or a gRPC client."""

import asyncio
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from baton.request import RequestType
from baton.response import Response, Result
from orchestrator.dispatch.dispatcher import SubmittedRequest
from orchestrator.outputs.parsers.parsed_output import merge_tool_call_deltas

MERGE_ABOVE_BYTES = 64 << 10  # of one request's waiting responses: about 120 with a token each
MAX_MERGED_TOKENS = 1024
_MAX_BYTES_TAKEN = 2 << 20  # keeps a reply under gRPC's default limit of 4 MiB

# These are estimated sizes, as Python objects.
_RESPONSE_BYTES = 512
_TOKEN_BYTES = 40
_LOG_PROB_BYTES = 100  # for the sampled token, and again for each of the likeliest tokens


@dataclass(frozen=True)
class ResponseFilter:
    """Says which requests' responses a caller wants. An empty field matches every request."""

    global_ids: frozenset[int] = frozenset()
    type: RequestType | None = None
    worker: int | None = None

    def select(self, requests: dict[int, SubmittedRequest]) -> Iterator[int]:
        """Yields the global IDs that match, going through the shorter of the two collections."""
        global_ids: Collection[int] = requests
        if 0 < len(self.global_ids) < len(requests):
            global_ids = sorted(self.global_ids)
        for global_id in global_ids:
            submitted = requests.get(global_id)
            is_named = not self.global_ids or global_id in self.global_ids
            if (
                submitted
                and is_named
                and self.type in (None, submitted.type)
                and self.worker in (None, submitted.worker)
            ):
                yield global_id


class _Backlog(list[Response]):
    """One request's waiting responses.

    It is a list because most streamed tokens get a new one, and a deque costs far more to make.
    """

    __slots__ = ("num_bytes",)
    num_bytes: int


class Mailbox:
    """One caller's waiting responses, by request. The service puts them in as they are made.

    If the caller falls behind, a request's responses are merged, so that they cost little memory.
    """

    def __init__(self) -> None:
        self.running: dict[int, SubmittedRequest] = {}  # until their final responses are put in
        self.num_bytes = 0  # the estimated size of the waiting responses
        self.kept_bytes = 0  # that of the responses which the caller has taken and still keeps
        self._waiting: dict[int, SubmittedRequest] = {}  # the requests that have a backlog
        self._backlogs: dict[int, _Backlog] = {}
        self._changed = asyncio.Event()

    def put(self, response: Response) -> None:
        """Adds a response to a request that is in `running`."""
        global_id = response.global_id
        backlog = self._backlogs.get(global_id)
        if backlog is None:
            backlog = _Backlog()
            backlog.num_bytes = 0
            self._backlogs[global_id] = backlog
            self._waiting[global_id] = self.running[global_id]
        elif backlog.num_bytes > MERGE_ABOVE_BYTES and response.result:
            merged = self._merge_with_backlog(backlog, response.result, self.running[global_id])
            response = replace(response, result=merged)
        backlog.append(response)
        self._add_bytes(backlog, _estimate_bytes(response))
        if response.is_final:
            del self.running[global_id]
        self._changed.set()

    def count(self, wanted: ResponseFilter) -> int:
        """Counts the waiting responses that match."""
        return sum(len(self._backlogs[global_id]) for global_id in wanted.select(self._waiting))

    async def take_all(self, will_keep: bool = False) -> list[Response]:
        """Takes all the waiting responses. While a request is running, it waits for at least one.

        Every streamed token comes this way, so it has no filter. If the caller `will_keep` the
        responses until it has the last, they go on counting as its memory.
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
        """Takes the responses that match, up to what fits one reply, after waiting for the first.

        With no timeout, it waits only while a request that matches is running.
        """
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not any(wanted.select(self._waiting)):
                    if timeout_s is None and not any(wanted.select(self.running)):
                        break
                    self._changed.clear()
                    await self._changed.wait()
        taken = []
        emptied = []
        stop_at_bytes = self.num_bytes - _MAX_BYTES_TAKEN
        for global_id in wanted.select(self._waiting):
            backlog = self._backlogs[global_id]
            while backlog and self.num_bytes > stop_at_bytes:
                response = backlog.pop(0)
                taken.append(response)
                self._add_bytes(backlog, -_estimate_bytes(response))
            if backlog:
                break
            emptied.append(global_id)
        for global_id in emptied:
            del self._waiting[global_id]
            del self._backlogs[global_id]
        return taken

    def discard(self, global_id: int) -> None:
        """Drops one request's waiting responses."""
        backlog = self._backlogs.pop(global_id, None)
        if backlog is not None:
            self.num_bytes -= backlog.num_bytes
            del self._waiting[global_id]

    def clear(self) -> None:
        """Drops all the waiting responses."""
        self._waiting.clear()
        self._backlogs.clear()
        self.num_bytes = 0

    def _add_bytes(self, backlog: _Backlog, num_bytes: int) -> None:
        backlog.num_bytes += num_bytes
        self.num_bytes += num_bytes

    def _merge_with_backlog(
        self, backlog: _Backlog, later: Result, submitted: SubmittedRequest
    ) -> Result:
        """Merges the same sequence's last waiting result into `later`, and removes that result.

        It returns `later` unchanged if there is no such result, or the two cannot be merged.
        """
        for steps_back, response in enumerate(reversed(backlog), 1):
            earlier = response.result
            if earlier is None or earlier.is_final:
                break
            if earlier.sequence_index == later.sequence_index:
                merged = _merge_results(earlier, later, submitted.repeats_tokens)
                if merged is None:
                    break
                del backlog[-steps_back]
                self._add_bytes(backlog, -_estimate_bytes(response))
                return merged
        return later


def _merge_results(earlier: Result, later: Result, repeats_tokens: bool) -> Result | None:
    """Returns one result in place of two of a sequence, or None if they must stay apart."""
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
        tool_calls=merge_tool_call_deltas(earlier.tool_calls + later.tool_calls),
        log_probs=[old + new for old, new in zip(earlier.log_probs, later.log_probs, strict=True)],
    )


def estimate_log_probs_bytes(result: Result) -> int:
    """Estimates the memory of a result's log-probs, of its output and of its prompt."""
    runs = [run for run in (*result.log_probs, result.prompt_log_probs) if run]
    return _LOG_PROB_BYTES * sum(len(run) * (1 + len(run[0].top)) for run in runs)


def _estimate_bytes(response: Response) -> int:
    result = response.result
    if result is None:
        return _RESPONSE_BYTES
    size = _RESPONSE_BYTES + _TOKEN_BYTES * sum(map(len, result.output_token_ids))
    size += len(result.text) + len(result.reasoning)
    if result.log_probs or result.prompt_log_probs:
        size += estimate_log_probs_bytes(result)
    if result.generation_logits or result.context_logits:
        all_logits = (*result.generation_logits, result.context_logits)
        size += sum(len(logits.data) for logits in all_logits if logits)
    if result.embeddings:
        size += len(result.embeddings.data)
    return size
