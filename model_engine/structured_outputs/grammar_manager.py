"""Follows requests' grammars. What is slow happens beside the engine's thread, while the request sits out."""

import copy
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import TYPE_CHECKING
from weakref import WeakSet, WeakValueDictionary, finalize

from baton.config import MAX_DRAFT_LENGTH
from model_engine.free_memory import return_free_memory_soon
from model_engine.request import EngineRequest, Sequence
from model_engine.structured_outputs.grammar import STACK_BYTES, GrammarCompiler, GrammarError
from model_engine.structured_outputs.unique_items import DuplicateFilter, MarkedSchemas, TokenIndex

if TYPE_CHECKING:
    from llguidance import LLMatcher

MAX_INLINE_S = 0.01  # for the masks of one grammar's requests in one step
# with more grammars than this in the worker, one is compiled only once its request runs
MAX_COMPILED_AHEAD = 16
_USUAL_MASK_S = 0.001  # most take 0.05 ms
_LARGE_GRAMMAR_CHARS = 16 << 10
_MAX_CAUSE_CHARS = 200

Jobs = list[Callable[[], None]]


class Cursor:
    """One sequence's place in a grammar, and the tokens that may follow there. Raises GrammarError."""

    def __init__(self, matcher: "LLMatcher", duplicates: DuplicateFilter | None) -> None:
        self._matcher = matcher
        self._duplicates = duplicates
        self.num_consumed = 0
        if duplicates:
            duplicates.note_captures(matcher)
        self._find_allowed()

    def copy(self) -> "Cursor":
        """This is cheap, since copies of a matcher share its grammar, and its lexer with that lexer's lock."""
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        other._duplicates = copy.copy(self._duplicates)
        return other

    def allows(self, token_id: int) -> bool:
        return bool(self.allowed[token_id >> 3] >> (token_id & 7) & 1)

    def consume(self, token_ids: list[int]) -> None:
        for token_id in token_ids:
            self._matcher.consume_token(token_id)
            if self._duplicates:
                self._duplicates.consume(token_id, self._matcher)
        self.num_consumed += len(token_ids)
        self._find_allowed()

    def _find_allowed(self) -> None:
        self.allowed = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise GrammarError(self._matcher.get_error())
        if self._duplicates:
            self.allowed = self._duplicates.narrow(self.allowed, self._matcher)


class _SharedGrammar:
    """A grammar's text and compiled form, for as long as any request has it.

    Its slow jobs run one at a time, and each queues anew for a thread. So grammars take turns, however many requests
    each has.
    """

    def __init__(self, text: str, threads: ThreadPoolExecutor) -> None:
        self.text = text
        self.start: Cursor | None = None
        # the guides whose requests have begun to run
        self.followers: WeakSet[GrammarGuide] = WeakSet()
        self._threads = threads
        # the first is running, or waits for a thread
        self._jobs: deque[Callable[[], None]] = deque()
        self._lock = threading.Lock()

    @property
    def is_busy(self) -> bool:
        return bool(self._jobs)

    def submit(self, job: Callable[[], None]) -> None:
        with self._lock:
            self._jobs.append(job)
            if len(self._jobs) == 1:
                self._threads.submit(self._run_next)

    def _run_next(self) -> None:
        try:
            self._jobs[0]()
        finally:
            with self._lock:
                self._jobs.popleft()
                if self._jobs:
                    self._threads.submit(self._run_next)


