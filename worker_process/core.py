"""A worker's decisions: commands, step results and the clock go in; step plans and events come out."""

import logging
from collections.abc import Callable

from baton import messages
from baton.messages import Command, Event, Report, WorkerStats
from context_worker.role import ContextRole
from generation_worker.role import GenerationRole
from kv_transfer.plan import TransferPlanner
from model_engine.scheduler import Scheduler
from model_engine.step_plan import Outcome, StepPlan
from worker_process.links import LinkTable

log = logging.getLogger("baton")


class WorkerCore:
    """Every worker can play both roles. Which ones it does play is a matter of the commands and links it is given."""

    def __init__(
        self,
        name: str,
        scheduler: Scheduler,
        planner: TransferPlanner,
        clock: Callable[[], float],
        lease_s: float,
        transfer_timeout_s: float,
    ) -> None:
        self._events: list[Event] = []
        self.context = ContextRole(name, scheduler, planner, self._events.append, clock, lease_s)
        self.generation = GenerationRole(name, scheduler, planner, self._events.append, clock)
        self.links = LinkTable(name, self.context, self.generation, self._events.append)
        self._scheduler = scheduler
        self._transfer_timeout_s = transfer_timeout_s
        self._steps = 0

    def acknowledge(self, commands: list[Command]) -> None:
        """The report that follows must be on its way before the commands are handled."""
        for command in commands:
            if isinstance(command, messages.Prefill | messages.Reserve | messages.Generate):
                self._events.append(messages.Received(command.key))

    def handle(self, command: Command) -> None:
        match command:
            case messages.Prefill():
                self.context.prefill(command)
            case messages.Reserve():
                self.generation.reserve(command)
            case messages.Generate():
                self.generation.generate(command)
            case messages.StopSequence():
                self.generation.stop_sequence(command)
            case messages.Cancel(key):
                self.context.cancel(key)
                self.generation.cancel(key)
            case messages.OpenLink() | messages.JoinLink():
                self.links.expect(command.link)
            case messages.CloseLink():
                self.links.close(command.link)
            case messages.Pull():
                self.context.on_pull(command)
            case messages.Offer():
                self.generation.on_offer(command)
            case messages.Grant():
                self.context.on_grant(command)
            case messages.Unavailable():
                self.generation.compute_locally(command.sender, command.key)
        self.generation.reserve_queued()

    def schedule(self) -> StepPlan | None:
        self.generation.reserve_queued()
        plan = self._scheduler.schedule()
        self.context.announce_allocated()
        if plan and not all(chunk.draw for chunk in plan.chunks):
            self.generation.announce_catching_up()
        return plan

    def apply(self, outcomes: list[Outcome]) -> None:
        self._steps += 1
        for output in self._scheduler.apply(outcomes):
            self._events.append(output)  # before any offer, so that a stop string can still call the transfer off
            if not isinstance(output, messages.PromptScores):
                self.context.on_output(output)
                self.generation.on_output(output)
        self.context.offer_computed()

    def check_deadlines(self) -> None:
        self.context.expire_leases()
        for peer in self.generation.give_up_stalled(self._transfer_timeout_s):
            log.warning("No KV came from %s for %g s, so its prompts are computed here", peer, self._transfer_timeout_s)

    @property
    def has_events(self) -> bool:
        return bool(self._events)

    def stats(self) -> WorkerStats:
        return WorkerStats(
            kv_blocks=self._scheduler.cache.counts(),
            kv_bytes_sent=self.context.kv_bytes_sent,
            kv_bytes_received=self.generation.kv_bytes_received,
            prefill_tokens=self._scheduler.prefill_tokens,
            steps=self._steps,
        )

    def take_report(self) -> Report:
        events = self._events.copy()
        self._events.clear()
        return Report(events, self.stats())
