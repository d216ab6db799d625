"""The gRPC front end, with health and reflection."""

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
from baton.response import Response, error_type
from baton.v1 import baton_pb2 as pb
from baton.v1 import baton_pb2_grpc
from orchestrator.frontends import limits
from orchestrator.frontends.access import Access
from orchestrator.frontends.bug_log import report_bug
from orchestrator.frontends.grpc.adapter_uploads import AdapterUploads
from orchestrator.frontends.grpc.clients import ClientMailboxes, require_collected
from orchestrator.frontends.limits import CallBudget
from orchestrator.frontends.openai import serving
from orchestrator.service.mailbox import Mailbox, ResponseFilter
from orchestrator.service.service import Service, trace_parent
from orchestrator.utils.addresses import join_address
from orchestrator.utils.thread_pools import (
    REQUEST_BYTES,
    SMALL_BYTES,
    in_monitoring_lane,
    map_in_lane,
)

TOKEN_LENGTHS = range(22, 129)  # 22 characters of base64 hold 128 bits
MAX_FILTER_IDS = 65536
# different characters; a random token all but always has more, and a placeholder fewer
_MIN_TOKEN_VARIETY = 6
_SERVICE_NAME = pb.DESCRIPTOR.services_by_name["Baton"].full_name
_UPKEEP_INTERVAL_S = 0.25
_SHUTDOWN_WAIT_S = 0.25
_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or a second server would share the port silently
    ("grpc.max_receive_message_length", protobuf.MAX_REQUEST_BYTES),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),
]


class GrpcServer:
    def __init__(self, service: Service, host: str, port: int, access: Access) -> None:
        self._service = service
        self._clients = ClientMailboxes(on_closed=service.cancel_all)
        self._budget = CallBudget()
        self._health = health.aio.HealthServicer()
        self._server = grpc.aio.server(
            options=[
                *_OPTIONS,
                ("grpc.max_allowed_incoming_connections", limits.max_connections()),
            ],
            interceptors=[_CallerCheck(access)],
        )
        servicer = _Servicer(service, self._clients, self._budget, access)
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
    def owes_responses(self) -> bool:
        return self._budget.open_calls > 0 or self._clients.uncollected_bytes > 0

    async def start(self) -> None:
        self._upkeep = asyncio.create_task(self._keep_up())
        await self._server.start()

    async def stop(self) -> None:
        self._upkeep.cancel()
        await self._server.stop(_SHUTDOWN_WAIT_S)

    async def _keep_up(self) -> None:
        published = None
        while True:
            if (can_serve := self._service.can_serve()) != published:
                published = can_serve
                status = health_pb2.HealthCheckResponse
                for name in ("", _SERVICE_NAME):
                    await self._health.set(
                        name, status.SERVING if published else status.NOT_SERVING
                    )
            self._clients.close_idle()
            self._clients.enforce_limits()
            await asyncio.sleep(_UPKEEP_INTERVAL_S)


class _CallerCheck(grpc.aio.ServerInterceptor):
    """Refuses a call before its message is read. Health stays open."""

    def __init__(self, access: Access) -> None:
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


