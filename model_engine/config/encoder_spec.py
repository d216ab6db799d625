"""The shape of a stack of layers with two-way attention. Its heads and width are those of its ModelSpec."""

from dataclasses import dataclass

from model_engine.kernels.activation import Activation, Gate


@dataclass(frozen=True, kw_only=True)
class EncoderSpec:
    num_layers: int
    intermediate_size: int
    max_length: int  # the most rows that the encoder outputs
    # The MLP has one of these two. In an encoder-decoder model, the decoder's MLP has the same.
    activation: Activation = Activation.NONE
    gate: Gate = Gate.NONE


@dataclass(frozen=True, kw_only=True)
class BertSpec(EncoderSpec):
    num_token_types: int
    padding_id: int | None = None  # RoBERTa counts positions from just after this ID
    num_labels: int = 0  # the classifier's outputs, or 0 if there is no classifier
    languages: tuple[str, ...] = ()  # X-MOD has an adapter for each
    adapter_size: int = 0

    @property
    def first_position(self) -> int:
        return 0 if self.padding_id is None else self.padding_id + 1


@dataclass(frozen=True, kw_only=True)
class T5Spec(EncoderSpec):
    num_buckets: int
    max_distance: int
    output_scale: float


@dataclass(frozen=True, kw_only=True)
class WhisperSpec(EncoderSpec):
    num_mel_bins: int

    @property
    def num_frames(self) -> int:
        return 2 * self.max_length
