"""The decoder of Llama, Mistral, Mixtral, Qwen and Gemma, written against the kernel interface."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from baton.messages import SlidingWindow
from model_engine.config.model_spec import ModelSpec, layer_name
from model_engine.distributed.communicator import ALONE, Communicator
from model_engine.kernels.interface import (
    AttentionMetadata,
    HeadNorms,
    KernelBackend,
    Kernels,
    LayerCache,
    LoraCapacity,
)
from model_engine.layers.debug_tensors import DebugTensorRecorder
from model_engine.layers.fused_moe import FusedMoE
from model_engine.layers.parallel import RowParallelLinear, VocabParallelEmbedding
from model_engine.layers.rotary_embedding import RotaryEmbedding
from model_engine.loader.checkpoint import Weights
from model_engine.loader.fingerprint import Checksums
from model_engine.loader.lora import Loras
from model_engine.loader.weight_loader import NO_LORA_SLOTS, WeightLoader


class LanguageModel(Protocol):
    """What a runner drives."""

    spec: ModelSpec
    kernels: Kernels
    communicator: Communicator
    loras: Loras
    checksums: Checksums
    taps: DebugTensorRecorder
    tap_names: list[str]

    def hidden_states(
        self,
        token_ids: Tensor,
        positions: Tensor,
        inputs_embeds: Tensor,
        caches: Sequence[LayerCache],
    ) -> Tensor: ...

    def logits(self, hidden_states: Tensor) -> Tensor: ...


def decoder_tap_names(spec: ModelSpec) -> list[str]:
    return [
        "token_ids",
        "positions",
        "embeddings",
        *(f"layers.{at}" for at in range(spec.num_layers)),
        "logits",
    ]


class RMSNorm:
    def __init__(self, loader: WeightLoader, name: str, size: int, scale: float = 1.0) -> None:
        self._kernels = loader.kernels
        self._epsilon = loader.spec.norm_epsilon
        self._weight = loader.scales(name, size) * scale

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._kernels.rms_norm(x, self._weight, self._epsilon, residual)


class Attention:
    def __init__(self, loader: WeightLoader, name: str, window: SlidingWindow | None) -> None:
        spec = loader.spec
        shard = loader.shard
        self._kernels = loader.kernels
        self._head_size = spec.head_size
        self._window = window
        own = shard.part(spec.num_heads)
        own_kv = shard.kv_heads(spec)
        queries, keys = (
            (
                count * spec.head_size,
                range(heads.start * spec.head_size, heads.stop * spec.head_size),
            )
            for count, heads in ((spec.num_heads, own), (spec.num_kv_heads, own_kv))
        )
        outputs = {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
        self._qkv = loader.column_parallel(outputs, spec.hidden_size, spec.qkv_bias)
        self._output = RowParallelLinear(
            loader, f"{name}.o_proj", spec.num_heads * spec.head_size, spec.output_bias
        )
        self._head_norms = None
        if spec.qk_norm:
            self._head_norms = HeadNorms(
                query_weight=loader.scales(f"{name}.q_norm", spec.head_size) * spec.query_scale,
                key_weight=loader.scales(f"{name}.k_norm", spec.head_size),
                epsilon=spec.norm_epsilon,
            )

    def __call__(
        self, x: Tensor, residual: Tensor | None, cos_sin: Tensor, cache: LayerCache
    ) -> Tensor:
        kernels = self._kernels
        qkv = self._qkv(x, cache.attn_metadata).view(len(x), -1, self._head_size)
        kernels.rotate_and_store(qkv, cos_sin, cache.blocks, cache.attn_metadata, self._head_norms)
        return self._output(
            kernels.attend(qkv, cache.blocks, cache.attn_metadata, self._window),
            cache.attn_metadata,
            residual,
        )


class GatedMlp:
    def __init__(self, loader: WeightLoader, name: str) -> None:
        spec = loader.spec
        inner = spec.intermediate_size, loader.shard.part(spec.intermediate_size)
        outputs = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
        self._gate_up = loader.column_parallel(outputs, spec.hidden_size, spec.mlp_bias, spec.gate)
        self._down = RowParallelLinear(
            loader, f"{name}.down_proj", spec.intermediate_size, spec.mlp_bias
        )

    def __call__(
        self, x: Tensor, residual: Tensor | None, attn_metadata: AttentionMetadata
    ) -> Tensor:
        return self._down(self._gate_up(x, attn_metadata), attn_metadata, residual)


class DecoderLayer:
    _MLP_NORM = "post_attention_layernorm"

    def __init__(self, loader: WeightLoader, index: int) -> None:
        name = layer_name(index, loader.spec.body)
        self.is_local = loader.spec.is_local(index)
        self._attention_norm = RMSNorm(loader, f"{name}.input_layernorm", loader.spec.hidden_size)
        self._attention = Attention(loader, f"{name}.self_attn", loader.spec.window_of(index))
        self._mlp_norm = RMSNorm(loader, f"{name}.{self._MLP_NORM}", loader.spec.hidden_size)
        experts = loader.spec.experts_in(index)
        self._mlp = FusedMoE(loader, name, experts) if experts else GatedMlp(loader, f"{name}.mlp")

    def __call__(self, x: Tensor, cos_sin: Tensor, cache: LayerCache) -> Tensor:
        x = self._attention(self._attention_norm(x), x, cos_sin, cache)
        return self._mlp(self._mlp_norm(x), x, cache.attn_metadata)


class SandwichDecoderLayer(DecoderLayer):
    """Gemma's, with a norm on either side of each part."""

    _MLP_NORM = "pre_feedforward_layernorm"

    def __init__(self, loader: WeightLoader, index: int) -> None:
        super().__init__(loader, index)
        self._after_attention, self._after_mlp = (
            RMSNorm(loader, f"{layer_name(index)}.post_{part}_layernorm", loader.spec.hidden_size)
            for part in ("attention", "feedforward")
        )

    def __call__(self, x: Tensor, cos_sin: Tensor, cache: LayerCache) -> Tensor:
        x = self._after_attention(self._attention(self._attention_norm(x), None, cos_sin, cache), x)
        return self._after_mlp(self._mlp(self._mlp_norm(x), None, cache.attn_metadata), x)


