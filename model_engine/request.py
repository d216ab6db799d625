"""A request as the engine sees it."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Protocol

from baton.messages import BeamScores, BlockHash, RequestKey, TokenizedRequest
from model_engine.step_plan import NO_LORA, BeamCandidate, Chunk


class RequestStatus(Enum):
    """Where a request is on this worker. Only the Scheduler changes it, in the methods named here.

    NEW                   -> WAITING                `add`, called by either role
    NEW                   -> WAITING_TO_RESERVE     `reserve`, called by the generation role
    WAITING, PREEMPTED    -> RUNNING                `_admit`, when it gets blocks and a batch slot
    WAITING_TO_RESERVE    -> RESERVED               `_admit`, likewise
    RESERVED              -> WAITING_FOR_REMOTE_KV  `reserve_waiting`; the role then pulls the KV
    WAITING_FOR_REMOTE_KV -> RUNNING                `start_reserved`, called by the generation role
    RUNNING               -> PREEMPTED              `_preempt`, when the blocks run out
    RUNNING               -> HELD                   `hold`, called by the context role
    any                   -> FINISHED               `end`: last token, failure, cancel or release
    """

    NEW = auto()  # not given to the scheduler yet
    WAITING = auto()  # queued for blocks, to be computed here
    WAITING_TO_RESERVE = auto()  # queued for blocks, to receive its KV from another worker
    RESERVED = auto()  # has blocks, but a host tier copy must end before a link writes to them
    WAITING_FOR_REMOTE_KV = auto()  # has blocks, and waits for the KV and the first token
    RUNNING = auto()  # in prefill or decode
    PREEMPTED = auto()  # has lost its blocks, and is queued to be computed again
    HELD = auto()  # prefilled, and keeps its blocks until another worker pulls them
    FINISHED = auto()  # its blocks are freed once no step and no transfer uses them


# Code that runs for each token compares with this, because an enum's member is slow to look up.
FINISHED = RequestStatus.FINISHED


class Guide(Protocol):
    """Follows a request's grammar."""

    grammar: str  # the one copy that a worker keeps for all the requests that have it

    def is_ready_for(self, request: "EngineRequest") -> bool:
        """Whether it knows what may follow each sequence. Until it does, the request is left out of every step."""

    def allowed(self, sequence_index: int) -> bytes:
        """A bit for each token ID. Raises GrammarError."""

    def allowed_along(self, sequence_index: int, guesses: list[int]) -> list[bytes]:
        """The same after each of these tokens, as far as the grammar takes them and is quick."""


@dataclass(eq=False)
class Sequence:
    """There are no phases, only counts: num_computed <= num_scheduled <= len(token_ids).

    A scheduler that looks ahead also schedules the token that is being drawn, which takes num_scheduled one further.
    """

    tokenized: TokenizedRequest
    index: int
    token_ids: list[int]  # the prompt, then the output
    # the last so many of `token_ids` may be replaced; the others never change
    num_draft_tokens: int = 0
    num_computed: int = 0  # tokens whose KV is in the blocks
    num_scheduled: int = 0  # those, and the ones in steps that are still running
    # the places of right guesses on a side branch, whose KV is to be computed again
    strayed: tuple[int, ...] = ()
    finished: bool = False
    block_tables: list[list[int]] = field(default_factory=list)  # one for each cache group
    block_hashes: list[BlockHash] = field(default_factory=list)
    # for each group, the tokens that a transfer left out because of a window
    unwritten: tuple[range, ...] = ()
    # after a fork: each group's partly filled block, until a step has copied it
    borrowed: list[int] | None = None
    awaited_copy: int = 0  # the ticket of the last copy between the host and any of its blocks
    num_new_blocks: int = 0  # taken, and not yet reported
    score: float = 0.0  # of a beam
    # of a beam that waits for the others to have theirs
    candidates: list[BeamCandidate] | None = None

    @property
    def num_outputs(self) -> int:
        return len(self.token_ids) - len(self.tokenized.prompt)

    @property
    def is_caught_up(self) -> bool:
        """Whether a step has seen every token but its last."""
        return self.num_computed + len(self.strayed) + 1 >= len(self.token_ids)

    @property
    def num_unscheduled(self) -> int:
        return 0 if self.finished else max(0, len(self.token_ids) - self.num_scheduled)


