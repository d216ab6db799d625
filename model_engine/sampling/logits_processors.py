"""The operator's own functions on logits. A request can name one, but never bring one."""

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
    def __init__(
        self, per_request: Mapping[str, str] | None = None, batched: Mapping[str, str] | None = None
    ) -> None:
        """Each maps names to `module:function`."""
        self._batched_names = set(batched or {})
        self._functions = {
            name: _load(name, target)
            for name, target in {**(per_request or {}), **(batched or {})}.items()
        }

    def apply(self, logits: Tensor, draws: list[SamplingMetadata]) -> dict[int, str]:
        """Changes the rows in place, each in the order that its draw names. Gives the reason for those that failed."""
        calls: dict[tuple[int, str], list[int]] = defaultdict(list)
        for row, draw in enumerate(draws):
            for turn, name in enumerate(draw.extras.post_processors if draw.extras else ()):
                calls[turn, name].append(row)
        failures: dict[int, str] = {}
        for (_, name), rows in sorted(calls.items()):
            for group in [rows] if name in self._batched_names else [[row] for row in rows]:
                try:
                    self._call(name, [logits[row] for row in group], [draws[row] for row in group])
                # it is not Baton's code, and must not take the worker down
                except Exception as error:
                    log.exception("The logits post-processor %r failed", name)
                    reason = f"the logits post-processor {name!r} raised {type(error).__name__}; the log has the rest"
                    failures |= dict.fromkeys(group, reason)
        return failures

    def _call(self, name: str, rows: list[Tensor], draws: list[SamplingMetadata]) -> None:
        prompts = [draw.history.prompt(vocab_size=len(rows[0])) for draw in draws]
        outputs = [draw.history.output() for draw in draws]
        if name in self._batched_names:
            result = self._functions[name](prompts, outputs, given := torch.stack(rows))
        else:
            result = self._functions[name](prompts[0], outputs[0], given := rows[0])
        result = given if result is None else result
        if result.shape != given.shape:
            raise ValueError(
                f"it returned the shape {tuple(result.shape)} for {tuple(given.shape)}"
            )
        for row, values in zip(rows, result.reshape(len(rows), -1), strict=True):
            row.copy_(values)


def _load(name: str, target: str) -> Callable[..., Any]:
    try:
        function = pkgutil.resolve_name(target)
    except Exception as error:  # importing runs the module
        raise ConfigError(
            f"the logits post-processor {name!r} cannot be loaded from {target}: {error!r}"
        ) from error
    if not callable(function):
        raise ConfigError(f"the logits post-processor {name!r} is not a function: {target}")
    return function


def shape_logits(
    logits: Tensor, draws: list[SamplingMetadata], post_processors: PostProcessors
) -> dict[int, str]:
    """In place, a row for each draw. Gives the reason for each row that cannot be drawn from."""
    extras = {row: draw.extras for row, draw in enumerate(draws) if draw.extras}
    for row, each in extras.items():
        # a beam's score is a sum of log-probs, and transformers' rules work on those
        if each.num_candidates:
            logits[row] = logits[row].log_softmax(-1)
        if each.bias:
            token_ids = _upload(each.bias.token_ids, np.int64, logits)
            values = _upload(each.bias.values, np.float32, logits)
            logits[row].index_add_(0, token_ids, values)
    failures = post_processors.apply(logits, draws)
    for row, each in extras.items():
        if each.allowed:  # last, so that nothing can undo it
            _keep_allowed(logits[row], each.allowed)
    return failures | {row: each.refusal for row, each in extras.items() if each.refusal}


def _keep_allowed(row: Tensor, allowed: bytes) -> None:
    is_banned = np.unpackbits(
        ~np.frombuffer(allowed, np.uint8), count=len(row), bitorder="little"
    ).view(bool)
    row.masked_fill_(upload(is_banned, row.device), -torch.inf)


def _upload(data: bytes, dtype: type[np.generic], beside: Tensor) -> Tensor:
    return upload(np.frombuffer(bytearray(data), dtype), beside.device)
