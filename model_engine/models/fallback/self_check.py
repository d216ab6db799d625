"""The fallback's start-up check, on the model's own weights.

The trace shows what a model passes to attention, but not all else that its code does. So a short
sequence runs here in several ways, which must all give the logits of transformers' own attention.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from baton.errors import ConfigError
from model_engine.config.cache_spec import KvSpec
from model_engine.kernels.attention_backend import LayerCache, Span
from model_engine.kv_cache.tensors import KvLayout, KvTensors

if TYPE_CHECKING:
    from model_engine.models.fallback.model import TransformersModel

_CHUNK_ENDS = (1, 8, 9, 26, 28, 40)  # these give steps of many sizes
_BLOCK_SIZE = 16
# A row of logits may be off by this share of its spread. The key is an activation's bytes.
_MAX_RELATIVE_ERRORS = {4: 2e-3, 2: 0.1}
# Some models magnify rounding, so the limit is at least this many times what one rounding does.
_ROUNDINGS = 3
# Rounding may tip the choice of an expert, so only this share of the rows must be within the limit.
_SHARE_COMPARED = 0.8


def check_against_transformers(model: "TransformersModel") -> bool:
    """Raises ConfigError unless paging keeps the logits. Returns whether batching keeps each bit.

    All of a worker's ranks must call it together.
    """
    dtype = model.kernels.activation_dtype
    try:
        probe = _Probe(model)
        whole = probe.run_whole()
        perturbed = probe.run_whole(noise=torch.finfo(model.kernels.matmul_dtype).eps)
        references = [model.compute_reference_logits(probe.token_ids, "eager")]
        # Eager attention keeps its scores in 16 bits too, where large ones overflow or blur.
        if dtype.itemsize == 2 and model.supports_sdpa:
            references.append(model.compute_reference_logits(probe.token_ids, "sdpa"))
        chunked = probe.run_chunked()
        after_long_cache = probe.run_whole(num_past_tokens=model.spec.max_positions - 1)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a model's code may raise anything
        raise _refusal(model, f"its forward pass fails with {error!r:.300}") from error
    if not (whole.isfinite().all() and perturbed.isfinite().all()):
        raise _refusal(model, "its logits are not finite, which another dtype may put right")
    limit = max(_MAX_RELATIVE_ERRORS[dtype.itemsize], _ROUNDINGS * _measure_error(perturbed, whole))
    if min(_measure_error(whole, reference) for reference in references) > limit:
        raise _refusal(
            model,
            "with paged attention its logits differ from transformers' own, so it passes something "
            "else between tokens, or counts positions in a way of its own",
        )
    if _measure_error(chunked, whole) > limit:
        raise _refusal(model, "a token's logits depend on the other tokens of its batch")
    if _measure_error(after_long_cache, whole) > limit:
        raise _refusal(model, "it takes a token's position from the length of transformers' cache")
    return model.kernels.batch_invariant and torch.equal(chunked, whole)


class _Probe:
    """One sequence, and a small KV pool that has the model's own windows."""

    def __init__(self, model: "TransformersModel") -> None:
        assert model.spec.fallback
        spec = replace(model.spec, cache=model.spec.fallback.cache)
        self._model = model
        self._spec = spec
        self._device = model.kernels.device
        length = min(_CHUNK_ENDS[-1], spec.max_positions)
        generator = torch.Generator().manual_seed(0)
        token_ids = torch.randint(spec.vocab_size, (length,), generator=generator)
        self.token_ids = token_ids.to(self._device)
        self._positions = torch.arange(length, device=self._device)
        self._block_table = range(1, 1 + math.ceil(length / _BLOCK_SIZE))  # block 0 is another's
        layout = KvLayout(
            model.communicator.shard.local_spec(spec), model.kernels.activation_dtype, _BLOCK_SIZE
        )
        self._kv = KvTensors(layout, self._block_table.stop, self._device)

    def run_whole(self, **options: Any) -> Tensor:
        """Returns the sequence's logits from one step. The options are `run_backbone`'s."""
        span = Span(0, len(self.token_ids), self._block_table)
        return self._run_step(self.token_ids, self._positions, [span], **options)

    def run_chunked(self) -> Tensor:
        """Returns the sequence's logits from several steps.

        Every second step starts with a token of another sequence, at the model's last position.
        """
        ends = sorted({min(end, len(self.token_ids)) for end in (0, *_CHUNK_ENDS)})
        last_position = torch.full_like(self._positions[:1], self._spec.max_positions - 1)
        logits = []
        for index, (start, end) in enumerate(pairwise(ends)):
            token_ids = self.token_ids[start:end]
            positions = self._positions[start:end]
            spans = [Span(start, end - start, self._block_table)]
            if index % 2:
                token_ids = torch.cat([self.token_ids[-1:], token_ids])
                positions = torch.cat([last_position, positions])
                spans.insert(0, Span(0, 1, [0]))
            logits.append(self._run_step(token_ids, positions, spans)[start - end :])
        return torch.cat(logits)

    def _run_step(
        self, token_ids: Tensor, positions: Tensor, spans: list[Span], **options: Any
    ) -> Tensor:
        model = self._model
        attn_metadata = model.kernels.attention.build_metadata(spans, _BLOCK_SIZE)
        caches = [LayerCache(blocks, attn_metadata) for _, blocks in self._kv.layers]
        specs = cast(Sequence[KvSpec], self._spec.cache.layers)
        return model.logits(model.run_backbone(token_ids, positions, specs, caches, **options))


def _measure_error(actual: Tensor, expected: Tensor) -> float:
    """Returns the relative error that most rows are within, ignoring a row's constant offset."""
    if not (actual.isfinite().all() and expected.isfinite().all()):
        return math.inf
    errors = (actual - expected).std(1) / expected.std(1)
    errors = errors.cpu().nan_to_num(0)  # two constant rows give 0 / 0
    return errors.quantile(_SHARE_COMPARED).item()


def _refusal(model: "TransformersModel", cause: str) -> ConfigError:
    assert model.spec.fallback
    reason = model.spec.fallback.reason
    return ConfigError(f"{reason}, and it cannot run as transformers' module: {cause}")
