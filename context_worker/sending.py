"""One prompt's KV on its way over one link."""

from baton.messages import Piece
from kv_transfer.ledger import Transfer
from kv_transfer.plan import TransferPlanner
from model_engine.request import EngineRequest

MAX_UNSETTLED_PIECES = 2  # one travels while the next is granted, and other requests' pieces get in between


class Sending:
    """Offered blocks stay put, even through a cancel: the receiver may be about to cache what it is sent.

    That needs no deadline of its own. A live receiver answers every offer, and a silent one is declared dead.
    """

    def __init__(self, request: EngineRequest, planner: TransferPlanner) -> None:
        self.request = request
        self.unsettled: dict[int, Transfer] = {}  # by sequence number
        self._planner = planner
        self._end_block = planner.blocks_for(len(request.task.prompt))
        self.drop_remainder()

    @property
    def has_remainder(self) -> bool:
        return min(self._next_blocks) < self._end_block

    def send_from(self, first_block: int) -> None:
        self._next_blocks = [first_block] * len(self._planner.block_bytes)  # for each cache group

    def drop_remainder(self) -> None:
        self.send_from(self._end_block)

    def take_piece(self) -> Piece | None:
        """The next piece to offer, if one is ready and may go now."""
        first_block, ready = min(self._next_blocks), self._ready_blocks()
        if first_block >= ready or len(self.unsettled) >= MAX_UNSETTLED_PIECES:
            return None
        piece = self._planner.first_piece(self._next_blocks.index(first_block), first_block, ready)
        self._next_blocks[piece.group] = piece.end_block
        return piece

    def _ready_blocks(self) -> int:
        """Only full ones until the prompt is done, because a step in flight may write to the next."""
        num_computed = self.request.sequences[0].num_computed
        if num_computed >= len(self.request.task.prompt):
            return self._end_block
        return num_computed // self._planner.tokens_per_block
