"""The mixture-of-experts (MoE) layer."""

from collections.abc import Sequence

from torch import Tensor

from model_engine.checkpoint.reader import MatrixShard
from model_engine.kernels.activation import Gate
from model_engine.kernels.interface import MoeRouterConfig
from model_engine.layers.forward_context import ForwardContext
from model_engine.layers.linear import shard_sections
from model_engine.loader.weight_loader import WeightLoader


class FusedMoE:
    """A router and its experts, in place of a decoder layer's MLP.

    Expert i has its projections `names` under `{prefix}.{i}`, in the order of `load_gated_mlp`.
    With `is_stacked`, each of `names` is under `prefix` itself, as one tensor for all experts.

    Each tensor rank has a shard of every expert, so all ranks are equally busy. There is no expert
    parallelism.
    """

    def __init__(
        self,
        loader: WeightLoader,
        router_name: str,
        prefix: str,
        gate: Gate,
        names: Sequence[str] = ("gate_proj", "up_proj", "down_proj"),
        is_stacked: bool = False,
        renormalize: bool = True,
    ) -> None:
        experts = loader.spec.experts
        assert experts
        self._kernels = loader.kernels
        self._quant_method = loader.quant_method
        self._communicator = loader.communicator
        self._router_config = MoeRouterConfig(experts.top_k, renormalize)
        router = MatrixShard.whole(router_name, experts.num_experts, loader.spec.hidden_size)
        self._router = loader.load_matrix([router._replace(role="router")])
        shards_by_expert = []
        for index in range(experts.num_experts):
            expert_prefix = prefix if is_stacked else f"{prefix}.{index}"
            shards = _shard_expert(loader, expert_prefix, names, experts.intermediate_size)
            if is_stacked:
                shards = [
                    shard._replace(stored_shape=(experts.num_experts, *shard.shape), expert=index)
                    for shard in shards
                ]
            shards_by_expert.append(shards)
        gate_up_proj = loader.load_experts([shards[:2] for shards in shards_by_expert], gate)
        down_proj = loader.load_experts([shards[2:] for shards in shards_by_expert])
        self._weights = gate_up_proj, down_proj

    def __call__(
        self, hidden_states: Tensor, context: ForwardContext, residual: Tensor | None = None
    ) -> Tensor:
        kernels = self._kernels
        communicator = self._communicator
        # Only tensor rank 0 adds the residual, so that the all-reduce counts it once.
        residual = None if communicator.shard.tp_rank else residual
        router_logits = self._quant_method.apply(kernels, hidden_states, self._router)
        output = self._quant_method.apply_experts(
            kernels, hidden_states, router_logits, self._router_config, self._weights, residual
        )
        if communicator.tp_group:
            return kernels.run_eager(communicator.all_reduce, output, hidden_states.shape[1])
        return output


def _shard_expert(
    loader: WeightLoader, prefix: str, names: Sequence[str], size: int
) -> list[MatrixShard]:
    """Returns this rank's shards of one expert's gate, up and down projections."""
    hidden_size = loader.spec.hidden_size
    local = loader.shard.local_range(size)
    *gate_up_names, down_name = names
    down = MatrixShard(f"{prefix}.{down_name}", (hidden_size, size), range(hidden_size), local)
    return [*shard_sections(prefix, gate_up_names, hidden_size, [(size, local)] * 2), down]
