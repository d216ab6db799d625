"""The MLP block, with a gate or without."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from model_engine.kernels.activation import Activation, Gate
from model_engine.layers.forward_context import ForwardContext
from model_engine.layers.linear import (
    ColumnParallelLinear,
    LinearBase,
    MergedColumnParallelLinear,
    RowParallelLinear,
)
from model_engine.loader.weight_loader import WeightLoader

# These map transformers' names for an activation function to the kernels'.
GATES = {
    "silu": Gate.SILU,
    "swish": Gate.SILU,
    "gelu_pytorch_tanh": Gate.GELU,
    "gelu_new": Gate.GELU,
}
ACTIVATIONS = {"gelu": Activation.GELU, "relu": Activation.RELU, "relu2": Activation.RELU2}


@dataclass
class Mlp:
    """Two projections. The kernel of the first applies the gate or the activation."""

    up_proj: LinearBase  # with a gate, this is vLLM's `gate_up_proj`
    down_proj: LinearBase

    def __call__(
        self,
        hidden_states: Tensor,
        context: ForwardContext | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        return self.down_proj(self.up_proj(hidden_states, context), context, residual)


def load_gated_mlp(
    loader: WeightLoader,
    prefix: str,
    gate: Gate,
    bias: bool = False,
    names: Sequence[str] = ("gate_proj", "up_proj", "down_proj"),
    size: int | None = None,
    reduce_results: bool = True,
) -> Mlp:
    """Loads an MLP such as SwiGLU. If there are two `names`, the first has both gate and up.

    `size` is the spec's `intermediate_size` by default.
    """
    hidden_size = loader.spec.hidden_size
    size = size or loader.spec.intermediate_size
    *gate_up_names, down_name = names
    return Mlp(
        MergedColumnParallelLinear(loader, prefix, gate_up_names, hidden_size, size, bias, gate),
        RowParallelLinear(loader, f"{prefix}.{down_name}", size, hidden_size, bias, reduce_results),
    )


def load_plain_mlp(
    loader: WeightLoader,
    up_name: str,
    down_name: str,
    size: int,
    activation: Activation,
    bias: bool,
    reduce_results: bool = True,
) -> Mlp:
    """Loads an MLP that has no gate, and `size` hidden units."""
    hidden_size = loader.spec.hidden_size
    return Mlp(
        ColumnParallelLinear(loader, up_name, hidden_size, size, bias, activation),
        RowParallelLinear(loader, down_name, size, hidden_size, bias, reduce_results),
    )
