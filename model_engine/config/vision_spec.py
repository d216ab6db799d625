"""The spec of a vision encoder."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class VisionSpec:
    """What a worker builds a vision encoder from. Its node may have only this and the weights."""

    model_type: str
    image_token_id: int
    config: dict[str, Any] = field(repr=False)  # the whole model's transformers config
    # These are the image processor's settings, if the model's folder has them.
    processor: dict[str, Any] | None = field(repr=False)

    @property
    def is_tiled(self) -> bool:
        """Whether the encoder takes square tiles (SmolVLM), and not whole images (Qwen2-VL)."""
        return self.model_type in ("idefics3", "smolvlm")
