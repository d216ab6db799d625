"""The decoder of Llama, Mistral, Mixtral, Qwen and Gemma, written against the kernel interface."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from baton.messages import Window
from model_engine.config.model_spec import ModelSpec, layer_name
from model_engine.distributed.communicator import ALONE, Peers
from model_engine.kernels.interface import HeadNorms, Kernels, LayerCache, LoraRoom
from model_engine.layers.debug_tensors import Taps
from model_engine.layers.fused_moe import Experts
from model_engine.layers.parallel import SummedProjection, TokenTable
from model_engine.layers.rotary_embedding import Rotation
from model_engine.loader.checkpoint import Weights
from model_engine.loader.fingerprint import Checksums
from model_engine.loader.lora import Loras
from model_engine.loader.weight_loader import NO_ROOM, Loader


class LanguageModel(Protocol):
    """What a runner drives."""

    spec: ModelSpec
    kernels: Kernels
    peers: Peers
    loras: Loras
    checksums: Checksums
    taps: Taps
    tap_names: list[str]

    def hidden_states(
        self, token_ids: Tensor, positions: Tensor, given: Tensor, caches: Sequence[LayerCache]
    ) -> Tensor: ...

    def logits(self, hidden_states: Tensor) -> Tensor: ...


def decoder_tap_names(spec: ModelSpec) -> list[str]:
    return ["token_ids", "positions", "embeddings", *(f"layers.{at}" for at in range(spec.num_layers)), "logits"]


class Norm:
    def __init__(self, loader: Loader, name: str, size: int, scale: float = 1.0) -> None:
        self._kernels, self._epsilon = loader.kernels, loader.spec.norm_epsilon
        self._weight = loader.scales(name, size) * scale

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._kernels.rms_norm(x, self._weight, self._epsilon, residual)


class Attention:
    def __init__(self, loader: Loader, name: str, window: Window | None) -> None:
        spec, shard = loader.spec, loader.shard
        self._kernels, self._head_size, self._window = loader.kernels, spec.head_size, window
        own, own_kv = shard.part(spec.num_heads), shard.kv_heads(spec)
        queries, keys = (
            (count * spec.head_size, range(heads.start * spec.head_size, heads.stop * spec.head_size))
            for count, heads in ((spec.num_heads, own), (spec.num_kv_heads, own_kv))
        )
        outputs = {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
        self._qkv = loader.some_outputs(outputs, spec.hidden_size, spec.qkv_bias)
        self._output = SummedProjection(loader, f"{name}.o_proj", spec.num_heads * spec.head_size, spec.output_bias)
        self._head_norms = None
        if spec.qk_norm:
            self._head_norms = HeadNorms(
                query_weight=loader.scales(f"{name}.q_norm", spec.head_size) * spec.query_scale,
                key_weight=loader.scales(f"{name}.k_norm", spec.head_size),
                epsilon=spec.norm_epsilon,
            )

    def __call__(self, x: Tensor, residual: Tensor | None, cos_sin: Tensor, cache: LayerCache) -> Tensor:
        kernels = self._kernels
        qkv = self._qkv(x, cache.paging).view(len(x), -1, self._head_size)
        kernels.rotate_and_store(qkv, cos_sin, cache.blocks, cache.paging, self._head_norms)
        return self._output(kernels.attend(qkv, cache.blocks, cache.paging, self._window), cache.paging, residual)


class GatedMlp:
    def __init__(self, loader: Loader, name: str) -> None:
        spec = loader.spec
        inner = spec.intermediate_size, loader.shard.part(spec.intermediate_size)
        outputs = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
        self._gate_up = loader.some_outputs(outputs, spec.hidden_size, spec.mlp_bias, spec.gate)
        self._down = SummedProjection(loader, f"{name}.down_proj", spec.intermediate_size, spec.mlp_bias)

    def __call__(self, x: Tensor, residual: Tensor | None, paging: Any) -> Tensor:
        return self._down(self._gate_up(x, paging), paging, residual)


class Layer:
    _MLP_NORM = "post_attention_layernorm"

    def __init__(self, loader: Loader, index: int) -> None:
        name, self.is_local = layer_name(index, loader.spec.body), loader.spec.is_local(index)
        self._attention_norm = Norm(loader, f"{name}.input_layernorm", loader.spec.hidden_size)
        self._attention = Attention(loader, f"{name}.self_attn", loader.spec.window_of(index))
        self._mlp_norm = Norm(loader, f"{name}.{self._MLP_NORM}", loader.spec.hidden_size)
        experts = loader.spec.experts_in(index)
        self._mlp = Experts(loader, name, experts) if experts else GatedMlp(loader, f"{name}.mlp")

    def __call__(self, x: Tensor, cos_sin: Tensor, cache: LayerCache) -> Tensor:
        x = self._attention(self._attention_norm(x), x, cos_sin, cache)
        return self._mlp(self._mlp_norm(x), x, cache.paging)


class SandwichLayer(Layer):
    """Gemma's, with a norm on either side of each part."""

    _MLP_NORM = "pre_feedforward_layernorm"

    def __init__(self, loader: Loader, index: int) -> None:
        super().__init__(loader, index)
        self._after_attention, self._after_mlp = (
            Norm(loader, f"{layer_name(index)}.post_{part}_layernorm", loader.spec.hidden_size)
            for part in ("attention", "feedforward")
        )

    def __call__(self, x: Tensor, cos_sin: Tensor, cache: LayerCache) -> Tensor:
        x = self._after_attention(self._attention(self._attention_norm(x), None, cos_sin, cache), x)
        return self._after_mlp(self._mlp(self._mlp_norm(x), None, cache.paging), x)


