"""The asyncio client."""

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
from baton.protobuf import json_of, kv_event_from_proto, response_from_proto
from baton.request import Request, RequestType
from baton.response import Response
from baton.v1 import baton_pb2 as pb


class AsyncClient(base.ClientBase):
    """`Client`'s methods as coroutines. Make it inside the event loop that uses it."""

    _grpc = grpc.aio

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        # The server may be gone, or the client closed already.
        with suppress(BatonError, TimeoutError, grpc.aio.UsageError):
            await self._call(
                "CloseClient", pb.CloseClientRequest(client_token=self._token), base.CLOSE_TIMEOUT_S
            )
        await self._channel.close()

    async def generate(
        self, request: Request, timeout: float | None = None
    ) -> AsyncIterator[Response]:
        with self._streaming("Generate", self._generate_call(request), timeout) as call:
            async for message in call:
                yield response_from_proto(message)

    async def run(
        self, requests: Iterable[Request], timeout: float | None = None
    ) -> dict[int, list[Response]]:
        run = base.PendingRun(await self.enqueue(requests), timeout)
        try:
            while run.unfinished:
                run.add(await self.await_responses(run.unfinished, timeout=run.seconds_left()))
        finally:
            with suppress(BatonError, TimeoutError):
                for global_id in run.unfinished:
                    await self.cancel(global_id)
                while run.unfinished and await self.await_responses(run.unfinished, timeout=0):
                    pass
        return run.responses

    async def enqueue(
        self, requests: Iterable[Request], worker: int | None = None, batch: bool = False
    ) -> list[int]:
        return list(
            (await self._call("Enqueue", self._enqueue_call(requests, worker, batch))).global_ids
        )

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
        return await self.enqueue(base.checked_for_generation(requests, global_ids), worker, batch)

    async def await_responses(
        self, global_ids: GlobalIds = None, timeout: float | None = None
    ) -> list[Response]:
        return await self._await(self._filter(global_ids), timeout)

    async def await_context_responses(
        self, timeout: float | None = None, worker: int | None = None
    ) -> list[Response]:
        return await self._await(
            self._filter(kind=RequestType.CONTEXT_ONLY, worker=worker), timeout
        )

    async def await_generation_responses(
        self, timeout: float | None = None, worker: int | None = None
    ) -> list[Response]:
        return await self._await(
            self._filter(kind=RequestType.GENERATION_ONLY, worker=worker), timeout
        )

    async def num_responses_ready(self, global_ids: GlobalIds = None) -> int:
        return (await self._call("NumResponsesReady", self._filter(global_ids))).count

    async def cancel(self, global_id: int) -> None:
        await self._call("Cancel", pb.CancelRequest(client_token=self._token, global_id=global_id))

    async def can_enqueue(self) -> bool:
        return (await self._call("CanEnqueue", pb.CanEnqueueRequest())).can_enqueue

    async def status(self) -> dict[str, Any]:
        return json_of(await self._call("GetCluster", pb.GetClusterRequest()))

    async def stats(self, iterations: int | None = None) -> dict[str, Any]:
        return json_of(await self._call("GetStats", pb.GetStatsRequest(iterations=iterations)))

    async def kv_events(
        self, worker: str | None = None, timeout: float | None = None
    ) -> AsyncIterator[KvEvent]:
        with self._streaming(
            "WatchKvEvents", pb.WatchKvEventsRequest(worker=worker), timeout
        ) as call:
            async for message in call:
                yield kv_event_from_proto(message)

    async def debug_tensors(self, worker: str) -> bytes:
        return (
            await self._call("GetDebugTensors", pb.GetDebugTensorsRequest(worker=worker))
        ).safetensors

    async def load_adapter(
        self, key: str | int, folder: str | os.PathLike[str], *, cache_salt: str = ""
    ) -> None:
        upload = await asyncio.to_thread(base.adapter_upload, key, folder, cache_salt)
        await self._call("LoadAdapter", upload, deadline_s=None)

    async def unload_adapter(self, name: str) -> None:
        await self._call("UnloadAdapter", pb.UnloadAdapterRequest(name=name))

    async def drain(self, worker: str | None = None) -> None:
        await self._call("Drain", base.drain_target(worker), deadline_s=None)

    async def resume(self, worker: str | None = None) -> None:
        await self._call("Resume", base.drain_target(worker))

    async def scale(
        self, *, context: int | None = None, generation: int | None = None, mixed: int | None = None
    ) -> dict[str, Any]:
        return json_of(
            await self._call(
                "Scale", base.worker_counts(context, generation, mixed), deadline_s=None
            )
        )

    async def _await(self, wanted: pb.ResponseFilter, timeout: float | None) -> list[Response]:
        call = pb.AwaitRequest(filter=wanted, timeout_seconds=timeout)
        return base.responses_of(await self._call("AwaitResponses", call, deadline_s=None))

    async def _call(
        self, method: str, message: object, deadline_s: float | None = CALL_TIMEOUT_S
    ) -> Any:
        with self._baton_errors():
            return await getattr(self._stub, method)(
                message, timeout=deadline_s, metadata=self._metadata
            )
