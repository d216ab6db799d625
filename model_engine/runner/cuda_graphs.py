"""Runs the decoder's layers from CUDA graphs, since launching a small step's kernels takes longer than they run."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from model_engine.kernels.cuda.attention_metadata import (
    ROWS_PER_TILE,
    SEGMENT_KEYS,
    AttentionMetadataShape,
    CudaAttentionMetadata,
    pack_attn_metadata,
    pack_rows,
    table_header,
)
from model_engine.kernels.cuda.cublas import padded_rows
from model_engine.kernels.device_lists import DeviceLists
from model_engine.kernels.interface import LayerCache, Span
from model_engine.kernels.upload import upload
from model_engine.kv_cache.tensors import KvTensors
from model_engine.models.decoder import LanguageModel

_DECODE_ROWS = sorted(set(map(padded_rows, range(1, 1025))))
_PREFILL_ROWS = [16, 32, 64, 128, 192, *range(256, 1025, 128)]
_PROMPTS_PER_GRAPH = 8
_TOKENS_PER_DECODE = 16384  # of context, on average
_LEAST_TOKENS = 1 << 19  # of context in all

# for each row: its token ID, its position's shift and its given embedding
_Inputs = tuple[Tensor, Tensor, Tensor]


def graph_shapes(
    max_batch_size: int, max_num_tokens: int, tokens_per_block: int, has_tree_slots: bool = False
) -> list[AttentionMetadataShape]:
    """In order of preference. A step that fits none of them is launched kernel by kernel."""

    def shape(rows: int, tiles: int) -> AttentionMetadataShape:
        decodes = min(rows, max_batch_size)
        tokens = max(_LEAST_TOKENS, decodes * _TOKENS_PER_DECODE)
        return AttentionMetadataShape(
            rows,
            decodes,
            tiles,
            tokens // SEGMENT_KEYS,
            tokens // tokens_per_block,
            has_tree_slots=has_tree_slots,
        )

    def up_to(limit: int, sizes: list[int]) -> list[int]:
        return sorted({min(size, limit, max_num_tokens) for size in sizes})

    decoding = [shape(rows, 0) for rows in up_to(max_batch_size, _DECODE_ROWS)]
    prefill_rows = up_to(max_num_tokens, _PREFILL_ROWS)
    return decoding + [
        shape(rows, rows // ROWS_PER_TILE + _PROMPTS_PER_GRAPH) for rows in prefill_rows
    ]


class GraphedDecoder:
    """Runs a step from the first graph that it fits, or else eagerly.

    The graphs share their inputs and their memory, so one's result must be used before the next is launched.
    """

    def __init__(
        self, model: LanguageModel, kv: KvTensors, shapes: list[AttentionMetadataShape]
    ) -> None:
        self._model = model
        self._kv = kv
        device = model.kernels.device
        self._device = device
        self._graphs: dict[AttentionMetadataShape, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._has_encoded = model.spec.encoder is not None
        self._has_tree_slots = any(shape.has_tree_slots for shape in shapes)
        self._shapes = [shape._replace(has_encoded=self._has_encoded) for shape in shapes]

        max_rows = max((shape.rows for shape in shapes), default=0)
        max_packed = max((sum(shape.part_sizes) for shape in shapes), default=0)
        max_blocks = max((shape.blocks for shape in shapes), default=0)
        self._token_ids = torch.zeros(max_rows, dtype=torch.int64, device=device)
        self._shifts = torch.zeros(max_rows, dtype=torch.int64, device=device)
        self._has_shifts = False
        self._given = self._shifts.new_zeros(
            max_rows, model.spec.hidden_size, dtype=model.kernels.activation_dtype
        )
        # For each cache group. All rows are unused during capture, so no block is touched.
        groups = model.spec.layer_groups
        self._packed_rows = [
            torch.full((max_packed,), -1, dtype=torch.int32, device=device) for _ in groups
        ]
        self._block_tables = [DeviceLists(device, max_rows, max_blocks) for _ in groups]
        if shapes:
            self._capture()

    def hidden_states(
        self,
        token_ids: Tensor,
        spans_by_group: Sequence[Sequence[Span]],
        shifts: np.ndarray | None = None,
        given: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """`shifts` are added to the positions that the rows are rotated by. `given` has rows and their embeddings."""
        needed = AttentionMetadataShape.of(spans_by_group[0])
        for shape in self._shapes:
            if shape.rows >= needed.rows and shape.holds(needed):  # the first test only spares time
                return self._replay(shape, token_ids, spans_by_group, shifts, given)[: needed.rows]
        return self._run_eagerly(needed, token_ids, spans_by_group, shifts, given)[: needed.rows]

    def _replay(
        self,
        shape: AttentionMetadataShape,
        token_ids: Tensor,
        spans_by_group: Sequence[Sequence[Span]],
        shifts: np.ndarray | None,
        given: tuple[Tensor, Tensor] | None,
    ) -> Tensor:
        if self._has_shifts:
            self._shifts.zero_()
        self._has_shifts = shifts is not None
        _fill_inputs((self._token_ids, self._shifts, self._given), token_ids, shifts, given)
        block_size = self._kv.layout.tokens_per_block
        for spans, tables, packed in zip(
            spans_by_group, self._block_tables, self._packed_rows, strict=True
        ):
            starts = tables.update(
                [(table_header(span, block_size), span.blocks, len(span.blocks)) for span in spans]
            )
            upload(np.array(pack_rows(spans, starts, shape), np.int32), self._device, into=packed)
        graph, hidden = self._graphs[shape]
        with self._model.communicator.launch_lock():  # the graph may hold collectives
            graph.replay()
        return hidden

    def _run_eagerly(
        self,
        needed: AttentionMetadataShape,
        token_ids: Tensor,
        spans_by_group: Sequence[Sequence[Span]],
        shifts: np.ndarray | None,
        given: tuple[Tensor, Tensor] | None,
    ) -> Tensor:
        """Launches the step kernel by kernel. It copies the block tables whole, which is little beside such a step."""
        # Padding here spares cuBLAS a padded copy of each product's input. A debug tap must see only real rows.
        pads = not (self._model.kernels.batch_invariant or self._model.taps.names)
        shape = needed._replace(
            rows=padded_rows(needed.rows) if pads else needed.rows,
            # With the kernels that the graphs have, since any other's first load would stall.
            has_encoded=self._has_encoded,
            has_tree_slots=needed.has_tree_slots or self._has_tree_slots,
        )
        inputs = (
            self._token_ids.new_zeros(shape.rows),
            self._shifts.new_zeros(shape.rows),
            self._given.new_empty(shape.rows, self._given.shape[1]),
        )
        _fill_inputs(inputs, token_ids, shifts, given)
        block_size = self._kv.layout.tokens_per_block
        attn_metadatas = [
            CudaAttentionMetadata.within(
                upload(pack_attn_metadata(spans, shape, block_size), self._device), shape
            )
            for spans in spans_by_group
        ]
        return self._forward(inputs, attn_metadatas)

    def _forward(self, inputs: _Inputs, attn_metadatas: list[CudaAttentionMetadata]) -> Tensor:
        rows = attn_metadatas[0].shape.rows
        token_ids, shifts, given = (each[:rows] for each in inputs)
        caches = [LayerCache(blocks, attn_metadatas[group]) for group, blocks in self._kv.layers]
        return self._model.hidden_states(
            token_ids, attn_metadatas[0].positions[:rows] + shifts, given, caches
        )

    def _capture(self) -> None:
        memory = torch.cuda.graph_pool_handle()
        stream = torch.cuda.Stream()
        inputs = self._token_ids, self._shifts, self._given
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream), _without_garbage_collection():
            # the smaller ones then fit in the memory of the largest
            for shape in sorted(self._shapes, reverse=True):
                attn_metadatas = [
                    CudaAttentionMetadata.within(packed, shape, tables.buffer)
                    for packed, tables in zip(self._packed_rows, self._block_tables, strict=True)
                ]
                self._forward(inputs, attn_metadatas)  # kernels cannot be loaded during a capture
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(memory, capture_error_mode="thread_local")
                try:
                    self._graphs[shape] = graph, self._forward(inputs, attn_metadatas)
                finally:
                    graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)


def _fill_inputs(
    inputs: _Inputs,
    token_ids: Tensor,
    shifts: np.ndarray | None,
    given: tuple[Tensor, Tensor] | None,
) -> None:
    """Writes a step's rows to the start of each input, and leaves the padding as it is."""
    all_token_ids, all_shifts, all_given = inputs
    all_token_ids[: len(token_ids)] = token_ids
    if shifts is not None:
        upload(shifts, all_shifts.device, into=all_shifts)
    if given:
        rows, embeddings = given
        all_given[rows] = embeddings.to(all_given.dtype)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Turns the garbage collector off. It could destroy a graph or free pinned memory, and so end a capture."""
    was_enabled = gc.isenabled()
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
