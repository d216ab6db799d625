"""Structured outputs on a worker: compiles grammars with llguidance, and computes token masks.

GrammarManager is the counterpart of vLLM's StructuredOutputManager. A quick mask is computed on the
engine's thread. Compiling and slow masks run on background threads, and the scheduler skips the
request until they are done.
"""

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
from model_engine.request import EngineRequest
from model_engine.structured_outputs.grammar import STACK_BYTES, GrammarCompiler, GrammarError
from model_engine.structured_outputs.unique_items import DuplicateFilter, MarkedSchemas, TokenIndex

if TYPE_CHECKING:
    from llguidance import LLMatcher

MAX_INLINE_S = 0.01  # on the engine's thread, for the masks of one grammar's requests in one step
# With more grammars than this on the worker, a new one is compiled only once its request runs.
MAX_COMPILED_AHEAD = 16
_USUAL_MASK_S = 0.001  # most masks take 0.05 ms
_LARGE_GRAMMAR_CHARS = 16 << 10
_MAX_ERROR_CHARS = 200

_Job = Callable[[], None]


class GrammarCursor:
    """One sequence's position in a grammar. `allowed` is the mask of the tokens that may follow.

    Building or advancing one can raise GrammarError.
    """

    def __init__(self, matcher: "LLMatcher", duplicates: DuplicateFilter | None) -> None:
        self._matcher = matcher
        self._duplicates = duplicates
        self.num_consumed = 0
        if duplicates:
            duplicates.check_captures(matcher)
        self._compute_mask()

    def copy(self) -> "GrammarCursor":
        """Returns a cheap copy, which shares the grammar, its lexer and the lexer's lock."""
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        other._duplicates = copy.copy(self._duplicates)
        return other

    def allows(self, token_id: int) -> bool:
        return bool(self.allowed[token_id >> 3] >> (token_id & 7) & 1)

    def consume(self, token_ids: list[int]) -> None:
        """Advances past these tokens, and computes the next mask."""
        for token_id in token_ids:
            self._matcher.consume_token(token_id)
            if self._duplicates:
                self._duplicates.consume(token_id, self._matcher)
        self.num_consumed += len(token_ids)
        self._compute_mask()

    def _compute_mask(self) -> None:
        self.allowed = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise GrammarError(self._matcher.get_error())
        if self._duplicates:
            self.allowed = self._duplicates.narrow_mask(self.allowed, self._matcher)


class _SharedGrammar:
    """A grammar's text and compiled form, which live for as long as any request has the grammar.

    Its background jobs run one at a time, and each queues anew for a thread. So grammars take
    turns, however many requests each has.
    """

    def __init__(self, text: str, threads: ThreadPoolExecutor) -> None:
        self.text = text
        self.start: GrammarCursor | None = None  # None until it is compiled
        self.users: WeakSet[LLGuidanceMatcher] = WeakSet()  # the matchers whose requests have begun
        self._threads = threads
        self._jobs: deque[_Job] = deque()  # the first is running, or waits for a thread
        self._lock = threading.Lock()

    @property
    def is_busy(self) -> bool:
        return bool(self._jobs)

    def submit(self, job: _Job) -> None:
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


