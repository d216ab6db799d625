"""`CpuAttention`, the CPU's attention back end.

`AttentionBackend` in `kernels/attention_backend.py` specifies each method, and `launcher.py` says
how they run.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from baton.messages import SlidingWindow
from model_engine.kernels.attention_backend import HeadNorms, Span
from model_engine.kernels.cpu import attention, paired_attention
from model_engine.kernels.cpu.attention_job import AttentionArgs, choose_tokens_per_job
from model_engine.kernels.cpu.attention_metadata import CpuAttentionMetadata, StepSize, slab_offset
from model_engine.kernels.cpu.jobs import KernelCall
from model_engine.kernels.cpu.kv_write import RotateAndStoreArgs, rotate_and_store
from model_engine.kernels.cpu.launcher import Launcher, address_of, address_or_null, new_activation
from model_engine.kernels.cpu.recording import ACTIVE_RECORDING

_NO_WINDOW = SlidingWindow(1 << 40)
# A job aims at this many rows. A causal job has fewer, as a taller one computes more masked scores.
_CAUSAL_ROWS = 24
_ENCODED_ROWS = 48
_PAIRED_ROWS = 64  # each job of the paired kernel also has to repack its keys and values


class CpuAttention:
    """Paged attention on the CPU, in float32 unless it `uses_dot_products` on a bfloat16 cache."""

    def __init__(self, launcher: Launcher, uses_dot_products: bool) -> None:
        self._uses_dot_products = uses_dot_products
        self._launcher = launcher

    def build_metadata(self, spans: Sequence[Span], tokens_per_block: int) -> CpuAttentionMetadata:
        attn_metadata = CpuAttentionMetadata(sum(span.length for span in spans), tokens_per_block)
        attn_metadata.fill(spans)
        return attn_metadata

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
            qkv=address_of(qkv),
            cos_sin=address_or_null(cos_sin),
            rotary_half=0 if cos_sin is None else cos_sin.shape[2],
            cache=address_of(cache, cache.dtype),
            slots=attn_metadata.slots_address,
            num_query_heads=qkv.shape[1] - 2 * num_kv_heads,
            num_kv_heads=num_kv_heads,
            block_size=block_size,
            head_size=head_size,
            has_norms=norms is not None,
            query_norm=address_of(norms.query_weight) if norms else 0,
            key_norm=address_of(norms.key_weight) if norms else 0,
            epsilon=norms.epsilon if norms else 0.0,
        )
        self._launcher.submit_rowwise(rotate_and_store, args, cache.dtype)
        if recording := ACTIVE_RECORDING.get():
            recording.num_operations_for_kv = len(recording.operations)

    def attend(
        self,
        qkv: Tensor,
        cache: Tensor,
        attn_metadata: CpuAttentionMetadata,
        window: SlidingWindow | None = None,
        bias: Tensor | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        chunk_size: int | None = None,
        query_heads: int | None = None,
    ) -> Tensor:
        query_heads = query_heads or qkv.shape[1] - 2 * cache.shape[2]
        return self._attend(
            qkv,
            query_heads,
            cache,
            attn_metadata,
            sees_encoded=False,
            bias=bias,
            scale=scale,
            window=window or _NO_WINDOW,
            softcap=softcap,
            sinks=sinks,
            chunk_size=chunk_size,
        )

    def attend_encoded(
        self,
        qkv: Tensor,
        query_heads: int,
        cache: Tensor,
        attn_metadata: CpuAttentionMetadata,
        bias: Tensor | None = None,
        scale: float | None = None,
    ) -> Tensor:
        return self._attend(
            qkv, query_heads, cache, attn_metadata, sees_encoded=True, bias=bias, scale=scale
        )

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
        bias: Tensor | None,
        scale: float | None,
        window: SlidingWindow = _NO_WINDOW,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        chunk_size: int | None = None,
    ) -> Tensor:
        _, _, num_kv_heads, block_size, head_size = cache.shape
        out = new_activation(len(qkv), num_query_heads * head_size)
        is_paired = self._uses_dot_products and cache.dtype == torch.bfloat16
        make_call = paired_attention.make_call if is_paired else attention.make_call
        target_rows = _ENCODED_ROWS if sees_encoded else _CAUSAL_ROWS
        if is_paired:
            target_rows = _PAIRED_ROWS
        make_args = partial(
            AttentionArgs,
            qkv=address_of(qkv),
            cache=address_of(cache, cache.dtype),
            out=address_of(out),
            tiles=attn_metadata.tiles_address,
            tokens_per_job=choose_tokens_per_job(num_query_heads // num_kv_heads, target_rows),
            num_qkv_heads=qkv.shape[1],
            num_query_heads=num_query_heads,
            num_kv_heads=num_kv_heads,
            block_size=block_size,
            head_size=head_size,
            sees_encoded=sees_encoded,
            window_size=window.size,
            num_sinks=window.num_sinks,
            chunk_size=chunk_size or _NO_WINDOW.size,
            scale=scale or 1 / math.sqrt(head_size),
            softcap=softcap or 0.0,
            bias=address_or_null(bias),
            bias_width=0 if bias is None else bias.shape[1],
            learned_sinks=address_or_null(sinks),
            has_learned_sinks=sinks is not None,
        )

        def operation(step_size: StepSize) -> KernelCall:
            args = make_args(num_tiles=step_size.num_tiles)
            return make_call(args, step_size.max_context_len, cache.dtype)

        self._launcher.submit(operation, attn_metadata.step_size)
        return out
