"""Times transformers' continuous batching on the same work."""

import statistics
import time
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig, LlamaConfig

from benchmarks.gpu.workloads import POOL_TOKENS, PREFILL_TOKENS, REPEATS, Workload, seconds_per_step
from model_engine.models.spec import ModelSpec

_TOKENS_PER_BLOCK = 256  # its default


def time_transformers(spec: ModelSpec, workloads: list[Workload], device: str = "cuda") -> dict[str, float]:
    config = LlamaConfig(
        vocab_size=spec.vocab_size,
        hidden_size=spec.hidden_size,
        intermediate_size=spec.intermediate_size,
        num_hidden_layers=spec.num_layers,
        num_attention_heads=spec.num_heads,
        num_key_value_heads=spec.num_kv_heads,
        max_position_embeddings=spec.max_positions,
    )
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    batching = ContinuousBatchingConfig(num_blocks=POOL_TOKENS // _TOKENS_PER_BLOCK, max_batch_tokens=PREFILL_TOKENS)
    generation = GenerationConfig(do_sample=False, eos_token_id=-1)
    with model.continuous_batching_context_manager(generation, continuous_batching_config=batching) as manager:
        print(f"transformers {transformers.__version__} chose {model.config._attn_implementation} attention")
        return {
            workload.name: statistics.median([_seconds(manager, spec, workload, run) for run in range(1 + REPEATS)][1:])
            for workload in workloads
        }


def _seconds(manager: Any, spec: ModelSpec, workload: Workload, repeat: int) -> float:
    prompts, started = workload.prompts(spec, repeat), time.perf_counter()
    manager.add_requests(prompts, max_new_tokens=workload.output_tokens, record_timestamps=True)
    token_times = []
    for _ in prompts:
        result = manager.get_result(timeout=120)
        if result is None or result.error:
            raise RuntimeError(f"transformers gave no answer: {result and result.error}")
        token_times.append(result.timestamps)
    return seconds_per_step(token_times) if workload.decodes else token_times[0][0] - started
