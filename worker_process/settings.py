"""All that a worker's ranks are told as they are made."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from baton.config import Role
from model_engine.config.engine_settings import EngineSettings
from model_engine.distributed.sharding import Shard

HEARTBEAT_S = 0.5


@dataclass(frozen=True, kw_only=True)
class WorkerSettings:
    name: str
    role: Role
    engine: EngineSettings
    tensor_size: int = 1
    num_stages: int = 1
    max_seq_len: int
    shares_gpu: bool
    nccl_env: dict[str, str] = field(default_factory=dict)
    staging_bytes: int  # that a rank may stage of one piece
    link_bytes: int = 0  # that each rank keeps out of its pool, for links that are made later
    lease_s: float
    transfer_timeout_s: float
    step_timeout_s: float
    silence_timeout_s: float = 8.0
    times_steps: bool = True

    @property
    def shards(self) -> list[Shard]:
        return Shard(self.tensor_size, self.num_stages).with_peers()

    def name_of(self, rank: int) -> str:
        return f"{self.name} rank {rank}" if rank else self.name


def answer_alike(workers: Sequence[WorkerSettings]) -> bool:
    """Whether they promise the same answers, bit for bit, on one kind of device."""
    kinds = {(each.engine.dtype, each.tensor_size) for each in workers}
    return len(kinds) == 1 and all(each.engine.deterministic for each in workers)
