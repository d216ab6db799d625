"""Checks what clients get: one final response for each phase, with the reference's tokens.

A request may end early only for a reason, such as a cancel, a deadline or too many failures.
"""

import math
from collections import Counter
from dataclasses import dataclass, field

from baton.config import ClusterConfig
from baton.messages import TokenizedRequest
from baton.request import Request, RequestType
from baton.response import FinishReason, Response, Result
from benchmarks.simulation.checks.attempts import AttemptCheck
from benchmarks.simulation.checks.violation import require
from benchmarks.simulation.toy_model import generate_reference
from orchestrator.dispatch.request_state import NewRequest
from orchestrator.simulator.clock import Clock
from orchestrator.simulator.cluster import CHECK_INTERVAL_S, SHORTEST_CHECK_INTERVAL_S, ClusterHooks

_ROUNDING_S = 1e-6


@dataclass
class ClientCall:
    """A request as its client knows it."""

    request: Request
    tokenized: TokenizedRequest
    deadline: float
    phase_began_at: float
    token_ids: list[int] = field(default_factory=list)
    is_cancelled: bool = False
    ending: str | None = None  # of its latest phase


class ResponseCheck:
    """The record of every request's responses, each checked as it arrives."""

    def __init__(
        self,
        config: ClusterConfig,
        clock: Clock,
        hooks: ClusterHooks,
        attempts: AttemptCheck,
        seen: Counter[str],
    ) -> None:
        self.calls: dict[int, ClientCall] = {}
        self._config = config
        self._clock = clock
        self._attempts = attempts
        self._seen = seen
        self._grace_ends_at = math.inf
        hooks.submitted.add(self._on_submitted)
        hooks.cancelled.add(self._on_cancelled)
        hooks.responded.add(self._on_response)
        hooks.drained.add(self._on_drain)
        hooks.resumed.add(self._on_resume)

    @property
    def unfinished(self) -> list[int]:
        return [global_id for global_id, call in self.calls.items() if call.ending is None]

    def _on_submitted(self, entry: NewRequest | Request, global_id: int) -> None:
        now = self._clock.now
        if isinstance(entry, NewRequest):
            require(global_id not in self.calls, "the global ID {} was given twice", global_id)
            allotted_ms = entry.request.allotted_time_ms
            deadline = math.inf if allotted_ms is None else now + allotted_ms / 1000
            self.calls[global_id] = ClientCall(entry.request, entry.tokenized, deadline, now)
        else:
            call = self.calls[global_id]
            call.request = entry
            call.phase_began_at = now
            call.ending = None

    def _on_cancelled(self, global_id: int) -> None:
        self.calls[global_id].is_cancelled = True

    def _on_drain(self, worker_name: str | None) -> None:
        if worker_name is None:
            self._grace_ends_at = min(
                self._grace_ends_at, self._clock.now + self._config.drain_grace_seconds
            )

    def _on_resume(self, worker_name: str | None) -> None:
        if worker_name is None:
            self._grace_ends_at = math.inf

    def _on_response(self, response: Response) -> None:
        global_id = response.global_id
        result = response.result
        call = self.calls[global_id]
        require(call.ending is None, "{} got a response after its final one", global_id)
        was_cancelled = result is not None and result.finish_reason is FinishReason.CANCELLED
        require(
            call.is_cancelled == was_cancelled,
            "{}: the response disagrees on whether it was cancelled",
            global_id,
        )
        due_at = min(
            max(call.deadline, call.phase_began_at) + SHORTEST_CHECK_INTERVAL_S,
            max(self._grace_ends_at, call.phase_began_at) + CHECK_INTERVAL_S,
        )
        require(
            self._clock.now <= due_at + _ROUNDING_S,
            "{} outlived its allotted time or the grace",
            global_id,
        )
        if result is None:
            call.ending = self._check_error(global_id, response.error or "")
        else:
            call.token_ids += result.output_token_ids[0]
            if call.request.streaming:
                is_as_asked = len(result.output_token_ids[0]) <= 1
            else:
                is_as_asked = result.is_final
            require(is_as_asked, "{} was streamed unasked, or its stream was held back", global_id)
            if result.is_final:
                call.ending = self._check_ending(global_id, call, result)
        if call.ending:
            self._seen[f"ending: {call.ending}"] += 1
        if result is None:
            self._require_reference_prefix(global_id, call)

    def _check_error(self, global_id: int, error: str) -> str:
        """Requires an error to have a good reason, and returns the name of that ending."""
        if "grace" in error:
            require(
                self._clock.now >= self._grace_ends_at,
                "{} failed before the grace was over",
                global_id,
            )
            return "grace over"
        self._attempts.require_exhausted(global_id, error)
        return "out of tries"

    def _check_ending(self, global_id: int, call: ClientCall, result: Result) -> str:
        """Requires a final result to be right, and returns the name of its ending."""
        expected, expected_reason = self._require_reference_prefix(global_id, call)
        num_tokens = len(call.token_ids)
        reason = result.finish_reason
        now = self._clock.now
        require(
            result.usage and result.usage.output_tokens == num_tokens,
            "{}: its usage is wrong",
            global_id,
        )
        if result.context_phase_params:
            is_context_only = call.request.type is RequestType.CONTEXT_ONLY
            is_right = is_context_only and num_tokens == 1 and len(expected) > 1
            require(is_right, "{} ended a context phase that it should not have", global_id)
            return "context phase"
        # Accepted draft tokens can run past a stop string.
        num_reported = min(self._attempts.num_tokens(global_id), len(expected))
        require(num_tokens == num_reported, "{} lost tokens that had been reported", global_id)
        if reason is FinishReason.TIMED_OUT and now < call.deadline:
            idle_s = now - max(call.phase_began_at, self._attempts.last_active_at(global_id))
            require(
                idle_s >= self._config.max_idle_seconds - _ROUNDING_S,
                "{} timed out too soon",
                global_id,
            )
            return "idle too long"
        if reason not in (FinishReason.TIMED_OUT, FinishReason.CANCELLED):
            is_whole = (num_tokens, reason) == (len(expected), expected_reason)
            require(
                is_whole,
                "{} ended as {} after {} tokens of {}",
                global_id,
                reason,
                num_tokens,
                len(expected),
            )
        return str(reason)

    def _require_reference_prefix(
        self, global_id: int, call: ClientCall
    ) -> tuple[list[int], FinishReason]:
        """Requires the tokens so far to begin the reference's output, and returns the reference."""
        expected, reason = generate_reference(call.tokenized, call.request.stop)
        got = call.token_ids
        require(
            got == expected[: len(got)], "{} got the tokens {}, not {}", global_id, got, expected
        )
        return expected, reason
