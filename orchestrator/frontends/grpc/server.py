"""The gRPC server: the `baton.v1` service, with the standard health and reflection services.

`_BatonServicer` has a method for each RPC, which converts its messages and calls the `Service`.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from typing import Any

import grpc
from grpc.aio import ServicerContext
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from baton import protobuf
from baton.config import Role
from baton.errors import (
    AccessError,
    BatonError,
    InvalidRequestError,
    OverloadedError,
    UnavailableError,
)
from baton.response import Response, get_error_factory
from baton.v1 import baton_pb2 as pb
from baton.v1 import baton_pb2_grpc
from orchestrator.frontends import limits
from orchestrator.frontends.access import AccessPolicy
from orchestrator.frontends.bug_log import report_bug
from orchestrator.frontends.grpc.adapter_uploads import AdapterUploads
from orchestrator.frontends.grpc.client_mailboxes import ClientMailboxes, require_mailbox_capacity
from orchestrator.frontends.limits import CallBudget, SizeReporter
from orchestrator.frontends.openai import serving
from orchestrator.service.mailbox import Mailbox, ResponseFilter
from orchestrator.service.service import Service, trace_parent
from orchestrator.utils.addresses import join_address
from orchestrator.utils.thread_pools import (
    REQUEST_OVERHEAD_BYTES,
    SMALL_BYTES,
    map_in_pool,
    run_in_monitoring_pool,
)

CLIENT_TOKEN_LENGTHS = range(22, 129)  # 22 characters of base64 hold 128 bits
# A random client token almost always has more distinct characters, and a placeholder has fewer.
_MIN_DISTINCT_TOKEN_CHARS = 6
MAX_FILTER_IDS = 65536
_SERVICE_NAME = pb.DESCRIPTOR.services_by_name["Baton"].full_name
_HOUSEKEEPING_INTERVAL_S = 0.25
_SHUTDOWN_WAIT_S = 0.25
_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or a second server would share the port silently
    ("grpc.max_receive_message_length", protobuf.MAX_REQUEST_BYTES),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),
]


class GrpcServer:
    """The server on the gRPC port. The constructor binds the port, or raises OSError."""

    def __init__(self, service: Service, host: str, port: int, access: AccessPolicy) -> None:
        self._service = service
        self._clients = ClientMailboxes(on_closed=service.cancel_all)
        self._budget = CallBudget()
        self._health = health.aio.HealthServicer()
        self._server = grpc.aio.server(
            options=[
                *_OPTIONS,
                ("grpc.max_allowed_incoming_connections", limits.max_connections()),
            ],
            interceptors=[_AuthInterceptor(access)],
        )
        servicer = _BatonServicer(service, self._clients, self._budget, access)
        baton_pb2_grpc.add_BatonServicer_to_server(servicer, self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection(
            [_SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server
        )
        address = join_address(host, port)
        try:
            if access.tls:
                credentials = grpc.ssl_server_credentials(
                    [(access.tls.private_key, access.tls.certificate_chain)]
                )
                self.port: int = self._server.add_secure_port(address, credentials)
            else:
                self.port = self._server.add_insecure_port(address)
        except RuntimeError as error:
            raise OSError(str(error)) from error

    @property
    def has_pending_responses(self) -> bool:
        """Whether a request's call is still open, or a client has responses left to collect."""
        return self._budget.num_open_calls > 0 or self._clients.uncollected_bytes > 0

    async def start(self) -> None:
        self._housekeeping_task = asyncio.create_task(self._run_housekeeping())
        await self._server.start()

    async def stop(self) -> None:
        self._housekeeping_task.cancel()
        await self._server.stop(_SHUTDOWN_WAIT_S)

    async def _run_housekeeping(self) -> None:
        """Keeps the health status current, and closes clients that are idle or over a limit."""
        statuses = health_pb2.HealthCheckResponse
        published_status = None
        while True:
            status = statuses.SERVING if self._service.can_serve() else statuses.NOT_SERVING
            if status != published_status:
                published_status = status
                for name in ("", _SERVICE_NAME):
                    await self._health.set(name, status)
            self._clients.close_idle()
            self._clients.enforce_limits()
            await asyncio.sleep(_HOUSEKEEPING_INTERVAL_S)