class GrammarGuide:
    """What is allowed depends on the output alone. The cursors only save going through all of it again."""

    def __init__(self, shared: _SharedGrammar, guides: "GrammarManager") -> None:
        self.grammar = shared.text
        self._shared = shared
        self._guides = guides
        self._start: Cursor | None = None
        self._has_own_start = False
        self._error = ""
        self._cursors: dict[int, Cursor] = {}  # by sequence
        self._mask_s = 0.0  # what the last one took
        self._is_busy = False

    def is_ready_for(self, request: EngineRequest) -> bool:
        if self._is_busy or self._error:
            return not self._is_busy
        if self._start is None and not self._has_own_start:
            self._start = self._shared.start
        if self._start is None:
            self._work_beside(request, [self._compile])
            return False
        self._shared.followers.add(self)
        jobs: Jobs = []
        for sequence in request.all_sequences:
            cursor = self._cursors.get(sequence.index)
            num_new = sequence.num_outputs - (cursor.num_consumed if cursor else 0)
            if sequence.finished or not num_new:
                continue
            job = partial(self._follow, sequence.index, _last_tokens(sequence, num_new))
            if num_new > (MAX_DRAFT_LENGTH + 1 if cursor else 1) or self._is_slow(request):
                jobs.append(job)
            else:
                self._run(job)
        if jobs:
            self._work_beside(request, jobs)
            return False
        return self._start is not None or self.is_ready_for(request)

    def allowed(self, sequence_index: int) -> bytes:
        if self._error:
            raise GrammarError(self._error[:_MAX_CAUSE_CHARS])
        return self._cursor(sequence_index).allowed

    def allowed_along(self, sequence_index: int, guesses: list[int]) -> list[bytes]:
        masks: list[bytes] = []
        if self._error or self._is_busy or self._shared.is_busy or 2 * self._mask_s > MAX_INLINE_S:
            return masks
        cursor = self._cursor(sequence_index).copy()
        deadline = time.thread_time() + MAX_INLINE_S
        for token_id in guesses:
            if time.thread_time() > deadline or not cursor.allows(token_id):
                break
            try:
                cursor.consume([token_id])
            except GrammarError:
                break
            masks.append(cursor.allowed)
        return masks

    def _cursor(self, sequence_index: int) -> Cursor:
        """A sequence gets its own with its first token."""
        assert self._start
        return self._cursors.get(sequence_index, self._start)

    def _is_slow(self, request: EngineRequest) -> bool:
        if self._shared.is_busy:  # a job on another thread may hold the lexer's lock
            return True
        num_requests = len(self._shared.followers) if self._mask_s > _USUAL_MASK_S else 1
        return self._mask_s * request.tokenized.width * num_requests > MAX_INLINE_S

    def _compile(self) -> None:
        if self._has_own_start:
            self._start = self._guides.start_of(self.grammar)
            return
        self._start = self._shared.start or self._guides.start_of(self.grammar)
        self._shared.start = self._start

    def _follow(self, sequence_index: int, new_tokens: list[int]) -> None:
        if self._start is None:  # it is about to begin again
            return
        if sequence_index not in self._cursors:
            self._cursors[sequence_index] = self._start.copy()
        began = time.thread_time()
        try:
            self._cursors[sequence_index].consume(new_tokens)
        except GrammarError:
            if self._has_own_start:
                raise
            self._begin_again_alone()
        self._mask_s = time.thread_time() - began

    def _begin_again_alone(self) -> None:
        """Other requests can bring a shared lexer to llguidance's limit on states, which must not fail this one."""
        if self._shared.start is self._start:
            self._shared.start = None
        self._has_own_start = True
        self._start = None
        self._cursors.clear()

    def _run(self, job: Callable[[], None]) -> None:
        try:
            job()
        except Exception as error:  # the next draw reports it
            self._error = str(error) or repr(error)

    def _work_beside(self, request: EngineRequest, jobs: Jobs) -> None:
        """Each job queues anew, so that slow requests take turns."""
        self._is_busy = True
        self._shared.submit(partial(self._work, request, jobs))

    def _work(self, request: EngineRequest, jobs: Jobs) -> None:
        if not request.ended:
            self._run(jobs.pop())
        if jobs and not request.ended:
            self._work_beside(request, jobs)
        else:
            self._is_busy = False
            self._guides.on_ready()


class GrammarManager:
    """Makes a worker's guides. The requests that have the same grammar share one copy of it, which is compiled once."""

    def __init__(self, compiler: GrammarCompiler) -> None:
        self.on_ready: Callable[[], None] = lambda: None  # called on another thread
        self._threads = ThreadPoolExecutor(2, "grammars")
        self._compiler = compiler
        self._grammars: WeakValueDictionary[str, _SharedGrammar] = WeakValueDictionary()
        # of these and the engine's; by default it depends on the system
        threading.stack_size(STACK_BYTES)

    def __call__(self, request: EngineRequest, grammar: str) -> GrammarGuide:
        shared = self._grammars.get(grammar)
        if shared is not None:
            return GrammarGuide(shared, self)
        shared = _SharedGrammar(grammar, self._threads)
        self._grammars[grammar] = shared
        if len(grammar) > _LARGE_GRAMMAR_CHARS:
            finalize(shared, return_free_memory_soon).atexit = False
        guide = GrammarGuide(shared, self)
        if len(self._grammars) <= MAX_COMPILED_AHEAD:
            guide.is_ready_for(request)  # so that it compiles while the request waits for its turn
        return guide

    def start_of(self, grammar: str) -> Cursor:
        """Compiles a grammar. Other threads run meanwhile."""
        matcher = self._compiler.compile(grammar)
        schemas = MarkedSchemas(grammar)
        return Cursor(
            matcher, DuplicateFilter(schemas, self._token_index) if schemas.roots else None
        )

    @cached_property
    def _token_index(self) -> TokenIndex:
        return TokenIndex(self._compiler.tokenizer)


def _last_tokens(sequence: Sequence, count: int) -> list[int]:
    return sequence.token_ids[len(sequence.token_ids) - count :]
