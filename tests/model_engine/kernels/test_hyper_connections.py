"""Hyper-connections: the reference against transformers' modules, and the CPU's against that."""

import pytest
import torch
from transformers import DeepseekV4Config
from transformers.models.deepseek_v4.modeling_deepseek_v4 import (
    DeepseekV4HyperConnection,
    DeepseekV4HyperHead,
)

from model_engine.kernels.cpu.backend import CpuKernels
from tests.support.hyper_connection_checks import (
    HYPER_CONNECTION_CHECKS,
    random_stream_weights,
    run_hyper_connections,
)
from tests.support.kernel_checks import REFERENCE, assert_close, randn


@torch.no_grad()
def test_the_reference_matches_transformers():
    config = DeepseekV4Config(
        hidden_size=24, hc_mult=3, rms_norm_eps=0.3, hc_eps=0.05, hc_sinkhorn_iters=3
    )
    block = DeepseekV4HyperConnection(config)
    weights = random_stream_weights(3, 24, "cpu")
    block.load_state_dict(
        {"fn": weights.projection, "base": weights.bias, "scale": weights.scales[:9:3]}
    )
    head = DeepseekV4HyperHead(config)
    weights = random_stream_weights(3, 24, "cpu", is_head=True)
    head.load_state_dict(
        {"hc_fn": weights.projection, "hc_base": weights.bias, "hc_scale": weights.scales[:1]}
    )
    streams = randn(torch.float32, 40, 72).view(1, 40, 3, 24)
    output = randn(torch.float32, 40, 24, seed=3)
    post, comb, collapsed = block(streams)
    expanded = post[..., None] * output[:, None] + comb.mT @ streams
    expected = torch.cat([collapsed, expanded.flatten(2), head(streams)], dim=2)[0]

    actual = run_hyper_connections(REFERENCE, torch.float32, (3, 24), slice(40))
    assert_close(REFERENCE, actual, expected, "transformers")


@pytest.mark.parametrize("check", HYPER_CONNECTION_CHECKS)
def test_on_the_cpu(check):
    check(CpuKernels(torch.float32, threads=2), torch.float32)


def test_too_many_streams_are_refused():
    with pytest.raises(ValueError, match="1 to 4 streams"):
        run_hyper_connections(CpuKernels(torch.float32, threads=1), torch.float32, (5, 8), slice(1))
