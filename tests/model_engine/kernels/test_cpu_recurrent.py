"""The CPU's kernels for recurrent layers."""

from dataclasses import replace

import pytest
import torch

from benchmarks.recurrent_layers import RELEASED_LAYERS
from model_engine.kernels.attention_backend import Span
from model_engine.kernels.cpu.backend import CpuKernels
from model_engine.kernels.interface import ModelInput
from tests.support import recurrent_checks
from tests.support.recurrent_checks import SMALL_LAYERS, RecurrentSequences

CHECKS = [
    *recurrent_checks.RECURRENT_ACCURACY_CHECKS,
    *recurrent_checks.RECURRENT_INVARIANCE_CHECKS,
    recurrent_checks.check_scan_with_last_rows_first,
]


@pytest.fixture(scope="module")
def kernels():
    return CpuKernels(torch.float32, threads=2)


@pytest.mark.parametrize("check", CHECKS)
def test_small_layers(kernels, check):
    check(kernels, torch.float32)


@pytest.mark.parametrize("model", RELEASED_LAYERS)
def test_released_heads_over_several_runs(kernels, model):
    shape = RELEASED_LAYERS[model]
    layers = [shape._replace(spec=replace(shape.spec, num_key_heads=2))]
    recurrent_checks.check_scan_matches_reference(kernels, torch.float32, layers, length=90)
    recurrent_checks.check_scan_is_batch_invariant(kernels, torch.float32, layers, length=90)


def test_a_replay_advances_the_rows_that_need_no_logits(kernels):
    direct = RecurrentSequences(kernels, torch.float32, SMALL_LAYERS[0], [12])
    replayed = RecurrentSequences(kernels, torch.float32, SMALL_LAYERS[0], [12])
    table = [1, 0, 0]
    (expected,) = direct.step((0, 0, 12, table))
    x, gates = replayed.inputs[0].tensor_split([len(replayed.weights.conv_bias)], dim=1)

    def forward(token_ids, positions, inputs_embeds, attn_metadatas, num_logits):
        return kernels.recurrent.scan(
            x[token_ids], gates[token_ids], replayed.weights, replayed.states, attn_metadatas[0]
        )

    replay = kernels.replayer(forward, tokens_per_block=4, hidden_size=1)
    replay(ModelInput([0, 1], [[Span(0, 2, table)]], [], None, None))
    spans = [Span(11, 1, table), Span(2, 9, table)]
    last_row = replay(ModelInput([11, *range(2, 11)], [spans], [0], None, None))
    assert torch.equal(last_row, expected[11:])
    assert torch.equal(replayed.states[:2], direct.states[:2])


@pytest.mark.parametrize("change", [{"value_dim": 24}, {"key_dim": 7}], ids=str)
def test_unsupported_head_sizes_are_refused(kernels, change):
    shape = SMALL_LAYERS[0]._replace(spec=replace(SMALL_LAYERS[0].spec, **change))
    with pytest.raises(ValueError, match="even key size"):
        RecurrentSequences(kernels, torch.float32, shape, [1]).step((0, 0, 1, [0]))
