"""Reads a rank's part of named tensors into the form that the kernels want."""

from typing import Any

import torch
from torch import Tensor

from model_engine.kernels.activation import Gate
from model_engine.kernels.interface import Kernels, LoraRoom
from model_engine.models.fingerprint import Checksums, checksum
from model_engine.models.loras import Loras, Part, Projection
from model_engine.models.peers import ALONE, Peers
from model_engine.models.spec import ModelSpec
from model_engine.models.streaming import WeightPlacer
from model_engine.models.weights import Checkpoint, Weights

NO_ROOM = LoraRoom()


class Loader:
    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        kernels: Kernels,
        peers: Peers = ALONE,
        lora_room: LoraRoom = NO_ROOM,
        device_share: float = 1.0,
    ) -> None:
        self.spec, self.kernels, self.peers, self.shard = spec, kernels, peers, peers.shard
        self.checksums: Checksums = {}
        self.loras = Loras(kernels, lora_room)
        self._weights, self._placer = weights, WeightPlacer(device_share)

    def some_outputs(
        self, outputs: dict[str, tuple[int, range]], inputs: int, has_bias: bool = False, gate: Gate = Gate.NONE
    ) -> Projection:
        """Projections of one input become one matrix, and so one kernel call. Each has a size and a rank's part."""
        parts = [self._read(f"{name}.weight", (size, inputs), rows) for name, (size, rows) in outputs.items()]
        biases = [self._read(f"{name}.bias", (size,), rows) for name, (size, rows) in outputs.items() if has_bias]
        matrix = self._placer.place(self.kernels.pack(torch.cat(parts), torch.cat(biases) if biases else None, gate))
        return self.loras.projection(matrix, [Part(name, rows, range(inputs)) for name, (_, rows) in outputs.items()])

    def some_inputs(self, name: str, outputs: int, inputs: int, has_bias: bool) -> Projection:
        part = Part(name, range(outputs), self.shard.part(inputs))
        weight = self._read(f"{name}.weight", (outputs, inputs), part.outputs, part.inputs)
        bias = self._read(f"{name}.bias", (outputs,), part.outputs) if has_bias else None
        return self.loras.projection(self._placer.place(self.kernels.pack(weight, bias)), [part])

    def some_tokens(self, name: str, token_ids: range) -> Any:
        return self.kernels.pack(self._read(f"{name}.weight", (self.spec.vocab_size, self.spec.hidden_size), token_ids))

    def scales(self, name: str, size: int) -> Tensor:
        weight = self._read(f"{name}.weight", (size,), range(size)).to(self.kernels.device, torch.float32)
        return weight + self.spec.norm_offset

    def whole(self, name: str, *shape: int) -> Tensor:
        return self._read(name, shape, range(shape[0]))

    def first_of(self, *names: str) -> str:
        """The one that the checkpoint has, or else the last."""
        weights = self._weights
        return next((name for name in names if isinstance(weights, Checkpoint) and name in weights), names[-1])

    def _read(self, name: str, shape: tuple[int, ...], rows: range, columns: range | None = None) -> Tensor:
        """A checkpoint's tensors are mapped, so the other ranks' rows are never read."""
        part = self._weights(name, shape)[rows.start : rows.stop]
        if columns:
            part = part[:, columns.start : columns.stop].contiguous()
        self.checksums[name, rows.start, columns.start if columns else 0] = checksum(part, rows)
        return part
