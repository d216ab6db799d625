"""Makes a link when a request first needs it, and keeps it up until a worker that has too many needs its place.

One that breaks, or loses an end, is made again under a new epoch.
"""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from baton.config import Role
from baton.messages import CloseLink, Command, JoinLink, LinkMessage, LinkName, LinkUp, OpenLink
from orchestrator.dispatch.routing.partners import partners
from orchestrator.dispatch.routing.worker_record import WorkerRecord
from orchestrator.utils.backoff import Backoff

log = logging.getLogger("baton")

WORTH_WAITING_S = 5.0  # a link is usually made in a fraction of this

Send = Callable[[WorkerRecord, Command], None]


@dataclass(eq=False)
class _Pair:
    sender: WorkerRecord
    receiver: WorkerRecord
    due_at: float  # when the link is to be made, or was
    link: LinkName | None = None  # once its ends have been told to connect
    ends_up: set[str] = field(default_factory=set)
    up_at: float | None = None
    backoff: Backoff = field(default_factory=Backoff)
    users: set[int] = field(default_factory=set)  # the global IDs whose KV is still to come over it
    wanted_at: float = 0.0

    @property
    def ends(self) -> tuple[WorkerRecord, WorkerRecord]:
        return self.sender, self.receiver


class LinkManager:
    def __init__(self, max_links: int, send: Send, clock: Callable[[], float]) -> None:
        self._max_links = max_links
        self._send = send
        self._clock = clock
        self._pairs: dict[tuple[str, str], _Pair] = {}
        # it outlasts the pairs, so that no epoch comes twice
        self._num_made: Counter[tuple[str, str]] = Counter()
        self._has_warned = False

    def set_workers(self, workers: Sequence[WorkerRecord]) -> None:
        self._receivers: dict[WorkerRecord, list[WorkerRecord]] = {worker: [] for worker in workers}
        self._num_senders: Counter[WorkerRecord] = Counter()
        for sender, receiver in partners(
            [(worker, worker.role) for worker in workers], self._max_links
        ):
            self._receivers[sender].append(receiver)
            self._num_senders[receiver] += 1
        for pair in [
            each
            for each in self._pairs.values()
            if not all(map(self._receivers.__contains__, each.ends))
        ]:
            self._remove(pair)
        for pair in list(self._pairs.values()):
            self._retire_if_obsolete(pair)

    def near(self, sender: WorkerRecord) -> set[WorkerRecord]:
        """Itself, and its partners but for those whose link keeps failing."""
        return {
            sender,
            *[
                each
                for each in self._receivers.get(sender, ())
                if not self._is_failing(sender, each)
            ],
        }

    def is_up(self, sender: WorkerRecord, receiver: WorkerRecord) -> bool:
        pair = self._pair_of(sender, receiver)
        return pair is not None and pair.up_at is not None

    def is_coming(self, sender: WorkerRecord, receiver: WorkerRecord) -> bool:
        """Whether waiting for the link is likely to be quicker than computing a prompt again."""
        pair = self._pair_of(sender, receiver)
        if pair is None or pair.up_at is not None or not (sender.is_alive and receiver.is_alive):
            return False
        return 0 <= self._clock() - pair.due_at < WORTH_WAITING_S

    def want(self, sender: WorkerRecord, receiver: WorkerRecord, global_id: int) -> None:
        """Until `release`. No link comes if they cannot have one, or if one of them has its fill and all are in use."""
        if (pair := self._pair_of(sender, receiver)) is None:
            if not (_may_link(sender, receiver) and self._make_room(sender, receiver)):
                return
            pair = self._pairs[sender.name, receiver.name] = _Pair(sender, receiver, self._clock())
            self.open_due()
        pair.users.add(global_id)
        pair.wanted_at = self._clock()

    def release(self, sender: WorkerRecord, receiver: WorkerRecord, global_id: int) -> None:
        if pair := self._pair_of(sender, receiver):
            pair.users.discard(global_id)
            self._retire_if_obsolete(pair)

    def on_event(self, reporter: str, event: LinkMessage) -> None:
        pair = self._pairs.get((event.link.sender, event.link.receiver))
        if (
            pair is None
            or event.link != pair.link
            or (isinstance(event, LinkUp) and pair.up_at is not None)
        ):
            return
        if isinstance(event, JoinLink):
            self._send(pair.receiver, event)
        elif isinstance(event, LinkUp):
            pair.ends_up.add(reporter)
            if len(pair.ends_up) == len(pair.ends):
                pair.up_at = self._clock()
        else:
            lasted_s = 0.0 if pair.up_at is None else self._clock() - pair.up_at
            delay_s = pair.backoff.delay_after(lasted_s)
            log.warning(
                "The link from %s to %s is down; it is made again in %g s", *event.link[:2], delay_s
            )
            pair.due_at = self._clock() + delay_s
            self._close(pair)
        self.open_due()

    def reset(self, worker: WorkerRecord) -> None:
        """For a worker that has died, or has been replaced."""
        for pair in self._pairs.values():
            if worker in pair.ends:
                self._close(pair)
                pair.due_at = self._clock()
                pair.backoff = Backoff()
        self.open_due()

    def open_due(self) -> None:
        """A worker makes one link at a time, because NCCL forbids several threads to launch on one device."""
        now = self._clock()
        down = {names: pair for names, pair in self._pairs.items() if pair.up_at is None}
        busy = {end for pair in down.values() if pair.link for end in pair.ends}
        for names, pair in down.items():
            if pair.due_at <= now and all(end.is_alive and end not in busy for end in pair.ends):
                pair.link = LinkName(*names, epoch=self._num_made[names])
                self._num_made[names] += 1
                busy.update(pair.ends)
                self._warn_of_sockets(pair)
                self._send(pair.sender, OpenLink(pair.link, pair.receiver.process.kv_format))

    def _pair_of(self, sender: WorkerRecord, receiver: WorkerRecord) -> _Pair | None:
        """A request can remember a worker that has been removed, and another may have its name by now."""
        pair = self._pairs.get((sender.name, receiver.name))
        return pair if pair and pair.sender is sender else None

    def _retire_if_obsolete(self, pair: _Pair) -> None:
        """After a change of role, a link lasts while requests still need it."""
        if not pair.users and not _suits_roles(*pair.ends):
            self._remove(pair)

    def _is_failing(self, sender: WorkerRecord, receiver: WorkerRecord) -> bool:
        pair = self._pair_of(sender, receiver)
        return pair is not None and pair.up_at is None and not self.is_coming(sender, receiver)

    def _make_room(self, sender: WorkerRecord, receiver: WorkerRecord) -> bool:
        """Closes the links that have been idle longest, if that is enough for both."""
        surplus: list[_Pair] = []
        for side, end, num_partners in (
            (0, sender, len(self._receivers[sender])),
            (1, receiver, self._num_senders[receiver]),
        ):
            own = [pair for pair in self._pairs.values() if pair.ends[side] is end]
            idle = [
                pair for pair in own if not pair.users and (pair.up_at is not None or not pair.link)
            ]
            if (excess := len(own) + 1 - max(self._max_links, num_partners)) > len(idle):
                return False
            surplus += sorted(idle, key=lambda pair: pair.wanted_at)[: max(excess, 0)]
        for pair in surplus:
            self._remove(pair)
        return True

    def _warn_of_sockets(self, pair: _Pair) -> None:
        ranks = [rank for end in pair.ends for rank in end.process.ranks]
        lacking = sorted({rank.node for rank in ranks if not rank.has_rdma})
        if lacking and len({rank.node for rank in ranks}) > 1 and not self._has_warned:
            self._has_warned = True
            log.warning(
                "KV from %s to %s crosses nodes over plain sockets, which is slow: no RDMA is in use on %s",
                pair.sender.name,
                pair.receiver.name,
                " and ".join(lacking),
            )

    def _remove(self, pair: _Pair) -> None:
        self._close(pair)
        del self._pairs[pair.sender.name, pair.receiver.name]

    def _close(self, pair: _Pair) -> None:
        if link := pair.link:
            pair.link = None
            pair.ends_up = set()
            pair.up_at = None
            for end in pair.ends:
                self._send(end, CloseLink(link))


def _suits_roles(sender: WorkerRecord, receiver: WorkerRecord) -> bool:
    """A worker that stands in for the other role gets no link."""
    return sender.role.sends_to(receiver.role) or sender.role is receiver.role is Role.MIXED


def _may_link(sender: WorkerRecord, receiver: WorkerRecord) -> bool:
    is_sound = sender is not receiver and sender.is_alive and _suits_roles(sender, receiver)
    return is_sound and not sender.process.kv_format.difference_from(receiver.process.kv_format)
