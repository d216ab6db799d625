"""Random inputs for one kernel at a model's shapes, which the tuner and the kernel benchmark share."""

from collections.abc import Callable, Sequence
from itertools import cycle
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from model_engine.config.model_spec import ModelSpec
from model_engine.kernels.activation import Gate
from model_engine.kernels.cuda.backend import CudaKernels
from model_engine.kernels.cuda.tile_table import TileTable, attention_key, matmul_key
from model_engine.kernels.cuda.tiles import AttentionTile, RowRange
from model_engine.kernels.interface import KernelBackend, Span
from model_engine.kernels.reference import DenseMatrix, ReferenceKernels
from model_engine.quantization.scaled_weight import FP8, Weight, quantize

DTYPE = torch.bfloat16
TOKENS_PER_BLOCK = 16
_CYCLED_BYTES = 256 << 20  # of weights: several times any card's L2 cache
_MOST_COPIES = 16

Storage = Literal["bfloat16", "fp8-channel", "fp8-block"]


class Product(NamedTuple):
    """A dense matrix as the decoder uses it."""

    name: str
    outputs: int
    inputs: int
    storage: Storage
    gate: Gate = Gate.NONE
    has_residual: bool = False

    @property
    def group(self) -> int:
        """How many inputs share a scale, or 0 if there are no scales."""
        return {"bfloat16": 0, "fp8-channel": self.inputs, "fp8-block": 128}[self.storage]


