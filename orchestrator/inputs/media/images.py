"""Checks a request's images, and makes room for them in its prompt."""

import hashlib
import math
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np

from baton.errors import ConfigError, InvalidRequestError
from baton.inputs import Image
from baton.messages import MultiModalItem
from baton.request import Request
from model_engine.config.model_spec import ModelSpec
from model_engine.multimodal.images import decode_picture, open_picture
from model_engine.positions import MAX_GRID_SIDE
from orchestrator.inputs.chat.messages import count_images
from orchestrator.inputs.tokenizer import PromptTokenizer

if TYPE_CHECKING:
    from orchestrator.inputs.media.image_layouts import Expansion, ImageLayout

MAX_IMAGES = 64  # in one request
MAX_TOTAL_PIXELS = 256_000_000  # likewise


class ImageInputProcessor:
    """Any thread may call it."""

    def __init__(self, layout: "ImageLayout", token_id: int, token: str | None, width: int) -> None:
        self._layout = layout
        self._token_id = token_id
        self._width = width
        self._token = token or f"ID {token_id}"

    def expand(
        self, request: Request, prompt: list[int], limit: int
    ) -> tuple[list[int], tuple[MultiModalItem, ...]]:
        """`prompt` has one image token for each image, and `limit` is the maximum context length."""
        self._check_counts(request, prompt.count(self._token_id))
        images = {f"images[{index}]": image for index, image in enumerate(request.images)}
        _check_headers(images)
        expanded = list[int]()
        media = []
        taken = 0
        for name, image in images.items():
            place = prompt.index(self._token_id, taken)
            expanded += prompt[taken:place]
            taken = place + 1
            expansion = self._expansion(image, name)
            if (length := len(expanded) + len(expansion.token_ids) + len(prompt) - taken) >= limit:
                raise InvalidRequestError(
                    f"This model's maximum context length is {limit} tokens, and with the "
                    f"{len(expansion.token_ids)} of {name} the prompt's {length} leave no room for an answer"
                )
            media.append(self._mm_item(image, expansion, len(expanded), request.cache_salt))
            expanded += expansion.token_ids
        return expanded + prompt[taken:], tuple(media)

    def _check_counts(self, request: Request, num_tokens: int) -> None:
        if (num_images := len(request.images)) > MAX_IMAGES:
            raise InvalidRequestError(
                f"images may have at most {MAX_IMAGES} entries, not {num_images}"
            )
        if request.messages:
            if (num_parts := count_images(request.messages)) != num_images:
                raise InvalidRequestError(
                    f"images has {num_images} entries for {num_parts} image parts in messages"
                )
            if num_tokens != num_images:
                raise InvalidRequestError(
                    f"the chat template writes the image token {self._token} {num_tokens} times for {num_images} images"
                )
        elif num_tokens != num_images:
            raise InvalidRequestError(
                f"images has {num_images} entries, and the prompt has the image token {self._token} {num_tokens} times"
            )

    def _expansion(self, image: Image, name: str) -> "Expansion":
        if image.data:
            return self._layout.of_picture(*decode_picture(image.data, name).size, name)
        num_rows, excess = divmod(len(image.embeddings), 4 * self._width)
        if excess:
            raise InvalidRequestError(
                f"{name}.embeddings has {len(image.embeddings)} bytes, which are not rows of {self._width} float32 "
                "numbers, this model's width"
            )
        if not np.isfinite(np.frombuffer(image.embeddings, np.float32)).all():
            raise InvalidRequestError(f"{name}.embeddings may hold only finite numbers")
        if image.grid is None:
            return self._layout.of_embeddings(num_rows, None, name)
        if len(image.grid) != 2 or not all(1 <= side <= MAX_GRID_SIDE for side in image.grid):
            raise InvalidRequestError(f"{name}.grid must be two numbers from 1 to {MAX_GRID_SIDE}")
        return self._layout.of_embeddings(num_rows, (image.grid[0], image.grid[1]), name)

    def _mm_item(
        self, image: Image, expansion: "Expansion", start: int, cache_salt: str
    ) -> MultiModalItem:
        places = []
        for is_row, run in groupby(expansion.token_ids, self._token_id.__eq__):
            end = start + len(list(run))
            if is_row:
                places.append((start, end))
            start = end
        # With the salt, nobody learns from the tower's time that another tenant has sent the same picture.
        digest = hashlib.sha256(repr((cache_salt, bool(image.data), expansion.grid)).encode())
        digest.update(data := image.data or image.embeddings)
        return MultiModalItem(
            "image" if image.data else "rows",
            data,
            digest.digest(),
            tuple(places),
            grid=expansion.grid,
        )


def make_image_input_processor(
    spec: ModelSpec, tokenizer: PromptTokenizer | None
) -> ImageInputProcessor | None:
    """None for a model without a vision tower."""
    if (vision := spec.vision) is None:
        return None
    # Imported here, because transformers' image processors would add seconds to every text model's start.
    from orchestrator.inputs.media.image_layouts import GridLayout, TileLayout

    token = tokenizer.backend.id_to_token(vision.image_token_id) if tokenizer else None
    if tokenizer and token is None:
        raise ConfigError(f"the tokenizer lacks the image token, ID {vision.image_token_id}")
    layout = TileLayout(vision, tokenizer) if vision.is_tiled else GridLayout(vision)
    return ImageInputProcessor(layout, vision.image_token_id, token, spec.hidden_size)


def _check_headers(images: dict[str, Image]) -> None:
    """All of them, before the first is decoded."""
    num_pixels = 0
    for name, image in images.items():
        if bool(image.data) == bool(image.embeddings):
            raise InvalidRequestError(f"{name} must have either data or embeddings")
        if image.data and image.grid is not None:
            raise InvalidRequestError(f"{name}.grid belongs with embeddings, not with data")
        num_pixels += math.prod(open_picture(image.data, name).size) if image.data else 0
    if num_pixels > MAX_TOTAL_PIXELS:
        raise InvalidRequestError(
            f"images have {num_pixels} pixels in all, and the limit is {MAX_TOTAL_PIXELS}"
        )
