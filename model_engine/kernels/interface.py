"""The kernel interface: the operations that a model may ask of a back end, and their arguments.

A model is written once against `Kernels`. `KernelBackend` specifies each operation, and
`CpuKernels`, `CudaKernels` and `ReferenceKernels` implement it.

A *row* is one token of a step's flat batch. A *slot* is an index among a sequence's KV entries,
which its block table maps to a block and an offset in that block.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, NewType, Protocol, TypeVar, cast, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from baton.messages import SlidingWindow
from model_engine.kernels.activation import Activation, Gate
from model_engine.quantization.scaled_weight import Weight
from model_engine.step_plan import NO_LORA

INPUTS_EMBEDS_ID = -1  # the token ID of a row that takes its embedding from `inputs_embeds`
MAX_TREE_SLOTS = 64


class Span(NamedTuple):
    """Consecutive rows of a step's batch that belong to one sequence.

    A token's K and V are normally in the slot that has the number of its position. A side branch
    of a draft tree is the exception: the last `len(tree_slots)` positions up to the span's end,
    which include all its rows, have their K and V in `tree_slots`. Nothing else changes, so the
    rotary embedding and the masks still go by position.
    """

    start: int  # the position of the first row in its sequence
    length: int
    blocks: Sequence[int]  # the sequence's block table, covering at least `start + length` tokens
    lora_slot: int = NO_LORA
    num_encoded: int = 0  # how many leading slots hold the K and V of an encoder's output
    tree_slots: tuple[int, ...] = ()  # any slots that `blocks` covers

    def row_slots(self) -> Sequence[int]:
        """Returns the slot for each row's K and V."""
        if not self.tree_slots:
            return range(self.start, self.start + self.length)
        max_tree_slots = min(MAX_TREE_SLOTS, self.start + self.length - self.num_encoded)
        if not self.length <= len(self.tree_slots) <= max_tree_slots:
            raise ValueError(
                "tree_slots must cover the span's rows, none of the encoder's positions, "
                f"and {MAX_TREE_SLOTS} positions at most"
            )
        return self.tree_slots[-self.length :]


class ModelInput(NamedTuple):
    """One step's flat batch, on the host. `runner/prepare_inputs.py` builds it."""

    token_ids: list[int]
    spans_by_group: list[list[Span]]  # for each cache group
    logits_indices: list[int]  # the rows whose logits are needed
    # This is each row's position less its index in its sequence, or None if none differs. They
    # differ with M-RoPE, with a caller's position IDs, and after an encoder's output.
    position_shifts: np.ndarray | None
    inputs_embeds: np.ndarray | None  # float32, a row for each INPUTS_EMBEDS_ID

    def compute_positions(self) -> list[int]:
        """Returns each row's position, for the position embedding."""
        indices: list[int] = []
        for span in self.spans_by_group[0]:
            indices += range(span.start, span.start + span.length)
        if self.position_shifts is None:
            return indices
        return (self.position_shifts + indices).tolist()


class AttentionMetadata:
    """Where a step's rows are in one cache group's KV blocks, in the form that a back end reads.

    Each back end has a subclass, which its `build_attn_metadata` makes. A model only passes it on.
    """

    __slots__ = ()


class LayerCache(NamedTuple):
    """One layer's KV blocks, and where this step's rows are in them."""

    blocks: Tensor
    attn_metadata: AttentionMetadata


class MoeRouterConfig(NamedTuple):
    """How a mixture of experts routes a row: to the `top_k` experts with the highest logits.

    A tie goes to the first expert. Each expert is weighted by the softmax of the logits.
    """

    top_k: int
    renormalize: bool  # whether the chosen experts' weights are scaled to add up to one


class HeadNorms(NamedTuple):
    """The RMS norm that Qwen3 and Gemma 3 apply to each query head and each key head."""

    query_weight: Tensor  # float32 [head size]
    key_weight: Tensor
    epsilon: float


