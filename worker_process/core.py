"""WorkerCore: a worker's state and decisions, with no threads and no I/O.

Commands and the outcomes of steps go in. Step plans and reports come out. It joins the scheduler to
the context (prefill) role and the generation (decode) role. The loop in worker_process.base_loop
calls it, always under the worker's lock.
"""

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

log = logging.getLogger("baton")


class LoraStore:
    """The LoRA adapters that a worker has in host memory, by digest.

    The orchestrator sends an adapter's weights with the first request that needs them, and decides
    when they are dropped.
    """

    def __init__(self) -> None:
        self._loras: dict[bytes, LoraWeights] = {}

    def attach_weights(self, command: RequestCommand) -> RequestCommand:
        """Returns the command with its adapter's weights, and stores them if they came with it.

        The request then has its own reference to the weights, so it can outlive a `drop`.
        """
        lora = command.tokenized.lora
        if lora is None:
            return command
        if lora.weights:
            self._loras[lora.digest] = lora
        tokenized = replace(command.tokenized, lora=self._loras[lora.digest])
        return replace(command, tokenized=tokenized)

    def drop(self, digest: bytes) -> None:
        del self._loras[digest]


class WorkerCore:
    """A worker's scheduler, its two roles and its links.

    Every worker can play both roles. Which it does play depends only on the commands and links that
    it is given.
    """

    def __init__(
        self,
        name: str,
        scheduler: Scheduler,
        clock: Callable[[], float],
        lease_s: float,
        transfer_timeout_s: float,
        enable_metrics: bool = True,
    ) -> None:
        self.memory = MemoryUsage()  # the loop measures it at each heartbeat
        self._events: list[WorkerEvent] = []
        self.context = ContextRole(name, scheduler, self._events.append, clock, lease_s)
        self.generation = GenerationRole(name, scheduler, self._events.append, clock)
        self.links = LinkTable(name, self.context, self.generation, self._events.append)
        self._scheduler = scheduler
        self._loras = LoraStore()
        self._transfer_timeout_s = transfer_timeout_s
        self._num_steps = 0
        self._num_commands_handled = 0
        self._step_timer = StepTimer(scheduler, clock) if enable_metrics else None
        self._iteration_stats: IterationStats | None = None
        self._debug_tensors: bytes | None = None

    def acknowledge(self, commands: list[WorkerCommand]) -> None:
        """Emits RequestReceived for each request. Publish that before handling the commands."""
        for command in commands:
            if isinstance(command, messages.RequestCommand):
                self._events.append(messages.RequestReceived(command.key))

    def handle(self, command: WorkerCommand) -> None:
        """Carries out a command. The loop does the slow part: making a link, or reading tensors."""
        if isinstance(command, messages.RequestCommand):
            self._num_commands_handled += 1
            command = self._loras.attach_weights(command)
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
        """Returns the plan of the next step, or None if nothing can run now."""
        self.generation.reserve_queued()
        plan = self._scheduler.schedule()
        self._events += self._scheduler.stats.take_events()
        self.context.announce_allocated()
        if plan and plan.is_for_draft_model:
            return plan
        if plan and self._step_timer:
            self._step_timer.on_launch(plan)
        if plan and not all(chunk.sampling_metadata for chunk in plan.chunks):
            self.generation.announce_recomputing()
        return plan

    def apply(self, outcomes: list[Outcome]) -> None:
        """Applies the outcomes of the oldest step in flight, and emits outputs and KV offers."""
        if not self._scheduler.speculator.is_drafting:
            self._num_steps += 1
            self._iteration_stats = self._step_timer.on_end() if self._step_timer else None
        for output in self._scheduler.apply(outcomes):
            # The output precedes any Offer, so that a stop string can still cancel the transfer.
            self._events.append(output)
            if not isinstance(output, messages.PromptScores):
                self.context.on_output(output)
                self.generation.on_output(output)
        self.context.offer_computed()

    def take_copies(self) -> list[BlockCopy]:
        """Returns the new copies to or from the host tier. `on_copied` must follow each of them.

        On a worker with a host tier, call it after every change.
        """
        return self._scheduler.cache.take_copies()

    def on_copied(self) -> None:
        """Records that the oldest copy is done, which may let queued requests reserve blocks."""
        self._scheduler.cache.copies.num_done += 1
        self.generation.reserve_queued()

    def on_debug_tensors(self, tensors: bytes) -> None:
        """Keeps serialised debug tensors for the next report."""
        self._debug_tensors = tensors

    def check_deadlines(self) -> None:
        """Expires leases and retention, and gives up KV transfers that have stalled."""
        self.context.expire_leases()
        self._scheduler.cache.expire_retention()
        timeout_s = self._transfer_timeout_s
        for peer, key in self.generation.give_up_stalled(timeout_s):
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
        if self._step_timer:  # metrics are enabled
            request_counts = self._scheduler.count_requests(self.generation.num_deferred)
        else:
            request_counts = RequestCounts()
        return WorkerStats(
            kv_blocks=cache.counts(),
            kv_bytes_sent=self.context.kv_bytes_sent,
            kv_bytes_received=self.generation.kv_bytes_received,
            prefill_tokens=self._scheduler.prefill_tokens,
            steps=self._num_steps,
            host_blocks=cache.host_counts(),
            num_kv_changes=cache.event_log.num_changes,
            requests=request_counts,
            memory=self.memory,
            draft_tokens=self._scheduler.speculator.num_checked,
            accepted_draft_tokens=self._scheduler.speculator.num_accepted,
            commands_handled=self._num_commands_handled,
            open_requests=self.context.num_requests + self.generation.num_requests,
        )

    def take_report(self) -> WorkerReport:
        """Returns all that has happened since the last call, with the current stats."""
        events = [*self._scheduler.stats.take_events(), *self._events]
        self._events.clear()
        iteration_stats = self._iteration_stats
        self._iteration_stats = None
        debug_tensors = self._debug_tensors
        self._debug_tensors = None
        kv_changes = self._scheduler.cache.event_log.take()  # before the stats, which count them
        return WorkerReport(events, self.stats(), kv_changes, iteration_stats, debug_tensors)
