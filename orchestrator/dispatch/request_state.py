"""One request, from its admission to its last response."""

import logging
import math
import secrets
from dataclasses import dataclass, field, fields, replace
from enum import Enum, auto
from typing import NamedTuple

from baton.errors import InvalidRequestError
from baton.messages import RequestKey, TokenizedRequest
from baton.request import ContextPhaseParams, Request, RequestType
from baton.response import Usage
from orchestrator.dispatch.output_sink import OutputSink, PhaseEnd
from orchestrator.dispatch.routing.hashed_prompt import HashedPrompt
from orchestrator.dispatch.routing.worker_record import WorkerRecord
from orchestrator.dispatch.timeline import RequestTimeline
from orchestrator.dispatch.token_history import TokenHistory

log = logging.getLogger("baton")


class NewRequest(NamedTuple):
    """A request that has passed validation."""

    request: Request
    tokenized: TokenizedRequest
    prompt: HashedPrompt
    history: TokenHistory
    output_sink: OutputSink
    bulk_bytes: int = 0  # what it can come to hold of logits and the like

    @property
    def grammar(self) -> str | None:
        return self.tokenized.rules.grammar if self.tokenized.rules else None


class RequestStage(Enum):
    # no worker can take it now, or it waits for its last try or for its turn in its call
    UNPLACED = auto()
    CONTEXT = auto()
    BETWEEN_PHASES = auto()  # a context-only request that waits for its generation request
    AWAITING_LINK = auto()
    GENERATION = auto()


@dataclass(eq=False)
class RequestState:
    key: RequestKey
    owner: str | None  # the client token that may cancel it
    request: Request
    tokenized: TokenizedRequest
    prompt: HashedPrompt
    history: TokenHistory
    output_sink: OutputSink
    bulk_bytes: int
    timeline: RequestTimeline
    deadline: float = math.inf  # the end of its allotted time
    stage: RequestStage = RequestStage.UNPLACED
    context: WorkerRecord | None = None
    generation: WorkerRecord | None = None
    may_be_held: bool = False  # the context worker may still have it
    is_generating: bool = False  # its generation worker has given a token in this try
    # None while it is queued at a worker, or its prompt is being computed
    idle_since: float | None = None
    # only their deaths count against this try
    received_by: set[WorkerRecord] = field(default_factory=set)
    failed_tries: int = 0  # since it was last cleared of suspicion
    failed_on: set[WorkerRecord] = field(default_factory=set)  # where its logits were not finite
    params: ContextPhaseParams | None = None
    cached_tokens: int = 0
    kv_bytes_moved: int = 0

    @property
    def generates(self) -> bool:
        """Whether this phase goes on after the first token."""
        return self.request.type is not RequestType.CONTEXT_ONLY and self.tokenized.max_tokens > 1

    @property
    def workers(self) -> list[WorkerRecord]:
        return [worker for worker in (self.context, self.generation) if worker]

    @property
    def running_on(self) -> WorkerRecord | None:
        return {RequestStage.CONTEXT: self.context, RequestStage.GENERATION: self.generation}.get(
            self.stage
        )

    def note_progress(self, now: float) -> None:
        if self.idle_since is not None:
            self.idle_since = now

    def idle_seconds(self, now: float) -> float:
        return 0.0 if self.idle_since is None else now - self.idle_since

    def is_overdue(self, now: float, max_idle_s: float) -> bool:
        return now >= self.deadline or self.idle_seconds(now) >= max_idle_s

    def is_named_by(self, params: ContextPhaseParams | None) -> bool:
        if params is None or self.params is None:
            return False
        return (
            secrets.compare_digest(params.opaque_state, self.params.opaque_state)
            and params == self.params
        )

    def park(self) -> None:
        self.stage = RequestStage.BETWEEN_PHASES
        self.params = ContextPhaseParams(
            global_id=self.key.global_id,
            first_tokens=[
                output[0] for output in self.history.build_generate(self.key, None).outputs
            ],
            opaque_state=secrets.token_bytes(16),
        )

    def require_continued_by(self, request: Request) -> None:
        expected = replace(
            self.request, type=request.type, context_phase_params=request.context_phase_params
        )
        differing = [
            each.name
            for each in fields(Request)
            if getattr(request, each.name) != getattr(expected, each.name)
        ]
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
            context_phase_params=self.params if is_parked else None,
        )

    def usage(self) -> Usage:
        generated_on = self.generation if self.stage is RequestStage.GENERATION else None
        return Usage(
            prompt_tokens=len(self.tokenized.prompt),
            cached_tokens=self.cached_tokens,
            output_tokens=self.history.count_tokens(),
            kv_bytes_moved=self.kv_bytes_moved,
            context_worker=self.context.name if self.context else "",
            generation_worker=generated_on.name if generated_on else "",
        )


def log_request(level: int, req_state: RequestState, message: str, *arguments: object) -> None:
    global_id = req_state.key.global_id
    log.log(level, f"Request %d {message}", global_id, *arguments, extra={"global_id": global_id})
