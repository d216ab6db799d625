"""What Client and AsyncClient share: the channel, building messages and translating errors.

The two subclasses add only the calls themselves, blocking or awaited. This module is internal.
"""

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

from baton.adapter import read_adapter_files
from baton.credentials import build_auth_metadata, load_tls_credentials
from baton.errors import BatonError, InvalidRequestError, UnavailableError
from baton.protobuf import (
    CLIENT_TOKEN_HEADER,
    MAX_REQUEST_BYTES,
    STATUS_CODES,
    request_to_proto,
)
from baton.proxies import proxy_options, resolve_proxy
from baton.request import Request, RequestType
from baton.response import OUT_OF_TRIES_PREFIX, Response, get_error_factory
from baton.v1 import baton_pb2 as pb
from baton.v1.baton_pb2_grpc import BatonStub

DEFAULT_ADDRESS = "127.0.0.1:50051"
CALL_TIMEOUT_S = 120.0  # for calls that do not wait for tokens
CLOSE_TIMEOUT_S = 2.0
_UPLOAD_PART_BYTES = 1 << 20
_CHANNEL_OPTIONS: list[tuple[str, int | str]] = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    # Pings notice a server that has frozen or vanished.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]
_CLOSED_WHILE_CONNECTING = re.compile("^failed to connect.*(Socket closed|Connection reset)")
_ERRORS_BY_STATUS = {code: error for error, code in STATUS_CODES.items()}

GlobalIds = int | Iterable[int] | None  # one request, several, or None for any


class ClientBase:
    """A gRPC channel to a cluster, with a random client token.

    The server keeps a client's requests and responses under that token.
    """

    _grpc: Any  # the module that makes the channel: grpc or grpc.aio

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
        """Makes a client of the gRPC port at `address`. It connects at the first call.

        `api_key` defaults to BATON_API_KEY. `ca_file` holds the authorities to trust, and
        `server_name` is the name in the server's certificate. Either of them implies `tls`.

        `proxy` is an HTTP proxy's URL, and defaults to BATON_PROXY. Without one, only a client with
        TLS follows `https_proxy` and its like. Loopback is always reached directly.
        """
        self.address = address
        self._token = secrets.token_hex(16)
        self._metadata = ((CLIENT_TOKEN_HEADER, self._token), *build_auth_metadata(api_key))
        self._has_tls = tls or ca_file is not None or server_name is not None
        options = _CHANNEL_OPTIONS + proxy_options(address, self._has_tls, resolve_proxy(proxy))
        if server_name:
            options.append(("grpc.ssl_target_name_override", server_name))
        if self._has_tls:
            credentials = load_tls_credentials(ca_file)
            self._channel = self._grpc.secure_channel(address, credentials, options)
        else:
            self._channel = self._grpc.insecure_channel(address, options)
        self._stub = BatonStub(self._channel)

    @contextmanager
    def _baton_errors(self) -> Iterator[None]:
        """Turns a gRPC error in the `with` block into a BatonError or a TimeoutError."""
        try:
            yield
        except grpc.RpcError as error:
            raise self._translate_error(error.code(), error.details()) from None

    def _translate_error(self, code: grpc.StatusCode, details: str) -> Exception:
        if code == grpc.StatusCode.DEADLINE_EXCEEDED:
            return TimeoutError(f"the deadline passed while waiting for {self.address}")
        if code != grpc.StatusCode.UNAVAILABLE:
            return _ERRORS_BY_STATUS.get(code, BatonError)(details)
        if details.startswith(OUT_OF_TRIES_PREFIX):
            return UnavailableError(details, should_retry=False)
        if not self._has_tls and _CLOSED_WHILE_CONNECTING.search(details):
            details += " (if the server has TLS, so must the client)"
        return UnavailableError(f"Baton's gRPC server at {self.address} is unavailable: {details}")

    @contextmanager
    def _open_stream(self, method: str, message: object, timeout: float | None) -> Iterator[Any]:
        """Starts a server-streaming call, and cancels it when the `with` block ends."""
        call = getattr(self._stub, method)(message, timeout=timeout, metadata=self._metadata)
        try:
            with self._baton_errors():
                yield call
        finally:
            call.cancel()

    def _build_generate_message(self, request: Request) -> pb.Request:
        message = request_to_proto(request)
        _check_message_size(message.ByteSize(), [message])
        return message

    def _build_enqueue_message(
        self, requests: Iterable[Request], worker: int | None, batch: bool
    ) -> pb.EnqueueRequest:
        messages = [request_to_proto(request) for request in requests]
        message = pb.EnqueueRequest(
            client_token=self._token, requests=messages, worker=worker, batch=batch
        )
        _check_message_size(message.ByteSize(), messages)
        return message

    def _build_filter(
        self,
        global_ids: GlobalIds = None,
        kind: RequestType | None = None,
        worker: int | None = None,
    ) -> pb.ResponseFilter:
        """Builds the filter that selects this client's responses. None matches everything."""
        if global_ids is None:
            ids = None
        elif isinstance(global_ids, int):
            ids = [global_ids]
        else:
            # An empty list would match every response, whereas no request has the ID 0.
            ids = list(global_ids) or [0]
        return pb.ResponseFilter(
            client_token=self._token,
            global_ids=ids,
            type=kind.name if kind else None,
            worker=worker,
        )


