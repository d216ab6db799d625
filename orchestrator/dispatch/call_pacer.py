"""Lets a call with a list of prompts take turns with other callers.

Workers serve their queues in order, so a thousand prompts sent at once would keep every later
request waiting. The pacer holds most of them back in the orchestrator, and gives the workers a
window of them at a time.

Holding a running request back is not the preemption of model_engine.scheduler, where a worker that
is short of KV blocks takes them from one of its own requests. The metrics and the dashboard count
both as preemptions, because the request loses its blocks either way.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from itertools import islice

from orchestrator.dispatch.request_state import RequestState
from orchestrator.dispatch.routing.worker_record import WorkerRecord

# A window stays small for this long after other callers have left, since they often come back.
CONTENTION_MEMORY_S = 2.0
# A call keeps at least this share of the batch slots beside other callers. On a CPU each sequence
# lengthens the step. On a GPU that effect is small until the batch is large.
_MIN_SHARE_ON_CPU = 1 / 32
_MIN_SHARE_ON_GPU = 1 / 2
# `pace` runs at every report, so it looks at only this many unchanged calls, in rotation.
_CALLS_PER_PASS = 8


class _PacedCall:
    """The unfinished requests of one call. Its dicts are ordered sets."""

    def __init__(self, req_states: Sequence[RequestState]) -> None:
        in_order = sorted(req_states, key=lambda req_state: -req_state.tokenized.priority)
        self.owner = in_order[0].owner
        self.priority = in_order[0].tokenized.priority
        self.held_back = dict.fromkeys(in_order)  # in the order that they will start
        self.started: dict[RequestState, None] = {}  # oldest first
        self.num_sequences = sum(req_state.tokenized.num_sequences for req_state in req_states)
        self.num_started_sequences = 0
        self.recent_peak = 0  # the most sequences that other callers have had lately
        self.peak_expires_at = 0.0


class CallPacer:
    """Decides each call's window: how many of its sequences are on the workers.

    Alone, a call gets two full batches for each worker. Beside other callers of its priority or
    higher, it gets half as many sequences as they have, but never less than a small share. If it
    then has far too many, the newest are held back again: they leave their workers, and later
    continue from their tokens, as after a failover. Requests with the call's own client token are
    not another caller's.
    """

    def __init__(
        self,
        start: Callable[[RequestState], None],
        hold_back: Callable[[RequestState], None],
        clock: Callable[[], float],
    ) -> None:
        # The sum of max_batch_size over the context or the generation side, whichever is larger.
        self.num_batch_slots = 1
        self._max_window = 1
        self._min_window = 1
        self._start = start
        self._hold_back = hold_back
        self._clock = clock
        # These count the sequences of all running requests, paced or not, by priority.
        self._sequences: Counter[float] = Counter()
        self._sequences_by_owner: dict[str, Counter[float]] = {}
        self._calls: OrderedDict[_PacedCall, None] = OrderedDict()
        self._changed_calls: dict[_PacedCall, None] = {}  # since the last `pace`
        self._call_by_request: dict[RequestState, _PacedCall] = {}

    def set_workers(self, workers: Sequence[WorkerRecord]) -> None:
        num_prefill_slots = sum(
            worker.info.max_batch_size for worker in workers if worker.role.runs_prefill
        )
        num_decode_slots = sum(
            worker.info.max_batch_size for worker in workers if worker.role.runs_decode
        )
        is_gpu = all(worker.info.is_gpu for worker in workers)
        min_share = _MIN_SHARE_ON_GPU if is_gpu else _MIN_SHARE_ON_CPU
        self.num_batch_slots = max(num_prefill_slots, num_decode_slots)
        self._max_window = 2 * self.num_batch_slots  # the next batch is prefilled while one decodes
        self._min_window = max(1, int(min_share * self.num_batch_slots))

    def add(self, req_state: RequestState) -> None:
        """Counts a running request, of any caller."""
        self._count(req_state, req_state.tokenized.num_sequences)

    def add_call(self, req_states: Sequence[RequestState]) -> None:
        """Takes a call's requests, which have been added but not started. `pace` starts them."""
        call = _PacedCall(req_states)
        self._calls[call] = None
        self._changed_calls[call] = None
        self._call_by_request |= dict.fromkeys(req_states, call)

    def held_back(self) -> list[RequestState]:
        """Returns the requests that wait for their turn."""
        return [req_state for call in self._calls for req_state in call.held_back]

    def discard(self, req_state: RequestState) -> None:
        """Forgets a request that has stopped running."""
        self._count(req_state, -req_state.tokenized.num_sequences)
        call = self._call_by_request.pop(req_state, None)
        if call is None:
            return
        call.num_sequences -= req_state.tokenized.num_sequences
        if req_state in call.started:
            call.num_started_sequences -= req_state.tokenized.num_sequences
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
            self._fit_to_window(call)

    def _count(self, req_state: RequestState, num_sequences: int) -> None:
        """Adds to the counts of running sequences. `num_sequences` is negative to subtract."""
        _add_at_priority(self._sequences, req_state.tokenized.priority, num_sequences)
        if req_state.owner is not None:
            own = self._sequences_by_owner.setdefault(req_state.owner, Counter())
            _add_at_priority(own, req_state.tokenized.priority, num_sequences)
            if not own:
                del self._sequences_by_owner[req_state.owner]

    def _fit_to_window(self, call: _PacedCall) -> None:
        """Starts or holds back requests. A call always keeps one, however many sequences it has."""
        window = self._compute_window(call)
        # A smaller excess is left to finish, which wastes no work.
        if call.num_started_sequences > 2 * window:
            self._hold_back_newest(call, window)
        while call.held_back:
            req_state = next(iter(call.held_back))
            if (
                call.started
                and call.num_started_sequences + req_state.tokenized.num_sequences > window
            ):
                break
            del call.held_back[req_state]
            call.started[req_state] = None
            call.num_started_sequences += req_state.tokenized.num_sequences
            self._start(req_state)

    def _compute_window(self, call: _PacedCall) -> int:
        """Returns the call's window in sequences, after updating its `recent_peak`."""
        if call.owner is None:
            num_own = call.num_sequences
        else:
            num_own = _count_at_or_above(self._sequences_by_owner[call.owner], call.priority)
        num_others = max(0, _count_at_or_above(self._sequences, call.priority) - num_own)
        now = self._clock()
        if num_others >= call.recent_peak or now >= call.peak_expires_at:
            call.recent_peak = num_others
            call.peak_expires_at = now + CONTENTION_MEMORY_S
        if not call.recent_peak:
            return self._max_window
        equal_share = self._max_window // len(self._calls)
        return max(self._min_window, min(call.recent_peak // 2, equal_share))

    def _hold_back_newest(self, call: _PacedCall, window: int) -> None:
        """Takes requests off their workers until the call fits. They are the next to start."""
        newest_first = []
        while len(call.started) > 1 and call.num_started_sequences > window:
            req_state, _ = call.started.popitem()
            call.num_started_sequences -= req_state.tokenized.num_sequences
            newest_first.append(req_state)
            self._hold_back(req_state)
        if newest_first:
            call.held_back = dict.fromkeys(reversed(newest_first)) | call.held_back


def _add_at_priority(sequences: Counter[float], priority: float, count: int) -> None:
    sequences[priority] += count
    if not sequences[priority]:
        del sequences[priority]


def _count_at_or_above(sequences: Counter[float], min_priority: float) -> int:
    return sum(count for priority, count in sequences.items() if priority >= min_priority)
