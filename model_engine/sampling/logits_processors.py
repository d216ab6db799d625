"""Applies logit bias, the operator's post-processors and grammar masks, on the logits' device.

`LogitsPipeline` calls this before the sampler, which applies penalties and bans.
"""

import logging
import pkgutil
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton.errors import ConfigError
from model_engine.kernels.upload import upload
from model_engine.step_plan import SamplingMetadata

log = logging.getLogger("baton")


class PostProcessors:
    """The operator's own functions on logits. A request can name one, but never supply one.

    Both arguments map names to `module:function`. A batched function gets all of a step's rows
    that name it in one call.
    """

    def __init__(
        self, per_request: Mapping[str, str] | None = None, batched: Mapping[str, str] | None = None
    ) -> None:
        self._batched_names = set(batched or {})
        targets = {**(per_request or {}), **(batched or {})}
        self._functions = {name: _import_function(name, target) for name, target in targets.items()}

    def apply(self, logits: Tensor, metadatas: list[SamplingMetadata]) -> dict[int, str]:
        """Runs each row's post-processors on it in place, in the order that its request names them.

        Returns the reason for each row whose post-processor failed.
        """
        rows_by_call: dict[tuple[int, str], list[int]] = defaultdict(list)
        for row, metadata in enumerate(metadatas):
            if metadata.extras:
                for order, name in enumerate(metadata.extras.post_processors):
                    rows_by_call[order, name].append(row)
        failures: dict[int, str] = {}
        for (_, name), rows in sorted(rows_by_call.items()):
            batches = [rows] if name in self._batched_names else [[row] for row in rows]
            for batch in batches:
                batch_logits = [logits[row] for row in batch]
                try:
                    self._call(name, batch_logits, [metadatas[row] for row in batch])
                # The function is not Baton's code, and must not take the worker down.
                except Exception as error:
                    log.exception("The logits post-processor %r failed", name)
                    reason = (
                        f"the logits post-processor {name!r} raised {type(error).__name__}; "
                        "the log has the rest"
                    )
                    failures |= dict.fromkeys(batch, reason)
        return failures

    def _call(self, name: str, rows: list[Tensor], metadatas: list[SamplingMetadata]) -> None:
        """Calls one post-processor, and writes its result to `rows`."""
        function = self._functions[name]
        prompts = [metadata.history.prompt(vocab_size=len(rows[0])) for metadata in metadatas]
        outputs = [metadata.history.output() for metadata in metadatas]
        if name in self._batched_names:
            logits = torch.stack(rows)
            result = function(prompts, outputs, logits)
        else:
            logits = rows[0]
            result = function(prompts[0], outputs[0], logits)
        if result is None:  # it changed the logits in place
            result = logits
        if result.shape != logits.shape:
            raise ValueError(
                f"it returned the shape {tuple(result.shape)} for {tuple(logits.shape)}"
            )
        for row, values in zip(rows, result.reshape(len(rows), -1), strict=True):
            row.copy_(values)


def apply_logits_processors(
    logits: Tensor, metadatas: list[SamplingMetadata], post_processors: PostProcessors
) -> dict[int, str]:
    """Applies each row's bias, post-processors and mask of allowed tokens, in place and in order.

    Returns the reason for each row that cannot be sampled from.
    """
    extras_by_row = {
        row: metadata.extras for row, metadata in enumerate(metadatas) if metadata.extras
    }
    for row, extras in extras_by_row.items():
        # A beam's score is a sum of log-probs, and transformers applies its processors to those.
        if extras.num_candidates:
            logits[row] = logits[row].log_softmax(-1)
        if extras.bias:
            token_ids = _upload_bytes(extras.bias.token_ids, np.int64, logits.device)
            values = _upload_bytes(extras.bias.values, np.float32, logits.device)
            logits[row].index_add_(0, token_ids, values)
    failures = post_processors.apply(logits, metadatas)
    for row, extras in extras_by_row.items():
        # The mask comes last, so that nothing can undo it.
        if extras.allowed:
            _apply_token_bitmask(logits[row], extras.allowed)
        if extras.failure_reason:
            failures[row] = extras.failure_reason
    return failures


def _import_function(name: str, target: str) -> Callable[..., Any]:
    try:
        function = pkgutil.resolve_name(target)
    except Exception as error:  # importing runs the module
        raise ConfigError(
            f"the logits post-processor {name!r} cannot be loaded from {target}: {error!r}"
        ) from error
    if not callable(function):
        raise ConfigError(f"the logits post-processor {name!r} is not a function: {target}")
    return function


def _apply_token_bitmask(logits: Tensor, allowed: bytes) -> None:
    """Sets to -inf the logit of each token whose bit in `allowed` is 0."""
    banned_bits = ~np.frombuffer(allowed, np.uint8)
    is_banned = np.unpackbits(banned_bits, count=len(logits), bitorder="little").view(bool)
    logits.masked_fill_(upload(is_banned, logits.device), -torch.inf)


def _upload_bytes(data: bytes, dtype: type[np.generic], device: torch.device) -> Tensor:
    return upload(np.frombuffer(bytearray(data), dtype), device)
