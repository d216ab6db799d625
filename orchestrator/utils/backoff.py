"""How long to wait before making again what keeps failing."""

STABLE_S = 10.0
LONGEST_DELAY_S = 30.0


class Backoff:
    """No wait after a first failure, then 1 s, 2 s, 4 s and so on. What lasted `STABLE_S` starts afresh."""

    def __init__(self) -> None:
        self._next_delay_s = 0.0

    def delay_after(self, lasted_s: float) -> float:
        delay_s = 0.0 if lasted_s >= STABLE_S else self._next_delay_s
        self._next_delay_s = min(max(1.0, 2 * delay_s), LONGEST_DELAY_S)
        return delay_s
