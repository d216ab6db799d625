"""What a model may ask of a kernel back end."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, NewType, Protocol, TypeVar, cast, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from baton.messages import SlidingWindow
from model_engine.kernels.activation import Activation, Gate
from model_engine.quantization.scaled_weight import Weight
from model_engine.step_plan import NO_LORA

GIVEN = -1  # in place of a token ID
MAX_TREE_SLOTS = 64


class AttentionMetadata:
    """Where a step's rows are in one cache group's KV blocks, in the form that a back end reads.

    Each back end has a subclass, which its `build_attn_metadata` makes. A model only passes it on.
    """

    __slots__ = ()


class LayerCache(NamedTuple):
    """One layer's KV blocks, and where this step's rows are in them."""

    blocks: Tensor
    attn_metadata: AttentionMetadata


class Span(NamedTuple):
    """Consecutive rows of a packed batch that belong to one sequence.

    With a `tree_slots`, the last `len(detour)` positions up to the span's end, which include all its rows, have their K and
    V at the places that it lists and not at their own. Nothing else changes: rotation and masks go by position.
    """

    start: int  # the position of the first row in its sequence
    length: int
    blocks: Sequence[int]  # the sequence's block table, covering at least `start + length` tokens
    lora_slot: int = NO_LORA
    # the sequence's first places, which hold the K and V of an encoder's output
    num_encoded: int = 0
    tree_slots: tuple[int, ...] = ()  # any places that `blocks` covers

    def row_places(self) -> Sequence[int]:
        if not self.tree_slots:
            return range(self.start, self.start + self.length)
        if (
            not self.length
            <= len(self.tree_slots)
            <= min(MAX_TREE_SLOTS, self.start + self.length - self.num_encoded)
        ):
            raise ValueError(
                f"a detour covers its span's rows, no encoded place, and {MAX_TREE_SLOTS} places at most"
            )
        return self.tree_slots[-self.length :]


class ExpertChoice(NamedTuple):
    """A row takes the experts with the highest logits, the first of any that tie, by their softmax shares."""

    per_row: int
    normalizes: bool  # the chosen ones' shares, so that they add up to one


class HeadNorms(NamedTuple):
    """The RMS norm that Qwen3 and Gemma 3 apply to each query head and each key head."""

    query_weight: Tensor  # float32 [head size]
    key_weight: Tensor
    epsilon: float


class LoraRoom(NamedTuple):
    num_slots: int = 0
    max_rank: int = 0


# A is [rank, inputs], and B, which has been scaled, is [outputs, rank]
LoraPair = tuple[Tensor, Tensor]


class LoraBank(Protocol):
    """What each slot's adapter adds to a matrix, whose outputs are those of several projections."""

    def fill(self, slot: int, pairs: Sequence[LoraPair | None]) -> None:
        """With a pair for each projection that the adapter changes."""


# Each back end has types of its own for these.
WeightT = TypeVar("WeightT")
ExpertsT = TypeVar("ExpertsT")
LoraBankT = TypeVar("LoraBankT", bound=LoraBank)
MetadataT = TypeVar("MetadataT", bound=AttentionMetadata)


