"""What a task's settings mean for a sequence: how its next token is drawn, and when it ends."""

from baton.response import FinishReason
from model_engine.request import Sequence
from model_engine.step_plan import Draw


def next_draw(sequence: Sequence) -> Draw:
    """For the token that follows the scheduled ones."""
    task, sampling = sequence.task, sequence.task.sampling
    banned_ids = []
    position = max(sequence.num_scheduled, len(sequence.token_ids))
    if position - len(task.prompt) < sampling.min_tokens:
        banned_ids = task.end_ids + [word[0] for word in task.stop_words if len(word) == 1]
    penalises_repeats = sampling.repetition_penalty != 1
    penalises_output = penalises_repeats or sampling.presence_penalty or sampling.frequency_penalty
    return Draw(
        sampling=sampling,
        sequence_index=sequence.index,
        position=position,
        banned_ids=banned_ids,
        prompt=task.prompt if penalises_repeats else [],
        output=sequence.token_ids[len(task.prompt) :] if penalises_output else [],
    )


def finish_of(sequence: Sequence) -> tuple[FinishReason | None, list[int] | None]:
    """Why the newest token ends the sequence, if it does, and the stop word that matched."""
    task, token_ids, num_outputs = sequence.task, sequence.token_ids, sequence.num_outputs
    if num_outputs >= task.max_tokens:
        return FinishReason.LENGTH, None
    if num_outputs <= task.sampling.min_tokens:
        return None, None
    if token_ids[-1] in task.end_ids:
        return FinishReason.END_ID, None
    for word in task.stop_words:
        if len(word) <= num_outputs and token_ids[-len(word) :] == word:
            return FinishReason.STOP_WORDS, word
    return None, None
