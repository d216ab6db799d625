"""The mixture-of-experts (MoE) layer."""

from torch import Tensor

from model_engine.config.expert_spec import ExpertSpec
from model_engine.kernels.interface import AttentionMetadata, MoeRouterConfig
from model_engine.loader.weight_loader import WeightLoader


class FusedMoE:
    """A router and its experts, in place of a decoder layer's MLP.

    Each tensor rank has a shard of every expert, so all ranks are equally busy. There is no expert
    parallelism.
    """

    def __init__(self, loader: WeightLoader, layer_name: str, spec: ExpertSpec) -> None:
        name = f"{layer_name}.{spec.module}"
        gate, up, down = spec.projections
        self._kernels = loader.kernels
        self._communicator = loader.communicator
        self.gate = loader.load_router(f"{name}.gate", spec.num_experts)
        self._router_config = MoeRouterConfig(spec.top_k, spec.renormalize)
        experts = (f"{name}.experts.{index}" for index in range(spec.num_experts))
        modules = [(f"{expert}.{gate}", f"{expert}.{up}", f"{expert}.{down}") for expert in experts]
        self._weights = loader.load_experts(modules, spec.intermediate_size)

    def __call__(
        self, hidden_states: Tensor, residual: Tensor | None, attn_metadata: AttentionMetadata
    ) -> Tensor:
        kernels = self._kernels
        communicator = self._communicator
        # Only tensor rank 0 adds the residual, so that the all-reduce counts it once.
        residual = None if communicator.shard.tp_rank else residual
        router_logits = kernels.linear(hidden_states, self.gate)
        output = kernels.fused_moe(
            hidden_states, router_logits, self._router_config, *self._weights, residual
        )
        if communicator.tp_group:
            return kernels.run_eager(communicator.all_reduce, output, hidden_states.shape[1])
        return output
