"""Follows requests' grammars. What is slow happens beside the engine's thread, while the request sits out."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from baton.config import MAX_DRAFT_LENGTH
from model_engine.request import EngineRequest, Sequence
from model_engine.sampling.grammar import STACK_BYTES, GrammarCompiler, GrammarError

if TYPE_CHECKING:
    from llguidance import LLMatcher

MAX_INLINE_S = 0.01  # for one request's masks in one step; a usual mask takes 0.05 ms
_MAX_CAUSE_CHARS = 200

Jobs = list[Callable[[], None]]


@dataclass
class _Progress:
    matcher: "LLMatcher"
    num_consumed: int = 0
    allowed: bytes = b""


class GrammarGuide:
    """What is allowed depends on the output alone. The matchers only save going through all of it again."""

    def __init__(self, compile_grammar: "Callable[[], LLMatcher]", guides: "Guides") -> None:
        self._compile_grammar, self._guides = compile_grammar, guides
        self._start: LLMatcher | None = None
        self._error = ""
        self._progress: dict[int, _Progress] = {}  # by sequence
        self._mask_s = 0.0  # what the last one took
        self._is_busy = False

    def is_ready_for(self, request: EngineRequest) -> bool:
        if self._is_busy or self._error:
            return not self._is_busy
        if self._start is None:
            self._work_beside(request, [self._compile])
            return False
        jobs: Jobs = []
        for sequence in request.all_sequences:
            progress = self._progress.get(sequence.index)
            num_new = sequence.num_outputs - (progress.num_consumed if progress else 0)
            if sequence.finished or (progress and not num_new):
                continue
            job = partial(self._follow, sequence.index, _last_tokens(sequence, num_new))
            if num_new > (MAX_DRAFT_LENGTH + 1 if progress else 1) or self._mask_s * request.task.width > MAX_INLINE_S:
                jobs.append(job)
            else:
                job()
        if jobs:
            self._work_beside(request, jobs)
        return not jobs

    def allowed(self, sequence_index: int) -> bytes:
        if self._error:
            raise GrammarError(self._error[:_MAX_CAUSE_CHARS])
        progress = self._progress[sequence_index]
        if progress.matcher.is_error():
            raise GrammarError(progress.matcher.get_error()[:_MAX_CAUSE_CHARS])
        return progress.allowed

    def allowed_along(self, sequence_index: int, guesses: list[int]) -> list[bytes]:
        masks: list[bytes] = []
        if self._error or self._is_busy or 2 * self._mask_s > MAX_INLINE_S:
            return masks
        matcher, deadline = self._progress[sequence_index].matcher.deep_copy(), time.thread_time() + MAX_INLINE_S
        for token_id in guesses:
            if time.thread_time() > deadline or not matcher.try_consume_tokens([token_id]):
                break
            mask = matcher.compute_bitmask()
            if matcher.is_error():
                break
            masks.append(mask)
        return masks

    def _compile(self) -> None:
        self._start = self._compile_grammar()

    def _follow(self, sequence_index: int, new_tokens: list[int]) -> None:
        assert self._start
        if (progress := self._progress.get(sequence_index)) is None:
            progress = self._progress[sequence_index] = _Progress(self._start.deep_copy())
        began = time.thread_time()
        progress.matcher.consume_tokens(new_tokens)
        progress.num_consumed += len(new_tokens)
        progress.allowed = progress.matcher.compute_bitmask()
        self._mask_s = time.thread_time() - began

    def _work_beside(self, request: EngineRequest, jobs: Jobs) -> None:
        """Each job queues anew, so that slow requests take turns."""

        def work() -> None:
            try:
                if not request.ended:
                    jobs.pop()()
            except Exception as error:  # the next draw reports it
                self._error = str(error) or repr(error)
            if jobs and not request.ended:
                self._guides.threads.submit(work)
            else:
                self._is_busy = False
                self._guides.on_ready()

        self._is_busy = True
        self._guides.threads.submit(work)


class Guides:
    def __init__(self, compiler: GrammarCompiler) -> None:
        self.on_ready: Callable[[], None] = lambda: None  # called on another thread
        self.threads = ThreadPoolExecutor(2, "grammars")
        self._compiler = compiler
        threading.stack_size(STACK_BYTES)  # of these and the engine's; by default it depends on the system

    def __call__(self, request: EngineRequest, grammar: str) -> GrammarGuide:
        guide = GrammarGuide(partial(self._compiler.compile, grammar), self)
        guide.is_ready_for(request)  # so that it compiles while the request waits for its turn
        return guide


def _last_tokens(sequence: Sequence, count: int) -> list[int]:
    return sequence.token_ids[len(sequence.token_ids) - count :]
