"""transformers' own vision towers. Each piece of a picture is computed alone, so no batch changes its bits."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModel
from transformers.initialization import no_init_weights

from baton.messages import MultiModalItem
from model_engine.config.vision_spec import VisionSpec
from model_engine.loader.checkpoint import Weights
from model_engine.multimodal.image_processor import image_processor
from model_engine.multimodal.images import decode_picture


class VisionTower:
    def __init__(
        self,
        vision: VisionSpec,
        weights: Weights,
        dtype: torch.dtype,
        device: torch.device,
        threads: int,
    ) -> None:
        self._processor = image_processor(vision)
        self._is_tiled = vision.is_tiled
        self._device = device
        self._model = _without_language_model(vision)
        for name, parameter in self._model.named_parameters():
            parameter.data = weights(f"model.{name}", tuple(parameter.shape)).to(
                device, dtype, copy=True
            )
        self._model.to(device).eval().requires_grad_(False)
        # Pieces share the cores, and not the sums of one piece, whose order would then depend on their number.
        self._pool = (
            ThreadPoolExecutor(threads, "tower", torch.set_num_threads, (1,))
            if device.type == "cpu"
            else None
        )

    def tell_of_progress(self, hear: Callable[[], None]) -> None:
        """After each layer. A picture can take minutes on a CPU, and that must not pass for a stuck step."""
        for layers in (
            each for each in self._model.modules() if isinstance(each, torch.nn.ModuleList)
        ):
            for layer in layers:
                layer.register_forward_hook(lambda *_: hear())

    def __call__(self, media: Sequence[MultiModalItem]) -> list[Tensor]:
        pieces = [self._pieces(mm_item) for mm_item in media]
        rows = [(self._pool.map if self._pool else map)(self._rows, each) for each in pieces]
        return [torch.cat(list(each)) for each in rows]

    def _pieces(self, mm_item: MultiModalItem) -> list[dict[str, Tensor]]:
        inputs = self._processor([decode_picture(mm_item.data)], return_tensors="pt")
        if self._is_tiled:
            return [{"pixel_values": tile} for tile in inputs["pixel_values"].split(1, dim=1)]
        return [dict(inputs)]

    def _rows(self, piece: dict[str, Tensor]) -> Tensor:
        inputs = {name: tensor.to(self._device) for name, tensor in piece.items()}
        return self._model.get_image_features(**inputs, return_dict=True).pooler_output[0]


def _without_language_model(vision: VisionSpec) -> Any:
    """Its weights are not set. Those that are dropped were never touched, so they took no memory."""
    config = AutoConfig.for_model(**vision.config)
    config.text_config.num_hidden_layers = 0
    with no_init_weights():
        # another would be every thread's default meanwhile
        model = AutoModel.from_config(config, dtype=torch.float32)
    delattr(model, "text_model" if vision.is_tiled else "language_model")
    return model
