"""The reference's recurrent layers, against transformers' own convolution and chunked scans."""

import pytest
import torch
from torch.nn import functional
from transformers.models.nemotron_h.modeling_nemotron_h import mamba2_chunk_scan
from transformers.models.qwen3_next.modeling_qwen3_next import (
    causal_conv1d_fn,
    torch_chunk_gated_delta_rule,
)

from model_engine.config.cache_spec import RecurrentSpec
from tests.support import recurrent_checks
from tests.support.kernel_checks import REFERENCE, assert_close
from tests.support.recurrent_checks import RecurrentSequences, RecurrentShape

SPEC = RecurrentSpec(num_key_heads=2, values_per_key=3, key_dim=8, value_dim=16, conv_width=4)
LENGTH = 19


def scan_with_transformers(x, weights):
    inputs, gates = x[None].tensor_split([len(weights.conv_bias)], dim=2)
    convolved = causal_conv1d_fn(inputs.mT, weights.conv_weight.T, weights.conv_bias, "silu").mT
    query, key, value = convolved.split([16, 16, 96], dim=2)
    query = query.unflatten(2, (2, 8))
    key = key.unflatten(2, (2, 8))
    value = value.unflatten(2, (6, 16))
    if weights.skip is not None:
        options = {"D": weights.skip, "dt_bias": weights.dt_bias, "dt_softplus": True}
        return mamba2_chunk_scan(value, gates, -weights.decay_rates, key, query, 4, **options)
    dt, beta = gates.chunk(2, dim=2)
    log_decay = -weights.decay_rates * functional.softplus(dt + weights.dt_bias)
    out, _ = torch_chunk_gated_delta_rule(
        query, key, value, log_decay, beta.sigmoid(), 4, use_qk_l2norm_in_kernel=True
    )
    return out


@pytest.mark.parametrize("is_mamba", [False, True], ids=["gated delta net", "Mamba 2"])
def test_the_reference_matches_transformers(is_mamba):
    shape = RecurrentShape(SPEC, is_mamba)
    sequences = RecurrentSequences(REFERENCE, torch.float32, shape, [LENGTH])
    (actual,) = sequences.step((0, 0, LENGTH, [3, 3, 1, 0, 0]))
    expected = scan_with_transformers(sequences.inputs[0], sequences.weights)
    assert_close(REFERENCE, actual, expected.reshape(LENGTH, -1), shape)


@pytest.mark.parametrize(
    "check",
    [
        *recurrent_checks.RECURRENT_INVARIANCE_CHECKS,
        recurrent_checks.check_scan_with_last_rows_first,
    ],
)
def test_the_reference_follows_the_block_tables(check):
    check(REFERENCE, torch.float32)