class Decoder:
    """One rank's part. Before the last stage, hidden states and logits have their rows but no columns."""

    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        kernels: KernelBackend,
        communicator: Communicator = ALONE,
        lora_capacity: LoraCapacity = NO_LORA_SLOTS,
        device_share: float = 1.0,
    ) -> None:
        self.spec = spec
        self.kernels: Kernels = kernels
        self.communicator = communicator
        loader = WeightLoader(spec, weights, kernels, communicator, lora_capacity, device_share)
        shard = communicator.shard
        new_layer = SandwichDecoderLayer if spec.norms_outputs else DecoderLayer
        embeddings = f"{spec.body}.embed_tokens"
        if spec.tied_embeddings:  # a checkpoint may keep the shared weight under either name
            embeddings = loader.first_of(
                f"{embeddings}.weight", "lm_head.weight", f"{embeddings}.weight"
            )
            embeddings = embeddings.removesuffix(".weight")
        self._embeddings = VocabParallelEmbedding(loader, embeddings) if shard.stage == 0 else None
        self._layers = [new_layer(loader, index) for index in shard.layers(spec)]
        if shard.is_last_stage:
            self._norm = RMSNorm(loader, f"{spec.body}.norm", spec.hidden_size)
            head = loader.untied_or("lm_head", embeddings) if spec.tied_embeddings else "lm_head"
            self._head = (
                self._embeddings
                if self._embeddings and head == embeddings
                else VocabParallelEmbedding(loader, head)
            )
        self._rotations = [
            RotaryEmbedding(spec, each, kernels)
            for each in (spec.rotary, spec.local_rotary)
            if each
        ]
        self.checksums = loader.checksums
        self.loras = loader.loras
        self.taps = DebugTensorRecorder()
        self.tap_names = decoder_tap_names(spec)

    def hidden_states(
        self,
        token_ids: Tensor,
        positions: Tensor,
        inputs_embeds: Tensor,
        caches: Sequence[LayerCache],
    ) -> Tensor:
        """A row whose token ID is INPUTS_EMBEDS_ID takes its embedding from `inputs_embeds`."""
        kernels = self.kernels
        cos_sin = [rotation(positions) for rotation in self._rotations]
        self.taps.begin_step(token_ids=token_ids, positions=positions)
        if self._embeddings:
            x = kernels.merge_inputs_embeds(
                self._embeddings.embed(token_ids),
                self.spec.embedding_scale,
                token_ids,
                inputs_embeds,
            )
            self.taps("embeddings", x)
        else:
            x = kernels.run_eager(self._receive, token_ids, self.spec.hidden_size)
        for index, layer, cache in zip(
            self.communicator.shard.layers(self.spec), self._layers, caches, strict=True
        ):
            x = self.taps(f"layers.{index}", layer(x, cos_sin[layer.is_local], cache))
        return (
            x
            if self.communicator.shard.is_last_stage
            else kernels.run_eager(self.communicator.pass_on, x, 0)
        )

    def logits(self, hidden_states: Tensor) -> Tensor:
        if not self.communicator.shard.is_last_stage:
            return hidden_states.float()
        return self.taps("logits", self._head.logits(self._norm(hidden_states)))

    def _receive(self, token_ids: Tensor) -> Tensor:
        shape = len(token_ids), self.spec.hidden_size
        return self.communicator.receive(
            token_ids.new_empty(shape, dtype=self.kernels.activation_dtype)
        )
