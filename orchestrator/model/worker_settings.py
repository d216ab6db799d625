"""Each worker's settings, with the defaults that depend on the model and the device filled in."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import permutations
from pathlib import Path

import torch

from baton.config import ClusterConfig, Role, WorkerConfig
from baton.errors import ConfigError
from baton.messages import WorkerInfo
from kv_transfer.gloo import GlooTransport
from kv_transfer.nccl import NcclTransport
from kv_transfer.nccl_config import link_communicator_bytes
from kv_transfer.plan import routes_between
from kv_transfer.transport import RECEIVER_RANK, SENDER_RANK
from model_engine.config.engine_settings import DraftFiles, EngineSettings
from model_engine.config.model_spec import ModelSpec
from model_engine.distributed.sharding import Shard, require_divisible
from model_engine.kv_cache.slices import kv_format_of
from model_engine.kv_cache.tensors import KvLayout
from model_engine.structured_outputs.grammar import Vocabulary
from orchestrator.dispatch.routing.partners import partners
from worker_process.settings import WorkerSettings

log = logging.getLogger("baton")

Members = Sequence[tuple[str, Role, WorkerConfig]]

_STEP_TOKENS = {"cpu": 256, "cuda": 8192}
_STAGING_BYTES = {"cpu": 16 << 20, "cuda": 128 << 20}  # of a rank, for one link
_NUM_STAGING_BUFFERS = {
    "cpu": GlooTransport.num_staging_buffers,
    "cuda": NcclTransport.num_staging_buffers,
}
_CPU_POOL_TOKENS = 16384
_DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


@dataclass(frozen=True)
class DeviceInfo:
    """What each rank is given."""

    device: str
    cpus: float
    gpus: float = 0


def rank_bytes(worker: WorkerSettings) -> list[int]:
    """Of each rank's weights. The leader has all of a draft model."""
    engine = worker.engine
    number_bytes = _DTYPE_BYTES[worker.engine.dtype]
    sizes = [shard.weight_bytes(engine.spec, number_bytes) for shard in worker.shards]
    if draft := engine.draft and engine.draft.spec:
        sizes[0] += (
            draft.weight_bytes(number_bytes)
            if isinstance(draft, ModelSpec)
            else draft.num_parameters * number_bytes
        )
    return sizes


def require_runnable(members: Members, spec: ModelSpec) -> None:
    for name, _, worker in members:
        try:
            require_divisible(spec, worker.tensor_parallel_size, worker.pipeline_parallel_size)
        except ConfigError as error:
            raise ConfigError(f"{name}: {error}") from None
    kinds = {(role, _dtype(worker, spec)): name for name, role, worker in reversed(members)}
    for ((role, own), name), ((peer_role, other), peer_name) in permutations(kinds.items(), 2):
        if own != other and role.sends_to(peer_role):
            raise ConfigError(
                f"dtype is {own} on {name} but {other} on {peer_name}; KV moves between them as it is"
            )


