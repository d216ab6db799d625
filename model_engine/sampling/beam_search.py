"""One step of beam search, by the rules of transformers' `generate`.

The search keeps no state but its scores, so any worker can take the next step.
"""

from baton.messages import BeamExtension, BeamSettings, BeamStep, Token
from model_engine.request import EngineRequest
from model_engine.sampling.rules import check_stop


def extend_beams(request: EngineRequest) -> BeamStep:
    """Chooses the next beams among the candidate tokens of all the live ones.

    The scores of the beams that finish go into `request.finished_scores`.
    """
    tokenized = request.tokenized
    settings = tokenized.beam_settings
    assert settings
    beams = request.all_sequences
    beam_width = tokenized.num_sequences
    length = beams[0].num_outputs + 1
    is_at_max_length = length == tokenized.max_tokens
    # The best candidate sorts first. `rank` is a candidate's rank among those of its parent beam.
    ranked = sorted(
        (settings.diversity_rate * rank - (beam.score + candidate.gain), parent, rank, candidate)
        for parent, beam in enumerate(beams)
        for rank, candidate in enumerate(beam.candidates or ())
    )
    extensions: list[BeamExtension] = []
    live_scores: list[float] = []
    for overall_rank, (_, parent, _, candidate) in enumerate(ranked):
        if len(live_scores) == beam_width or (is_at_max_length and overall_rank == beam_width):
            break
        (token_id, log_prob, logits), gain = candidate
        score = beams[parent].score + gain
        finish_reason, stop_word = check_stop(tokenized, [*beams[parent].token_ids, token_id])
        if finish_reason is None:
            live_scores.append(score)
        elif overall_rank < beam_width:
            score /= length**settings.length_penalty
            request.finished_scores.append(score)
        else:
            continue
        token = Token(
            key=request.key,
            sequence_index=0,
            position=length - 1,
            token_id=token_id,
            finish_reason=finish_reason,
            stop_word=stop_word,
            cached_tokens=request.cached_tokens,
            log_prob=log_prob,
            logits=logits,
        )
        extensions.append(BeamExtension(parent, score, token))
    request.finished_scores = sorted(request.finished_scores, reverse=True)[:beam_width]

    if not live_scores:
        is_last = True
    elif len(request.finished_scores) < beam_width:
        is_last = False
    else:
        is_last = not _may_improve(
            settings,
            best_live=max(live_scores),
            worst_finished=request.finished_scores[-1],
            length=length,
            max_length=tokenized.max_tokens,
        )
    return BeamStep(
        key=request.key,
        position=length - 1,
        extensions=extensions,
        is_last=is_last,
        cached_tokens=request.cached_tokens,
    )


def _may_improve(
    settings: BeamSettings, best_live: float, worst_finished: float, length: int, max_length: int
) -> bool:
    """Returns whether, by the early-stopping rule, a live beam may yet beat a finished one."""
    if settings.early_stopping == "enough":
        return False
    if settings.early_stopping == "certain" and settings.length_penalty > 0:
        length = max_length  # at which the length penalty would help the live beam most
    return best_live / length**settings.length_penalty > worst_finished
