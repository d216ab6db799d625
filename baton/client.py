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
from baton.protobuf import kv_event_from_proto, proto_to_json, response_from_proto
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
        message = pb.CloseClientRequest(client_token=self._token)
        # The server may be gone, or the client may be closed already.
        with suppress(BatonError, TimeoutError, ValueError):
            self._call("CloseClient", message, base.CLOSE_TIMEOUT_S)
        self._channel.close()

    def generate(self, request: Request, timeout: float | None = None) -> Iterator[Response]:
        """Yields the request's results, and raises if it fails. Leaving the loop early cancels it."""
        message = self._build_generate_message(request)
        with self._open_stream("Generate", message, timeout) as stream:
            yield from map(response_from_proto, stream)

    def run(
        self, requests: Iterable[Request], timeout: float | None = None
    ) -> dict[int, list[Response]]:
        """Each request's responses by global ID, in the requests' order. An error or a timeout cancels the rest."""
        pending = base.PendingRun(self.enqueue(requests), timeout)
        try:
            while pending.unfinished:
                seconds_left = pending.seconds_left()
                pending.add(self.await_responses(pending.unfinished, timeout=seconds_left))
        finally:
            with suppress(BatonError, TimeoutError):
                for global_id in pending.unfinished:
                    self.cancel(global_id)
                # The cancelled requests' responses are dropped, so that no later call gets them.
                while pending.unfinished and self.await_responses(pending.unfinished, timeout=0):
                    pass
        return pending.responses

    def enqueue(
        self, requests: Iterable[Request], worker: int | None = None, batch: bool = False
    ) -> list[int]:
        """Starts all the requests or none, and gives their global IDs. `batch` keeps them on one worker."""
        message = self._build_enqueue_message(requests, worker, batch)
        return list(self._call("Enqueue", message).global_ids)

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
        base.check_generation_requests(requests, global_ids)
        return self.enqueue(requests, worker, batch)

    def await_responses(
        self, global_ids: GlobalIds = None, timeout: float | None = None
    ) -> list[Response]:
        """Takes the responses of one request, several or any. Empty if none came in time, or none can come."""
        return self._await_matching(self._build_filter(global_ids), timeout)

    def await_context_responses(
        self, timeout: float | None = None, worker: int | None = None
    ) -> list[Response]:
        response_filter = self._build_filter(kind=RequestType.CONTEXT_ONLY, worker=worker)
        return self._await_matching(response_filter, timeout)

    def await_generation_responses(
        self, timeout: float | None = None, worker: int | None = None
    ) -> list[Response]:
        response_filter = self._build_filter(kind=RequestType.GENERATION_ONLY, worker=worker)
        return self._await_matching(response_filter, timeout)

    def num_responses_ready(self, global_ids: GlobalIds = None) -> int:
        return self._call("NumResponsesReady", self._build_filter(global_ids)).count

    def cancel(self, global_id: int) -> None:
        """A running phase ends with a `cancelled` result. Between the phases, the held KV is released."""
        self._call("Cancel", pb.CancelRequest(client_token=self._token, global_id=global_id))

    def can_enqueue(self) -> bool:
        return self._call("CanEnqueue", pb.CanEnqueueRequest()).can_enqueue

    def status(self) -> dict[str, Any]:
        """The same as `GET /v1/cluster`."""
        return proto_to_json(self._call("GetCluster", pb.GetClusterRequest()))

    def stats(self, iterations: int | None = None) -> dict[str, Any]:
        """The same as `GET /v1/stats`: each worker's latest `iterations`, and the requests in flight."""
        return proto_to_json(self._call("GetStats", pb.GetStatsRequest(iterations=iterations)))

    def kv_events(
        self, worker: str | None = None, timeout: float | None = None
    ) -> Iterator[KvEvent]:
        """Yields what a worker, or every worker, has cached, and then each change."""
        message = pb.WatchKvEventsRequest(worker=worker)
        with self._open_stream("WatchKvEvents", message, timeout) as stream:
            yield from map(kv_event_from_proto, stream)

    def debug_tensors(self, worker: str) -> bytes:
        """A safetensors file of what `debug_config` names, from the worker's latest steps."""
        return self._call("GetDebugTensors", pb.GetDebugTensorsRequest(worker=worker)).safetensors

    def load_adapter(
        self, key: str | int, folder: str | os.PathLike[str], *, cache_salt: str = ""
    ) -> None:
        """Uploads a PEFT folder of this machine under a name, or under a task ID for requests with this salt."""
        upload = base.build_adapter_upload(key, folder, cache_salt)
        self._call("LoadAdapter", upload, deadline_s=None)

    def unload_adapter(self, name: str) -> None:
        """Requests that have begun with it still finish."""
        self._call("UnloadAdapter", pb.UnloadAdapterRequest(name=name))

    def drain(self, worker: str | None = None) -> None:
        """Returns once a worker's requests have moved away or, with no name, the whole cluster's have ended."""
        self._call("Drain", base.build_drain_target(worker), deadline_s=None)

    def resume(self, worker: str | None = None) -> None:
        """Undoes `drain`."""
        self._call("Resume", base.build_drain_target(worker))

    def scale(
        self, *, context: int | None = None, generation: int | None = None, mixed: int | None = None
    ) -> dict[str, Any]:
        """Gives `status` once each role that is named has so many workers."""
        counts = base.build_worker_counts(context, generation, mixed)
        return proto_to_json(self._call("Scale", counts, deadline_s=None))

    def _await_matching(
        self, response_filter: pb.ResponseFilter, timeout: float | None
    ) -> list[Response]:
        message = pb.AwaitRequest(filter=response_filter, timeout_seconds=timeout)
        reply = self._call("AwaitResponses", message, deadline_s=None)
        return [response_from_proto(response) for response in reply.responses]

    def _call(self, method: str, message: object, deadline_s: float | None = CALL_TIMEOUT_S) -> Any:
        with self._baton_errors():
            return getattr(self._stub, method)(message, timeout=deadline_s, metadata=self._metadata)
