"""Writes a sequence's next tokens, and all that its request asks of them, into a chunk."""

from dataclasses import replace

from model_engine.positions import positions_of
from model_engine.request import EngineRequest, Sequence
from model_engine.sampling.rules import finish_of, next_draw
from model_engine.step_plan import Chunk, ChunkExtras, DraftTree, Path, PromptScoring


def take_chunk(
    request: EngineRequest,
    sequence: Sequence,
    token_ids: list[int],
    carried_from: int | None = None,
) -> Chunk:
    """Counts the tokens as scheduled."""
    tokenized = request.tokenized
    start = sequence.num_scheduled
    sequence.num_scheduled += len(token_ids)
    draw = None if sequence.num_unscheduled else next_draw(sequence, request.guide)
    tables = sequence.block_tables
    is_virtual = tokenized.virtual is not None and max(token_ids) >= tokenized.virtual.first_id
    end = sequence.num_scheduled
    length = len(tokenized.prompt)
    media = (
        tuple(each for each in tokenized.media if each.overlaps(start, end))
        if start < length
        else ()
    )
    positions = positions_of(tokenized, start, end)
    if not (
        request.unforked
        or sequence.borrowed
        or tokenized.output
        or positions
        or is_virtual
        or media
    ):
        return Chunk(
            token_ids,
            start,
            tables,
            draw,
            carried_from,
            None,
            False,
            request.lora_slot,
            tokenized.num_encoded,
        )
    draws_first_tokens = draw is not None and end == length
    is_scored = start < length and request.scores_prompt
    extras = ChunkExtras(
        copied_from=sequence.borrowed if start == sequence.num_computed else None,
        more_draws=tuple(next_draw(each, request.guide) for each in request.unforked)
        if draws_first_tokens
        else (),
        scoring=PromptScoring(tokenized.prompt[start + 1 : end + 1], tokenized.output)
        if is_scored and tokenized.output
        else None,
        positions=positions,
        embeddings=list(map(tokenized.virtual.row, token_ids))
        if tokenized.virtual and is_virtual
        else None,
        media=media,
        pooling=tokenized.pooling,
    )
    return Chunk(
        token_ids,
        start,
        tables,
        draw,
        carried_from,
        extras,
        False,
        request.lora_slot,
        tokenized.num_encoded,
    )


def take_guesses(request: EngineRequest, sequence: Sequence, tree: DraftTree) -> list[Chunk]:
    """After the sequence's last token is scheduled: a chunk for each guess, with the draw that would follow it.

    The first branch has its KV where it belongs if it is right. The others borrow the places behind it.
    """
    tokenized = request.tokenized
    token_ids = sequence.token_ids
    chunks = list[Chunk]()
    paths = _depth_first(tree)
    masks = [b""] * len(paths)
    if request.guide:  # a grammar is followed along the first branch only
        first_branch = [path[-1] for depth, path in enumerate(paths, 1) if len(path) == depth]
        masks = request.guide.allowed_along(sequence.index, first_branch)
    num_known = len(token_ids)
    tables = sequence.block_tables
    all_tree_slots: dict[Path, tuple[int, ...]] = {(): ()}
    for path, mask in zip(paths, masks, strict=False):
        token_ids[num_known:] = path
        sequence.num_draft_tokens = len(path)
        start = num_known + len(path) - 1
        place = num_known + len(chunks)
        if path[:-1] not in all_tree_slots or finish_of(tokenized, token_ids)[0]:
            continue
        all_tree_slots[path] = tree_slots = (
            () if place == start else (*all_tree_slots[path[:-1]], place)
        )
        draw = next_draw(sequence)
        if mask and draw.extras:
            draw = replace(draw, extras=replace(draw.extras, allowed=mask))
        extras = (
            ChunkExtras(positions=positions)
            if (positions := positions_of(tokenized, start, start + 1))
            else None
        )
        probe = tree.probes.index(path) if path in tree.probes else None
        slot = request.lora_slot
        chunks.append(
            Chunk(
                [path[-1]],
                start,
                tables,
                draw,
                None,
                extras,
                True,
                slot,
                tokenized.num_encoded,
                tree_slots,
                probe,
            )
        )
    del token_ids[num_known:]
    sequence.num_draft_tokens = 0
    sequence.num_scheduled += sum(not chunk.tree_slots for chunk in chunks)
    return chunks


def _depth_first(tree: DraftTree) -> list[Path]:
    ranks: dict[Path, tuple[int, ...]] = {(): ()}
    for rank, path in enumerate(tree.paths):
        ranks[path] = (*ranks[path[:-1]], rank)
    return sorted(tree.paths, key=ranks.__getitem__)
