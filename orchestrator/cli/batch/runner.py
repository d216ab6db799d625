"""Keeps a server busy with a batch's calls, and decides which failures are a line's own."""

import heapq
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator

from baton.errors import ConfigError, UnavailableError
from orchestrator.cli.batch.grpc_caller import CallResult, GrpcCaller
from orchestrator.cli.batch.input_file import BatchRequest, InputLine, LineError
from orchestrator.cli.batch.output_rows import OutputRow, flaw_row, reply_row
from orchestrator.cli.batch.served_model import ServedModel
from orchestrator.frontends.openai.errors import OUT_OF_TRIES_CODE

log = logging.getLogger("baton")

MAX_HELD_BYTES = 64 << 20  # of the lines that have been read and have no row yet
PAUSE_S = 0.5
TRIES_IF_FAULTY = 3  # the server ran the call, and it broke something
TRIES_IF_UNAVAILABLE = 20  # the server went away or refused, each time just after it had worked
_PROBE = -1  # a key that is no line's index


class BatchRunner:
    """A full queue narrows the window of open calls. After a failure only a probe is sent, until one succeeds.

    So an outage, however long, costs a line one try, and a line that uses up its tries failed on a working server.
    """

    def __init__(
        self,
        server: GrpcCaller,
        served_model: ServedModel,
        concurrency: int,
        patience_s: float,
        only_model: str | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._server = server
        self._concurrency = concurrency
        self._patience_s = patience_s
        self._only_model = only_model
        self._clock = clock
        self._served_model = served_model
        self._held: dict[int, InputLine] = {}  # by index
        self._held_bytes = 0
        self._unsent: list[int] = []  # a heap, because the output waits for the earliest line
        self._failures: Counter[int] = Counter()
        self._window = concurrency
        self._widen_at = 0.0
        self._failing_since: float | None = None
        self._probe_at: float | None = None  # None unless a probe is due
        self._has_warned = False

    def run(self, lines: Iterator[InputLine]) -> Iterator[tuple[int, OutputRow] | None]:
        """Each line's index and row, as they finish. None comes at least every `PAUSE_S`, for the caller's upkeep."""
        while True:
            while self._has_room() and (line := next(lines, None)):
                if isinstance(line.content, LineError):
                    yield line.index, flaw_row(line, line.content)
                else:
                    self._hold(line)
            if not self._held:
                return
            if not self._server.is_live():
                raise UnavailableError(
                    "the cluster can no longer replace its workers; the log above has the cause"
                )
            self._send()
            for key, reply in self._server.replies(PAUSE_S):
                if key == _PROBE:
                    self._on_probe(reply)
                elif self._is_final(key, reply):
                    yield key, reply_row(self._release(key), reply, self._served_model)
                else:
                    heapq.heappush(self._unsent, key)
            yield None

    @property
    def _num_open(self) -> int:
        return len(self._held) - len(self._unsent)

    def _has_room(self) -> bool:
        return len(self._held) < self._concurrency and self._held_bytes < MAX_HELD_BYTES

    def _hold(self, line: InputLine) -> None:
        self._held[line.index] = line
        self._held_bytes += line.size
        heapq.heappush(self._unsent, line.index)

    def _release(self, index: int) -> InputLine:
        line = self._held.pop(index)
        self._held_bytes -= line.size
        del self._failures[index]
        return line

    def _send(self) -> None:
        now = self._clock()
        if self._probe_at is not None and now >= self._probe_at:
            self._probe_at = None
            self._server.send(
                _PROBE, "/v1/completions", {"prompt": [0], "max_tokens": 2, "ignore_eos": True}
            )
        if now >= self._widen_at:
            self._window = min(2 * self._window + 1, self._concurrency)
            self._widen_at = now + PAUSE_S
        while self._failing_since is None and self._unsent and self._num_open < self._window:
            line = self._held[heapq.heappop(self._unsent)]
            assert isinstance(line.content, BatchRequest)
            self._server.send(line.index, line.content.url, line.content.body)

    def _is_final(self, index: int, reply: CallResult) -> bool:
        if reply.status == 429:
            self._window, self._widen_at = self._num_open - 1, self._clock() + PAUSE_S
            return False
        if (
            reply.status == 404
            and self._only_model is not None
            and reply.error_code == "model_not_found"
        ):
            raise ConfigError(f"every line asks for another model: {reply.error_message}")
        # another try would kill more workers
        if reply.status < 500 or reply.error_code == OUT_OF_TRIES_CODE:
            return True
        if self._failing_since is None:
            self._failing_since = self._probe_at = self._clock()
        self._failures[index] += 1
        is_faulty = reply.status != 503
        return self._failures[index] >= (TRIES_IF_FAULTY if is_faulty else TRIES_IF_UNAVAILABLE)

    def _on_probe(self, reply: CallResult) -> None:
        assert self._failing_since is not None
        problem = self._check_model() if reply.status < 500 else reply.error_message
        if problem is None:
            self._failing_since = None
            self._has_warned = False
            return
        if self._clock() - self._failing_since >= self._patience_s:
            raise UnavailableError(f"gave up after {self._patience_s:g} s (--wait): {problem}")
        if not self._has_warned:
            self._has_warned = True
            log.warning("Waiting up to %g s for the server: %s", self._patience_s, problem)
        self._probe_at = self._clock() + PAUSE_S

    def _check_model(self) -> str | None:
        """Stops the run if a shared server has come back with another model. Returns why it cannot tell yet, if so."""
        if not self._server.is_shared:
            return None
        try:
            now = self._server.served_model()
        except UnavailableError as error:
            return str(error)
        before = self._served_model
        for name in (before.names[0], *(before.adapters.keys() & now.adapters.keys())):
            if other := now.difference_from(name, before.fingerprints_for(name)):
                raise ConfigError(
                    f"the server has come back with another model: the rows so far came from {other}"
                )
        return None