class KernelBackend(Protocol[WeightT, ExpertsT, LoraBankT, MetadataT]):
    """A back end. Tensors are contiguous, with one row for each token of a packed, unpadded batch.

    A *batch-invariant* back end gives a row the same bits whatever the other rows are and wherever its span starts.

    `qkv` is [rows, query heads + 2 * KV heads, head size]: queries, then keys, then values.
    `cache` is one layer's [blocks, 2, KV heads, tokens per block, head size], keys before values. A back end may order
    the last two axes as it likes. Slots that it has not written can hold anything, NaN included. It has the
    back end's dtype, or FP8.
    """

    device: torch.device
    activation_dtype: torch.dtype
    batch_invariant: bool

    def pack(
        self,
        weight: Weight,
        bias: Tensor | None = None,
        gate: Gate = Gate.NONE,
        activation: Activation = Activation.NONE,
    ) -> WeightT:
        """Takes an [outputs, inputs] weight into the back end's dtype, layout and device. 8 bits stay 8 bits.

        With a `gate`, the product is half as wide: the gate of its first half of outputs, times the second half.
        An `activation` comes after the bias and before the residual. It goes with neither a gate nor adapters.
        """

    def pack_experts(self, weights: Iterable[Weight], gate: Gate = Gate.NONE) -> ExpertsT:
        """One weight of each expert. They have one shape, and are stored in one way."""

    def build_attn_metadata(self, spans: Sequence[Span], tokens_per_block: int) -> MetadataT:
        """Works out, once a step, where `rotate_and_store` and `attend` find each row's blocks."""

    def embed(self, token_ids: Tensor, table: WeightT) -> Tensor:
        """The rows of a packed weight, so that tied embeddings are stored once. The row for GIVEN is any."""

    def overlay(self, x: Tensor, scale: float, token_ids: Tensor, given: Tensor) -> Tensor:
        """`x * scale`, but the row of `given` where a token ID is GIVEN. It may overwrite `x`."""

    def new_lora_bank(self, room: LoraRoom, inputs: int, outputs: Sequence[int]) -> LoraBankT:
        """Its slots add nothing until they are filled."""

    def linear(
        self,
        x: Tensor,
        matrix: WeightT,
        residual: Tensor | None = None,
        loras: tuple[LoraBankT, MetadataT] | None = None,
    ) -> Tensor:
        """`x @ weight.T + bias + residual`, as a new tensor.

        `loras` is a bank and the step's paging. A row whose span has a slot gets `x @ A.T @ B.T` too, before any gate.
        """

    def mix_experts(
        self,
        x: Tensor,
        logits: Tensor,
        choice: ExpertChoice,
        inner: ExpertsT,
        outer: ExpertsT,
        residual: Tensor | None,
    ) -> Tensor:
        """`residual` plus, for each expert that a row chose, its share of `x` times its inner and outer weights."""

    def rms_norm(
        self, x: Tensor, weight: Tensor, epsilon: float, residual: Tensor | None = None
    ) -> Tensor:
        """`weight` is float32. `residual` is added last."""

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
        """`weight` and `bias` are float32."""

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        """Of one shape, as a new tensor."""

    def rotate_and_store(
        self,
        qkv: Tensor,
        cos_sin: Tensor | None,
        cache: Tensor,
        attn_metadata: MetadataT,
        norms: HeadNorms | None = None,
    ) -> None:
        """Rotates the queries in place, and stores each row's rotated key and its value in its slot.

        `cos_sin` is float32 [rows, 2, head size / 2], or None for no rotation. `qkv` may have no query heads.
        `norms` are applied before the rotation.
        """

    def attend(
        self,
        qkv: Tensor,
        cache: Tensor,
        attn_metadata: MetadataT,
        window: SlidingWindow | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        """Causal attention over keys and values as they are stored. Gives [rows, query heads * head size].

        It reads nothing that the window hides from a span's first row, so those blocks need not exist.
        A row does not see its span's encoded places. A span that has some starts after them, and has no window.

        `bias` is float32 [query heads, 2 * D + 1]. A scaled score gets the entry at D plus the key's position less the
        query's, or the nearest one.
        """

    def attend_encoded(
        self,
        qkv: Tensor,
        query_heads: int,
        cache: Tensor,
        attn_metadata: MetadataT,
        bias: Tensor | None = None,
    ) -> Tensor:
        """As `attend`, but a row sees all its span's encoded places and no other. With none, it gets zeros.

        Of the heads of `qkv`, only the first `query_heads` are read, so it may hold queries alone.
        """

    def between(self, function: Callable[[Tensor], Tensor], x: Tensor, width: int) -> Tensor:
        """`function(x)`, which has as many rows and `width` columns. It is how a model does what is not a kernel."""

    def slab_order(self, tokens_per_block: int, head_size: int) -> np.ndarray:
        """[2, tokens per block, head size]: where each number of a key and of a value is in the last two axes."""


# What `pack` and `pack_experts` return, as a model sees it: it can only hand that to the kernels.
PackedWeight = NewType("PackedWeight", object)
PackedExpertWeights = NewType("PackedExpertWeights", object)

# A back end as a model sees it, without knowing which one it is.
Kernels = KernelBackend[PackedWeight, PackedExpertWeights, LoraBank, AttentionMetadata]


def as_kernels(backend: KernelBackend[WeightT, ExpertsT, LoraBankT, MetadataT]) -> Kernels:
    """Returns `backend` with its own types hidden, once the type checker has seen that it fits.

    The caller must give the back end only weights, banks and metadata that it made itself.
    """
    return cast(Kernels, backend)


# From token IDs, positions, given embeddings, each cache group's paging and a number of leading rows, to their logits.
Forward = Callable[[Tensor, Tensor, Tensor, Sequence[AttentionMetadata], int], Tensor]


class ModelInput(NamedTuple):
    """One step's flat batch, on the host. `runner/prepare_inputs.py` builds it."""

    token_ids: list[int]
    spans_by_group: list[list[Span]]  # for each cache group
    logits_indices: list[int]  # the rows whose logits are needed
    # Each row's position less its index in its sequence, or None if they are all equal. They
    # differ with M-RoPE, with a caller's position IDs, and after an encoder's output.
    position_shifts: np.ndarray | None
    inputs_embeds: np.ndarray | None  # float32, a row for each token ID that is GIVEN

    def compute_positions(self) -> list[int]:
        """Returns each row's position, for the position embedding."""
        indices: list[int] = []
        for span in self.spans_by_group[0]:
            indices += range(span.start, span.start + span.length)
        if self.position_shifts is None:
            return indices
        return (self.position_shifts + indices).tolist()


@runtime_checkable
class Replaying(Protocol):
    def replayer(
        self, forward: Forward, tokens_per_block: int, width: int
    ) -> Callable[[ModelInput], Tensor]:
        """Gives the same logits and KV as calling `forward` for each step, which it does only to record it."""
