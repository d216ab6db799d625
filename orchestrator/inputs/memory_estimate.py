"""Estimates the memory that a request will hold, from its lengths alone, for admission control.

*Bulk* is all that a request holds besides the tokens of its prompt and its output: logits, biases,
grammars, images, adapter files and so on. It is reported by request field, so that an error can
name the largest. A setting that a call's prompts share counts for each of them, because each takes
a copy to its workers.
"""

from baton.adapter import Adapter
from baton.errors import InvalidRequestError
from baton.messages import LogitsRules, TokenizedRequest
from baton.request import Request
from orchestrator.inputs.limits import FLOAT32_BYTES, InputLimits

MAX_LOGITS_BYTES = 256 << 20  # of the logits that one request returns

# These are the approximate sizes of Python objects.
_POINTER_BYTES = 8
_TOKEN_ID_BYTES = 40
_LIST_BYTES = 64
_SEQUENCE_BYTES = 2048
_RETENTION_RANGE_BYTES = 256
_LOG_PROB_BYTES = 300
_TOP_LOG_PROB_BYTES = 100


def estimate_bulk_bytes(
    request: Request, tokenized: TokenizedRequest, limits: InputLimits
) -> dict[str, int]:
    """Returns a request's bulk by field, except for what `estimate_rules_bytes` counts.

    It refuses a request that asks for more than MAX_LOGITS_BYTES of logits.
    """
    num_prompt_tokens = len(tokenized.prompt_token_ids)
    sizes = count_attached_bytes(request) | _estimate_logits_bytes(tokenized, limits.vocab_size)
    sequences_field = "beam_width" if tokenized.beam_settings else "num_return_sequences"
    sizes[sequences_field] = (tokenized.num_sequences - 1) * _SEQUENCE_BYTES
    sizes["stop_words"] = _token_lists_bytes(tokenized.stop_words)
    if request.include_input_in_output:
        sizes["include_input_in_output"] = (
            tokenized.num_sequences * num_prompt_tokens * _POINTER_BYTES
        )
    if tokenized.retention:
        sizes["retention"] = len(tokenized.retention.ranges) * _RETENTION_RANGE_BYTES
    if tokenized.virtual_tokens and not request.prompt_table:
        sizes["adapter"] = sizes.get("adapter", 0) + len(tokenized.virtual_tokens.rows)
    output = tokenized.output_config
    if output and output.prompt_log_probs is not None:
        sizes["prompt_log_probs"] = num_prompt_tokens * log_prob_bytes(output.prompt_log_probs)
    if tokenized.pooling and tokenized.pooling.method == "none":
        sizes["pooling"] = num_prompt_tokens * limits.hidden_size * FLOAT32_BYTES
    elif output and output.encoder_output and not tokenized.pooling:
        sizes["encoder_output"] = num_prompt_tokens * limits.hidden_size * FLOAT32_BYTES
    return sizes


def estimate_rules_bytes(request: Request, rules: LogitsRules | None) -> dict[str, int]:
    """Returns the size of a request's bias, bad words and grammar, by the field that set each."""
    if rules is None:
        return {}
    bias_field = "logit_bias" if request.embedding_bias is None else "embedding_bias"
    words_field = "bad_strings" if request.bad_strings else "bad_words"
    grammar_field = "guided_decoding" if request.guided_decoding else "tools"
    return {
        bias_field: sum(map(len, rules.bias or ())),
        words_field: _token_lists_bytes(rules.bad_words),
        grammar_field: len(rules.grammar or ""),
    }


def count_attached_bytes(request: Request) -> dict[str, int]:
    """Returns the size of the tensors and files that are attached to a request, by field."""
    attachments = {
        "draft": request.draft and request.draft.logits,
        "prompt_table": request.prompt_table and request.prompt_table.data,
        "adapter": request.adapter.weights if isinstance(request.adapter, Adapter) else None,
        "encoder_input": request.encoder_input and request.encoder_input.features,
    }
    sizes = {field: len(data) for field, data in attachments.items() if isinstance(data, bytes)}
    sizes["images"] = sum(len(image.data or image.embeddings or b"") for image in request.images)
    return sizes


def log_prob_bytes(num_top: int) -> int:
    """Returns the size of one token's log-prob, together with its `num_top` top log-probs."""
    return _LOG_PROB_BYTES + num_top * _TOP_LOG_PROB_BYTES


def count_log_probs(request: Request, tokenized: TokenizedRequest) -> int:
    """Returns how many log-probs the request asks for in its output, top log-probs included.

    A request that sets no `max_tokens` and may stop at an end token seldom fills the context, so
    only its `min_tokens` count. The budget in service/output_budget.py bounds the rest.
    """
    if tokenized.output_config is None or tokenized.output_config.log_probs is None:
        return 0
    may_end_early = request.max_tokens is None and not request.ignore_eos
    num_tokens = tokenized.sampling.min_tokens if may_end_early else tokenized.max_tokens
    return tokenized.num_sequences * num_tokens * (1 + tokenized.output_config.log_probs)


def _estimate_logits_bytes(tokenized: TokenizedRequest, vocab_size: int) -> dict[str, int]:
    """Returns the most that the requested logits can take, by field, and refuses too many."""
    num_rows = {}
    if tokenized.output_config and tokenized.output_config.context_logits:
        num_rows["context_logits"] = len(tokenized.prompt_token_ids)
    if tokenized.output_config and tokenized.output_config.generation_logits:
        num_rows["generation_logits"] = tokenized.num_sequences * tokenized.max_tokens
    row_bytes = vocab_size * FLOAT32_BYTES
    total_rows = sum(num_rows.values())
    max_rows = MAX_LOGITS_BYTES // row_bytes
    if total_rows > max_rows:
        raise InvalidRequestError(
            f"{' and '.join(num_rows)} could come to {total_rows} rows, and the limit is "
            f"{max_rows} ({MAX_LOGITS_BYTES >> 20} MiB): shorten the prompt, or lower max_tokens"
        )
    return {field: count * row_bytes for field, count in num_rows.items()}


def _token_lists_bytes(token_lists: list[list[int]]) -> int:
    return len(token_lists) * _LIST_BYTES + sum(map(len, token_lists)) * _TOKEN_ID_BYTES
