"""Reads a rank's part of named tensors into the form that the kernels want."""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from baton.errors import ConfigError
from model_engine.config.model_spec import ModelSpec
from model_engine.distributed.communicator import ALONE, Communicator
from model_engine.kernels.activation import Gate
from model_engine.kernels.interface import Kernels, LoraCapacity, PackedExpertWeights, PackedWeight
from model_engine.loader.checkpoint import Checkpoint, Weights
from model_engine.loader.fingerprint import Checksums, checksum
from model_engine.loader.lora import Loras, Part, Projection
from model_engine.loader.scaled_weights import read_scaled
from model_engine.loader.weight_streaming import WeightPlacer
from model_engine.quantization.scaled_weight import (
    FP8,
    GROUP_STEP,
    ScaledWeight,
    Weight,
    joined,
    quantize,
)

NO_LORA_SLOTS = LoraCapacity()


class WeightLoader:
    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        kernels: Kernels,
        communicator: Communicator = ALONE,
        lora_capacity: LoraCapacity = NO_LORA_SLOTS,
        device_share: float = 1.0,
    ) -> None:
        self.spec = spec
        self.kernels = kernels
        self.communicator = communicator
        self.shard = communicator.shard
        self.checksums: Checksums = {}
        self.loras = Loras(kernels, lora_capacity)
        self._weights = weights
        self._coordinator = WeightPlacer(device_share)

    def column_parallel(
        self,
        outputs: dict[str, tuple[int, range]],
        inputs: int,
        has_bias: bool = False,
        gate: Gate = Gate.NONE,
    ) -> Projection:
        """Projections of one input become one matrix, and so one kernel call. Each has a size and a rank's part."""
        weight = _joined(
            {
                name: self._weight(name, (size, inputs), rows)
                for name, (size, rows) in outputs.items()
            }
        )
        biases = [
            self._read(f"{name}.bias", (size,), rows)
            for name, (size, rows) in outputs.items()
            if has_bias
        ]
        matrix = self._coordinator.place(
            self.kernels.pack(weight, torch.cat(biases) if biases else None, gate)
        )
        return self.loras.projection(
            matrix, [Part(name, rows, range(inputs)) for name, (_, rows) in outputs.items()]
        )

    def row_parallel(self, name: str, outputs: int, inputs: int, has_bias: bool) -> Projection:
        part = Part(name, range(outputs), self.shard.part(inputs))
        weight = self._weight(name, (outputs, inputs), part.outputs, part.inputs)
        bias = self._read(f"{name}.bias", (outputs,), part.outputs) if has_bias else None
        return self.loras.projection(
            self._coordinator.place(self.kernels.pack(weight, bias)), [part]
        )

    def some_experts(
        self, modules: Iterable[tuple[str, str, str]], size: int
    ) -> tuple[PackedExpertWeights, PackedExpertWeights]:
        """From each one's gate, up and down projections, the inner and outer weights. A rank has a part of each."""
        width = self.spec.hidden_size
        own = self.shard.part(size)
        modules = list(modules)
        inner = (
            (gate, _joined({name: self._weight(name, (size, width), own) for name in (gate, up)}))
            for gate, up, _ in modules
        )
        outer = (
            (down, self._weight(down, (width, size), range(width), own)) for *_, down in modules
        )
        pack = self.kernels.pack_experts
        place = self._coordinator.place
        return place(pack(_stored_alike(inner), self.spec.gate)), place(pack(_stored_alike(outer)))

    def router(self, name: str, num_experts: int) -> PackedWeight:
        """It is small, and a rounding here changes whole experts, so it is never held in 8 bits."""
        shape = num_experts, self.spec.hidden_size
        scaled = self._stored_scaled(name, shape)
        return self.kernels.pack(
            scaled.to_floats() if scaled else self.whole(f"{name}.weight", *shape)
        )

    def some_tokens(self, name: str, token_ids: range) -> PackedWeight:
        shape = self.spec.vocab_size, self.spec.hidden_size
        return self.kernels.pack(self._weight(name, shape, token_ids, is_table=True))

    def scales(self, name: str, size: int) -> Tensor:
        weight = self._read(f"{name}.weight", (size,), range(size)).to(
            self.kernels.device, torch.float32
        )
        return weight + self.spec.norm_offset

    def whole(self, name: str, *shape: int) -> Tensor:
        return self._read(name, shape, range(shape[0]))

    def first_of(self, *names: str) -> str:
        """The one that the checkpoint has, or else the last."""
        weights = self._weights
        return next(
            (name for name in names if isinstance(weights, Checkpoint) and name in weights),
            names[-1],
        )

    def untied_or(self, module: str, tied_to: str) -> str:
        """Names the module whose weight to load for `module`, which the config ties to another.

        As in transformers, the tie does not hold if the checkpoint has a different weight for `module`.
        """
        weights = self._weights
        if not isinstance(weights, Checkpoint) or f"{module}.weight" not in weights:
            return tied_to
        own = weights.stored(f"{module}.weight")
        other = weights.stored(f"{tied_to}.weight")
        return tied_to if own.dtype == other.dtype and torch.equal(own, other) else module

    def _weight(
        self,
        module: str,
        shape: tuple[int, int],
        rows: range,
        columns: range | None = None,
        is_table: bool = False,
    ) -> Weight:
        """Whole rows are quantized, so that the numbers are the same however the ranks divide them."""
        name = f"{module}.weight"
        quantization = self.spec.quantization
        if scaled := self._stored_scaled(module, shape):
            scaled = scaled.rows(rows)
            self.checksums[name, rows.start, 0] = checksum(scaled.numbers, rows)
            self.checksums[f"{module}.scales", rows.start, 0] = checksum(scaled.scales, rows)
        elif quantization and quantization.dtype == "int8":
            scaled = quantize(self._read(name, shape, rows), torch.int8, quantization.blocks[0][1])
        # random ones
        elif quantization and not is_table and not isinstance(self._weights, Checkpoint):
            scaled = quantize(
                self._read(name, shape, rows), FP8, quantization.blocks[0][1] or shape[1]
            )
        else:
            return self._read(name, shape, rows, columns)
        scaled = scaled.columns(columns) if columns else scaled
        require_aligned_scales(name, scaled)
        return scaled

    def _stored_scaled(self, module: str, shape: tuple[int, int]) -> ScaledWeight | None:
        quantization = self.spec.quantization
        weights = self._weights
        if quantization and quantization.scale_name and isinstance(weights, Checkpoint):
            return read_scaled(weights, module, shape, quantization)
        return None

    def _read(
        self, name: str, shape: tuple[int, ...], rows: range, columns: range | None = None
    ) -> Tensor:
        """A checkpoint's tensors are mapped, so the other ranks' rows are never read."""
        part = self._weights(name, shape)[rows.start : rows.stop]
        if columns:
            part = part[:, columns.start : columns.stop].contiguous()
        self.checksums[name, rows.start, columns.start if columns else 0] = checksum(part, rows)
        return part


def require_aligned_scales(name: str, scaled: ScaledWeight) -> None:
    if scaled.scales.shape[1] > 1 and scaled.group % GROUP_STEP:
        raise ConfigError(
            f"{name} would change scales every {scaled.group} inputs, and the kernels need a multiple of "
            f"{GROUP_STEP}: its blocks, or tensor_parallel_size, must cut it at such multiples"
        )


def _joined(by_module: Mapping[str, Weight]) -> Weight:
    return joined(list(_stored_alike(by_module.items())))


def _stored_alike(weights: Iterable[tuple[str, Weight]]) -> Iterator[Weight]:
    groups: dict[int, str] = {}
    for module, weight in weights:
        groups.setdefault(weight.group if isinstance(weight, ScaledWeight) else 0, module)
        if len(groups) > 1:
            first, other = groups.values()
            raise ConfigError(
                f"{first}.weight and {other}.weight are computed together, and must be quantized alike"
            )
        yield weight
