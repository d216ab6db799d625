"""The transfer plan: splits a prompt's KV by tokens into KV chunks, and by ranks into routes.

The two workers may differ in block size and in tensor and pipeline parallel size. Both compute the
same routes. The sender cuts the chunks, and the receiver checks them.
"""

import math
from collections import Counter, defaultdict
from typing import NamedTuple

from baton.errors import ConfigError
from baton.messages import KvChunk, KvFormat, KvPart

# Chunks are kept small because a short prompt's wait behind those that are already on the link.
MAX_KV_CHUNK_TOKENS = 1024


class Route(NamedTuple):
    """A rank of the sending worker, a rank of the receiving one, and the KV that passes between."""

    sender: int
    receiver: int
    part: KvPart


class TransferPlanner:
    """The routes of one link, and the bounds and sizes of the KV chunks that travel on them."""

    def __init__(self, sender: KvFormat, receiver: KvFormat) -> None:
        if mismatch := sender.describe_mismatch(receiver):
            raise ConfigError(f"KV cannot move between them: {mismatch}")
        # Chunks begin and end at multiples of this many tokens. It divides both block sizes.
        self.grain = math.gcd(sender.tokens_per_block, receiver.tokens_per_block)
        self.routes = plan_routes(sender, receiver)
        self.num_groups = len(sender.layer_groups)
        self._sender_format = sender
        # These two have an entry for each cache group.
        self._bytes_per_token = []  # on all the routes together
        self._max_chunk_tokens = []
        staging_bytes = min(sender.staging_bytes, receiver.staging_bytes)
        for group in range(self.num_groups):
            sent_by_rank = Counter[int]()
            received_by_rank = Counter[int]()
            for route in self.routes:
                token_bytes = sender.token_bytes(route.part, group)
                sent_by_rank[route.sender] += token_bytes
                received_by_rank[route.receiver] += token_bytes
            self._bytes_per_token.append(sent_by_rank.total())
            # The busiest rank must be able to stage a chunk, but a chunk is at least one grain.
            busiest_rank_bytes = max(*sent_by_rank.values(), *received_by_rank.values())
            max_staged_tokens = self.round_down(staging_bytes // busiest_rank_bytes) or self.grain
            self._max_chunk_tokens.append(
                min(max_staged_tokens, self.round_up(MAX_KV_CHUNK_TOKENS))
            )

    def round_down(self, num_tokens: int) -> int:
        """Rounds down to a multiple of `grain`."""
        return num_tokens - num_tokens % self.grain

    def round_up(self, num_tokens: int) -> int:
        """Rounds up to a multiple of `grain`."""
        return num_tokens + -num_tokens % self.grain

    def skipped_ranges(self, prompt_length: int) -> tuple[range, ...]:
        """Returns, for each cache group, the tokens whose KV is not sent.

        They are the whole grains that a sliding window hides even from the prompt's last token.
        """
        ranges = []
        for window in self._sender_format.windows:
            hidden = window.hidden_from(prompt_length - 1) if window else range(0)
            ranges.append(range(self.round_up(hidden.start), self.round_down(hidden.stop)))
        return tuple(ranges)

    def first_chunk(self, group: int, start: int, end: int) -> KvChunk:
        """Returns the largest KV chunk that begins at token `start` and does not pass `end`."""
        num_tokens = min(self._max_chunk_tokens[group], end - start)
        return KvChunk(group, start, start + num_tokens, num_tokens * self._bytes_per_token[group])

    def split_into_chunks(self, start: int, end: int) -> list[KvChunk]:
        """Returns the KV chunks of the tokens from `start` up to `end`, one group after another.

        The tokens must all be computed already, and none is skipped for a sliding window.
        """
        return [
            self.first_chunk(group, chunk_start, end)
            for group, max_tokens in enumerate(self._max_chunk_tokens)
            for chunk_start in range(start, end, max_tokens)
        ]

    def is_valid_chunk(self, kv_chunk: KvChunk) -> bool:
        """Says whether an offered chunk is aligned, can be staged here, and has the right size."""
        return (
            0 <= kv_chunk.group < self.num_groups
            and kv_chunk.start < kv_chunk.end
            and kv_chunk.start % self.grain == kv_chunk.end % self.grain == 0
            and kv_chunk == self.first_chunk(kv_chunk.group, kv_chunk.start, kv_chunk.end)
        )

    def bytes_on_route(self, route: Route, kv_chunk: KvChunk) -> int:
        """Returns a chunk's size on one route, which is 0 if that has no layer of its group."""
        num_tokens = kv_chunk.end - kv_chunk.start
        return num_tokens * self._sender_format.token_bytes(route.part, kv_chunk.group)

    def staging_bytes(self, route: Route) -> int:
        """Returns the size of each of the route's staging buffers, which fits any chunk."""
        return max(
            max_tokens * self._sender_format.token_bytes(route.part, group)
            for group, max_tokens in enumerate(self._max_chunk_tokens)
        )


def next_needed_token(token: int, skipped: range) -> int:
    """Returns the first position, from `token` on, that is not in `skipped`."""
    return skipped.stop if token in skipped else token


def plan_routes(sender: KvFormat, receiver: KvFormat) -> list[Route]:
    """Returns routes that bring each receiving rank each of its layers and KV heads exactly once.

    Where several sending ranks hold the same heads, the receiving ranks are spread among them.
    """
    senders_by_part: dict[KvPart, list[int]] = defaultdict(list)
    for sender_rank, part in enumerate(sender.parts):
        senders_by_part[part].append(sender_rank)
    routes = []
    for receiver_rank, wanted_part in enumerate(receiver.parts):
        for part, sender_ranks in senders_by_part.items():
            if shared_part := part.intersect(wanted_part):
                sender_rank = sender_ranks[receiver_rank % len(sender_ranks)]
                routes.append(Route(sender_rank, receiver_rank, shared_part))
    return routes
