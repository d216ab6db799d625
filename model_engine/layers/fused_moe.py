"""An MLP that is a mixture of experts. Each tensor rank has a part of every expert, so all are equally busy."""

from torch import Tensor

from model_engine.config.expert_spec import ExpertSpec
from model_engine.kernels.interface import AttentionMetadata, RouterConfig
from model_engine.loader.weight_loader import WeightLoader


class FusedMoE:
    def __init__(self, loader: WeightLoader, layer_name: str, spec: ExpertSpec) -> None:
        name = f"{layer_name}.{spec.module}"
        gate, up, down = spec.projections
        self._kernels = loader.kernels
        self._communicator = loader.communicator
        self._router = loader.router(f"{name}.gate", spec.count)
        self._router_config = RouterConfig(spec.per_token, spec.normalizes)
        experts = (f"{name}.experts.{index}" for index in range(spec.count))
        modules = [(f"{each}.{gate}", f"{each}.{up}", f"{each}.{down}") for each in experts]
        self._weights = loader.some_experts(modules, spec.intermediate_size)

    def __call__(
        self, x: Tensor, residual: Tensor | None, attn_metadata: AttentionMetadata
    ) -> Tensor:
        kernels = self._kernels
        communicator = self._communicator
        residual = None if communicator.shard.tensor_rank else residual
        part = kernels.fused_moe(
            x, kernels.linear(x, self._router), self._router_config, *self._weights, residual
        )
        return (
            kernels.run_eager(communicator.sum, part, x.shape[1])
            if communicator.tensor_group
            else part
        )
