"""Validates a PEFT adapter's config and weights against the served model.

The files may come from any client, so only safetensors is read and nothing is unpickled.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable
from typing import NoReturn

import msgspec
import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from baton.adapter import WEIGHTS_FILE, PromptTable
from baton.errors import InvalidRequestError
from baton.messages import LoraWeights
from model_engine.checkpoint.files import rename_prefix
from model_engine.config.model_spec import ModelSpec
from model_engine.loader.lora import PEFT_PREFIX, lora_tensor_names
from model_engine.models.dry_run import list_lora_modules
from model_engine.models.registry import find_model_class
from orchestrator.inputs.adapters.peft_config import PeftConfig, parse_peft_config


def read_adapter(
    config_file: bytes, weights: bytes, spec: ModelSpec, max_lora_rank: int
) -> LoraWeights | PromptTable:
    """Returns the adapter as a request carries it, or refuses one that does not fit the model."""
    config = parse_peft_config(config_file)
    try:
        tensors = safetensors.torch.load(weights)
    # KeyError and ValueError come of a dtype or a shape that torch does not support.
    except (SafetensorError, KeyError, ValueError) as error:
        raise InvalidRequestError(
            f"{WEIGHTS_FILE} is not a whole safetensors file: {str(error)[:200]}"
        ) from None
    for name, tensor in tensors.items():
        if not (tensor.is_floating_point() and tensor.itemsize > 1 and tensor.isfinite().all()):
            raise InvalidRequestError(
                f"its tensor {name[:200]!r} must hold finite floats of 16 bits or more"
            )
    if config.peft_type == "PROMPT_TUNING":
        return _build_prompt_table(tensors, config, spec)
    renamed = {_to_current_name(name, spec): tensor for name, tensor in tensors.items()}
    if renamed.keys() != tensors.keys() and len(renamed) == len(tensors):
        tensors = renamed
        weights = safetensors.torch.save(tensors)
    scales = _check_lora_tensors(tensors, config, spec, max_lora_rank)
    digest = hashlib.sha256(msgspec.msgpack.encode(scales))
    digest.update(weights)
    return LoraWeights(digest.digest(), scales, weights)


def _to_current_name(name: str, spec: ModelSpec) -> str:
    """Returns a tensor's name as PEFT gives it now. transformers has moved some models' modules."""
    if spec.fallback or not name.startswith(PEFT_PREFIX):
        return name
    prefixes = find_model_class(spec).renamed_prefixes
    return PEFT_PREFIX + rename_prefix(name.removeprefix(PEFT_PREFIX), prefixes)


def _build_prompt_table(
    tensors: dict[str, Tensor], config: PeftConfig, spec: ModelSpec
) -> PromptTable:
    rows = tensors.get("prompt_embeddings")
    if rows is None or len(tensors) > 1 or rows.ndim != 2 or not len(rows):
        raise InvalidRequestError(
            "for prompt tuning, it must have the matrix prompt_embeddings and nothing else"
        )
    if rows.shape[1] != spec.hidden_size:
        raise _wrong_model_error(
            config, f"its rows are {rows.shape[1]} wide, not {spec.hidden_size}"
        )
    return PromptTable(width=spec.hidden_size, data=rows.float().numpy().tobytes())


def _check_lora_tensors(
    tensors: dict[str, Tensor], config: PeftConfig, spec: ModelSpec, max_lora_rank: int
) -> dict[str, float]:
    """Checks a LoRA's matrices against the model, and returns the scale of each adapted module."""
    if spec.fallback:
        raise InvalidRequestError(
            f"LoRA needs a model with a file of its own, and {spec.fallback.reason}"
        )
    unmatched = dict(tensors)
    scales = {}
    layer_counts = Counter[str]()  # in how many layers each projection is adapted
    modules = list_lora_modules(spec)
    for module, (out_features, in_features) in modules.items():
        matrices = [unmatched.pop(name) for name in lora_tensor_names(module) if name in unmatched]
        if not matrices:
            continue
        if len(matrices) < 2 or any(matrix.ndim != 2 for matrix in matrices):
            raise InvalidRequestError(f"{module} needs the two matrices lora_A and lora_B")
        lora_a, lora_b = matrices
        rank, lora_in = lora_a.shape
        lora_out, rank_of_b = lora_b.shape
        if (lora_in, lora_out) != (in_features, out_features):
            raise _wrong_model_error(
                config,
                f"its {module} is {lora_out} x {lora_in}, not {out_features} x {in_features}",
            )
        config_rank = config.lora_rank(module)
        if not 0 < rank == rank_of_b == config_rank:
            raise InvalidRequestError(
                f"{module} has the rank {rank}, but its config says {config_rank}"
            )
        if rank > max_lora_rank:
            raise InvalidRequestError(
                f"its rank is {rank}, and lora_config.max_lora_rank is {max_lora_rank}"
            )
        scales[module] = config.lora_scale(module)
        if not (lora_b.float() * scales[module]).isfinite().all():
            raise InvalidRequestError(
                f"it needs a finite lora_alpha, under which {module} stays within float32"
            )
        layer_counts[_strip_layer(module)] += 1
    if unmatched:
        _refuse_unmatched_tensor(min(unmatched), config, modules)
    if not scales:
        raise InvalidRequestError("it needs at least one pair of matrices")
    num_layers = max(layer_counts.values())
    if config.targets_all_layers and num_layers < spec.num_layers:
        raise _wrong_model_error(config, f"it has {num_layers} layers, not {spec.num_layers}")
    return scales


def _refuse_unmatched_tensor(name: str, config: PeftConfig, modules: Iterable[str]) -> NoReturn:
    """Refuses a tensor that is for a layer that the model lacks, or for an unsupported module."""
    projections = dict.fromkeys(map(_strip_layer, modules))
    supported_suffixes = tuple(
        f"{projection}.lora_{side}.weight" for projection in projections for side in "AB"
    )
    if name.endswith(supported_suffixes):
        raise _wrong_model_error(config, f"this one has no place for {name[:200]!r}")
    supported = ", ".join(projection.partition(".")[2] for projection in projections)
    raise InvalidRequestError(
        f"its tensor {name[:200]!r} is not supported: Baton adapts only {supported}"
    )


def _strip_layer(module: str) -> str:
    """Returns a module's name within its layer, such as `self_attn.q_proj`."""
    return re.split(r"\.\d+\.", module)[-1]


def _wrong_model_error(config: PeftConfig, evidence: str) -> InvalidRequestError:
    base = f" ({config.base_model_name_or_path[:200]!r})" if config.base_model_name_or_path else ""
    return InvalidRequestError(f"it is for another model{base}: {evidence}")
