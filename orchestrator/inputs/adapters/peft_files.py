"""Turns a PEFT adapter's two files into what a task carries, if they fit the model. Nothing is unpickled."""

import hashlib
from collections import Counter

import msgspec
import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from baton.adapter import WEIGHTS_FILE, PromptTable
from baton.errors import InvalidRequestError
from baton.messages import LoraWeights
from model_engine.config.model_spec import ModelSpec, layer_name
from model_engine.loader.lora import tensor_names
from orchestrator.inputs.adapters.peft_config import PeftConfig, read_config


def read_adapter(
    config_file: bytes, weights: bytes, spec: ModelSpec, max_rank: int
) -> LoraWeights | PromptTable:
    config = read_config(config_file)
    try:
        tensors = safetensors.torch.load(weights)
    # the last two for a dtype or a shape that torch lacks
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
        return _prompt_table(tensors, config, spec)
    scales = _scales(tensors, config, spec, max_rank)
    digest = hashlib.sha256(msgspec.msgpack.encode(scales))
    digest.update(weights)
    return LoraWeights(digest.digest(), scales, weights)


def _prompt_table(tensors: dict[str, Tensor], config: PeftConfig, spec: ModelSpec) -> PromptTable:
    rows = tensors.get("prompt_embeddings")
    if rows is None or len(tensors) > 1 or rows.ndim != 2 or not len(rows):
        raise InvalidRequestError(
            "for prompt tuning, it must have the matrix prompt_embeddings and nothing else"
        )
    if rows.shape[1] != spec.hidden_size:
        raise _for_another_model(
            config, f"its rows are {rows.shape[1]} wide, not {spec.hidden_size}"
        )
    return PromptTable(width=spec.hidden_size, data=rows.float().numpy().tobytes())


def _scales(
    tensors: dict[str, Tensor], config: PeftConfig, spec: ModelSpec, max_rank: int
) -> dict[str, float]:
    unread = dict(tensors)
    scales = {}
    num_layers = Counter[str]()
    for layer in range(spec.num_layers):
        for kind, (outputs, inputs) in spec.projections.items():
            names = tensor_names(module := f"{layer_name(layer, spec.body)}.{kind}")
            if not (pair := [unread.pop(name) for name in names if name in unread]):
                continue
            if len(pair) < 2 or any(each.ndim != 2 for each in pair):
                raise InvalidRequestError(f"{module} needs the two matrices lora_A and lora_B")
            (rank, its_inputs), (its_outputs, other_rank) = (each.shape for each in pair)
            if (its_inputs, its_outputs) != (inputs, outputs):
                raise _for_another_model(
                    config,
                    f"its {module} is {its_outputs} x {its_inputs}, not {outputs} x {inputs}",
                )
            if not 0 < rank == other_rank == config.rank_of(module):
                raise InvalidRequestError(
                    f"{module} has the rank {rank}, but its config says {config.rank_of(module)}"
                )
            if rank > max_rank:
                raise InvalidRequestError(
                    f"its rank is {rank}, and lora_config.max_lora_rank is {max_rank}"
                )
            scales[module] = config.scale_of(module)
            if not (pair[1].float() * scales[module]).isfinite().all():
                raise InvalidRequestError(
                    f"it needs a finite lora_alpha, under which {module} stays within float32"
                )
            num_layers[kind] += 1
    if unread:
        _refuse_tensor(min(unread), config, spec)
    if not scales:
        raise InvalidRequestError("it needs at least one pair of matrices")
    if config.treats_layers_alike and (most := max(num_layers.values())) < spec.num_layers:
        raise _for_another_model(config, f"it has {most} layers, not {spec.num_layers}")
    return scales


def _refuse_tensor(name: str, config: PeftConfig, spec: ModelSpec) -> None:
    if name.endswith(
        tuple(f"{kind}.lora_{side}.weight" for kind in spec.projections for side in "AB")
    ):
        raise _for_another_model(config, f"this one has no place for {name[:200]!r}")
    kinds = ", ".join(kind.partition(".")[2] for kind in spec.projections)
    raise InvalidRequestError(
        f"its tensor {name[:200]!r} is not supported: Baton adapts only {kinds}"
    )


def _for_another_model(config: PeftConfig, sign: str) -> InvalidRequestError:
    base = f" ({config.base_model_name_or_path[:200]!r})" if config.base_model_name_or_path else ""
    return InvalidRequestError(f"it is for another model{base}: {sign}")