def worker_settings(
    config: ClusterConfig,
    spec: ModelSpec,
    folder: Path,
    hardware: DeviceInfo,
    vocabulary: Vocabulary | None = None,
    drafts: Mapping[str, DraftFiles] = {},
    members: Members = (),
) -> list[WorkerSettings]:
    """`members` are the workers, if they are no longer the config's."""
    members = members or config.workers()
    settings = []
    link_bytes = _link_bytes(members, config.max_links, spec, hardware.device)
    for name, role, worker in members:
        max_seq_len = min(worker.max_seq_len or spec.max_positions, spec.max_positions)
        if worker.max_seq_len and worker.max_seq_len > max_seq_len:
            log.warning(
                "%s: max_seq_len is %d, but the model's limit is %d",
                name,
                worker.max_seq_len,
                max_seq_len,
            )
        if worker.nccl_env and hardware.device == "cpu":
            log.warning("%s: nccl_env has no effect on the CPU, where KV moves over gloo", name)
        if worker.gpu_weights_percent < 1 and hardware.device == "cpu":
            raise ConfigError(
                f"{name}: gpu_weights_percent needs a GPU; on the CPU all weights are on the host"
            )
        if config.quantization and hardware.device != "cpu":
            raise ConfigError(
                "quantization: int8 is for the CPU kernels; on a GPU, serve an FP8 checkpoint"
            )
        kv_cache = worker.kv_cache_config
        step_tokens = worker.max_num_tokens or _STEP_TOKENS[hardware.device]
        # a text is never cut into chunks, and its blocks last only for its step
        if spec.kind == "encoder":
            step_tokens = worker.max_num_tokens or max(step_tokens, max_seq_len - 1)
            max_seq_len = min(max_seq_len, step_tokens + 1)
            kv_cache = replace(
                kv_cache, max_tokens=kv_cache.max_tokens or max(_CPU_POOL_TOKENS, 2 * step_tokens)
            )
        if hardware.device == "cpu" and kv_cache.max_tokens is None:
            one_sequence = max_seq_len + kv_cache.tokens_per_block - 1 if worker.max_seq_len else 0
            kv_cache = replace(kv_cache, max_tokens=max(_CPU_POOL_TOKENS, one_sequence))
        engine = EngineSettings(
            spec=spec,
            checkpoint=None if config.load_format == "dummy" else folder,
            # Ray shows a rank only its own GPU
            device="cpu" if hardware.device == "cpu" else "cuda:0",
            dtype=_dtype(worker, spec),
            deterministic=hardware.device == "cpu"
            if config.deterministic is None
            else config.deterministic,
            threads=worker.threads or max(1, int(hardware.cpus)),
            max_batch_size=worker.max_batch_size,
            max_num_tokens=step_tokens,
            kv_cache=kv_cache,
            scheduler=worker.scheduler_config,
            vocabulary=vocabulary,
            post_processors=config.logits_post_processors,
            batched_post_processors=config.batched_logits_post_processors,
            speculation=worker.speculative_config if role.generates else None,
            draft=drafts[worker.draft_model] if role.generates and worker.draft_model else None,
            max_loras=config.max_loras,
            max_lora_rank=config.lora_config.max_lora_rank,
            # On a GPU a late load would find the pool in its memory, and would wait behind a posted receive.
            preloads_tower=role.reads_prompts or hardware.device == "cuda",
            debug=worker.debug_config,
            device_share=worker.gpu_weights_percent,
        )
        settings.append(
            WorkerSettings(
                name=name,
                role=role,
                engine=engine,
                tensor_size=worker.tensor_parallel_size,
                num_stages=worker.pipeline_parallel_size,
                max_seq_len=max_seq_len,
                shares_gpu=0 < hardware.gpus < 1,
                nccl_env={variable: str(value) for variable, value in worker.nccl_env.items()},
                staging_bytes=_STAGING_BYTES[hardware.device]
                // _NUM_STAGING_BUFFERS[hardware.device],
                link_bytes=link_bytes[name],
                lease_s=config.lease_seconds,
                transfer_timeout_s=config.transfer_timeout_seconds,
                step_timeout_s=config.step_timeout_seconds,
                silence_timeout_s=config.worker_timeout_seconds,
                times_steps=config.enable_metrics,
            )
        )
    return settings


def require_room_for_links(resized: WorkerSettings, set_aside: int, running: WorkerInfo) -> None:
    """A pool cannot shrink, so more partners must fit in half of the GPU memory that it left free."""
    if resized.engine.device == "cpu":
        return
    left_free = (min(running.memory_shares) - set_aside) * (
        1 - resized.engine.kv_cache.free_gpu_memory_fraction
    )
    if resized.link_bytes > (room := set_aside + int(left_free / 2)):
        raise ConfigError(
            f"{resized.name} would need {resized.link_bytes >> 20} MiB for its links, and has room for {room >> 20}; "
            "add workers of its role too, or restart at this size or with a lower free_gpu_memory_fraction"
        )


def _link_bytes(members: Members, max_links: int, spec: ModelSpec, device: str) -> Counter[str]:
    """For a rank of each worker: staging for each of its partners, and a communicator for each of their routes."""

    @cache
    def most_routes(*ends: Shard) -> list[int]:
        routes = routes_between(
            *(kv_format_of(KvLayout(spec, torch.float32, 1), end) for end in ends)
        )
        return [
            max(Counter(route[side] for route in routes).values())
            for side in (SENDER_RANK, RECEIVER_RANK)
        ]

    shards = {
        name: Shard(each.tensor_parallel_size, each.pipeline_parallel_size)
        for name, _, each in members
    }
    route_bytes = {name: link_communicator_bytes(each.nccl_env) for name, _, each in members}
    link_bytes: Counter[str] = Counter()
    for pair in partners([(name, role) for name, role, _ in members], max_links):
        for name, num_routes in zip(
            pair, most_routes(*(shards[name] for name in pair)), strict=True
        ):
            link_bytes[name] += _STAGING_BYTES[device]
            if device != "cpu":
                link_bytes[name] += num_routes * route_bytes[name]
    return link_bytes


def _dtype(worker: WorkerConfig, spec: ModelSpec) -> str:
    dtype = spec.dtype if worker.dtype == "auto" else worker.dtype
    if dtype not in _DTYPE_BYTES:
        raise ConfigError(
            f"the checkpoint's dtype is {dtype}: set dtype to one of {', '.join(_DTYPE_BYTES)}"
        )
    return dtype
