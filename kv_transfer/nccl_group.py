"""NCCL's collectives among the ranks of one worker, for tensor and pipeline parallelism.

They run on the caller's current stream, so a CUDA graph can capture them. No KV transfer uses them.
"""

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
    """The collectives among a worker's ranks on GPUs. It implements `ProcessGroup`.

    It has no deadline and no abort: if a rank stops, the whole worker is ended. No collective waits
    for a link, nor a link for a collective, since each has its own communicator and stream. They
    share only the device's launch lock, for as long as a launch takes.
    """

    def __init__(
        self,
        nccl: Any,
        communicator: Any,
        launch_lock: AbstractContextManager[object],
        get_stream_handle: Callable[[], int],
    ) -> None:
        self._nccl = nccl
        self._communicator = communicator
        self._launch_lock = launch_lock
        self._get_stream_handle = get_stream_handle

    def all_gather(self, part: Tensor, parts: Tensor) -> None:
        self._launch(self._communicator.allGather, part, parts, part.nbytes, self._nccl.NCCL_UINT8)

    def all_to_all(self, sent: Tensor, received: Tensor) -> None:
        """Exchanges a row with each rank.

        cupy has no ncclAlltoAll. Grouped sends and receives do the same thing, in one kernel.
        """
        row_bytes = sent.nbytes // len(sent)
        byte_type = self._nccl.NCCL_UINT8
        stream = self._get_stream_handle()
        with self._launch_lock:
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
        all_reduce = self._communicator.allReduce
        self._launch(all_reduce, tensor, tensor, tensor.numel(), number_type, self._nccl.NCCL_SUM)

    def broadcast(self, tensor: Tensor) -> None:
        root = 0
        broadcast = self._communicator.broadcast
        self._launch(broadcast, tensor, tensor, tensor.nbytes, self._nccl.NCCL_UINT8, root)

    def launch_lock(self) -> AbstractContextManager[object]:
        return self._launch_lock

    def _launch(
        self, collective: Callable[..., None], source: Tensor, target: Tensor, *arguments: int
    ) -> None:
        """Launches a collective. `arguments` are NCCL's, between the pointers and the stream."""
        with self._launch_lock:
            collective(source.data_ptr(), target.data_ptr(), *arguments, self._get_stream_handle())
