"""`CpuKernels`, the CPU's implementation of the kernel interface.

`KernelBackend` in `kernels/interface.py` specifies each method. Here a method allocates its output,
and submits an *operation*: a function from a step's size to a kernel call. The call runs at once,
unless a forward pass is being recorded. An operation captures the addresses of activations, and
never their tensors, so that a recording can reuse their memory.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton.messages import SlidingWindow
from model_engine.kernels.activation import Activation, Gate
from model_engine.kernels.cpu import weights
from model_engine.kernels.cpu.attention import (
    AttentionArgs,
    choose_tokens_per_job,
    make_attention_call,
)
from model_engine.kernels.cpu.attention_metadata import CpuAttentionMetadata, StepSize, slab_offset
from model_engine.kernels.cpu.jobs import KernelCall, Program
from model_engine.kernels.cpu.kv_write import RotateAndStoreArgs, rotate_and_store
from model_engine.kernels.cpu.linear import make_linear_call
from model_engine.kernels.cpu.lora import make_lora_call
from model_engine.kernels.cpu.lora_bank import PackedLoras
from model_engine.kernels.cpu.memory import WeightArena
from model_engine.kernels.cpu.moe import make_experts_call
from model_engine.kernels.cpu.moe_routing import CpuMoeRouting
from model_engine.kernels.cpu.recording import ACTIVE_RECORDING, check_range
from model_engine.kernels.cpu.replay import Replayer
from model_engine.kernels.cpu.rowwise import (
    AddArgs,
    EmbedArgs,
    LayerNormArgs,
    MergeEmbedsArgs,
    RmsNormArgs,
    add,
    embed,
    layer_norm,
    make_rowwise_operation,
    merge_embeds,
    rms_norm,
)
from model_engine.kernels.cpu.thread_pool import ThreadPool
from model_engine.kernels.cpu.weights import PackedExperts, PackedMatrix
from model_engine.kernels.interface import (
    INPUTS_EMBEDS_ID,
    ForwardFn,
    HeadNorms,
    LoraCapacity,
    MoeRouterConfig,
    Span,
)
from model_engine.quantization.scaled_weight import Weight

_NO_WINDOW = SlidingWindow(1 << 40)


class CpuKernels:
    """The CPU kernel back end. Activations are float32, however weights and KV are stored."""

    device = torch.device("cpu")
    activation_dtype = torch.float32
    batch_invariant = True

    def __init__(self, dtype: torch.dtype, threads: int) -> None:
        self._dtype = dtype
        self._thread_pool = ThreadPool(threads)
        self._arena = WeightArena()

    def replayer(self, forward: ForwardFn, tokens_per_block: int, hidden_size: int) -> Replayer:
        return Replayer(forward, tokens_per_block, hidden_size, self._thread_pool)

    def pack(
        self,
        weight: Weight,
        bias: Tensor | None = None,
        gate: Gate = Gate.NONE,
        activation: Activation = Activation.NONE,
    ) -> PackedMatrix:
        return weights.pack(weight, bias, gate, activation, dtype=self._dtype, arena=self._arena)

    def pack_experts(self, weights: Iterable[Weight], gate: Gate = Gate.NONE) -> PackedExperts:
        return PackedExperts([self.pack(weight, gate=gate) for weight in weights])

    def build_attn_metadata(
        self, spans: Sequence[Span], tokens_per_block: int
    ) -> CpuAttentionMetadata:
        attn_metadata = CpuAttentionMetadata(sum(span.length for span in spans), tokens_per_block)
        attn_metadata.fill(spans)
        return attn_metadata

    def embed(self, token_ids: Tensor, table: PackedMatrix) -> Tensor:
        if recording := ACTIVE_RECORDING.get():
            recording.watch_indices(token_ids, range(INPUTS_EMBEDS_ID, table.outputs))
        else:
            check_range(token_ids.numpy(), range(INPUTS_EMBEDS_ID, table.outputs))
        out = _empty(len(token_ids), table.inputs)
        args = EmbedArgs(
            num_rows=len(out),
            token_ids=_address(token_ids, torch.int64),
            table=table.numbers.data_ptr(),
            panels=table.panels.ctypes.data,
            segments=table.segments.ctypes.data,
            scales=table.scales_address,
            num_groups=table.num_groups,
            group_size=table.group_size,
            out=_address(out),
            width=table.inputs,
        )
        self._submit_rowwise(embed, args, table.numbers.dtype)
        return out

    def merge_inputs_embeds(
        self, x: Tensor, scale: float, token_ids: Tensor, inputs_embeds: Tensor
    ) -> Tensor:
        args = MergeEmbedsArgs(
            num_rows=len(x),
            token_ids=_address(token_ids, torch.int64),
            inputs_embeds=_address(inputs_embeds),
            x=_address(x),
            width=x.shape[1],
            scale=scale,
        )
        self._submit_rowwise(merge_embeds, args)
        return x

    def new_lora_bank(
        self, capacity: LoraCapacity, inputs: int, outputs: Sequence[int]
    ) -> PackedLoras:
        return PackedLoras(capacity, inputs, outputs, self._dtype)

    def linear(
        self,
        x: Tensor,
        matrix: PackedMatrix,
        residual: Tensor | None = None,
        loras: tuple[PackedLoras, CpuAttentionMetadata] | None = None,
    ) -> Tensor:
        out = _empty(len(x), matrix.outputs)
        x_ptr = _address(x)
        residual_ptr = _optional_address(residual)
        out_ptr = _address(out)

        def matmul(step_size: StepSize) -> KernelCall:
            return make_linear_call(step_size.num_rows, matrix, x_ptr, out_ptr, residual_ptr)

        if loras is None:
            self._submit(matmul, StepSize(len(x)))
            return out
        bank, attn_metadata = loras
        deltas = _empty(len(x), sum(bank.outputs))
        deltas_ptr = _address(deltas)
        lora_slots_ptr = attn_metadata.lora_slots.ctypes.data

        def compute_deltas(step_size: StepSize) -> KernelCall | None:
            if not step_size.has_loras:
                return None
            return make_lora_call(step_size.num_tiles, x_ptr, deltas_ptr, bank, attn_metadata)

        def matmul_with_deltas(step_size: StepSize) -> KernelCall:
            if not step_size.has_loras:
                return matmul(step_size)
            return make_linear_call(
                step_size.num_rows,
                matrix,
                x=x_ptr,
                out=out_ptr,
                residual=residual_ptr,
                lora_deltas=deltas_ptr,
                lora_slots=lora_slots_ptr,
            )

        self._submit(compute_deltas, attn_metadata.step_size)
        self._submit(matmul_with_deltas, attn_metadata.step_size)
        return out

    def fused_moe(
        self,
        x: Tensor,
        logits: Tensor,
        router_config: MoeRouterConfig,
        inner: PackedExperts,
        outer: PackedExperts,
        residual: Tensor | None,
    ) -> Tensor:
        num_rows, width = x.shape
        top_k = router_config.top_k
        routing = CpuMoeRouting(num_rows, logits.shape[1], router_config)
        hidden = _empty(num_rows * top_k, inner.first.outputs)
        expert_outputs = _empty(num_rows * top_k, outer.first.outputs)
        out = _empty(num_rows, width)
        x_ptr = _address(x)
        logits_ptr = _address(logits)
        hidden_ptr = _address(hidden)
        expert_outputs_ptr = _address(expert_outputs)
        out_ptr = _address(out)
        residual_ptr = _optional_address(residual)

        def choose_experts(size: StepSize) -> KernelCall:
            return routing.make_top_k_call(size.num_rows, logits_ptr)

        def sort_by_expert(size: StepSize) -> KernelCall:
            return routing.make_sort_call(size.num_rows)

        def gate_up_proj(size: StepSize) -> KernelCall:
            return make_experts_call(
                size.num_rows, inner, routing, x=x_ptr, pairs_per_row=top_k, out=hidden_ptr
            )

        def down_proj(size: StepSize) -> KernelCall:
            return make_experts_call(
                size.num_rows, outer, routing, x=hidden_ptr, pairs_per_row=1, out=expert_outputs_ptr
            )

        def combine(size: StepSize) -> KernelCall:
            return routing.make_combine_call(
                size.num_rows, expert_outputs_ptr, residual=residual_ptr, out=out_ptr, width=width
            )

        for operation in (choose_experts, sort_by_expert, gate_up_proj, down_proj, combine):
            self._submit(operation, StepSize(num_rows))
        return out

    def rms_norm(
        self, x: Tensor, weight: Tensor, epsilon: float, residual: Tensor | None = None
    ) -> Tensor:
        out = _empty(*x.shape)
        args = RmsNormArgs(
            num_rows=len(x),
            x=_address(x),
            weight=_address(weight),
            residual=_optional_address(residual),
            has_residual=residual is not None,
            out=_address(out),
            width=x.shape[1],
            epsilon=epsilon,
        )
        self._submit_rowwise(rms_norm, args)
        return out

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
        out = _empty(*x.shape)
        args = LayerNormArgs(
            num_rows=len(x),
            x=_address(x),
            weight=_address(weight),
            bias=_address(bias),
            out=_address(out),
            width=x.shape[1],
            epsilon=epsilon,
        )
        self._submit_rowwise(layer_norm, args)
        return out

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        if x.shape != y.shape:
            raise ValueError("a CPU kernel adds only tensors of one shape")
        out = _empty(*x.shape)
        width = x.shape[1:].numel()
        args = AddArgs(len(x), x=_address(x), y=_address(y), out=_address(out), width=width)
        self._submit_rowwise(add, args)
        return out

    def rotate_and_store(
        self,
        qkv: Tensor,
        cos_sin: Tensor | None,
        cache: Tensor,
        attn_metadata: CpuAttentionMetadata,
        norms: HeadNorms | None = None,
    ) -> None:
        _, _, num_kv_heads, block_size, head_size = cache.shape
        args = RotateAndStoreArgs(
            num_rows=attn_metadata.step_size.num_rows,
            qkv=_address(qkv),
            cos_sin=_optional_address(cos_sin),
            has_rope=cos_sin is not None,
            cache=_address(cache, cache.dtype),
            slots=attn_metadata.slots.ctypes.data,
            num_query_heads=qkv.shape[1] - 2 * num_kv_heads,
            num_kv_heads=num_kv_heads,
            block_size=block_size,
            head_size=head_size,
            has_norms=norms is not None,
            query_norm=_address(norms.query_weight) if norms else 0,
            key_norm=_address(norms.key_weight) if norms else 0,
            epsilon=norms.epsilon if norms else 0.0,
        )
        self._submit_rowwise(rotate_and_store, args, cache.dtype)
        if recording := ACTIVE_RECORDING.get():
            recording.num_operations_for_kv = len(recording.operations)

    def attend(
        self,
        qkv: Tensor,
        cache: Tensor,
        attn_metadata: CpuAttentionMetadata,
        window: SlidingWindow | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        query_heads = qkv.shape[1] - 2 * cache.shape[2]
        window = window or _NO_WINDOW
        return self._attend(
            qkv, query_heads, cache, attn_metadata, sees_encoded=False, window=window, bias=bias
        )

    def attend_encoded(
        self,
        qkv: Tensor,
        query_heads: int,
        cache: Tensor,
        attn_metadata: CpuAttentionMetadata,
        bias: Tensor | None = None,
    ) -> Tensor:
        return self._attend(
            qkv, query_heads, cache, attn_metadata, sees_encoded=True, window=_NO_WINDOW, bias=bias
        )

    def run_eager(self, function: Callable[[Tensor], Tensor], x: Tensor, width: int) -> Tensor:
        recording = ACTIVE_RECORDING.get()
        return recording.add_eager_call(function, x, width) if recording else function(x)

    def slab_order(self, tokens_per_block: int, head_size: int) -> np.ndarray:
        token, element = np.ogrid[:tokens_per_block, :head_size]
        key_offsets = slab_offset(element, token, head_size, tokens_per_block)
        value_offsets = slab_offset(token, element, tokens_per_block, head_size)
        return np.stack([key_offsets, value_offsets])

    def _attend(
        self,
        qkv: Tensor,
        num_query_heads: int,
        cache: Tensor,
        attn_metadata: CpuAttentionMetadata,
        sees_encoded: bool,
        window: SlidingWindow,
        bias: Tensor | None,
    ) -> Tensor:
        _, _, num_kv_heads, block_size, head_size = cache.shape
        out = _empty(len(qkv), num_query_heads * head_size)
        make_args = partial(
            AttentionArgs,
            qkv=_address(qkv),
            cache=_address(cache, cache.dtype),
            out=_address(out),
            tiles=attn_metadata.tiles.ctypes.data,
            tokens_per_job=choose_tokens_per_job(num_query_heads // num_kv_heads, sees_encoded),
            num_qkv_heads=qkv.shape[1],
            num_query_heads=num_query_heads,
            num_kv_heads=num_kv_heads,
            block_size=block_size,
            head_size=head_size,
            sees_encoded=sees_encoded,
            window_size=window.size,
            num_sinks=window.num_sinks,
            bias=_optional_address(bias),
            bias_width=0 if bias is None else bias.shape[1],
        )

        def operation(step_size: StepSize) -> KernelCall:
            args = make_args(num_tiles=step_size.num_tiles)
            return make_attention_call(args, step_size.max_context_len, cache.dtype)

        self._submit(operation, attn_metadata.step_size)
        return out

    def _submit(
        self, operation: Callable[[StepSize], KernelCall | None], full_size: StepSize
    ) -> None:
        """Adds the operation to the active recording, or else runs it now.

        `full_size` is the size to run it at, which covers all rows of its tensors.
        """
        if recording := ACTIVE_RECORDING.get():
            recording.operations.append(operation)
        elif call := operation(full_size):
            self._thread_pool.run(Program([call]))

    def _submit_rowwise(
        self, kernel: Any, args: Any, stored_dtype: torch.dtype | None = None
    ) -> None:
        self._submit(make_rowwise_operation(kernel, args, stored_dtype), StepSize(args.num_rows))


def _empty(*shape: int) -> Tensor:
    """Allocates a float32 activation, from the active recording's pool if there is one."""
    if recording := ACTIVE_RECORDING.get():
        return recording.activations.empty(*shape)
    return torch.empty(shape, dtype=torch.float32)


def _address(tensor: Tensor, dtype: torch.dtype = torch.float32) -> int:
    """Returns a tensor's address, and refuses a tensor that a kernel would misread."""
    if tensor.dtype != dtype or not tensor.is_contiguous():
        raise ValueError(f"a CPU kernel needs a contiguous tensor of {dtype}")
    return tensor.data_ptr()


def _optional_address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else _address(tensor)
