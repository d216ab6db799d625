"""Refuses weights that the workers could not load. It reads only the files' names and headers, and downloads none."""

from collections.abc import Collection
from fnmatch import fnmatch
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from baton.errors import ConfigError
from model_engine.config.head_specs import MEDUSA_FILE, HeadSpec, MedusaSpec
from model_engine.config.model_spec import ModelSpec
from model_engine.distributed.sharding import parts_of
from model_engine.loader.checkpoint import Checkpoint
from model_engine.loader.tensor_shapes import Shapes, head_shapes, tensor_shapes
from model_engine.loader.weight_loader import require_aligned_scales
from model_engine.quantization.methods import Quantization
from model_engine.quantization.scaled_weight import ScaledWeight
from orchestrator.hub.model_source import ModelSource, UnreachableError, require_no_lfs_pointer
from orchestrator.hub.weight_files import WEIGHT_FILES, WEIGHT_INDEX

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
# the tensor ranks divide these weights' inputs
_ROW_PARALLEL = ("o_proj.weight", "down_proj.weight", "w2.weight")


def require_loadable(
    source: ModelSource, spec: ModelSpec, tensor_sizes: Collection[int] = (1,)
) -> None:
    """Checks a model's weights. `tensor_sizes` are those of the workers that will load them."""
    with source.reading("the weights"):
        if checkpoint := _open_checkpoint(source):
            _require_tensors(
                checkpoint, tensor_shapes(spec, checkpoint), spec.quantization, tensor_sizes
            )


def require_loadable_heads(source: ModelSource, heads: HeadSpec, model: ModelSpec) -> None:
    with source.reading("the weights"):
        if checkpoint := _open_checkpoint(
            source, MEDUSA_FILE if isinstance(heads, MedusaSpec) else None
        ):
            _require_tensors(checkpoint, head_shapes(heads, model, checkpoint), None, ())


def _open_checkpoint(source: ModelSource, other_file: str | None = None) -> Checkpoint | None:
    """Gives None for weights that are on the Hub and not yet on this machine."""
    is_here = not source.needs_download
    try:
        names = (
            sorted(path.name for path in source.folder.iterdir())
            if is_here
            else source.file_names()
        )
    except UnreachableError:  # the workers' nodes may have the weights in their caches
        return None
    if "model.safetensors" not in names and other_file not in names:
        _require_shards(source, names)
    if not is_here:
        return None
    checkpoint = Checkpoint(source.folder, other_file)
    for path in checkpoint.paths:
        _require_whole(path)
    return checkpoint


def _require_shards(source: ModelSource, names: list[str]) -> None:
    if WEIGHT_INDEX not in names:
        others = [name for pattern in _OTHER_FORMATS for name in names if fnmatch(name, pattern)]
        if not others:
            raise ConfigError(
                f"it has no weights: model.safetensors, or {WEIGHT_INDEX} and its shards, must be there"
            )
        raise ConfigError(
            f"its weights are in {others[0]}, and Baton reads only model.safetensors or the shards that "
            f"{WEIGHT_INDEX} lists. Load the model with transformers, and serve the folder that "
            "`save_pretrained` writes"
        )
    for shard in sorted(set(source.read_json(WEIGHT_INDEX)["weight_map"].values())):
        if shard not in names and not (source.folder / shard).exists():
            raise ConfigError(
                f"{WEIGHT_INDEX} lists {shard}, which is missing: download the model again"
            )
        if source.needs_download and not any(fnmatch(shard, pattern) for pattern in WEIGHT_FILES):
            raise ConfigError(
                f"Baton does not fetch a shard named {shard}: download the model, and serve its folder"
            )


def _require_whole(path: Path) -> None:
    try:
        require_no_lfs_pointer(path)
        safe_open(path, framework="pt")  # it compares the header with the file's length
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
    tensor_sizes: Collection[int],
) -> None:
    # for each number of inputs, a row-parallel weight in 8 bits that has it
    scaled_inputs: dict[int, str] = {}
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
            scale = name.removesuffix("weight") + quantization.scale_name
            if scale not in checkpoint:
                raise ConfigError(
                    f"the weights have no tensor {scale}, which quantization_config implies"
                )
        elif header.dtype not in _FLOAT_DTYPES:
            raise ConfigError(
                f"{name} is {header.dtype}, but no quantization_config that Baton runs covers it"
            )
        if is_8_bit and name.endswith(_ROW_PARALLEL):
            scaled_inputs.setdefault(shape[1], name)
    # with several, only the scales' shapes tell which applies
    if quantization and len(set(quantization.blocks)) == 1:
        for inputs, name in scaled_inputs.items():
            _require_aligned_parts(name, inputs, quantization.blocks[0][1] or inputs, tensor_sizes)


def _require_aligned_parts(
    name: str, inputs: int, group: int, tensor_sizes: Collection[int]
) -> None:
    """Cuts a weight that has no rows as each tensor rank would cut the real one."""
    weight = ScaledWeight(torch.empty(0, inputs), torch.empty(0, -(-inputs // group)), group)
    for size in tensor_sizes:
        for part in parts_of(inputs, size):
            require_aligned_scales(name, weight.columns(part))
