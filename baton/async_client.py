"""`AsyncClient`, the asyncio gRPC client. It mirrors client.py, method for method."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import suppress
from typing import Any, Self

import grpc

from baton import client_base as base
from baton.client_base import CALL_TIMEOUT_S, GlobalIds
from baton.errors import BatonError
from baton.kv_events import KvEvent
from baton.protobuf import kv_event_from_proto, proto_to_json, response_from_proto
from baton.request import Request, RequestType
from baton.response import Response
from baton.v1 import baton_pb2 as pb


class AsyncClient(base.ClientBase):
    """An asyncio client of a cluster's gRPC port. Create it inside the event loop that uses it.

    It has the methods of `Client`, which documents them. `generate` and `kv_events` are async
    generators here, and the others are coroutines. Use it in an `async with` block, or await
    `close`.
    """

    _grpc = grpc.aio

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        message = pb.CloseClientRequest(client_token=self._token)
        # The server may be gone, or the client may be closed already.
        with suppress(BatonError, TimeoutError, grpc.aio.UsageError):
            await self._call("CloseClient", message, base.CLOSE_TIMEOUT_S)
        await self._channel.close()

    async def generate(
        self, request: Request, timeout: float | None = None
    ) -> AsyncIterator[Response]:
        message = self._build_generate_message(request)
        with self._open_stream("Generate", message, timeout) as stream:
            async for response in stream:
                yield response_from_proto(response)

    async def run(
        self, requests: Iterable[Request], timeout: float | None = None
    ) -> dict[int, list[Response]]:
        pending = base.PendingRun(await self.enqueue(requests), timeout)
        try:
            while pending.unfinished:
                seconds_left = pending.seconds_left()
                pending.add(await self.await_responses(pending.unfinished, timeout=seconds_left))
        finally:
            with suppress(BatonError, TimeoutError):
                for global_id in pending.unfinished:
                    await self.cancel(global_id)
                # The cancelled requests' responses are dropped, so that no later call gets them.
                while pending.unfinished and await self.await_responses(
                    pending.unfinished, timeout=0
                ):
                    pass
        return pending.responses

    async def enqueue(
        self, requests: Iterable[Request], worker: int | None = None, batch: bool = False
    ) -> list[int]:
        message = self._build_enqueue_message(requests, worker, batch)
        reply = await self._call("Enqueue", message)
        return list(reply.global_ids)

    async def enqueue_context(
        self, requests: Iterable[Request], worker: int | None = None, batch: bool = False
    ) -> list[int]:
        return await self.enqueue(base.as_context_only(requests), worker, batch)

    async def enqueue_generation(
        self,
        requests: Sequence[Request],
        global_ids: Sequence[int] | None = None,
        worker: int | None = None,
        batch: bool = False,
    ) -> list[int]:
        base.check_generation_requests(requests, global_ids)
        return await self.enqueue(requests, worker, batch)

    async def await_responses(
        self, global_ids: GlobalIds = None, timeout: float | None = None
    ) -> list[Response]:
        return await self._await_matching(self._build_filter(global_ids), timeout)

    async def await_context_responses(
        self, timeout: float | None = None, worker: int | None = None
    ) -> list[Response]:
        response_filter = self._build_filter(kind=RequestType.CONTEXT_ONLY, worker=worker)
        return await self._await_matching(response_filter, timeout)

    async def await_generation_responses(
        self, timeout: float | None = None, worker: int | None = None
    ) -> list[Response]:
        response_filter = self._build_filter(kind=RequestType.GENERATION_ONLY, worker=worker)
        return await self._await_matching(response_filter, timeout)

    async def num_responses_ready(self, global_ids: GlobalIds = None) -> int:
        reply = await self._call("NumResponsesReady", self._build_filter(global_ids))
        return reply.count

    async def cancel(self, global_id: int) -> None:
        await self._call("Cancel", pb.CancelRequest(client_token=self._token, global_id=global_id))

    async def can_enqueue(self) -> bool:
        reply = await self._call("CanEnqueue", pb.CanEnqueueRequest())
        return reply.can_enqueue

    async def status(self) -> dict[str, Any]:
        return proto_to_json(await self._call("GetCluster", pb.GetClusterRequest()))

    async def stats(self, iterations: int | None = None) -> dict[str, Any]:
        return proto_to_json(
            await self._call("GetStats", pb.GetStatsRequest(iterations=iterations))
        )

    async def kv_events(
        self, worker: str | None = None, timeout: float | None = None
    ) -> AsyncIterator[KvEvent]:
        message = pb.WatchKvEventsRequest(worker=worker)
        with self._open_stream("WatchKvEvents", message, timeout) as stream:
            async for event in stream:
                yield kv_event_from_proto(event)

    async def debug_tensors(self, worker: str) -> bytes:
        reply = await self._call("GetDebugTensors", pb.GetDebugTensorsRequest(worker=worker))
        return reply.safetensors

    async def load_adapter(
        self, key: str | int, folder: str | os.PathLike[str], *, cache_salt: str = ""
    ) -> None:
        upload = await asyncio.to_thread(base.build_adapter_upload, key, folder, cache_salt)
        await self._call("LoadAdapter", upload, deadline_s=None)

    async def unload_adapter(self, name: str) -> None:
        await self._call("UnloadAdapter", pb.UnloadAdapterRequest(name=name))

    async def drain(self, worker: str | None = None) -> None:
        await self._call("Drain", base.build_drain_target(worker), deadline_s=None)

    async def resume(self, worker: str | None = None) -> None:
        await self._call("Resume", base.build_drain_target(worker))

    async def scale(
        self, *, context: int | None = None, generation: int | None = None, mixed: int | None = None
    ) -> dict[str, Any]:
        counts = base.build_worker_counts(context, generation, mixed)
        return proto_to_json(await self._call("Scale", counts, deadline_s=None))

    async def _await_matching(
        self, response_filter: pb.ResponseFilter, timeout: float | None
    ) -> list[Response]:
        message = pb.AwaitRequest(filter=response_filter, timeout_seconds=timeout)
        reply = await self._call("AwaitResponses", message, deadline_s=None)
        return [response_from_proto(response) for response in reply.responses]

    async def _call(
        self, method: str, message: object, deadline_s: float | None = CALL_TIMEOUT_S
    ) -> Any:
        with self._baton_errors():
            return await getattr(self._stub, method)(
                message, timeout=deadline_s, metadata=self._metadata
            )