class LLGuidanceMatcher:
    """One request's GrammarMatcher, with a cursor for each of its sequences.

    A mask depends on the output alone. The cursors only save reading all of the output again.
    """

    def __init__(self, shared: _SharedGrammar, manager: "GrammarManager") -> None:
        self.grammar = shared.text
        self._shared = shared
        self._manager = manager
        self._start: GrammarCursor | None = None
        self._has_own_start = False  # see `_restart_unshared`
        self._error = ""
        self._cursors: dict[int, GrammarCursor] = {}  # by sequence index
        self._last_mask_s = 0.0
        self._is_busy = False  # whether it has jobs in the background

    def is_ready_for(self, request: EngineRequest) -> bool:
        """Brings the cursors up to date, or starts that in the background and returns False.

        After an error it returns True, so that `allowed` can report the error.
        """
        if self._is_busy or self._error:
            return not self._is_busy
        if self._start is None and not self._has_own_start:
            self._start = self._shared.start
        if self._start is None:
            self._run_in_background(request, [self._compile])
            return False
        self._shared.users.add(self)
        slow_jobs: list[_Job] = []
        for sequence in request.all_sequences:
            cursor = self._cursors.get(sequence.index)
            num_new = sequence.num_outputs - (cursor.num_consumed if cursor else 0)
            if sequence.finished or not num_new:
                continue
            new_ids = sequence.token_ids[len(sequence.token_ids) - num_new :]
            job = partial(self._follow, sequence.index, new_ids)
            max_inline_tokens = MAX_DRAFT_LENGTH + 1 if cursor else 1
            if num_new > max_inline_tokens or self._is_slow(request):
                slow_jobs.append(job)
            else:
                self._run(job)
        if slow_jobs:
            self._run_in_background(request, slow_jobs)
            return False
        # A job may have restarted the matcher, which must then compile again.
        return self._start is not None or self.is_ready_for(request)

    def allowed(self, sequence_index: int) -> bytes:
        if self._error:
            raise GrammarError(self._error[:_MAX_ERROR_CHARS])
        return self._get_cursor(sequence_index).allowed

    def allowed_after_drafts(self, sequence_index: int, draft_ids: list[int]) -> list[bytes]:
        masks: list[bytes] = []
        is_slow = 2 * self._last_mask_s > MAX_INLINE_S
        if self._error or self._is_busy or self._shared.is_busy or is_slow:
            return masks
        cursor = self._get_cursor(sequence_index).copy()
        deadline = time.thread_time() + MAX_INLINE_S
        for token_id in draft_ids:
            if time.thread_time() > deadline or not cursor.allows(token_id):
                break
            try:
                cursor.consume([token_id])
            except GrammarError:
                break
            masks.append(cursor.allowed)
        return masks

    def _get_cursor(self, sequence_index: int) -> GrammarCursor:
        """Returns a sequence's cursor, which is the grammar's start until its first token."""
        assert self._start
        return self._cursors.get(sequence_index, self._start)

    def _is_slow(self, request: EngineRequest) -> bool:
        """Whether the next masks would hold up the engine's thread for too long."""
        if self._shared.is_busy:  # a job on another thread may hold the lexer's lock
            return True
        num_requests = len(self._shared.users) if self._last_mask_s > _USUAL_MASK_S else 1
        return self._last_mask_s * request.tokenized.num_sequences * num_requests > MAX_INLINE_S

    def _compile(self) -> None:
        if self._has_own_start:
            self._start = self._manager.compile_grammar(self.grammar)
            return
        self._start = self._shared.start or self._manager.compile_grammar(self.grammar)
        self._shared.start = self._start

    def _follow(self, sequence_index: int, new_ids: list[int]) -> None:
        """Advances a sequence's cursor past its new tokens, and times the mask."""
        if self._start is None:  # an earlier job has restarted the matcher
            return
        if sequence_index not in self._cursors:
            self._cursors[sequence_index] = self._start.copy()
        began = time.thread_time()
        try:
            self._cursors[sequence_index].consume(new_ids)
        except GrammarError:
            if self._has_own_start:
                raise
            self._restart_unshared()
        self._last_mask_s = time.thread_time() - began

    def _restart_unshared(self) -> None:
        """Drops the cursors, so that the request compiles a copy of the grammar for itself.

        Other requests can bring a shared lexer to llguidance's limit on states, and that must not
        fail this one.
        """
        if self._shared.start is self._start:
            self._shared.start = None
        self._has_own_start = True
        self._start = None
        self._cursors.clear()

    def _run(self, job: _Job) -> None:
        try:
            job()
        except Exception as error:  # `allowed` reports it
            self._error = str(error) or repr(error)

    def _run_in_background(self, request: EngineRequest, jobs: list[_Job]) -> None:
        """Runs jobs on the background threads. Each queues anew, so slow requests take turns."""
        self._is_busy = True
        self._shared.submit(partial(self._run_next_job, request, jobs))

    def _run_next_job(self, request: EngineRequest, jobs: list[_Job]) -> None:
        if not request.is_finished:
            self._run(jobs.pop())
        if jobs and not request.is_finished:
            self._run_in_background(request, jobs)
        else:
            self._is_busy = False
            self._manager.on_ready()


class GrammarManager:
    """Makes a worker's grammar matchers. Requests with the same grammar share one compilation."""

    def __init__(self, compiler: GrammarCompiler) -> None:
        # A background thread calls this when a request may be ready again.
        self.on_ready: Callable[[], None] = lambda: None
        self._threads = ThreadPoolExecutor(max_workers=2, thread_name_prefix="grammars")
        self._compiler = compiler
        self._grammars: WeakValueDictionary[str, _SharedGrammar] = WeakValueDictionary()
        # This sizes the stacks of these threads and the engine's. The default varies by system.
        threading.stack_size(STACK_BYTES)

    def __call__(self, request: EngineRequest, grammar: str) -> LLGuidanceMatcher:
        """Makes the matcher for a request that is being queued."""
        shared = self._grammars.get(grammar)
        if shared is not None:
            return LLGuidanceMatcher(shared, self)
        shared = _SharedGrammar(grammar, self._threads)
        self._grammars[grammar] = shared
        if len(grammar) > _LARGE_GRAMMAR_CHARS:
            finalize(shared, return_free_memory_soon).atexit = False
        matcher = LLGuidanceMatcher(shared, self)
        if len(self._grammars) <= MAX_COMPILED_AHEAD:
            matcher.is_ready_for(request)  # so that it compiles while the request is queued
        return matcher

    def compile_grammar(self, grammar: str) -> GrammarCursor:
        """Compiles a grammar, and returns a cursor at its start. Other threads run meanwhile."""
        matcher = self._compiler.compile(grammar)
        schemas = MarkedSchemas(grammar)
        duplicates = DuplicateFilter(schemas, self._token_index) if schemas.roots else None
        return GrammarCursor(matcher, duplicates)

    @cached_property
    def _token_index(self) -> TokenIndex:
        return TokenIndex(self._compiler.tokenizer)
