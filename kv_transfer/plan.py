"""Divides a prompt's KV into the messages that carry it: by tokens into pieces, and by ranks into routes.

Both ends work the routes out alike. The sender cuts the pieces, and the receiver checks them.
"""

import math
from collections import Counter, defaultdict
from typing import NamedTuple

from baton.errors import ConfigError
from baton.messages import KvChunk, KvFormat, KvPart

MAX_PIECE_TOKENS = 1024  # a short prompt's pieces wait behind the ones that are on the link already


class Route(NamedTuple):
    """What one rank sends to one rank of the other worker."""

    sender: int
    receiver: int
    part: KvPart


class TransferPlanner:
    def __init__(self, sender: KvFormat, receiver: KvFormat) -> None:
        if difference := sender.difference_from(receiver):
            raise ConfigError(f"KV cannot move between them: {difference}")
        # pieces are cut at its multiples
        self.grain = math.gcd(sender.tokens_per_block, receiver.tokens_per_block)
        self.routes = routes_between(sender, receiver)
        self.num_groups = len(sender.layer_groups)
        self._format = sender
        self._windows = sender.windows
        self._token_bytes = []
        self._most_tokens = []
        staging_bytes = min(sender.staging_bytes, receiver.staging_bytes)
        for group in range(self.num_groups):
            sent = Counter[int]()
            received = Counter[int]()
            for route in self.routes:
                sent[route.sender] += sender.token_bytes(route.part, group)
                received[route.receiver] += sender.token_bytes(route.part, group)
            fitting = staging_bytes // max(*sent.values(), *received.values())
            self._token_bytes.append(sent.total())
            self._most_tokens.append(
                min(self.round_down(fitting) or self.grain, self.round_up(MAX_PIECE_TOKENS))
            )

    def round_down(self, num_tokens: int) -> int:
        return num_tokens - num_tokens % self.grain

    def round_up(self, num_tokens: int) -> int:
        return num_tokens + -num_tokens % self.grain

    def skipped(self, prompt_length: int) -> tuple[range, ...]:
        """For each group, the tokens that do not travel, because not even the prompt's last one sees them."""
        hidden = (
            window.hidden_from(prompt_length - 1) if window else range(0)
            for window in self._windows
        )
        return tuple(
            range(self.round_up(each.start), self.round_down(each.stop)) for each in hidden
        )

    def first_piece(self, group: int, start: int, end: int) -> KvChunk:
        """As many of those tokens as go at once."""
        count = min(self._most_tokens[group], end - start)
        return KvChunk(group, start, start + count, count * self._token_bytes[group])

    def pieces(self, start: int, end: int) -> list[KvChunk]:
        """Of a prompt that is all ready."""
        groups = enumerate(self._most_tokens)
        return [
            self.first_piece(group, first, end)
            for group, most in groups
            for first in range(start, end, most)
        ]

    def is_sound(self, piece: KvChunk) -> bool:
        """Whether this end would give those tokens the same size, and has room to stage them."""
        return (
            0 <= piece.group < self.num_groups
            and piece.start < piece.end
            and piece.start % self.grain == piece.end % self.grain == 0
            and piece == self.first_piece(piece.group, piece.start, piece.end)
        )

    def bytes_on(self, route: Route, piece: KvChunk) -> int:
        return (piece.end - piece.start) * self._format.token_bytes(route.part, piece.group)

    def staging_bytes(self, route: Route) -> int:
        """The size of each of the route's staging buffers."""
        return max(
            most * self._format.token_bytes(route.part, group)
            for group, most in enumerate(self._most_tokens)
        )


def next_needed(token: int, skipped: range) -> int:
    return skipped.stop if token in skipped else token


def routes_between(sender: KvFormat, receiver: KvFormat) -> list[Route]:
    """Each receiving rank gets each of its layers and heads once. Ranks that have the same heads take turns."""
    holders: dict[KvPart, list[int]] = defaultdict(list)
    for rank, part in enumerate(sender.parts):
        holders[part].append(rank)
    return [
        Route(ranks[rank % len(ranks)], rank, shared)
        for rank, wanted in enumerate(receiver.parts)
        for part, ranks in holders.items()
        if (shared := part.overlap(wanted))
    ]
