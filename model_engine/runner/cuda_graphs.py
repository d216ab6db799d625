"""Captures the decoder's forward pass in CUDA graphs, and replays one for each step that fits.

Launching a small step's kernels one by one takes longer than they run. A graph covers the embedding
and all the layers, attention included. The LM head and the sampler are outside it.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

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
from model_engine.kernels.interface import INPUTS_EMBEDS_ID, LayerCache, ModelInput
from model_engine.kernels.upload import upload
from model_engine.kv_cache.tensors import KvTensors
from model_engine.models.decoder import LanguageModel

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


class _InputBuffers(NamedTuple):
    """The model's inputs on the device, with an entry for each row of a padded step."""

    token_ids: Tensor
    position_shifts: Tensor
    inputs_embeds: Tensor

    @classmethod
    def allocate(cls, model: LanguageModel, num_rows: int) -> "_InputBuffers":
        """Returns buffers of zeros, but for `inputs_embeds`, which is not initialised."""
        kernels = model.kernels
        token_ids = torch.zeros(num_rows, dtype=torch.int64, device=kernels.device)
        position_shifts = token_ids.new_zeros(num_rows)
        inputs_embeds = token_ids.new_empty(
            num_rows, model.spec.hidden_size, dtype=kernels.activation_dtype
        )
        return cls(token_ids, position_shifts, inputs_embeds)

    def fill(self, token_ids: Tensor, model_input: ModelInput) -> None:
        """Writes a step's rows to the start of each buffer, and leaves the padding as it is."""
        self.token_ids[: len(token_ids)] = token_ids
        if model_input.position_shifts is not None:
            upload(model_input.position_shifts, token_ids.device, into=self.position_shifts)
        if model_input.inputs_embeds is not None:
            has_embeds = np.array(model_input.token_ids) == INPUTS_EMBEDS_ID
            rows = upload(np.flatnonzero(has_embeds), token_ids.device)
            embeddings = upload(model_input.inputs_embeds, token_ids.device)
            self.inputs_embeds[rows] = embeddings.to(self.inputs_embeds.dtype)


