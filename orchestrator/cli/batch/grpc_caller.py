"""Sends a batch's calls over gRPC, and gives every outcome the shape of an HTTP reply."""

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
    """Not on AsyncClient: an embedded cluster has grpc.aio on a loop of its own, and two loops trip over each other."""

    def __init__(
        self,
        address: str,
        *,
        is_shared: bool,
        is_live: Callable[[], bool] = lambda: True,
        **access: Any,
    ) -> None:
        """`is_live` turns false if only a restart can help, and nobody else would do that."""
        super().__init__(address, **access)
        self.is_live = is_live
        self.is_shared = is_shared
        self._finished: SimpleQueue[tuple[int, Any]] = SimpleQueue()

    def served_model(self) -> ServedModel:
        return ServedModel.from_status(self.status())

    def send(self, key: int, url: str, body: Mapping[str, object]) -> None:
        message = pb.OpenAiCall(
            url=url, body=msgspec.json.encode(_demoted(body) if self.is_shared else body)
        )
        call = self._stub.CallOpenAi.future(message, metadata=self._metadata)
        # gRPC cancels a call that nothing refers to, so the callback holds it.
        call.add_done_callback(lambda _: self._finished.put((key, call)))

    def replies(self, timeout_s: float) -> Iterator[tuple[int, CallResult]]:
        """Those that have come, each with its key, after waiting that long for the first."""
        with suppress(Empty):
            key, call = self._finished.get(timeout=timeout_s)
            while True:
                yield key, self._reply_to(call)
                key, call = self._finished.get_nowait()

    def _reply_to(self, call: Any) -> CallResult:
        try:
            with self._baton_errors():
                reply = call.result()
        except AccessError:
            raise
        except (BatonError, TimeoutError) as error:
            status = 429 if isinstance(error, OverloadedError) else 503
            return CallResult(status, msgspec.json.encode(error_body(status, str(error))))
        return CallResult(reply.status_code, reply.body)


def _demoted(body: Mapping[str, object]) -> Mapping[str, object]:
    """Behind other callers. The batch's own priorities keep their order."""
    try:
        own = msgspec.json.decode(msgspec.json.encode(body.get("priority")), type=int | None) or 0
    except msgspec.DecodeError:  # the server will say what is wrong with it
        return body
    return {**body, "priority": min(max(LOW_PRIORITY + own, 1), MAX_PRIORITY)}
