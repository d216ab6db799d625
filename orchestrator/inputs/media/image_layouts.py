"""The tokens that stand for an image in a prompt, by family of model. A picture's size alone decides them."""

import math
from typing import NamedTuple, Protocol

import numpy as np
from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from baton.errors import ConfigError, InvalidRequestError
from model_engine.config.vision_spec import VisionSpec
from model_engine.multimodal.image_processor import image_processor
from orchestrator.inputs.tokenizer import PromptTokenizer

Grid = tuple[int, int]  # rows and columns


class Expansion(NamedTuple):
    token_ids: list[int]  # with the image token once for each of the image's rows
    grid: Grid | None = None  # for M-RoPE


class ImageLayout(Protocol):
    def of_picture(self, width: int, height: int, name: str) -> Expansion: ...

    def of_embeddings(self, num_rows: int, grid: Grid | None, name: str) -> Expansion: ...


class TileLayout:
    """SmolVLM's: each tile after a tag for its place, line by line, and then the whole picture as one more."""

    _FRAME = "<fake_token_around_image>"
    _WHOLE = "<global-img>"

    def __init__(self, vision: VisionSpec, tokenizer: PromptTokenizer | None) -> None:
        self._processor = image_processor(vision)
        self._image_id = vision.image_token_id
        self._tokenizer = tokenizer.backend if tokenizer else None
        self._tile_size = self._processor.max_image_size["longest_edge"]
        step = vision.config["vision_config"]["patch_size"] * vision.config["scale_factor"]
        if self._tile_size % step:
            raise ConfigError(
                f"max_image_size in preprocessor_config.json must be a multiple of {step}"
            )
        self._rows_per_tile = (self._tile_size // step) ** 2

    def of_picture(self, width: int, height: int, name: str) -> Expansion:
        tiles = self._tiles(width, height) if self._processor.do_image_splitting else (1, 1)
        if 0 in tiles:
            raise InvalidRequestError(
                f"{name} has an aspect ratio that leaves nothing of it at this model's size"
            )
        return self._expansion((0, 0) if tiles == (1, 1) else tiles, self._rows_per_tile, name)

    def of_embeddings(self, num_rows: int, grid: Grid | None, name: str) -> Expansion:
        if grid is None:
            return self._expansion((0, 0), num_rows, name)
        if num_rows != (needed := (math.prod(grid) + 1) * self._rows_per_tile):
            raise InvalidRequestError(
                f"{name}.embeddings has {num_rows} rows, but a grid of {grid[0]} x {grid[1]} tiles and the whole "
                f"picture have {needed}"
            )
        return self._expansion(grid, self._rows_per_tile, name)

    def _tiles(self, width: int, height: int) -> Grid:
        """The processor's own count is off for some settings, so this follows the steps that it really takes."""
        shape_only = np.broadcast_to(0, (height, width))
        height, width = get_resize_output_image_size(shape_only, self._processor.size.longest_edge)
        along = math.ceil(max(width, height) / self._tile_size)
        longer = along * self._tile_size
        ratio = width / height
        across = math.ceil(
            int(longer / ratio if width >= height else longer * ratio) / self._tile_size
        )
        return (across, along) if width >= height else (along, across)

    def _expansion(self, tiles: Grid, rows_each: int, name: str) -> Expansion:
        if self._tokenizer is None:
            raise InvalidRequestError(f"{name} needs a tokenizer, and the model has none")
        before = ""
        texts = []
        for row in range(1, tiles[0] + 1):
            for column in range(1, tiles[1] + 1):
                texts.append(f"{before}{self._FRAME}<row_{row}_col_{column}>")
                before = "\n" if column == tiles[1] else ""
        texts += [f"{before * 2}{self._FRAME}{self._WHOLE}", self._FRAME]
        text = str(self._tokenizer.id_to_token(self._image_id)).join(texts)
        token_ids = self._tokenizer.encode(text, add_special_tokens=False).ids
        return Expansion(
            [each for each in token_ids for _ in range(rows_each if each == self._image_id else 1)]
        )


class GridLayout:
    """Qwen2-VL's: a token for each square of patches. The chat template writes the tags around them."""

    def __init__(self, vision: VisionSpec) -> None:
        processor = image_processor(vision)
        tower = vision.config["vision_config"]
        if (processor.patch_size, processor.merge_size) != (
            tower["patch_size"],
            tower["spatial_merge_size"],
        ):
            raise ConfigError(
                "preprocessor_config.json and config.json differ in patch_size or merge_size"
            )
        self._image_id = vision.image_token_id
        self._step = processor.patch_size * processor.merge_size
        self._pixel_range = processor.size.shortest_edge, processor.size.longest_edge

    def of_picture(self, width: int, height: int, name: str) -> Expansion:
        rows, columns = (
            side // self._step
            for side in smart_resize(height, width, self._step, *self._pixel_range)
        )
        return self.of_embeddings(rows * columns, (rows, columns), name)

    def of_embeddings(self, num_rows: int, grid: Grid | None, name: str) -> Expansion:
        if grid is None:
            raise InvalidRequestError(f"{name}.grid is needed, because this model has M-RoPE")
        if num_rows != math.prod(grid):
            raise InvalidRequestError(
                f"{name}.embeddings has {num_rows} rows, but its grid is {grid[0]} x {grid[1]}"
            )
        return Expansion([self._image_id] * num_rows, grid)
