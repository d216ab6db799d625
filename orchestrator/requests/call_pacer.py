"""Lets a call with a list of prompts take turns with other callers.

Workers serve their queues in order, so a thousand prompts sent at once would keep every later request waiting. The
pacer keeps most of them in the orchestrator, and gives the workers a window of them at a time.
"""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from itertools import islice

from orchestrator.requests.flight import Flight
from orchestrator.requests.workers import WorkerRecord

CONTENTION_MEMORY_S = 2.0  # a window stays small for so long after others have left, since they often come back
# The share of the workers' batches that a call keeps beside other callers. On a CPU each sequence lengthens the step;
# on a GPU that is small until the batch is large.
_LEAST_SHARE_OF_CPU = 1 / 32
_LEAST_SHARE_OF_GPU = 1 / 2
_CALLS_PER_PASS = 8  # `pace` runs at every report, so it takes the calls that have not changed in rotation


class _Call:
    """The unfinished requests of one call that have the same priority and the same number of sequences."""

    def __init__(self, flights: Sequence[Flight]) -> None:
        self.priority = flights[0].task.priority
        self.width = flights[0].task.width
        self.held_back = dict.fromkeys(flights)  # in the order that they will start
        self.started: dict[Flight, None] = {}
        self.recent_others = 0  # the most sequences that other callers have had lately
        self.recent_until = 0.0

    def __len__(self) -> int:
        return len(self.held_back) + len(self.started)


class CallPacer:
    """Decides how many of each call's sequences are on the workers.

    Alone, a call gets two full batches for each worker. Beside other callers of its priority or higher, it gets half as
    many sequences as they have, but never less than a small share. If it then has far too many, the newest are
    preempted: they leave their workers, and later go on from their tokens, as after a failover.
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
        self._sequences[flight.task.priority] += flight.task.width

    def add_call(self, flights: Sequence[Flight]) -> None:
        """Takes requests that have been added but not started. `pace` will start them."""
        groups: dict[tuple[float, int], list[Flight]] = defaultdict(list)
        for flight in flights:
            groups[flight.task.priority, flight.task.width].append(flight)
        for group in groups.values():
            call = _Call(group)
            self._calls[call] = None
            self._changed_calls[call] = None
            self._call_of |= dict.fromkeys(group, call)

    def held_back(self) -> list[Flight]:
        """The requests that wait for their turn."""
        return [flight for call in self._calls for flight in call.held_back]

    def discard(self, flight: Flight) -> None:
        """Forgets a request that has stopped running."""
        priority = flight.task.priority
        self._sequences[priority] -= flight.task.width
        if not self._sequences[priority]:
            del self._sequences[priority]
        if call := self._call_of.pop(flight, None):
            call.held_back.pop(flight, None)
            call.started.pop(flight, None)
            if call:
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

    def _fit(self, call: _Call) -> None:
        """Starts or preempts requests. A call always keeps one, however many sequences that has."""
        window = self._window_of(call)
        num_requests = max(1, window // call.width)
        if len(call.started) * call.width > 2 * window:  # a smaller excess is left to finish, which wastes no work
            self._shrink(call, num_requests)
        while call.held_back and len(call.started) < num_requests:
            flight = next(iter(call.held_back))
            del call.held_back[flight]
            call.started[flight] = None
            self._start(flight)

    def _window_of(self, call: _Call) -> int:
        """In sequences."""
        competing = sum(count for priority, count in self._sequences.items() if priority >= call.priority)
        others = competing - len(call) * call.width
        now = self._clock()
        if others >= call.recent_others or now >= call.recent_until:
            call.recent_others = others
            call.recent_until = now + CONTENTION_MEMORY_S
        if not call.recent_others:
            return self._full_window
        return max(self._least_window, min(call.recent_others // 2, self._full_window // len(self._calls)))

    def _shrink(self, call: _Call, num_requests: int) -> None:
        excess = list(call.started)[num_requests:]
        if not excess:
            return
        for flight in excess:
            del call.started[flight]
            self._preempt(flight)
        call.held_back = dict.fromkeys(excess) | call.held_back