def products_of(spec: ModelSpec, storage: Storage) -> list[Product]:
    """The decoder's dense products. FP8 checkpoints keep the head in 16 bits."""
    hidden = spec.hidden_size
    products = [
        Product("gate-up", 2 * spec.intermediate_size, hidden, storage, gate=Gate.SILU),
        Product("down", hidden, spec.intermediate_size, storage, has_residual=True),
        Product("qkv", (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_size, hidden, storage),
        Product("output", hidden, spec.num_heads * spec.head_size, storage, has_residual=True),
    ]
    if storage == "bfloat16":
        products.append(Product("head", spec.vocab_size, hidden, storage))
    return products


class ProductCase:
    """A product's weight, and `max_rows` rows to multiply by it."""

    def __init__(self, product: Product, max_rows: int, device: torch.device) -> None:
        torch.manual_seed(0)
        self.product = product
        self.device = device
        weight = _uneven(product.outputs, product.inputs, device) * product.inputs**-0.5
        self._weight: Weight = quantize(weight, FP8, product.group) if product.group else weight
        self.matrix = self.kernels().pack(self._weight, gate=product.gate)
        self.key = matmul_key(DTYPE, self.matrix)
        self._x = _uneven(max_rows, product.inputs, device)
        self._residual = None
        if product.has_residual:
            self._residual = torch.randn(max_rows, product.outputs, dtype=DTYPE, device=device)
        num_copies = min(-(-_CYCLED_BYTES // self.matrix.weight.nbytes), _MOST_COPIES)
        self._copies = [
            self.matrix._replace(weight=self.matrix.weight.clone()) for _ in range(num_copies)
        ]

    def kernels(self, ranges: list[RowRange] | None = None) -> CudaKernels:
        """A deterministic back end, with these tiles or else the card's."""
        table = TileTable(matmul={self.key: ranges}) if ranges else None
        return CudaKernels(DTYPE, self.device, deterministic=True, table=table)

    def library(self) -> CudaKernels:
        """Leaves every product to cuBLAS. The gate and the residual are then separate kernels."""
        unused_tile = self.kernels().matmul_ranges(self.matrix)[0].tile
        table = TileTable(matmul={self.key: [RowRange(None, unused_tile, str(torch.__version__))]})
        return CudaKernels(DTYPE, self.device, deterministic=False, table=table)

    def compute(
        self, kernels: CudaKernels, rows: slice, matrix: DenseMatrix | None = None
    ) -> Tensor:
        residual = None if self._residual is None else self._residual[rows]
        return kernels.linear(self._x[rows], matrix or self.matrix, residual)

    def expected(self, rows: slice) -> Tensor:
        plain = ReferenceKernels(torch.float32, self.device)
        residual = None if self._residual is None else self._residual[rows]
        return plain.linear(
            self._x[rows].float(), plain.pack(self._weight, gate=self.product.gate), residual
        )

    def operation(self, kernels: CudaKernels, rows: int) -> Callable[[], Tensor]:
        """The product, to be timed. Each call takes another copy of the weight, so that it is not in L2."""
        copies = cycle(self._copies)
        return lambda: self.compute(kernels, slice(rows), next(copies))


class AttentionCase:
    """Sequences of one length, whose blocks are scattered over the cache. Their queries are alike."""

    def __init__(
        self,
        spec: ModelSpec,
        kv_dtype: torch.dtype,
        num_sequences: int,
        length: int,
        device: torch.device,
    ) -> None:
        torch.manual_seed(0)
        self.device = device
        self.length = length
        self.query_heads = spec.num_heads
        num_blocks = num_sequences * -(-length // TOKENS_PER_BLOCK)
        self.block_tables: list[list[int]] = (
            torch.randperm(num_blocks).view(num_sequences, -1).tolist()
        )
        block_shape = 2, spec.num_kv_heads, TOKENS_PER_BLOCK, spec.head_size
        self.cache = torch.randn(num_blocks, *block_shape, dtype=DTYPE, device=device).to(kv_dtype)
        heads = spec.num_heads + 2 * spec.num_kv_heads
        self._qkv = torch.randn(length, heads, spec.head_size, dtype=DTYPE, device=device)

    def key(self, deterministic: bool) -> str:
        _, _, kv_heads, _, head_size = self.cache.shape
        return attention_key(
            DTYPE, self.cache.dtype, head_size, self.query_heads // kv_heads, deterministic
        )

    def kernels(self, tile: AttentionTile | None = None) -> CudaKernels:
        """A deterministic back end, with this tile or else the card's."""
        table = TileTable(attention={self.key(deterministic=True): tile}) if tile else None
        return CudaKernels(DTYPE, self.device, deterministic=True, table=table)

    def span(self, start: int, end: int, sequence: int = 0) -> Span:
        return Span(start, end - start, self.block_tables[sequence])

    def whole_step(self, decodes: bool) -> list[Span]:
        """Each sequence's last row, or all its rows."""
        start = self.length - 1 if decodes else 0
        return [
            self.span(start, self.length, sequence) for sequence in range(len(self.block_tables))
        ]

    def qkv(self, spans: Sequence[Span]) -> Tensor:
        return torch.cat([self._qkv[span.start : span.start + span.length] for span in spans])

    def operation(self, kernels: KernelBackend, spans: Sequence[Span]) -> Callable[[], Tensor]:
        qkv = self.qkv(spans)
        attn_metadata = kernels.build_attn_metadata(spans, TOKENS_PER_BLOCK)
        return lambda: kernels.attend(qkv, self.cache, attn_metadata)


def is_near(actual: Tensor, expected: Tensor, in_fp8: bool = False) -> bool:
    """Whether every row's relative error is small. Rounding to bfloat16 gives 0.002, and FP8 inputs up to 0.05."""
    errors = (actual.float() - expected.float()).norm(dim=1)
    return bool((errors < (0.1 if in_fp8 else 0.02) * expected.float().norm(dim=1)).all())


def _uneven(rows: int, inputs: int, device: torch.device) -> Tensor:
    """A random matrix. Sizes differ by row and by group of 128 inputs, so that a misplaced FP8 scale shows."""
    sizes = 0.25 + torch.rand(rows, -(-inputs // 128), dtype=DTYPE, device=device)
    sizes *= 0.5 + torch.rand(rows, 1, dtype=DTYPE, device=device)
    return (
        torch.randn(rows, inputs, dtype=DTYPE, device=device)
        * sizes.repeat_interleave(128, dim=1)[:, :inputs]
    )
