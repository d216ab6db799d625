"""A model in which one wrong, stale or missing KV slot anywhere changes the answer.

A position's KV is a hash of all the tokens up to it, and the next token is a hash of all the KV that is read.
"""

from collections import deque
from itertools import chain

from baton.messages import Task
from baton.response import FinishReason
from benchmarks.simulation.cluster.hardware import DeviceCrashError
from kv_transfer.ledger import Transfer
from model_engine.kv_cache.copies import BlockCopy
from model_engine.step_plan import Chunk, Outcome, StepPlan
from orchestrator.answers.text import Detokenizer

VOCABULARY = 1000
NUM_GROUPS = 2
NOT_FINITE = -1  # no hash is. Whatever is computed from it is not finite either.
_NEVER_WRITTEN = -3


class LethalDrawError(DeviceCrashError):
    def __init__(self, seed: int) -> None:
        self.seed = seed


class ToyDevice:
    """A step runs only when it is collected, so KV that is sent any earlier is wrong."""

    def __init__(self, num_blocks: int, tokens_per_block: int, steps_ahead: int, lethal: set[tuple[int, int]]) -> None:
        """`lethal` has the seed and the position of each draw that ends the process."""
        self.steps_ahead = steps_ahead
        self.blocks = [[[_NEVER_WRITTEN] * tokens_per_block for _ in range(num_blocks)] for _ in range(NUM_GROUPS)]
        self._tokens_per_block, self._lethal = tokens_per_block, lethal
        self._slots: dict[tuple[int, int], list[int]] = {}  # on the host, by group and number
        self._plans: deque[StepPlan] = deque()
        self._drawn: list[int | None] = []

    def launch(self, plan: StepPlan) -> None:
        self._plans.append(plan)

    def collect(self) -> list[Outcome]:
        drawn: list[int | None] = []
        for chunk in self._plans.popleft().chunks:
            read = self._compute(chunk)
            if draw := chunk.draw:
                if (draw.sampling.seed, draw.position) in self._lethal:
                    raise LethalDrawError(draw.sampling.seed)
                drawn.append(None if NOT_FINITE in read else _draw(read, draw.sampling.seed, draw.position))
        self._drawn = drawn
        return [*drawn]

    def gather(self, transfer: Transfer) -> list[int]:
        return [block[slot] for block, slot in self._slots_of(transfer)]

    def scatter(self, transfer: Transfer, data: list[int]) -> None:
        for (block, slot), value in zip(self._slots_of(transfer), data, strict=True):
            block[slot] = value

    def copy(self, copy: BlockCopy) -> None:
        for group, to_host, block, slot in copy:
            if to_host:
                self._slots[group, slot] = self.blocks[group][block].copy()
            else:
                self.blocks[group][block] = self._slots[group, slot].copy()

    def _slots_of(self, transfer: Transfer) -> list[tuple[list[int], int]]:
        blocks, size = self.blocks[transfer.piece.group], self._tokens_per_block
        return [(blocks[transfer.blocks[token // size]], token % size) for token in transfer.tokens]

    def _compute(self, chunk: Chunk) -> list[int]:
        token_ids = chunk.token_ids if chunk.carried_from is None else [self._drawn[chunk.carried_from] or 0]
        size, read = self._tokens_per_block, []
        for group, table in enumerate(chunk.block_tables):
            blocks = [self.blocks[group][block] for block in table]
            kv = list(chain.from_iterable(blocks))[: chunk.start]
            last = NOT_FINITE if NOT_FINITE in kv else kv[-1] if kv else group
            for position, token_id in enumerate(token_ids, chunk.start):
                last = blocks[position // size][position % size] = _next_kv(last, token_id)
                kv.append(last)
            read += kv
        return read


class ToyDetokenizer(Detokenizer):
    def __init__(self) -> None:
        """It needs no tokenizer."""

    def push(self, token_id: int) -> str:
        return text_of(token_id)

    def flush(self) -> str:
        return ""


def text_of(token_id: int) -> str:
    return f"<{token_id}>"


def reference(task: Task, stop: list[str]) -> tuple[list[int], FinishReason]:
    """The answer, with no blocks and no scheduler."""
    groups: list[list[int]] = [[] for _ in range(NUM_GROUPS)]
    output: list[int] = []
    while True:
        for group, kv in enumerate(groups):
            for token_id in output[-1:] or task.prompt:
                kv.append(_next_kv(kv[-1] if kv else group, token_id))
        output.append(_draw(list(chain.from_iterable(groups)), task.sampling.seed, len(task.prompt) + len(output)))
        if len(output) == task.max_tokens:
            return output, FinishReason.LENGTH
        if output[-1] in task.end_ids:
            return output, FinishReason.END_ID
        if stop and "".join(map(text_of, output)).endswith(tuple(stop)):
            return output, FinishReason.STOP_WORDS


def _next_kv(last: int, token_id: int) -> int:
    return NOT_FINITE if last == NOT_FINITE else hash((last, token_id))


def _draw(read: list[int], seed: int, position: int) -> int:
    return hash((seed, position, *read)) % VOCABULARY
