"""Checks KV links: both ends post the same chunks in the same order.

It also checks that a healthy link never times out, that a lost one comes back, and that no worker
has too many.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from baton.config import ClusterConfig, Role
from baton.messages import (
    CloseLink,
    JoinLink,
    LinkName,
    LinkUp,
    OpenLink,
    RequestKey,
    Token,
    WorkerCommand,
    WorkerReport,
)
from baton.request import RequestType
from benchmarks.simulation.checks.outputs import ResponseCheck
from benchmarks.simulation.checks.violation import require
from kv_transfer.transfer_table import Transfer
from orchestrator.dispatch.dispatcher import Dispatcher
from orchestrator.simulator.cluster import ClusterHooks
from orchestrator.simulator.links import SimulatedLinkEnd
from orchestrator.simulator.worker import SimulatedWorker


class LinkProtocolCheck:
    """A second record of the cluster's links, built from the messages, and the checks on it."""

    def __init__(
        self,
        config: ClusterConfig,
        hooks: ClusterHooks,
        responses: ResponseCheck,
        seen: Counter[str],
        slow_until: Callable[[], float],
        roles: Callable[[], list[Role]],
    ) -> None:
        """`slow_until` gives the time until which a fault excuses a timeout.

        `roles` gives the workers' current roles.
        """
        # These are the global IDs whose KV was sent before their first token was sampled.
        self.sent_early: set[int] = set()
        self._responses = responses
        self._slow_until = slow_until
        self._seen = seen
        self._posted: dict[SimulatedLinkEnd, list[Transfer]] = defaultdict(list)
        self._have_token: set[RequestKey] = set()
        # Each pair of workers that has had a link maps to the epoch of its open link, if any, and
        # the workers that have reported that link up.
        self._links: dict[tuple[str, str], tuple[int | None, set[str]]] = defaultdict(
            lambda: (None, set())
        )
        # In the layouts that a run starts with, covering the other side can take one more link.
        self._max_links = config.max_links + 1
        self._roles = roles
        hooks.posted.add(self._on_posted)
        hooks.copying.add(self._on_copying)
        hooks.timed_out.add(self._on_timeout)
        hooks.published.add(self._on_published)
        hooks.commanded.add(self._on_commands)
        hooks.reported.add(self._on_report)
        hooks.lost.add(self._on_lost)

    def down(self, dispatcher: Dispatcher) -> list[tuple[str, str]]:
        """Returns the pairs of workers that the dispatcher wants linked, but that are not."""
        return [pair for pair in dispatcher._links._pairs if len(self._links[pair][1]) < 2]

    def require_no_stray_ends(self, workers: Iterable[SimulatedWorker]) -> None:
        """Requires each connected end to be open exactly if the dispatcher has its link open."""
        for worker in workers:
            for end in worker.ends:
                is_right = not end.is_made or end.is_closed != self._is_open(end.channel.name)
                require(
                    is_right,
                    "{} and the dispatcher disagree on whether {} is open",
                    worker.name,
                    end.channel.name,
                )

    def _on_posted(self, end: SimulatedLinkEnd, transfer: Transfer) -> None:
        """Requires the sender to post the chunk that the receiver, which goes first, posted."""
        name = end.channel.name
        posted = self._posted[end]
        require(not end.is_closed, "a KV chunk was posted on {} after it was closed", name)
        if end.is_sender:
            posted_by_receiver = self._posted[end.channel.ends[1]]
            expected = list(map(_label, posted_by_receiver[len(posted) : len(posted) + 1]))
            require(
                expected == [_label(transfer)],
                "on {} the sender posted {}, not {}",
                name,
                _label(transfer),
                expected,
            )
        posted.append(transfer)

    def _on_copying(self, end: SimulatedLinkEnd, transfer: Transfer) -> None:
        if not end.is_sender:
            self._seen["KV chunks received"] += 1
            self._seen["KV chunks between mixed workers"] += all(
                "mixed" in name for name in end.channel.name[:2]
            )
            self._seen["KV chunks on a rebuilt link"] += end.epoch > 1
            self._seen["KV chunks between unlike blocks"] += (
                end.planner.grain < end.worker.engine.kv_format.tokens_per_block
            )
        elif transfer.key not in self._have_token:
            call = self._responses.calls[transfer.key.global_id]
            may_be_early = (
                call.tokenized.max_tokens > 1 and call.request.type is not RequestType.CONTEXT_ONLY
            )
            require(
                may_be_early,
                "KV of {} was sent early, though it has no generation phase",
                transfer.key,
            )
            self.sent_early.add(transfer.key.global_id)

    def _on_timeout(self, end: SimulatedLinkEnd) -> None:
        channel = end.channel
        self._seen["link timeouts"] += 1
        is_sound = self._is_open(channel.name) and not (channel.is_hung or channel.is_severed)
        require(
            not is_sound or self._slow_until() >= end.waiting_since,
            "{} timed out for no reason",
            channel.name,
        )

    def _on_published(self, worker: SimulatedWorker, report: WorkerReport) -> None:
        self._have_token.update(event.key for event in report.events if isinstance(event, Token))

    def _is_open(self, link: LinkName) -> bool:
        return self._links[link[:2]][0] == link.epoch

    def _on_commands(self, name: str, commands: list[WorkerCommand]) -> None:
        # A change of role can leave so few workers on one side that each needs more links.
        roles = self._roles()
        num_prefill = sum(role.runs_prefill for role in roles)
        num_decode = sum(role.runs_decode for role in roles)
        few, many = sorted([num_prefill, num_decode])
        self._max_links = max(self._max_links, math.ceil(many / few) + 1)
        for command in commands:
            if isinstance(command, OpenLink):
                self._links[command.link[:2]] = command.link.epoch, set()
                self._require_few_links(name, side=0)
            elif isinstance(command, JoinLink):
                self._require_few_links(name, side=1)
            elif isinstance(command, CloseLink) and self._is_open(command.link):
                self._links[command.link[:2]] = None, set()

    def _require_few_links(self, name: str, side: int) -> None:
        """Requires that a worker has no more links than allowed, as sender (0) or receiver (1).

        Call it only as that worker is told of a new link, because commands to different workers
        have no order between them.
        """
        num_links = sum(
            pair[side] == name and epoch is not None for pair, (epoch, _) in self._links.items()
        )
        require(num_links <= self._max_links, "{} has {} links one way", name, num_links)

    def _on_report(self, name: str, report: WorkerReport) -> None:
        for event in report.events:
            if isinstance(event, LinkUp) and self._is_open(event.link):
                self._links[event.link[:2]][1].add(name)

    def _on_lost(self, name: str, cause: str) -> None:
        for pair in self._links:
            if name in pair:
                self._links[pair] = None, set()


def _label(transfer: Transfer) -> tuple[object, ...]:
    """Returns the parts of a transfer that must be equal at both ends of a link."""
    return transfer.key, transfer.sequence_number, transfer.kv_chunk
