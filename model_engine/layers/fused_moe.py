"""The mixture-of-experts (MoE) layer."""

from collections.abc import Callable

import torch
from torch import Tensor

from baton.errors import ConfigError
from model_engine.kernels.interface import MoeRouterConfig
from model_engine.layers.forward_context import ForwardContext
from model_engine.layers.linear import UnquantizedLinear
from model_engine.layers.routed_experts import RoutedExperts
from model_engine.loader.weight_loader import WeightLoader


class FusedMoE:
    """A router, its experts and any shared experts, in place of a decoder layer's MLP.

    `shared_experts` is an MLP that every token goes through. It must not reduce its results, since
    one all-reduce here covers both kinds.
    """

    def __init__(
        self,
        loader: WeightLoader,
        router_name: str,
        experts: RoutedExperts,
        shared_experts: Callable[[Tensor, ForwardContext, Tensor | None], Tensor] | None = None,
        router_bias: bool = False,
    ) -> None:
        self.kernels = loader.kernels
        self.experts = experts
        self.shared_experts = shared_experts
        self.router = UnquantizedLinear(
            loader, router_name, loader.spec.hidden_size, experts.num_experts, router_bias
        )
        self._communicator = loader.communicator

    def __call__(
        self, hidden_states: Tensor, context: ForwardContext, residual: Tensor | None = None
    ) -> Tensor:
        communicator = self._communicator
        # Only tensor rank 0 adds the residual, so that the all-reduce counts it once.
        residual = None if communicator.shard.tp_rank else residual
        if self.shared_experts:
            residual = self.shared_experts(hidden_states, context, residual)
        output = self.run_experts(hidden_states, context, residual)
        if communicator.tp_group:
            return self.kernels.run_eager(communicator.all_reduce, output, hidden_states.shape[1])
        return output

    def run_experts(
        self, hidden_states: Tensor, context: ForwardContext, residual: Tensor | None
    ) -> Tensor:
        """Returns `residual` plus this rank's part of the routed experts' output."""
        return self.experts(hidden_states, self.router(hidden_states), residual)


def load_grouped_routing(loader: WeightLoader, router_name: str) -> MoeRouterConfig:
    """Loads DeepSeek V3's routing: sigmoid scores, a bias for the choice, and groups of experts."""
    config = loader.config
    num_experts = config.n_routed_experts
    num_groups = config.get("n_group", 1)
    top_groups = config.get("topk_group", 1)
    if (
        not 1 <= top_groups <= num_groups
        or num_experts % num_groups
        or num_experts // num_groups * top_groups < config.num_experts_per_tok
    ):
        raise ConfigError(
            f"{num_experts} experts do not make n_group {num_groups} equal groups, of which "
            f"topk_group {top_groups} have num_experts_per_tok {config.num_experts_per_tok}"
        )
    return MoeRouterConfig(
        config.num_experts_per_tok,
        renormalize=bool(config.norm_topk_prob),
        scoring="sigmoid",
        correction_bias=load_per_expert(loader, f"{router_name}.e_score_correction_bias"),
        num_groups=num_groups,
        top_groups=top_groups,
        expert_scales=scale_all_experts(loader, config.routed_scaling_factor),
    )


def load_per_expert(loader: WeightLoader, name: str) -> Tensor:
    """Loads a float32 number for each expert."""
    assert loader.spec.experts
    return loader.load_tensor(name, loader.spec.experts.num_experts, dtype=torch.float32)


def scale_all_experts(loader: WeightLoader, scale: float) -> Tensor:
    """Returns the `expert_scales` that multiply every expert's weight by one number."""
    assert loader.spec.experts
    return torch.full([loader.spec.experts.num_experts], float(scale), device=loader.kernels.device)
