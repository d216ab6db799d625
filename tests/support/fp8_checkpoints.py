"""Saves a model in FP8 as it is published, and beside it the same numbers as plain floats."""

import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import edit_json


def _compressed(strategy, **more):
    weights = {
        "num_bits": 8,
        "type": "float",
        "symmetric": True,
        "strategy": strategy,
        "dynamic": False,
        **more,
    }
    inputs = {
        "num_bits": 8,
        "type": "float",
        "symmetric": True,
        "strategy": "token",
        "dynamic": True,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "kv_cache_scheme": None,
        "config_groups": {
            "group_0": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
        },
    }


_BLOCKS = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [32, 32],
}
# Each layout has its quantization_config, its block shape, and its scales' name and dtype.
LAYOUTS = {
    "by tensor": (
        {"quant_method": "fp8", "activation_scheme": "static"},
        (9999, 9999),
        "weight_scale",
        torch.float32,
    ),
    "block-scaled": (_BLOCKS, (32, 32), "weight_scale_inv", torch.float32),
    "compressed by tensor": (_compressed("tensor"), (9999, 9999), "weight_scale", torch.bfloat16),
    "compressed by channel": (_compressed("channel"), (1, 9999), "weight_scale", torch.bfloat16),
    "compressed by block": (
        _compressed("block", block_structure=[48, 64]),
        (48, 64),
        "weight_scale",
        torch.bfloat16,
    ),
}
# These are particular to one family each.
_FAMILY_LAYOUTS = {
    "MiniMax's": (_BLOCKS | {"fmt": "float8_e4m3fn"}, (32, 32), "weight_scale_inv", torch.float32),
    "Qwen's": (_BLOCKS, (32, 32), "weight_scale_inv", torch.bfloat16),
    "DeepSeek V4's": (_BLOCKS | {"scale_fmt": "ue8m0"}, (32, 32), "scale", torch.float8_e8m0fnu),
    "ModelOpt's": (None, (9999, 9999), "weight_scale", torch.float32),
}


def save_fp8(original, folder, layout, left_alone=("embed_tokens", "lm_head", ".gate.")):
    """Saves `original` in one of the layouts. Returns the FP8 folder and the one of floats."""
    config, (height, width), scale_name, scale_dtype = (LAYOUTS | _FAMILY_LAYOUTS)[layout]
    stored = load_file(original / "model.safetensors")
    floats = {}
    generator = torch.Generator().manual_seed(0)
    for name, weight in stored.copy().items():
        floats[name] = weight = weight.float() if weight.is_floating_point() else weight
        is_matrix = weight.ndim == 2 and name.endswith("weight")
        if not is_matrix or any(part in name for part in left_alone):
            continue
        scales = torch.empty(
            -(-weight.shape[0] // height), -(-weight.shape[1] // width), dtype=scale_dtype
        )
        stored[name] = torch.empty(weight.shape, dtype=torch.float8_e4m3fn)
        for row, column in torch.cartesian_prod(*map(torch.arange, scales.shape)).tolist():
            block = (
                slice(row * height, (row + 1) * height),
                slice(column * width, (column + 1) * width),
            )
            # The scales differ widely, so that using a neighbouring block's scale shows.
            scales[row, column] = (
                weight[block].abs().max() / 220 * (1 + 3 * torch.rand((), generator=generator))
            )
            stored[name][block] = weight[block] / scales[row, column].float()
            weight[block] = stored[name][block].float() * scales[row, column].float()
        shape = {"by tensor": (), "compressed by tensor": (1,)}.get(layout, scales.shape)
        stored[name.removesuffix("weight") + scale_name] = scales.view(shape)
    for name, tensors in {"fp8": stored, "floats": floats}.items():
        shutil.copytree(original, folder / name)
        save_file(tensors, folder / name / "model.safetensors", {"format": "pt"})
    if config:
        edit_json(folder / "fp8" / "config.json", quantization_config=config)
    else:
        edit_json(folder / "fp8" / "hf_quant_config.json", quantization={"quant_algo": "FP8"})
    return folder / "fp8", folder / "floats"
