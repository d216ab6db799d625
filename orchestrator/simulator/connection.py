"""A stand-in for the socket between the orchestrator and a worker."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from orchestrator.simulator.clock import Clock

Message = TypeVar("Message")


class Codec(NamedTuple, Generic[Message]):
    """The pair of functions that turn a message into bytes and back."""

    encode: Callable[[Message], Any]
    decode: Callable[[Any], Message]


class SimulatedConnection(Generic[Message]):
    """One direction of a connection, which delivers messages in order after a delay.

    Messages that are on their way when it closes are lost.
    """

    def __init__(
        self,
        clock: Clock,
        delay_s: Callable[[], float],
        deliver: Callable[[Message], None],
        codec: Codec[Message] | None,
    ) -> None:
        self.is_closed = False
        self.empty_at = 0.0  # when the last message that was sent arrives
        self._clock = clock
        self._delay_s = delay_s
        self._deliver = deliver
        self._codec = codec

    def send(self, message: Message) -> None:
        self.empty_at = max(self.empty_at, self._clock.now + self._delay_s())
        data = self._codec.encode(message) if self._codec else message
        self._clock.at(self.empty_at, self._arrive, data)

    def stall(self, duration_s: float) -> None:
        """Holds back the messages that are sent from now on, until `duration_s` has passed."""
        self.empty_at = max(self.empty_at, self._clock.now + duration_s)

    def _arrive(self, data: Any) -> None:
        if not self.is_closed:
            self._deliver(self._codec.decode(data) if self._codec else data)
