"""The decoder of Llama, Mistral, Mixtral, Qwen and Gemma, written against the kernel interface.

The families differ only by flags in ModelSpec. Where a layer takes a `residual`, its last kernel
adds that to the output.
"""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from baton.messages import SlidingWindow
from model_engine.config.model_spec import ModelSpec, layer_name
from model_engine.distributed.communicator import SINGLE_RANK, Communicator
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
from model_engine.loader.lora import LoraManager
from model_engine.loader.weight_loader import NO_LORA_SLOTS, WeightLoader


class LanguageModel(Protocol):
    """A model that a ModelRunner can step: a Decoder, or an encoder-decoder model's decoder."""

    spec: ModelSpec
    kernels: Kernels
    communicator: Communicator
    loras: LoraManager
    checksums: Checksums
    debug_tensors: DebugTensorRecorder
    debug_tensor_names: list[str]

    def hidden_states(
        self,
        token_ids: Tensor,
        positions: Tensor,
        inputs_embeds: Tensor,
        caches: Sequence[LayerCache],
    ) -> Tensor:
        """Runs the layers on a step's rows, storing their KV. The final norm is not applied."""

    def logits(self, hidden_states: Tensor) -> Tensor:
        """Applies the final norm and the LM head, and returns float32 logits."""


def decoder_debug_tensor_names(spec: ModelSpec) -> list[str]:
    """Returns the names that `debug_tensor_names` may list for a decoder."""
    return [
        "token_ids",
        "positions",
        "embeddings",
        *(f"layers.{index}" for index in range(spec.num_layers)),
        "logits",
    ]


