"""A vision tower's description as plain data, which is all that a worker's node may have besides the weights."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class VisionSpec:
    model_type: str
    image_token_id: int
    config: dict[str, Any] = field(repr=False)  # the whole model's transformers config
    # These are the image processor's settings, if the model's folder has them.
    processor: dict[str, Any] | None = field(repr=False)

    @property
    def is_tiled(self) -> bool:
        """Whether the tower sees squares of one size, as SmolVLM's does, or a whole picture, as Qwen2-VL's does."""
        return self.model_type in ("idefics3", "smolvlm")
