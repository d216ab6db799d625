"""Exponential back-off, for replacing a worker or making a link again after it has failed."""

STABLE_S = 10.0
MAX_DELAY_S = 30.0


class Backoff:
    """The delays before one thing's restarts: none at first, then 1 s, 2 s, 4 s and so on.

    It reads no clock and never sleeps, so the simulator uses it too.
    """

    def __init__(self) -> None:
        self._next_delay_s = 0.0

    def delay_after(self, lasted_s: float) -> float:
        """Returns the seconds to wait after a failure that came `lasted_s` after the last start.

        A run that lasted `STABLE_S` starts the sequence afresh.
        """
        delay_s = 0.0 if lasted_s >= STABLE_S else self._next_delay_s
        self._next_delay_s = min(max(1.0, 2 * delay_s), MAX_DELAY_S)
        return delay_s
