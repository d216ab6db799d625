"""A request's inputs for vision, encoder-decoder and embedding models."""

from dataclasses import dataclass, field
from typing import Literal

PoolingMethod = Literal["cls", "mean", "last", "none", "score"]


@dataclass(frozen=True, kw_only=True)
class Image:
    """An image for a vision-language model. Give either `data` or `embeddings`."""

    data: bytes = field(default=b"", repr=False)  # the contents of an image file
    # These are rows of float32 that stand in for the vision encoder's output.
    embeddings: bytes = field(default=b"", repr=False)
    # The rows and columns of `embeddings` count tokens for Qwen2-VL, and tiles for SmolVLM.
    grid: tuple[int, int] | None = None


@dataclass(frozen=True, kw_only=True)
class EncoderInput:
    """The input of an encoder-decoder model's encoder, such as T5's or Whisper's.

    If `token_ids` or `features` is given, the request's prompt goes to the decoder.
    """

    token_ids: list[int] | None = None
    features: bytes | None = field(default=None, repr=False)  # float32 [mel bins, frames]
    # The decoder attends to only this many rows of the encoder's output.
    output_length: int | None = None
    # The mask says, for each of those rows, whether the decoder attends to it.
    cross_attention_mask: list[bool] | None = None
    # If this is set, the decoder attends to no row, and the encoder does not run.
    skip_cross_attention: bool = False


@dataclass(frozen=True, kw_only=True)
class Pooling:
    """How an encoder-only model turns its hidden states into embeddings or scores.

    A setting left at None takes the model's own value. vLLM's counterpart is PoolingParams.
    """

    # The method "none" gives a row for each token, and "score" gives a classifier's logits.
    method: PoolingMethod | None = None
    normalize: bool | None = None  # scales each row to length 1
    truncate: bool = False  # cuts a text that is too long, in place of refusing it