class EngineRequest:
    """Its first sequence computes or receives the prompt alone. The others are `unforked` until they can share it."""

    def __init__(
        self,
        key: RequestKey,
        tokenized: TokenizedRequest,
        outputs: list[list[int]],
        decodes: bool = True,
        awaited_by: str | None = None,
    ) -> None:
        """`outputs` has each sequence's tokens so far. Unless it `decodes`, the request leaves after one token.

        The worker that it is `awaited_by` is sure to pull its blocks then.
        """
        self.key = key
        self.status = RequestStatus.NEW
        self.tokenized = tokenized
        self.decodes = decodes
        self.awaited_by = awaited_by
        self.sequences = [Sequence(tokenized, 0, [])]
        self.continue_from(outputs)
        self.guide: Guide | None = None
        # lowered at each allocation, to what never had to be computed
        self.cached_tokens = len(tokenized.prompt)
        self.num_prefilled = 0  # prompt tokens that were computed for it here
        self.lora_slot = NO_LORA  # while it has a place in the batch
        self.queued_at = 0.0
        self.steps_in_flight = 0
        self.num_pins = 0  # transfers that read its blocks

    def continue_from(
        self,
        outputs: list[list[int]],
        finished: Collection[int] = (),
        beam_scores: BeamScores | None = None,
    ) -> None:
        """Replaces the outputs, before anything but the prompt is computed. The first sequence keeps its blocks."""
        tokenized = self.tokenized
        [first] = self.sequences
        if not any(outputs):
            outputs = [[]] * (1 if tokenized.beams else tokenized.width)
        indices = [index for index in range(len(outputs)) if index not in finished]
        first.index = indices[0]
        first.token_ids = tokenized.prompt + outputs[first.index]
        self.unforked = [
            Sequence(tokenized, index, tokenized.prompt + outputs[index]) for index in indices[1:]
        ]
        # of the best beams that have ended
        self.finished_scores = list(beam_scores.finished) if beam_scores else []
        if beam_scores:
            for sequence, score in zip(self.all_sequences, beam_scores.live, strict=True):
                sequence.score = score

    def follow(self, guide: Guide) -> None:
        """Takes its guide, and lets go of its own copy of the grammar."""
        assert self.tokenized.rules
        self.guide = guide
        self.tokenized = replace(
            self.tokenized, rules=replace(self.tokenized.rules, grammar=guide.grammar)
        )
        for sequence in self.all_sequences:
            sequence.tokenized = self.tokenized

    def unfork(self) -> None:
        """Once it has no blocks."""
        first, *self.unforked = [
            sequence for sequence in self.all_sequences if not sequence.finished
        ]
        self.sequences = [first]
        for sequence in self.all_sequences:
            sequence.candidates = None

    @property
    def ended(self) -> bool:
        return self.status is FINISHED

    @property
    def all_sequences(self) -> list[Sequence]:
        return self.sequences + self.unforked

    @property
    def num_places(self) -> int:
        """In the batch."""
        return (
            self.tokenized.width
            if self.tokenized.beams
            else max(1, sum(not each.finished for each in self.all_sequences))
        )

    @property
    def is_ready(self) -> bool:
        return self.guide is None or self.guide.is_ready_for(self)

    @property
    def scores_prompt(self) -> bool:
        return self.tokenized.scores_prompt and not self.sequences[0].num_outputs

    @property
    def num_tokens(self) -> int:
        """The prompt counts once."""
        return len(self.tokenized.prompt) + sum(
            sequence.num_outputs for sequence in self.all_sequences
        )

    @property
    def num_unscheduled(self) -> int:
        total = 0
        # every step asks every request, and `sum` takes three times as long
        for sequence in self.sequences:
            total += sequence.num_unscheduled
        return total

    @property
    def needs_only_decodes(self) -> bool:
        excess = 0
        for sequence in self.sequences:
            excess += sequence.num_unscheduled - len(sequence.strayed) - 1
        return excess <= 0


Work = tuple[EngineRequest, Sequence, Chunk]