class CudaGraphRunner:
    """Runs the decoder's layers from the first CUDA graph that a step fits, or else eagerly.

    The graphs share their inputs and their memory, so one's result must be used before the next is
    launched.
    """

    def __init__(
        self, model: LanguageModel, kv: KvTensors, shapes: list[AttentionMetadataShape]
    ) -> None:
        self._model = model
        self._kv = kv
        device = model.kernels.device
        self._device = device
        # Each graph is kept with the tensor that it writes the hidden states to.
        self._graphs: dict[AttentionMetadataShape, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._has_encoded = model.spec.encoder is not None
        self._has_tree_slots = any(shape.has_tree_slots for shape in shapes)
        self._shapes = [shape._replace(has_encoded=self._has_encoded) for shape in shapes]

        max_rows = max((shape.rows for shape in shapes), default=0)
        max_packed = max((sum(shape.part_sizes) for shape in shapes), default=0)
        max_blocks = max((shape.blocks for shape in shapes), default=0)
        self._inputs = _InputBuffers.allocate(model, max_rows)
        self._inputs.inputs_embeds.zero_()
        self._has_stale_shifts = False
        # Each cache group has its own attention metadata. During capture all rows are unused (-1),
        # so no block is touched.
        groups = model.spec.layer_groups
        self._packed_rows = [
            torch.full((max_packed,), -1, dtype=torch.int32, device=device) for _ in groups
        ]
        self._block_tables = [DeviceLists(device, max_rows, max_blocks) for _ in groups]
        if shapes:
            self._capture_graphs()

    def forward(self, token_ids: Tensor, model_input: ModelInput) -> Tensor:
        """Runs the layers, which store the step's KV, and returns each row's hidden state.

        `token_ids` are those of `model_input` on the device, with any carried tokens filled in.
        """
        needed = AttentionMetadataShape.from_spans(model_input.spans_by_group[0])
        for shape in self._shapes:
            # The first test only saves time.
            if shape.rows >= needed.rows and shape.can_hold(needed):
                return self._replay(shape, token_ids, model_input)[: needed.rows]
        return self._run_eagerly(needed, token_ids, model_input)[: needed.rows]

    def _replay(
        self, shape: AttentionMetadataShape, token_ids: Tensor, model_input: ModelInput
    ) -> Tensor:
        """Writes the step's inputs and attention metadata to the graphs' buffers, and replays."""
        if self._has_stale_shifts:
            self._inputs.position_shifts.zero_()
        self._has_stale_shifts = model_input.position_shifts is not None
        self._inputs.fill(token_ids, model_input)
        block_size = self._kv.layout.tokens_per_block
        groups = zip(model_input.spans_by_group, self._block_tables, self._packed_rows, strict=True)
        for spans, block_tables, packed_rows in groups:
            table_starts = block_tables.update(
                [
                    (build_table_header(span, block_size), span.blocks, len(span.blocks))
                    for span in spans
                ]
            )
            on_host = np.array(pack_rows(spans, table_starts, shape), np.int32)
            upload(on_host, self._device, into=packed_rows)
        graph, hidden = self._graphs[shape]
        with self._model.communicator.launch_lock():  # the graph may hold collectives
            graph.replay()
        return hidden

    def _run_eagerly(
        self, needed: AttentionMetadataShape, token_ids: Tensor, model_input: ModelInput
    ) -> Tensor:
        """Launches the step kernel by kernel.

        It uploads the block tables whole, which costs little beside a step that is this large.
        """
        # Padding here saves cuBLAS a padded copy of each matmul's input. Debug tensors must have
        # only real rows.
        should_pad = not (self._model.kernels.batch_invariant or self._model.debug_tensors.names)
        shape = needed._replace(
            rows=padded_rows(needed.rows) if should_pad else needed.rows,
            # These select the kernels that the graphs use. Any other's first load would stall.
            has_encoded=self._has_encoded,
            has_tree_slots=needed.has_tree_slots or self._has_tree_slots,
        )
        inputs = _InputBuffers.allocate(self._model, shape.rows)
        inputs.fill(token_ids, model_input)
        block_size = self._kv.layout.tokens_per_block
        attn_metadatas = []
        for spans in model_input.spans_by_group:
            packed = upload(pack_attn_metadata(spans, shape, block_size), self._device)
            attn_metadatas.append(CudaAttentionMetadata.from_packed(packed, shape))
        return self._run_layers(inputs, attn_metadatas)

    def _run_layers(
        self, inputs: _InputBuffers, attn_metadatas: list[CudaAttentionMetadata]
    ) -> Tensor:
        num_rows = attn_metadatas[0].shape.rows
        token_ids, position_shifts, inputs_embeds = (buffer[:num_rows] for buffer in inputs)
        positions = attn_metadatas[0].positions[:num_rows] + position_shifts
        caches = [LayerCache(blocks, attn_metadatas[group]) for group, blocks in self._kv.layers]
        return self._model.hidden_states(token_ids, positions, inputs_embeds, caches)

    def _capture_graphs(self) -> None:
        memory_pool = torch.cuda.graph_pool_handle()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream), _without_garbage_collection():
            # The largest graph goes first, so that the smaller ones fit in its memory.
            for shape in sorted(self._shapes, reverse=True):
                attn_metadatas = [
                    CudaAttentionMetadata.from_packed(packed, shape, tables.buffer)
                    for packed, tables in zip(self._packed_rows, self._block_tables, strict=True)
                ]
                # This first run loads the kernels, which cannot be done during a capture.
                self._run_layers(self._inputs, attn_metadatas)
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(memory_pool, capture_error_mode="thread_local")
                try:
                    self._graphs[shape] = graph, self._run_layers(self._inputs, attn_metadatas)
                finally:
                    graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Turns the garbage collector off.

    It could destroy a graph or free pinned memory, and either would end a capture.
    """
    was_enabled = gc.isenabled()
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
