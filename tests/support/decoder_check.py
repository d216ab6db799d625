"""Runs a whole model on a back end, to show that its kernels fit together in the decoder."""

from dataclasses import replace

import torch

from baton.messages import SamplingParams
from model_engine.kernels.reference import ReferenceKernels
from model_engine.kv_cache.tensors import KvLayout, KvTensors
from model_engine.loader.checkpoint import random_weights
from model_engine.models.decoder import Decoder
from model_engine.runner.model_runner import ModelRunner
from model_engine.step_plan import Chunk, SamplingMetadata, StepPlan
from tests.support.pipeline import TINY_SPEC

_SPEC = replace(TINY_SPEC, qkv_bias=True, qk_norm=True)
_GREEDY = SamplingMetadata(SamplingParams())
_STEPS = [
    [Chunk(list(range(20)), 0, [[3, 1]], _GREEDY)],
    [Chunk([7], 20, [[3, 1]], _GREEDY), Chunk([9, 8, 7], 0, [[2]], _GREEDY)],
]


def _logits(kernels, new_runner):
    kv = KvTensors(KvLayout(_SPEC, torch.float32, 16), 4, kernels.device)
    runner = new_runner(Decoder(_SPEC, random_weights, kernels), kv)
    return torch.cat([runner.compute_logits(StepPlan(chunks)).cpu() for chunks in _STEPS])


def check_decoder_matches_reference(kernels, dtype=torch.float32, new_runner=ModelRunner):
    expected = _logits(ReferenceKernels(dtype, torch.device("cpu")), ModelRunner)
    torch.testing.assert_close(_logits(kernels, new_runner), expected, atol=1e-4, rtol=0)
