"""TensorReader: reads a rank's shard of each tensor, and records its checksum."""

from functools import lru_cache
from typing import Literal, NamedTuple

from torch import Tensor

from model_engine.checkpoint.files import Checkpoint, Weights
from model_engine.checkpoint.fingerprint import Checksums, checksum


class MatrixShard(NamedTuple):
    """The rows (outputs) and columns (inputs) that a rank has of one module's weight."""

    module: str
    shape: tuple[int, int]  # of the whole matrix
    rows: range
    columns: range
    # A table is an embedding table or an LM head. A router is that of a mixture of experts.
    role: Literal["projection", "table", "router"] = "projection"
    stored_shape: tuple[int, ...] = ()  # the tensor's shape in the checkpoint, if that differs
    expert: int | None = None  # the matrix's place along the first axis, in a stack of experts

    @classmethod
    def whole(cls, module: str, outputs: int, inputs: int) -> "MatrixShard":
        return cls(module, (outputs, inputs), range(outputs), range(inputs))

    @property
    def name(self) -> str:
        """The tensor's name."""
        return f"{self.module}.weight"

    def with_whole_rows(self) -> "MatrixShard":
        return self._replace(columns=range(self.shape[1]))


class TensorReader:
    """Reads shards of unquantised tensors. `checksums` are for the weights fingerprint.

    A checkpoint's tensors are memory-mapped, so the other ranks' rows are never read.
    """

    def __init__(self, weights: Weights) -> None:
        self.checkpoint = weights if isinstance(weights, Checkpoint) else None  # None if random
        self.checksums: Checksums = {}
        self._weights = weights
        # A stack of experts is asked for once for each of its matrices.
        self._read_stack = lru_cache(maxsize=1)(weights)

    def read(self, name: str, shape: tuple[int, ...], rows: range) -> Tensor:
        """Returns these entries along a tensor's first axis."""
        part = self._weights(name, shape)[rows.start : rows.stop]
        self.record(name, part, rows)
        return part

    def read_matrix(self, shard: MatrixShard) -> Tensor:
        name = shard.name
        if shard.expert is None:
            whole = self._weights(name, shard.stored_shape or shard.shape).flatten(1)
        else:
            whole = self._read_stack(name, shard.stored_shape)[shard.expert]
            name = f"{name}[{shard.expert}]"
        rows = whole[shard.rows.start : shard.rows.stop]
        part = rows[:, shard.columns.start : shard.columns.stop].contiguous()
        self.record(name, part, shard.rows, shard.columns.start)
        return part

    def record(self, name: str, part: Tensor, rows: range, first_column: int = 0) -> None:
        """Records the checksum of a part of a tensor."""
        self.checksums[name, rows.start, first_column] = checksum(part, rows)

    def release(self) -> None:
        """Drops the last stack of experts, which would stay in memory."""
        self._read_stack.cache_clear()
