"""One prompt's KV on its way over one link."""

from baton.messages import KvChunk
from kv_transfer.plan import TransferPlanner, next_needed
from kv_transfer.transfer_table import Transfer
from model_engine.request import EngineRequest

# one travels while the next is granted, and other requests' pieces get in between
MAX_UNSETTLED_PIECES = 2


class KvSender:
    """Offered blocks stay put, even through a cancel: the receiver may be about to cache what it is sent.

    That needs no deadline of its own. A live receiver answers every offer, and a silent one is declared dead.
    """

    def __init__(self, request: EngineRequest, planner: TransferPlanner) -> None:
        self.request = request
        self.unsettled: dict[int, Transfer] = {}  # by sequence number
        self._planner = planner
        self._end = planner.round_up(len(request.tokenized.prompt))
        self._skipped = planner.skipped(len(request.tokenized.prompt))
        self.drop_remainder()

    @property
    def has_remainder(self) -> bool:
        return min(self._next) < self._end

    def send_from(self, start: int) -> None:
        # for each cache group
        self._next = [next_needed(start, skipped) for skipped in self._skipped]

    def drop_remainder(self) -> None:
        self.send_from(self._end)

    def take_piece(self) -> KvChunk | None:
        """The next piece to offer, if one is ready and may go now."""
        start = min(self._next)
        ready = self._ready_tokens()
        if start >= ready or len(self.unsettled) >= MAX_UNSETTLED_PIECES:
            return None
        skipped = self._skipped[group := self._next.index(start)]
        end = min(ready, skipped.start) if skipped and start < skipped.start else ready
        piece = self._planner.first_piece(group, start, end)
        self._next[group] = next_needed(piece.end, skipped)
        return piece

    def _ready_tokens(self) -> int:
        """Only whole grains until the prompt is done, because a step in flight may write to the next."""
        num_computed = self.request.sequences[0].num_computed
        return (
            self._end
            if num_computed >= len(self.request.tokenized.prompt)
            else self._planner.round_down(num_computed)
        )
