"""What some kinds of model take besides a prompt."""

from dataclasses import dataclass, field
from typing import Literal

PoolingMethod = Literal["cls", "mean", "last", "none", "score"]


@dataclass(frozen=True, kw_only=True)
class Image:
    """Give either `data` or `embeddings`."""

    data: bytes = field(default=b"", repr=False)  # an image file
    # what the vision tower would give: rows of float32
    embeddings: bytes = field(default=b"", repr=False)
    # rows and columns of `embeddings`: tokens for Qwen2-VL, tiles for SmolVLM
    grid: tuple[int, int] | None = None


@dataclass(frozen=True, kw_only=True)
class EncoderInput:
    """What the encoder of an encoder-decoder model reads. With `token_ids` or `features`, a prompt is the decoder's."""

    token_ids: list[int] | None = None
    features: bytes | None = field(default=None, repr=False)  # float32 [mel bins, frames]
    output_length: int | None = None  # the decoder sees only so many rows of the encoder's output
    cross_attention_mask: list[bool] | None = None  # for each of those rows, whether it does
    skip_cross_attention: bool = False  # it sees none, and the encoder does not run


@dataclass(frozen=True, kw_only=True)
class Pooling:
    """What an encoder-only model gives back. A setting left at None is the model's own."""

    # "none" is a row for each token, and "score" a classifier's logits
    method: PoolingMethod | None = None
    normalize: bool | None = None  # each row to length 1
    truncate: bool = False  # a text that is too long is cut, not refused
