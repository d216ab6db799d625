"""The specs of encoders: stacks of layers with bidirectional attention."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class EncoderSpec:
    """An encoder's shape. Its heads and hidden size are those of the ModelSpec that holds it."""

    num_layers: int
    intermediate_size: int
    max_length: int  # the most rows that the encoder outputs


@dataclass(frozen=True, kw_only=True)
class BertSpec(EncoderSpec):
    """The encoder of a BERT-like model, which has no decoder."""

    num_token_types: int
    padding_id: int | None = None  # RoBERTa counts positions from just after this ID
    num_labels: int = 0  # the classifier's outputs, or 0 if there is no classifier
    languages: tuple[str, ...] = ()  # X-MOD has an adapter for each

    @property
    def first_position(self) -> int:
        return 0 if self.padding_id is None else self.padding_id + 1


@dataclass(frozen=True, kw_only=True)
class T5Spec(EncoderSpec):
    """T5's text encoder."""


@dataclass(frozen=True, kw_only=True)
class WhisperSpec(EncoderSpec):
    """Whisper's audio encoder."""

    num_mel_bins: int

    @property
    def num_frames(self) -> int:
        """The number of mel frames in one input. A strided convolution halves it."""
        return 2 * self.max_length
