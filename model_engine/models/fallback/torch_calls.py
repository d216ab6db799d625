"""Recognises the torch calls of a transformers model that Baton's kernels can take over."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import handle_torch_function
from transformers import AttentionInterface

from model_engine.config.fallback_spec import WeightUse

# These are the values of transformers' `attn_implementation` for serving and for the trace. The
# first has no mask function, so transformers builds no mask.
PAGED_ATTENTION = "baton"
TRACED_ATTENTION = "baton_trace"

# These leave a weight as it is, once the kernels have packed it.
CASTS = frozenset({Tensor.float, Tensor.to, Tensor.type, Tensor.type_as, Tensor.contiguous})


class WeightCall(NamedTuple):
    """A call that applies a matrix: `weight` may be a parameter, or any other tensor."""

    use: WeightUse
    x: Tensor  # token IDs, for an embedding
    weight: Tensor
    bias: Tensor | None = None


def _parse_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> WeightCall:
    return WeightCall("linear", input, weight, bias)


def _parse_addmm(bias: Tensor, x: Tensor, weight: Tensor) -> WeightCall:
    return WeightCall("transposed", x, weight, bias)


def _parse_matmul(x: Tensor, weight: Tensor) -> WeightCall:
    return WeightCall("transposed", x, weight)


def _parse_embedding(input: Tensor, weight: Tensor, *_: Any, **training_options: Any) -> WeightCall:
    return WeightCall("embedding", input, weight)


# Each parser takes the arguments of its torch function.
WEIGHT_CALLS: dict[Callable[..., Any], Callable[..., WeightCall]] = {
    functional.linear: _parse_linear,
    functional.embedding: _parse_embedding,
    torch.addmm: _parse_addmm,
    torch.matmul: _parse_matmul,
    Tensor.matmul: _parse_matmul,
    Tensor.__matmul__: _parse_matmul,
}


def hand_to_mode(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Passes a call to the active TorchFunctionMode, as torch does for its own functions."""
    return handle_torch_function(function, (), *args, **kwargs)


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """The attention function that transformers calls. It hands over to the active torch mode.

    The tensors are [rows, heads, 1, head size], and the result is [rows, 1, heads, head size].
    """
    options.setdefault("is_causal", getattr(module, "is_causal", True))
    return hand_to_mode(attention, query, key, value, attention_mask, **options), None


AttentionInterface.register(PAGED_ATTENTION, attention)
AttentionInterface.register(TRACED_ATTENTION, attention)


def is_expert_lookup(function: Callable[..., Any], args: Sequence[Any]) -> bool:
    """Returns whether the call takes one matrix from a stack, as in `gate_up_proj[expert]`."""
    if function is not Tensor.__getitem__ or args[0].ndim != 3:
        return False
    return isinstance(args[1], int) or (isinstance(args[1], Tensor) and args[1].ndim == 0)


def name_pattern(name: str) -> str:
    """Returns a parameter's name with * for the index of each layer and expert."""
    return re.sub(r"\.\d+(?=\.)", ".*", name)
