"""NCCL's collectives among the ranks of a worker. They join the caller's stream, so a CUDA graph can capture them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

_TYPE_NAMES = {
    torch.float32: "NCCL_FLOAT32",
    torch.float16: "NCCL_FLOAT16",
    torch.bfloat16: "NCCL_BFLOAT16",
}


class NcclGroup:
    """It has no deadline and no abort: if a rank stops, the whole worker is ended.

    No collective waits for a link, nor a link for a collective: each has its own communicator and stream. They share
    only `launching`, the device's lock, for as long as a launch takes.
    """

    def __init__(
        self,
        nccl: Any,
        communicator: Any,
        launching: AbstractContextManager[object],
        stream: Callable[[], int],
    ) -> None:
        self._nccl = nccl
        self._communicator = communicator
        self._launching = launching
        self._stream = stream

    def all_gather(self, part: Tensor, parts: Tensor) -> None:
        self._launch(self._communicator.allGather, part, parts, part.nbytes, self._nccl.NCCL_UINT8)

    def all_to_all(self, sent: Tensor, received: Tensor) -> None:
        """Exchanges a row with each rank.

        cupy has no ncclAlltoAll. A group of sends and receives is what that does, in one kernel.
        """
        row_bytes = sent.nbytes // len(sent)
        byte_type = self._nccl.NCCL_UINT8
        stream = self._stream()
        with self._launching:
            self._nccl.groupStart()
            try:
                for peer in range(len(sent)):
                    offset = peer * row_bytes
                    self._communicator.send(
                        sent.data_ptr() + offset, row_bytes, byte_type, peer, stream
                    )
                    self._communicator.recv(
                        received.data_ptr() + offset, row_bytes, byte_type, peer, stream
                    )
            finally:
                self._nccl.groupEnd()

    def all_reduce(self, tensor: Tensor) -> None:
        number_type = getattr(self._nccl, _TYPE_NAMES[tensor.dtype])
        self._launch(
            self._communicator.allReduce,
            tensor,
            tensor,
            tensor.numel(),
            number_type,
            self._nccl.NCCL_SUM,
        )

    def broadcast(self, tensor: Tensor) -> None:
        self._launch(
            self._communicator.broadcast, tensor, tensor, tensor.nbytes, self._nccl.NCCL_UINT8, 0
        )

    def launch_lock(self) -> AbstractContextManager[object]:
        return self._launching

    def _launch(
        self, collective: Callable[..., None], source: Tensor, target: Tensor, *arguments: int
    ) -> None:
        with self._launching:
            collective(source.data_ptr(), target.data_ptr(), *arguments, self._stream())
