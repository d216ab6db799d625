"""Attention metadata for CUDA graphs: the graphs' shapes, and the buffers that they read."""

from collections.abc import Sequence

import numpy as np
import torch

from model_engine.kernels.attention_backend import Span
from model_engine.kernels.cuda.attention_metadata import (
    ROWS_PER_TILE,
    SEGMENT_KEYS,
    AttentionMetadataShape,
    CudaAttentionMetadata,
    build_table_header,
    pack_attn_metadata,
    pack_rows,
)
from model_engine.kernels.cuda.cublas import padded_rows
from model_engine.kernels.device_lists import DeviceLists
from model_engine.kernels.upload import upload

# These are the sizes of the graphs for steps of decodes alone, and for steps that have prefills.
_DECODE_ROWS = sorted(set(map(padded_rows, range(1, 1025))))
_PREFILL_ROWS = [16, 32, 64, 128, 192, *range(256, 1025, 128)]
_PREFILLS_PER_GRAPH = 8
# A graph holds this much context for each decode on average, and at least the minimum in all.
_CONTEXT_TOKENS_PER_DECODE = 16384
_MIN_CONTEXT_TOKENS = 1 << 19


def choose_graph_shapes(
    max_batch_size: int, max_num_tokens: int, tokens_per_block: int, has_tree_slots: bool = False
) -> list[AttentionMetadataShape]:
    """Returns the shapes to capture, in order of preference. A step that fits none runs eagerly."""

    def build_shape(num_rows: int, num_tiles: int) -> AttentionMetadataShape:
        num_decodes = min(num_rows, max_batch_size)
        num_context_tokens = max(_MIN_CONTEXT_TOKENS, num_decodes * _CONTEXT_TOKENS_PER_DECODE)
        return AttentionMetadataShape(
            rows=num_rows,
            decodes=num_decodes,
            tiles=num_tiles,
            segments=num_context_tokens // SEGMENT_KEYS,
            blocks=num_context_tokens // tokens_per_block,
            has_tree_slots=has_tree_slots,
        )

    decode_sizes = sorted({min(size, max_batch_size, max_num_tokens) for size in _DECODE_ROWS})
    prefill_sizes = sorted({min(size, max_num_tokens) for size in _PREFILL_ROWS})
    decode_shapes = [build_shape(size, num_tiles=0) for size in decode_sizes]
    prefill_shapes = [
        build_shape(size, num_tiles=size // ROWS_PER_TILE + _PREFILLS_PER_GRAPH)
        for size in prefill_sizes
    ]
    return decode_shapes + prefill_shapes


class GraphMetadataBuilder:
    """Builds each cache group's attention metadata, for a step from a graph or for an eager one.

    The graphs share one set of buffers, which each step overwrites.
    """

    def __init__(
        self,
        device: torch.device,
        shapes: Sequence[AttentionMetadataShape],
        tokens_per_block: int,
        num_groups: int,
        has_encoded: bool,
    ) -> None:
        self.shapes = [shape._replace(has_encoded=has_encoded) for shape in shapes]
        self.max_rows = max((shape.rows for shape in shapes), default=0)
        self._device = device
        self._tokens_per_block = tokens_per_block
        self._has_encoded = has_encoded
        self._has_tree_slots = any(shape.has_tree_slots for shape in shapes)
        max_packed = max((sum(shape.part_sizes) for shape in shapes), default=0)
        max_blocks = max((shape.blocks for shape in shapes), default=0)
        # During capture all rows are unused (-1), so no block is touched.
        self._packed_rows = [
            torch.full((max_packed,), -1, dtype=torch.int32, device=device)
            for _ in range(num_groups)
        ]
        self._block_tables = [
            DeviceLists(device, self.max_rows, max_blocks) for _ in range(num_groups)
        ]

    def find_shape(self, spans: Sequence[Span]) -> AttentionMetadataShape | None:
        """Returns the shape of the first graph that holds a step of these spans, if any does."""
        needed = AttentionMetadataShape.from_spans(spans)
        for shape in self.shapes:
            # The first test only saves time.
            if shape.rows >= needed.rows and shape.can_hold(needed):
                return shape
        return None

    def build_for_capture(self, shape: AttentionMetadataShape) -> list[CudaAttentionMetadata]:
        """Returns the metadata to capture a graph with, which are views of the buffers."""
        return [
            CudaAttentionMetadata.from_packed(packed, shape, self._tokens_per_block, tables.buffer)
            for packed, tables in zip(self._packed_rows, self._block_tables, strict=True)
        ]

    def update_for_replay(
        self, shape: AttentionMetadataShape, spans_by_group: Sequence[Sequence[Span]]
    ) -> None:
        """Writes a step's metadata to the buffers. Of the block tables, it uploads only changes."""
        block_size = self._tokens_per_block
        groups = zip(spans_by_group, self._block_tables, self._packed_rows, strict=True)
        for spans, block_tables, packed_rows in groups:
            table_starts = block_tables.update(
                [
                    (build_table_header(span, block_size), span.blocks, len(span.blocks))
                    for span in spans
                ]
            )
            on_host = np.array(pack_rows(spans, table_starts, shape), np.int32)
            upload(on_host, self._device, into=packed_rows)

    def build_for_eager_step(
        self, spans_by_group: Sequence[Sequence[Span]], num_rows: int
    ) -> list[CudaAttentionMetadata]:
        """Returns new metadata for a step that fits no graph, padded to `num_rows`.

        It uploads the block tables whole, which costs little beside a step that is this large.
        """
        needed = AttentionMetadataShape.from_spans(spans_by_group[0])
        shape = needed._replace(
            rows=num_rows,
            # These select the kernels that the graphs use. Any other's first load would stall.
            has_encoded=self._has_encoded,
            has_tree_slots=needed.has_tree_slots or self._has_tree_slots,
        )
        attn_metadatas = []
        for spans in spans_by_group:
            packed = upload(pack_attn_metadata(spans, shape, self._tokens_per_block), self._device)
            attn_metadatas.append(
                CudaAttentionMetadata.from_packed(packed, shape, self._tokens_per_block)
            )
        return attn_metadatas
