"""What the orchestrator knows of each worker."""

import sys
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from typing import Any

from baton.config import Role
from baton.messages import Command, DropLora, LoraWeights, RequestCommand, WorkerInfo, WorkerStats
from orchestrator.dispatch.routing.hashed_prompt import HashedPrompt
from orchestrator.dispatch.routing.load_estimate import WorkerLoadEstimate


class DeliveredLoras:
    def __init__(self) -> None:
        self._sizes: dict[bytes, int] = {}  # by digest, the least recently used first
        self._num_bytes = 0

    def commands_for(
        self, command: RequestCommand, lora: LoraWeights, max_bytes: int
    ) -> list[Command]:
        if size := self._sizes.pop(lora.digest, 0):
            self._sizes[lora.digest] = size
            return [
                replace(
                    command,
                    tokenized=replace(command.tokenized, lora=LoraWeights(lora.digest, {}, b"")),
                )
            ]
        drops: list[Command] = []
        self._num_bytes += len(lora.weights)
        while self._sizes and self._num_bytes > max_bytes:
            drops.append(DropLora(oldest := next(iter(self._sizes))))
            self._num_bytes -= self._sizes.pop(oldest)
        self._sizes[lora.digest] = len(lora.weights)
        return [*drops, command]


class WorkerState(StrEnum):
    READY = "ready"
    DRAINING = "draining"  # alive, but given nothing new
    DEAD = "dead"
    STARTING = "starting"  # a replacement or a new worker is loading


@dataclass(eq=False)
class WorkerRecord:
    name: str
    role: Role
    process: WorkerInfo = field(default_factory=lambda: WorkerInfo(max_seq_len=sys.maxsize))
    state: WorkerState = WorkerState.READY
    stats: WorkerStats = field(init=False)
    load_estimate: WorkerLoadEstimate = field(init=False)
    # global IDs that it is working on, or is due to
    requests: set[int] = field(default_factory=set)
    deliveries: DeliveredLoras = field(default_factory=DeliveredLoras)
    # the Prefill, Reserve and Generate commands that its present process has been sent
    commands_sent: int = 0
    deaths: int = 0  # of processes that were serving; a replacement that could not start is not one
    restarts: int = 0
    last_death: str = ""

    def __post_init__(self) -> None:
        self.stats, self.load_estimate = self.process.stats, WorkerLoadEstimate(self.process)

    def take_on(self, global_id: int, prompt: HashedPrompt, computes: bool) -> None:
        self.requests.add(global_id)
        self.load_estimate.expect(global_id, prompt, computes)

    def let_go(self, global_id: int) -> None:
        self.requests.discard(global_id)
        self.load_estimate.settle(global_id)

    @property
    def is_alive(self) -> bool:
        return self.state in (WorkerState.READY, WorkerState.DRAINING)

    @property
    def is_idle(self) -> bool:
        """Whether it has no request and no block in use, and will have none until it is given another request.

        The last report can be older than a task that has been sent, and a request that was cancelled while queued can
        still take blocks before the worker hears of that. So the report must cover every task, and show all ended.
        """
        if self.requests or self.stats.commands_handled < self.commands_sent:
            return False
        return not self.stats.open_requests and not self.stats.kv_blocks.in_use

    @property
    def is_drained(self) -> bool:
        return self.state is WorkerState.DRAINING and self.is_idle

    @property
    def is_vacant(self) -> bool:
        return self.is_drained or not self.is_alive

    def status(self) -> dict[str, Any]:
        ranks = [
            {"pid": each.pid if self.is_alive else 0, "node": each.node}
            for each in self.process.ranks
        ]
        return {
            "name": self.name,
            "role": self.role.value,
            "state": "drained" if self.is_drained else self.state.value,
            **ranks[0],
            "requests": len(self.requests),
            "kv_blocks": asdict(self.stats.kv_blocks),
            "host_blocks": asdict(self.stats.host_blocks),
            "kv_bytes_sent": self.stats.kv_bytes_sent,
            "kv_bytes_received": self.stats.kv_bytes_received,
            "prefill_tokens": self.stats.prefill_tokens,
            "draft_tokens": self.stats.draft_tokens,
            "accepted_draft_tokens": self.stats.accepted_draft_tokens,
            "restarts": self.restarts,
            "last_death": self.last_death,
            "ranks": ranks,
        }
