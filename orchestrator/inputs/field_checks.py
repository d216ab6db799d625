"""Refuses fields that make sense alone, but not together."""

from itertools import pairwise

import numpy as np

from baton.adapter import PromptTable
from baton.errors import InvalidRequestError
from baton.messages import VirtualTokens
from baton.request import MAX_RETENTION_PRIORITY, Draft, OutputConfig, Request, Retention
from orchestrator.inputs.chat.tools import may_call
from orchestrator.inputs.limits import InputLimits, require_duration, require_range
from orchestrator.inputs.request_grammar import grammar_field


def refuse_conflicts(request: Request, end_ids: list[int]) -> None:
    if request.sampling.beam_width > 1:
        _refuse(
            "beam_width above 1",
            guided_decoding=request.guided_decoding,
            tools=may_call(request.tools),
            stop=request.stop,
            draft=request.draft,
            separate_reasoning=request.separate_reasoning,
        )
    # a grammar ends its answer with one of the model's own end IDs
    if field := grammar_field(request):
        has_other_end = request.end_id is not None and [request.end_id] != end_ids
        _refuse(
            field,
            min_tokens=request.sampling.min_tokens,
            ignore_eos=request.ignore_eos,
            end_id=has_other_end,
        )


def _refuse(field: str, **others: object) -> None:
    for name, is_set in others.items():
        if is_set:
            raise InvalidRequestError(
                f"{field} cannot be combined with {name}; leave out one of them"
            )


MAX_DRAFT_TOKENS = 4096


def check_draft(draft: Draft, limits: InputLimits) -> None:
    if not 0 < (length := len(draft.token_ids)) <= MAX_DRAFT_TOKENS:
        raise InvalidRequestError(
            f"draft.token_ids must have from 1 to {MAX_DRAFT_TOKENS} entries, not {length}"
        )
    limits.check_vocabulary("draft.token_ids", draft.token_ids)
    if (threshold := draft.acceptance_threshold) is not None and not 0 < threshold <= 1:
        raise InvalidRequestError(
            f"draft.acceptance_threshold must be above 0 and at most 1, not {threshold}"
        )
    if draft.logits is None:
        return
    if len(draft.logits) != 4 * length * limits.vocab_size:
        raise InvalidRequestError(
            f"draft.logits has {len(draft.logits)} bytes, but {length} rows of this model's {limits.vocab_size} "
            f"float32 numbers take {4 * length * limits.vocab_size}"
        )
    if not np.isfinite(
        np.frombuffer(draft.logits, np.float32).reshape(length, -1).max(axis=1)
    ).all():
        raise InvalidRequestError(
            "each row of draft.logits needs a finite number, and may hold neither NaN nor +inf"
        )


MAX_RETENTION_RANGES = 256
MAX_POSITION = 2**31 - 1


def check_retention(retention: Retention) -> None:
    if len(retention.ranges) > MAX_RETENTION_RANGES:
        raise InvalidRequestError(
            f"retention.ranges may have at most {MAX_RETENTION_RANGES} entries"
        )
    for index, each in enumerate(retention.ranges):
        name = f"retention.ranges[{index}]"
        require_range(f"{name}.start", each.start, 0, MAX_POSITION)
        require_range(f"{name}.end", each.end, each.start + 1, MAX_POSITION)
        _check_wish(f"{name}.", each.priority, each.duration_ms)
    in_order = sorted(enumerate(retention.ranges), key=lambda pair: pair[1].start)
    for (index, each), (next_index, following) in pairwise(in_order):
        if each.end is None or each.end > following.start:
            raise InvalidRequestError(
                f"retention.ranges[{index}] and retention.ranges[{next_index}] overlap at token {following.start}"
            )
    if retention.generated_priority is not None:
        _check_wish(
            "retention.generated_", retention.generated_priority, retention.generated_duration_ms
        )
    elif retention.generated_duration_ms is not None:
        raise InvalidRequestError("retention.generated_duration_ms needs generated_priority")


def _check_wish(prefix: str, priority: int, duration_ms: float | None) -> None:
    require_range(f"{prefix}priority", priority, 0, MAX_RETENTION_PRIORITY)
    require_duration(f"{prefix}duration_ms", duration_ms)


MAX_TOP_LOG_PROBS = 100

_NO_OUTPUT = OutputConfig()


def output_of(config: OutputConfig) -> OutputConfig | None:
    for name in ("log_probs", "prompt_log_probs"):
        require_range(name, getattr(config, name), 0, MAX_TOP_LOG_PROBS)
    if config.normalize_log_probs and config.log_probs is None:
        raise InvalidRequestError("normalize_log_probs needs log_probs")
    return None if config == _NO_OUTPUT else config


MAX_VIRTUAL_TOKENS = 16384


def virtual_tokens_of(table: PromptTable, limits: InputLimits) -> VirtualTokens:
    if table.width != limits.hidden_size:
        raise InvalidRequestError(
            f"prompt_table.width is {table.width}, but this model's is {limits.hidden_size}"
        )
    num_rows, excess = divmod(len(table.data), 4 * table.width)
    if excess or not 0 < num_rows <= MAX_VIRTUAL_TOKENS:
        raise InvalidRequestError(
            f"prompt_table.data has {len(table.data)} bytes, which are not 1 to {MAX_VIRTUAL_TOKENS} rows of "
            f"{table.width} float32 numbers"
        )
    if not np.isfinite(np.frombuffer(table.data, np.float32)).all():
        raise InvalidRequestError("prompt_table.data may hold only finite numbers")
    return VirtualTokens(limits.vocab_size, 4 * table.width, table.data)


def with_virtual_ids(prompt: list[int], virtual: VirtualTokens, always_in_front: bool) -> list[int]:
    own = range(virtual.first_id, virtual.first_id + len(virtual.rows) // virtual.row_bytes)
    if (highest := max(prompt)) < own.start:
        return [*own, *prompt]
    if always_in_front or highest not in own:
        allowed = own.start if always_in_front else own.stop
        raise InvalidRequestError(
            f"token ID {highest} in the prompt is neither real nor virtual (0 to {allowed - 1})"
        )
    return prompt
