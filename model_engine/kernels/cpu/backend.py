"""The CPU kernels behind the Kernels interface. Weights and KV have the model's dtype; activations are float32."""

from collections.abc import Sequence
from typing import NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from model_engine.kernels.cpu import attention, linear, rowwise
from model_engine.kernels.cpu.tile import LANES
from model_engine.kernels.interface import Span
from model_engine.kernels.tiling import tile_spans

_STORED_AS = {torch.float32: torch.float32, torch.bfloat16: torch.uint16, torch.float16: torch.int16}
_NO_BIAS = np.empty(0, np.float32)
_NO_RESIDUAL = np.empty((0, 0), np.float32)


class PackedMatrix(NamedTuple):
    panels: Tensor  # [outputs / LANES, inputs, LANES], so that a tile reads its weights in one sweep
    stored: np.ndarray  # the same memory, for Numba
    bias: np.ndarray
    outputs: int
    gated: bool


class Paging(NamedTuple):
    slots: np.ndarray  # for each row: block, and slot in that block
    jobs: np.ndarray  # see attention.attend
    blocks: np.ndarray  # the block tables, end to end


class CpuKernels:
    device = torch.device("cpu")
    activation_dtype = torch.float32
    batch_invariant = True

    def __init__(self, dtype: torch.dtype, threads: int) -> None:
        self._dtype = dtype
        self._threads = min(threads, numba.config.NUMBA_NUM_THREADS)

    def pack(self, weight: Tensor, bias: Tensor | None = None, gated: bool = False) -> PackedMatrix:
        outputs, inputs = weight.shape
        padded = functional.pad(weight, (0, 0, 0, -outputs % LANES)) if outputs % LANES else weight
        panels = torch.empty(len(padded) // LANES, inputs, LANES, dtype=self._dtype)
        panels.copy_(padded.view(-1, LANES, inputs).transpose(1, 2))
        float_bias = _NO_BIAS if bias is None else bias.to(self._dtype).float().numpy().copy()
        return PackedMatrix(panels, _stored(panels), float_bias, outputs, gated)

    def plan_paging(self, spans: Sequence[Span], tokens_per_block: int) -> Paging:
        numba.set_num_threads(self._threads)  # Numba keeps this for each thread, and here a step's thread is known
        jobs, slots, blocks = tile_spans(spans, tokens_per_block, attention.TOKENS_PER_JOB)
        jobs.sort(key=lambda job: job.first_position + job.num_rows, reverse=True)
        return Paging(*(np.array(values, np.int64) for values in (slots, jobs, blocks)))

    def embed(self, token_ids: Tensor, table: PackedMatrix) -> Tensor:
        return table.panels[token_ids // LANES, :, token_ids % LANES].float().contiguous()

    def linear(self, x: Tensor, matrix: PackedMatrix, residual: Tensor | None = None) -> Tensor:
        out = np.empty((x.shape[0], len(matrix.stored) * LANES), np.float32)
        addend = _NO_RESIDUAL if residual is None else residual.numpy()
        linear.linear(x.numpy(), matrix.stored, matrix.bias, addend, out, self._threads)
        product = torch.from_numpy(np.ascontiguousarray(out[:, : matrix.outputs]))
        return self._silu_gate(product) if matrix.gated else product

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        out = np.empty(x.shape, np.float32)
        rowwise.rms_norm(x.numpy(), weight.numpy(), epsilon, out)
        return torch.from_numpy(out)

    def _silu_gate(self, x: Tensor) -> Tensor:
        rows, width = x.shape
        out = np.empty((rows, width // 2), np.float32)
        rowwise.silu_gate(x.numpy(), out)
        return torch.from_numpy(out)

    def rotate_and_store(self, qkv: Tensor, cos_sin: Tensor, cache: Tensor, paging: Paging) -> None:
        rowwise.rotate(qkv.numpy(), qkv.shape[1] - cache.shape[2], cos_sin.numpy())
        attention.write_kv(qkv.numpy(), _stored(cache), paging.slots)

    def attend(self, qkv: Tensor, cache: Tensor, paging: Paging) -> Tensor:
        rows, heads, head_size = qkv.shape
        out = np.empty((rows, heads - 2 * cache.shape[2], head_size), np.float32)
        attention.attend(qkv.numpy(), _stored(cache), paging.jobs, paging.blocks, out, self._threads)
        return torch.from_numpy(out.reshape(rows, -1))


def _stored(tensor: Tensor) -> np.ndarray:
    return tensor.view(_STORED_AS[tensor.dtype]).numpy()
