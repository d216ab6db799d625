"""Keeps the links between workers up: one that breaks, or loses an end, is made again under a new epoch."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import permutations

from baton.messages import CloseLink, Command, JoinLink, LinkMessage, LinkName, LinkUp, OpenLink
from orchestrator.backoff import Backoff
from orchestrator.requests.workers import WorkerRecord

log = logging.getLogger("baton")

WORTH_WAITING_S = 2.0  # a link is usually made in a fraction of this

Send = Callable[[WorkerRecord, Command], None]


@dataclass
class _Pair:
    sender: WorkerRecord
    receiver: WorkerRecord
    due_at: float  # when the link is to be made, or was
    epoch: int = 0
    is_open: bool = False  # its ends have been told to connect
    ends_up: set[str] = field(default_factory=set)
    up_at: float | None = None
    backoff: Backoff = field(default_factory=Backoff)

    @property
    def ends(self) -> tuple[WorkerRecord, WorkerRecord]:
        return self.sender, self.receiver

    @property
    def link(self) -> LinkName:
        return LinkName(self.sender.name, self.receiver.name, self.epoch)


class LinkKeeper:
    def __init__(self, workers: Sequence[WorkerRecord], send: Send, clock: Callable[[], float]) -> None:
        """Start-up has made the links that the roles call for, with epoch 0."""
        self._send, self._clock = send, clock
        self._pairs = {
            (one.name, other.name): _Pair(one, other, clock(), is_open=True, up_at=clock())
            for one, other in permutations(workers, 2)
            if one.role.sends_to(other.role)
        }
        self._by_role: dict[WorkerRecord, list[_Pair]] = {worker: [] for worker in workers}  # those, by sender
        for pair in self._pairs.values():
            self._by_role[pair.sender].append(pair)

    def near(self, sender: WorkerRecord) -> set[WorkerRecord]:
        """Itself, and those that its role sends to over a link that is up or coming."""
        pairs = self._by_role[sender]
        return {sender, *[pair.receiver for pair in pairs if pair.up_at is not None or self.is_coming(*pair.ends)]}

    def is_up(self, sender: WorkerRecord, receiver: WorkerRecord) -> bool:
        pair = self._pairs.get((sender.name, receiver.name))
        return pair is not None and pair.up_at is not None

    def is_coming(self, sender: WorkerRecord, receiver: WorkerRecord) -> bool:
        """Whether waiting for the link is likely to be quicker than computing a prompt again."""
        pair = self._pairs.get((sender.name, receiver.name))
        if pair is None or pair.up_at is not None or not (sender.is_alive and receiver.is_alive):
            return False
        return 0 <= self._clock() - pair.due_at < WORTH_WAITING_S

    def want(self, sender: WorkerRecord, receiver: WorkerRecord) -> None:
        """Adds a link that the roles do not call for. It is kept up from then on."""
        if (sender.name, receiver.name) not in self._pairs and sender.process.kv_format == receiver.process.kv_format:
            self._pairs[sender.name, receiver.name] = _Pair(sender, receiver, self._clock())
            self.open_due()

    def on_event(self, reporter: str, event: LinkMessage) -> None:
        pair = self._pairs[event.link.sender, event.link.receiver]
        if not pair.is_open or event.link != pair.link or (isinstance(event, LinkUp) and pair.up_at is not None):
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
            log.warning("The link from %s to %s is down; it is made again in %g s", *pair.link[:2], delay_s)
            pair.due_at = self._clock() + delay_s
            self._close(pair)
        self.open_due()

    def reset(self, worker: WorkerRecord) -> None:
        """For a worker that has died, or has been replaced."""
        for pair in self._pairs.values():
            if worker in pair.ends:
                self._close(pair)
                pair.due_at, pair.backoff = self._clock(), Backoff()
        self.open_due()

    def open_due(self) -> None:
        """A worker makes one link at a time, because NCCL forbids several threads to launch on one device."""
        now = self._clock()
        down = [pair for pair in self._pairs.values() if pair.up_at is None]
        busy = {end for pair in down if pair.is_open for end in pair.ends}
        for pair in down:
            if pair.due_at <= now and all(end.is_alive and end not in busy for end in pair.ends):
                pair.epoch += 1
                pair.is_open = True
                busy.update(pair.ends)
                self._send(pair.sender, OpenLink(pair.link))

    def _close(self, pair: _Pair) -> None:
        if pair.is_open:
            pair.is_open, pair.ends_up, pair.up_at = False, set(), None
            for end in pair.ends:
                self._send(end, CloseLink(pair.link))
