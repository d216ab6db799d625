"""Tiny random models that read images, and images to show them."""

from io import BytesIO

import numpy as np
import torch
from PIL import Image, ImageDraw
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests.support.models import VOCAB_SIZE, save_tiny_model

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE_ID, OPENING_ID, CLOSING_ID = range(VOCAB_SIZE, VOCAB_SIZE + 3)

_TAGS = ["<image>", "<start>", "<end>", "<fake_token_around_image>", "<global-img>"]
# Like SmolVLM's published template, this one shows nothing of a content that is a string.
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
    "{% if part['type'] == 'image' %}IMAGE"
    "{% elif part['type'] == 'text' %}{{ part['text'] }}{% endif %}"
    "{% endfor %}\n{% endfor %}assistant:"
)
_TEXT = {
    "vocab_size": VOCAB_SIZE + len(_TAGS),
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": 0,
    "pad_token_id": None,
}
_M_ROPE = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 100, "mrope_section": [2, 3, 3]}
}
_QWEN = {
    "text_config": _TEXT | _M_ROPE,
    "vision_start_token_id": OPENING_ID,
    "vision_end_token_id": CLOSING_ID,
}
_PATCHES = {"depth": 2, "num_heads": 2, "patch_size": 4}
_TILES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
_SMOL = {
    "text_config": _TEXT | {"model_type": "llama"},
    "vision_config": _TILES | {"image_size": 16, "patch_size": 4},
    "pad_token_id": None,
}
_SHAPES = {
    "idefics3": _SMOL,
    "smolvlm": _SMOL,
    "qwen2_vl": _QWEN | {"vision_config": _PATCHES | {"embed_dim": 32, "hidden_size": 64}},
    "qwen2_5_vl": _QWEN
    | {
        "vision_config": _PATCHES
        | {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 64}
        | {"window_size": 16, "fullatt_block_indexes": [1]}
    },
}


def save_tiny_vision_model(folder, family):
    """Saves a random model, and returns transformers' model, image processor and tokenizer."""
    tokenizer = AutoTokenizer.from_pretrained(save_tiny_model(folder))
    tokenizer.add_tokens(_TAGS, special_tokens=True)
    if family.startswith("qwen"):
        processor = Qwen2VLImageProcessorPil(patch_size=4, min_pixels=64, max_pixels=48 * 48)
        tokenizer.chat_template = _TEMPLATE.replace("IMAGE", "<start><image><end>")
    else:
        processor = Idefics3ImageProcessorPil(
            size={"longest_edge": 48}, max_image_size={"longest_edge": 16}
        )
        tokenizer.chat_template = _TEMPLATE.replace("IMAGE", "<image>")
    config = AutoConfig.for_model(
        family, image_token_id=IMAGE_ID, tie_word_embeddings=False, **_SHAPES[family]
    )
    model = AutoModelForImageTextToText.from_config(config).eval()
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.requires_grad_(False).named_parameters():
        normal = torch.randn(parameter.shape, generator=generator)
        is_scale = parameter.dim() == 1 and name.endswith("weight")
        parameter.copy_(
            1 + 0.2 * normal if is_scale else normal * min(0.2, 1.5 * parameter[0].numel() ** -0.5)
        )
    for part in (model, processor, tokenizer):
        part.save_pretrained(folder)
    return model, processor, tokenizer


def noise(width, height, seed=0):
    return Image.fromarray(
        np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    )


def red_disc(width=512, height=128):
    image = Image.new("RGB", (width, height), "white")
    ImageDraw.Draw(image).circle((width // 2, height // 2), height // 3, fill="red")
    return image


def encode_image_file(image, kind="PNG", **options):
    file = BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()
