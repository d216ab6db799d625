"""Input processing for vision models: validates images, and expands their tokens in the prompt.

The workers run the image processor and the vision encoder. Here an image is decoded only to
validate it and to learn its size.
"""

import hashlib
import math
from itertools import groupby
from typing import TYPE_CHECKING

from baton.errors import ConfigError, InvalidRequestError
from baton.inputs import Image
from baton.messages import MultiModalItem
from baton.request import Request
from model_engine.config.model_spec import ModelSpec
from model_engine.multimodal.images import decode_image, open_image
from model_engine.positions import MAX_GRID_SIDE
from orchestrator.inputs.chat.messages import count_images
from orchestrator.inputs.limits import FLOAT32_BYTES, require_finite
from orchestrator.inputs.tokenizer import PromptTokenizer

if TYPE_CHECKING:
    from orchestrator.inputs.media.image_layouts import ImageExpansion, ImageLayout

MAX_IMAGES = 64  # in one request
MAX_TOTAL_PIXELS = 256_000_000  # in one request


class ImageInputProcessor:
    """Turns a request's images into placeholder tokens and multimodal items. Thread-safe."""

    def __init__(
        self, layout: "ImageLayout", image_token_id: int, image_token: str | None, hidden_size: int
    ) -> None:
        self._layout = layout
        self._image_token_id = image_token_id
        self._hidden_size = hidden_size
        self._token_label = image_token or f"ID {image_token_id}"  # for errors

    def expand(
        self, request: Request, prompt: list[int], max_seq_len: int
    ) -> tuple[list[int], tuple[MultiModalItem, ...]]:
        """Returns the prompt with each image token expanded, and a multimodal item for each image.

        `prompt` must have one image token for each image, and the result must be shorter than
        `max_seq_len`.
        """
        self._check_counts(request, prompt.count(self._image_token_id))
        images = {f"images[{index}]": image for index, image in enumerate(request.images)}
        _check_headers(images)
        expanded: list[int] = []
        mm_items = []
        num_consumed = 0  # how much of `prompt` is in `expanded`
        for name, image in images.items():
            position = prompt.index(self._image_token_id, num_consumed)
            expanded += prompt[num_consumed:position]
            num_consumed = position + 1
            expansion = self._expand_image(image, name)
            num_image_tokens = len(expansion.token_ids)
            length = len(expanded) + num_image_tokens + len(prompt) - num_consumed
            if length >= max_seq_len:
                raise InvalidRequestError(
                    f"This model's maximum context length is {max_seq_len} tokens, "
                    f"and with the {num_image_tokens} of {name} the prompt's {length} "
                    "leave no room for an answer"
                )
            mm_item = self._build_mm_item(image, expansion, len(expanded), request.cache_salt)
            mm_items.append(mm_item)
            expanded += expansion.token_ids
        return expanded + prompt[num_consumed:], tuple(mm_items)

    def _check_counts(self, request: Request, num_tokens: int) -> None:
        """Checks that the images, a chat's image parts and the image tokens are equally many."""
        num_images = len(request.images)
        if num_images > MAX_IMAGES:
            raise InvalidRequestError(
                f"images may have at most {MAX_IMAGES} entries, not {num_images}"
            )
        if request.messages:
            num_parts = count_images(request.messages)
            if num_parts != num_images:
                raise InvalidRequestError(
                    f"images has {num_images} entries for {num_parts} image parts in messages"
                )
            if num_tokens != num_images:
                raise InvalidRequestError(
                    f"the chat template writes the image token {self._token_label} "
                    f"{num_tokens} times for {num_images} images"
                )
        elif num_tokens != num_images:
            raise InvalidRequestError(
                f"images has {num_images} entries, "
                f"and the prompt has the image token {self._token_label} {num_tokens} times"
            )

    def _expand_image(self, image: Image, name: str) -> "ImageExpansion":
        """Validates one image (a file, or precomputed embeddings) and returns its tokens."""
        if image.data:
            width, height = decode_image(image.data, name).size
            return self._layout.expand_image(width, height, name)
        num_rows, excess = divmod(len(image.embeddings), self._hidden_size * FLOAT32_BYTES)
        if excess:
            raise InvalidRequestError(
                f"{name}.embeddings has {len(image.embeddings)} bytes, which are not rows of "
                f"{self._hidden_size} float32 numbers, this model's width"
            )
        require_finite(f"{name}.embeddings", image.embeddings)
        if image.grid is None:
            return self._layout.expand_embeddings(num_rows, grid=None, name=name)
        if len(image.grid) != 2 or not all(1 <= side <= MAX_GRID_SIDE for side in image.grid):
            raise InvalidRequestError(f"{name}.grid must be two numbers from 1 to {MAX_GRID_SIDE}")
        return self._layout.expand_embeddings(num_rows, (image.grid[0], image.grid[1]), name)

    def _build_mm_item(
        self, image: Image, expansion: "ImageExpansion", start: int, cache_salt: str
    ) -> MultiModalItem:
        """Builds the item for an image whose tokens begin at position `start` of the prompt."""
        placeholder_ranges = []
        for is_placeholder, run in groupby(expansion.token_ids, self._image_token_id.__eq__):
            end = start + len(list(run))
            if is_placeholder:
                placeholder_ranges.append((start, end))
            start = end
        # The digest is the key of the encoder cache. It includes the salt, so that nobody learns
        # from a quick response that another tenant has sent the same image.
        data = image.data or image.embeddings
        digest = hashlib.sha256(repr((cache_salt, bool(image.data), expansion.grid)).encode())
        digest.update(data)
        return MultiModalItem(
            kind="image" if image.data else "rows",
            data=data,
            digest=digest.digest(),
            prompt_ranges=tuple(placeholder_ranges),
            grid=expansion.grid,
        )


def make_image_input_processor(
    spec: ModelSpec, tokenizer: PromptTokenizer | None
) -> ImageInputProcessor | None:
    """Returns the model's image input processor, or None if it has no vision encoder."""
    vision = spec.vision
    if vision is None:
        return None
    # This import is late, because transformers' image processors would add seconds to the start-up
    # of every text model.
    from orchestrator.inputs.media.image_layouts import GridLayout, TileLayout

    image_token = tokenizer.backend.id_to_token(vision.image_token_id) if tokenizer else None
    if tokenizer and image_token is None:
        raise ConfigError(f"the tokenizer lacks the image token, ID {vision.image_token_id}")
    layout = TileLayout(vision, tokenizer) if vision.is_tiled else GridLayout(vision)
    return ImageInputProcessor(layout, vision.image_token_id, image_token, spec.hidden_size)


def _check_headers(images: dict[str, Image]) -> None:
    """Checks every image's fields and file header, so that too many pixels are never decoded."""
    num_pixels = 0
    for name, image in images.items():
        if bool(image.data) == bool(image.embeddings):
            raise InvalidRequestError(f"{name} must have either data or embeddings")
        if image.data:
            if image.grid is not None:
                raise InvalidRequestError(f"{name}.grid belongs with embeddings, not with data")
            num_pixels += math.prod(open_image(image.data, name).size)
    if num_pixels > MAX_TOTAL_PIXELS:
        raise InvalidRequestError(
            f"images have {num_pixels} pixels in all, and the limit is {MAX_TOTAL_PIXELS}"
        )