class _Servicer:
    def __init__(
        self, service: Service, clients: ClientMailboxes, budget: CallBudget, access: Access
    ) -> None:
        self._service = service
        self._clients = clients
        self._budget = budget
        self._access = access
        self._uploads = AdapterUploads(service, access)

    async def Generate(self, call: pb.Request, context: ServicerContext) -> None:
        token = _read_headers(context).get(protobuf.CLIENT_TOKEN_HEADER)
        async with _status_codes(context):
            with (
                self._calling(token) if token else nullcontext(),
                self._budget.open_call() as grow_to,
            ):
                await self._stream(call, token, grow_to, context)

    async def Enqueue(self, call: pb.EnqueueRequest, context: ServicerContext) -> pb.EnqueueReply:
        _read_headers(context)
        async with _status_codes(context):
            with self._calling(call.client_token) as mailbox, self._budget.open_call() as grow_to:
                # before the cost of converting them
                if len(call.requests) > (limit := self._service.max_queue_size):
                    raise InvalidRequestError(
                        f"the call has {len(call.requests)} requests, and max_queue_size is {limit}"
                    )
                require_collected(mailbox)
                worker = call.worker if call.HasField("worker") else None
                global_ids = await self._start(
                    call.requests, mailbox, call.client_token, grow_to, worker, call.batch
                )
                return pb.EnqueueReply(global_ids=global_ids)

    async def AwaitResponses(
        self, call: pb.AwaitRequest, context: ServicerContext
    ) -> pb.AwaitReply:
        async with _status_codes(context):
            timeout_s = call.timeout_seconds if call.HasField("timeout_seconds") else None
            if timeout_s is not None and not 0 <= timeout_s < math.inf:
                raise InvalidRequestError(
                    f"the timeout must be a finite number of seconds, not {timeout_s}"
                )
            with self._calling(call.filter.client_token) as mailbox:
                responses = await mailbox.take(
                    _wanted_by(call.filter, self._service.max_queue_size), timeout_s
                )
                return pb.AwaitReply(responses=map(protobuf.response_to_proto, responses))

    async def NumResponsesReady(
        self, call: pb.ResponseFilter, context: ServicerContext
    ) -> pb.NumResponsesReadyReply:
        async with _status_codes(context):
            with self._calling(call.client_token) as mailbox:
                return pb.NumResponsesReadyReply(
                    count=mailbox.count(_wanted_by(call, self._service.max_queue_size))
                )

    async def Cancel(self, call: pb.CancelRequest, context: ServicerContext) -> pb.CancelReply:
        async with _status_codes(context):
            with self._calling(call.client_token):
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
        _read_headers(context)
        async with _status_codes(context):
            with self._budget.open_call() as grow_to:
                grow_to(len(body := call.body))
                status_code, reply = await serving.call(self._service, call.url, body, grow_to)
                return pb.OpenAiReply(status_code=status_code, body=reply)

    async def GetCluster(
        self, call: pb.GetClusterRequest, context: ServicerContext
    ) -> pb.ClusterStatus:
        return pb.ClusterStatus(**self._service.status())

    async def GetStats(self, call: pb.GetStatsRequest, context: ServicerContext) -> pb.Stats:
        async with _status_codes(context):
            stats = await self._service.monitor.stats(
                call.iterations if call.HasField("iterations") else None
            )
            return await in_monitoring_lane(lambda: pb.Stats(**stats))

    async def WatchKvEvents(self, call: pb.WatchKvEventsRequest, context: ServicerContext) -> None:
        async with _status_codes(context):
            self._access.require_administration()
            with self._service.monitor.kv_events(call.worker) as reader:
                while True:
                    await context.write(protobuf.kv_event_to_proto(await reader.next()))

    async def GetDebugTensors(
        self, call: pb.GetDebugTensorsRequest, context: ServicerContext
    ) -> pb.DebugTensors:
        async with _status_codes(context):
            self._access.require_administration()
            return pb.DebugTensors(safetensors=await self._service.debug_tensors(call.worker))

    async def LoadAdapter(
        self, calls: AsyncIterator[pb.AdapterUpload], context: ServicerContext
    ) -> pb.LoadAdapterReply:
        async with _status_codes(context):
            await self._uploads.receive(aiter(calls))
            return pb.LoadAdapterReply()

    async def UnloadAdapter(
        self, call: pb.UnloadAdapterRequest, context: ServicerContext
    ) -> pb.UnloadAdapterReply:
        async with _status_codes(context):
            self._access.require_administration()
            self._service.adapters.unload(call.name)
            return pb.UnloadAdapterReply()

    async def Drain(self, call: pb.DrainTarget, context: ServicerContext) -> pb.DrainReply:
        async with _status_codes(context):
            self._access.require_administration()
            await self._service.drain(_worker_of(call))
            return pb.DrainReply()

    async def Resume(self, call: pb.DrainTarget, context: ServicerContext) -> pb.ResumeReply:
        async with _status_codes(context):
            self._access.require_administration()
            self._service.resume(_worker_of(call))
            return pb.ResumeReply()

    async def Scale(self, call: pb.WorkerCounts, context: ServicerContext) -> pb.ClusterStatus:
        async with _status_codes(context):
            self._access.require_administration()
            await self._service.scale(
                {Role(field.name): count for field, count in call.ListFields()}
            )
            return pb.ClusterStatus(**self._service.status())

    def _calling(self, token: str) -> AbstractContextManager[Mailbox]:
        if len(token) not in TOKEN_LENGTHS or len(set(token)) < _MIN_TOKEN_VARIETY:
            raise InvalidRequestError(
                f"client_token must be {TOKEN_LENGTHS[0]} to {TOKEN_LENGTHS[-1]} random characters, such as a UUID: "
                "whoever guesses it can read and cancel its requests"
            )
        return self._clients.calling(token)

    async def _stream(
        self,
        call: pb.Request,
        owner: str | None,
        grow_to: Callable[[int], None],
        context: ServicerContext,
    ) -> None:
        mailbox = Mailbox()
        [global_id] = await self._start([call], mailbox, owner, grow_to)
        try:
            while responses := await mailbox.take_all():
                for response in responses:
                    await _write(response, context)
        finally:
            if mailbox.running:
                self._service.cancel(global_id, owner)

    async def _start(
        self,
        messages: Sequence[pb.Request],
        mailbox: Mailbox,
        owner: str | None,
        grow_to: Callable[[int], None],
        worker: int | None = None,
        batch: bool = False,
    ) -> list[int]:
        # the others have their place already
        if any(message.type != pb.GENERATION_ONLY for message in messages):
            self._service.require_room()
        grow_to(size := sum(message.ByteSize() for message in messages))
        if size <= SMALL_BYTES and len(messages) == 1:  # quicker than the trip to a thread
            requests = [protobuf.request_from_proto(messages[0])]
        else:
            requests = await map_in_lane(
                size + len(messages) * REQUEST_BYTES, protobuf.request_from_proto, messages
            )
        return [
            each.global_id
            for each in await self._service.enqueue(requests, mailbox, owner, worker, batch)
        ]


