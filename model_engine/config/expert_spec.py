"""The spec of a mixture of experts (MoE), and how it is read from a transformers config."""

from dataclasses import dataclass
from typing import Any

from baton.errors import ConfigError

MAX_EXPERTS = 1024


@dataclass(frozen=True, kw_only=True)
class ExpertSpec:
    """The shape of a model's MoE layers. A router sends each token to `top_k` experts."""

    num_experts: int
    top_k: int
    intermediate_size: int
    renormalize: bool = True  # whether the chosen experts' weights are scaled to add up to 1
    # This says which layers have experts, and is repeated over the layers. Others have a dense MLP.
    layer_pattern: tuple[bool, ...] = (True,)
    # These are the checkpoint's names for the block, and an expert's gate, up and down projections.
    module: str = "mlp"
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")

    def __post_init__(self) -> None:
        if not 1 <= self.top_k <= self.num_experts <= MAX_EXPERTS:
            raise ConfigError(
                f"num_experts_per_tok is {self.top_k} of {self.num_experts} experts, "
                f"and must be from 1 to all of at most {MAX_EXPERTS}"
            )

    def has_layer(self, layer: int) -> bool:
        """Returns whether the layer with this index is an MoE layer."""
        return self.layer_pattern[layer % len(self.layer_pattern)]


def parse_expert_spec(config: Any) -> ExpertSpec | None:
    """Returns the ExpertSpec of a transformers config, or None for a dense model."""
    if config.model_type == "mixtral":
        return ExpertSpec(
            num_experts=config.num_local_experts,
            top_k=config.num_experts_per_tok,
            intermediate_size=config.intermediate_size,
            module="block_sparse_moe",
            projections=("w1", "w3", "w2"),
        )
    if config.model_type != "qwen3_moe" or not config.num_experts:
        return None
    if config.decoder_sparse_step < 1:
        raise ConfigError(
            f"decoder_sparse_step must be at least 1, not {config.decoder_sparse_step}"
        )
    return ExpertSpec(
        num_experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.moe_intermediate_size,
        renormalize=config.norm_topk_prob,
        layer_pattern=tuple(
            layer not in config.mlp_only_layers and (layer + 1) % config.decoder_sparse_step == 0
            for layer in range(config.num_hidden_layers)
        ),
    )
