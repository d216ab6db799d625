"""Position IDs for the rotary embedding, where they differ from the tokens' indices.

They differ if the caller gave `position_ids`, and with M-RoPE. There, all of an image's tokens have
the position of its first, and each adds its row and its column in the image's grid. The three are
packed into one number, so that the position of text is packed as itself.
"""

from baton.messages import TokenizedRequest

ROW_SHIFT = 32
COLUMN_SHIFT = 47
MAX_GRID_SIDE = 1 << (COLUMN_SHIFT - ROW_SHIFT)


def compute_positions(tokenized: TokenizedRequest, start: int, end: int) -> list[int] | None:
    """Returns the positions of the tokens from `start` to `end`, or None if they are the indices.

    Generated tokens count on from the last of the caller's position IDs.
    """
    position_ids = tokenized.position_ids
    if position_ids is not None:
        shift = position_ids[-1] + 1 - len(position_ids)
        generated = range(max(start, len(position_ids)), end)
        return position_ids[start:end] + [index + shift for index in generated]
    if tokenized.mm_items and tokenized.mm_items[0].grid:
        return _compute_mrope_positions(tokenized, start, end)
    return None


def _compute_mrope_positions(tokenized: TokenizedRequest, start: int, end: int) -> list[int]:
    """Returns packed positions. An image uses up only as many as its longer side has tokens."""
    positions: list[int] = []
    lag = 0  # how far the images so far have left the positions behind the indices
    text_start = 0
    for mm_item in tokenized.mm_items:
        assert mm_item.grid
        [(image_start, image_end)] = mm_item.prompt_ranges
        num_columns = mm_item.grid[1]
        positions += range(max(start, text_start) - lag, min(end, image_start) - lag)
        for index in range(max(start, image_start), min(end, image_end)):
            row, column = divmod(index - image_start, num_columns)
            positions.append((image_start - lag) | row << ROW_SHIFT | column << COLUMN_SHIFT)
        lag += image_end - image_start - max(mm_item.grid)
        text_start = image_end
    return [*positions, *range(max(start, text_start) - lag, end - lag)]
