"""Times transformers' continuous batching on the same work, in this process and with no HTTP."""

import time
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks.gpu.figures import Figure, serving_figures, step_figure
from benchmarks.gpu.model_folder import llama_config
from benchmarks.gpu.workloads import Size, Timing, Workload

_TOKENS_PER_BLOCK = 256  # its default, whose option has changed its name between versions
_WARM_UP_TOKENS = 8
_RESULT_TIMEOUT_S = 120


def measure_transformers(size: Size) -> Iterator[Figure]:
    """Times transformers on the step and serving workloads.

    Without flash attention its steps are slow, so each workload has a short warm-up and one timed run.
    """
    import transformers  # slow to import, and every row's process imports this module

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
        print(
            f"transformers {transformers.__version__} chose {model.config._attn_implementation} attention"
        )
        for workload in size.step_workloads:
            warm_up = workload._replace(output_tokens=min(workload.output_tokens, _WARM_UP_TOKENS))
            _run(manager, size, warm_up, workload.step_seed(0))
            timing = _run(manager, size, workload, workload.step_seed(1))
            yield step_figure(workload, "transformers", timing.step_seconds)
        yield from serving_figures(
            size.serving, "transformers", [_run(manager, size, size.serving, seed=0)]
        )


def _count_blocks(size: Size) -> int:
    """Enough KV blocks for a full batch, with room for the share that its scheduler keeps free."""
    tokens = size.serving.prompt_tokens + size.serving.output_tokens
    return 2 * size.max_batch_size * -(-tokens // _TOKENS_PER_BLOCK)


def _run(manager: Any, size: Size, workload: Workload, seed: int) -> Timing:
    prompts = workload.prompts(size.spec, seed)
    started = time.perf_counter()
    manager.add_requests(prompts, max_new_tokens=workload.output_tokens, record_timestamps=True)
    token_times = []
    for _ in prompts:
        result = manager.get_result(timeout=_RESULT_TIMEOUT_S)
        if result is None or result.error:
            raise RuntimeError(f"transformers gave no answer: {result and result.error}")
        if len(result.timestamps) != workload.output_tokens:
            raise RuntimeError(
                f"transformers gave {len(result.timestamps)} tokens, not {workload.output_tokens}"
            )
        token_times.append(result.timestamps)
    return Timing(started, token_times)
