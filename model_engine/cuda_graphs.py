"""Runs the decoder's layers from CUDA graphs, since launching a small step's kernels takes longer than they run."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from model_engine.kernels.cuda.paging import ROWS_PER_TILE, SEGMENT_KEYS, Paging, PagingShape, pack_paging
from model_engine.kernels.interface import Span
from model_engine.kernels.upload import upload
from model_engine.kv_cache.tensors import KvTensors
from model_engine.models.decoder import LanguageModel, LayerCache

_DECODE_ROWS = [1, 2, 4, 8, *range(16, 128, 16), *range(128, 1025, 64)]
_PREFILL_ROWS = [16, 32, 64, 128, 192, *range(256, 1025, 128)]
_PROMPTS_PER_GRAPH = 8
_TOKENS_PER_DECODE = 16384  # of context, on average
_LEAST_TOKENS = 1 << 19  # of context in all


def graph_shapes(
    max_batch_size: int, max_num_tokens: int, tokens_per_block: int, has_detours: bool = False
) -> list[PagingShape]:
    """In order of preference. A step that fits none of them is launched kernel by kernel."""

    def shape(rows: int, tiles: int) -> PagingShape:
        decodes = min(rows, max_batch_size)
        tokens = max(_LEAST_TOKENS, decodes * _TOKENS_PER_DECODE)
        return PagingShape(
            rows, decodes, tiles, tokens // SEGMENT_KEYS, tokens // tokens_per_block, has_detours=has_detours
        )

    def up_to(limit: int, sizes: list[int]) -> list[int]:
        return sorted({min(size, limit, max_num_tokens) for size in sizes})

    decoding = [shape(rows, 0) for rows in up_to(max_batch_size, _DECODE_ROWS)]
    prefill_rows = up_to(max_num_tokens, _PREFILL_ROWS)
    return decoding + [shape(rows, rows // ROWS_PER_TILE + _PROMPTS_PER_GRAPH) for rows in prefill_rows]


class GraphedDecoder:
    """The graphs share their inputs and their memory, so one's result must be used before the next is launched."""

    def __init__(self, model: LanguageModel, kv: KvTensors, shapes: list[PagingShape]) -> None:
        self._model, self._kv, self._device = model, kv, model.kernels.device
        self._graphs: dict[PagingShape, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._has_encoded, self._has_detours = model.spec.encoder is not None, any(it.has_detours for it in shapes)
        self._shapes = [shape._replace(has_encoded=self._has_encoded) for shape in shapes]
        rows = max((shape.rows for shape in shapes), default=0)
        size = max((sum(shape.part_sizes) + shape.blocks for shape in shapes), default=0)
        self._token_ids = torch.zeros(rows, dtype=torch.int64, device=self._device)
        self._shifts = torch.zeros(rows, dtype=torch.int64, device=self._device)
        self._has_shifts = False
        self._given = self._shifts.new_zeros(rows, model.spec.hidden_size, dtype=model.kernels.activation_dtype)
        # All entries are unused during capture, so no block is touched.
        self._packed = [
            torch.full((size,), -1, dtype=torch.int32, device=self._device) for _ in model.spec.layer_groups
        ]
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
        needed, tokens_per_block = PagingShape.of(spans_by_group[0]), self._kv.layout.tokens_per_block
        shape = next((shape for shape in self._shapes if shape.holds(needed)), None)
        embeddings = self._given if shape else self._given.new_empty(needed.rows, self._given.shape[1])
        if given:
            embeddings[given[0]] = given[1].to(embeddings.dtype)
        if shape is None:
            # With the kernels that the graphs have, since any other's first load would stall.
            needed = needed._replace(has_encoded=self._has_encoded, has_detours=needed.has_detours or self._has_detours)
            packed = [upload(pack_paging(spans, needed, tokens_per_block), self._device) for spans in spans_by_group]
            shifted_by = 0 if shifts is None else upload(shifts, self._device)
            return self._launch(token_ids, packed, needed, shifted_by, embeddings)
        if self._has_shifts:
            self._shifts.zero_()
        self._has_shifts = shifts is not None
        if shifts is not None:
            upload(shifts, self._device, into=self._shifts)
        self._token_ids[: len(token_ids)] = token_ids
        for spans, target in zip(spans_by_group, self._packed, strict=True):
            upload(pack_paging(spans, shape, tokens_per_block), self._device, into=target)
        graph, hidden = self._graphs[shape]
        graph.replay()
        return hidden[: len(token_ids)]

    def _launch(
        self, token_ids: Tensor, packed: list[Tensor], shape: PagingShape, shifts: Tensor | int, given: Tensor
    ) -> Tensor:
        pagings = [Paging.within(each, shape) for each in packed]
        caches = [LayerCache(blocks, pagings[group]) for group, blocks in self._kv.layers]
        return self._model.hidden_states(
            token_ids, pagings[0].positions[: shape.rows] + shifts, given[: shape.rows], caches
        )

    def _capture(self) -> None:
        memory, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for shape in sorted(self._shapes, reverse=True):  # the smaller ones then fit in the memory of the largest
                inputs = self._token_ids[: shape.rows], self._packed, shape, self._shifts[: shape.rows], self._given
                self._launch(*inputs)  # kernels cannot be loaded during a capture
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(memory, capture_error_mode="thread_local")
                try:
                    self._graphs[shape] = graph, self._launch(*inputs)
                finally:
                    graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
