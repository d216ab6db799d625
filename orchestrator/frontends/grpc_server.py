"""The gRPC front end, with health and reflection."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from typing import Any

import grpc
from grpc.aio import ServicerContext
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from baton import protobuf
from baton.errors import BatonError, InvalidRequestError, OverloadedError, UnavailableError
from baton.v1 import baton_pb2 as pb
from baton.v1 import baton_pb2_grpc
from orchestrator.addresses import join_address
from orchestrator.frontends.grpc_clients import Clients
from orchestrator.requests.mailbox import Wanted
from orchestrator.service import Service

_SERVICE_NAME = pb.DESCRIPTOR.services_by_name["Baton"].full_name
_UPKEEP_INTERVAL_S = 0.25
_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or a second server would share the port silently
    ("grpc.max_receive_message_length", protobuf.MAX_REQUEST_BYTES),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),
]


class GrpcServer:
    def __init__(self, service: Service, host: str, port: int) -> None:
        self._service = service
        self._clients = Clients(on_closed=service.cancel_all)
        self._health = health.aio.HealthServicer()
        self._server = grpc.aio.server(options=_OPTIONS)
        baton_pb2_grpc.add_BatonServicer_to_server(_Servicer(service, self._clients), self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection([_SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server)
        try:
            self.port: int = self._server.add_insecure_port(join_address(host, port))
        except RuntimeError as error:
            raise OSError(str(error)) from error

    async def start(self) -> None:
        self._upkeep = asyncio.create_task(self._keep_up())
        await self._server.start()

    async def stop(self) -> None:
        self._upkeep.cancel()
        await self._server.stop(grace=None)

    async def _keep_up(self) -> None:
        published = None
        while True:
            if (can_serve := self._service.can_serve()) != published:
                published = can_serve
                status = health_pb2.HealthCheckResponse
                for name in ("", _SERVICE_NAME):
                    await self._health.set(name, status.SERVING if published else status.NOT_SERVING)
            self._clients.close_idle()
            await asyncio.sleep(_UPKEEP_INTERVAL_S)


class _Servicer:
    def __init__(self, service: Service, clients: Clients) -> None:
        self._service, self._clients = service, clients

    async def Generate(self, call: pb.Request, context: ServicerContext) -> None:
        token = dict(context.invocation_metadata() or ()).get(protobuf.CLIENT_TOKEN_HEADER)
        async with _status_codes(context):
            with self._clients.calling(token) if token else nullcontext():
                request = await asyncio.to_thread(protobuf.request_from_proto, call)
                async with self._service.stream([request], token) as stream:
                    while responses := await stream.next():
                        for response in responses:
                            if response.error is not None:
                                raise UnavailableError(response.error)
                            await context.write(protobuf.response_to_proto(response))

    async def Enqueue(self, call: pb.EnqueueRequest, context: ServicerContext) -> pb.EnqueueReply:
        async with _status_codes(context):
            with self._clients.calling(call.client_token) as mailbox:
                if len(call.requests) > (limit := self._service.max_queue_size):  # before the cost of converting them
                    raise OverloadedError(f"the call has {len(call.requests)} requests, and max_queue_size is {limit}")
                requests = await asyncio.to_thread(list, map(protobuf.request_from_proto, call.requests))
                worker = call.worker if call.HasField("worker") else None
                global_ids = await self._service.enqueue(requests, mailbox, call.client_token, worker, call.batch)
                return pb.EnqueueReply(global_ids=global_ids)

    async def AwaitResponses(self, call: pb.AwaitRequest, context: ServicerContext) -> pb.AwaitReply:
        async with _status_codes(context):
            timeout_s = call.timeout_seconds if call.HasField("timeout_seconds") else None
            if timeout_s is not None and not 0 <= timeout_s < math.inf:
                raise InvalidRequestError(f"the timeout must be a finite number of seconds, not {timeout_s}")
            with self._clients.calling(call.filter.client_token) as mailbox:
                responses = await mailbox.take(_wanted_by(call.filter), timeout_s)
                return pb.AwaitReply(responses=map(protobuf.response_to_proto, responses))

    async def NumResponsesReady(self, call: pb.ResponseFilter, context: ServicerContext) -> pb.NumResponsesReadyReply:
        async with _status_codes(context):
            with self._clients.calling(call.client_token) as mailbox:
                return pb.NumResponsesReadyReply(count=mailbox.count(_wanted_by(call)))

    async def Cancel(self, call: pb.CancelRequest, context: ServicerContext) -> pb.CancelReply:
        async with _status_codes(context):
            with self._clients.calling(call.client_token):
                self._service.cancel(call.global_id, call.client_token)
                return pb.CancelReply()

    async def CloseClient(self, call: pb.CloseClientRequest, context: ServicerContext) -> pb.CloseClientReply:
        self._clients.close(call.client_token)
        return pb.CloseClientReply()

    async def CanEnqueue(self, call: pb.CanEnqueueRequest, context: ServicerContext) -> pb.CanEnqueueReply:
        return pb.CanEnqueueReply(can_enqueue=self._service.can_enqueue())

    async def GetCluster(self, call: pb.GetClusterRequest, context: ServicerContext) -> pb.ClusterStatus:
        return pb.ClusterStatus(**self._service.status())


@asynccontextmanager
async def _status_codes(context: ServicerContext) -> AsyncIterator[None]:
    try:
        yield
    except BatonError as error:
        await context.abort(protobuf.STATUS_CODES[type(error)], str(error)[:1000])  # it has to fit a header


def _wanted_by(message: pb.ResponseFilter) -> Wanted:
    values: dict[str, Any] = protobuf.values_of(message)
    global_ids, worker = set(values["global_ids"]), values["worker"]
    kind = None if values["type"] is None else protobuf.type_from_proto(values["type"])
    return lambda ticket: (
        (not global_ids or ticket.global_id in global_ids)
        and kind in (None, ticket.type)
        and worker in (None, ticket.worker)
    )
