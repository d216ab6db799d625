"""The positions that a task's tokens are rotated by, where those are not their places in the sequence."""

from baton.messages import Task


def positions_of(task: Task, start: int, end: int) -> list[int] | None:
    if (given := task.position_ids) is None:
        return None
    shift = given[-1] + 1 - len(given)
    return given[start:end] + [index + shift for index in range(max(start, len(given)), end)]
