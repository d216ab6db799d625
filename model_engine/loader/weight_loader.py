"""WeightLoader: reads a rank's shard of each weight, and packs it for the kernel back end.

In vLLM, each layer class has a `weight_loader` that does this. Here a layer asks for its weights as
it is built, so the sharding of ColumnParallelLinear and RowParallelLinear is in this file.
"""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from baton.errors import ConfigError
from model_engine.config.model_spec import ModelSpec
from model_engine.distributed.communicator import SINGLE_RANK, Communicator
from model_engine.kernels.activation import Gate
from model_engine.kernels.interface import Kernels, LoraCapacity, PackedExpertWeights, PackedWeight
from model_engine.loader.checkpoint import Checkpoint, Weights
from model_engine.loader.fingerprint import Checksums, checksum
from model_engine.loader.lora import LinearWithLora, LoraManager, ProjectionShard
from model_engine.loader.scaled_weights import read_scaled_weight
from model_engine.loader.weight_streaming import WeightPlacer
from model_engine.quantization.scaled_weight import (
    FP8,
    GROUP_STEP,
    ScaledWeight,
    Weight,
    concat_weights,
    quantize,
)

NO_LORA_SLOTS = LoraCapacity()


class WeightLoader:
    """What a model's layers are built from: its spec, its weights, the kernels and the shard.

    It records a checksum of all that it reads, for the weights fingerprint. `device_share` is the
    share of the layers' matrices that stays on the device.
    """

    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        kernels: Kernels,
        communicator: Communicator = SINGLE_RANK,
        lora_capacity: LoraCapacity = NO_LORA_SLOTS,
        device_share: float = 1.0,
    ) -> None:
        self.spec = spec
        self.kernels = kernels
        self.communicator = communicator
        self.shard = communicator.shard
        self.checksums: Checksums = {}
        self.loras = LoraManager(kernels, lora_capacity)
        self._weights = weights
        self._placer = WeightPlacer(device_share)

    def column_parallel(
        self,
        outputs: dict[str, tuple[int, range]],
        inputs: int,
        has_bias: bool = False,
        gate: Gate = Gate.NONE,
    ) -> LinearWithLora:
        """Loads a linear layer that is sharded by output, as vLLM's ColumnParallelLinear is.

        `outputs` maps each module's name to its full output size and this rank's rows. The modules
        share an input, and are fused into one matrix and so one kernel call, as in
        QKVParallelLinear and MergedColumnParallelLinear.
        """
        weights = {
            name: self._load_weight(name, (size, inputs), rows)
            for name, (size, rows) in outputs.items()
        }
        weight = _concat_alike(weights)
        bias = None
        if has_bias:
            biases = [
                self._read(f"{name}.bias", (size,), rows) for name, (size, rows) in outputs.items()
            ]
            bias = torch.cat(biases)
        matrix = self._placer.place(self.kernels.pack(weight, bias, gate))
        parts = [ProjectionShard(name, rows, range(inputs)) for name, (_, rows) in outputs.items()]
        return self.loras.wrap(matrix, parts)

    def row_parallel(self, name: str, outputs: int, inputs: int, has_bias: bool) -> LinearWithLora:
        """Loads a linear layer that is sharded by input. RowParallelLinear adds the all-reduce."""
        part = ProjectionShard(name, range(outputs), self.shard.local_range(inputs))
        weight = self._load_weight(name, (outputs, inputs), part.outputs, part.inputs)
        bias = self._read(f"{name}.bias", (outputs,), part.outputs) if has_bias else None
        matrix = self._placer.place(self.kernels.pack(weight, bias))
        return self.loras.wrap(matrix, [part])

    def load_experts(
        self, modules: Iterable[tuple[str, str, str]], size: int
    ) -> tuple[PackedExpertWeights, PackedExpertWeights]:
        """Loads this rank's shard of every expert, and returns `gate_up_proj` and `down_proj`.

        `modules` names each expert's gate, up and down projections. `size` is an expert's full
        intermediate size.
        """
        hidden_size = self.spec.hidden_size
        local = self.shard.local_range(size)
        modules = list(modules)

        def load_gate_up(*names: str) -> Weight:
            weights = {name: self._load_weight(name, (size, hidden_size), local) for name in names}
            return _concat_alike(weights)

        def load_down(name: str) -> Weight:
            return self._load_weight(name, (hidden_size, size), range(hidden_size), local)

        # These are lazy, so that each expert is read only as the back end packs it.
        gate_ups = _require_quantized_alike(
            (gate, load_gate_up(gate, up)) for gate, up, _ in modules
        )
        downs = _require_quantized_alike((down, load_down(down)) for _, _, down in modules)
        gate_up_proj = self._placer.place(self.kernels.pack_experts(gate_ups, self.spec.gate))
        down_proj = self._placer.place(self.kernels.pack_experts(downs))
        return gate_up_proj, down_proj

    def load_router(self, name: str, num_experts: int) -> PackedWeight:
        """Loads an MoE router, whole and never in 8 bits.

        It is small, and a rounding error in it changes which experts are chosen.
        """
        shape = num_experts, self.spec.hidden_size
        scaled = self._read_fp8(name, shape)
        return self.kernels.pack(
            scaled.dequantize() if scaled else self.read_full(f"{name}.weight", *shape)
        )

    def vocab_parallel(self, name: str, token_ids: range) -> PackedWeight:
        """Loads these tokens' rows of an embedding table or an LM head."""
        shape = self.spec.vocab_size, self.spec.hidden_size
        return self.kernels.pack(self._load_weight(name, shape, token_ids, is_table=True))

    def read_norm_weight(self, name: str, size: int) -> Tensor:
        """Returns an RMS norm's weight on the device, in float32, with `norm_offset` added."""
        weight = self._read(f"{name}.weight", (size,), range(size))
        return weight.to(self.kernels.device, torch.float32) + self.spec.norm_offset

    def read_full(self, name: str, *shape: int) -> Tensor:
        """Returns a whole tensor, neither sharded nor packed."""
        return self._read(name, shape, range(shape[0]))

    def find_name(self, *names: str) -> str:
        """Returns the first of these tensor names that the checkpoint has, or else the last."""
        if isinstance(self._weights, Checkpoint):
            for name in names:
                if name in self._weights:
                    return name
        return names[-1]

    def resolve_tied(self, module: str, tied_to: str) -> str:
        """Names the module whose weight to load for `module`, which the config ties to another.

        As in transformers, the tie does not hold if the checkpoint has a different weight for
        `module`.
        """
        weights = self._weights
        if not isinstance(weights, Checkpoint) or f"{module}.weight" not in weights:
            return tied_to
        own = weights.read_raw(f"{module}.weight")
        other = weights.read_raw(f"{tied_to}.weight")
        return tied_to if own.dtype == other.dtype and torch.equal(own, other) else module

    def _load_weight(
        self,
        module: str,
        shape: tuple[int, int],
        rows: range,
        columns: range | None = None,
        is_table: bool = False,
    ) -> Weight:
        """Returns a shard of a module's weight, quantised if the spec says so.

        Whole rows are quantised before columns are cut, so that the values are the same for any
        sharding. `is_table` marks an embedding table or an LM head.
        """
        name = f"{module}.weight"
        quantization = self.spec.quantization
        if scaled := self._read_fp8(module, shape):
            scaled = scaled.rows(rows)
            self.checksums[name, rows.start, 0] = checksum(scaled.numbers, rows)
            self.checksums[f"{module}.scales", rows.start, 0] = checksum(scaled.scales, rows)
        elif quantization and quantization.dtype == "int8":
            scaled = quantize(self._read(name, shape, rows), torch.int8, quantization.blocks[0][1])
        elif quantization and not is_table and not isinstance(self._weights, Checkpoint):
            # Dummy weights are quantised as an FP8 checkpoint's would be.
            group = quantization.blocks[0][1] or shape[1]
            scaled = quantize(self._read(name, shape, rows), FP8, group)
        else:
            return self._read(name, shape, rows, columns)
        scaled = scaled.columns(columns) if columns else scaled
        require_aligned_scales(name, scaled)
        return scaled

    def _read_fp8(self, module: str, shape: tuple[int, int]) -> ScaledWeight | None:
        """Returns a module's whole weight if the checkpoint stores it in FP8, or else None."""
        quantization = self.spec.quantization
        weights = self._weights
        if quantization and quantization.scale_name and isinstance(weights, Checkpoint):
            return read_scaled_weight(weights, module, shape, quantization)
        return None

    def _read(
        self, name: str, shape: tuple[int, ...], rows: range, columns: range | None = None
    ) -> Tensor:
        """Returns a shard of a tensor, and records its checksum.

        A checkpoint's tensors are memory-mapped, so the other ranks' rows are never read.
        """
        part = self._weights(name, shape)[rows.start : rows.stop]
        if columns:
            part = part[:, columns.start : columns.stop].contiguous()
        self.checksums[name, rows.start, columns.start if columns else 0] = checksum(part, rows)
        return part


def require_aligned_scales(name: str, scaled: ScaledWeight) -> None:
    """Raises ConfigError if a weight's scale groups have a size that the kernels cannot run."""
    if scaled.scales.shape[1] > 1 and scaled.group % GROUP_STEP:
        raise ConfigError(
            f"{name} would change scales every {scaled.group} inputs, "
            f"and the kernels need a multiple of {GROUP_STEP}: "
            "its blocks, or tensor_parallel_size, must cut it at such multiples"
        )


def _concat_alike(by_module: Mapping[str, Weight]) -> Weight:
    return concat_weights(list(_require_quantized_alike(by_module.items())))


def _require_quantized_alike(weights: Iterable[tuple[str, Weight]]) -> Iterator[Weight]:
    """Yields the modules' weights, and raises ConfigError at one whose scale group differs."""
    groups: dict[int, str] = {}
    for module, weight in weights:
        groups.setdefault(weight.group if isinstance(weight, ScaledWeight) else 0, module)
        if len(groups) > 1:
            first, other = groups.values()
            raise ConfigError(
                f"{first}.weight and {other}.weight are computed together, "
                "and must be quantized alike"
            )
        yield weight
