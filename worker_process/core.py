"""A worker's decisions: commands, step results and the clock go in; step plans and events come out."""

import logging
from collections.abc import Callable
from dataclasses import replace

from baton import messages
from baton.messages import (
    IterationStats,
    LoraWeights,
    MemoryUsage,
    RequestCommand,
    RequestCounts,
    WorkerCommand,
    WorkerEvent,
    WorkerReport,
    WorkerStats,
)
from context_worker.role import ContextRole
from generation_worker.role import GenerationRole
from model_engine.kv_cache.copies import BlockCopy
from model_engine.scheduler.scheduler import Scheduler
from model_engine.step_plan import Outcome, StepPlan
from worker_process.link_table import LinkTable
from worker_process.step_timer import StepTimer


class LoraStore:
    def __init__(self) -> None:
        self._loras: dict[bytes, LoraWeights] = {}

    def completed(self, command: RequestCommand) -> RequestCommand:
        """Its task then has the weights, and so can outlive a `drop`."""
        if (lora := command.tokenized.lora) is None:
            return command
        if lora.weights:
            self._loras[lora.digest] = lora
        return replace(command, tokenized=replace(command.tokenized, lora=self._loras[lora.digest]))

    def drop(self, digest: bytes) -> None:
        del self._loras[digest]


log = logging.getLogger("baton")


class WorkerCore:
    """Every worker can play both roles. Which ones it does play is a matter of the commands and links it is given."""

    def __init__(
        self,
        name: str,
        scheduler: Scheduler,
        clock: Callable[[], float],
        lease_s: float,
        transfer_timeout_s: float,
        times_steps: bool = True,
    ) -> None:
        self.memory = MemoryUsage()
        self._events: list[WorkerEvent] = []
        self.context = ContextRole(name, scheduler, self._events.append, clock, lease_s)
        self.generation = GenerationRole(name, scheduler, self._events.append, clock)
        self.links = LinkTable(name, self.context, self.generation, self._events.append)
        self._scheduler = scheduler
        self._loras = LoraStore()
        self._transfer_timeout_s = transfer_timeout_s
        self._steps = 0
        self._commands_handled = 0
        self._timer = StepTimer(scheduler, clock) if times_steps else None
        self._iteration: IterationStats | None = None
        self._tensors: bytes | None = None

    def acknowledge(self, commands: list[WorkerCommand]) -> None:
        """The report that follows must be on its way before the commands are handled."""
        for command in commands:
            if isinstance(command, messages.RequestCommand):
                self._events.append(messages.RequestReceived(command.key))

    def handle(self, command: WorkerCommand) -> None:
        if isinstance(command, messages.RequestCommand):
            self._commands_handled += 1
            command = self._loras.completed(command)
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
            case messages.ListCachedBlocks():
                self._scheduler.cache.list_blocks()
            case messages.DropLora(digest):
                self._loras.drop(digest)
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
            case messages.KvUnavailable():
                self.generation.compute_locally(command.sender, command.key)
        self.generation.reserve_queued()

    def schedule(self) -> StepPlan | None:
        self.generation.reserve_queued()
        plan = self._scheduler.schedule()
        self._events += self._scheduler.stats.take_events()
        self.context.announce_allocated()
        if plan and plan.is_for_draft_model:
            return plan
        if plan and self._timer:
            self._timer.on_launch(plan)
        if plan and not all(chunk.sampling_metadata for chunk in plan.chunks):
            self.generation.announce_catching_up()
        return plan

    def apply(self, outcomes: list[Outcome]) -> None:
        if not self._scheduler.speculator.is_drafting:
            self._steps += 1
            self._iteration = self._timer.on_end() if self._timer else None
        for output in self._scheduler.apply(outcomes):
            # before any offer, so that a stop string can still call the transfer off
            self._events.append(output)
            if not isinstance(output, messages.PromptScores):
                self.context.on_output(output)
                self.generation.on_output(output)
        self.context.offer_computed()

    def take_copies(self) -> list[BlockCopy]:
        """After any change, on a worker with a host tier. `on_copied` must follow each of them."""
        return self._scheduler.cache.take_copies()

    def on_copied(self) -> None:
        self._scheduler.cache.copies.num_done += 1
        self.generation.reserve_queued()

    def on_debug_tensors(self, tensors: bytes) -> None:
        self._tensors = tensors

    def check_deadlines(self) -> None:
        self.context.expire_leases()
        self._scheduler.cache.expire_retention()
        for peer, key in self.generation.give_up_stalled(timeout_s := self._transfer_timeout_s):
            log.warning(
                "Request %d: no KV came from %s for %g s, so it is computed here",
                key.global_id,
                peer,
                timeout_s,
            )

    @property
    def has_events(self) -> bool:
        return bool(self._events)

    def stats(self) -> WorkerStats:
        cache = self._scheduler.cache
        return WorkerStats(
            kv_blocks=cache.counts(),
            kv_bytes_sent=self.context.kv_bytes_sent,
            kv_bytes_received=self.generation.kv_bytes_received,
            prefill_tokens=self._scheduler.prefill_tokens,
            steps=self._steps,
            host_blocks=cache.host_counts(),
            num_kv_changes=cache.event_log.num_changes,
            requests=self._scheduler.count_requests(self.generation.num_deferred)
            if self._timer
            else RequestCounts(),
            memory=self.memory,
            draft_tokens=self._scheduler.speculator.num_checked,
            accepted_draft_tokens=self._scheduler.speculator.num_accepted,
            commands_handled=self._commands_handled,
            open_requests=self.context.num_requests + self.generation.num_requests,
        )

    def take_report(self) -> WorkerReport:
        events = [*self._scheduler.stats.take_events(), *self._events]
        iteration = self._iteration
        self._events.clear()
        tensors = self._tensors
        self._tensors = None
        self._iteration = None
        kv_changes = self._scheduler.cache.event_log.take()  # before the stats, which count them
        return WorkerReport(events, self.stats(), kv_changes, iteration, tensors)
