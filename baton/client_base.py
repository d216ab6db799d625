"""Internal: what the sync and async clients share, which is everything but the waiting."""

import os
import re
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

import grpc

from baton.adapter import read_files
from baton.credentials import key_metadata, tls_credentials
from baton.errors import BatonError, InvalidRequestError, UnavailableError
from baton.protobuf import (
    CLIENT_TOKEN_HEADER,
    MAX_REQUEST_BYTES,
    STATUS_CODES,
    request_to_proto,
    response_from_proto,
)
from baton.proxies import chosen_proxy, proxy_options
from baton.request import Request, RequestType
from baton.response import OUT_OF_TRIES, Response, error_type
from baton.v1 import baton_pb2 as pb
from baton.v1.baton_pb2_grpc import BatonStub

DEFAULT_ADDRESS = "127.0.0.1:50051"
CALL_TIMEOUT_S = 120.0  # for calls that do not wait for tokens
CLOSE_TIMEOUT_S = 2.0
_UPLOAD_PART_BYTES = 1 << 20
_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    # Pings notice a server that has frozen or vanished.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]

GlobalIds = int | Iterable[int] | None

_ERRORS = {code: error for error, code in STATUS_CODES.items()}


class ClientBase:
    _grpc: Any  # the module that makes the channel

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        tls: bool = False,
        ca_file: str | os.PathLike[str] | None = None,
        server_name: str | None = None,
        proxy: str | None = None,
    ) -> None:
        """`api_key` defaults to BATON_API_KEY. `ca_file` and `server_name`, which is the certificate's, imply `tls`.

        `proxy` is an HTTP proxy's URL, and defaults to BATON_PROXY. Without one, only a client with TLS follows
        `https_proxy` and its like. Loopback is always reached directly.
        """
        self.address = address
        self._token = secrets.token_hex(16)
        self._metadata = ((CLIENT_TOKEN_HEADER, self._token), *key_metadata(api_key))
        self._has_tls = tls or ca_file is not None or server_name is not None
        options = [*_CHANNEL_OPTIONS, *proxy_options(address, self._has_tls, chosen_proxy(proxy))]
        if self._has_tls:
            name = [("grpc.ssl_target_name_override", server_name)] if server_name else []
            self._channel = self._grpc.secure_channel(
                address, tls_credentials(ca_file), [*options, *name]
            )
        else:
            self._channel = self._grpc.insecure_channel(address, options)
        self._stub = BatonStub(self._channel)

    @contextmanager
    def _baton_errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            code = error.code()
            details = error.details()
            if code == grpc.StatusCode.DEADLINE_EXCEEDED:
                raise TimeoutError(
                    f"the deadline passed while waiting for {self.address}"
                ) from None
            if code == grpc.StatusCode.UNAVAILABLE:
                if details.startswith(OUT_OF_TRIES):
                    raise UnavailableError(details, should_retry=False) from None
                if not self._has_tls and re.search(
                    "^failed to connect.*(Socket closed|Connection reset)", details
                ):
                    details += " (if the server has TLS, so must the client)"
                raise UnavailableError(
                    f"Baton's gRPC server at {self.address} is unavailable: {details}"
                ) from None
            raise _ERRORS.get(code, BatonError)(details) from None

    @contextmanager
    def _streaming(self, method: str, message: object, timeout: float | None) -> Iterator[Any]:
        """The call, which leaving cancels."""
        call = getattr(self._stub, method)(message, timeout=timeout, metadata=self._metadata)
        try:
            with self._baton_errors():
                yield call
        finally:
            call.cancel()

    def _generate_call(self, request: Request) -> pb.Request:
        message = request_to_proto(request)
        _require_sendable(message.ByteSize(), [message])
        return message

    def _enqueue_call(
        self, requests: Iterable[Request], worker: int | None, batch: bool
    ) -> pb.EnqueueRequest:
        messages = [request_to_proto(request) for request in requests]
        call = pb.EnqueueRequest(
            client_token=self._token, requests=messages, worker=worker, batch=batch
        )
        _require_sendable(call.ByteSize(), messages)
        return call

    def _filter(
        self,
        global_ids: GlobalIds = None,
        kind: RequestType | None = None,
        worker: int | None = None,
    ) -> pb.ResponseFilter:
        ids = None
        # an empty list would match every response, whereas no request has the ID 0
        if global_ids is not None:
            ids = [global_ids] if isinstance(global_ids, int) else list(global_ids) or [0]
        return pb.ResponseFilter(
            client_token=self._token,
            global_ids=ids,
            type=kind.name if kind else None,
            worker=worker,
        )


