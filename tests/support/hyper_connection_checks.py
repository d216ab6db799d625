"""Checks that every back end's hyper-connections must pass. `kernel_checks.py` has the conventions.

A *size* is the number of streams and the hidden size.
"""

import torch

from model_engine.kernels.hyper_connection_backend import StreamWeights
from tests.support.kernel_checks import REFERENCE, assert_close, randn, to_activation

SMALL_SIZES = [(4, 32), (3, 1030), (1, 24)]


def random_stream_weights(num_streams, hidden_size, device, is_head=False):
    """The epsilons are large and the iterations few, so that a fault in any of them shows."""
    num_logits = num_streams if is_head else (2 + num_streams) * num_streams
    width = num_streams * hidden_size
    tensors = [
        randn(torch.float32, num_logits, width, seed=1, scale=width**-0.5),
        torch.tensor([0.7, 1.3] + [2.1] * num_streams).repeat_interleave(num_streams)[:num_logits],
        randn(torch.float32, num_logits, seed=2),
    ]
    return StreamWeights(*(tensor.to(device) for tensor in tensors), num_streams, 0.3, 0.05, 3)


def run_hyper_connections(kernels, dtype, size, rows, bias=0.0):
    """Returns a block's input, its new streams and the head's output, for some of 40 rows."""
    num_streams, hidden_size = size
    backend = kernels.hyper_connections
    streams = to_activation(kernels, randn(dtype, 40, num_streams * hidden_size)[rows])
    output = to_activation(kernels, randn(dtype, 40, hidden_size, seed=3)[rows])
    weights = random_stream_weights(*size, kernels.device)
    weights.bias.add_(bias)
    collapsed, coefficients = backend.collapse(streams, weights)
    head, _ = backend.collapse(streams, random_stream_weights(*size, kernels.device, is_head=True))
    return torch.cat([collapsed, backend.expand(output, streams, coefficients), head], dim=1)


def check_hyper_connections_match_reference(kernels, dtype, sizes=SMALL_SIZES):
    """A bias of 100 would overflow a softmax that did not subtract its maximum."""
    for size, bias in [(size, 0.0) for size in sizes] + [(sizes[0], 100.0)]:
        actual = run_hyper_connections(kernels, dtype, size, slice(3), bias)
        expected = run_hyper_connections(REFERENCE, dtype, size, slice(3), bias)
        assert_close(kernels, actual, expected, (size, bias))


def check_hyper_connections_are_batch_invariant(kernels, dtype, sizes=((4, 160),)):
    for size in sizes:
        together = run_hyper_connections(kernels, dtype, size, slice(35))
        for rows in slice(34, 35), slice(29, 34):
            assert torch.equal(run_hyper_connections(kernels, dtype, size, rows), together[rows])


HYPER_CONNECTION_CHECKS = [
    check_hyper_connections_match_reference,
    check_hyper_connections_are_batch_invariant,
]
