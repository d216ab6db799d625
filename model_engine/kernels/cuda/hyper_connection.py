"""`CudaHyperConnections`, the GPU's back end for hyper-connections, and its three kernels.

`../hyper_connection_backend.py` specifies them. The projection has few outputs, so it is a split-K
matmul. Its tile and its splits are the same for every batch, and so are a row's bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_engine.kernels.cuda.launch import await_inputs, launch_options
from model_engine.kernels.hyper_connection_backend import StreamWeights

_TILE_ROWS = 32
_TILE_WARPS = 2  # each takes 16 rows, so more would only repeat their work
_SPLIT_INPUTS = 512
_STAGES = 4
_COLUMNS_PER_PROGRAM = 1024  # of each stream
_TILE_INPUTS = tl.constexpr(32)
# A split's partial sums are a product for each logit, then padding, and last the sum of squares.
_SUMS = tl.constexpr(32)


class CudaHyperConnections:
    """Hyper-connections in Triton. The coefficients are [rows, 1 + S, S]: post, and then comb."""

    def collapse(self, streams: Tensor, weights: StreamWeights) -> tuple[Tensor, Tensor]:
        weights.check_shapes(streams)
        num_rows, width = streams.shape
        num_streams = weights.num_streams
        hidden_size = width // num_streams
        num_splits = triton.cdiv(width, _SPLIT_INPUTS)
        partial_sums = streams.new_empty(num_rows, num_splits, _SUMS.value, dtype=torch.float32)
        _project_streams_kernel[triton.cdiv(num_rows, _TILE_ROWS), num_splits](
            streams,
            weights.projection,
            partial_sums,
            num_rows,
            WIDTH=width,
            LOGITS=len(weights.projection),
            ROWS=_TILE_ROWS,
            SPLIT_INPUTS=_SPLIT_INPUTS,
            # Three TF32 products on the tensor cores are within a few ULP of one in float32.
            PRECISION="ieee" if streams.dtype == torch.float32 else "tf32x3",
            num_warps=_TILE_WARPS,
            num_stages=_STAGES,
            **launch_options(),
        )
        out = streams.new_empty(num_rows, hidden_size)
        coefficients = partial_sums.new_empty(num_rows, 1 + num_streams, num_streams)
        _collapse_kernel[num_rows, triton.cdiv(hidden_size, _COLUMNS_PER_PROGRAM)](
            streams,
            partial_sums,
            weights.scales,
            weights.bias,
            out,
            None if weights.is_head else coefficients,
            NORM_EPSILON=weights.norm_epsilon,
            EPSILON=weights.epsilon,
            ITERATIONS=weights.sinkhorn_iterations,
            STREAMS=num_streams,
            PADDED_STREAMS=triton.next_power_of_2(num_streams),
            SPLITS=num_splits,
            PADDED_SPLITS=triton.next_power_of_2(num_splits),
            HIDDEN=hidden_size,
            COLUMNS=_COLUMNS_PER_PROGRAM,
            **launch_options(),
        )
        return out, coefficients

    def expand(self, output: Tensor, streams: Tensor, coefficients: Tensor) -> Tensor:
        num_rows, hidden_size = output.shape
        out = torch.empty_like(streams)
        _expand_kernel[num_rows, triton.cdiv(hidden_size, _COLUMNS_PER_PROGRAM)](
            output,
            streams,
            coefficients,
            out,
            STREAMS=coefficients.shape[2],
            PADDED_STREAMS=triton.next_power_of_2(coefficients.shape[2]),
            HIDDEN=hidden_size,
            COLUMNS=_COLUMNS_PER_PROGRAM,
            **launch_options(),
        )
        return out


@triton.jit(do_not_specialize=["num_rows"])
def _project_streams_kernel(
    streams: tl.tensor,
    projection: tl.tensor,
    partial_sums: tl.tensor,
    num_rows: tl.tensor,
    WIDTH: tl.constexpr,
    LOGITS: tl.constexpr,
    ROWS: tl.constexpr,
    SPLIT_INPUTS: tl.constexpr,
    PRECISION: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Computes one split's partial sums for a tile of rows."""
    await_inputs(USE_PDL)
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    split = tl.program_id(1)
    logits = tl.arange(0, _SUMS)
    products = tl.zeros((ROWS, _SUMS), tl.float32)
    squares = tl.zeros((ROWS, _TILE_INPUTS), tl.float32)
    for first in range(0, SPLIT_INPUTS, _TILE_INPUTS):
        inputs = split * SPLIT_INPUTS + first + tl.arange(0, _TILE_INPUTS)[None, :]
        left_mask = (rows < num_rows) & (inputs < WIDTH)
        left = tl.load(streams + rows * WIDTH + inputs, mask=left_mask, other=0.0).to(tl.float32)
        right_mask = (logits[:, None] < LOGITS) & (inputs < WIDTH)
        right = tl.load(projection + logits[:, None] * WIDTH + inputs, mask=right_mask, other=0.0)
        products = tl.dot(left, right.T, products, input_precision=PRECISION)
        squares = tl.fma(left, left, squares)
    sums = tl.where(logits[None, :] < _SUMS - 1, products, tl.sum(squares, axis=1, keep_dims=True))
    targets = partial_sums + (rows * tl.num_programs(1) + split) * _SUMS + logits[None, :]
    tl.store(targets, sums, mask=rows < num_rows)


