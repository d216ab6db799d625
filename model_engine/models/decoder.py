"""The decoder of Llama, Mistral, Qwen2 and Qwen3, written against the kernel interface."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from model_engine.kernels.interface import Kernels
from model_engine.models.rotary import rotary_table
from model_engine.models.spec import ModelSpec
from model_engine.models.weights import Weights


class LayerCache(NamedTuple):
    """One layer's KV blocks, and where this step's rows are in them."""

    blocks: Tensor
    paging: Any


class Loader:
    """Reads named tensors into the form that the kernels want."""

    def __init__(self, spec: ModelSpec, weights: Weights, kernels: Kernels) -> None:
        self.spec, self.kernels = spec, kernels
        self._weights = weights

    def matrix(self, outputs: dict[str, int], inputs: int, has_bias: bool = False, gated: bool = False) -> Any:
        """Several projections of one input become one matrix, and so one kernel call."""
        parts = [self._weights(f"{name}.weight", (size, inputs)) for name, size in outputs.items()]
        biases = [self._weights(f"{name}.bias", (size,)) for name, size in outputs.items() if has_bias]
        return self.kernels.pack(
            torch.cat(parts) if len(parts) > 1 else parts[0], torch.cat(biases) if biases else None, gated
        )

    def scales(self, name: str, size: int) -> Tensor:
        return self._weights(f"{name}.weight", (size,)).to(self.kernels.device, torch.float32, copy=True)


class Norm:
    def __init__(self, loader: Loader, name: str, size: int) -> None:
        self._kernels, self._epsilon = loader.kernels, loader.spec.norm_epsilon
        self._weight = loader.scales(name, size)

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.rms_norm(x, self._weight, self._epsilon)


class Attention:
    def __init__(self, loader: Loader, name: str) -> None:
        spec = self._spec = loader.spec
        self._kernels = loader.kernels
        query_size, kv_size = spec.num_heads * spec.head_size, spec.num_kv_heads * spec.head_size
        sizes = {f"{name}.q_proj": query_size, f"{name}.k_proj": kv_size, f"{name}.v_proj": kv_size}
        self._qkv = loader.matrix(sizes, spec.hidden_size, spec.qkv_bias)
        self._output = loader.matrix({f"{name}.o_proj": spec.hidden_size}, query_size, spec.output_bias)
        normed = {"q_norm": slice(spec.num_heads), "k_norm": slice(spec.num_heads, spec.num_heads + spec.num_kv_heads)}
        self._head_norms = [
            (heads, Norm(loader, f"{name}.{part}", spec.head_size)) for part, heads in normed.items() if spec.qk_norm
        ]

    def __call__(self, x: Tensor, residual: Tensor, cos_sin: Tensor, cache: LayerCache) -> Tensor:
        kernels, rows, head_size = self._kernels, x.shape[0], self._spec.head_size
        qkv = kernels.linear(x, self._qkv).view(rows, -1, head_size)
        for heads, norm in self._head_norms:
            qkv[:, heads] = norm(qkv[:, heads].contiguous().view(-1, head_size)).view(rows, -1, head_size)
        kernels.rotate_and_store(qkv, cos_sin, cache.blocks, cache.paging)
        return kernels.linear(kernels.attend(qkv, cache.blocks, cache.paging), self._output, residual)


class GatedMlp:
    def __init__(self, loader: Loader, name: str) -> None:
        spec = loader.spec
        self._kernels = loader.kernels
        sizes = {f"{name}.gate_proj": spec.intermediate_size, f"{name}.up_proj": spec.intermediate_size}
        self._gate_up = loader.matrix(sizes, spec.hidden_size, spec.mlp_bias, gated=True)
        self._down = loader.matrix({f"{name}.down_proj": spec.hidden_size}, spec.intermediate_size, spec.mlp_bias)

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        return self._kernels.linear(self._kernels.linear(x, self._gate_up), self._down, residual)


class Layer:
    def __init__(self, loader: Loader, name: str) -> None:
        self._attention_norm = Norm(loader, f"{name}.input_layernorm", loader.spec.hidden_size)
        self._attention = Attention(loader, f"{name}.self_attn")
        self._mlp_norm = Norm(loader, f"{name}.post_attention_layernorm", loader.spec.hidden_size)
        self._mlp = GatedMlp(loader, f"{name}.mlp")

    def __call__(self, x: Tensor, cos_sin: Tensor, cache: LayerCache) -> Tensor:
        x = self._attention(self._attention_norm(x), x, cos_sin, cache)
        return self._mlp(self._mlp_norm(x), x)


class Decoder:
    def __init__(self, spec: ModelSpec, weights: Weights, kernels: Kernels) -> None:
        self.spec, self.kernels = spec, kernels
        loader = Loader(spec, weights, kernels)
        self._embeddings = loader.matrix({"model.embed_tokens": spec.vocab_size}, spec.hidden_size)
        self._layers = [Layer(loader, f"model.layers.{index}") for index in range(spec.num_layers)]
        self._norm = Norm(loader, "model.norm", spec.hidden_size)
        self._head = self._embeddings
        if not spec.tied_embeddings:
            self._head = loader.matrix({"lm_head": spec.vocab_size}, spec.hidden_size)
        self._cos_sin = torch.from_numpy(rotary_table(spec.rotary, spec.head_size, spec.max_seq_len)).to(kernels.device)

    def hidden_states(self, token_ids: Tensor, positions: Tensor, caches: Sequence[LayerCache]) -> Tensor:
        x, cos_sin = self.kernels.embed(token_ids, self._embeddings), self._cos_sin[positions]
        for layer, cache in zip(self._layers, caches, strict=True):
            x = layer(x, cos_sin, cache)
        return x

    def logits(self, hidden_states: Tensor) -> Tensor:
        return self.kernels.linear(self._norm(hidden_states), self._head).float()
