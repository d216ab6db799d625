"""Lets a call with a list of prompts take turns with other callers.

Workers serve their queues in order, so a thousand prompts sent at once would keep every later request waiting. The
pacer keeps most of them in the orchestrator, and gives the workers a window of them at a time.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from itertools import islice

from orchestrator.dispatch.request_state import Flight
from orchestrator.dispatch.routing.worker_record import WorkerRecord

CONTENTION_MEMORY_S = 2.0  # a window stays small for so long after others have left, since they often come back
# The share of the workers' batches that a call keeps beside other callers. On a CPU each sequence lengthens the step;
# on a GPU that is small until the batch is large.
_LEAST_SHARE_OF_CPU = 1 / 32
_LEAST_SHARE_OF_GPU = 1 / 2
_CALLS_PER_PASS = 8  # `pace` runs at every report, so it takes the calls that have not changed in rotation


class _Call:
    """The unfinished requests of one call."""

    def __init__(self, flights: Sequence[Flight]) -> None:
        in_order = sorted(flights, key=lambda each: -each.task.priority)
        self.owner = in_order[0].owner
        self.priority = in_order[0].task.priority
        self.held_back = dict.fromkeys(in_order)  # in the order that they will start
        self.started: dict[Flight, None] = {}
        self.num_sequences = sum(each.task.width for each in flights)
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
        self, start: Callable[[Flight], None], preempt: Callable[[Flight], None], clock: Callable[[], float]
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
        self._call_of: dict[Flight, _Call] = {}

    def set_workers(self, workers: Sequence[WorkerRecord]) -> None:
        places_for_prompts = sum(each.process.max_batch_size for each in workers if each.role.reads_prompts)
        places_for_decodes = sum(each.process.max_batch_size for each in workers if each.role.generates)
        places = max(places_for_prompts, places_for_decodes)
        share = _LEAST_SHARE_OF_GPU if all(each.process.is_gpu for each in workers) else _LEAST_SHARE_OF_CPU
        self.num_places = places
        self._full_window = 2 * places  # the next batch is prefilled while one decodes
        self._least_window = max(1, int(share * places))

    def add(self, flight: Flight) -> None:
        """Counts a running request, of any caller."""
        self._count(flight, flight.task.width)

    def add_call(self, flights: Sequence[Flight]) -> None:
        """Takes requests that have been added but not started. `pace` will start them."""
        call = _Call(flights)
        self._calls[call] = None
        self._changed_calls[call] = None
        self._call_of |= dict.fromkeys(flights, call)

    def held_back(self) -> list[Flight]:
        """The requests that wait for their turn."""
        return [flight for call in self._calls for flight in call.held_back]

    def discard(self, flight: Flight) -> None:
        """Forgets a request that has stopped running."""
        self._count(flight, -flight.task.width)
        call = self._call_of.pop(flight, None)
        if call is None:
            return
        call.num_sequences -= flight.task.width
        if flight in call.started:
            call.num_started_sequences -= flight.task.width
        call.held_back.pop(flight, None)
        call.started.pop(flight, None)
        if call.num_sequences:
            self._changed_calls[call] = None
        else:
            del self._calls[call]
            self._changed_calls.pop(call, None)

    def pace(self) -> None:
        """Fits each call that has changed to its window, and a few of the others."""
        if not self._calls:
            return
        due, self._changed_calls = self._changed_calls, {}
        for call in list(islice(self._calls, _CALLS_PER_PASS)):
            self._calls.move_to_end(call)
            due[call] = None
        for call in due:
            self._fit(call)

    def _count(self, flight: Flight, num_sequences: int) -> None:
        _add_to(self._sequences, flight.task.priority, num_sequences)
        if flight.owner is not None:
            own = self._sequences_of.setdefault(flight.owner, Counter())
            _add_to(own, flight.task.priority, num_sequences)
            if not own:
                del self._sequences_of[flight.owner]

    def _fit(self, call: _Call) -> None:
        """Starts or preempts requests. A call always keeps one, however many sequences that has."""
        window = self._window_of(call)
        if call.num_started_sequences > 2 * window:  # a smaller excess is left to finish, which wastes no work
            self._shrink(call, window)
        while call.held_back:
            flight = next(iter(call.held_back))
            if call.started and call.num_started_sequences + flight.task.width > window:
                break
            del call.held_back[flight]
            call.started[flight] = None
            call.num_started_sequences += flight.task.width
            self._start(flight)

    def _window_of(self, call: _Call) -> int:
        """In sequences."""
        own = call.num_sequences if call.owner is None else _at_least(self._sequences_of[call.owner], call.priority)
        others = max(0, _at_least(self._sequences, call.priority) - own)
        now = self._clock()
        if others >= call.recent_others or now >= call.recent_until:
            call.recent_others = others
            call.recent_until = now + CONTENTION_MEMORY_S
        if not call.recent_others:
            return self._full_window
        return max(self._least_window, min(call.recent_others // 2, self._full_window // len(self._calls)))

    def _shrink(self, call: _Call, window: int) -> None:
        newest_first = []
        while len(call.started) > 1 and call.num_started_sequences > window:
            flight, _ = call.started.popitem()
            call.num_started_sequences -= flight.task.width
            newest_first.append(flight)
            self._preempt(flight)
        if newest_first:
            call.held_back = dict.fromkeys(reversed(newest_first)) | call.held_back


def _add_to(sequences: Counter[float], priority: float, count: int) -> None:
    sequences[priority] += count
    if not sequences[priority]:
        del sequences[priority]


def _at_least(sequences: Counter[float], least_priority: float) -> int:
    return sum(count for priority, count in sequences.items() if priority >= least_priority)
