"""Checks what a request wants back besides tokens, and estimates the memory that this takes."""

from baton.adapter import Adapter
from baton.errors import InvalidRequestError
from baton.messages import Task
from baton.request import OutputConfig, Request
from orchestrator.intake.limits import require_range

MAX_TOP_LOG_PROBS = 100
MAX_LOGITS_BYTES = 256 << 20  # of one request
MAX_OUTPUT_LOG_PROBS = 4_000_000  # likewise, counting the likeliest tokens'

_NO_OUTPUT = OutputConfig()
_LOG_PROB_BYTES, _TOP_ENTRY_BYTES = 300, 100  # as Python objects


def output_of(config: OutputConfig) -> OutputConfig | None:
    for name in ("log_probs", "prompt_log_probs"):
        require_range(name, getattr(config, name), 0, MAX_TOP_LOG_PROBS)
    if config.normalize_log_probs and config.log_probs is None:
        raise InvalidRequestError("normalize_log_probs needs log_probs")
    return None if config == _NO_OUTPUT else config


def brought_bytes(request: Request) -> int:
    """Of the tensors that come with it."""
    parts = [
        request.draft and request.draft.logits,
        request.prompt_table and request.prompt_table.data,
        request.adapter.weights if isinstance(request.adapter, Adapter) else None,
        request.encoder_input and request.encoder_input.features,
        *(image.data or image.embeddings for image in request.images),
    ]
    return sum(len(part) for part in parts if isinstance(part, bytes))


def checked_bulk_bytes(task: Task, vocab_size: int) -> int:
    """The most that the orchestrator holds of a task's bias, its logits and its prompt's log-probs."""
    num_bytes = sum(map(len, task.rules.bias)) if task.rules and task.rules.bias else 0
    if (output := task.output) is None:
        return num_bytes
    num_log_probs = 0 if output.log_probs is None else task.width * task.max_tokens * (1 + output.log_probs)
    if num_log_probs > MAX_OUTPUT_LOG_PROBS:
        raise InvalidRequestError(
            f"log_probs could come to {num_log_probs} values, and the limit is {MAX_OUTPUT_LOG_PROBS}: lower max_tokens"
        )
    rows = {"context_logits": len(task.prompt), "generation_logits": task.width * task.max_tokens}
    rows = {name: count for name, count in rows.items() if getattr(output, name)}
    if sum(rows.values()) > (max_rows := MAX_LOGITS_BYTES // (4 * vocab_size)):
        raise InvalidRequestError(
            f"{' and '.join(rows)} could come to {sum(rows.values())} rows, and the limit is {max_rows} "
            f"({MAX_LOGITS_BYTES >> 20} MiB): shorten the prompt, or lower max_tokens"
        )
    if output.prompt_log_probs is not None:
        num_bytes += len(task.prompt) * (_LOG_PROB_BYTES + output.prompt_log_probs * _TOP_ENTRY_BYTES)
    return num_bytes + sum(rows.values()) * 4 * vocab_size
