"""What a request's settings mean for a sequence: how its next token is sampled, and when it ends.

This is the scheduler's side of sampling. It builds the `SamplingMetadata` that a step plan carries
to the sampler, and checks the stop conditions on each token that comes back.
"""

from dataclasses import replace

from baton.messages import LogitsRules, TokenizedRequest, TopPDecay
from baton.request import Draft
from baton.response import FinishReason
from model_engine.request import GrammarMatcher, Sequence
from model_engine.step_plan import DraftAcceptance, SamplingExtras, SamplingMetadata, TokenHistory
from model_engine.structured_outputs.grammar import GrammarError

_NO_RULES = LogitsRules()


def build_sampling_metadata(
    sequence: Sequence, grammar: GrammarMatcher | None = None
) -> SamplingMetadata:
    """Returns how to sample the token that follows a sequence's scheduled tokens."""
    tokenized = sequence.tokenized
    token_ids = sequence.token_ids
    position = max(sequence.num_scheduled, len(token_ids))
    banned_ids = []
    if position - len(tokenized.prompt_token_ids) < tokenized.sampling.min_tokens:
        stop_ids = [word[0] for word in tokenized.stop_words if len(word) == 1]
        banned_ids = tokenized.end_ids + stop_ids
    num_final = len(token_ids) - sequence.num_draft_tokens
    # This runs for every token, and positional arguments are quicker than keywords.
    history = TokenHistory(
        token_ids, len(tokenized.prompt_token_ids), num_final, token_ids[num_final:]
    )
    metadata = SamplingMetadata(tokenized.sampling, sequence.index, position, banned_ids, history)
    acceptance = _build_draft_acceptance(sequence, tokenized.draft) if tokenized.draft else None
    if tokenized.logits_rules or tokenized.output_config or tokenized.beam_settings or acceptance:
        return _add_extras(metadata, sequence, grammar, acceptance)
    return metadata


def remaining_draft_tokens(sequence: Sequence) -> list[int]:
    """Returns the rest of the draft that a request supplied, or nothing once the output differs."""
    draft = sequence.tokenized.draft
    num_outputs = sequence.num_outputs
    if draft is None or num_outputs >= len(draft.token_ids):
        return []
    if (
        sequence.token_ids[len(sequence.tokenized.prompt_token_ids) :]
        != draft.token_ids[:num_outputs]
    ):
        return []
    return draft.token_ids[num_outputs:]


def can_overlap(tokenized: TokenizedRequest) -> bool:
    """Returns whether a request allows overlap scheduling.

    It does if a token's sampling can be planned before the host knows the token in front of it.
    Of the logits rules, only a bias allows that.
    """
    if tokenized.beam_settings or tokenized.draft:
        return False
    if tokenized.output_config and tokenized.output_config.normalize_log_probs:
        return False
    return tokenized.logits_rules is None or tokenized.logits_rules == LogitsRules(
        bias=tokenized.logits_rules.bias
    )


def check_stop(
    tokenized: TokenizedRequest, token_ids: list[int]
) -> tuple[FinishReason | None, list[int] | None]:
    """Returns why the newest token ends a sequence, if it does, and any stop word that matched."""
    num_outputs = len(token_ids) - len(tokenized.prompt_token_ids)
    if num_outputs > tokenized.sampling.min_tokens:
        if token_ids[-1] in tokenized.end_ids:
            return FinishReason.END_ID, None
        for word in tokenized.stop_words:
            if len(word) <= num_outputs and token_ids[-len(word) :] == word:
                return FinishReason.STOP_WORDS, word
    # The length is checked second, because an output that stops at its last allowed token is whole.
    if num_outputs >= tokenized.max_tokens:
        return FinishReason.LENGTH, None
    draft = tokenized.draft
    if draft and draft.verify_only and token_ids[-num_outputs:] != draft.token_ids[:num_outputs]:
        return FinishReason.LENGTH, None
    return None, None


