"""Cuts one prompt's KV into the KV chunks that the context role offers to one receiver."""

from baton.messages import KvChunk
from kv_transfer.plan import TransferPlanner, next_needed_token
from kv_transfer.transfer_table import Transfer
from model_engine.request import EngineRequest

# One KV chunk travels while the next is being granted, and other requests' get in between.
_MAX_OUTSTANDING_CHUNKS = 2


class KvSender:
    """The progress of one request's KV over one link: what is offered, and what is left to offer.

    Offered blocks stay pinned even through a cancel, because the receiver may be about to cache
    what it is sent. That needs no deadline of its own: a live receiver answers every offer, and a
    silent one is declared dead.
    """

    def __init__(self, request: EngineRequest, planner: TransferPlanner) -> None:
        self.request = request
        # These are offered, and neither sent nor declined yet. The key is the sequence number.
        self.outstanding: dict[int, Transfer] = {}
        self._planner = planner
        self._end = planner.round_up(len(request.tokenized.prompt_token_ids))
        self._skipped = planner.skipped_ranges(len(request.tokenized.prompt_token_ids))
        self._next_tokens: list[int] = []  # for each cache group, the first token not yet offered
        self.drop_remainder()

    @property
    def has_remainder(self) -> bool:
        """Whether any KV is still to be offered."""
        return min(self._next_tokens) < self._end

    def send_from(self, start: int) -> None:
        """Makes the next offers begin at token `start`, in every cache group."""
        self._next_tokens = [next_needed_token(start, skipped) for skipped in self._skipped]

    def drop_remainder(self) -> None:
        self.send_from(self._end)

    def take_kv_chunk(self) -> KvChunk | None:
        """Returns the next KV chunk to offer, if one is computed and may go now."""
        start = min(self._next_tokens)
        end = self._count_ready_tokens()
        if start >= end or len(self.outstanding) >= _MAX_OUTSTANDING_CHUNKS:
            return None
        group = self._next_tokens.index(start)
        skipped = self._skipped[group]
        if skipped and start < skipped.start:
            end = min(end, skipped.start)
        kv_chunk = self._planner.first_chunk(group, start, end)
        self._next_tokens[group] = next_needed_token(kv_chunk.end, skipped)
        return kv_chunk

    def _count_ready_tokens(self) -> int:
        """Counts the tokens whose KV can be sent.

        During the prefill that is only whole grains, since a step in flight may write to the next.
        """
        num_computed = self.request.sequences[0].num_computed
        if num_computed >= len(self.request.tokenized.prompt_token_ids):
            return self._end
        return self._planner.round_down(num_computed)
