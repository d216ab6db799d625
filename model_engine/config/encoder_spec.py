"""The shape of a stack of layers with two-way attention. Its heads and width are those of its ModelSpec."""

from dataclasses import dataclass

from model_engine.kernels.activation import Activation, Gate


@dataclass(frozen=True, kw_only=True)
class EncoderSpec:
    num_layers: int
    intermediate_size: int
    max_length: int  # of its output
    activation: Activation = Activation.NONE  # also of a decoder that reads it
    gate: Gate = Gate.NONE  # likewise


@dataclass(frozen=True, kw_only=True)
class BertSpec(EncoderSpec):
    num_token_types: int
    padding_id: int | None = None  # RoBERTa counts positions from just after it
    num_labels: int = 0  # of its classifier
    languages: tuple[str, ...] = ()  # that have an adapter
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