def as_context_only(requests: Iterable[Request]) -> list[Request]:
    return [replace(request, type=RequestType.CONTEXT_ONLY) for request in requests]


def checked_for_generation(
    requests: Sequence[Request], global_ids: Sequence[int] | None
) -> Sequence[Request]:
    params = [request.context_phase_params for request in requests]
    continued_ids = [each.global_id for each in params if each]
    if len(continued_ids) < len(requests):
        raise InvalidRequestError(
            "a generation request needs context_phase_params: use Request.for_generation"
        )
    if global_ids is not None and list(global_ids) != continued_ids:
        raise InvalidRequestError(
            f"global IDs {list(global_ids)} differ from those in the params, {continued_ids}"
        )
    return requests


def adapter_upload(
    key: str | int, folder: str | os.PathLike[str], cache_salt: str
) -> Iterator[pb.AdapterUpload]:
    """It reads the files before it returns, so that gRPC cannot swallow an error."""
    config, weights = read_files(folder)
    try:
        adapter = (
            pb.Adapter(name=key, config=config)
            if isinstance(key, str)
            else pb.Adapter(task_id=key, config=config)
        )
        first = pb.AdapterUpload(adapter=adapter, cache_salt=cache_salt)
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(
            f"the adapter's name or task ID cannot be sent: {error}"
        ) from None
    parts = (
        weights[start : start + _UPLOAD_PART_BYTES]
        for start in range(0, len(weights), _UPLOAD_PART_BYTES)
    )
    return chain([first], (pb.AdapterUpload(adapter=pb.Adapter(weights=part)) for part in parts))


def drain_target(worker: str | None) -> pb.DrainTarget:
    return pb.DrainTarget(all=True) if worker is None else pb.DrainTarget(worker=worker)


def worker_counts(
    context: int | None, generation: int | None, mixed: int | None
) -> pb.WorkerCounts:
    try:
        return pb.WorkerCounts(context=context, generation=generation, mixed=mixed)
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(
            f"a number of workers must be a small whole number: {error}"
        ) from None


def responses_of(reply: pb.AwaitReply) -> list[Response]:
    return [response_from_proto(message) for message in reply.responses]


class PendingRun:
    """Collects the responses of `run` until every request has its final one."""

    def __init__(self, global_ids: list[int], timeout: float | None) -> None:
        self.responses: dict[int, list[Response]] = {global_id: [] for global_id in global_ids}
        self.unfinished = set(global_ids)
        self._deadline = None if timeout is None else time.monotonic() + timeout

    def seconds_left(self) -> float | None:
        if self._deadline is None:
            return None
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError(
                f"{len(self.unfinished)} of {len(self.responses)} requests did not finish in time"
            )
        return left

    def add(self, responses: list[Response]) -> None:
        if not responses and self.seconds_left() is None:
            raise BatonError(
                "another call on this client took the responses that `run` was waiting for"
            )
        self.unfinished -= {response.global_id for response in responses if response.is_final}
        for response in responses:
            if response.error is not None:
                raise error_type(response)(f"request {response.global_id} failed: {response.error}")
            self.responses[response.global_id].append(response)


def _require_sendable(num_bytes: int, requests: Iterable[pb.Request]) -> None:
    if num_bytes > MAX_REQUEST_BYTES:
        advice = (
            ": send the adapter with load_adapter"
            if any(each.adapter.config for each in requests)
            else ""
        )
        raise InvalidRequestError(
            f"the call has {num_bytes} bytes, and the limit is {MAX_REQUEST_BYTES}{advice}"
        )
