"""Whisper: its weight names and the convolutions before its encoder. `seq2seq.py` runs it."""

from collections.abc import Callable
from typing import cast

import numpy as np
from torch import Tensor
from torch.nn import functional

from baton.messages import MultiModalItem
from model_engine.checkpoint.reader import MatrixShard
from model_engine.config.encoder_spec import WhisperSpec
from model_engine.config.model_config import ModelConfig
from model_engine.config.model_spec import ModelSpec
from model_engine.kernels.activation import Activation
from model_engine.kernels.upload import upload
from model_engine.layers.linear import LinearBase
from model_engine.layers.mlp import Mlp, load_plain_mlp
from model_engine.layers.norm import LayerNorm
from model_engine.layers.vocab_parallel_embedding import load_table
from model_engine.loader.weight_loader import WeightLoader
from model_engine.models.encoder_config import read_encoder_model_spec
from model_engine.models.seq2seq import AttentionNames, Norm, Seq2SeqModel

_KERNEL_SIZE = 3
_NORM_EPSILON = 1e-5


class Convolution:
    """A 1-D convolution and GELU. It is a matmul of each frame's neighbours, so batch-invariant."""

    def __init__(self, loader: WeightLoader, name: str, inputs: int, stride: int) -> None:
        outputs = loader.spec.hidden_size
        matrix = MatrixShard.whole(name, outputs, inputs * _KERNEL_SIZE)
        matrix = matrix._replace(stored_shape=(outputs, inputs, _KERNEL_SIZE))
        self._linear = LinearBase(loader, [matrix], biased=[name], activation=Activation.GELU)
        self._stride = stride

    def __call__(self, frames: Tensor, residual: Tensor | None = None) -> Tensor:
        neighbours = functional.pad(frames, (0, 0, 1, 1)).unfold(0, _KERNEL_SIZE, self._stride)
        return self._linear(neighbours.flatten(1).contiguous(), residual=residual)


class WhisperForConditionalGeneration(Seq2SeqModel):
    """An encoder of log-mel frames and a decoder of text, with learned positions."""

    title = "Whisper"
    unused_keys = (
        "scale_embedding",  # transformers does not apply it either
        "median_filter_width",  # for the times of words
        "apply_spec_augment",  # this and the rest are for training or for a classifier
        "mask_*",
        "use_weighted_layer_sum",
        "classifier_proj_size",
    )

    @classmethod
    def read_spec(cls, config: ModelConfig) -> ModelSpec:
        config.require("decoder_attention_heads", config.encoder_attention_heads)
        config.require("tie_word_embeddings", True)
        config.require("activation_function", "gelu")
        encoder = WhisperSpec(
            num_layers=config.encoder_layers,
            intermediate_size=config.encoder_ffn_dim,
            max_length=config.max_source_positions,
            num_mel_bins=config.num_mel_bins,
        )
        return read_encoder_model_spec(
            config,
            encoder,
            num_layers=config.decoder_layers,
            intermediate_size=config.decoder_ffn_dim,
            head_dim=config.d_model // config.encoder_attention_heads,
            max_positions=config.max_source_positions + config.max_target_positions,
        )

    @property
    def _encoder_spec(self) -> WhisperSpec:
        return cast(WhisperSpec, self.spec.encoder)

    def load_tables(self, loader: WeightLoader) -> None:
        self.embed_tokens = load_table(loader, "model.decoder.embed_tokens")
        self.lm_head = load_table(loader, "proj_out", tied_to="model.decoder.embed_tokens")
        positions = _load_positions(loader, "decoder", loader.config.max_target_positions)
        # The table is padded to `max_positions`, because a warm-up uses every position.
        self._positions = functional.pad(positions, (0, 0, 0, self._encoder_spec.max_length))

    def embed(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        return self.kernels.add(self.embed_tokens.embed(token_ids), self._positions[positions])

    def name_attention(self, stack: str, layer: int, is_cross: bool) -> AttentionNames:
        name = f"model.{stack}.layers.{layer}.{'encoder_attn' if is_cross else 'self_attn'}"
        return AttentionNames(
            norm=f"{name}_layer_norm",
            prefix=name,
            projections=("q_proj", "k_proj", "v_proj", "out_proj"),
            biased=("q_proj", "v_proj", "out_proj"),
        )

    def build_mlp(self, loader: WeightLoader, stack: str, layer: int) -> tuple[Norm, Mlp]:
        name = f"model.{stack}.layers.{layer}"
        size = (self.spec if stack == "decoder" else self._encoder_spec).intermediate_size
        mlp = load_plain_mlp(loader, f"{name}.fc1", f"{name}.fc2", size, Activation.GELU, bias=True)
        return self.build_norm(loader, f"{name}.final_layer_norm"), mlp

    def build_norm(self, loader: WeightLoader, name: str) -> Norm:
        return LayerNorm(loader, name, _NORM_EPSILON)

    def build_final_norm(self, loader: WeightLoader, stack: str) -> Norm:
        return self.build_norm(loader, f"model.{stack}.layer_norm")

    def load_encoder_embedding(self, loader: WeightLoader) -> Callable[[MultiModalItem], Tensor]:
        kernels = loader.kernels
        num_mel_bins = self._encoder_spec.num_mel_bins
        conv1 = Convolution(loader, "model.encoder.conv1", num_mel_bins, stride=1)
        conv2 = Convolution(loader, "model.encoder.conv2", self.spec.hidden_size, stride=2)
        positions = _load_positions(loader, "encoder", self._encoder_spec.max_length)

        def convolve(mm_item: MultiModalItem) -> Tensor:
            log_mel = np.frombuffer(mm_item.data, np.float32).reshape(num_mel_bins, -1)
            frames = upload(log_mel.T.copy(), kernels.device).to(kernels.activation_dtype)
            return conv2(conv1(frames), positions)

        return convolve

    def make_blank_input(self) -> MultiModalItem:
        features = np.zeros(
            (self._encoder_spec.num_mel_bins, self._encoder_spec.num_frames), np.float32
        )
        return MultiModalItem("features", features.tobytes(), digest=b"", prompt_ranges=())


def _load_positions(loader: WeightLoader, stack: str, num_positions: int) -> Tensor:
    name = f"model.{stack}.embed_positions.weight"
    dtype = loader.kernels.activation_dtype
    return loader.load_tensor(name, num_positions, loader.spec.hidden_size, dtype=dtype)