class _AuthInterceptor(grpc.aio.ServerInterceptor):
    """The access check, made before a call's message is read. Health checks are exempt."""

    def __init__(self, access: AccessPolicy) -> None:
        self._access = access

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], call: Any
    ) -> Any:
        try:
            if not call.method.startswith(f"/{health.SERVICE_NAME}/"):
                self._access.require_grpc_caller(dict(call.invocation_metadata or ()))
        except AccessError as error:
            message = str(error)

            async def refuse(messages: object, context: ServicerContext) -> None:
                await context.abort(protobuf.STATUS_CODES[AccessError], message)

            return grpc.stream_stream_rpc_method_handler(refuse)
        return await continuation(call)


class _BatonServicer:
    """The RPCs of the `Baton` service, which proto/baton/v1/baton.proto defines."""

    def __init__(
        self, service: Service, clients: ClientMailboxes, budget: CallBudget, access: AccessPolicy
    ) -> None:
        self._service = service
        self._clients = clients
        self._budget = budget
        self._access = access
        self._uploads = AdapterUploads(service, access)

    async def Generate(self, call: pb.Request, context: ServicerContext) -> None:
        token = _read_metadata(context).get(protobuf.CLIENT_TOKEN_HEADER)
        async with _errors_as_status(context):
            client_call = self._open_client_call(token) if token else nullcontext()
            with client_call, self._budget.open_call() as report_size:
                await self._stream_responses(call, token, report_size, context)

    async def Enqueue(self, call: pb.EnqueueRequest, context: ServicerContext) -> pb.EnqueueReply:
        _read_metadata(context)
        async with _errors_as_status(context):
            with (
                self._open_client_call(call.client_token) as mailbox,
                self._budget.open_call() as report_size,
            ):
                # Too many requests are refused here, before the cost of converting them.
                max_queue_size = self._service.max_queue_size
                if len(call.requests) > max_queue_size:
                    raise InvalidRequestError(
                        f"the call has {len(call.requests)} requests, "
                        f"and max_queue_size is {max_queue_size}"
                    )
                require_mailbox_capacity(mailbox)
                global_ids = await self._enqueue(
                    call.requests,
                    mailbox=mailbox,
                    client_token=call.client_token,
                    report_size=report_size,
                    worker=call.worker if call.HasField("worker") else None,
                    batch=call.batch,
                )
                return pb.EnqueueReply(global_ids=global_ids)

    async def AwaitResponses(
        self, call: pb.AwaitRequest, context: ServicerContext
    ) -> pb.AwaitReply:
        async with _errors_as_status(context):
            timeout_s = call.timeout_seconds if call.HasField("timeout_seconds") else None
            if timeout_s is not None and not 0 <= timeout_s < math.inf:
                raise InvalidRequestError(
                    f"the timeout must be a finite number of seconds, not {timeout_s}"
                )
            with self._open_client_call(call.filter.client_token) as mailbox:
                response_filter = _filter_from_proto(call.filter, self._service.max_queue_size)
                responses = await mailbox.take(response_filter, timeout_s)
                return pb.AwaitReply(responses=map(protobuf.response_to_proto, responses))

    async def NumResponsesReady(
        self, call: pb.ResponseFilter, context: ServicerContext
    ) -> pb.NumResponsesReadyReply:
        async with _errors_as_status(context):
            with self._open_client_call(call.client_token) as mailbox:
                response_filter = _filter_from_proto(call, self._service.max_queue_size)
                return pb.NumResponsesReadyReply(count=mailbox.count(response_filter))

    async def Cancel(self, call: pb.CancelRequest, context: ServicerContext) -> pb.CancelReply:
        async with _errors_as_status(context):
            with self._open_client_call(call.client_token):
                self._service.cancel(call.global_id, call.client_token)
                return pb.CancelReply()

    async def CloseClient(
        self, call: pb.CloseClientRequest, context: ServicerContext
    ) -> pb.CloseClientReply:
        self._clients.close(call.client_token)
        return pb.CloseClientReply()

    async def CanEnqueue(
        self, call: pb.CanEnqueueRequest, context: ServicerContext
    ) -> pb.CanEnqueueReply:
        return pb.CanEnqueueReply(can_enqueue=self._service.can_enqueue())

    async def CallOpenAi(self, call: pb.OpenAiCall, context: ServicerContext) -> pb.OpenAiReply:
        _read_metadata(context)
        async with _errors_as_status(context):
            with self._budget.open_call() as report_size:
                body = call.body  # protobuf copies the bytes at each access
                report_size(len(body))
                status_code, response_body = await serving.serve_call(
                    self._service, call.url, body, report_size
                )
                return pb.OpenAiReply(status_code=status_code, body=response_body)

    async def GetCluster(
        self, call: pb.GetClusterRequest, context: ServicerContext
    ) -> pb.ClusterStatus:
        return pb.ClusterStatus(**self._service.status())

    async def GetStats(self, call: pb.GetStatsRequest, context: ServicerContext) -> pb.Stats:
        async with _errors_as_status(context):
            iterations = call.iterations if call.HasField("iterations") else None
            stats = await self._service.monitor.stats(iterations)
            return await run_in_monitoring_pool(lambda: pb.Stats(**stats))

    async def WatchKvEvents(self, call: pb.WatchKvEventsRequest, context: ServicerContext) -> None:
        async with _errors_as_status(context):
            self._access.require_administration()
            with self._service.monitor.kv_events(call.worker) as reader:
                while True:
                    await context.write(protobuf.kv_event_to_proto(await reader.next()))

    async def GetDebugTensors(
        self, call: pb.GetDebugTensorsRequest, context: ServicerContext
    ) -> pb.DebugTensors:
        async with _errors_as_status(context):
            self._access.require_administration()
            return pb.DebugTensors(safetensors=await self._service.debug_tensors(call.worker))

    async def LoadAdapter(
        self, calls: AsyncIterator[pb.AdapterUpload], context: ServicerContext
    ) -> pb.LoadAdapterReply:
        async with _errors_as_status(context):
            await self._uploads.receive(aiter(calls))
            return pb.LoadAdapterReply()

    async def UnloadAdapter(
        self, call: pb.UnloadAdapterRequest, context: ServicerContext
    ) -> pb.UnloadAdapterReply:
        async with _errors_as_status(context):
            self._access.require_administration()
            self._service.adapters.unload(call.name)
            return pb.UnloadAdapterReply()

    async def Drain(self, call: pb.DrainTarget, context: ServicerContext) -> pb.DrainReply:
        async with _errors_as_status(context):
            self._access.require_administration()
            await self._service.drain(_worker_from_target(call))
            return pb.DrainReply()

    async def Resume(self, call: pb.DrainTarget, context: ServicerContext) -> pb.ResumeReply:
        async with _errors_as_status(context):
            self._access.require_administration()
            self._service.resume(_worker_from_target(call))
            return pb.ResumeReply()

    async def Scale(self, call: pb.WorkerCounts, context: ServicerContext) -> pb.ClusterStatus:
        async with _errors_as_status(context):
            self._access.require_administration()
            counts = {Role(field.name): count for field, count in call.ListFields()}
            await self._service.scale(counts)
            return pb.ClusterStatus(**self._service.status())

    def _open_client_call(self, token: str) -> AbstractContextManager[Mailbox]:
        """Opens a call on the client's mailbox. Refuses a token that is easy to guess."""
        if len(token) not in CLIENT_TOKEN_LENGTHS or len(set(token)) < _MIN_DISTINCT_TOKEN_CHARS:
            raise InvalidRequestError(
                f"client_token must be {CLIENT_TOKEN_LENGTHS[0]} to {CLIENT_TOKEN_LENGTHS[-1]} "
                "random characters, such as a UUID: whoever guesses it can read and cancel its "
                "requests"
            )
        return self._clients.open_call(token)

    async def _stream_responses(
        self,
        call: pb.Request,
        client_token: str | None,
        report_size: SizeReporter,
        context: ServicerContext,
    ) -> None:
        """Runs one request and writes its responses. Cancels it if the call ends first."""
        mailbox = Mailbox()
        [global_id] = await self._enqueue([call], mailbox, client_token, report_size)
        try:
            while responses := await mailbox.take_all():
                for response in responses:
                    await _write_response(response, context)
        finally:
            if mailbox.running:
                self._service.cancel(global_id, client_token)

    async def _enqueue(
        self,
        messages: Sequence[pb.Request],
        mailbox: Mailbox,
        client_token: str | None,
        report_size: SizeReporter,
        worker: int | None = None,
        batch: bool = False,
    ) -> list[int]:
        """Converts the messages to requests, submits them, and returns their global IDs."""
        # A generation-only request was admitted already, with its context phase.
        if any(message.type != pb.GENERATION_ONLY for message in messages):
            self._service.require_capacity()
        size = sum(message.ByteSize() for message in messages)
        report_size(size)
        if size <= SMALL_BYTES and len(messages) == 1:  # quicker than the trip to a thread
            requests = [protobuf.request_from_proto(messages[0])]
        else:
            work_bytes = size + len(messages) * REQUEST_OVERHEAD_BYTES
            requests = await map_in_pool(work_bytes, protobuf.request_from_proto, messages)
        submitted = await self._service.enqueue(requests, mailbox, client_token, worker, batch)
        return [request.global_id for request in submitted]


