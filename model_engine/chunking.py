"""Writes a sequence's next tokens, and all that its request asks of them, into a chunk."""

from baton.messages import Task
from model_engine.request import EngineRequest, Sequence
from model_engine.sampling.rules import next_draw
from model_engine.step_plan import Chunk, ChunkExtras, Scoring


def take_chunk(
    request: EngineRequest, sequence: Sequence, token_ids: list[int], carried_from: int | None = None
) -> Chunk:
    """Counts the tokens as scheduled."""
    task, start = request.task, sequence.num_scheduled
    sequence.num_scheduled += len(token_ids)
    draw = None if sequence.num_unscheduled else next_draw(sequence, request.guide)
    tables = [list(table) for table in sequence.block_tables]
    if not (request.unforked or sequence.borrowed or task.output or task.position_ids):
        return Chunk(token_ids, start, tables, draw, carried_from)
    end, length = sequence.num_scheduled, len(task.prompt)
    draws_first_tokens = draw is not None and end == length
    is_scored = start < length and request.scores_prompt
    extras = ChunkExtras(
        copied_from=sequence.borrowed if start == sequence.num_computed else None,
        more_draws=tuple(next_draw(each, request.guide) for each in request.unforked) if draws_first_tokens else (),
        scoring=Scoring(task.prompt[start + 1 : end + 1], task.output) if is_scored and task.output else None,
        positions=_positions(task, start, end),
    )
    return Chunk(token_ids, start, tables, draw, carried_from, extras)


def _positions(task: Task, start: int, end: int) -> list[int] | None:
    if (given := task.position_ids) is None:
        return None
    shift = given[-1] + 1 - len(given)
    return given[start:end] + [index + shift for index in range(max(start, len(given)), end)]
