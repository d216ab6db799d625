"""One request, from its admission to its last response."""

import secrets
from dataclasses import dataclass, fields, replace
from enum import Enum, auto
from typing import NamedTuple

from baton.errors import InvalidRequestError
from baton.messages import RequestKey, Task
from baton.request import ContextPhaseParams, Request
from baton.response import Response, Usage
from orchestrator.requests.answer import Answer
from orchestrator.requests.routing import WorkerRecord


class NewRequest(NamedTuple):
    """A request that has passed validation."""

    request: Request
    task: Task
    answer: Answer


class Stage(Enum):
    CONTEXT = auto()
    BETWEEN_PHASES = auto()  # a context-only request that waits for its generation request
    GENERATION = auto()


@dataclass(eq=False)
class Flight:
    key: RequestKey
    owner: str | None  # the client token that may cancel it
    request: Request
    task: Task
    answer: Answer
    context: WorkerRecord
    generation: WorkerRecord | None = None
    stage: Stage = Stage.CONTEXT
    has_reserved: bool = False  # the generation worker was told of it before its first token
    params: ContextPhaseParams | None = None
    cached_tokens: int = 0
    kv_bytes_moved: int = 0

    def park(self) -> None:
        self.stage = Stage.BETWEEN_PHASES
        self.params = ContextPhaseParams(
            global_id=self.key.global_id,
            first_tokens=self.answer.token_ids.copy(),
            opaque_state=secrets.token_bytes(16),
        )

    def require_continued_by(self, request: Request) -> None:
        expected = replace(self.request, type=request.type, context_phase_params=request.context_phase_params)
        differing = [
            each.name for each in fields(Request) if getattr(request, each.name) != getattr(expected, each.name)
        ]
        if differing:
            raise InvalidRequestError(
                f"the generation request differs from its context request in {', '.join(differing)}"
            )

    def take_response(self, ends_phase: bool) -> Response:
        result = self.answer.take_result(ends_phase)
        if ends_phase:
            generated_on = self.generation if self.stage is Stage.GENERATION else None
            usage = Usage(
                prompt_tokens=len(self.task.prompt),
                cached_tokens=self.cached_tokens,
                output_tokens=len(self.answer.token_ids),
                kv_bytes_moved=self.kv_bytes_moved,
                context_worker=self.context.name,
                generation_worker=generated_on.name if generated_on else "",
            )
            params = self.params if self.stage is Stage.BETWEEN_PHASES else None
            result = replace(result, usage=usage, context_phase_params=params)
        return Response(global_id=self.key.global_id, client_id=self.request.client_id, result=result)