@asynccontextmanager
async def _errors_as_status(context: ServicerContext) -> AsyncIterator[None]:
    """Turns an exception in the block into the call's status code and details.

    This avoids `context.abort`, whose exception keeps the call's frames alive, and with them its
    message, until a rare full garbage collection.
    """
    try:
        yield
    except BatonError as error:
        context.set_code(protobuf.STATUS_CODES[type(error)])
        context.set_details(str(error)[:1000])  # the details have to fit in a header
        # A negative pushback is gRPC's counterpart of `x-should-retry: false`.
        if isinstance(error, UnavailableError) and not error.should_retry:
            context.set_trailing_metadata((("grpc-retry-pushback-ms", "-1"),))
    except grpc.aio.BaseError:  # the client has left
        raise
    except Exception as error:
        context.set_code(grpc.StatusCode.INTERNAL)
        context.set_details(report_bug("A gRPC call", error))


def _read_metadata(context: ServicerContext) -> dict[str, Any]:
    """Returns the call's metadata, and has the requests that it starts join the caller's trace."""
    metadata = dict(context.invocation_metadata() or ())
    trace_parent.set(metadata.get("traceparent", ""))
    return metadata


async def _write_response(response: Response, context: ServicerContext) -> None:
    """Writes one response to the stream. Raises if it is an error, or if the client has stalled."""
    if response.error is not None:
        raise get_error_factory(response)(response.error)
    try:
        async with asyncio.timeout(limits.STALL_LIMIT_S):
            await context.write(protobuf.response_to_proto(response))
    except TimeoutError:
        raise OverloadedError(
            f"the stream was cut off: it was not read for {limits.STALL_LIMIT_S:g} s"
        ) from None


def _filter_from_proto(message: pb.ResponseFilter, max_queue_size: int) -> ResponseFilter:
    max_ids = max(MAX_FILTER_IDS, max_queue_size)
    if len(message.global_ids) > max_ids:
        raise InvalidRequestError(
            f"a call may name {max_ids} global IDs, not {len(message.global_ids)}"
        )
    values: dict[str, Any] = protobuf.message_to_dict(message)
    request_type = (
        None if values["type"] is None else protobuf.request_type_from_proto(values["type"])
    )
    return ResponseFilter(frozenset(values["global_ids"]), request_type, values["worker"])


def _worker_from_target(target: pb.DrainTarget) -> str | None:
    """Returns the worker that a drain or a resume names, or None for the whole cluster."""
    if not target.worker and not target.all:
        raise InvalidRequestError("name a worker, or set `all`")
    return target.worker or None
