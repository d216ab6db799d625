"""Makes a seeded random LoRA adapter for all of a model's projections, as PEFT would save it."""

import json
from pathlib import Path

import safetensors.torch
import torch

from baton.adapter import CONFIG_FILE, WEIGHTS_FILE
from model_engine.config.model_spec import ModelSpec
from model_engine.loader.lora import lora_tensor_names
from model_engine.models.dry_run import list_lora_modules


def random_lora(spec: ModelSpec, rank: int, seed: int, alpha: float = 1.0) -> tuple[bytes, bytes]:
    """Returns the contents of an adapter's config file and of its weights file.

    With `alpha` equal to the rank, the adapter's output is about as large as the base matrix's.
    """
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for module, (outputs, inputs) in list_lora_modules(spec).items():
        shapes = (rank, inputs), (outputs, rank)
        for name, shape in zip(lora_tensor_names(module), shapes, strict=True):
            weight = torch.randn(shape, generator=generator) * shape[1] ** -0.5
            tensors[name] = weight.bfloat16()
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": alpha}
    return json.dumps(config).encode(), safetensors.torch.save(tensors)


def save_lora_files(folder: Path, config: bytes, weights: bytes) -> Path:
    """Writes an adapter's two files into `folder`, and returns the folder."""
    folder.mkdir(exist_ok=True)
    (folder / CONFIG_FILE).write_bytes(config)
    (folder / WEIGHTS_FILE).write_bytes(weights)
    return folder
