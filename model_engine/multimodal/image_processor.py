"""Builds transformers' image processor for a model: the Pillow one, which needs no torchvision.

It is separate from `images.py` because importing transformers' image code takes seconds.
"""

from copy import deepcopy
from typing import Any

from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from baton.errors import ConfigError
from model_engine.config.vision_spec import VisionSpec


def build_image_processor(vision: VisionSpec) -> Any:
    if vision.processor is None:
        raise ConfigError("a model with a vision tower needs its preprocessor_config.json")
    # SmolVLM's image processor is a copy of Idefics3's.
    processor_class = Idefics3ImageProcessorPil if vision.is_tiled else Qwen2VLImageProcessorPil
    processor = processor_class.from_dict(deepcopy(vision.processor))
    if not (processor.do_resize and processor.size.longest_edge):
        raise ConfigError(
            "preprocessor_config.json must have do_resize on, and a size with a longest_edge"
        )
    return processor
