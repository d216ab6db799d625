"""Turns a request's wishes for ranges of tokens into wishes for blocks."""

from baton.request import Retention, RetentionRange


def ranges_by_block(retention: Retention, prompt_length: int, size: int, num_blocks: int) -> dict[int, RetentionRange]:
    """For the blocks that any range reaches into. Where several do, the highest priority holds."""
    spans = [(each, min(each.end or prompt_length, prompt_length)) for each in retention.ranges]
    if (priority := retention.generated_priority) is not None:
        generated = RetentionRange(start=prompt_length, priority=priority, duration_ms=retention.generated_duration_ms)
        spans.append((generated, num_blocks * size))
    by_block: dict[int, RetentionRange] = {}
    for each, end in sorted(spans, key=lambda span: span[0].priority):
        if each.start < end:
            by_block |= dict.fromkeys(range(each.start // size, min(-(-end // size), num_blocks)), each)
    return by_block
