"""Whisper's names, and the convolutions in front of its encoder."""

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

_FILTER_LENGTH = 3
_MODULES = {"q": "q_proj", "k": "k_proj", "v": "v_proj", "o": "out_proj"}


class Convolution:
    """As a product with each frame's neighbours, so that its order of sums is fixed too."""

    def __init__(
        self, loader: WeightLoader, shape: WhisperSpec, name: str, inputs: int, stride: int
    ) -> None:
        width = loader.spec.hidden_size
        self._stride = stride
        weight = loader.whole(f"{name}.weight", width, inputs, _FILTER_LENGTH).flatten(1)
        self._linear = Linear(
            loader, weight, loader.whole(f"{name}.bias", width), activation=shape.activation
        )

    def __call__(self, frames: Tensor, residual: Tensor | None = None) -> Tensor:
        neighbours = functional.pad(frames, (0, 0, 1, 1)).unfold(0, _FILTER_LENGTH, self._stride)
        return self._linear(neighbours.flatten(1).contiguous(), residual)


class Whisper:
    def __init__(self, loader: WeightLoader) -> None:
        shape = cast(WhisperSpec, loader.spec.encoder)
        self.loader = loader
        self._spec = loader.spec
        self._shape = shape
        self._kernels = loader.kernels
        embeddings = "model.decoder.embed_tokens"
        head = loader.untied_or("proj_out", embeddings)
        token_ids = range(self._spec.vocab_size)
        self._table = loader.some_tokens(embeddings, token_ids)
        self._head = self._table if head == embeddings else loader.some_tokens(head, token_ids)
        own = self._positions("decoder", self._spec.max_positions - shape.max_length)
        # a warm-up uses every position
        self._decoder_positions = functional.pad(own, (0, 0, 0, shape.max_length))

    def attention(self, stack: str, layer: int, is_cross: bool) -> AttentionWeights:
        loader = self.loader
        width = self._spec.hidden_size
        name = f"model.{stack}.layers.{layer}.{'encoder_attn' if is_cross else 'self_attn'}"

        def projection(letters: str) -> Linear:
            weights = [
                loader.whole(f"{name}.{_MODULES[each]}.weight", width, width) for each in letters
            ]
            biases = [
                weights[0].new_zeros(width)
                if each == "k"
                else loader.whole(f"{name}.{_MODULES[each]}.bias", width)
                for each in letters
            ]
            return Linear(loader, torch.cat(weights), torch.cat(biases))

        return AttentionWeights(LayerNorm(loader, f"{name}_layer_norm"), projection)

    def mlp(self, stack: str, layer: int) -> MlpWeights:
        loader = self.loader
        name = f"model.{stack}.layers.{layer}"
        width = self._spec.hidden_size
        size = self._spec.intermediate_size if stack == "decoder" else self._shape.intermediate_size
        return MlpWeights(
            LayerNorm(loader, f"{name}.final_layer_norm"),
            Linear.named(loader, [f"{name}.fc1"], size, width, activation=self._shape.activation),
            Linear.named(loader, [f"{name}.fc2"], width, size),
        )

    def final_norm(self, stack: str) -> Norm:
        return LayerNorm(self.loader, f"model.{stack}.layer_norm")

    def position_bias(self, stack: str) -> None:
        return None

    def load_encoder_front(self) -> Callable[[MultiModalItem], Tensor]:
        loader = self.loader
        shape = self._shape
        kernels = self._kernels
        first = Convolution(loader, shape, "model.encoder.conv1", shape.num_mel_bins, stride=1)
        second = Convolution(loader, shape, "model.encoder.conv2", self._spec.hidden_size, stride=2)
        positions = self._positions("encoder", shape.max_length)

        def convolve(mm_item: MultiModalItem) -> Tensor:
            frames = (
                np.frombuffer(mm_item.data, np.float32).reshape(shape.num_mel_bins, -1).T.copy()
            )
            return second(
                first(upload(frames, kernels.device).to(kernels.activation_dtype)), positions
            )

        return convolve

    def blank_input(self) -> MultiModalItem:
        features = np.zeros((self._shape.num_mel_bins, self._shape.num_frames), np.float32)
        return MultiModalItem("features", features.tobytes(), digest=b"", prompt_ranges=())

    def embed(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        return self._kernels.add(
            self._kernels.embed(token_ids, self._table), self._decoder_positions[positions]
        )

    def head(self, x: Tensor) -> Tensor:
        return self._kernels.linear(x, self._head)

    def _positions(self, stack: str, count: int) -> Tensor:
        table = self.loader.whole(
            f"model.{stack}.embed_positions.weight", count, self._spec.hidden_size
        )
        return table.to(self._kernels.device, self._kernels.activation_dtype, copy=True)
