"""Fits a cluster's settings and its model to each other."""

import logging
from dataclasses import replace
from typing import TypeVar

from baton.config import ClusterConfig, Role, WorkerConfig
from baton.errors import ConfigError
from model_engine.config.model_spec import ModelSpec
from model_engine.quantization.methods import INT8

log = logging.getLogger("baton")

Config = TypeVar("Config", bound=WorkerConfig)


def fitted_spec(config: ClusterConfig, spec: ModelSpec) -> ModelSpec:
    kv_cache = config.workers()[0][2].kv_cache_config  # what is read of it here is the same on all
    if spec.encoder and (config.quantization or kv_cache.dtype != "auto"):
        raise ConfigError("quantization and kv_cache_config.dtype are for decoder-only models")
    if config.quantization and spec.quantization:
        raise ConfigError("the checkpoint is in FP8 already: leave out quantization")
    return quantized(config, spec).narrowed(
        kv_cache.max_attention_window, kv_cache.sink_token_length
    )


def quantized(config: ClusterConfig, spec: ModelSpec) -> ModelSpec:
    return (
        replace(spec, quantization=INT8) if config.quantization and not spec.quantization else spec
    )


def fitted_config(config: ClusterConfig, spec: ModelSpec) -> ClusterConfig:
    if spec.encoder and (config.adapters or config.max_loras):
        raise ConfigError("adapters and lora_config are for decoder-only models")
    if spec.encoder and any(worker.gpu_weights_percent < 1 for _, _, worker in config.workers()):
        raise ConfigError("gpu_weights_percent is for decoder-only models")
    if spec.kind != "encoder":
        return config
    context, generation, mixed = (
        replace(_keeping_nothing(section), instances=list(map(_keeping_nothing, section.instances)))
        for section in map(config.section, Role)
    )
    if generation.instances:
        log.info(
            "The model generates nothing, so the generation workers start as mixed ones, which read prompts"
        )
        instances = mixed.instances + generation.instances
        mixed = replace(
            mixed if mixed.instances else generation,
            instances=instances,
            num_instances=len(instances),
        )
        generation = replace(generation, instances=[], num_instances=0)
    return replace(
        config, context_servers=context, generation_servers=generation, mixed_servers=mixed
    )


def _keeping_nothing(worker: Config) -> Config:
    if worker.speculative_config or worker.kv_cache_config.host_cache_size:
        raise ConfigError(
            "an encoder-only model has no use for speculative_config or host_cache_size"
        )
    return replace(
        worker, kv_cache_config=replace(worker.kv_cache_config, enable_block_reuse=False)
    )
