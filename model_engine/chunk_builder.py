"""Builds the chunks of a step plan from a sequence's next tokens, or from its draft tokens."""

from dataclasses import replace

from baton.messages import MultiModalItem
from model_engine.positions import compute_positions
from model_engine.request import EngineRequest, Sequence
from model_engine.sampling.rules import build_sampling_metadata, check_stop
from model_engine.step_plan import (
    Chunk,
    ChunkExtras,
    DraftPath,
    DraftTree,
    PromptScoring,
    SamplingMetadata,
)


def schedule_chunk(
    request: EngineRequest,
    sequence: Sequence,
    token_ids: list[int],
    prev_sample_index: int | None = None,
) -> Chunk:
    """Builds the chunk for a sequence's next tokens, and counts them as scheduled."""
    tokenized = request.tokenized
    start = sequence.num_scheduled
    sequence.num_scheduled += len(token_ids)
    end = sequence.num_scheduled
    prompt_length = len(tokenized.prompt_token_ids)
    metadata = None
    if not sequence.num_unscheduled:
        metadata = build_sampling_metadata(sequence, request.grammar_matcher)
    inputs_embeds = None
    if tokenized.virtual_tokens is not None and max(token_ids) >= tokenized.virtual_tokens.first_id:
        inputs_embeds = list(map(tokenized.virtual_tokens.row, token_ids))
    mm_items: tuple[MultiModalItem, ...] = ()
    if start < prompt_length:
        mm_items = tuple(item for item in tokenized.mm_items if item.overlaps(start, end))
    positions = compute_positions(tokenized, start, end)

    extras = None
    if (
        request.unforked
        or sequence.borrowed_blocks
        or tokenized.output_config
        or positions
        or inputs_embeds
        or mm_items
    ):
        samples_first_tokens = metadata is not None and end == prompt_length
        extras = ChunkExtras(
            copy_from_blocks=sequence.borrowed_blocks if start == sequence.num_computed else None,
            fork_sampling_metadata=_build_fork_metadata(request) if samples_first_tokens else (),
            scoring=_build_scoring(request, start, end) if start < prompt_length else None,
            positions=positions,
            inputs_embeds=inputs_embeds,
            mm_items=mm_items,
            pooling=tokenized.pooling,
        )
    # Every decode comes here, and keywords would slow the call down.
    return Chunk(
        token_ids,
        start,
        sequence.block_tables,
        metadata,
        prev_sample_index,
        extras,
        False,  # is_draft
        request.lora_slot,
        tokenized.num_encoder_tokens,
    )


def schedule_draft_chunks(
    request: EngineRequest, sequence: Sequence, tree: DraftTree
) -> list[Chunk]:
    """Builds a chunk for each draft token, which samples the token that would follow it.

    The sequence's last token must be scheduled already. The tree's first branch has its KV where
    it belongs if it is accepted, and counts as scheduled. Side branches use the slots behind it.
    A draft token that would end the sequence is left out, with its descendants.
    """
    tokenized = request.tokenized
    token_ids = sequence.token_ids
    paths = _sort_depth_first(tree)
    masks = [b""] * len(paths)
    if request.grammar_matcher:  # with a grammar, only the first branch is verified
        first_branch = [path[-1] for depth, path in enumerate(paths, 1) if len(path) == depth]
        masks = request.grammar_matcher.allowed_after_drafts(sequence.index, first_branch)
    num_final = len(token_ids)
    chunks: list[Chunk] = []
    slots_by_path: dict[DraftPath, tuple[int, ...]] = {(): ()}
    for path, mask in zip(paths, masks, strict=False):
        # The sequence ends in this path for a moment, so that the logits rules see the path.
        token_ids[num_final:] = path
        sequence.num_draft_tokens = len(path)
        if path[:-1] not in slots_by_path or check_stop(tokenized, token_ids)[0]:
            continue
        position = num_final + len(path) - 1
        slot = num_final + len(chunks)
        tree_slots = () if slot == position else (*slots_by_path[path[:-1]], slot)
        slots_by_path[path] = tree_slots
        metadata = build_sampling_metadata(sequence)
        if mask and metadata.extras:
            metadata = replace(metadata, extras=replace(metadata.extras, allowed=mask))
        positions = compute_positions(tokenized, position, position + 1)
        extras = ChunkExtras(positions=positions) if positions else None
        probe_index = tree.probes.index(path) if path in tree.probes else None
        chunk = Chunk(
            [path[-1]],
            position,
            sequence.block_tables,
            metadata,
            None,  # prev_sample_index
            extras,
            True,  # is_draft
            request.lora_slot,
            tokenized.num_encoder_tokens,
            tree_slots,
            probe_index,
        )
        chunks.append(chunk)
    del token_ids[num_final:]
    sequence.num_draft_tokens = 0
    sequence.num_scheduled += sum(not chunk.tree_slots for chunk in chunks)
    return chunks


def _build_fork_metadata(request: EngineRequest) -> tuple[SamplingMetadata, ...]:
    """Says how each sequence that has not forked yet samples its first token."""
    matcher = request.grammar_matcher
    return tuple(build_sampling_metadata(sequence, matcher) for sequence in request.unforked)


def _build_scoring(request: EngineRequest, start: int, end: int) -> PromptScoring | None:
    tokenized = request.tokenized
    if request.scores_prompt and tokenized.output_config:
        return PromptScoring(
            tokenized.prompt_token_ids[start + 1 : end + 1], tokenized.output_config
        )
    return None


def _sort_depth_first(tree: DraftTree) -> list[DraftPath]:
    ranks: dict[DraftPath, tuple[int, ...]] = {(): ()}
    for rank, path in enumerate(tree.paths):
        ranks[path] = (*ranks[path[:-1]], rank)
    return sorted(tree.paths, key=ranks.__getitem__)