class LoraCapacity(NamedTuple):
    """How many LoRA adapters the device holds at once, and the highest rank that one may have."""

    num_slots: int = 0
    max_rank: int = 0


# One projection's A is [rank, inputs]. Its B, which has been scaled, is [outputs, rank].
LoraPair = tuple[Tensor, Tensor]


class LoraBank(Protocol):
    """The LoRA weights of every adapter slot for one matrix, which may fuse several projections."""

    def fill(self, slot: int, pairs: Sequence[LoraPair | None]) -> None:
        """Loads an adapter into a slot. `pairs` has None for a projection that it leaves alone."""


# Each back end has types of its own for these.
WeightT = TypeVar("WeightT")
ExpertsT = TypeVar("ExpertsT")
LoraBankT = TypeVar("LoraBankT", bound=LoraBank)
MetadataT = TypeVar("MetadataT", bound=AttentionMetadata)


class KernelBackend(Protocol[WeightT, ExpertsT, LoraBankT, MetadataT]):
    """A kernel back end. Tensors are contiguous, with a row for each token of an unpadded batch.

    A *batch-invariant* back end gives a row the same bits whatever the other rows are, and wherever
    its span starts.

    `qkv` is [rows, query heads + 2 * KV heads, head size]: queries, then keys, then values.

    `cache` is one layer's [blocks, 2, KV heads, tokens per block, head size], keys before values.
    A back end may order the last two axes as it likes. Slots that it has not written can hold
    anything, NaN included. The cache has the back end's dtype, or FP8.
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
        """Converts an [outputs, inputs] weight to the back end's dtype, layout and device.

        An 8-bit weight stays in 8 bits. With a `gate`, the result of `linear` is half as wide: the
        gate of its first half of outputs, times the second half. An `activation` comes after the
        bias and before the residual. It can be used with neither a gate nor LoRA.
        """

    def pack_experts(self, weights: Iterable[Weight], gate: Gate = Gate.NONE) -> ExpertsT:
        """Packs one weight of each expert. They must have one shape, and be quantised alike."""

    def build_attn_metadata(self, spans: Sequence[Span], tokens_per_block: int) -> MetadataT:
        """Works out, once a step, where `rotate_and_store` and `attend` find each row's blocks."""

    def embed(self, token_ids: Tensor, table: WeightT) -> Tensor:
        """Looks up each token's row. For INPUTS_EMBEDS_ID, the result is any row.

        The table is a packed weight, so that tied embeddings are stored once.
        """

    def merge_inputs_embeds(
        self, x: Tensor, scale: float, token_ids: Tensor, inputs_embeds: Tensor
    ) -> Tensor:
        """Returns `x * scale`, but the row of `inputs_embeds` where the ID is INPUTS_EMBEDS_ID.

        It may overwrite `x`.
        """

    def new_lora_bank(
        self, capacity: LoraCapacity, inputs: int, outputs: Sequence[int]
    ) -> LoraBankT:
        """Allocates a bank for projections of these sizes. A slot adds nothing until filled."""

    def linear(
        self,
        x: Tensor,
        matrix: WeightT,
        residual: Tensor | None = None,
        loras: tuple[LoraBankT, MetadataT] | None = None,
    ) -> Tensor:
        """Returns `x @ weight.T + bias + residual`, as a new tensor.

        With `loras`, a row whose span has a LoRA slot gets `x @ A.T @ B.T` too, before any gate.
        """

    def fused_moe(
        self,
        x: Tensor,
        logits: Tensor,
        router_config: MoeRouterConfig,
        inner: ExpertsT,
        outer: ExpertsT,
        residual: Tensor | None,
    ) -> Tensor:
        """Returns `residual` plus the weighted sum of the outputs of each row's experts.

        `logits` are the router's. `inner` has the experts' gate and up projections, and `outer`
        their down projections.
        """

    def rms_norm(
        self, x: Tensor, weight: Tensor, epsilon: float, residual: Tensor | None = None
    ) -> Tensor:
        """Normalises each row, and then adds `residual`. `weight` is float32."""

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
        """Normalises each row. `weight` and `bias` are float32."""

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        """Returns the sum of two tensors of one shape, as a new tensor."""

    def rotate_and_store(
        self,
        qkv: Tensor,
        cos_sin: Tensor | None,
        cache: Tensor,
        attn_metadata: MetadataT,
        norms: HeadNorms | None = None,
    ) -> None:
        """Applies RoPE to the queries in place, and stores each row's rotated key and its value.

        `cos_sin` is float32 [rows, 2, head size / 2], or None for no rotation. `qkv` may have no
        query heads. `norms` are applied before the rotation.
        """

    def attend(
        self,
        qkv: Tensor,
        cache: Tensor,
        attn_metadata: MetadataT,
        window: SlidingWindow | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        """Returns causal attention over the cached KV, as [rows, query heads * head size].

        It reads nothing that the window hides from a span's first row, so those blocks need not
        exist. A row does not see its span's `num_encoded` encoder slots. A span that has some
        starts after them, and has no window.

        `bias` is a relative position bias, float32 [query heads, 2 * D + 1]. A scaled score gets
        the entry at D plus the key's position less the query's, or the nearest entry.
        """

    def attend_encoded(
        self,
        qkv: Tensor,
        query_heads: int,
        cache: Tensor,
        attn_metadata: MetadataT,
        bias: Tensor | None = None,
    ) -> Tensor:
        """Returns attention in which a row sees all its span's encoder slots, and no other.

        That is an encoder's self-attention, or a decoder's cross-attention. A row with no such
        slots gets zeros. Only the first `query_heads` heads of `qkv` are read, so it may hold
        queries alone. The rest is as in `attend`.
        """

    def run_eager(self, function: Callable[[Tensor], Tensor], x: Tensor, width: int) -> Tensor:
        """Returns `function(x)`, which must have the rows of `x` and `width` columns.

        A model calls whatever is not a kernel through this, such as an all-reduce, so that a back
        end that replays a recorded step can call it again.
        """

    def slab_order(self, tokens_per_block: int, head_size: int) -> np.ndarray:
        """Returns how the back end orders the cache's last two axes.

        The result is [2, tokens per block, head size]. For each element of a key, and then of a
        value, it has the element's offset in those two axes.
        """


# A model sees the results of `pack` and `pack_experts` as these, so it can only pass them back.
PackedWeight = NewType("PackedWeight", object)
PackedExpertWeights = NewType("PackedExpertWeights", object)

# A model sees a back end as this, without knowing which one it is.
Kernels = KernelBackend[PackedWeight, PackedExpertWeights, LoraBank, AttentionMetadata]


def as_kernels(backend: KernelBackend[WeightT, ExpertsT, LoraBankT, MetadataT]) -> Kernels:
    """Returns `backend` with its own types hidden, once the type checker has seen that it fits.

    The caller must give the back end only weights, banks and metadata that it made itself.
    """
    return cast(Kernels, backend)


# A forward pass takes token IDs, positions, inputs_embeds, each cache group's attention metadata
# and a number of leading rows. It returns the logits of those rows.
ForwardFn = Callable[[Tensor, Tensor, Tensor, Sequence[AttentionMetadata], int], Tensor]


@runtime_checkable
class ReplayingBackend(Protocol):
    """A back end that can record a forward pass and replay it, much as a CUDA graph does."""

    def replayer(
        self, forward: ForwardFn, tokens_per_block: int, hidden_size: int
    ) -> Callable[[ModelInput], Tensor]:
        """Returns a function that gives the same logits and KV as calling `forward` for a step.

        It calls `forward` only to record it. In its input, the rows whose logits are needed must
        come first, in spans of their own.
        """
