"""Both ends of a link post the same pieces in order, a sound link never times out, and a lost one comes back."""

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
from benchmarks.simulation.checks.answers import AnswerCheck
from benchmarks.simulation.checks.violation import require
from kv_transfer.transfer_table import Transfer
from orchestrator.dispatch.dispatcher import Dispatcher
from orchestrator.simulator.cluster import ClusterHooks
from orchestrator.simulator.links import SimulatedLinkEnd
from orchestrator.simulator.worker import SimulatedWorker


class LinkCheck:
    def __init__(
        self,
        config: ClusterConfig,
        hooks: ClusterHooks,
        answers: AnswerCheck,
        slow_until: Callable[[], float],
        seen: Counter[str],
        roles: Callable[[], list[Role]],
    ) -> None:
        # the global IDs whose KV moved before their first token was drawn
        self.sent_early: set[int] = set()
        self._answers = answers
        self._slow_until = slow_until
        self._seen = seen
        self._posted: dict[SimulatedLinkEnd, list[Transfer]] = defaultdict(list)
        self._have_token: set[RequestKey] = set()
        # For each pair that has had a link: the epoch of the open one, and the ends that have reported it up.
        self._links: dict[tuple[str, str], tuple[int | None, set[str]]] = defaultdict(
            lambda: (None, set())
        )
        # in the first layouts, what covering the other side can take
        self._most_links = config.max_links + 1
        self._roles = roles
        hooks.posted.add(self._on_posted)
        hooks.copying.add(self._on_copying)
        hooks.timed_out.add(self._on_timeout)
        hooks.published.add(self._on_news)
        hooks.commanded.add(self._on_commands)
        hooks.reported.add(self._on_report)
        hooks.lost.add(self._on_lost)

    def down(self, dispatcher: Dispatcher) -> list[tuple[str, str]]:
        """Of those that it means to keep up."""
        return [pair for pair in dispatcher._links._pairs if len(self._links[pair][1]) < 2]

    def require_no_stray_ends(self, workers: Iterable[SimulatedWorker]) -> None:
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
        """The receiver posts first."""
        name = end.channel.name
        posted = self._posted[end]
        require(not end.is_closed, "a piece was posted on {} after it was closed", name)
        if end.sends:
            due = [
                _label(each)
                for each in self._posted[end.channel.ends[1]][len(posted) : len(posted) + 1]
            ]
            require(
                due == [_label(transfer)],
                "on {} the sender posted {}, not {}",
                name,
                _label(transfer),
                due,
            )
        posted.append(transfer)

    def _on_copying(self, end: SimulatedLinkEnd, transfer: Transfer) -> None:
        if not end.sends:
            self._seen["pieces landed"] += 1
            self._seen["pieces between mixed workers"] += all(
                "mixed" in name for name in end.channel.name[:2]
            )
            self._seen["pieces on a rebuilt link"] += end.epoch > 1
            self._seen["pieces between unlike blocks"] += (
                end.planner.grain < end.worker.engine.kv_format.tokens_per_block
            )
        elif transfer.key not in self._have_token:
            call = self._answers.calls[transfer.key.global_id]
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

    def _on_news(self, worker: SimulatedWorker, report: WorkerReport) -> None:
        self._have_token.update(event.key for event in report.events if isinstance(event, Token))

    def _is_open(self, link: LinkName) -> bool:
        return self._links[link[:2]][0] == link.epoch

    def _on_commands(self, name: str, commands: list[WorkerCommand]) -> None:
        # a change of role can leave so few on one side that each must cover more
        roles = self._roles()
        few, many = sorted(
            [sum(each.runs_prefill for each in roles), sum(each.runs_decode for each in roles)]
        )
        self._most_links = max(self._most_links, math.ceil(many / few) + 1)
        for command in commands:
            if isinstance(command, OpenLink):
                self._links[command.link[:2]] = command.link.epoch, set()
                self._require_few_links(name, side=0)
            elif isinstance(command, JoinLink):
                self._require_few_links(name, side=1)
            elif isinstance(command, CloseLink) and self._is_open(command.link):
                self._links[command.link[:2]] = None, set()

    def _require_few_links(self, name: str, side: int) -> None:
        """Call it as that worker is told of a new link. Commands to different workers have no order between them."""
        count = sum(
            pair[side] == name and epoch is not None for pair, (epoch, _) in self._links.items()
        )
        require(count <= self._most_links, "{} has {} links one way", name, count)

    def _on_report(self, name: str, report: WorkerReport) -> None:
        for event in report.events:
            if isinstance(event, LinkUp) and self._is_open(event.link):
                self._links[event.link[:2]][1].add(name)

    def _on_lost(self, name: str, cause: str) -> None:
        for pair in self._links:
            if name in pair:
                self._links[pair] = None, set()


def _label(transfer: Transfer) -> tuple[object, ...]:
    return transfer.key, transfer.sequence_number, transfer.kv_chunk
