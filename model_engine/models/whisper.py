"""Whisper: its weight names and the convolutions before its encoder. `seq2seq.py` runs it."""

from collections.abc import Callable
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from baton.messages import MultiModalItem
from model_engine.config.encoder_spec import WhisperSpec
from model_engine.kernels.upload import upload
from model_engine.layers.encoder_layers import LayerNorm, Linear, Norm
from model_engine.loader.weight_loader import WeightLoader
from model_engine.models.seq2seq import AttentionWeights, MlpWeights

_KERNEL_SIZE = 3
_MODULES = {"q": "q_proj", "k": "k_proj", "v": "v_proj", "o": "out_proj"}


class Convolution:
    """A 1-D convolution, as a matmul over each frame's neighbours so that it is batch-invariant."""

    def __init__(
        self, loader: WeightLoader, encoder_spec: WhisperSpec, name: str, inputs: int, stride: int
    ) -> None:
        hidden_size = loader.spec.hidden_size
        self._stride = stride
        weight = loader.read_full(f"{name}.weight", hidden_size, inputs, _KERNEL_SIZE).flatten(1)
        self._linear = Linear(
            loader,
            weight,
            loader.read_full(f"{name}.bias", hidden_size),
            activation=encoder_spec.activation,
        )

    def __call__(self, frames: Tensor, residual: Tensor | None = None) -> Tensor:
        neighbours = functional.pad(frames, (0, 0, 1, 1)).unfold(0, _KERNEL_SIZE, self._stride)
        return self._linear(neighbours.flatten(1).contiguous(), residual)


class Whisper:
    """The Seq2SeqArchitecture of Whisper."""

    def __init__(self, loader: WeightLoader) -> None:
        encoder_spec = cast(WhisperSpec, loader.spec.encoder)
        self.loader = loader
        self._spec = loader.spec
        self._encoder_spec = encoder_spec
        self._kernels = loader.kernels
        embeddings = "model.decoder.embed_tokens"
        head = loader.resolve_tied("proj_out", embeddings)
        token_ids = range(self._spec.vocab_size)
        self._embed_tokens = loader.vocab_parallel(embeddings, token_ids)
        self._lm_head = (
            self._embed_tokens if head == embeddings else loader.vocab_parallel(head, token_ids)
        )
        positions = self._load_positions(
            "decoder", self._spec.max_positions - encoder_spec.max_length
        )
        # The table is padded to `max_positions`, because a warm-up uses every position.
        self._decoder_positions = functional.pad(positions, (0, 0, 0, encoder_spec.max_length))

    def attention(self, stack: str, layer: int, is_cross: bool) -> AttentionWeights:
        loader = self.loader
        hidden_size = self._spec.hidden_size
        name = f"model.{stack}.layers.{layer}.{'encoder_attn' if is_cross else 'self_attn'}"

        def projection(letters: str) -> Linear:
            weights = [
                loader.read_full(f"{name}.{_MODULES[letter]}.weight", hidden_size, hidden_size)
                for letter in letters
            ]
            # The key projection has no bias.
            biases = [
                weights[0].new_zeros(hidden_size)
                if letter == "k"
                else loader.read_full(f"{name}.{_MODULES[letter]}.bias", hidden_size)
                for letter in letters
            ]
            return Linear(loader, torch.cat(weights), torch.cat(biases))

        return AttentionWeights(LayerNorm(loader, f"{name}_layer_norm"), projection)

    def mlp(self, stack: str, layer: int) -> MlpWeights:
        loader = self.loader
        name = f"model.{stack}.layers.{layer}"
        hidden_size = self._spec.hidden_size
        size = (
            self._spec.intermediate_size
            if stack == "decoder"
            else self._encoder_spec.intermediate_size
        )
        return MlpWeights(
            LayerNorm(loader, f"{name}.final_layer_norm"),
            Linear.load(
                loader, [f"{name}.fc1"], size, hidden_size, activation=self._encoder_spec.activation
            ),
            Linear.load(loader, [f"{name}.fc2"], hidden_size, size),
        )

    def final_norm(self, stack: str) -> Norm:
        return LayerNorm(self.loader, f"model.{stack}.layer_norm")

    def position_bias(self, stack: str) -> None:
        return None

    def load_encoder_embedding(self) -> Callable[[MultiModalItem], Tensor]:
        loader = self.loader
        encoder_spec = self._encoder_spec
        kernels = self._kernels
        conv1 = Convolution(
            loader, encoder_spec, "model.encoder.conv1", encoder_spec.num_mel_bins, stride=1
        )
        conv2 = Convolution(
            loader, encoder_spec, "model.encoder.conv2", self._spec.hidden_size, stride=2
        )
        positions = self._load_positions("encoder", encoder_spec.max_length)

        def convolve(mm_item: MultiModalItem) -> Tensor:
            log_mel = np.frombuffer(mm_item.data, np.float32).reshape(encoder_spec.num_mel_bins, -1)
            frames = upload(log_mel.T.copy(), kernels.device).to(kernels.activation_dtype)
            return conv2(conv1(frames), positions)

        return convolve

    def blank_input(self) -> MultiModalItem:
        features = np.zeros(
            (self._encoder_spec.num_mel_bins, self._encoder_spec.num_frames), np.float32
        )
        return MultiModalItem("features", features.tobytes(), digest=b"", prompt_ranges=())

    def embed(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        return self._kernels.add(
            self._kernels.embed(token_ids, self._embed_tokens), self._decoder_positions[positions]
        )

    def head(self, x: Tensor) -> Tensor:
        return self._kernels.linear(x, self._lm_head)

    def _load_positions(self, stack: str, num_positions: int) -> Tensor:
        table = self.loader.read_full(
            f"model.{stack}.embed_positions.weight", num_positions, self._spec.hidden_size
        )
        return table.to(self._kernels.device, self._kernels.activation_dtype, copy=True)
