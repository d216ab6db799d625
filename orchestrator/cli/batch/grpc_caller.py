"""Sends a batch's OpenAI calls over gRPC, and gives each result the shape of an HTTP response."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any

import msgspec

from baton import Client
from baton.errors import AccessError, BatonError, OverloadedError
from baton.v1 import baton_pb2 as pb
from orchestrator.cli.batch.served_model import ServedModel
from orchestrator.frontends.openai.errors import error_body
from orchestrator.frontends.openai.requests import MAX_PRIORITY

LOW_PRIORITY = 1_000_000  # lower goes first, and other callers' default is 0


@dataclass(frozen=True)
class CallResult:
    """A call's HTTP status and JSON body. Only a failure has `error_message` and `error_code`."""

    status: int
    body: bytes

    @property
    def error_message(self) -> str:
        return self._error()["message"]

    @property
    def error_code(self) -> str:
        return self._error()["code"] or self._error()["type"]

    def _error(self) -> dict[str, Any]:
        return msgspec.json.decode(self.body)["error"]


class GrpcCaller(Client):
    """A client that keeps many `CallOpenAi` calls open at once, as gRPC futures.

    It is not built on `AsyncClient`: an embedded cluster runs grpc.aio on an event loop of its own,
    and grpc.aio misbehaves with two loops in one process.
    """

    def __init__(
        self,
        address: str,
        *,
        is_shared: bool,
        is_live: Callable[[], bool] = lambda: True,
        **access: Any,
    ) -> None:
        """`is_shared` says that the server has other callers, and so is not the batch's own.

        `is_live` returns False once only a restart can help, and nobody else would restart it.
        """
        super().__init__(address, **access)
        self.is_live = is_live
        self.is_shared = is_shared
        self._finished: SimpleQueue[tuple[int, Any]] = SimpleQueue()

    def get_served_model(self) -> ServedModel:
        return ServedModel.from_status(self.status())

    def send(self, key: int, url: str, body: Mapping[str, object]) -> None:
        """Starts a call without waiting for it. `poll_results` gives its result under `key`."""
        if self.is_shared:
            body = _lower_priority(body)
        message = pb.OpenAiCall(url=url, body=msgspec.json.encode(body))
        call = self._stub.CallOpenAi.future(message, metadata=self._metadata)
        # gRPC cancels a call that nothing refers to, so the callback holds it.
        call.add_done_callback(lambda _: self._finished.put((key, call)))

    def poll_results(self, timeout_s: float) -> Iterator[tuple[int, CallResult]]:
        """Yields each finished call's key and result. It waits up to `timeout_s` for the first."""
        with suppress(Empty):
            key, call = self._finished.get(timeout=timeout_s)
            while True:
                yield key, self._to_result(call)
                key, call = self._finished.get_nowait()

    def _to_result(self, call: Any) -> CallResult:
        """Converts a finished call. A gRPC error becomes 429 or 503, but an AccessError raises."""
        try:
            with self._baton_errors():
                reply = call.result()
        except AccessError:
            raise
        except (BatonError, TimeoutError) as error:
            status = 429 if isinstance(error, OverloadedError) else 503
            return CallResult(status, msgspec.json.encode(error_body(status, str(error))))
        return CallResult(reply.status_code, reply.body)


def _lower_priority(body: Mapping[str, object]) -> Mapping[str, object]:
    """Puts a request behind other callers'. The batch's own priorities keep their order."""
    try:
        encoded = msgspec.json.encode(body.get("priority"))  # the value may be `msgspec.Raw`
        priority = msgspec.json.decode(encoded, type=int | None) or 0
    except msgspec.DecodeError:  # the server will say what is wrong with it
        return body
    return {**body, "priority": min(max(LOW_PRIORITY + priority, 1), MAX_PRIORITY)}
