"""Builds a request's `LogitsRules`: biases, bad words, n-gram bans, top-p decay, post-processors.

These are the less common ways to steer sampling. Most requests have none, and the workers then
skip them all. The parameters that every request has are in sampling_params.py.
"""

from collections.abc import Sequence

import numpy as np
from tokenizers import Tokenizer

from baton.errors import InvalidRequestError
from baton.messages import LogitBias, LogitsRules, TopPDecay
from baton.request import Request, SamplingConfig
from orchestrator.inputs.limits import InputLimits, require_entries, require_range
from orchestrator.inputs.parsed_input import ParsedInput
from orchestrator.inputs.sampling_params import require_defaults

MAX_BAD_WORDS = 1024  # in each of bad_words and bad_strings
MAX_BAD_WORD_LENGTH = 256  # characters or tokens
MAX_LOGIT_BIAS = 100
# This must list every field of `Request` that `build_logits_rules` reads. The requests of one call
# share their rules if they share these fields.
RULE_FIELDS = (
    "embedding_bias",
    "logit_bias",
    "bad_words",
    "bad_strings",
    "sampling",
    "logits_post_processors",
)

_NO_RULES = LogitsRules()


def build_logits_rules(
    request: Request,
    parsed: ParsedInput,
    grammar: str | None,
    limits: InputLimits,
    tokenizer: Tokenizer | None,
    model_bad_words: Sequence[list[int]],
) -> LogitsRules | None:
    """Validates the request's RULE_FIELDS and returns its rules, or None if there are none.

    The rules include the model's own bad words. A grammar replaces the model's own token masks.
    """
    rules = LogitsRules(
        bias=_build_bias(request, limits),
        bad_words=[*model_bad_words, *_build_bad_words(request, limits, tokenizer)],
        no_repeat_ngram_size=request.sampling.no_repeat_ngram_size,
        top_p_decay=_build_top_p_decay(request.sampling, limits),
        post_processors=_check_post_processors(request.logits_post_processors, limits),
        grammar=grammar,
        allowed_token_masks=() if grammar else parsed.allowed_token_masks,
    )
    return None if rules == _NO_RULES else rules


def _build_bias(request: Request, limits: InputLimits) -> LogitBias | None:
    """Adds up the dense `embedding_bias` and the sparse `logit_bias`, and keeps what is not 0."""
    if request.embedding_bias is None and not request.logit_bias:
        return None
    dense = np.zeros(limits.vocab_size, np.float32)
    if request.embedding_bias is not None:
        if len(request.embedding_bias) != limits.vocab_size:
            raise InvalidRequestError(
                f"embedding_bias has {len(request.embedding_bias)} numbers, "
                f"and the vocabulary has {limits.vocab_size} tokens"
            )
        with np.errstate(over="ignore"):  # a value beyond float32 becomes an infinity
            dense[:] = request.embedding_bias
        if not (dense < np.inf).all():
            raise InvalidRequestError("embedding_bias may hold -inf, but neither NaN nor +inf")
    limits.check_vocabulary("logit_bias", request.logit_bias)
    for value in request.logit_bias.values():
        require_range("each logit_bias", value, -MAX_LOGIT_BIAS, MAX_LOGIT_BIAS)
    dense[list(request.logit_bias)] += np.array(list(request.logit_bias.values()), np.float32)
    token_ids = np.flatnonzero(dense).astype(np.int64)
    return LogitBias(token_ids.tobytes(), dense[token_ids].tobytes()) if len(token_ids) else None


def _build_bad_words(
    request: Request, limits: InputLimits, tokenizer: Tokenizer | None
) -> list[list[int]]:
    """Returns the token sequences that `bad_words` and `bad_strings` ban."""
    require_entries("bad_words", request.bad_words, MAX_BAD_WORDS, MAX_BAD_WORD_LENGTH)
    require_entries("bad_strings", request.bad_strings, MAX_BAD_WORDS, MAX_BAD_WORD_LENGTH)
    token_ids = [token_id for word in request.bad_words for token_id in word]
    limits.check_vocabulary("bad_words", token_ids)
    if not request.bad_strings:
        return request.bad_words
    if tokenizer is None:
        raise InvalidRequestError("bad_strings need a tokenizer, and the model has none")
    # A word has other tokens after a space, so each string is banned both without and with one.
    spellings = []
    for text in request.bad_strings:
        without_space = text.removeprefix(" ")
        spellings += [without_space, " " + without_space]
    encodings = tokenizer.encode_batch_fast(spellings, add_special_tokens=False)
    words = [encoding.ids for encoding in encodings if encoding.ids]
    limits.check_vocabulary("bad_strings", [token_id for word in words for token_id in word])
    return request.bad_words + words


def _build_top_p_decay(config: SamplingConfig, limits: InputLimits) -> TopPDecay | None:
    if config.top_p_decay == 1:
        require_defaults(config, ("top_p_min", "top_p_reset_id"), needs="top_p_decay below 1")
        return None
    require_range("top_p_reset_id", config.top_p_reset_id, 0, limits.vocab_size - 1)
    return TopPDecay(config.top_p_decay, config.top_p_min, config.top_p_reset_id)


def _check_post_processors(names: list[str], limits: InputLimits) -> tuple[str, ...]:
    """Returns the names, each of which must be one of the cluster's logits post-processors."""
    for name in names:
        if name not in limits.post_processors:
            known = ", ".join(sorted(limits.post_processors)) or "none"
            raise InvalidRequestError(
                f"logits_post_processors names {name[:100]!r}, and the cluster has {known}"
            )
    if len(set(names)) < len(names):
        raise InvalidRequestError("logits_post_processors names one twice")
    return tuple(names)
