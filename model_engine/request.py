"""A request as the engine sees it."""

from dataclasses import dataclass, field

from baton.messages import RequestKey, Task
from model_engine.kv_cache.prefix_index import BlockHash


@dataclass(eq=False)
class Sequence:
    """There are no phases, only counts: num_computed <= num_scheduled <= len(token_ids).

    A scheduler that looks ahead also schedules the token that is being drawn, which takes num_scheduled one further.
    """

    task: Task
    index: int
    token_ids: list[int]  # the prompt, then the output
    num_computed: int = 0  # tokens whose KV is in the blocks
    num_scheduled: int = 0  # those, and the ones in steps that are still running
    finished: bool = False
    block_tables: list[list[int]] = field(default_factory=list)  # one for each cache group
    block_hashes: list[BlockHash] = field(default_factory=list)

    @property
    def num_outputs(self) -> int:
        return len(self.token_ids) - len(self.task.prompt)

    @property
    def num_unscheduled(self) -> int:
        return 0 if self.finished else max(0, len(self.token_ids) - self.num_scheduled)


class EngineRequest:
    def __init__(
        self, key: RequestKey, task: Task, outputs: list[list[int]], decodes: bool = True, awaited_by: str | None = None
    ) -> None:
        """`outputs` has each sequence's tokens so far. Unless it `decodes`, the request leaves after one token.

        The worker that it is `awaited_by` is sure to pull its blocks then.
        """
        self.key = key
        self.task = task
        self.decodes = decodes
        self.awaited_by = awaited_by
        self.sequences = [Sequence(task, index, task.prompt + output) for index, output in enumerate(outputs)]
        self.cached_tokens = len(task.prompt)  # lowered at each allocation, to what never had to be computed
        self.steps_in_flight = 0
        self.num_pins = 0  # transfers that read its blocks
        self.ended = False

    @property
    def num_tokens(self) -> int:
        return sum(len(sequence.token_ids) for sequence in self.sequences)

    @property
    def num_unscheduled(self) -> int:
        total = 0
        for sequence in self.sequences:  # every step asks every request, and `sum` takes three times as long
            total += sequence.num_unscheduled
        return total
