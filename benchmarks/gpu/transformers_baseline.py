"""The baseline: times transformers' continuous batching on the same work, with no HTTP."""

import time
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks.gpu.figures import Figure, serving_figures, step_figure
from benchmarks.gpu.model_folder import llama_config
from benchmarks.gpu.workloads import BatchWorkload, BenchmarkSize, Timing

_TOKENS_PER_BLOCK = 256  # transformers' default; the option's name differs between versions
_WARM_UP_TOKENS = 8
_RESULT_TIMEOUT_S = 120


def measure_transformers(size: BenchmarkSize) -> Iterator[Figure]:
    """Times transformers on the step and serving workloads, in this process.

    Without flash attention its steps are slow, so each workload has a short warm-up and one timed
    run.
    """
    # The import is here because it is slow, and every row's process imports this module.
    import transformers

    config = transformers.AutoConfig.for_model(**llama_config(size.spec))
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
    batching = transformers.ContinuousBatchingConfig(
        num_blocks=_count_blocks(size),
        max_batch_tokens=size.prefill.prompt_tokens,
        max_requests_per_batch=size.max_batch_size,
    )
    generation = transformers.GenerationConfig(do_sample=False, eos_token_id=-1)
    with model.continuous_batching_context_manager(
        generation, continuous_batching_config=batching
    ) as manager:
        attention = model.config._attn_implementation
        print(f"transformers {transformers.__version__} chose {attention} attention")
        for workload in size.step_workloads:
            warm_up = workload._replace(output_tokens=min(workload.output_tokens, _WARM_UP_TOKENS))
            _run(manager, size, warm_up, workload.step_seed(0))
            timing = _run(manager, size, workload, workload.step_seed(1))
            yield step_figure(workload, "transformers", timing.step_seconds)
        timing = _run(manager, size, size.serving, seed=0)
        yield from serving_figures(size.serving, "transformers", [timing])


def _count_blocks(size: BenchmarkSize) -> int:
    """Returns enough KV blocks for a full batch, plus the share that transformers keeps free."""
    tokens = size.serving.prompt_tokens + size.serving.output_tokens
    return 2 * size.max_batch_size * -(-tokens // _TOKENS_PER_BLOCK)


def _run(manager: Any, size: BenchmarkSize, workload: BatchWorkload, seed: int) -> Timing:
    prompts = workload.prompts(size.spec, seed)
    started = time.perf_counter()
    manager.add_requests(prompts, max_new_tokens=workload.output_tokens, record_timestamps=True)
    token_times = []
    for _ in prompts:
        result = manager.get_result(timeout=_RESULT_TIMEOUT_S)
        if result is None or result.error:
            raise RuntimeError(f"transformers gave no output: {result and result.error}")
        if len(result.timestamps) != workload.output_tokens:
            raise RuntimeError(
                f"transformers gave {len(result.timestamps)} tokens, not {workload.output_tokens}"
            )
        token_times.append(result.timestamps)
    return Timing(started, token_times)
