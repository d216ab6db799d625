"""The benchmark rows that time latent attention and the indexer, at released models' shapes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.gpu.figures import Figure
from benchmarks.gpu.kernel_cases import DTYPE, is_near
from benchmarks.gpu.limits import device_seconds
from benchmarks.gpu.workloads import TINY, BenchmarkSize
from model_engine.kernels.attention_backend import Span
from model_engine.kernels.cuda.backend import CudaKernels
from model_engine.kernels.interface import Kernels, as_kernels
from model_engine.kernels.latent_backend import LatentCache, LatentKeys
from model_engine.kernels.reference import ReferenceKernels

_GPU = torch.device("cuda", 0)
_TOKENS_PER_BLOCK = 128
_LONG_CONTEXT = 131072
_LONG_PREFILL_ROWS = 512
# These are the sizes of a key and of a value, in DeepSeek V3's expanded form.
_EXPANDED_KEY_SIZE = 192
_EXPANDED_VALUE_SIZE = 128


class LatentLayerShape(NamedTuple):
    """One rank's part of a layer. With a `window`, that is a second cache beside the main one."""

    heads: int
    size: int = 576
    value_size: int = 512
    top_k: int = 0  # 0 for no indexer
    window: int = 0
    tokens_per_entry: int = 1
    index_heads: int = 64
    index_size: int = 128


_RELEASED_LAYERS = {
    "DeepSeek V3": LatentLayerShape(128),
    "DeepSeek V3 on 8 ranks": LatentLayerShape(16),
    "DeepSeek V3.2": LatentLayerShape(128, top_k=2048),
    "DeepSeek V4": LatentLayerShape(64, size=512, top_k=512, window=128, tokens_per_entry=4),
}
_TINY_LAYERS = {
    "a tiny dense model": LatentLayerShape(4, 40, 32),
    "a tiny sparse model": LatentLayerShape(4, 32, 32, 4, 8, 2, index_heads=4, index_size=16),
}


class LatentCase:
    """Random sequences of one length in scattered blocks, of which a step has the last rows.

    The indexer's inputs are whole numbers, so that every back end selects the same entries.
    """

    def __init__(
        self, shape: LatentLayerShape, num_sequences: int, length: int, num_rows: int
    ) -> None:
        torch.manual_seed(0)
        self.shape = shape
        num_blocks = num_sequences * -(-length // _TOKENS_PER_BLOCK)
        tables = torch.randperm(num_blocks).view(num_sequences, -1).tolist()
        self.spans = [Span(length - num_rows, num_rows, table) for table in tables]
        randn = partial(torch.randn, dtype=DTYPE, device=_GPU)
        entries = num_blocks, 1, 1, _TOKENS_PER_BLOCK // shape.tokens_per_entry
        self.blocks = randn(*entries, shape.size)
        self._index_blocks = randn(*entries, shape.index_size).round()
        self._window_blocks = randn(num_blocks, 1, 1, _TOKENS_PER_BLOCK, shape.size)
        total_rows = num_sequences * num_rows
        self._queries = randn(total_rows, shape.heads, shape.size)
        self._index_queries = randn(total_rows, shape.index_heads, shape.index_size).round()
        self._head_weights = randn(total_rows, shape.index_heads).round()

    def operations(self, kernels: Kernels, spans: list[Span]) -> dict[str, Callable[[], Tensor]]:
        """Returns the calls to time, by name. `spans` must end with the step's last row."""
        shape = self.shape
        rows = slice(-sum(span.length for span in spans), None)
        attn_metadata = kernels.attention.build_metadata(spans, _TOKENS_PER_BLOCK)
        cache = LatentCache(self.blocks, attn_metadata, shape.tokens_per_entry)
        operations: dict[str, Callable[[], Tensor]] = {}
        keys = [LatentKeys(cache)]
        if shape.top_k:
            operations["The indexer"] = partial(
                kernels.latent.select_top_k,
                self._index_queries[rows],
                self._head_weights[rows],
                cache._replace(blocks=self._index_blocks),
                shape.top_k,
            )
            keys = [LatentKeys(cache, selected=operations["The indexer"]())]
        if shape.window:
            window_cache = LatentCache(self._window_blocks, attn_metadata)
            keys.insert(0, LatentKeys(window_cache, shape.window))
        operations["Attention"] = partial(
            kernels.latent.attend, self._queries[rows], keys, shape.value_size, shape.size**-0.5
        )
        return operations

    def expected_last_row(self) -> Tensor:
        """Returns PyTorch's result for the step's last row, as [heads, value size]."""
        span = self.spans[-1]
        last_row = span._replace(start=span.start + span.length - 1, length=1)
        reference = as_kernels(ReferenceKernels(DTYPE, _GPU))
        return self.operations(reference, [last_row])["Attention"]()[0]


def measure_latent(size: BenchmarkSize) -> Iterator[Figure]:
    """Times each layer at the usual steps, and at a long context.

    A dense decode is also given as a rate of memory. A released model's whole dense prefill is
    compared with PyTorch's attention over expanded heads, which has 3.4 times fewer FLOPs.
    """
    kernels = as_kernels(CudaKernels(DTYPE, _GPU, deterministic=True))
    steps = [
        (step.name, step.batch, step.prompt_tokens, 1 if step.decodes else step.prompt_tokens)
        for step in size.step_workloads
    ]
    if size != TINY:
        steps += [
            (f"{rows} rows at {_LONG_CONTEXT:,} tokens", 1, _LONG_CONTEXT, rows)
            for rows in (1, _LONG_PREFILL_ROWS)
        ]
    for model, shape in (_TINY_LAYERS if size == TINY else _RELEASED_LAYERS).items():
        for step_name, num_sequences, length, num_rows in steps:
            case = LatentCase(shape, num_sequences, length, num_rows)
            operations = case.operations(kernels, case.spans)
            if not is_near(operations["Attention"]()[-1], case.expected_last_row()):
                raise RuntimeError(f"{model}, {step_name}: the result differs from PyTorch's")
            for name, operation in operations.items():
                measure = f"{name} of {model}, {step_name}"
                seconds = device_seconds(operation)
                yield Figure(measure, 1e6 * seconds, "µs")
                if shape.top_k:
                    continue
                if num_rows == 1:
                    num_bytes = num_sequences * length * shape.size * DTYPE.itemsize
                    yield Figure(measure, num_bytes / seconds / 1e9, "GB/s of cache")
                elif num_rows == length and size != TINY:
                    expanded = _expanded_attention(num_sequences, shape.heads, length)
                    ratio = device_seconds(expanded) / seconds
                    yield Figure(measure, ratio, "times as fast as PyTorch's expanded form")


def _expanded_attention(num_sequences: int, heads: int, length: int) -> Callable[[], Tensor]:
    """Returns a call of PyTorch's SDPA over random keys and values of each head's own."""
    randn = partial(torch.randn, num_sequences, heads, length, dtype=DTYPE, device=_GPU)
    inputs = randn(_EXPANDED_KEY_SIZE), randn(_EXPANDED_KEY_SIZE), randn(_EXPANDED_VALUE_SIZE)
    return partial(functional.scaled_dot_product_attention, *inputs, is_causal=True)
