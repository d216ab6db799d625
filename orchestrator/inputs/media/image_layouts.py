"""The placeholder tokens that stand for an image in a prompt, for each family of vision model.

An image's size alone decides them, so no pixels are processed here. Importing this module takes
seconds, so images.py does that only for a vision model.
"""

import math
from typing import NamedTuple, Protocol

import numpy as np
from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from baton.errors import ConfigError, InvalidRequestError
from model_engine.config.vision_spec import VisionSpec
from model_engine.multimodal.image_processor import build_image_processor
from orchestrator.inputs.tokenizer import PromptTokenizer

Grid = tuple[int, int]  # rows and columns

_NO_TILES: Grid = (0, 0)  # only the global image


class ImageExpansion(NamedTuple):
    """The tokens that replace one image token of a prompt."""

    token_ids: list[int]  # has the image token once for each of the image's embeddings
    grid: Grid | None = None  # how the embeddings are arranged, for M-RoPE


class ImageLayout(Protocol):
    """How one family of models lays an image out as tokens. `name` is the image's, for errors."""

    def expand_image(self, width: int, height: int, name: str) -> ImageExpansion:
        """Returns the tokens for an image of this size in pixels."""

    def expand_embeddings(self, num_rows: int, grid: Grid | None, name: str) -> ImageExpansion:
        """Returns the tokens for an image that the caller sends as `num_rows` embeddings."""


class TileLayout:
    """The layout of SmolVLM (Idefics3).

    The image is split into tiles. They come row by row, each after a tag for its row and column,
    and then the whole image follows as one more tile.
    """

    _BOUNDARY_TOKEN = "<fake_token_around_image>"
    _GLOBAL_IMAGE_TOKEN = "<global-img>"

    def __init__(self, vision: VisionSpec, tokenizer: PromptTokenizer | None) -> None:
        self._processor = build_image_processor(vision)
        self._image_token_id = vision.image_token_id
        self._tokenizer = tokenizer.backend if tokenizer else None
        self._tile_size = self._processor.max_image_size["longest_edge"]
        patch_size = vision.config["vision_config"]["patch_size"]
        token_side = patch_size * vision.config["scale_factor"]  # in pixels
        if self._tile_size % token_side:
            raise ConfigError(
                f"max_image_size in preprocessor_config.json must be a multiple of {token_side}"
            )
        self._tokens_per_tile = (self._tile_size // token_side) ** 2

    def expand_image(self, width: int, height: int, name: str) -> ImageExpansion:
        tiles = self._count_tiles(width, height) if self._processor.do_image_splitting else (1, 1)
        if 0 in tiles:
            raise InvalidRequestError(
                f"{name} has an aspect ratio that leaves nothing of it at this model's size"
            )
        if tiles == (1, 1):
            tiles = _NO_TILES
        return self._expand_tiles(tiles, self._tokens_per_tile, name)

    def expand_embeddings(self, num_rows: int, grid: Grid | None, name: str) -> ImageExpansion:
        if grid is None:
            return self._expand_tiles(_NO_TILES, num_rows, name)
        expected_rows = (math.prod(grid) + 1) * self._tokens_per_tile
        if num_rows != expected_rows:
            raise InvalidRequestError(
                f"{name}.embeddings has {num_rows} rows, but a grid of {grid[0]} x {grid[1]} tiles "
                f"and the whole image have {expected_rows}"
            )
        return self._expand_tiles(grid, self._tokens_per_tile, name)

    def _count_tiles(self, width: int, height: int) -> Grid:
        """Returns the rows and columns of tiles into which the image processor splits an image.

        The processor's own count is wrong for some settings, so this repeats its resizing steps.
        """
        blank_image = np.broadcast_to(0, (height, width))  # has the shape, but takes no memory
        height, width = get_resize_output_image_size(blank_image, self._processor.size.longest_edge)
        is_landscape = width >= height
        aspect_ratio = width / height
        num_long_side_tiles = math.ceil(max(width, height) / self._tile_size)
        long_side = num_long_side_tiles * self._tile_size
        short_side = int(long_side / aspect_ratio if is_landscape else long_side * aspect_ratio)
        num_short_side_tiles = math.ceil(short_side / self._tile_size)
        if is_landscape:
            return num_short_side_tiles, num_long_side_tiles
        return num_long_side_tiles, num_short_side_tiles

    def _expand_tiles(self, tiles: Grid, tokens_per_tile: int, name: str) -> ImageExpansion:
        """Tokenises the layout's text with one image token a tile, then repeats that token."""
        if self._tokenizer is None:
            raise InvalidRequestError(f"{name} needs a tokenizer, and the model has none")
        boundary = self._BOUNDARY_TOKEN
        image_token = self._tokenizer.id_to_token(self._image_token_id)
        num_tile_rows, num_tile_columns = tiles
        parts = []
        for row in range(1, num_tile_rows + 1):
            for column in range(1, num_tile_columns + 1):
                parts.append(f"{boundary}<row_{row}_col_{column}>{image_token}")
            parts.append("\n")
        if parts:
            parts.append("\n")
        parts.append(f"{boundary}{self._GLOBAL_IMAGE_TOKEN}{image_token}{boundary}")
        token_ids = []
        for token_id in self._tokenizer.encode("".join(parts), add_special_tokens=False).ids:
            count = tokens_per_tile if token_id == self._image_token_id else 1
            token_ids += [token_id] * count
        return ImageExpansion(token_ids)


class GridLayout:
    """The layout of Qwen2-VL: one image token for each square of merged patches.

    The chat template writes the tags around them.
    """

    def __init__(self, vision: VisionSpec) -> None:
        processor = build_image_processor(vision)
        vision_config = vision.config["vision_config"]
        config_sizes = (vision_config["patch_size"], vision_config["spatial_merge_size"])
        if (processor.patch_size, processor.merge_size) != config_sizes:
            raise ConfigError(
                "preprocessor_config.json and config.json differ in patch_size or merge_size"
            )
        self._image_token_id = vision.image_token_id
        self._token_side = processor.patch_size * processor.merge_size  # in pixels
        self._min_pixels = processor.size.shortest_edge
        self._max_pixels = processor.size.longest_edge

    def expand_image(self, width: int, height: int, name: str) -> ImageExpansion:
        height, width = smart_resize(
            height,
            width,
            factor=self._token_side,
            min_pixels=self._min_pixels,
            max_pixels=self._max_pixels,
        )
        grid = (height // self._token_side, width // self._token_side)
        return self.expand_embeddings(math.prod(grid), grid, name)

    def expand_embeddings(self, num_rows: int, grid: Grid | None, name: str) -> ImageExpansion:
        if grid is None:
            raise InvalidRequestError(f"{name}.grid is needed, because this model has M-RoPE")
        if num_rows != math.prod(grid):
            raise InvalidRequestError(
                f"{name}.embeddings has {num_rows} rows, but its grid is {grid[0]} x {grid[1]}"
            )
        return ImageExpansion([self._image_token_id] * num_rows, grid)