class RMSNorm:
    """RMS normalisation, with a constant `scale` folded into its weight."""

    def __init__(self, loader: WeightLoader, name: str, size: int, scale: float = 1.0) -> None:
        self._kernels = loader.kernels
        self._epsilon = loader.spec.norm_epsilon
        self._weight = loader.read_norm_weight(name, size) * scale

    def __call__(self, hidden_states: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._kernels.rms_norm(hidden_states, self._weight, self._epsilon, residual)


class Attention:
    """Causal grouped-query attention over the paged KV cache, for this rank's heads."""

    def __init__(self, loader: WeightLoader, name: str, window: SlidingWindow | None) -> None:
        spec = loader.spec
        shard = loader.shard
        self._kernels = loader.kernels
        self._head_dim = spec.head_dim
        self._window = window

        def to_rows(heads: range) -> range:
            return range(heads.start * spec.head_dim, heads.stop * spec.head_dim)

        # Each is a projection's full output size, and this rank's rows of it.
        q_rows = spec.num_heads * spec.head_dim, to_rows(shard.local_range(spec.num_heads))
        kv_rows = spec.num_kv_heads * spec.head_dim, to_rows(shard.kv_heads(spec))
        outputs = {f"{name}.q_proj": q_rows, f"{name}.k_proj": kv_rows, f"{name}.v_proj": kv_rows}
        self.qkv_proj = loader.column_parallel(outputs, spec.hidden_size, spec.qkv_bias)
        self.o_proj = RowParallelLinear(
            loader, f"{name}.o_proj", spec.num_heads * spec.head_dim, spec.output_bias
        )
        self._head_norms = None
        if spec.qk_norm:
            q_norm = loader.read_norm_weight(f"{name}.q_norm", spec.head_dim) * spec.query_scale
            k_norm = loader.read_norm_weight(f"{name}.k_norm", spec.head_dim)
            self._head_norms = HeadNorms(q_norm, k_norm, spec.norm_epsilon)

    def __call__(
        self, hidden_states: Tensor, residual: Tensor | None, cos_sin: Tensor, cache: LayerCache
    ) -> Tensor:
        kernels = self._kernels
        qkv = self.qkv_proj(hidden_states, cache.attn_metadata)
        qkv = qkv.view(len(hidden_states), -1, self._head_dim)
        kernels.rotate_and_store(qkv, cos_sin, cache.blocks, cache.attn_metadata, self._head_norms)
        attn_output = kernels.attend(qkv, cache.blocks, cache.attn_metadata, self._window)
        return self.o_proj(attn_output, cache.attn_metadata, residual)


class GatedMlp:
    """A gated MLP, such as SwiGLU. The kernel of `gate_up_proj` applies the gate."""

    def __init__(self, loader: WeightLoader, name: str) -> None:
        spec = loader.spec
        rows = spec.intermediate_size, loader.shard.local_range(spec.intermediate_size)
        outputs = {f"{name}.gate_proj": rows, f"{name}.up_proj": rows}
        self.gate_up_proj = loader.column_parallel(
            outputs, spec.hidden_size, spec.mlp_bias, spec.gate
        )
        self.down_proj = RowParallelLinear(
            loader, f"{name}.down_proj", spec.intermediate_size, spec.mlp_bias
        )

    def __call__(
        self, hidden_states: Tensor, residual: Tensor | None, attn_metadata: AttentionMetadata
    ) -> Tensor:
        gated = self.gate_up_proj(hidden_states, attn_metadata)
        return self.down_proj(gated, attn_metadata, residual)


class DecoderLayer:
    """A pre-norm transformer layer: attention, and then an MLP or a mixture of experts."""

    _MLP_NORM = "post_attention_layernorm"  # the checkpoint's name for `pre_mlp_layernorm`

    def __init__(self, loader: WeightLoader, index: int) -> None:
        name = layer_name(index, loader.spec.base_model_prefix)
        self.is_local = loader.spec.is_local(index)
        self.input_layernorm = RMSNorm(loader, f"{name}.input_layernorm", loader.spec.hidden_size)
        self.self_attn = Attention(loader, f"{name}.self_attn", loader.spec.get_window(index))
        self.pre_mlp_layernorm = RMSNorm(
            loader, f"{name}.{self._MLP_NORM}", loader.spec.hidden_size
        )
        experts = loader.spec.get_experts(index)
        self.mlp = FusedMoE(loader, name, experts) if experts else GatedMlp(loader, f"{name}.mlp")

    def __call__(self, hidden_states: Tensor, cos_sin: Tensor, cache: LayerCache) -> Tensor:
        normed = self.input_layernorm(hidden_states)
        hidden_states = self.self_attn(normed, hidden_states, cos_sin, cache)
        normed = self.pre_mlp_layernorm(hidden_states)
        return self.mlp(normed, hidden_states, cache.attn_metadata)


class SandwichDecoderLayer(DecoderLayer):
    """Gemma's layer, which has a norm both before and after attention and the MLP."""

    _MLP_NORM = "pre_feedforward_layernorm"

    def __init__(self, loader: WeightLoader, index: int) -> None:
        super().__init__(loader, index)
        name = layer_name(index)
        size = loader.spec.hidden_size
        self.post_attention_layernorm = RMSNorm(loader, f"{name}.post_attention_layernorm", size)
        self.post_feedforward_layernorm = RMSNorm(
            loader, f"{name}.post_feedforward_layernorm", size
        )

    def __call__(self, hidden_states: Tensor, cos_sin: Tensor, cache: LayerCache) -> Tensor:
        # The residual is added after the second norm, so attention and the MLP are given none.
        output = self.self_attn(self.input_layernorm(hidden_states), None, cos_sin, cache)
        hidden_states = self.post_attention_layernorm(output, hidden_states)
        output = self.mlp(self.pre_mlp_layernorm(hidden_states), None, cache.attn_metadata)
        return self.post_feedforward_layernorm(output, hidden_states)


class Decoder:
    """One rank's shard of a decoder-only model. vLLM's counterpart is LlamaForCausalLM.

    Before the last pipeline stage, hidden states and logits have their rows but no columns.
    """

    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        kernels: KernelBackend,
        communicator: Communicator = SINGLE_RANK,
        lora_capacity: LoraCapacity = NO_LORA_SLOTS,
        device_share: float = 1.0,
    ) -> None:
        self.spec = spec
        self.kernels: Kernels = kernels
        self.communicator = communicator
        loader = WeightLoader(spec, weights, kernels, communicator, lora_capacity, device_share)
        shard = communicator.shard
        layer_class = SandwichDecoderLayer if spec.has_sandwich_norms else DecoderLayer
        embed_name = f"{spec.base_model_prefix}.embed_tokens"
        if spec.tie_word_embeddings:  # a checkpoint may keep the shared weight under either name
            embed_name = loader.find_name(
                f"{embed_name}.weight", "lm_head.weight", f"{embed_name}.weight"
            )
            embed_name = embed_name.removesuffix(".weight")
        self.embed_tokens = (
            VocabParallelEmbedding(loader, embed_name) if shard.pp_rank == 0 else None
        )
        self.layers = [layer_class(loader, index) for index in shard.layers(spec)]
        if shard.is_last_stage:
            self.norm = RMSNorm(loader, f"{spec.base_model_prefix}.norm", spec.hidden_size)
            head_name = (
                loader.resolve_tied("lm_head", embed_name)
                if spec.tie_word_embeddings
                else "lm_head"
            )
            if self.embed_tokens and head_name == embed_name:
                self.lm_head = self.embed_tokens
            else:
                self.lm_head = VocabParallelEmbedding(loader, head_name)
        self._rotary_embs = [
            RotaryEmbedding(spec, rope_parameters, kernels)
            for rope_parameters in (spec.rope_parameters, spec.local_rope_parameters)
            if rope_parameters
        ]
        self.checksums = loader.checksums
        self.loras = loader.loras
        self.debug_tensors = DebugTensorRecorder()
        self.debug_tensor_names = decoder_debug_tensor_names(spec)

    def hidden_states(
        self,
        token_ids: Tensor,
        positions: Tensor,
        inputs_embeds: Tensor,
        caches: Sequence[LayerCache],
    ) -> Tensor:
        """Runs this stage's layers on a step's rows, storing their KV.

        A row whose token ID is INPUTS_EMBEDS_ID takes its embedding from `inputs_embeds`.
        """
        kernels = self.kernels
        cos_sin = [rotary_emb(positions) for rotary_emb in self._rotary_embs]
        self.debug_tensors.begin_step(token_ids=token_ids, positions=positions)
        if self.embed_tokens:
            hidden_states = kernels.merge_inputs_embeds(
                self.embed_tokens.embed(token_ids),
                self.spec.embedding_scale,
                token_ids,
                inputs_embeds,
            )
            self.debug_tensors("embeddings", hidden_states)
        else:
            hidden_states = kernels.run_eager(
                self._receive_hidden_states, token_ids, self.spec.hidden_size
            )
        shard = self.communicator.shard
        for index, layer, cache in zip(shard.layers(self.spec), self.layers, caches, strict=True):
            hidden_states = layer(hidden_states, cos_sin[layer.is_local], cache)
            self.debug_tensors(f"layers.{index}", hidden_states)
        if shard.is_last_stage:
            return hidden_states
        return kernels.run_eager(self.communicator.send_to_next_stage, hidden_states, 0)

    def logits(self, hidden_states: Tensor) -> Tensor:
        if not self.communicator.shard.is_last_stage:
            return hidden_states.float()
        return self.debug_tensors("logits", self.lm_head.logits(self.norm(hidden_states)))

    def _receive_hidden_states(self, token_ids: Tensor) -> Tensor:
        shape = len(token_ids), self.spec.hidden_size
        return self.communicator.recv_from_previous_stage(
            token_ids.new_empty(shape, dtype=self.kernels.activation_dtype)
        )
