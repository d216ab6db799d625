"""Fetches from a worker the debug tensors that its `debug_config` names."""

import asyncio
from collections.abc import Callable

from baton.config import ClusterConfig
from baton.errors import InvalidRequestError, UnavailableError
from baton.messages import SendDebugTensors, WorkerCommand
from orchestrator.dispatch.routing.worker_record import WorkerRecord


class DebugTensorFetcher:
    """Asks workers for their debug tensors, and waits for the replies.

    Use it on the event loop only. Callers who ask one worker at the same time share one reply.
    """

    def __init__(
        self, config: ClusterConfig, send: Callable[[str, list[WorkerCommand]], None]
    ) -> None:
        self.enabled = {
            name: worker.debug_config is not None for name, _, worker in config.workers()
        }
        self._send = send
        self._pending: dict[str, asyncio.Future[bytes | None]] = {}

    async def fetch(self, worker: WorkerRecord) -> bytes:
        """Returns the worker's recorded tensors, as a safetensors file."""
        name = worker.name
        if not self.enabled[name]:
            raise InvalidRequestError(
                f"{name} keeps no tensors: start it with debug_config.debug_tensor_names"
            )
        if not worker.is_alive:
            raise UnavailableError(f"{name} is {worker.state}")
        if name not in self._pending:
            self._pending[name] = asyncio.get_running_loop().create_future()
            self._send(name, [SendDebugTensors()])
        tensors = await asyncio.shield(self._pending[name])
        if tensors is None:
            raise UnavailableError(f"{name} ended before it had sent its tensors")
        return tensors

    def on_reply(self, worker_name: str, tensors: bytes | None) -> None:
        """Passes a worker's reply to any waiting callers. None means that the worker has gone."""
        if future := self._pending.pop(worker_name, None):
            future.set_result(tensors)