def as_context_only(requests: Iterable[Request]) -> list[Request]:
    return [replace(request, type=RequestType.CONTEXT_ONLY) for request in requests]


def check_generation_requests(
    requests: Sequence[Request], global_ids: Sequence[int] | None
) -> None:
    """Checks that every request has a context phase's handle, and that `global_ids` match those."""
    handles = [request.context_phase_params for request in requests]
    continued_ids = [handle.global_id for handle in handles if handle]
    if len(continued_ids) < len(requests):
        raise InvalidRequestError(
            "a generation request needs context_phase_params: use Request.for_generation"
        )
    if global_ids is not None and list(global_ids) != continued_ids:
        raise InvalidRequestError(
            f"global IDs {list(global_ids)} differ from those in the params, {continued_ids}"
        )


def build_adapter_upload(
    key: str | int, folder: str | os.PathLike[str], cache_salt: str
) -> Iterator[pb.AdapterUpload]:
    """Returns the stream of messages that uploads a PEFT folder: the config, then the weights.

    This is not a generator. It reads the files before it returns, so that gRPC cannot swallow an
    error.
    """
    config, weights = read_adapter_files(folder)
    try:
        if isinstance(key, str):
            adapter = pb.Adapter(name=key, config=config)
        else:
            adapter = pb.Adapter(task_id=key, config=config)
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


def build_drain_target(worker: str | None) -> pb.DrainTarget:
    return pb.DrainTarget(all=True) if worker is None else pb.DrainTarget(worker=worker)


def build_worker_counts(
    context: int | None, generation: int | None, mixed: int | None
) -> pb.WorkerCounts:
    try:
        return pb.WorkerCounts(context=context, generation=generation, mixed=mixed)
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(
            f"a number of workers must be a small whole number: {error}"
        ) from None


class PendingRun:
    """The state of one call of `run`: the responses so far, and the unfinished requests."""

    def __init__(self, global_ids: list[int], timeout: float | None) -> None:
        self.responses: dict[int, list[Response]] = {global_id: [] for global_id in global_ids}
        self.unfinished = set(global_ids)
        self._deadline = None if timeout is None else time.monotonic() + timeout

    def seconds_left(self) -> float | None:
        """Returns the time until the deadline, if there is one. Past it, raises TimeoutError."""
        if self._deadline is None:
            return None
        seconds = self._deadline - time.monotonic()
        if seconds <= 0:
            raise TimeoutError(
                f"{len(self.unfinished)} of {len(self.responses)} requests did not finish in time"
            )
        return seconds

    def add(self, responses: list[Response]) -> None:
        """Records what one `await_responses` returned, and raises if a request has failed."""
        if not responses and self.seconds_left() is None:
            raise BatonError(
                "another call on this client took the responses that `run` was waiting for"
            )
        self.unfinished -= {response.global_id for response in responses if response.is_final}
        for response in responses:
            if response.error is not None:
                raise get_error_factory(response)(
                    f"request {response.global_id} failed: {response.error}"
                )
            self.responses[response.global_id].append(response)


def _check_message_size(num_bytes: int, requests: Iterable[pb.Request]) -> None:
    if num_bytes <= MAX_REQUEST_BYTES:
        return
    problem = f"the call has {num_bytes} bytes, and the limit is {MAX_REQUEST_BYTES}"
    if any(request.adapter.config for request in requests):
        problem += ": send the adapter with load_adapter"
    raise InvalidRequestError(problem)
