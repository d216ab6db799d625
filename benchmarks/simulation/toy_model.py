"""A model in which one wrong, stale or missing KV slot anywhere in sight changes the answer.

A position's KV is its cache group and all the tokens up to it. The next token is a hash of the last ones.
"""

from collections import deque
from collections.abc import Sequence

from baton.messages import SlidingWindow, TokenizedRequest
from baton.response import FinishReason
from kv_transfer.transfer_table import Transfer
from model_engine.kv_cache.copies import BlockCopy
from model_engine.step_plan import Chunk, Outcome, StepPlan
from orchestrator.outputs.detokenizer import Detokenizer
from orchestrator.simulator.hardware import DeviceCrashError

VOCABULARY = 1000
NUM_GROUPS = 2
Kv = tuple[int, ...]
NOT_FINITE: Kv = (-1,)  # whatever is computed from it is not finite either
_WRONG: Kv = (-2,)


class LethalDrawError(DeviceCrashError):
    def __init__(self, seed: int) -> None:
        self.seed = seed


class ToyDevice:
    """A step runs only when it is collected, so KV that is sent any earlier is wrong."""

    def __init__(
        self,
        num_blocks: int,
        tokens_per_block: int,
        windows: Sequence[SlidingWindow | None],
        steps_ahead: int,
        lethal: set[tuple[int, int]],
    ) -> None:
        """`lethal` has the seed and the position of each draw that ends the process."""
        self.steps_ahead = steps_ahead
        self._windows = windows
        self.blocks = [[[_WRONG] * tokens_per_block for _ in range(num_blocks)] for _ in windows]
        self._tokens_per_block = tokens_per_block
        self._lethal = lethal
        self._slots: dict[tuple[int, int], list[Kv]] = {}  # on the host, by group and number
        self._plans: deque[StepPlan] = deque()
        self._drawn: list[int | None] = []

    def launch(self, plan: StepPlan) -> None:
        self._plans.append(plan)

    def collect(self) -> list[Outcome]:
        drawn: list[int | None] = []
        for chunk in self._plans.popleft().chunks:
            read = self._compute(chunk)
            if draw := chunk.sampling_metadata:
                if (draw.sampling.seed, draw.position) in self._lethal:
                    raise LethalDrawError(draw.sampling.seed)
                drawn.append(
                    None if NOT_FINITE in read else _draw(read, draw.sampling.seed, draw.position)
                )
        self._drawn = drawn
        return [*drawn]

    def gather(self, transfer: Transfer) -> list[Kv]:
        return [block[slot] for block, slot in self._slots_of(transfer)]

    def scatter(self, transfer: Transfer, data: list[Kv]) -> None:
        for (block, slot), value in zip(self._slots_of(transfer), data, strict=True):
            block[slot] = value

    def copy(self, copy: BlockCopy) -> None:
        for group, to_host, block, slot in copy:
            if to_host:
                self._slots[group, slot] = self.blocks[group][block].copy()
            else:
                self.blocks[group][block] = self._slots[group, slot].copy()

    def _slots_of(self, transfer: Transfer) -> list[tuple[list[Kv], int]]:
        blocks = self.blocks[transfer.kv_chunk.group]
        size = self._tokens_per_block
        return [(blocks[transfer.blocks[token // size]], token % size) for token in transfer.tokens]

    def _compute(self, chunk: Chunk) -> list[Kv]:
        """Gives each group's last KV. As in a real layer, all of the chunk's is stored before any is read."""
        token_ids = (
            chunk.token_ids
            if chunk.prev_sample_index is None
            else [self._drawn[chunk.prev_sample_index] or 0]
        )
        size = self._tokens_per_block
        lasts = []
        for group, (window, table) in enumerate(
            zip(self._windows, chunk.block_tables, strict=True)
        ):
            blocks = self.blocks[group]
            hidden = window.hidden_from(chunk.start) if window else ()
            places = {
                at: (blocks[table[at // size]], at % size)
                for at in range(chunk.start + len(token_ids))
            }
            read = {
                at: block[slot]
                for at, (block, slot) in places.items()
                if at < chunk.start and at not in hidden
            }
            last = read[chunk.start - 1] if chunk.start else (group,)
            spoilt = NOT_FINITE if NOT_FINITE in read.values() else None
            spoilt = spoilt or (
                _WRONG if any(kv != last[: at + 2] for at, kv in read.items()) else None
            )
            for at, token_id in enumerate(token_ids, chunk.start):
                block, slot = places[at]
                last = block[slot] = read[at] = spoilt or (*last, token_id)
            is_intact = all(places[at][0][places[at][1]] is kv for at, kv in read.items())
            lasts.append(last if is_intact else _WRONG)
        return lasts


class ToyDetokenizer(Detokenizer):
    def __init__(self) -> None:
        """It needs no tokenizer."""

    def push(self, token_id: int) -> str:
        return text_of(token_id)


def text_of(token_id: int) -> str:
    return f"<{token_id}>"


def reference(tokenized: TokenizedRequest, stop: list[str]) -> tuple[list[int], FinishReason]:
    """The answer, with no blocks and no scheduler."""
    output: list[int] = []
    while True:
        lasts = [(group, *tokenized.prompt_token_ids, *output) for group in range(NUM_GROUPS)]
        output.append(
            _draw(lasts, tokenized.sampling.seed, len(tokenized.prompt_token_ids) + len(output))
        )
        if output[-1] in tokenized.end_ids:
            return output, FinishReason.END_ID
        if stop and "".join(map(text_of, output)).endswith(tuple(stop)):
            return output, FinishReason.STOP_WORDS
        if len(output) == tokenized.max_tokens:
            return output, FinishReason.LENGTH


def _draw(read: list[Kv], seed: int, position: int) -> int:
    return hash((seed, position, *read)) % VOCABULARY
