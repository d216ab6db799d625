"""The model and the work that every contender is given."""

import random
from dataclasses import replace
from typing import NamedTuple

from model_engine.models.expert_spec import ExpertSpec
from model_engine.models.spec import ModelSpec

LLAMA_3_8B = ModelSpec(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_layers=32,
    num_heads=32,
    num_kv_heads=8,
    head_size=128,
    norm_epsilon=1e-5,
    rotary={"rope_type": "default", "rope_theta": 500000.0},
    max_positions=8192,
    dtype="bfloat16",
    tied_embeddings=False,
    qkv_bias=False,
    output_bias=False,
    mlp_bias=False,
    qk_norm=False,
)
MIXTRAL_8X7B = replace(LLAMA_3_8B, vocab_size=32000, experts=ExpertSpec(count=8, per_token=2, intermediate_size=14336))
QWEN3_30B_A3B = replace(
    LLAMA_3_8B,
    vocab_size=151936,
    hidden_size=2048,
    num_layers=48,
    num_kv_heads=4,
    qk_norm=True,
    experts=ExpertSpec(count=128, per_token=8, intermediate_size=768),
)
REPEATS = 3
POOL_TOKENS = 80 * 1024
PREFILL_TOKENS = 4096
DECODE_CONTEXT = 1024  # on average over the measured steps
DECODE_STEPS = 64


class Workload(NamedTuple):
    """A decode is timed for each step, from when all its requests have begun. A prefill is timed to its token."""

    name: str
    batch: int
    prompt_tokens: int
    output_tokens: int

    @property
    def decodes(self) -> bool:
        return self.output_tokens > 1

    def prompts(self, spec: ModelSpec, repeat: int) -> list[list[int]]:
        """A decode's prompts repeat, so that later runs find them cached. A prefill's never do."""
        rng = random.Random(f"{self.name} {0 if self.decodes else repeat}")
        return [rng.choices(range(spec.vocab_size), k=self.prompt_tokens) for _ in range(self.batch)]


WORKLOADS = [
    Workload("Decode, batch 1", 1, DECODE_CONTEXT - DECODE_STEPS // 2, DECODE_STEPS),
    Workload("Decode, batch 64", 64, DECODE_CONTEXT - DECODE_STEPS // 2, DECODE_STEPS),
    Workload("Prefill of 4,096", 1, PREFILL_TOKENS, 1),
]


def dense_twin(spec: ModelSpec) -> ModelSpec:
    """A token meets as many weights in it."""
    assert spec.experts
    return replace(spec, experts=None, intermediate_size=spec.experts.per_token * spec.experts.intermediate_size)


def seconds_per_step(token_times: list[list[float]]) -> float:
    """From each request's token times, over the stretch in which all of them decode."""
    start, end = max(times[0] for times in token_times), min(times[-1] for times in token_times)
    steps = sum(start < time <= end for times in token_times for time in times) / len(token_times)
    return (end - start) / steps
