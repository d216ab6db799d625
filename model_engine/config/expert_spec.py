"""The spec of a mixture of experts (MoE)."""

from dataclasses import dataclass

from baton.errors import ConfigError

MAX_EXPERTS = 1024


@dataclass(frozen=True, kw_only=True)
class ExpertSpec:
    """The shape of a model's MoE layers. A router sends each token to `top_k` experts."""

    num_experts: int
    top_k: int
    intermediate_size: int
    # This says which layers have experts, and is repeated over the layers. Others have a dense MLP.
    layer_pattern: tuple[bool, ...] = (True,)

    def __post_init__(self) -> None:
        if not 1 <= self.top_k <= self.num_experts <= MAX_EXPERTS:
            raise ConfigError(
                f"num_experts_per_tok is {self.top_k} of {self.num_experts} experts, "
                f"and must be from 1 to all of at most {MAX_EXPERTS}"
            )

    def has_layer(self, layer: int) -> bool:
        """Returns whether the layer with this index is an MoE layer."""
        return self.layer_pattern[layer % len(self.layer_pattern)]
