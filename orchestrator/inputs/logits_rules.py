"""From a request's biases, bans and post-processors to a task's rules."""

from collections.abc import Sequence

import numpy as np
from tokenizers import Tokenizer

from baton.errors import InvalidRequestError
from baton.messages import LogitBias, LogitsRules, TopPDecay
from baton.request import Request, SamplingConfig
from orchestrator.inputs.limits import InputLimits, require_entries, require_range
from orchestrator.inputs.parsed_input import ParsedInput
from orchestrator.inputs.sampling_params import require_defaults

MAX_BAD_WORDS = 1024  # of each kind
MAX_BAD_WORD_LENGTH = 256  # characters or tokens
MAX_LOGIT_BIAS = 100
RULE_FIELDS = (
    "embedding_bias",
    "logit_bias",
    "bad_words",
    "bad_strings",
    "sampling",
    "logits_post_processors",
)

_NO_RULES = LogitsRules()


def rules_of(
    request: Request,
    reading: ParsedInput,
    grammar: str | None,
    limits: InputLimits,
    tokenizer: Tokenizer | None,
    model_bad_words: Sequence[list[int]],
) -> LogitsRules | None:
    """Validates the request's RULE_FIELDS, and reads no other. Returns None if they ask for nothing."""
    rules = LogitsRules(
        bias=_bias(request, limits),
        bad_words=[*model_bad_words, *_bad_words(request, limits, tokenizer)],
        no_repeat_ngram_size=request.sampling.no_repeat_ngram_size,
        top_p_decay=_top_p_decay(request.sampling, limits),
        post_processors=_post_processors(request.logits_post_processors, limits),
        grammar=grammar,
        allowed=() if grammar else reading.allowed,
    )
    return None if rules == _NO_RULES else rules


def _bias(request: Request, limits: InputLimits) -> LogitBias | None:
    if request.embedding_bias is None and not request.logit_bias:
        return None
    dense = np.zeros(limits.vocab_size, np.float32)
    if request.embedding_bias is not None:
        if len(request.embedding_bias) != limits.vocab_size:
            raise InvalidRequestError(
                f"embedding_bias has {len(request.embedding_bias)} numbers, "
                f"and the vocabulary has {limits.vocab_size} tokens"
            )
        with np.errstate(over="ignore"):
            dense[:] = request.embedding_bias
        if not (dense < np.inf).all():
            raise InvalidRequestError("embedding_bias may hold -inf, but neither NaN nor +inf")
    limits.check_vocabulary("logit_bias", request.logit_bias)
    for value in request.logit_bias.values():
        require_range("each logit_bias", value, -MAX_LOGIT_BIAS, MAX_LOGIT_BIAS)
    dense[list(request.logit_bias)] += np.array(list(request.logit_bias.values()), np.float32)
    token_ids = np.flatnonzero(dense).astype(np.int64)
    return LogitBias(token_ids.tobytes(), dense[token_ids].tobytes()) if len(token_ids) else None


def _bad_words(
    request: Request, limits: InputLimits, tokenizer: Tokenizer | None
) -> list[list[int]]:
    for name in ("bad_words", "bad_strings"):
        require_entries(name, getattr(request, name), MAX_BAD_WORDS, MAX_BAD_WORD_LENGTH)
    limits.check_vocabulary(
        "bad_words", [token_id for word in request.bad_words for token_id in word]
    )
    if not request.bad_strings:
        return request.bad_words
    if tokenizer is None:
        raise InvalidRequestError("bad_strings need a tokenizer, and the model has none")
    spellings = [
        each
        for text in request.bad_strings
        for each in (text.removeprefix(" "), " " + text.removeprefix(" "))
    ]
    words = [
        each.ids
        for each in tokenizer.encode_batch_fast(spellings, add_special_tokens=False)
        if each.ids
    ]
    limits.check_vocabulary("bad_strings", [token_id for word in words for token_id in word])
    return request.bad_words + words


def _top_p_decay(config: SamplingConfig, limits: InputLimits) -> TopPDecay | None:
    if config.top_p_decay == 1:
        require_defaults(config, "top_p_decay below 1", "top_p_min", "top_p_reset_id")
        return None
    require_range("top_p_reset_id", config.top_p_reset_id, 0, limits.vocab_size - 1)
    return TopPDecay(config.top_p_decay, config.top_p_min, config.top_p_reset_id)


def _post_processors(names: list[str], limits: InputLimits) -> tuple[str, ...]:
    for name in names:
        if name not in limits.post_processors:
            known = ", ".join(sorted(limits.post_processors)) or "none"
            raise InvalidRequestError(
                f"logits_post_processors names {name[:100]!r}, and the cluster has {known}"
            )
    if len(set(names)) < len(names):
        raise InvalidRequestError("logits_post_processors names one twice")
    return tuple(names)
