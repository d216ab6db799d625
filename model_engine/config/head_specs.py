"""The specs of Medusa's and EAGLE's draft heads, and the extra KV layers that they need."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from baton.config import MAX_DRAFT_LENGTH
from model_engine.config.model_spec import ModelSpec

MEDUSA_FILE = "medusa_lm_head.safetensors"


@dataclass(frozen=True)
class MedusaSpec:
    """The shape of Medusa's heads."""

    max_depth: int  # the number of heads, each of which proposes one position
    num_blocks: int  # the residual blocks in each head
    num_parameters: int


@dataclass(frozen=True)
class EagleSpec:
    """The shape of EAGLE's head: a linear layer `fc`, and then one decoder layer."""

    layer: ModelSpec
    has_bias: bool
    max_depth = MAX_DRAFT_LENGTH

    @property
    def num_parameters(self) -> int:
        return replace(self.layer, vocab_size=0).num_parameters + 2 * self.layer.hidden_size**2


HeadSpec = MedusaSpec | EagleSpec


def count_hidden_state_layers(spec: ModelSpec) -> int:
    """Returns how many layers of KV it takes to store one hidden state for each token."""
    return -(-spec.hidden_size // (2 * spec.num_kv_heads * spec.head_dim))


def with_draft_head_layers(spec: ModelSpec, drafts: Iterable[ModelSpec | HeadSpec]) -> ModelSpec:
    """Returns `spec` with the extra KV layers that any draft heads among `drafts` need.

    The layers that store hidden states come first, and then one for EAGLE's own KV.
    """
    kinds = {type(draft) for draft in drafts} - {ModelSpec}
    if not kinds:
        return spec
    num_eagle_layers = int(EagleSpec in kinds)
    return replace(spec, num_extra_layers=count_hidden_state_layers(spec) + num_eagle_layers)
