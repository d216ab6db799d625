"""Runs a vision tower and its projector as transformers' own modules.

Each tile of an image, or each image that is not tiled, is computed alone, so that no batch changes
its bits.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModel
from transformers.initialization import no_init_weights

from baton.messages import MultiModalItem
from model_engine.checkpoint.files import Checkpoint, Weights
from model_engine.config.vision_spec import VisionSpec
from model_engine.loader.dry_loader import refuse_unloaded
from model_engine.multimodal.image_processor import build_image_processor
from model_engine.multimodal.images import decode_image


class VisionTower:
    """A vision encoder: it turns image files into embeddings for the language model."""

    def __init__(
        self,
        vision: VisionSpec,
        weights: Weights,
        dtype: torch.dtype,
        device: torch.device,
        threads: int,
    ) -> None:
        self._processor = build_image_processor(vision)
        self._is_tiled = vision.is_tiled
        self._device = device
        self._model = _build_vision_model(vision)
        for name, parameter in self._model.named_parameters():
            weight = weights(f"model.{name}", tuple(parameter.shape))
            parameter.data = weight.to(device, dtype, copy=True)
        if isinstance(weights, Checkpoint):
            self._require_no_other_tensors(weights)
        self._model.to(device).eval().requires_grad_(False)
        self._thread_pool = None
        if device.type == "cpu":
            # Each thread computes whole tiles. If threads shared a tile, the order of its sums
            # would depend on their number.
            self._thread_pool = ThreadPoolExecutor(
                threads,
                thread_name_prefix="tower",
                initializer=torch.set_num_threads,
                initargs=(1,),
            )

    def register_progress_hook(self, on_progress: Callable[[], None]) -> None:
        """Has `on_progress` called after each layer.

        An image can take minutes on a CPU, and that must not be taken for a stuck step.
        """
        for module in self._model.modules():
            if isinstance(module, torch.nn.ModuleList):
                for layer in module:
                    layer.register_forward_hook(lambda *_: on_progress())

    def __call__(self, mm_items: Sequence[MultiModalItem]) -> list[Tensor]:
        """Returns each image's embeddings, as [tokens, hidden size]."""
        tiles_by_image = [self._preprocess(mm_item) for mm_item in mm_items]
        map_tiles = self._thread_pool.map if self._thread_pool else map
        # Every image's tiles are submitted before any result is awaited.
        outputs_by_image = [map_tiles(self._encode_tile, tiles) for tiles in tiles_by_image]
        return [torch.cat(list(outputs)) for outputs in outputs_by_image]

    def _require_no_other_tensors(self, checkpoint: Checkpoint) -> None:
        prefixes = tuple(f"model.{name}." for name, _ in self._model.named_children())
        tensors = chain(self._model.named_parameters(), self._model.named_buffers())
        known = {f"model.{name}" for name, _ in tensors}
        refuse_unloaded(
            stored_name
            for name, stored_name in checkpoint.stored_names.items()
            if name.startswith(prefixes) and name not in known
        )

    def _preprocess(self, mm_item: MultiModalItem) -> list[dict[str, Tensor]]:
        """Returns the model's inputs for each of an image's tiles. An untiled image has one."""
        inputs = self._processor([decode_image(mm_item.data)], return_tensors="pt")
        if self._is_tiled:
            return [{"pixel_values": tile} for tile in inputs["pixel_values"].split(1, dim=1)]
        return [dict(inputs)]

    def _encode_tile(self, tile: dict[str, Tensor]) -> Tensor:
        inputs = {name: tensor.to(self._device) for name, tensor in tile.items()}
        return self._model.get_image_features(**inputs, return_dict=True).pooler_output[0]


def _build_vision_model(vision: VisionSpec) -> Any:
    """Builds transformers' model without its language model, and with its weights not yet set.

    The weights that are dropped were never touched, so they took no memory.
    """
    config = AutoConfig.for_model(**vision.config)
    config.text_config.num_hidden_layers = 0
    with no_init_weights():
        # Any other dtype would be every thread's default while the model is built.
        model = AutoModel.from_config(config, dtype=torch.float32)
    delattr(model, "text_model" if vision.is_tiled else "language_model")
    return model