def _build_draft_acceptance(sequence: Sequence, draft: Draft) -> DraftAcceptance | None:
    """Returns how to judge the request's next draft token, if a relaxed rule applies to it."""
    if not (draft.logits or draft.acceptance_threshold):
        return None
    draft_ids = remaining_draft_tokens(sequence)
    if not draft_ids:
        return None
    logits = draft.logits
    if logits:
        row_bytes = len(logits) // len(draft.token_ids)
        start = sequence.num_outputs * row_bytes
        logits = logits[start : start + row_bytes]
    return DraftAcceptance(draft_ids[0], draft.acceptance_threshold, logits)


def _add_extras(
    metadata: SamplingMetadata,
    sequence: Sequence,
    grammar: GrammarMatcher | None,
    acceptance: DraftAcceptance | None,
) -> SamplingMetadata:
    """Returns `metadata` with the request's logits rules, beam search and optional outputs."""
    tokenized = sequence.tokenized
    token_ids = sequence.token_ids
    rules = tokenized.logits_rules or _NO_RULES

    allowed = None
    failure = None
    if rules.allowed_token_masks:
        allowed = rules.allowed_token_masks[
            min(sequence.num_outputs, len(rules.allowed_token_masks) - 1)
        ]
    if grammar:
        try:
            allowed = grammar.allowed(sequence.index)
        except GrammarError as error:
            failure = f"the grammar cannot be followed any further: {error}"

    num_candidates = 0
    if tokenized.beam_settings:
        # With this many, one beam could supply all the live beams even if its best tokens end it.
        num_candidates = (
            tokenized.num_sequences + len(tokenized.end_ids) + len(tokenized.stop_words)
        )

    banned_ids = [
        *metadata.banned_ids,
        *_find_bad_word_bans(rules, token_ids),
        *tokenized.drop_virtual_tokens(_find_ngram_bans(rules, token_ids)),
    ]
    sampling = metadata.sampling
    if rules.top_p_decay:
        top_p = _decay_top_p(sampling.top_p, rules.top_p_decay, metadata.history.output())
        sampling = replace(sampling, top_p=top_p)
    extras = SamplingExtras(
        bias=rules.bias,
        post_processors=rules.post_processors,
        allowed=allowed,
        output=tokenized.output_config,
        num_candidates=num_candidates,
        failure_reason=failure,
        draft_acceptance=acceptance,
    )
    return replace(metadata, sampling=sampling, banned_ids=banned_ids, extras=extras)


def _decay_top_p(top_p: float, decay: TopPDecay, output: list[int]) -> float:
    """Returns `top_p`, decayed once for each output token since the last reset token."""
    num_steps = output[::-1].index(decay.reset_id) if decay.reset_id in output else len(output)
    return max(top_p * decay.factor**num_steps, min(top_p, decay.minimum))


def _find_bad_word_bans(rules: LogitsRules, token_ids: list[int]) -> list[int]:
    """Returns the tokens that would complete a bad word."""
    return [
        word[-1]
        for word in rules.bad_words
        if len(word) == 1 or token_ids[1 - len(word) :] == word[:-1]
    ]


def _find_ngram_bans(rules: LogitsRules, token_ids: list[int]) -> list[int]:
    """Returns the tokens that would repeat an n-gram: those that have followed the last n - 1."""
    size = rules.no_repeat_ngram_size
    if size == 0 or size > len(token_ids):
        return []
    if size == 1:
        return token_ids
    tail = token_ids[1 - size :]
    banned_ids = []
    # `index` is far quicker than a loop, and is sure to find the sequence's last token at its end.
    match_end = token_ids.index(tail[-1], size - 2)
    while match_end < len(token_ids) - 1:
        if token_ids[match_end + 2 - size : match_end + 1] == tail:
            banned_ids.append(token_ids[match_end + 1])
        match_end = token_ids.index(tail[-1], match_end + 1)
    return banned_ids
