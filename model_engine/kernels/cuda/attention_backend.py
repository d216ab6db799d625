"""`CudaAttention`, the GPU's attention back end: it picks the kernel and the tile.

`AttentionBackend` in `../attention_backend.py` specifies what each operation does.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from baton.messages import SlidingWindow
from model_engine.kernels.attention_backend import HeadNorms, Span
from model_engine.kernels.cuda import tiles
from model_engine.kernels.cuda.attention import attend
from model_engine.kernels.cuda.attention_metadata import (
    AttentionMetadataShape,
    CudaAttentionMetadata,
    pack_attn_metadata,
)
from model_engine.kernels.cuda.graph_metadata import GraphMetadataBuilder
from model_engine.kernels.cuda.launch import capability
from model_engine.kernels.cuda.rotary import rotate_and_store, store_kv
from model_engine.kernels.cuda.tile_table import TileTable, attention_key
from model_engine.kernels.cuda.tiles import AttentionTile
from model_engine.kernels.reference_attention import row_major_slab_order
from model_engine.kernels.upload import upload


class CudaAttention:
    """Paged attention in Triton. Its tiles come from the card's tile table, if that has them."""

    def __init__(
        self, dtype: torch.dtype, device: torch.device, batch_invariant: bool, table: TileTable
    ) -> None:
        self._dtype = dtype
        self._device = device
        self._batch_invariant = batch_invariant
        self._table = table

    def build_metadata(self, spans: Sequence[Span], tokens_per_block: int) -> CudaAttentionMetadata:
        shape = AttentionMetadataShape.from_spans(spans)
        packed = upload(pack_attn_metadata(spans, shape, tokens_per_block), self._device)
        return CudaAttentionMetadata.from_packed(packed, shape, tokens_per_block)

    def new_graph_metadata_builder(
        self,
        shapes: Sequence[AttentionMetadataShape],
        tokens_per_block: int,
        num_groups: int,
        has_encoded: bool,
    ) -> GraphMetadataBuilder:
        """Returns what builds the metadata of a model's steps, for CUDA graphs of these shapes."""
        return GraphMetadataBuilder(self._device, shapes, tokens_per_block, num_groups, has_encoded)

    def slab_order(self, tokens_per_block: int, head_size: int) -> np.ndarray:
        return row_major_slab_order(tokens_per_block, head_size)

    def rotate_and_store(
        self,
        qkv: Tensor,
        cos_sin: Tensor | None,
        cache: Tensor,
        attn_metadata: CudaAttentionMetadata,
        norms: HeadNorms | None = None,
    ) -> None:
        if cos_sin is None and norms is None:
            store_kv(qkv, cache, attn_metadata)
        else:
            rotate_and_store(qkv, cos_sin, cache, attn_metadata, norms)

    def attend(
        self,
        qkv: Tensor,
        cache: Tensor,
        attn_metadata: CudaAttentionMetadata,
        window: SlidingWindow | None = None,
        bias: Tensor | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        chunk_size: int | None = None,
        query_heads: int | None = None,
    ) -> Tensor:
        query_heads = query_heads or qkv.shape[1] - 2 * cache.shape[2]
        tile = self.choose_tile(query_heads, cache, bias)
        return attend(
            qkv,
            query_heads,
            cache,
            attn_metadata,
            tile,
            bias,
            scale,
            window,
            softcap,
            sinks,
            chunk_size,
        )

    def attend_encoded(
        self,
        qkv: Tensor,
        query_heads: int,
        cache: Tensor,
        attn_metadata: CudaAttentionMetadata,
        bias: Tensor | None = None,
        scale: float | None = None,
    ) -> Tensor:
        tile = self.choose_tile(query_heads, cache, bias)
        return attend(qkv, query_heads, cache, attn_metadata, tile, bias, scale, encoder_only=True)

    def choose_tile(
        self, query_heads: int, cache: Tensor, bias: Tensor | None = None
    ) -> AttentionTile:
        """Returns attention's tile: the card's tuned one, or else the default.

        A bias takes shared memory that a tuned tile may not have left, so it gets the default.
        """
        dtype = self._dtype
        _, _, kv_heads, _, head_size = cache.shape
        key = attention_key(
            dtype, cache.dtype, head_size, query_heads // kv_heads, self._batch_invariant
        )
        if bias is None and key in self._table.attention:
            return self._table.attention[key]
        return tiles.default_attention_tile(
            capability(), dtype.itemsize, cache.element_size(), head_size, has_bias=bias is not None
        )
