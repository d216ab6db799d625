"""Estimates the memory that a request will take, from its lengths alone.

Bulk is all that a request holds besides its prompt's and its answer's tokens. A setting that a call's prompts share
counts for each of them, because each takes a copy to its workers.
"""

from baton.adapter import Adapter
from baton.errors import InvalidRequestError
from baton.messages import LogitsRules, TokenizedRequest
from baton.request import Request
from orchestrator.inputs.limits import InputLimits

MAX_LOGITS_BYTES = 256 << 20  # of one request

# As Python objects:
_SEQUENCE_BYTES = 2048
_LIST_BYTES = 64
_TOKEN_ID_BYTES = 40
_POINTER_BYTES = 8
_RANGE_BYTES = 256

# As Python objects:
_LOG_PROB_BYTES = 300
_TOP_ENTRY_BYTES = 100


def log_prob_bytes(num_top: int) -> int:
    """The size of one token's log-prob, with those of the `num_top` likeliest tokens."""
    return _LOG_PROB_BYTES + num_top * _TOP_ENTRY_BYTES


def brought_bytes(request: Request) -> dict[str, int]:
    """The size of the tensors and files that come with a request, by field."""
    images = sum(len(image.data or image.embeddings or b"") for image in request.images)
    parts = {
        "draft": request.draft and request.draft.logits,
        "prompt_table": request.prompt_table and request.prompt_table.data,
        "adapter": request.adapter.weights if isinstance(request.adapter, Adapter) else None,
        "encoder_input": request.encoder_input and request.encoder_input.features,
    }
    return {name: len(part) for name, part in parts.items() if isinstance(part, bytes)} | {
        "images": images
    }


def rules_bytes(request: Request, rules: LogitsRules | None) -> dict[str, int]:
    """The size of a task's biases, banned words and grammar, by the field that they came from."""
    if rules is None:
        return {}
    bias_field = "logit_bias" if request.embedding_bias is None else "embedding_bias"
    words_field = "bad_strings" if request.bad_strings else "bad_words"
    grammar_field = "guided_decoding" if request.guided_decoding else "tools"
    return {
        bias_field: sum(map(len, rules.bias or ())),
        words_field: _runs_bytes(rules.bad_words),
        grammar_field: len(rules.grammar or ""),
    }


def task_bytes(
    request: Request, tokenized: TokenizedRequest, limits: InputLimits
) -> dict[str, int]:
    """The rest of a request's bulk, by field."""
    sizes = brought_bytes(request) | logits_bytes(tokenized, limits.vocab_size)
    sizes["beam_width" if tokenized.beams else "num_return_sequences"] = (
        tokenized.width - 1
    ) * _SEQUENCE_BYTES
    sizes["stop_words"] = _runs_bytes(tokenized.stop_words)
    if request.include_input_in_output:
        sizes["include_input_in_output"] = tokenized.width * len(tokenized.prompt) * _POINTER_BYTES
    if tokenized.retention:
        sizes["retention"] = len(tokenized.retention.ranges) * _RANGE_BYTES
    if tokenized.virtual and not request.prompt_table:
        sizes["adapter"] = sizes.get("adapter", 0) + len(tokenized.virtual.rows)
    if tokenized.output and tokenized.output.prompt_log_probs is not None:
        sizes["prompt_log_probs"] = len(tokenized.prompt) * log_prob_bytes(
            tokenized.output.prompt_log_probs
        )
    if tokenized.pooling and tokenized.pooling.method == "none":
        sizes["pooling"] = len(tokenized.prompt) * 4 * limits.hidden_size
    elif tokenized.output and tokenized.output.encoder_output and not tokenized.pooling:
        sizes["encoder_output"] = len(tokenized.prompt) * 4 * limits.hidden_size
    return sizes


def count_log_probs(request: Request, tokenized: TokenizedRequest) -> int:
    """How many values of log-probs the request asks for in its output.

    One that sets no length and may end by itself is seldom near the end of the context, so only its `min_tokens`
    count. The budget for answers in progress bounds the rest.
    """
    if tokenized.output is None or tokenized.output.log_probs is None:
        return 0
    may_end_early = request.max_tokens is None and not request.ignore_eos
    num_tokens = tokenized.sampling.min_tokens if may_end_early else tokenized.max_tokens
    return tokenized.width * num_tokens * (1 + tokenized.output.log_probs)


def logits_bytes(tokenized: TokenizedRequest, vocab_size: int) -> dict[str, int]:
    """The most that the task's logits can take, by the field that asks for them. Refuses too many."""
    rows = {
        "context_logits": len(tokenized.prompt),
        "generation_logits": tokenized.width * tokenized.max_tokens,
    }
    rows = {
        name: count
        for name, count in rows.items()
        if tokenized.output and getattr(tokenized.output, name)
    }
    max_rows = MAX_LOGITS_BYTES // (4 * vocab_size)
    if sum(rows.values()) > max_rows:
        raise InvalidRequestError(
            f"{' and '.join(rows)} could come to {sum(rows.values())} rows, and the limit is {max_rows} "
            f"({MAX_LOGITS_BYTES >> 20} MiB): shorten the prompt, or lower max_tokens"
        )
    return {name: count * 4 * vocab_size for name, count in rows.items()}


def _runs_bytes(runs: list[list[int]]) -> int:
    return len(runs) * _LIST_BYTES + sum(map(len, runs)) * _TOKEN_ID_BYTES