@asynccontextmanager
async def _status_codes(context: ServicerContext) -> AsyncIterator[None]:
    """Not by `abort`, whose exception keeps the call's frames, and so its message, until a rare full collection."""
    try:
        yield
    except BatonError as error:
        context.set_code(protobuf.STATUS_CODES[type(error)])
        context.set_details(str(error)[:1000])  # it has to fit a header
        # gRPC's counterpart of x-should-retry
        if isinstance(error, UnavailableError) and not error.should_retry:
            context.set_trailing_metadata((("grpc-retry-pushback-ms", "-1"),))
    except grpc.aio.BaseError:  # the client has left
        raise
    except Exception as error:
        context.set_code(grpc.StatusCode.INTERNAL)
        context.set_details(report_bug("A gRPC call", error))


def _read_headers(context: ServicerContext) -> dict[str, Any]:
    """The requests that this call starts then join the caller's trace."""
    headers = dict(context.invocation_metadata() or ())
    trace_parent.set(headers.get("traceparent", ""))
    return headers


async def _write(response: Response, context: ServicerContext) -> None:
    if response.error is not None:
        raise error_type(response)(response.error)
    try:
        async with asyncio.timeout(limits.STALL_LIMIT_S):
            await context.write(protobuf.response_to_proto(response))
    except TimeoutError:
        raise OverloadedError(
            f"the stream was cut off: it was not read for {limits.STALL_LIMIT_S:g} s"
        ) from None


def _wanted_by(message: pb.ResponseFilter, max_queue_size: int) -> ResponseFilter:
    if len(message.global_ids) > (limit := max(MAX_FILTER_IDS, max_queue_size)):
        raise InvalidRequestError(
            f"a call may name {limit} global IDs, not {len(message.global_ids)}"
        )
    values: dict[str, Any] = protobuf.values_of(message)
    kind = None if values["type"] is None else protobuf.type_from_proto(values["type"])
    return ResponseFilter(frozenset(values["global_ids"]), kind, values["worker"])


def _worker_of(target: pb.DrainTarget) -> str | None:
    if not target.worker and not target.all:
        raise InvalidRequestError("name a worker, or set `all`")
    return target.worker or None
