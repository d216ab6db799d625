"""The positions that a task's tokens are rotated by, where those are not their places in the sequence.

With M-RoPE, all of an image's tokens have the position of its first, and each adds its row and its column in the
image's grid. The three are packed into one number, so that the position of text is packed as itself.
"""

from baton.messages import TokenizedRequest

ROW_SHIFT = 32
COLUMN_SHIFT = 47
MAX_GRID_SIDE = 1 << (COLUMN_SHIFT - ROW_SHIFT)


def positions_of(tokenized: TokenizedRequest, start: int, end: int) -> list[int] | None:
    if (given := tokenized.position_ids) is None:
        return (
            _positions_among_grids(tokenized, start, end)
            if tokenized.media and tokenized.media[0].grid
            else None
        )
    shift = given[-1] + 1 - len(given)
    return given[start:end] + [index + shift for index in range(max(start, len(given)), end)]


def _positions_among_grids(tokenized: TokenizedRequest, start: int, end: int) -> list[int]:
    """An image uses up only as many positions as its longer side has tokens."""
    positions: list[int] = []
    saved = text_start = 0
    for mm_item in tokenized.media:
        assert mm_item.grid
        [(first, last)] = mm_item.places
        columns = mm_item.grid[1]
        positions += range(max(start, text_start) - saved, min(end, first) - saved)
        for index in range(max(start, first), min(end, last)):
            row, column = divmod(index - first, columns)
            positions.append(first - saved | row << ROW_SHIFT | column << COLUMN_SHIFT)
        saved = saved + last - first - max(mm_item.grid)
        text_start = last
    return [*positions, *range(max(start, text_start) - saved, end - saved)]
