"""The reference's recurrent layers, against transformers' own convolution and chunked scans."""

import pytest
import torch

from benchmarks.recurrent_layers import RecurrentShape, scan_with_transformers
from model_engine.config.cache_spec import RecurrentSpec
from tests.support import recurrent_checks
from tests.support.kernel_checks import REFERENCE, assert_close
from tests.support.recurrent_checks import RecurrentSequences

SPEC = RecurrentSpec(num_key_heads=2, values_per_key=3, key_dim=8, value_dim=16, conv_width=4)
LENGTH = 19


@pytest.mark.parametrize("is_mamba", [False, True], ids=["gated delta net", "Mamba 2"])
def test_the_reference_matches_transformers(is_mamba):
    shape = RecurrentShape(SPEC, is_mamba)
    sequences = RecurrentSequences(REFERENCE, torch.float32, shape, [LENGTH])
    (actual,) = sequences.step((0, 0, LENGTH, [3, 3, 1, 0, 0]))
    x, gates = sequences.inputs[0][None].tensor_split([len(sequences.weights.conv_bias)], dim=2)
    expected = scan_with_transformers(x, gates, sequences.weights, chunk_tokens=4)
    assert_close(REFERENCE, actual, expected[0], shape)


@pytest.mark.parametrize(
    "check",
    [
        *recurrent_checks.RECURRENT_INVARIANCE_CHECKS,
        recurrent_checks.check_scan_with_last_rows_first,
    ],
)
def test_the_reference_follows_the_block_tables(check):
    check(REFERENCE, torch.float32)