@triton.jit
def _collapse_kernel(
    streams: tl.tensor,
    partial_sums: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    coefficients: tl.tensor,
    NORM_EPSILON: tl.constexpr,
    EPSILON: tl.constexpr,
    ITERATIONS: tl.constexpr,
    STREAMS: tl.constexpr,
    PADDED_STREAMS: tl.constexpr,
    SPLITS: tl.constexpr,
    PADDED_SPLITS: tl.constexpr,
    HIDDEN: tl.constexpr,
    COLUMNS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Collapses some columns of one row. The row's first program also writes its coefficients."""
    await_inputs(USE_PDL)
    row = tl.program_id(0).to(tl.int64)
    sources = tl.arange(0, PADDED_STREAMS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    in_streams = (sources < STREAMS) & (columns < HIDDEN)
    values = tl.load(streams + (row * STREAMS + sources) * HIDDEN + columns, in_streams, other=0.0)

    splits = tl.arange(0, PADDED_SPLITS)[:, None]
    indices = tl.arange(0, _SUMS)
    parts = partial_sums + (row * SPLITS + splits) * _SUMS + indices[None, :]
    sums = tl.sum(tl.load(parts, mask=splits < SPLITS, other=0.0), axis=0)
    squares = tl.sum(tl.where(indices == _SUMS - 1, sums, 0.0), axis=0)
    is_logit = indices < (STREAMS if coefficients is None else (2 + STREAMS) * STREAMS)
    logits = sums * tl.rsqrt(squares / (STREAMS * HIDDEN) + NORM_EPSILON)
    logits *= tl.load(scales + indices, mask=is_logit, other=0.0)
    logits += tl.load(bias + indices, mask=is_logit, other=0.0)

    pre = tl.sigmoid(_pick(logits, sources)) + EPSILON
    collapsed = tl.sum(pre * values.to(tl.float32), axis=0, keep_dims=True)
    tl.store(out + row * HIDDEN + columns, collapsed, mask=columns < HIDDEN)

    if coefficients is not None:  # noqa: SIM102 (only this test is made at compile time)
        if tl.program_id(1) == 0:
            post = coefficients + row * (1 + STREAMS) * STREAMS
            targets = tl.arange(0, PADDED_STREAMS)[None, :]
            gates = 2 * tl.sigmoid(_pick(logits, STREAMS + targets))
            tl.store(post + targets, gates, mask=targets < STREAMS)
            in_comb = (sources < STREAMS) & (targets < STREAMS)
            comb_logits = _pick(logits, (2 + sources) * STREAMS + targets)
            comb = _sinkhorn(comb_logits, in_comb, EPSILON, ITERATIONS)
            tl.store(post + (1 + sources) * STREAMS + targets, comb, mask=in_comb)


@triton.jit
def _pick(logits: tl.tensor, indices: tl.tensor) -> tl.tensor:
    """Returns `logits[indices]`, for a matrix of indices."""
    return tl.gather(logits, tl.ravel(indices), axis=0).reshape(indices.shape)


@triton.jit
def _sinkhorn(
    logits: tl.tensor, exists: tl.tensor, EPSILON: tl.constexpr, ITERATIONS: tl.constexpr
) -> tl.tensor:
    """Returns comb from its logits, with zeros for the padding."""
    highest = tl.max(tl.where(exists, logits, -float("inf")), axis=1, keep_dims=True)
    comb = tl.where(exists, tl.exp(logits - highest), 0.0)
    comb = tl.where(exists, _normalize(comb, exists, 1, 0.0) + EPSILON, 0.0)
    comb = _normalize(comb, exists, 0, EPSILON)
    for _ in range(ITERATIONS - 1):
        comb = _normalize(_normalize(comb, exists, 1, EPSILON), exists, 0, EPSILON)
    return comb


@triton.jit
def _normalize(
    matrix: tl.tensor, exists: tl.tensor, AXIS: tl.constexpr, EPSILON: tl.constexpr
) -> tl.tensor:
    return matrix / tl.where(exists, tl.sum(matrix, axis=AXIS, keep_dims=True) + EPSILON, 1.0)


@triton.jit
def _expand_kernel(
    block_output: tl.tensor,
    streams: tl.tensor,
    coefficients: tl.tensor,
    out: tl.tensor,
    STREAMS: tl.constexpr,
    PADDED_STREAMS: tl.constexpr,
    HIDDEN: tl.constexpr,
    COLUMNS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Computes some columns of all of one row's new streams."""
    await_inputs(USE_PDL)
    row = tl.program_id(0).to(tl.int64)
    targets = tl.arange(0, PADDED_STREAMS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_stream = targets < STREAMS
    in_row = columns < HIDDEN
    post = coefficients + row * (1 + STREAMS) * STREAMS + targets
    values = tl.load(block_output + row * HIDDEN + columns, mask=in_row)
    total = tl.load(post, mask=is_stream) * values.to(tl.float32)
    for source in tl.static_range(STREAMS):
        values = tl.load(streams + (row * STREAMS + source) * HIDDEN + columns, mask=in_row)
        comb = tl.load(post + (1 + source) * STREAMS, mask=is_stream)
        total = tl.fma(comb, values.to(tl.float32), total)
    tl.store(out + (row * STREAMS + targets) * HIDDEN + columns, total, mask=is_stream & in_row)
