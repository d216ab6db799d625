"""Which workers pass KV to which, so that each needs few links however large the cluster is."""

import math
from collections.abc import Sequence
from typing import TypeVar

from baton.config import Role

WorkerT = TypeVar("WorkerT")


def choose_link_partners(
    workers: Sequence[tuple[WorkerT, Role]], max_links: int
) -> list[tuple[WorkerT, WorkerT]]:
    """Returns the pairs of a sender and a receiver that routing prefers.

    Each worker of the smaller side gets a window of the larger side. The windows cover that side
    and overlap, so that load can spread. That may take more than `max_links` for a worker.
    """
    senders = [(worker, role) for worker, role in workers if role.runs_prefill]
    receivers = [(worker, role) for worker, role in workers if role.runs_decode]
    smaller, larger = sorted([senders, receivers], key=len)
    pairs = []
    for index, member in enumerate(smaller):
        first = index * len(larger) // len(smaller)
        window_size = max(max_links, math.ceil(len(larger) / len(smaller)) + 1)
        for offset in range(min(window_size, len(larger))):
            partner = larger[(first + offset) % len(larger)]
            pairs.append((member, partner) if smaller is senders else (partner, member))
    return [
        (sender, receiver)
        for (sender, sender_role), (receiver, receiver_role) in pairs
        if sender_role.sends_kv_to(receiver_role)
    ]