class Decoder:
    """One rank's part. Before the last stage, hidden states and logits have their rows but no columns."""

    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        kernels: Kernels,
        peers: Peers = ALONE,
        lora_room: LoraRoom = NO_ROOM,
        device_share: float = 1.0,
    ) -> None:
        self.spec, self.kernels, self.peers = spec, kernels, peers
        loader, shard = Loader(spec, weights, kernels, peers, lora_room, device_share), peers.shard
        new_layer = SandwichLayer if spec.norms_outputs else Layer
        embeddings = f"{spec.body}.embed_tokens"
        if spec.tied_embeddings:  # a checkpoint may keep the shared weight under either name
            embeddings = loader.first_of(f"{embeddings}.weight", "lm_head.weight", f"{embeddings}.weight")
            embeddings = embeddings.removesuffix(".weight")
        self._embeddings = TokenTable(loader, embeddings) if shard.stage == 0 else None
        self._layers = [new_layer(loader, index) for index in shard.layers(spec)]
        if shard.is_last_stage:
            self._norm = Norm(loader, f"{spec.body}.norm", spec.hidden_size)
            head = loader.untied_or("lm_head", embeddings) if spec.tied_embeddings else "lm_head"
            self._head = self._embeddings if self._embeddings and head == embeddings else TokenTable(loader, head)
        self._rotations = [Rotation(spec, each, kernels) for each in (spec.rotary, spec.local_rotary) if each]
        self.checksums, self.loras = loader.checksums, loader.loras
        self.taps, self.tap_names = Taps(), decoder_tap_names(spec)

    def hidden_states(
        self, token_ids: Tensor, positions: Tensor, given: Tensor, caches: Sequence[LayerCache]
    ) -> Tensor:
        """Where a token ID is GIVEN, the row of `given` is its embedding."""
        kernels, cos_sin = self.kernels, [rotation(positions) for rotation in self._rotations]
        self.taps.begin_step(token_ids=token_ids, positions=positions)
        if self._embeddings:
            x = kernels.overlay(self._embeddings.embed(token_ids), self.spec.embedding_scale, token_ids, given)
            self.taps("embeddings", x)
        else:
            x = kernels.between(self._receive, token_ids, self.spec.hidden_size)
        for index, layer, cache in zip(self.peers.shard.layers(self.spec), self._layers, caches, strict=True):
            x = self.taps(f"layers.{index}", layer(x, cos_sin[layer.is_local], cache))
        return x if self.peers.shard.is_last_stage else kernels.between(self.peers.pass_on, x, 0)

    def logits(self, hidden_states: Tensor) -> Tensor:
        if not self.peers.shard.is_last_stage:
            return hidden_states.float()
        return self.taps("logits", self._head.logits(self._norm(hidden_states)))

    def _receive(self, token_ids: Tensor) -> Tensor:
        shape = len(token_ids), self.spec.hidden_size
        return self.peers.receive(token_ids.new_empty(shape, dtype=self.kernels.activation_dtype))
