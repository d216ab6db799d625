"""Records a forward pass once, so that each step is one native call: the CPU's version of a CUDA graph."""

import ctypes
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from model_engine.kernels.cpu.attention_metadata import StepSize
from model_engine.kernels.cpu.jobs import KernelCall
from model_engine.kernels.cpu.memory import ActivationPool
from model_engine.kernels.cpu.rowwise import CopyRowsArgs, copy_rows, make_rowwise_call

EagerCall = Callable[[], object]  # Python that runs between two kernels
# It holds the addresses of activations, so that their memory can be used again. None is nothing to do.
Operation = Callable[[StepSize], KernelCall | EagerCall | None]

ACTIVE_RECORDING: ContextVar["Recording | None"] = ContextVar("recording", default=None)


class Recording(TorchFunctionMode):
    """While it is entered, kernels add their calls to it instead of running. Tensors have room for `max_rows` tokens.

    Between kernels, a model may take views, and copy or gather rows. Anything else must be an interlude.
    """

    def __init__(self, max_rows: int) -> None:
        super().__init__()
        self.max_rows = max_rows
        self.activations = ActivationPool()
        self.operations: list[Operation] = []
        self.num_operations_for_kv = 0  # this many operations
        self._indices: list[tuple[np.ndarray, range]] = []
        self._each_row = np.arange(max_rows, dtype=np.int64)

    def __enter__(self) -> "Recording":
        self._token = ACTIVE_RECORDING.set(self)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        ACTIVE_RECORDING.reset(self._token)

    def add_eager_call(self, function: Callable[[Tensor], Tensor], x: Tensor, width: int) -> Tensor:
        result = self.activations.empty(len(x), width)
        source = _alias(x)
        target = _alias(result)

        def operation(step_size: StepSize) -> EagerCall:
            rows = torch.from_numpy(source[: step_size.rows])
            into = torch.from_numpy(target[: step_size.rows])
            return lambda: into.copy_(function(rows))

        self.operations.append(operation)
        return result

    def watch_indices(self, indices: Tensor, allowed: range) -> None:
        self._indices.append((indices.numpy(), allowed))

    def check_indices(self, rows: int) -> None:
        for indices, allowed in self._indices:
            check_range(indices[:rows], allowed)

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        match function, args:
            case Tensor.__getitem__, (source, Tensor() as rows):
                self.watch_indices(rows, range(len(source)))
                return self._copy(
                    source, self.activations.empty(len(rows), *source.shape[1:]), rows.data_ptr()
                )
            case Tensor.contiguous, (source,) if not source.is_contiguous():
                return self._copy(
                    source, self.activations.empty(*source.shape), self._each_row.ctypes.data
                )
        result = function(*args, **kwargs or {})
        if result is None or (
            function.__name__.endswith("_") and not function.__name__.endswith("__")
        ):
            raise _not_replayable(function)
        return _view_of(args[0], result, function) if isinstance(result, Tensor) else result

    def _copy(self, source: Tensor, target: Tensor, source_rows: int) -> Tensor:
        if (
            len(target) != self.max_rows
            or source.shape[1:] != target.shape[1:]
            or source.dtype != torch.float32
        ):
            raise NotImplementedError("only copies of a float32 row for each token can be replayed")
        if not (source[0].is_contiguous() and target[0].is_contiguous()):
            raise NotImplementedError("only copies of contiguous rows can be replayed")
        places = (
            source.data_ptr(),
            source_rows,
            source.stride(0),
            target.data_ptr(),
            target.stride(0),
        )
        width = target[0].numel()
        self.operations.append(
            lambda step_size: make_rowwise_call(
                copy_rows, CopyRowsArgs(step_size.rows, *places, width)
            )
        )
        return target


def check_range(indices: np.ndarray, allowed: range) -> None:
    """The kernels themselves would read whatever lies there."""
    values = indices.tolist()
    if not allowed.start <= min(values) <= max(values) < allowed.stop:
        raise IndexError(f"a token ID or a position is outside its table of {allowed.stop} rows")


def _alias(tensor: Tensor) -> np.ndarray:
    """Of a contiguous tensor's memory, which it does not keep from the pool."""
    memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    return np.frombuffer(memoryview(memory), tensor.numpy().dtype).reshape(tensor.shape)


def _view_of(base: Any, result: Tensor, function: Any) -> Tensor:
    if (
        not isinstance(base, Tensor)
        or result.untyped_storage().data_ptr() != base.untyped_storage().data_ptr()
    ):
        raise _not_replayable(function)
    return result


def _not_replayable(function: Any) -> NotImplementedError:
    return NotImplementedError(
        f"torch's {function.__name__} cannot be replayed between CPU kernels"
    )
