"""The Medusa draft heads for speculative decoding (Cai et al., 2024)."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

from model_engine.config.head_specs import MedusaSpec
from model_engine.kernels.attention_backend import Span
from model_engine.kv_cache.tensors import KvTensors
from model_engine.layers.linear import ReplicatedLinear
from model_engine.loader.weight_loader import WeightLoader


class Medusa:
    """Heads that all read one hidden state. The k-th predicts the k-th token after the next."""

    def __init__(self, loader: WeightLoader, spec: MedusaSpec) -> None:
        hidden_size = loader.spec.hidden_size
        vocab_size = loader.spec.vocab_size
        first_weight = "0.0.linear.weight"
        stored_name = loader.find_name(f"medusa_head.{first_weight}", first_weight)
        prefix = stored_name.removesuffix(first_weight)
        self._heads: list[tuple[list[ReplicatedLinear], ReplicatedLinear]] = []
        for head in range(spec.max_depth):
            blocks = [
                ReplicatedLinear(
                    loader, f"{prefix}{head}.{block}.linear", hidden_size, hidden_size, bias=True
                )
                for block in range(spec.num_blocks)
            ]
            lm_head_name = f"{prefix}{head}.{spec.num_blocks}"
            lm_head = ReplicatedLinear(loader, lm_head_name, hidden_size, vocab_size)
            self._heads.append((blocks, lm_head))

    def advance(
        self, hidden_states: Tensor, token_ids: list[int], spans: Sequence[Span], kv: KvTensors
    ) -> Tensor:
        """Returns the hidden states unchanged, since no head sees another's draft tokens."""
        return hidden_states

    def logits(self, hidden_states: Tensor, depth: int) -> Tensor:
        """Returns the draft logits of the head at this depth."""
        blocks, lm_head = self._heads[depth]
        for block in blocks:
            hidden_states = hidden_states + functional.silu(block(hidden_states))
        return lm_head(hidden_states).float()
