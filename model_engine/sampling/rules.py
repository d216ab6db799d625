"""What a task's settings mean for a sequence: how its next token is drawn, and when it ends."""

from dataclasses import replace

from baton.messages import LogitsRules, TokenizedRequest, TopPDecay
from baton.request import Draft
from baton.response import FinishReason
from model_engine.request import Guide, Sequence
from model_engine.step_plan import DraftAcceptance, SamplingExtras, SamplingMetadata, TokenHistory
from model_engine.structured_outputs.grammar import GrammarError

_NO_RULES = LogitsRules()


def next_draw(sequence: Sequence, guide: Guide | None = None) -> SamplingMetadata:
    """For the token that follows the scheduled ones."""
    tokenized = sequence.tokenized
    token_ids = sequence.token_ids
    position = max(sequence.num_scheduled, len(token_ids))
    banned_ids = []
    if position - len(tokenized.prompt) < tokenized.sampling.min_tokens:
        banned_ids = tokenized.end_ids + [
            word[0] for word in tokenized.stop_words if len(word) == 1
        ]
    num_final = len(token_ids) - sequence.num_draft_tokens
    history = TokenHistory(token_ids, len(tokenized.prompt), num_final, token_ids[num_final:])
    draw = SamplingMetadata(tokenized.sampling, sequence.index, position, banned_ids, history)
    leniency = _leniency(sequence, tokenized.draft) if tokenized.draft else None
    return (
        _with_extras(draw, sequence, guide, leniency)
        if tokenized.rules or tokenized.output or tokenized.beams or leniency
        else draw
    )


def rest_of_draft(sequence: Sequence) -> list[int]:
    """Of the caller's, for as long as the output has followed it."""
    draft = sequence.tokenized.draft
    done = sequence.num_outputs
    if draft is None or done >= len(draft.token_ids):
        return []
    return (
        draft.token_ids[done:]
        if sequence.token_ids[len(sequence.tokenized.prompt) :] == draft.token_ids[:done]
        else []
    )


def can_overlap(tokenized: TokenizedRequest) -> bool:
    """Whether a draw can be planned before the token in front of it is known."""
    if (
        tokenized.beams
        or tokenized.draft
        or (tokenized.output and tokenized.output.normalize_log_probs)
    ):
        return False
    return tokenized.rules is None or tokenized.rules == LogitsRules(bias=tokenized.rules.bias)


def finish_of(
    tokenized: TokenizedRequest, token_ids: list[int]
) -> tuple[FinishReason | None, list[int] | None]:
    """Why the newest token ends a sequence, if it does, and the stop word that matched."""
    num_outputs = len(token_ids) - len(tokenized.prompt)
    if num_outputs > tokenized.sampling.min_tokens:
        if token_ids[-1] in tokenized.end_ids:
            return FinishReason.END_ID, None
        for word in tokenized.stop_words:
            if len(word) <= num_outputs and token_ids[-len(word) :] == word:
                return FinishReason.STOP_WORDS, word
    # only now: an answer that ends in its last allowed token is whole
    if num_outputs >= tokenized.max_tokens:
        return FinishReason.LENGTH, None
    if (
        tokenized.draft
        and tokenized.draft.verify_only
        and token_ids[-num_outputs:] != tokenized.draft.token_ids[:num_outputs]
    ):
        return FinishReason.LENGTH, None
    return None, None


def _leniency(sequence: Sequence, draft: Draft) -> DraftAcceptance | None:
    if not ((draft.logits or draft.acceptance_threshold) and (rest := rest_of_draft(sequence))):
        return None
    row_bytes = len(draft.logits or b"") // len(draft.token_ids)
    start = sequence.num_outputs * row_bytes
    return DraftAcceptance(
        rest[0],
        draft.acceptance_threshold,
        draft.logits and draft.logits[start : start + row_bytes],
    )


def _with_extras(
    draw: SamplingMetadata,
    sequence: Sequence,
    guide: Guide | None,
    leniency: DraftAcceptance | None,
) -> SamplingMetadata:
    tokenized = sequence.tokenized
    token_ids = sequence.token_ids
    rules = sequence.tokenized.rules or _NO_RULES
    allowed = (
        rules.allowed[min(sequence.num_outputs, len(rules.allowed) - 1)] if rules.allowed else None
    )
    refusal = None
    try:
        allowed = guide.allowed(sequence.index) if guide else allowed
    except GrammarError as error:
        refusal = f"the grammar cannot be followed any further: {error}"
    # With so many, a beam could supply all the live ones even if its best tokens all end it.
    num_candidates = (
        tokenized.width + len(tokenized.end_ids) + len(tokenized.stop_words)
        if tokenized.beams
        else 0
    )
    banned_ids = _bad_word_ends(rules, token_ids) + tokenized.without_virtual(
        _ngram_ends(rules, token_ids)
    )
    sampling = draw.sampling
    if rules.top_p_decay:
        sampling = replace(
            sampling, top_p=_decayed(sampling.top_p, rules.top_p_decay, draw.history.output())
        )
    return replace(
        draw,
        sampling=sampling,
        banned_ids=[*draw.banned_ids, *banned_ids],
        extras=SamplingExtras(
            rules.bias,
            rules.post_processors,
            allowed,
            tokenized.output,
            num_candidates,
            refusal,
            leniency,
        ),
    )


def _decayed(top_p: float, decay: TopPDecay, output: list[int]) -> float:
    steps = output[::-1].index(decay.reset_id) if decay.reset_id in output else len(output)
    return max(top_p * decay.factor**steps, min(top_p, decay.minimum))


def _bad_word_ends(rules: LogitsRules, token_ids: list[int]) -> list[int]:
    return [
        word[-1]
        for word in rules.bad_words
        if len(word) == 1 or token_ids[1 - len(word) :] == word[:-1]
    ]


def _ngram_ends(rules: LogitsRules, token_ids: list[int]) -> list[int]:
    """The tokens that have followed the sequence's last n - 1 before."""
    if (size := rules.no_repeat_ngram_size) <= 1:
        return token_ids if size else []
    tail = token_ids[1 - size :]
    ends = []
    last = size - 3
    # `index` is far quicker than a loop, and is sure to find the sequence's last token at its end.
    while (
        size <= len(token_ids)
        and (last := token_ids.index(tail[-1], last + 1)) < len(token_ids) - 1
    ):
        if token_ids[last + 2 - size : last + 1] == tail:
            ends.append(token_ids[last + 1])
    return ends
