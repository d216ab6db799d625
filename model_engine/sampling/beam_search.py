"""One step of a beam search, by transformers' rules. It keeps nothing but scores, so any worker can take the next."""

from baton.messages import BeamExtension, BeamSettings, BeamStep, Token
from model_engine.request import EngineRequest
from model_engine.sampling.rules import finish_of


def extend_beams(request: EngineRequest) -> BeamStep:
    """Chooses among the candidates of all the beams, and notes the scores of those that end."""
    tokenized = request.tokenized
    settings = request.tokenized.beams
    beams = request.all_sequences
    assert settings
    length = beams[0].num_outputs + 1
    ranked = sorted(
        (settings.diversity_rate * rank - (beam.score + candidate.gain), parent, rank, candidate)
        for parent, beam in enumerate(beams)
        for rank, candidate in enumerate(beam.candidates or ())
    )
    extensions: list[BeamExtension] = []
    live_scores: list[float] = []
    for place, (_, parent, _, ((token_id, log_prob, logits), gain)) in enumerate(ranked):
        if len(live_scores) == tokenized.width or (
            length == tokenized.max_tokens and place == tokenized.width
        ):
            break
        score = beams[parent].score + gain
        reason, stop_word = finish_of(tokenized, [*beams[parent].token_ids, token_id])
        if reason is None:
            live_scores.append(score)
        elif place < tokenized.width:
            score /= length**settings.length_penalty
            request.finished_scores.append(score)
        else:
            continue
        token = Token(
            request.key,
            0,
            length - 1,
            token_id,
            reason,
            stop_word,
            request.cached_tokens,
            log_prob,
            logits,
        )
        extensions.append(BeamExtension(parent, score, token))
    request.finished_scores = sorted(request.finished_scores, reverse=True)[: tokenized.width]
    goes_on = bool(live_scores) and (
        len(request.finished_scores) < tokenized.width
        or _may_improve(
            settings, max(live_scores), request.finished_scores[-1], length, tokenized.max_tokens
        )
    )
    return BeamStep(
        request.key,
        length - 1,
        extensions,
        is_last=not goes_on,
        cached_tokens=request.cached_tokens,
    )


def _may_improve(
    settings: BeamSettings, best_live: float, worst_finished: float, length: int, max_length: int
) -> bool:
    if settings.early_stopping == "enough":
        return False
    hoped_length = (
        max_length
        if settings.early_stopping == "certain" and settings.length_penalty > 0
        else length
    )
    return best_live / hoped_length**settings.length_penalty > worst_finished
