"""Opens and closes links: the one-way connections over which a worker sends KV to another.

A link is made when a request first needs it. It stays up until one of its workers is at its limit
of links and needs another. A link that breaks, or loses an end, is made again under a new epoch.

To make one, the sender is sent OpenLink, its JoinLink is relayed to the receiver, and each end
reports LinkUp.
"""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from baton.config import Role
from baton.messages import (
    CloseLink,
    JoinLink,
    LinkMessage,
    LinkName,
    LinkUp,
    OpenLink,
    WorkerCommand,
)
from orchestrator.dispatch.routing.partners import choose_link_partners
from orchestrator.dispatch.routing.worker_record import WorkerRecord
from orchestrator.utils.backoff import Backoff

log = logging.getLogger("baton")

WORTH_WAITING_S = 5.0  # how long requests wait for a link, which usually takes a fraction of this

Send = Callable[[WorkerRecord, WorkerCommand], None]


@dataclass(eq=False)
class _LinkedPair:
    """A sender and a receiver that should have a link, and that link's state."""

    sender: WorkerRecord
    receiver: WorkerRecord
    due_at: float  # when making the link is, or was, due to begin
    link: LinkName | None = None  # set once the sender has been told to open it
    ends_up: set[str] = field(default_factory=set)  # the workers that have reported LinkUp
    up_at: float | None = None  # None unless it is up
    backoff: Backoff = field(default_factory=Backoff)
    users: set[int] = field(default_factory=set)  # the global IDs whose KV is still to come over it
    acquired_at: float = 0.0  # by its latest user

    @property
    def ends(self) -> tuple[WorkerRecord, WorkerRecord]:
        return self.sender, self.receiver

    @property
    def is_idle(self) -> bool:
        """Whether no request needs the link, and it is not in the middle of being made."""
        return not self.users and (self.up_at is not None or not self.link)


