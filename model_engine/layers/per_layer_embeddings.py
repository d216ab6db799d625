"""Gemma 4's per-layer embeddings (PLE): a small second embedding of each token, for each layer."""

from torch import Tensor

from model_engine.layers.forward_context import ForwardContext
from model_engine.layers.linear import ReplicatedLinear
from model_engine.layers.mlp import GATES
from model_engine.layers.norm import GroupedRMSNorm, RMSNorm
from model_engine.layers.vocab_parallel_embedding import VocabParallelEmbedding
from model_engine.loader.weight_loader import WeightLoader


class PerLayerEmbeddings:
    """Mixes a table's row with a projection of the token's main embedding, for all layers at once.

    A row that comes with its own embedding, as a virtual token does, gets only the projection.
    """

    def __init__(self, loader: WeightLoader, prefix: str) -> None:
        spec = loader.spec
        width = spec.per_layer_embedding_size
        self._kernels = loader.kernels
        self._size = width // spec.num_layers
        self.table = VocabParallelEmbedding(loader, f"{prefix}.embed_tokens_per_layer", width)
        self.projection = ReplicatedLinear(
            loader, f"{prefix}.per_layer_model_projection", spec.hidden_size, width
        )
        weight = loader.read(f"{prefix}.per_layer_projection_norm.weight", self._size).float()
        # Dividing the norm's input by sqrt(hidden size) is the same as multiplying its epsilon.
        epsilon = loader.config.rms_norm_eps * spec.hidden_size
        self.norm = GroupedRMSNorm(loader, weight.expand(spec.num_layers, -1) * 0.5**0.5, epsilon)

    def __call__(self, embeddings: Tensor, context: ForwardContext) -> Tensor:
        """Returns [rows, layers, size]."""
        kernels = self._kernels
        token_ids = context.token_ids
        assert token_ids is not None
        projected = self.norm(self.projection(embeddings, context))
        mixed = kernels.add(projected, self.table.embed(token_ids), (self._size / 2) ** 0.5)
        mixed = kernels.merge_inputs_embeds(mixed, 1.0, token_ids, projected)
        return mixed.view(len(mixed), -1, self._size)


class PerLayerInput:
    """Gates one layer's embedding by the hidden states, and adds it to them."""

    def __init__(self, loader: WeightLoader, prefix: str, layer: int) -> None:
        config = loader.config
        hidden_size = loader.spec.hidden_size
        size = config.hidden_size_per_layer_input
        self._kernels = loader.kernels
        self._layer = layer
        self._gate = config.look_up("hidden_activation", GATES)
        self.gate_proj = ReplicatedLinear(
            loader, f"{prefix}.per_layer_input_gate", hidden_size, size
        )
        self.out_proj = ReplicatedLinear(
            loader, f"{prefix}.per_layer_projection", size, hidden_size
        )
        self.norm = RMSNorm(loader, f"{prefix}.post_per_layer_input_norm", config.rms_norm_eps)

    def __call__(self, hidden_states: Tensor, context: ForwardContext) -> Tensor:
        embedding = context.per_layer_inputs[:, self._layer].contiguous()
        gates = self.gate_proj(hidden_states, context)
        gated = self._kernels.multiply(embedding, gates, self._gate)
        return self.norm(self.out_proj(gated, context), residual=hidden_states)
