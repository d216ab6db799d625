"""Each worker's settings, with the defaults that depend on the model and the device filled in."""

import logging
from dataclasses import dataclass, replace
from itertools import permutations
from pathlib import Path

from baton.config import ClusterConfig, WorkerConfig
from baton.errors import ConfigError
from model_engine.engine import EngineSettings
from model_engine.models.spec import ModelSpec
from model_engine.sampling.grammar import Vocabulary
from worker_process.worker import WorkerSettings

log = logging.getLogger("baton")

_STEP_TOKENS = {"cpu": 256, "cuda": 8192}
_STAGING_BYTES = {"cpu": 16 << 20, "cuda": 128 << 20}
_CPU_POOL_TOKENS = 16384
_DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


@dataclass(frozen=True)
class Hardware:
    """What each worker is given."""

    device: str
    cpus: float
    gpus: float = 0


def weight_bytes(config: ClusterConfig, spec: ModelSpec) -> int:
    """Of the worker with the widest dtype."""
    return spec.num_parameters * max(_DTYPE_BYTES[_dtype(worker, spec)] for _, _, worker in config.workers())


def require_compatible_links(config: ClusterConfig, spec: ModelSpec) -> None:
    for (name, role, worker), (peer_name, peer_role, peer) in permutations(config.workers(), 2):
        for setting, own, other in (
            ("dtype", _dtype(worker, spec), _dtype(peer, spec)),
            ("tokens_per_block", worker.kv_cache_config.tokens_per_block, peer.kv_cache_config.tokens_per_block),
        ):
            if own != other and role.sends_to(peer_role):
                raise ConfigError(
                    f"{setting} is {own} on {name} but {other} on {peer_name}; KV moves between them as it is"
                )


def worker_settings(
    config: ClusterConfig, spec: ModelSpec, folder: Path, hardware: Hardware, vocabulary: Vocabulary | None = None
) -> list[WorkerSettings]:
    settings = []
    for name, role, worker in config.workers():
        max_seq_len = min(worker.max_seq_len or spec.max_seq_len, spec.max_seq_len)
        if worker.max_seq_len and worker.max_seq_len > max_seq_len:
            log.warning("%s: max_seq_len is %d, but the model's limit is %d", name, worker.max_seq_len, max_seq_len)
        kv_cache = worker.kv_cache_config
        if hardware.device == "cpu" and kv_cache.max_tokens is None:
            one_sequence = max_seq_len + kv_cache.tokens_per_block - 1 if worker.max_seq_len else 0
            kv_cache = replace(kv_cache, max_tokens=max(_CPU_POOL_TOKENS, one_sequence))
        engine = EngineSettings(
            spec=spec,
            checkpoint=None if config.load_format == "dummy" else folder,
            device="cpu" if hardware.device == "cpu" else "cuda:0",  # Ray shows a worker only its own GPU
            dtype=_dtype(worker, spec),
            deterministic=hardware.device == "cpu" if config.deterministic is None else config.deterministic,
            threads=worker.threads or max(1, int(hardware.cpus)),
            max_batch_size=worker.max_batch_size,
            max_num_tokens=worker.max_num_tokens or _STEP_TOKENS[hardware.device],
            kv_cache=kv_cache,
            scheduler=worker.scheduler_config,
            vocabulary=vocabulary,
            post_processors=config.logits_post_processors,
            batched_post_processors=config.batched_logits_post_processors,
        )
        settings.append(
            WorkerSettings(
                name=name,
                role=role,
                engine=engine,
                max_seq_len=max_seq_len,
                shares_gpu=0 < hardware.gpus < 1,
                staging_bytes=_STAGING_BYTES[hardware.device],
                lease_s=config.lease_seconds,
                transfer_timeout_s=config.transfer_timeout_seconds,
                step_timeout_s=config.step_timeout_seconds,
                times_steps=config.enable_metrics,
            )
        )
    return settings


def _dtype(worker: WorkerConfig, spec: ModelSpec) -> str:
    dtype = spec.dtype if worker.dtype == "auto" else worker.dtype
    if dtype not in _DTYPE_BYTES:
        raise ConfigError(f"the checkpoint's dtype is {dtype}: set dtype to one of {', '.join(_DTYPE_BYTES)}")
    return dtype