class LinkManager:
    """The orchestrator's record of every link, and the commands that make and close them."""

    def __init__(self, max_links: int, send: Send, clock: Callable[[], float]) -> None:
        self._max_links = max_links
        self._send = send
        self._clock = clock
        self._pairs: dict[tuple[str, str], _LinkedPair] = {}  # by sender's and receiver's name
        # An entry here outlasts its pair, so that no epoch is used twice.
        self._next_epochs: Counter[tuple[str, str]] = Counter()
        self._has_warned_of_sockets = False

    def set_workers(self, workers: Sequence[WorkerRecord]) -> None:
        """Chooses each worker's partners anew, and closes the links that no longer make sense."""
        self._receivers: dict[WorkerRecord, list[WorkerRecord]] = {worker: [] for worker in workers}
        self._num_senders: Counter[WorkerRecord] = Counter()
        with_roles = [(worker, worker.role) for worker in workers]
        for sender, receiver in choose_link_partners(with_roles, self._max_links):
            self._receivers[sender].append(receiver)
            self._num_senders[receiver] += 1
        for pair in list(self._pairs.values()):
            if pair.sender not in self._receivers or pair.receiver not in self._receivers:
                self._remove(pair)
        for pair in list(self._pairs.values()):
            self._remove_if_obsolete(pair)

    def preferred_receivers(self, sender: WorkerRecord) -> set[WorkerRecord]:
        """Returns the sender itself, and its partners except those whose link keeps failing."""
        receivers = self._receivers.get(sender, ())
        usable = [receiver for receiver in receivers if not self._is_failing(sender, receiver)]
        return {sender, *usable}

    def is_up(self, sender: WorkerRecord, receiver: WorkerRecord) -> bool:
        pair = self._get_pair(sender, receiver)
        return pair is not None and pair.up_at is not None

    def is_worth_waiting_for(self, sender: WorkerRecord, receiver: WorkerRecord) -> bool:
        """Returns whether the link is being made, and likely to beat computing a prompt again."""
        pair = self._get_pair(sender, receiver)
        if pair is None or pair.up_at is not None or not (sender.is_alive and receiver.is_alive):
            return False
        return 0 <= self._clock() - pair.due_at < WORTH_WAITING_S

    def acquire(self, sender: WorkerRecord, receiver: WorkerRecord, global_id: int) -> None:
        """Keeps a link for a request until `release`, and begins to make it if there is none.

        No link is made if the two workers cannot have one, or if one of them is at its limit of
        links and none of those is idle.
        """
        pair = self._get_pair(sender, receiver)
        if pair is None:
            if not (_may_link(sender, receiver) and self._evict_idle_links(sender, receiver)):
                return
            pair = _LinkedPair(sender, receiver, due_at=self._clock())
            self._pairs[sender.name, receiver.name] = pair
            self.open_due()
        pair.users.add(global_id)
        pair.acquired_at = self._clock()

    def release(self, sender: WorkerRecord, receiver: WorkerRecord, global_id: int) -> None:
        """Notes that a request no longer needs the link, which normally stays up."""
        if pair := self._get_pair(sender, receiver):
            pair.users.discard(global_id)
            self._remove_if_obsolete(pair)

    def on_event(self, reporter: str, event: LinkMessage) -> None:
        """Handles a JoinLink, LinkUp or LinkDown from the worker named `reporter`."""
        pair = self._pairs.get((event.link.sender, event.link.receiver))
        if pair is None or event.link != pair.link:
            return  # that link has been closed
        if isinstance(event, JoinLink):
            self._send(pair.receiver, event)
        elif isinstance(event, LinkUp):
            if pair.up_at is not None:
                return
            pair.ends_up.add(reporter)
            if len(pair.ends_up) == len(pair.ends):
                pair.up_at = self._clock()
        else:
            self._on_link_down(pair)
        self.open_due()

    def reset(self, worker: WorkerRecord) -> None:
        """Closes the links of a worker that has died or been replaced, so that they are remade."""
        for pair in self._pairs.values():
            if worker in pair.ends:
                self._close(pair)
                pair.due_at = self._clock()
                pair.backoff = Backoff()
        self.open_due()

    def open_due(self) -> None:
        """Begins to make each link that is due, if both of its workers are alive and not busy.

        A worker makes one link at a time, because NCCL forbids several threads to launch on one
        device.
        """
        now = self._clock()
        down = {names: pair for names, pair in self._pairs.items() if pair.up_at is None}
        busy = {end for pair in down.values() if pair.link for end in pair.ends}
        for names, pair in down.items():
            if pair.due_at <= now and all(end.is_alive and end not in busy for end in pair.ends):
                pair.link = LinkName(pair.sender.name, pair.receiver.name, self._next_epochs[names])
                self._next_epochs[names] += 1
                busy.update(pair.ends)
                self._warn_of_sockets(pair)
                self._send(pair.sender, OpenLink(pair.link, pair.receiver.info.kv_format))

    def _on_link_down(self, pair: _LinkedPair) -> None:
        """Closes a broken link, and sets the time to make it again, with exponential back-off."""
        lasted_s = 0.0 if pair.up_at is None else self._clock() - pair.up_at
        delay_s = pair.backoff.delay_after(lasted_s)
        log.warning(
            "The link from %s to %s is down; it is made again in %g s",
            pair.sender.name,
            pair.receiver.name,
            delay_s,
        )
        pair.due_at = self._clock() + delay_s
        self._close(pair)

    def _get_pair(self, sender: WorkerRecord, receiver: WorkerRecord) -> _LinkedPair | None:
        pair = self._pairs.get((sender.name, receiver.name))
        # A request can remember a sender that has been removed, and another may have its name now.
        return pair if pair and pair.sender is sender else None

    def _remove_if_obsolete(self, pair: _LinkedPair) -> None:
        """Removes a link that a change of role has made pointless, once no request needs it."""
        if not pair.users and not _suits_roles(pair.sender, pair.receiver):
            self._remove(pair)

    def _is_failing(self, sender: WorkerRecord, receiver: WorkerRecord) -> bool:
        pair = self._get_pair(sender, receiver)
        is_down = pair is not None and pair.up_at is None
        return is_down and not self.is_worth_waiting_for(sender, receiver)

    def _evict_idle_links(self, sender: WorkerRecord, receiver: WorkerRecord) -> bool:
        """Closes the least recently used idle links, so that both workers can have one more.

        If that would not be enough, it closes none and returns False.
        """
        outgoing = [pair for pair in self._pairs.values() if pair.sender is sender]
        incoming = [pair for pair in self._pairs.values() if pair.receiver is receiver]
        sides = (outgoing, len(self._receivers[sender])), (incoming, self._num_senders[receiver])
        evicted: list[_LinkedPair] = []
        for pairs, num_partners in sides:
            idle = [pair for pair in pairs if pair.is_idle]
            num_excess = len(pairs) + 1 - max(self._max_links, num_partners)
            if num_excess > len(idle):
                return False
            idle.sort(key=lambda pair: pair.acquired_at)
            evicted += idle[: max(num_excess, 0)]
        for pair in evicted:
            self._remove(pair)
        return True

    def _warn_of_sockets(self, pair: _LinkedPair) -> None:
        """Warns, once for the cluster, if the link crosses nodes without RDMA."""
        ranks = [rank for end in pair.ends for rank in end.info.ranks]
        nodes_without_rdma = sorted({rank.node for rank in ranks if not rank.has_rdma})
        crosses_nodes = len({rank.node for rank in ranks}) > 1
        if nodes_without_rdma and crosses_nodes and not self._has_warned_of_sockets:
            self._has_warned_of_sockets = True
            log.warning(
                "KV from %s to %s crosses nodes over plain sockets, which is slow: "
                "no RDMA is in use on %s",
                pair.sender.name,
                pair.receiver.name,
                " and ".join(nodes_without_rdma),
            )

    def _remove(self, pair: _LinkedPair) -> None:
        self._close(pair)
        del self._pairs[pair.sender.name, pair.receiver.name]

    def _close(self, pair: _LinkedPair) -> None:
        """Tells both ends to close the link. The pair stays, so `open_due` makes it again."""
        if link := pair.link:
            pair.link = None
            pair.ends_up = set()
            pair.up_at = None
            for end in pair.ends:
                self._send(end, CloseLink(link))


def _suits_roles(sender: WorkerRecord, receiver: WorkerRecord) -> bool:
    """Returns whether their roles call for a link. A stand-in for the other role gets none."""
    return sender.role.sends_kv_to(receiver.role) or sender.role is receiver.role is Role.MIXED


def _may_link(sender: WorkerRecord, receiver: WorkerRecord) -> bool:
    if sender is receiver or not sender.is_alive or not _suits_roles(sender, receiver):
        return False
    return not sender.info.kv_format.describe_mismatch(receiver.info.kv_format)
