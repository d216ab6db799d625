"""Builds an engine in two stages: the model first, then a pool in the memory that is left."""

from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from baton.config import KvCacheConfig
from baton.errors import ConfigError
from baton.messages import Sampling
from model_engine.kernels.select import kernels_for
from model_engine.kv_cache.manager import KvCacheManager
from model_engine.kv_cache.tensors import KvLayout, KvTensors
from model_engine.models.decoder import Decoder
from model_engine.models.spec import ModelSpec
from model_engine.models.weights import Checkpoint, random_weights
from model_engine.runner import Runner
from model_engine.scheduler import Scheduler
from model_engine.step_plan import Chunk, Draw, StepPlan

_WARM_UP_BLOCKS = 32  # torch gathers more than 16 with another kernel


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    spec: ModelSpec
    checkpoint: Path | None  # None for random weights
    device: str
    dtype: str
    deterministic: bool
    threads: int
    max_batch_size: int
    max_num_tokens: int
    kv_cache: KvCacheConfig


class LoadedModel:
    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self.device = torch.device(settings.device)
        dtype = getattr(torch, settings.dtype)
        self.layout = KvLayout(settings.spec, dtype, settings.kv_cache.tokens_per_block)
        if self.device.type == "cpu":
            torch.set_num_threads(1)  # the kernels have threads of their own
        kernels = kernels_for(self.device, dtype, settings.deterministic, settings.threads)
        weights = Checkpoint(settings.checkpoint) if settings.checkpoint else random_weights
        try:
            self._decoder = Decoder(settings.spec, weights, kernels)
            self._warm_up()
        except torch.OutOfMemoryError as error:
            raise ConfigError(f"the model and its largest step do not fit the GPU: {error}") from error

    def free_memory(self) -> tuple[str, int]:
        """A name for the memory that the pool will come from, unique on this machine, and its free bytes."""
        if self.device.type == "cpu":
            return "host", psutil.virtual_memory().available
        return str(torch.cuda.get_device_properties(self.device).uuid), torch.cuda.mem_get_info(self.device)[0]

    def build_engine(self, free_bytes: int) -> tuple[Scheduler, Runner]:
        """`free_bytes` is this engine's part of the free memory."""
        settings, config = self._settings, self._settings.kv_cache
        num_blocks = int(free_bytes * config.free_gpu_memory_fraction) // sum(self.layout.block_bytes)
        if config.max_tokens is not None:
            num_blocks = min(num_blocks, config.max_tokens // config.tokens_per_block)
        if num_blocks * config.tokens_per_block < 2:
            raise ConfigError(
                f"no memory is left for KV blocks: {free_bytes >> 20} MiB are free after the weights, "
                f"and free_gpu_memory_fraction is {config.free_gpu_memory_fraction}"
            )
        num_groups = len(settings.spec.layer_groups)
        cache = KvCacheManager(num_blocks, config.tokens_per_block, config.enable_block_reuse, num_groups)
        runner = Runner(self._decoder, KvTensors(self.layout, num_blocks, self.device))
        return Scheduler(cache, settings.max_batch_size, settings.max_num_tokens), runner

    def _warm_up(self) -> None:
        """Compiles and loads the kernels now, because on a GPU a first load waits behind any posted receive."""
        settings, kv = self._settings, KvTensors(self.layout, 1, self.device)
        # CUDA's libraries choose kernels by size. torch keeps the memory of the largest step, so the pool leaves it.
        most = settings.max_num_tokens if self.device.type == "cuda" else 1
        for num_tokens in {min(1 << power, most) for power in range(most.bit_length() + 1)}:
            num_chunks = min(settings.max_batch_size, num_tokens)
            length = min(-(-num_tokens // num_chunks), settings.spec.max_seq_len)
            tables = [[0] * -(-length // self.layout.tokens_per_block)] * len(settings.spec.layer_groups)
            chunk = Chunk([0] * length, 0, tables, Draw(Sampling(), 0, length, [], [], []))
            Runner(self._decoder, kv).run(StepPlan([chunk] * num_chunks))
            for group, block_bytes in enumerate(self.layout.block_bytes):
                blocks = [0] * min(num_tokens, _WARM_UP_BLOCKS)
                staging = torch.empty(len(blocks) * block_bytes, dtype=torch.uint8, device=self.device)
                kv.gather(group, blocks, staging)
                kv.scatter(group, blocks, staging)
