"""Runs a whole model on a back end, to show that its kernels fit together in the decoder."""

import torch

from baton.messages import SamplingParams
from benchmarks.model_specs import build_decoder, change_spec
from model_engine.checkpoint.files import random_weights
from model_engine.config.expert_spec import ExpertSpec
from model_engine.kernels.reference import ReferenceKernels
from model_engine.kv_cache.tensors import KvLayout, KvTensors
from model_engine.runner.model_runner import ModelRunner
from model_engine.step_plan import Chunk, SamplingMetadata, StepPlan
from tests.support.pipeline import TINY_SPEC

_PARTIAL_ROPE = {"rope_type": "default", "rope_theta": 10000, "partial_rotary_factor": 0.5}
_MULTIPLIERS = (
    "embedding_multiplier",
    "attention_multiplier",
    "residual_multiplier",
    "logits_scaling",
)
# Each of these has a layer or a kernel option that the others lack.
SPECS = {
    "qwen3": change_spec(TINY_SPEC, model_type="qwen3", config={"attention_bias": True}),
    "gemma2": change_spec(
        TINY_SPEC,
        model_type="gemma2",
        num_layers=1,
        config={
            "hidden_activation": "gelu_pytorch_tanh",
            "query_pre_attn_scalar": 9,
            "attn_logit_softcapping": 2.0,
            "final_logit_softcapping": 3.0,
        },
    ),
    "granitemoe": change_spec(
        TINY_SPEC,
        model_type="granitemoe",
        num_layers=1,
        experts=ExpertSpec(num_experts=3, top_k=2, intermediate_size=32),
        config=dict.fromkeys(_MULTIPLIERS, 0.6),
    ),
    "olmo2": change_spec(TINY_SPEC, model_type="olmo2", num_layers=1),
    "phi3": change_spec(
        TINY_SPEC, model_type="phi3", num_layers=1, config={"rope_parameters": _PARTIAL_ROPE}
    ),
}
_GREEDY = SamplingMetadata(SamplingParams())
_STEPS = [
    [Chunk(list(range(20)), 0, [[3, 1]], _GREEDY)],
    [Chunk([7], 20, [[3, 1]], _GREEDY), Chunk([9, 8, 7], 0, [[2]], _GREEDY)],
]


def _logits(spec, kernels, new_runner):
    kv = KvTensors(KvLayout(spec, torch.float32, 16), 4, kernels.device)
    runner = new_runner(build_decoder(spec, random_weights, kernels), kv)
    return torch.cat([runner.compute_logits(StepPlan(chunks)).cpu() for chunks in _STEPS])


def check_decoder_matches_reference(
    kernels, dtype=torch.float32, new_runner=ModelRunner, model_type="qwen3"
):
    spec = SPECS[model_type]
    expected = _logits(spec, ReferenceKernels(dtype, torch.device("cpu")), ModelRunner)
    torch.testing.assert_close(_logits(spec, kernels, new_runner), expected, atol=1e-4, rtol=0)
