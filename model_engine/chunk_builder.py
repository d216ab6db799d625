"""Writes a sequence's next tokens, and all that its request asks of them, into a chunk."""

from dataclasses import replace

from model_engine.positions import positions_of
from model_engine.request import EngineRequest, Sequence
from model_engine.sampling.rules import finish_of, next_draw
from model_engine.step_plan import Chunk, ChunkExtras, Path, Scoring, Tree


def take_chunk(
    request: EngineRequest, sequence: Sequence, token_ids: list[int], carried_from: int | None = None
) -> Chunk:
    """Counts the tokens as scheduled."""
    task, start = request.task, sequence.num_scheduled
    sequence.num_scheduled += len(token_ids)
    draw = None if sequence.num_unscheduled else next_draw(sequence, request.guide)
    tables = sequence.block_tables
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


def take_guesses(request: EngineRequest, sequence: Sequence, tree: Tree) -> list[Chunk]:
    """After the sequence's last token is scheduled: a chunk for each guess, with the draw that would follow it.

    The first branch has its KV where it belongs if it is right. The others borrow the places behind it.
    """
    task, token_ids, chunks = request.task, sequence.token_ids, list[Chunk]()
    paths = _depth_first(tree)
    masks = [b""] * len(paths)
    if request.guide:  # a grammar is followed along the first branch only
        first_branch = [path[-1] for depth, path in enumerate(paths, 1) if len(path) == depth]
        masks = request.guide.allowed_along(sequence.index, first_branch)
    num_known = len(token_ids)
    tables = sequence.block_tables
    detours: dict[Path, tuple[int, ...]] = {(): ()}
    for path, mask in zip(paths, masks, strict=False):
        token_ids[num_known:] = path
        sequence.num_draft_tokens = len(path)
        start = num_known + len(path) - 1
        place = num_known + len(chunks)
        if path[:-1] not in detours or finish_of(task, token_ids)[0]:
            continue
        detours[path] = detour = () if place == start else (*detours[path[:-1]], place)
        draw = next_draw(sequence)
        if mask and draw.extras:
            draw = replace(draw, extras=replace(draw.extras, allowed=mask))
        extras = ChunkExtras(positions=positions) if (positions := positions_of(task, start, start + 1)) else None
        probe, slot = tree.probes.index(path) if path in tree.probes else None, request.lora_slot
        chunks.append(Chunk([path[-1]], start, tables, draw, None, extras, True, slot, task.num_encoded, detour, probe))
    del token_ids[num_known:]
    sequence.num_draft_tokens = 0
    sequence.num_scheduled += sum(not chunk.detour for chunk in chunks)
    return chunks


def _depth_first(tree: Tree) -> list[Path]:
    ranks: dict[Path, tuple[int, ...]] = {(): ()}
    for rank, path in enumerate(tree.paths):
        ranks[path] = (*ranks[path[:-1]], rank)
    return sorted(tree.paths, key=ranks.__getitem__)
