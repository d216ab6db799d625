"""Medusa (Cai et al., 2024): from one feature, the k-th head says which token comes k places after the next."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

from model_engine.config.head_specs import MedusaSpec
from model_engine.kernels.interface import Span
from model_engine.kv_cache.tensors import KvTensors
from model_engine.layers.encoder_layers import Linear
from model_engine.loader.weight_loader import WeightLoader


class Medusa:
    def __init__(self, loader: WeightLoader, spec: MedusaSpec) -> None:
        width = loader.spec.hidden_size
        vocab_size = loader.spec.vocab_size
        prefix = loader.first_of("medusa_head.0.0.linear.weight", "0.0.linear.weight").removesuffix(
            "0.0.linear.weight"
        )
        self._heads = [
            (
                [
                    Linear.named(loader, [f"{prefix}{head}.{at}.linear"], width, width)
                    for at in range(spec.num_blocks)
                ],
                Linear.named(
                    loader, [f"{prefix}{head}.{spec.num_blocks}"], vocab_size, width, has_bias=False
                ),
            )
            for head in range(spec.max_depth)
        ]

    def advance(
        self, states: Tensor, token_ids: list[int], spans: Sequence[Span], kv: KvTensors
    ) -> Tensor:
        """Its heads do not see each other's guesses."""
        return states

    def logits(self, states: Tensor, depth: int) -> Tensor:
        blocks, vocabulary = self._heads[depth]
        for block in blocks:
            states = states + functional.silu(block(states))
        return vocabulary(states).float()
