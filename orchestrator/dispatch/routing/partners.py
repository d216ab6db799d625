"""Which workers pass KV to which, so that each needs few links however large the cluster is."""

from collections.abc import Sequence
from typing import TypeVar

from baton.config import Role

Worker = TypeVar("Worker")


def partners(workers: Sequence[tuple[Worker, Role]], max_links: int) -> list[tuple[Worker, Worker]]:
    """Pairs of a sender and a receiver. Each worker of the smaller side gets a window of the larger one.

    The windows cover that side and overlap, so that load can spread. That may take more than `max_links`.
    """
    senders = [each for each in workers if each[1].reads_prompts]
    receivers = [each for each in workers if each[1].generates]
    few, many = sorted([senders, receivers], key=len)
    pairs = []
    for index, one in enumerate(few):
        first = index * len(many) // len(few)
        width = max(max_links, -(-len(many) // len(few)) + 1)
        window = [many[(first + step) % len(many)] for step in range(min(width, len(many)))]
        pairs += [(one, other) if few is senders else (other, one) for other in window]
    return [
        (sender, receiver) for (sender, role), (receiver, other) in pairs if role.sends_to(other)
    ]
