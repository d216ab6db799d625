"""One step's work and its outcome as plain data: the scheduler writes a plan, and a runner needs nothing else."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from baton.messages import LogitBias, LoraWeights, MultiModalItem, PoolingParams, SamplingParams
from baton.request import OutputConfig
from baton.response import Embeddings, LogProb

NO_LORA = -1  # in place of a slot


class DraftAcceptance(NamedTuple):
    """A caller's draft token, which may stand in for the one that is drawn."""

    token_id: int
    threshold: float | None
    logits: bytes | None


@dataclass(frozen=True, slots=True)
class SamplingExtras:
    """What few draws need."""

    bias: LogitBias | None = None
    post_processors: tuple[str, ...] = ()
    allowed: bytes | None = None  # a bit for each token ID
    output: OutputConfig | None = None
    num_candidates: int = 0  # of a beam, which is given so many tokens to choose from
    refusal: str | None = None  # why no token can be drawn
    leniency: DraftAcceptance | None = None


class TokenHistory(NamedTuple):
    """A sequence's tokens up to a draw, for penalties and post-processors.

    `token_ids` is the sequence's own list and not a copy. Its first `num_final` never change, but later ones may.
    """

    token_ids: Sequence[int] = ()
    prompt_length: int = 0
    num_final: int = 0
    draft_ids: Sequence[int] = ()  # these follow the final ones, and may yet be rejected

    def prompt(self, vocab_size: int) -> list[int]:
        """The prompt without virtual tokens and the places of an encoder's output: their IDs pass the vocabulary."""
        return list(filter(vocab_size.__gt__, self.token_ids[: self.prompt_length]))

    def output(self) -> list[int]:
        return [*self.token_ids[self.prompt_length : self.num_final], *self.draft_ids]


NO_HISTORY = TokenHistory()


# No field of a Draw or a Chunk is ever assigned to, but a frozen class takes several times as long to build.
@dataclass(slots=True)
class SamplingMetadata:
    """How to choose the token that follows a chunk."""

    sampling: SamplingParams
    sequence_index: int = 0
    position: int = 0
    banned_ids: Sequence[int] = ()
    history: TokenHistory = NO_HISTORY
    extras: SamplingExtras | None = None


class PromptScoring(NamedTuple):
    """Asks for what the model says at each row of a prompt's chunk."""

    next_ids: list[int]  # the token after each row, which the prompt's last row lacks
    output: OutputConfig


class DraftTreeRequest(NamedTuple):
    """Asks Medusa's or EAGLE's heads for guesses at what follows a chunk."""

    feature_places: list[int]  # of the token before each of the chunk's
    size: int  # 0 if the chunk ends before its sequence does
    depth: int
    branches: int  # that a node may have, and that go on from each level


@dataclass(frozen=True, slots=True)
class ChunkExtras:
    """What few chunks need."""

    # each group's block, which the chunk's first block must start as a copy of
    copied_from: list[int] | None = None
    # the other sequences' first tokens, from the same row of logits
    more_draws: tuple[SamplingMetadata, ...] = ()
    scoring: PromptScoring | None = None
    positions: list[int] | None = None  # for the rotation, in place of the tokens' indices
    # float32, for those of its tokens that are virtual
    embeddings: list[bytes | None] | None = None
    media: tuple[MultiModalItem, ...] = ()  # that have rows among its tokens
    pooling: PoolingParams | None = None
    tree: DraftTreeRequest | None = None


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one sequence. A decode is a chunk of one."""

    token_ids: list[int]
    start: int
    # The sequence's own lists, not copies. They may grow once the step is launched, and an entry that a window
    # hides may become NO_BLOCK. No other entry changes.
    block_tables: list[list[int]]
    draw: SamplingMetadata | None  # None unless the chunk reaches the sequence's last token
    # Set when the chunk's one token is still being drawn, by this draw of the step before. `token_ids` then has a
    # stand-in, and the draw's history lacks the token.
    carried_from: int | None = None
    extras: ChunkExtras | None = None
    # Its one token is a guess at what its parent draws. If that is wrong, its outcome means nothing.
    is_draft: bool = False
    lora_slot: int = NO_LORA
    num_encoded: int = 0  # as in its task
    # Of a guess on a side branch: where its KV goes, after the places of its ancestors on that branch.
    tree_slots: tuple[int, ...] = ()
    # of a guess whose draw is wanted even if it is wrong: its number among those
    probe: int | None = None

    @property
    def place(self) -> int:
        """Of its last token's KV."""
        return self.tree_slots[-1] if self.tree_slots else self.start + len(self.token_ids) - 1

    @property
    def parent_place(self) -> int:
        return self.tree_slots[-2] if len(self.tree_slots) > 1 else self.start - 1

    @property
    def draws(self) -> tuple[SamplingMetadata, ...]:
        if self.draw is None:
            return ()
        return (self.draw, *self.extras.more_draws) if self.extras else (self.draw,)

    @property
    def num_undrawn(self) -> int:
        """Its rows that nothing is drawn from."""
        return len(self.token_ids) - (self.draw is not None)

    @property
    def scoring(self) -> PromptScoring | None:
        return self.extras.scoring if self.extras else None


@dataclass(frozen=True, slots=True)
class StepPlan:
    chunks: list[Chunk]
    is_for_draft_model: bool = False
    lora_loads: tuple[tuple[int, LoraWeights], ...] = ()  # into these slots, before the step

    @property
    def has_extras(self) -> bool:
        return any(chunk.extras or (chunk.draw and chunk.draw.extras) for chunk in self.chunks)


class SampledToken(NamedTuple):
    token_id: int
    log_prob: LogProb | None = None
    logits: bytes | None = None


class BeamCandidate(NamedTuple):
    drawn: SampledToken
    gain: float  # what it adds to its beam's score


class SamplingFailure(NamedTuple):
    """The request's own rules keep it from going on, so no other try would do better."""

    reason: str


class Scores(NamedTuple):
    log_probs: list[LogProb]
    logits: bytes
    embeddings: Embeddings | None = None


Path = tuple[int, ...]  # a guess, after those that must be right before it


class DraftTree(NamedTuple):
    """Guesses. Each comes after its parent, and the likelier of two siblings first."""

    paths: Sequence[Path] = ()
    probes: Sequence[Path] = ()  # those whose draws their drafter wants to hear

    @classmethod
    def chain(cls, token_ids: Sequence[int]) -> "DraftTree":
        return cls([tuple(token_ids[: depth + 1]) for depth in range(len(token_ids))])


# Of a draw: its token, a beam's candidates (best first), or None where the logits are not finite. Scores answer a
# chunk's `scoring`, and come before its draws' outcomes. A Tree answers a TreeOrder.
Outcome = int | SampledToken | list[BeamCandidate] | SamplingFailure | None | Scores | DraftTree


class StepRunner(Protocol):
    """Executes plans in the order that they are launched."""

    steps_ahead: int  # how many launched steps may wait behind the one that is being collected

    def launch(self, plan: StepPlan) -> None: ...

    def collect(self) -> list[Outcome]:
        """Waits for the oldest step, whose KV is then in place."""
