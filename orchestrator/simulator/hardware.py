"""What the user of a simulated cluster supplies: each worker's engine, and how long things take."""

from dataclasses import dataclass
from typing import Any, Protocol

from baton.messages import KvFormat
from kv_transfer.transfer_table import Transfer
from model_engine.kv_cache.copies import BlockCopy
from model_engine.scheduler.scheduler import Scheduler
from model_engine.step_plan import StepPlan, StepRunner


class DeviceCrashError(Exception):
    """From `collect`: the step has ended its process."""


class SimulatedDevice(StepRunner, Protocol):
    def gather(self, transfer: Transfer) -> Any: ...

    def scatter(self, transfer: Transfer, data: Any) -> None: ...

    def copy(self, copy: BlockCopy) -> None: ...


@dataclass(frozen=True)
class SimulatedEngine:
    scheduler: Scheduler
    kv_format: KvFormat
    device: SimulatedDevice
    max_seq_len: int


class SimulatedHardware(Protocol):
    link_timeout_s: float  # for one piece, or for making a link

    def new_engine(self, worker_name: str) -> SimulatedEngine: ...

    def load_s(self) -> float: ...

    def step_s(self, worker_name: str, plan: StepPlan) -> float: ...

    def message_s(self) -> float:
        """Between the orchestrator and a worker."""

    def thread_s(self) -> float:
        """Until a thread that has work gets its core, or the worker's lock."""

    def connect_s(self) -> float: ...

    def piece_s(self, transfer: Transfer) -> float: ...

    def copy_s(self, copy: BlockCopy) -> float:
        """Between the pool and the host."""

    def notice_s(self) -> float:
        """Until a link's end finds that its peer has gone. NCCL may never tell, which is infinity."""
