"""Lets a call with a list of prompts take turns with other callers.

Workers serve their queues in order, so a thousand prompts sent at once would keep every later request waiting. The
pacer keeps most of them in the orchestrator, and gives the workers a window of them at a time.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from itertools import islice

from orchestrator.dispatch.request_state import RequestState
from orchestrator.dispatch.routing.worker_record import WorkerRecord

# a window stays small for so long after others have left, since they often come back
CONTENTION_MEMORY_S = 2.0
# The share of the workers' batches that a call keeps beside other callers. On a CPU each sequence lengthens the step;
# on a GPU that is small until the batch is large.
_LEAST_SHARE_OF_CPU = 1 / 32
_LEAST_SHARE_OF_GPU = 1 / 2
# `pace` runs at every report, so it takes the calls that have not changed in rotation
_CALLS_PER_PASS = 8


class _Call:
    """The unfinished requests of one call."""

    def __init__(self, req_states: Sequence[RequestState]) -> None:
        in_order = sorted(req_states, key=lambda each: -each.tokenized.priority)
        self.owner = in_order[0].owner
        self.priority = in_order[0].tokenized.priority
        self.held_back = dict.fromkeys(in_order)  # in the order that they will start
        self.started: dict[RequestState, None] = {}
        self.num_sequences = sum(each.tokenized.width for each in req_states)
        self.num_started_sequences = 0
        self.recent_others = 0  # the most sequences that other callers have had lately
        self.recent_until = 0.0


class CallPacer:
    """Decides how many of each call's sequences are on the workers.

    Alone, a call gets two full batches for each worker. Beside other callers of its priority or higher, it gets half as
    many sequences as they have, but never less than a small share. If it then has far too many, the newest are
    preempted: they leave their workers, and later go on from their tokens, as after a failover.
    Requests with the call's own client token are not another caller's.
    """

    def __init__(
        self,
        start: Callable[[RequestState], None],
        preempt: Callable[[RequestState], None],
        clock: Callable[[], float],
    ) -> None:
        self.num_places = 1  # in the batches of the larger side
        self._full_window = 1
        self._least_window = 1
        self._start = start
        self._preempt = preempt
        self._clock = clock
        self._sequences: Counter[float] = Counter()  # of all running requests, by priority
        self._sequences_of: dict[str, Counter[float]] = {}  # likewise, for each client token
        self._calls: OrderedDict[_Call, None] = OrderedDict()
        self._changed_calls: dict[_Call, None] = {}  # since the last `pace`
        self._call_of: dict[RequestState, _Call] = {}

    def set_workers(self, workers: Sequence[WorkerRecord]) -> None:
        places_for_prompts = sum(
            each.process.max_batch_size for each in workers if each.role.reads_prompts
        )
        places_for_decodes = sum(
            each.process.max_batch_size for each in workers if each.role.generates
        )
        places = max(places_for_prompts, places_for_decodes)
        share = (
            _LEAST_SHARE_OF_GPU
            if all(each.process.is_gpu for each in workers)
            else _LEAST_SHARE_OF_CPU
        )
        self.num_places = places
        self._full_window = 2 * places  # the next batch is prefilled while one decodes
        self._least_window = max(1, int(share * places))

    def add(self, req_state: RequestState) -> None:
        """Counts a running request, of any caller."""
        self._count(req_state, req_state.tokenized.width)

    def add_call(self, req_states: Sequence[RequestState]) -> None:
        """Takes requests that have been added but not started. `pace` will start them."""
        call = _Call(req_states)
        self._calls[call] = None
        self._changed_calls[call] = None
        self._call_of |= dict.fromkeys(req_states, call)

    def held_back(self) -> list[RequestState]:
        """The requests that wait for their turn."""
        return [req_state for call in self._calls for req_state in call.held_back]

    def discard(self, req_state: RequestState) -> None:
        """Forgets a request that has stopped running."""
        self._count(req_state, -req_state.tokenized.width)
        call = self._call_of.pop(req_state, None)
        if call is None:
            return
        call.num_sequences -= req_state.tokenized.width
        if req_state in call.started:
            call.num_started_sequences -= req_state.tokenized.width
        call.held_back.pop(req_state, None)
        call.started.pop(req_state, None)
        if call.num_sequences:
            self._changed_calls[call] = None
        else:
            del self._calls[call]
            self._changed_calls.pop(call, None)

    def pace(self) -> None:
        """Fits each call that has changed to its window, and a few of the others."""
        if not self._calls:
            return
        due = self._changed_calls
        self._changed_calls = {}
        for call in list(islice(self._calls, _CALLS_PER_PASS)):
            self._calls.move_to_end(call)
            due[call] = None
        for call in due:
            self._fit(call)

    def _count(self, req_state: RequestState, num_sequences: int) -> None:
        _add_to(self._sequences, req_state.tokenized.priority, num_sequences)
        if req_state.owner is not None:
            own = self._sequences_of.setdefault(req_state.owner, Counter())
            _add_to(own, req_state.tokenized.priority, num_sequences)
            if not own:
                del self._sequences_of[req_state.owner]

    def _fit(self, call: _Call) -> None:
        """Starts or preempts requests. A call always keeps one, however many sequences that has."""
        window = self._window_of(call)
        # a smaller excess is left to finish, which wastes no work
        if call.num_started_sequences > 2 * window:
            self._shrink(call, window)
        while call.held_back:
            req_state = next(iter(call.held_back))
            if call.started and call.num_started_sequences + req_state.tokenized.width > window:
                break
            del call.held_back[req_state]
            call.started[req_state] = None
            call.num_started_sequences += req_state.tokenized.width
            self._start(req_state)

    def _window_of(self, call: _Call) -> int:
        """In sequences."""
        own = (
            call.num_sequences
            if call.owner is None
            else _at_least(self._sequences_of[call.owner], call.priority)
        )
        others = max(0, _at_least(self._sequences, call.priority) - own)
        now = self._clock()
        if others >= call.recent_others or now >= call.recent_until:
            call.recent_others = others
            call.recent_until = now + CONTENTION_MEMORY_S
        if not call.recent_others:
            return self._full_window
        return max(
            self._least_window, min(call.recent_others // 2, self._full_window // len(self._calls))
        )

    def _shrink(self, call: _Call, window: int) -> None:
        newest_first = []
        while len(call.started) > 1 and call.num_started_sequences > window:
            req_state, _ = call.started.popitem()
            call.num_started_sequences -= req_state.tokenized.width
            newest_first.append(req_state)
            self._preempt(req_state)
        if newest_first:
            call.held_back = dict.fromkeys(reversed(newest_first)) | call.held_back


def _add_to(sequences: Counter[float], priority: float, count: int) -> None:
    sequences[priority] += count
    if not sequences[priority]:
        del sequences[priority]


def _at_least(sequences: Counter[float], least_priority: float) -> int:
    return sum(count for priority, count in sequences.items() if priority >= least_priority)
