"""The start-up check that refuses weights that the workers could not load.

It reads only the names and the safetensors headers of the files, and downloads none of them.
"""

import math
from collections.abc import Collection
from fnmatch import fnmatch
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from baton.errors import ConfigError
from model_engine.config.head_specs import MEDUSA_FILE, HeadSpec, MedusaSpec
from model_engine.config.model_spec import ModelSpec
from model_engine.distributed.sharding import split_evenly
from model_engine.loader.checkpoint import Checkpoint
from model_engine.loader.tensor_shapes import Shapes, head_shapes, tensor_shapes
from model_engine.loader.weight_loader import require_aligned_scales
from model_engine.quantization.methods import Quantization
from model_engine.quantization.scaled_weight import ScaledWeight
from orchestrator.hub.model_source import ModelSource, UnreachableError, require_no_lfs_pointer
from orchestrator.hub.weight_files import WEIGHT_FILES, WEIGHT_INDEX

# Baton does not read these weight files, but names one in its error if they are all there is.
_OTHER_FORMATS = (
    "*model*.bin",
    "*.pt",
    "*.pth",
    "*.ckpt",
    "*.gguf",
    "*.h5",
    "*.msgpack",
    "*.onnx",
    "*.safetensors",
)
_FLOAT_DTYPES = ("F64", "F32", "F16", "BF16")
# Tensor parallelism shards these weights along their input dimension.
_ROW_PARALLEL = ("o_proj.weight", "down_proj.weight", "w2.weight")


def require_loadable(
    source: ModelSource, spec: ModelSpec, tp_sizes: Collection[int] = (1,)
) -> None:
    """Checks a model's weights, for workers with each of these tensor parallel sizes."""
    with source.explain_errors("the weights"):
        if checkpoint := _open_checkpoint(source):
            shapes = tensor_shapes(spec, checkpoint)
            _require_tensors(checkpoint, shapes, spec.quantization, tp_sizes)


def require_loadable_heads(source: ModelSource, heads: HeadSpec, target: ModelSpec) -> None:
    """Checks the weights of Medusa or EAGLE heads."""
    other_file = MEDUSA_FILE if isinstance(heads, MedusaSpec) else None
    with source.explain_errors("the weights"):
        if checkpoint := _open_checkpoint(source, other_file):
            shapes = head_shapes(heads, target, checkpoint)
            _require_tensors(checkpoint, shapes, quantization=None, tp_sizes=())


def _open_checkpoint(source: ModelSource, other_file: str | None = None) -> Checkpoint | None:
    """Checks that the weight files are there and complete, and opens them.

    Weights that are still on the Hub are checked only by their names, and the result is None.
    `other_file` is a file that may take the place of model.safetensors.
    """
    is_downloaded = not source.needs_download
    if is_downloaded:
        file_names = sorted(path.name for path in source.folder.iterdir())
    else:
        try:
            file_names = source.list_files()
        except UnreachableError:  # the workers' nodes may have the weights in their caches
            return None
    if "model.safetensors" not in file_names and other_file not in file_names:
        _require_shards(source, file_names)
    if not is_downloaded:
        return None
    checkpoint = Checkpoint(source.folder, other_file)
    for path in checkpoint.paths:
        _require_complete_file(path)
    return checkpoint


def _require_shards(source: ModelSource, file_names: list[str]) -> None:
    """Checks that the model has a safetensors index, and every shard that the index lists."""
    if WEIGHT_INDEX not in file_names:
        other_weights = [
            name for pattern in _OTHER_FORMATS for name in file_names if fnmatch(name, pattern)
        ]
        if not other_weights:
            raise ConfigError(
                f"it has no weights: model.safetensors, or {WEIGHT_INDEX} and its shards, "
                "must be there"
            )
        raise ConfigError(
            f"its weights are in {other_weights[0]}, and Baton reads only model.safetensors or the "
            f"shards that {WEIGHT_INDEX} lists. Load the model with transformers, and serve the "
            "folder that `save_pretrained` writes"
        )
    shards = set(source.read_json(WEIGHT_INDEX)["weight_map"].values())
    for shard in sorted(shards):
        if shard not in file_names and not (source.folder / shard).exists():
            raise ConfigError(
                f"{WEIGHT_INDEX} lists {shard}, which is missing: download the model again"
            )
        if source.needs_download and not any(fnmatch(shard, pattern) for pattern in WEIGHT_FILES):
            raise ConfigError(
                f"Baton does not fetch a shard named {shard}: "
                "download the model, and serve its folder"
            )


def _require_complete_file(path: Path) -> None:
    try:
        require_no_lfs_pointer(path)
        safe_open(path, framework="pt")  # this compares the header with the file's length
    except OSError as error:
        raise ConfigError(f"cannot read {path.name}: {error.strerror or error}") from error
    except SafetensorError as error:
        size = path.stat().st_size
        raise ConfigError(
            f"{path.name} ({size:,} bytes) is cut off or damaged: download it again"
        ) from error


def _require_tensors(
    checkpoint: Checkpoint,
    shapes: Shapes,
    quantization: Quantization | None,
    tp_sizes: Collection[int],
) -> None:
    """Checks each tensor's presence, shape and dtype, and that 8-bit weights can be sharded."""
    # This has one row-parallel 8-bit weight for each input size, since the others shard alike.
    names_by_input_size: dict[int, str] = {}
    for name, shape in shapes:
        if name not in checkpoint:
            raise ConfigError(f"the weights have no tensor {name}, which config.json implies")
        header = checkpoint.header(name)
        if header.shape != shape:
            raise ConfigError(
                f"{name} has the shape {header.shape}, but config.json implies {shape}"
            )
        is_8_bit = quantization is not None and quantization.dtype == "int8"
        if header.dtype == "F8_E4M3" and quantization and quantization.scale_name:
            is_8_bit = True
            scale_name = name.removesuffix("weight") + quantization.scale_name
            if scale_name not in checkpoint:
                raise ConfigError(
                    f"the weights have no tensor {scale_name}, which quantization_config implies"
                )
        elif header.dtype not in _FLOAT_DTYPES:
            raise ConfigError(
                f"{name} is {header.dtype}, but no quantization_config that Baton runs covers it"
            )
        if is_8_bit and name.endswith(_ROW_PARALLEL):
            names_by_input_size.setdefault(shape[1], name)
    # With several block shapes, only the shape of a weight's scales tells which one it has, so the
    # check is left to the loader.
    if quantization and len(set(quantization.blocks)) == 1:
        _, block_inputs = quantization.blocks[0]
        for input_size, name in names_by_input_size.items():
            group_size = block_inputs or input_size  # 0 means that all inputs share a scale
            _require_aligned_shards(name, input_size, group_size, tp_sizes)


def _require_aligned_shards(
    name: str, input_size: int, group_size: int, tp_sizes: Collection[int]
) -> None:
    """Runs the loader's check of scale groups on an empty weight, sharded like the real one."""
    num_groups = math.ceil(input_size / group_size)
    weight = ScaledWeight(torch.empty(0, input_size), torch.empty(0, num_groups), group_size)
    for tp_size in tp_sizes:
        for columns in split_evenly(input_size, tp_size):
            require_aligned_scales(name, weight.columns(columns))
