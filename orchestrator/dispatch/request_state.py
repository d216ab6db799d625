"""What the dispatcher knows of one request, from its admission to its last response."""

import logging
import math
import secrets
from dataclasses import dataclass, field, fields, replace
from enum import Enum, auto
from typing import NamedTuple, Self

from baton.errors import InvalidRequestError
from baton.messages import RequestKey, TokenizedRequest
from baton.request import ContextPhaseParams, Request, RequestType
from baton.response import Usage
from orchestrator.dispatch.decoding_history import DecodingHistory
from orchestrator.dispatch.output_sink import OutputSink, PhaseEnd
from orchestrator.dispatch.routing.hashed_prompt import HashedPrompt
from orchestrator.dispatch.routing.worker_record import WorkerRecord
from orchestrator.dispatch.timeline import RequestTimeline

log = logging.getLogger("baton")


class NewRequest(NamedTuple):
    """A validated request, for `Dispatcher.submit`. orchestrator.outputs.factory builds it."""

    request: Request
    tokenized: TokenizedRequest
    prompt: HashedPrompt
    history: DecodingHistory
    output_sink: OutputSink
    bulk_bytes: int = 0  # the memory that it can come to hold besides tokens, such as logits

    @property
    def grammar(self) -> str | None:
        return self.tokenized.logits_rules.grammar if self.tokenized.logits_rules else None


class RequestStage(Enum):
    """Where a request is on its way through the cluster."""

    # It is on no worker: none can take it, or it waits for its last attempt or for the CallPacer.
    UNASSIGNED = auto()
    CONTEXT = auto()  # sent to its context worker, for prefill
    BETWEEN_PHASES = auto()  # parked: a context-only request that waits for its generation request
    AWAITING_LINK = auto()  # prefilled, while the link to its generation worker is being made
    GENERATION = auto()  # sent to its generation worker, which pulls or computes the KV and decodes


@dataclass(eq=False)
class RequestState:
    """One admitted request: its tokens so far, its workers, and how its attempts have gone.

    An attempt is one assignment to workers. Each restart begins a new attempt under a new `key`.
    """

    key: RequestKey
    owner: str | None  # the client token that may cancel it
    request: Request
    tokenized: TokenizedRequest
    prompt: HashedPrompt
    history: DecodingHistory
    output_sink: OutputSink
    bulk_bytes: int
    timeline: RequestTimeline
    deadline: float = math.inf  # the end of its allotted time
    stage: RequestStage = RequestStage.UNASSIGNED
    context: WorkerRecord | None = None  # the worker for its prefill
    generation: WorkerRecord | None = None  # the worker for its decoding, which can be the same
    context_may_hold_kv: bool = (
        False  # the context worker may still have the request or hold its KV
    )
    is_generating: bool = False  # its generation worker has reported a token in this attempt
    # The time of its last progress, for max_idle_seconds. It is None while waiting is no fault:
    # in a worker's queue, during prefill, or until its turn comes.
    idle_since: float | None = None
    # The workers that have confirmed receiving this attempt. Only their deaths count against it.
    received_by: set[WorkerRecord] = field(default_factory=set)
    num_failed_attempts: int = 0  # since the PoisonRequestGuard last cleared it
    # The workers that have reported it failed, such as for logits that were not finite.
    failed_on: set[WorkerRecord] = field(default_factory=set)
    context_phase_params: ContextPhaseParams | None = None  # set when it is parked
    cached_tokens: int = 0  # of its prompt, in the prefix cache at its first token
    kv_bytes_moved: int = 0

    @classmethod
    def from_new(
        cls,
        new: NewRequest,
        key: RequestKey,
        owner: str | None,
        timeline: RequestTimeline,
        deadline: float = math.inf,
    ) -> Self:
        return cls(
            key=key,
            owner=owner,
            request=new.request,
            tokenized=new.tokenized,
            prompt=new.prompt,
            history=new.history,
            output_sink=new.output_sink,
            bulk_bytes=new.bulk_bytes,
            timeline=timeline,
            deadline=deadline,
        )

    @property
    def needs_decode(self) -> bool:
        """Whether the request continues after its first token, and so needs a generation worker."""
        return self.request.type is not RequestType.CONTEXT_ONLY and self.tokenized.max_tokens > 1

    @property
    def workers(self) -> list[WorkerRecord]:
        """Its context and generation workers. One that does both phases is listed twice."""
        return [worker for worker in (self.context, self.generation) if worker]

    @property
    def running_on(self) -> WorkerRecord | None:
        """The worker that its next token will come from, if it has been sent to one."""
        if self.stage is RequestStage.CONTEXT:
            return self.context
        return self.generation if self.stage is RequestStage.GENERATION else None

    def mark_progress(self, now: float) -> None:
        """Restarts the idle timer, if that is running."""
        if self.idle_since is not None:
            self.idle_since = now

    def idle_seconds(self, now: float) -> float:
        return 0.0 if self.idle_since is None else now - self.idle_since

    def is_overdue(self, now: float, max_idle_seconds: float) -> bool:
        return now >= self.deadline or self.idle_seconds(now) >= max_idle_seconds

    def park(self) -> None:
        """Ends a context-only phase, and makes the params with which its client can continue it."""
        self.stage = RequestStage.BETWEEN_PHASES
        outputs = self.history.build_generate(self.key, source=None).output_token_ids
        self.context_phase_params = ContextPhaseParams(
            global_id=self.key.global_id,
            first_tokens=[token_ids[0] for token_ids in outputs],
            opaque_state=secrets.token_bytes(16),
        )

    def matches_params(self, params: ContextPhaseParams | None) -> bool:
        """Returns whether these are the params that `park` made, with their secret."""
        own = self.context_phase_params
        if params is None or own is None:
            return False
        return secrets.compare_digest(params.opaque_state, own.opaque_state) and params == own

    def check_generation_request(self, request: Request) -> None:
        """Raises unless a generation-only request has the same settings as this context request."""
        expected = replace(
            self.request, type=request.type, context_phase_params=request.context_phase_params
        )
        names = [request_field.name for request_field in fields(Request)]
        differing = [name for name in names if getattr(request, name) != getattr(expected, name)]
        if differing:
            raise InvalidRequestError(
                f"the generation request differs from its context request in {', '.join(differing)}"
            )

    def describe_phase_end(self) -> PhaseEnd:
        """Returns what the phase's last response says besides the output."""
        is_parked = self.stage is RequestStage.BETWEEN_PHASES
        return PhaseEnd(
            usage=self.usage(),
            timings=self.timeline.timings() if self.request.return_timings else None,
            context_phase_params=self.context_phase_params if is_parked else None,
        )

    def usage(self) -> Usage:
        generated_on = self.generation if self.stage is RequestStage.GENERATION else None
        return Usage(
            prompt_tokens=len(self.tokenized.prompt_token_ids),
            cached_tokens=self.cached_tokens,
            output_tokens=self.history.count_tokens(),
            kv_bytes_moved=self.kv_bytes_moved,
            context_worker=self.context.name if self.context else "",
            generation_worker=generated_on.name if generated_on else "",
        )


def log_request(level: int, req_state: RequestState, message: str, *arguments: object) -> None:
    """Logs "Request <global ID> <message>", with the global ID as a field of the record too."""
    global_id = req_state.key.global_id
    log.log(level, f"Request %d {message}", global_id, *arguments, extra={"global_id": global_id})
