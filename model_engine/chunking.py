"""Writes a sequence's next tokens, and all that its request asks of them, into a chunk."""

from dataclasses import replace

from model_engine.positions import positions_of
from model_engine.request import EngineRequest, Sequence
from model_engine.sampling.rules import finish_of, next_draw
from model_engine.step_plan import Chunk, ChunkExtras, Scoring


def take_chunk(
    request: EngineRequest, sequence: Sequence, token_ids: list[int], carried_from: int | None = None
) -> Chunk:
    """Counts the tokens as scheduled."""
    task, start = request.task, sequence.num_scheduled
    sequence.num_scheduled += len(token_ids)
    draw = None if sequence.num_unscheduled else next_draw(sequence, request.guide)
    tables = [list(table) for table in sequence.block_tables]
    is_virtual = task.virtual is not None and max(token_ids) >= task.virtual.first_id
    end, length = sequence.num_scheduled, len(task.prompt)
    media = tuple(each for each in task.media if each.overlaps(start, end)) if start < length else ()
    positions = positions_of(task, start, end)
    if not (request.unforked or sequence.borrowed or task.output or positions or is_virtual or media):
        return Chunk(token_ids, start, tables, draw, carried_from, None, False, request.lora_slot, task.num_encoded)
    draws_first_tokens = draw is not None and end == length
    is_scored = start < length and request.scores_prompt
    extras = ChunkExtras(
        copied_from=sequence.borrowed if start == sequence.num_computed else None,
        more_draws=tuple(next_draw(each, request.guide) for each in request.unforked) if draws_first_tokens else (),
        scoring=Scoring(task.prompt[start + 1 : end + 1], task.output) if is_scored and task.output else None,
        positions=positions,
        embeddings=list(map(task.virtual.row, token_ids)) if task.virtual and is_virtual else None,
        media=media,
        pooling=task.pooling,
    )
    return Chunk(token_ids, start, tables, draw, carried_from, extras, False, request.lora_slot, task.num_encoded)


def take_guesses(request: EngineRequest, sequence: Sequence, guesses: list[int]) -> list[Chunk]:
    """After the sequence's last token is scheduled: a chunk for each guess, with the draw that would follow it."""
    task, token_ids, chunks = request.task, sequence.token_ids, list[Chunk]()
    masks = request.guide.allowed_along(sequence.index, guesses) if request.guide else [b""] * len(guesses)
    num_known, tables = len(token_ids), [list(table) for table in sequence.block_tables]
    for start, (token_id, mask) in enumerate(zip(guesses, masks, strict=False), num_known):
        token_ids.append(token_id)
        if finish_of(task, token_ids)[0]:
            break
        draw = next_draw(sequence)
        if mask and draw.extras:
            draw = replace(draw, extras=replace(draw.extras, allowed=mask))
        extras = ChunkExtras(positions=positions) if (positions := positions_of(task, start, start + 1)) else None
        chunks.append(Chunk([token_id], start, tables, draw, None, extras, True, request.lora_slot, task.num_encoded))
    del token_ids[num_known:]
    sequence.num_scheduled += len(chunks)
    return chunks
