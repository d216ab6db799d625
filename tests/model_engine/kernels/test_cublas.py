"""Which row counts reach cuBLAS. PyTorch's CPU matmul stands in for it."""

import pytest
import torch
from torch.nn import functional

from model_engine.kernels.cuda import cublas
from model_engine.kernels.cuda.cublas import Cublas, padded_rows

LADDER = [1, 2, 4, 8, *range(16, 128, 16), *range(128, 1024, 64), *range(1024, 2049, 128)]
WEIGHT = torch.arange(12.0).view(3, 4)


@pytest.fixture
def rows_seen(monkeypatch):
    seen = []
    linear = functional.linear

    def recording_linear(x, *rest):
        seen.append(len(x))
        return linear(x, *rest)

    monkeypatch.setattr(functional, "linear", recording_linear)
    return seen


def test_rows_are_rounded_up_to_the_next_size():
    for rows in range(1, 2049):
        assert padded_rows(rows) == min(size for size in LADDER if size >= rows)


@pytest.mark.parametrize("rows", [0, 1, 3, 16, 130])
def test_padding_does_not_show_in_the_result(rows):
    x = torch.arange(rows * 4.0).view(rows, 4)
    bias = torch.tensor([1.0, 2.0, 3.0])
    output = Cublas().linear(x, WEIGHT, bias)
    assert output.is_contiguous()
    assert torch.equal(output, x @ WEIGHT.T + bias)


def test_each_smaller_size_runs_once_for_each_kind_of_matmul(rows_seen):
    library = Cublas()
    for rows in (20, 1100):
        library.linear(torch.ones(rows, 4), WEIGHT, None)
    assert rows_seen == [size for size in LADDER if size <= 1152]

    rows_seen.clear()
    library.linear(torch.ones(70, 4), WEIGHT + 1, None)
    assert rows_seen == [80]

    rows_seen.clear()
    library.linear(torch.ones(3, 4), WEIGHT[:2], None)
    library.linear(torch.ones(3, 4), WEIGHT, torch.ones(3))
    assert rows_seen == [1, 2, 4, 1, 2, 4]


def test_a_graph_captures_only_the_matmul_that_was_asked_for(rows_seen, monkeypatch):
    library = Cublas()
    with monkeypatch.context() as capture:
        capture.setattr(cublas, "_is_capturing", lambda x: True)
        library.linear(torch.ones(8, 4), WEIGHT, None)
    library.linear(torch.ones(8, 4), WEIGHT, None)
    assert rows_seen == [8, 1, 2, 4, 8]
