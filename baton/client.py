"""`Client`, the blocking gRPC client. async_client.py has the same methods for asyncio."""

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
    """A blocking client of a cluster's gRPC port. Use it in a `with` block, or call `close`.

    `generate` runs one request and `run` runs a list. For more control, call `enqueue` and then
    `await_responses`. A client sees only its own responses, and threads may share it. Timeouts are
    in seconds.
    """

    _grpc = grpc

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels this client's running requests, drops its responses and closes the channel."""
        message = pb.CloseClientRequest(client_token=self._token)
        # The server may be gone, or the client may be closed already.
        with suppress(BatonError, TimeoutError, ValueError):
            self._call("CloseClient", message, base.CLOSE_TIMEOUT_S)
        self._channel.close()

    def generate(self, request: Request, timeout: float | None = None) -> Iterator[Response]:
        """Runs one request and yields its responses. Raises a BatonError if the request fails.

        Leaving the loop early cancels the request. So does the timeout, which raises TimeoutError.
        """
        message = self._build_generate_message(request)
        with self._open_stream("Generate", message, timeout) as stream:
            yield from map(response_from_proto, stream)

    def run(
        self, requests: Iterable[Request], timeout: float | None = None
    ) -> dict[int, list[Response]]:
        """Runs requests to their end, and returns each one's responses by global ID, in order.

        An error or a timeout cancels the unfinished requests, and raises.
        """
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
        """Starts all the requests or none, and returns their global IDs.

        Collect the responses with `await_responses`. `worker` picks where the requests start, by
        index among the phase's own workers followed by the mixed ones. With `batch`, the router
        picks one worker for them all.
        """
        message = self._build_enqueue_message(requests, worker, batch)
        return list(self._call("Enqueue", message).global_ids)

    def enqueue_context(
        self, requests: Iterable[Request], worker: int | None = None, batch: bool = False
    ) -> list[int]:
        """Starts only the context (prefill) phase of the requests. See `enqueue`."""
        return self.enqueue(base.as_context_only(requests), worker, batch)

    def enqueue_generation(
        self,
        requests: Sequence[Request],
        global_ids: Sequence[int] | None = None,
        worker: int | None = None,
        batch: bool = False,
    ) -> list[int]:
        """Starts the generation (decode) phase of requests made by `Request.for_generation`.

        `global_ids`, if given, must be those of the context requests. See also `enqueue`.
        """
        base.check_generation_requests(requests, global_ids)
        return self.enqueue(requests, worker, batch)

    def await_responses(
        self, global_ids: GlobalIds = None, timeout: float | None = None
    ) -> list[Response]:
        """Waits for responses to one request, several or any, and takes those that are ready.

        The list is empty if none came in time, or if no such request is running.
        """
        return self._await_matching(self._build_filter(global_ids), timeout)

    def await_context_responses(
        self, timeout: float | None = None, worker: int | None = None
    ) -> list[Response]:
        """Like `await_responses`, for the context-only requests of one worker or of all."""
        response_filter = self._build_filter(kind=RequestType.CONTEXT_ONLY, worker=worker)
        return self._await_matching(response_filter, timeout)

    def await_generation_responses(
        self, timeout: float | None = None, worker: int | None = None
    ) -> list[Response]:
        """Like `await_responses`, for the generation-only requests of one worker or of all."""
        response_filter = self._build_filter(kind=RequestType.GENERATION_ONLY, worker=worker)
        return self._await_matching(response_filter, timeout)

    def num_responses_ready(self, global_ids: GlobalIds = None) -> int:
        """Counts the responses that are ready, without taking them."""
        return self._call("NumResponsesReady", self._build_filter(global_ids)).count

    def cancel(self, global_id: int) -> None:
        """Cancels one of this client's requests.

        A running phase ends with a `cancelled` result. Between the phases, the held KV is released.
        """
        self._call("Cancel", pb.CancelRequest(client_token=self._token, global_id=global_id))

    def can_enqueue(self) -> bool:
        """Returns whether the cluster would admit a request now."""
        return self._call("CanEnqueue", pb.CanEnqueueRequest()).can_enqueue

    def status(self) -> dict[str, Any]:
        """Returns the state of the cluster and its workers, as `GET /v1/cluster` does."""
        return proto_to_json(self._call("GetCluster", pb.GetClusterRequest()))

    def stats(self, iterations: int | None = None) -> dict[str, Any]:
        """Returns each worker's latest steps and the requests in flight, like `GET /v1/stats`."""
        return proto_to_json(self._call("GetStats", pb.GetStatsRequest(iterations=iterations)))

    def kv_events(
        self, worker: str | None = None, timeout: float | None = None
    ) -> Iterator[KvEvent]:
        """Yields the blocks that one worker, or every worker, has cached, and then each change."""
        message = pb.WatchKvEventsRequest(worker=worker)
        with self._open_stream("WatchKvEvents", message, timeout) as stream:
            yield from map(kv_event_from_proto, stream)

    def debug_tensors(self, worker: str) -> bytes:
        """Returns a safetensors file of what `debug_config` names, from a worker's last steps."""
        return self._call("GetDebugTensors", pb.GetDebugTensorsRequest(worker=worker)).safetensors

    def load_adapter(
        self, key: str | int, folder: str | os.PathLike[str], *, cache_salt: str = ""
    ) -> None:
        """Uploads a PEFT folder from this machine.

        A string `key` is a name for all requests. An integer is a task ID, which only requests with
        this `cache_salt` can use.
        """
        upload = base.build_adapter_upload(key, folder, cache_salt)
        self._call("LoadAdapter", upload, deadline_s=None)

    def unload_adapter(self, name: str) -> None:
        """Removes a named adapter. Requests that have begun with it still finish."""
        self._call("UnloadAdapter", pb.UnloadAdapterRequest(name=name))

    def drain(self, worker: str | None = None) -> None:
        """Drains one worker or, with no name, the whole cluster.

        It returns once the worker's requests have moved away, or the cluster's have ended.
        """
        self._call("Drain", base.build_drain_target(worker), deadline_s=None)

    def resume(self, worker: str | None = None) -> None:
        """Undoes `drain`."""
        self._call("Resume", base.build_drain_target(worker))

    def scale(
        self, *, context: int | None = None, generation: int | None = None, mixed: int | None = None
    ) -> dict[str, Any]:
        """Sets the number of workers in each role that is given, and then returns `status()`."""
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
