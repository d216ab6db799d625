"""The requests that workers have failed under. Any of them may be the cause, so a last try runs beside no other."""

from orchestrator.requests.flight import Flight

TOKENS_TO_CLEAR = 8  # more than one, which a request that kills every decode step still gets from each prefill


class Suspects:
    def __init__(self, max_tries: int) -> None:
        self._max_tries = max_tries
        self._positions: dict[Flight, set[int]] = {}  # that each running try has given a token for
        self._in_line: dict[int, Flight] = {}  # for their last try

    def is_on_last_try(self, flight: Flight) -> bool:
        return 0 < flight.failed_tries == self._max_tries - 1

    def line_up(self, flight: Flight) -> None:
        self._in_line[flight.key.global_id] = flight

    def take_next(self) -> Flight | None:
        """One whose last try may start now."""
        if self._positions or not self._in_line:
            return None
        return self._in_line.pop(next(iter(self._in_line)))

    def on_start(self, flight: Flight) -> None:
        if flight.failed_tries:
            self._positions[flight] = set()

    def on_token(self, flight: Flight, position: int) -> None:
        self._positions[flight].add(position)
        if len(self._positions[flight]) == TOKENS_TO_CLEAR:
            self.clear(flight)

    def clear(self, flight: Flight) -> None:
        flight.failed_tries = 0
        flight.failed_on.clear()
        self.discard(flight)

    def discard(self, flight: Flight) -> None:
        self._positions.pop(flight, None)
        self._in_line.pop(flight.key.global_id, None)
