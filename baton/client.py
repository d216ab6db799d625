"""The blocking client."""

import os
from collections.abc import Iterable, Iterator, Sequence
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


class Client(base.ClientBase):
    """Talks to a cluster's gRPC port. It sees only its own responses, and threads may share it. Times are seconds."""

    _grpc = grpc

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels whatever this client still has running."""
        # The server may be gone, or the client closed already.
        with suppress(BatonError, TimeoutError, ValueError):
            self._call(
                "CloseClient", pb.CloseClientRequest(client_token=self._token), base.CLOSE_TIMEOUT_S
            )
        self._channel.close()

    def generate(self, request: Request, timeout: float | None = None) -> Iterator[Response]:
        """Yields the request's results, and raises if it fails. Leaving the loop early cancels it."""
        with self._streaming("Generate", self._generate_call(request), timeout) as call:
            yield from map(response_from_proto, call)

    def run(
        self, requests: Iterable[Request], timeout: float | None = None
    ) -> dict[int, list[Response]]:
        """Each request's responses by global ID, in the requests' order. An error or a timeout cancels the rest."""
        run = base.PendingRun(self.enqueue(requests), timeout)
        try:
            while run.unfinished:
                run.add(self.await_responses(run.unfinished, timeout=run.seconds_left()))
        finally:
            with suppress(BatonError, TimeoutError):
                for global_id in run.unfinished:
                    self.cancel(global_id)
                while run.unfinished and self.await_responses(run.unfinished, timeout=0):
                    pass
        return run.responses

    def enqueue(
        self, requests: Iterable[Request], worker: int | None = None, batch: bool = False
    ) -> list[int]:
        """Starts all the requests or none, and gives their global IDs. `batch` keeps them on one worker."""
        return list(self._call("Enqueue", self._enqueue_call(requests, worker, batch)).global_ids)

    def enqueue_context(
        self, requests: Iterable[Request], worker: int | None = None, batch: bool = False
    ) -> list[int]:
        """Starts the context phase alone."""
        return self.enqueue(base.as_context_only(requests), worker, batch)

    def enqueue_generation(
        self,
        requests: Sequence[Request],
        global_ids: Sequence[int] | None = None,
        worker: int | None = None,
        batch: bool = False,
    ) -> list[int]:
        """Starts the generation phase of requests made by `Request.for_generation`."""
        return self.enqueue(base.checked_for_generation(requests, global_ids), worker, batch)

    def await_responses(
        self, global_ids: GlobalIds = None, timeout: float | None = None
    ) -> list[Response]:
        """Takes the responses of one request, several or any. Empty if none came in time, or none can come."""
        return self._await(self._filter(global_ids), timeout)

    def await_context_responses(
        self, timeout: float | None = None, worker: int | None = None
    ) -> list[Response]:
        return self._await(self._filter(kind=RequestType.CONTEXT_ONLY, worker=worker), timeout)

    def await_generation_responses(
        self, timeout: float | None = None, worker: int | None = None
    ) -> list[Response]:
        return self._await(self._filter(kind=RequestType.GENERATION_ONLY, worker=worker), timeout)

    def num_responses_ready(self, global_ids: GlobalIds = None) -> int:
        return self._call("NumResponsesReady", self._filter(global_ids)).count

    def cancel(self, global_id: int) -> None:
        """A running phase ends with a `cancelled` result. Between the phases, the held KV is released."""
        self._call("Cancel", pb.CancelRequest(client_token=self._token, global_id=global_id))

    def can_enqueue(self) -> bool:
        return self._call("CanEnqueue", pb.CanEnqueueRequest()).can_enqueue

    def status(self) -> dict[str, Any]:
        """The same as `GET /v1/cluster`."""
        return json_of(self._call("GetCluster", pb.GetClusterRequest()))

    def stats(self, iterations: int | None = None) -> dict[str, Any]:
        """The same as `GET /v1/stats`: each worker's latest `iterations`, and the requests in flight."""
        return json_of(self._call("GetStats", pb.GetStatsRequest(iterations=iterations)))

    def kv_events(
        self, worker: str | None = None, timeout: float | None = None
    ) -> Iterator[KvEvent]:
        """Yields what a worker, or every worker, has cached, and then each change."""
        with self._streaming(
            "WatchKvEvents", pb.WatchKvEventsRequest(worker=worker), timeout
        ) as call:
            yield from map(kv_event_from_proto, call)

    def debug_tensors(self, worker: str) -> bytes:
        """A safetensors file of what `debug_config` names, from the worker's latest steps."""
        return self._call("GetDebugTensors", pb.GetDebugTensorsRequest(worker=worker)).safetensors

    def load_adapter(
        self, key: str | int, folder: str | os.PathLike[str], *, cache_salt: str = ""
    ) -> None:
        """Uploads a PEFT folder of this machine under a name, or under a task ID for requests with this salt."""
        self._call("LoadAdapter", base.adapter_upload(key, folder, cache_salt), deadline_s=None)

    def unload_adapter(self, name: str) -> None:
        """Requests that have begun with it still finish."""
        self._call("UnloadAdapter", pb.UnloadAdapterRequest(name=name))

    def drain(self, worker: str | None = None) -> None:
        """Returns once a worker's requests have moved away or, with no name, the whole cluster's have ended."""
        self._call("Drain", base.drain_target(worker), deadline_s=None)

    def resume(self, worker: str | None = None) -> None:
        """Undoes `drain`."""
        self._call("Resume", base.drain_target(worker))

    def scale(
        self, *, context: int | None = None, generation: int | None = None, mixed: int | None = None
    ) -> dict[str, Any]:
        """Gives `status` once each role that is named has so many workers."""
        return json_of(
            self._call("Scale", base.worker_counts(context, generation, mixed), deadline_s=None)
        )

    def _await(self, wanted: pb.ResponseFilter, timeout: float | None) -> list[Response]:
        call = pb.AwaitRequest(filter=wanted, timeout_seconds=timeout)
        return base.responses_of(self._call("AwaitResponses", call, deadline_s=None))

    def _call(self, method: str, message: object, deadline_s: float | None = CALL_TIMEOUT_S) -> Any:
        with self._baton_errors():
            return getattr(self._stub, method)(message, timeout=deadline_s, metadata=self._metadata)
