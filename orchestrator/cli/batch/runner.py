"""Keeps a server busy with a batch's calls, and retries the failures that are not a line's own."""

import heapq
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator

from baton.errors import ConfigError, UnavailableError
from orchestrator.cli.batch.grpc_caller import CallResult, GrpcCaller
from orchestrator.cli.batch.input_file import BatchRequest, InputLine, LineError
from orchestrator.cli.batch.output_rows import OutputRow, build_error_row, build_response_row
from orchestrator.cli.batch.served_model import ServedModel
from orchestrator.cli.clusters import CLUSTER_NOT_LIVE_MESSAGE
from orchestrator.frontends.openai.errors import OUT_OF_TRIES_CODE

log = logging.getLogger("baton")

MAX_PENDING_BYTES = 64 << 20
POLL_INTERVAL_S = 0.5  # also the time between probes, and between widenings of the window
# The server ran the call, and the call broke something (a 5xx other than 503).
MAX_ATTEMPTS_IF_FAULTY = 3
# The server went away or refused (503), each time just after it had worked.
MAX_ATTEMPTS_IF_UNAVAILABLE = 20

_PROBE_KEY = -1  # no line has this index
_PROBE_BODY = {"prompt": [0], "max_tokens": 2, "ignore_eos": True}


class BatchRunner:
    """The loop that sends a batch's lines to a server, with flow control and retries.

    At most a window of calls is open at once. A 429 narrows the window, and it then grows back.
    After a server error only a tiny probe request is sent, until one succeeds. So an outage,
    however long, costs a line one attempt, and a line that uses up its attempts has failed on a
    working server.
    """

    def __init__(
        self,
        caller: GrpcCaller,
        served_model: ServedModel,
        *,
        concurrency: int,
        max_wait_s: float,
        only_model: str | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._caller = caller
        self._served_model = served_model
        self._concurrency = concurrency
        self._max_wait_s = max_wait_s
        self._only_model = only_model
        self._clock = clock
        # These are the lines that have been read and have no row yet, by index.
        self._pending: dict[int, InputLine] = {}
        self._pending_bytes = 0
        self._unsent: list[int] = []  # a heap, because the output waits for the earliest line
        self._num_failures: Counter[int] = Counter()  # by index
        self._window = concurrency
        self._widen_at = 0.0
        self._failing_since: float | None = None
        self._probe_at: float | None = None  # None unless a probe is waiting to be sent
        self._has_warned = False

    def run(self, lines: Iterator[InputLine]) -> Iterator[tuple[int, OutputRow] | None]:
        """Yields each line's index and row, in the order in which they finish.

        It also yields None at least every `POLL_INTERVAL_S`, so that the caller can save its rows
        and show progress.
        """
        while True:
            while self._has_capacity() and (line := next(lines, None)):
                if isinstance(line.content, LineError):
                    yield line.index, build_error_row(line, line.content)
                else:
                    self._add_pending(line)
            if not self._pending:
                return
            if not self._caller.is_live():
                raise UnavailableError(CLUSTER_NOT_LIVE_MESSAGE)
            self._send_due_calls()
            for key, result in self._caller.poll_results(POLL_INTERVAL_S):
                if key == _PROBE_KEY:
                    self._on_probe_result(result)
                elif self._on_line_result(key, result):
                    line = self._pop_pending(key)
                    yield key, build_response_row(line, result, self._served_model)
                else:
                    heapq.heappush(self._unsent, key)
            yield None

    @property
    def _num_open(self) -> int:
        return len(self._pending) - len(self._unsent)

    def _has_capacity(self) -> bool:
        return len(self._pending) < self._concurrency and self._pending_bytes < MAX_PENDING_BYTES

    def _add_pending(self, line: InputLine) -> None:
        self._pending[line.index] = line
        self._pending_bytes += line.num_bytes
        heapq.heappush(self._unsent, line.index)

    def _pop_pending(self, index: int) -> InputLine:
        line = self._pending.pop(index)
        self._pending_bytes -= line.num_bytes
        del self._num_failures[index]
        return line

    def _send_due_calls(self) -> None:
        """Sends a probe if one is due, or else as many lines as the window allows."""
        now = self._clock()
        if self._probe_at is not None and now >= self._probe_at:
            self._probe_at = None
            self._caller.send(_PROBE_KEY, "/v1/completions", _PROBE_BODY)
        if now >= self._widen_at:
            self._window = min(2 * self._window + 1, self._concurrency)
            self._widen_at = now + POLL_INTERVAL_S
        while self._failing_since is None and self._unsent and self._num_open < self._window:
            line = self._pending[heapq.heappop(self._unsent)]
            assert isinstance(line.content, BatchRequest)
            self._caller.send(line.index, line.content.url, line.content.body)

    def _on_line_result(self, index: int, result: CallResult) -> bool:
        """Reacts to a line's result. Returns True if it is final, and False to retry the line."""
        if result.status == 429:
            self._window = self._num_open - 1
            self._widen_at = self._clock() + POLL_INTERVAL_S
            return False
        has_one_model = self._only_model is not None
        if has_one_model and result.status == 404 and result.error_code == "model_not_found":
            raise ConfigError(f"every line asks for another model: {result.error_message}")
        if result.status < 500:
            return True
        if result.error_code == OUT_OF_TRIES_CODE:  # another attempt would kill more workers
            return True
        if self._failing_since is None:
            self._failing_since = self._probe_at = self._clock()
        self._num_failures[index] += 1
        if result.status == 503:
            return self._num_failures[index] >= MAX_ATTEMPTS_IF_UNAVAILABLE
        return self._num_failures[index] >= MAX_ATTEMPTS_IF_FAULTY

    def _on_probe_result(self, result: CallResult) -> None:
        """Resumes if the server works again. If not, it schedules another probe or gives up."""
        assert self._failing_since is not None
        problem = self._check_same_model() if result.status < 500 else result.error_message
        if problem is None:
            self._failing_since = None
            self._has_warned = False
            return
        if self._clock() - self._failing_since >= self._max_wait_s:
            raise UnavailableError(f"gave up after {self._max_wait_s:g} s (--wait): {problem}")
        if not self._has_warned:
            self._has_warned = True
            log.warning("Waiting up to %g s for the server: %s", self._max_wait_s, problem)
        self._probe_at = self._clock() + POLL_INTERVAL_S

    def _check_same_model(self) -> str | None:
        """Raises if a shared server has come back with another model.

        Returns the error's message if the server cannot be asked yet, and otherwise None.
        """
        if not self._caller.is_shared:
            return None
        try:
            current = self._caller.get_served_model()
        except UnavailableError as error:
            return str(error)
        original = self._served_model
        common_adapters = original.adapters.keys() & current.adapters.keys()
        for name in (original.names[0], *common_adapters):
            if other := current.describe_mismatch(name, original.fingerprints_for(name)):
                raise ConfigError(
                    "the server has come back with another model: "
                    f"the rows so far came from {other}"
                )
        return None
