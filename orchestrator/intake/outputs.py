"""Checks what a request wants back besides tokens."""

from baton.errors import InvalidRequestError
from baton.messages import Task
from baton.request import OutputConfig
from orchestrator.intake.limits import require_range

MAX_TOP_LOG_PROBS = 100
MAX_LOGITS_BYTES = 256 << 20  # of one request

_NO_OUTPUT = OutputConfig()


def output_of(config: OutputConfig) -> OutputConfig | None:
    for name in ("log_probs", "prompt_log_probs"):
        require_range(name, getattr(config, name), 0, MAX_TOP_LOG_PROBS)
    if config.normalize_log_probs and config.log_probs is None:
        raise InvalidRequestError("normalize_log_probs needs log_probs")
    return None if config == _NO_OUTPUT else config


def logits_bytes(task: Task, vocab_size: int) -> dict[str, int]:
    """The most that the task's logits can take, by the field that asks for them. Refuses too many."""
    rows = {"context_logits": len(task.prompt), "generation_logits": task.width * task.max_tokens}
    rows = {name: count for name, count in rows.items() if task.output and getattr(task.output, name)}
    max_rows = MAX_LOGITS_BYTES // (4 * vocab_size)
    if sum(rows.values()) > max_rows:
        raise InvalidRequestError(
            f"{' and '.join(rows)} could come to {sum(rows.values())} rows, and the limit is {max_rows} "
            f"({MAX_LOGITS_BYTES >> 20} MiB): shorten the prompt, or lower max_tokens"
        )
    return {name: count * 4 * vocab_size for name, count in rows.items()}
