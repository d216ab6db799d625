"""The positions that a task's tokens are rotated by, where those are not their places in the sequence.

With M-RoPE, all of an image's tokens have the position of its first, and each adds its row and its column in the
image's grid. The three are packed into one number, so that the position of text is packed as itself.
"""

from baton.messages import Task

ROW_SHIFT, COLUMN_SHIFT = 32, 47
MAX_GRID_SIDE = 1 << (COLUMN_SHIFT - ROW_SHIFT)


def positions_of(task: Task, start: int, end: int) -> list[int] | None:
    if (given := task.position_ids) is None:
        return _positions_among_grids(task, start, end) if task.media and task.media[0].grid else None
    shift = given[-1] + 1 - len(given)
    return given[start:end] + [index + shift for index in range(max(start, len(given)), end)]


def _positions_among_grids(task: Task, start: int, end: int) -> list[int]:
    """An image uses up only as many positions as its longer side has tokens."""
    positions: list[int] = []
    saved = text_start = 0
    for medium in task.media:
        assert medium.grid
        [(first, last)], columns = medium.places, medium.grid[1]
        positions += range(max(start, text_start) - saved, min(end, first) - saved)
        for index in range(max(start, first), min(end, last)):
            row, column = divmod(index - first, columns)
            positions.append(first - saved | row << ROW_SHIFT | column << COLUMN_SHIFT)
        saved, text_start = saved + last - first - max(medium.grid), last
    return [*positions, *range(max(start, text_start) - saved, end - saved)]
