"""The CPU kernels behind the Kernels interface. Activations are float32, however weights and KV are stored."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from baton.messages import SlidingWindow
from model_engine.kernels.activation import Activation, Gate
from model_engine.kernels.cpu import weights
from model_engine.kernels.cpu.attention import AttentionArgs, make_attention_call, tokens_per_job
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
    make_rowwise_call,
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
    RouterConfig,
    Span,
)
from model_engine.quantization.scaled_weight import Weight

_NO_WINDOW = SlidingWindow(1 << 40)


class CpuKernels:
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
        return weights.pack(weight, bias, gate, activation, self._dtype, self._arena)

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
        width = table.inputs
        pieces = (table.panels.ctypes.data, table.segments.ctypes.data)
        out = _empty(len(token_ids), width)
        numbers = table.numbers
        scales = (*table.scaling, table.group)
        arguments = (
            _address(token_ids, torch.int64),
            numbers.data_ptr(),
            *pieces,
            *scales,
            _address(out),
            width,
        )
        self._submit(
            lambda step_size: make_rowwise_call(
                embed, EmbedArgs(step_size.rows, *arguments), numbers.dtype
            ),
            StepSize(len(out)),
        )
        return out

    def merge_inputs_embeds(
        self, x: Tensor, scale: float, token_ids: Tensor, inputs_embeds: Tensor
    ) -> Tensor:
        arguments = (
            _address(token_ids, torch.int64),
            _address(inputs_embeds),
            _address(x),
            x.shape[1],
            scale,
        )
        self._submit(
            lambda step_size: make_rowwise_call(
                merge_embeds, MergeEmbedsArgs(step_size.rows, *arguments)
            ),
            StepSize(len(x)),
        )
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
        places = _address(x), 0 if residual is None else _address(residual), _address(out)
        if loras is None:
            self._submit(
                lambda step_size: make_linear_call(step_size.rows, *places, matrix),
                StepSize(len(x)),
            )
            return out
        bank, attn_metadata = loras
        deltas = _empty(len(x), sum(bank.outputs))
        added = _address(deltas), attn_metadata.lora_slots.ctypes.data

        def adapt(step_size: StepSize) -> KernelCall | None:
            return (
                make_lora_call(step_size.tiles, places[0], added[0], bank, attn_metadata)
                if step_size.has_loras
                else None
            )

        def multiply(step_size: StepSize) -> KernelCall:
            return make_linear_call(
                step_size.rows, *places, matrix, *added if step_size.has_loras else ()
            )

        self._submit(adapt, attn_metadata.step_size)
        self._submit(multiply, attn_metadata.step_size)
        return out

    def fused_moe(
        self,
        x: Tensor,
        logits: Tensor,
        router_config: RouterConfig,
        inner: PackedExperts,
        outer: PackedExperts,
        residual: Tensor | None,
    ) -> Tensor:
        rows, width = x.shape
        routing = CpuMoeRouting(len(x), logits.shape[1], router_config)
        hidden, products = (
            _empty(rows * router_config.top_k, each.first.outputs) for each in (inner, outer)
        )
        out = _empty(rows, width)
        at_x, at_logits, at_hidden, at_products, at_out = map(
            _address, (x, logits, hidden, products, out)
        )
        at_residual = 0 if residual is None else _address(residual)
        for operation in (
            lambda step_size: routing.make_top_k_call(step_size.rows, at_logits),
            lambda step_size: routing.make_sort_call(step_size.rows),
            lambda step_size: make_experts_call(
                step_size.rows, at_x, router_config.top_k, at_hidden, inner, routing
            ),
            lambda step_size: make_experts_call(
                step_size.rows, at_hidden, 1, at_products, outer, routing
            ),
            lambda step_size: routing.make_combine_call(
                step_size.rows, at_products, at_residual, at_out, width
            ),
        ):
            self._submit(operation, StepSize(rows))
        return out

    def rms_norm(
        self, x: Tensor, weight: Tensor, epsilon: float, residual: Tensor | None = None
    ) -> Tensor:
        out = _empty(*x.shape)
        width = x.shape[1]
        added = (0, 0) if residual is None else (_address(residual), 1)
        places = _address(x), _address(weight), *added, _address(out)
        self._submit(
            lambda step_size: make_rowwise_call(
                rms_norm, RmsNormArgs(step_size.rows, *places, width, epsilon)
            ),
            StepSize(len(x)),
        )
        return out

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
        out = _empty(*x.shape)
        arguments = (
            _address(x),
            _address(weight),
            _address(bias),
            _address(out),
            x.shape[1],
            epsilon,
        )
        self._submit(
            lambda step_size: make_rowwise_call(
                layer_norm, LayerNormArgs(step_size.rows, *arguments)
            ),
            StepSize(len(x)),
        )
        return out

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        if x.shape != y.shape:
            raise ValueError("a CPU kernel adds only tensors of one shape")
        out = _empty(*x.shape)
        arguments = _address(x), _address(y), _address(out), x.shape[1:].numel()
        self._submit(
            lambda step_size: make_rowwise_call(add, AddArgs(step_size.rows, *arguments)),
            StepSize(len(x)),
        )
        return out

    def rotate_and_store(
        self,
        qkv: Tensor,
        cos_sin: Tensor | None,
        cache: Tensor,
        attn_metadata: CpuAttentionMetadata,
        norms: HeadNorms | None = None,
    ) -> None:
        norming = (
            (1, _address(norms.query_weight), _address(norms.key_weight), norms.epsilon)
            if norms
            else ()
        )
        rotation = (0, 0) if cos_sin is None else (_address(cos_sin), 1)
        places = (
            _address(qkv),
            *rotation,
            _address(cache, cache.dtype),
            attn_metadata.slots.ctypes.data,
        )
        _, _, kv_heads, block_size, head_size = cache.shape
        sizes = qkv.shape[1] - 2 * kv_heads, kv_heads, block_size, head_size

        def operation(step_size: StepSize) -> KernelCall:
            return make_rowwise_call(
                rotate_and_store,
                RotateAndStoreArgs(step_size.rows, *places, *sizes, *norming),
                cache.dtype,
            )

        self._submit(operation, attn_metadata.step_size)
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
        return self._attend(
            qkv,
            qkv.shape[1] - 2 * cache.shape[2],
            cache,
            attn_metadata,
            False,
            window or _NO_WINDOW,
            bias,
        )

    def attend_encoded(
        self,
        qkv: Tensor,
        query_heads: int,
        cache: Tensor,
        attn_metadata: CpuAttentionMetadata,
        bias: Tensor | None = None,
    ) -> Tensor:
        return self._attend(qkv, query_heads, cache, attn_metadata, True, _NO_WINDOW, bias)

    def run_eager(self, function: Callable[[Tensor], Tensor], x: Tensor, width: int) -> Tensor:
        recording = ACTIVE_RECORDING.get()
        return recording.add_eager_call(function, x, width) if recording else function(x)

    def slab_order(self, tokens_per_block: int, head_size: int) -> np.ndarray:
        token, index = np.ogrid[:tokens_per_block, :head_size]
        keys = slab_offset(index, token, head_size, tokens_per_block)
        return np.stack([keys, slab_offset(token, index, tokens_per_block, head_size)])

    def _attend(
        self,
        qkv: Tensor,
        query_heads: int,
        cache: Tensor,
        attn_metadata: CpuAttentionMetadata,
        encoded: bool,
        window: SlidingWindow,
        bias: Tensor | None,
    ) -> Tensor:
        _, _, kv_heads, block_size, head_size = cache.shape
        out = _empty(len(qkv), query_heads * head_size)
        places = (
            _address(qkv),
            _address(cache, cache.dtype),
            _address(out),
            attn_metadata.tiles.ctypes.data,
        )
        tokens = tokens_per_job(query_heads // kv_heads, encoded)
        sizes = tokens, qkv.shape[1], query_heads, kv_heads, block_size, head_size
        added = (0, 0) if bias is None else (_address(bias), bias.shape[1])

        def operation(step_size: StepSize) -> KernelCall:
            arguments = AttentionArgs(*places, step_size.tiles, *sizes, encoded, *window, *added)
            return make_attention_call(arguments, step_size.longest_context, cache.dtype)

        self._submit(operation, attn_metadata.step_size)
        return out

    def _submit(self, operation: Callable[[StepSize], KernelCall | None], whole: StepSize) -> None:
        """`whole` covers all of the operation's tensors."""
        if recording := ACTIVE_RECORDING.get():
            recording.operations.append(operation)
        elif call := operation(whole):
            self._thread_pool.run(Program([call]))


def _empty(*shape: int) -> Tensor:
    recording = ACTIVE_RECORDING.get()
    return (
        recording.activations.empty(*shape)
        if recording
        else torch.empty(shape, dtype=torch.float32)
    )


def _address(tensor: Tensor, dtype: torch.dtype = torch.float32) -> int:
    if tensor.dtype != dtype or not tensor.is_contiguous():
        raise ValueError(f"a CPU kernel needs a contiguous tensor of {dtype}")
    return tensor.data_ptr()
