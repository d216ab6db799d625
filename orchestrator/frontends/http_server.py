"""The OpenAI-compatible HTTP server: its routes, event streams and error statuses."""

import asyncio
import logging
import re
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from baton.errors import InvalidRequestError, OverloadedError, UnavailableError
from baton.request import Request
from baton.response import Result
from orchestrator.frontends.event_stream import EventStream, event
from orchestrator.frontends.openai_replies import (
    ChatReply,
    CompletionReply,
    Json,
    Reply,
    error_body,
    model_card,
    result_of,
)
from orchestrator.frontends.openai_requests import (
    BodyT,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
    parse_body,
    quoted,
)
from orchestrator.service import ResponseStream, Service

logger = logging.getLogger("baton")

MAX_BODY_BYTES = 16 << 20
SMALL_BODY_BYTES = 16 << 10
MAX_REQUEST_ID_CHARS = 200
BODY_TIMEOUT_S = 60.0
KEEP_ALIVE_S = 10.0
SHUTDOWN_WAIT_S = 0.25  # aiohttp waits this long twice before it cancels a handler
LISTEN_BACKLOG = 2048  # load generators open all their connections at once

T = TypeVar("T")


class HttpServer:
    def __init__(self, runner: web.AppRunner) -> None:
        self._runner = runner
        self.port: int = runner.addresses[0][1]

    async def stop(self) -> None:
        """Frees the port, and cuts off the requests that are still open."""
        await self._runner.cleanup()


async def start_http(service: Service, host: str, port: int) -> HttpServer:
    """Port 0 takes any free one. Raises OSError if the address cannot be bound."""
    app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[_openai_errors])
    app.add_routes(Routes(service).table())
    app.on_response_prepare.append(_echo_request_id)
    # A disconnect cancels the handler, which leaves `service.stream` and so cancels the request.
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=SHUTDOWN_WAIT_S, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port, backlog=LISTEN_BACKLOG).start()
    except BaseException:
        await runner.cleanup()
        raise
    return HttpServer(runner)


class HttpError(Exception):
    """A failure as the client will see it."""

    def __init__(
        self, status: int, message: str, code: str | None = None, headers: dict[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.body = error_body(status, message, code)
        self.headers = headers


class Routes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._started_at = int(time.time())

    def table(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/completions", self._completions),
            web.post("/v1/chat/completions", self._chat),
            web.get("/v1/models", self._models),
            web.get("/v1/models/{name:.+}", self._model),  # Hugging Face names have a slash
            web.post("/tokenize", self._tokenize),
            web.post("/detokenize", self._detokenize),
            web.get("/health", self._health),
            web.get("/v1/cluster", self._cluster),
        ]

    async def _completions(self, http: web.Request) -> web.StreamResponse:
        return await self._generate(http, await self._read(http, CompletionBody), CompletionReply)

    async def _chat(self, http: web.Request) -> web.StreamResponse:
        return await self._generate(http, await self._read(http, ChatBody), ChatReply)

    async def _models(self, http: web.Request) -> web.Response:
        return _json({"object": "list", "data": [self._card(self._service.model_name)]})

    async def _model(self, http: web.Request) -> web.Response:
        self._require_served(http.match_info["name"])
        return _json(self._card(http.match_info["name"]))

    async def _tokenize(self, http: web.Request) -> web.Response:
        body = await self._read(http, TokenizeBody)
        request = await _off_loop_if_large(http, body.request)
        tokens = await self._service.tokenize(request, add_special_tokens=body.add_special_tokens is not False)
        return _json({"count": len(tokens), "max_model_len": self._service.max_seq_len, "tokens": tokens})

    async def _detokenize(self, http: web.Request) -> web.Response:
        body = await self._read(http, DetokenizeBody)
        return _json({"prompt": await self._service.detokenize(body.tokens)})

    async def _health(self, http: web.Request) -> web.Response:
        if not self._service.can_serve():
            raise UnavailableError("the cluster cannot serve a request now; /v1/cluster shows each worker's state")
        return _json({"status": "ok"})

    async def _cluster(self, http: web.Request) -> web.Response:
        return _json(self._service.status())

    async def _generate(
        self, http: web.Request, body: CompletionBody | ChatBody, reply_type: type[Reply]
    ) -> web.StreamResponse:
        requests, options = await _off_loop_if_large(http, body.requests), body.usage_options()
        async with self._service.stream(requests) as stream:
            if request_id := _request_id(http):
                logger.info("X-Request-Id %r has global ID %s", request_id, ", ".join(map(str, stream.global_ids)))
            reply = reply_type(self._service.model_name, stream.global_ids)
            if not body.stream:
                return _json(reply.whole(await _final_results(stream)))
            if options.continuous_usage_stats:
                reply.report_usage_continuously([await self._prompt_length(request) for request in requests])
            return await _send_events(http, stream, reply, options.include_usage)

    async def _prompt_length(self, request: Request) -> int:
        return len(request.input_token_ids or await self._service.tokenize(request))

    async def _read(self, http: web.Request, shape: type[BodyT]) -> BodyT:
        try:
            async with asyncio.timeout(BODY_TIMEOUT_S):
                data = await http.read()
        except TimeoutError:
            raise HttpError(408, f"the body did not arrive within {BODY_TIMEOUT_S:g} s") from None
        body = await _off_loop_if_large(http, lambda: parse_body(data, shape))
        if body.model is not None:
            self._require_served(body.model)
        return body

    def _require_served(self, name: str) -> None:
        if name not in self._service.model_names:
            message = f"the model {quoted(name)} does not exist; this server has {self._service.model_name!r}"
            raise HttpError(404, message, "model_not_found")

    def _card(self, name: str) -> Json:
        return model_card(name, self._service.max_seq_len, self._started_at)


async def _final_results(stream: ResponseStream) -> dict[int, Result]:
    results = {}
    while responses := await stream.next():
        results.update({response.global_id: result_of(response) for response in responses})
    return results


async def _send_events(
    http: web.Request, stream: ResponseStream, reply: Reply, include_usage: bool
) -> web.StreamResponse:
    events = EventStream(http)
    unsent: list[bytes] = []
    with suppress(ConnectionError):  # the client has left
        try:
            with events.kept_alive(KEEP_ALIVE_S):
                while responses := await stream.next():
                    for response in responses:
                        unsent += reply.events(response.global_id, result_of(response))
                    await events.write(b"".join(unsent))
                    unsent.clear()
            if include_usage:
                unsent.append(event(reply.usage_chunk()))
            unsent.append(b"data: [DONE]\n\n")
        except Exception as error:
            if isinstance(error, ConnectionError) or not events.response.prepared:
                raise
            unsent.append(event(_report(http, error).body))
        await events.response.write_eof(b"".join(unsent))
    return events.response


async def _off_loop_if_large(http: web.Request, work: Callable[[], T]) -> T:
    """A body near the limit can take seconds. A usual one takes less than the trip to a thread."""
    return await asyncio.to_thread(work) if len(await http.read()) > SMALL_BODY_BYTES else work()


@web.middleware
async def _openai_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Exception as error:
        failure = _report(request, error)
        return _json(failure.body, failure.status, failure.headers)


def _report(http: web.Request, error: Exception) -> HttpError:
    failure = _as_http_error(http, error)
    if request_id := _request_id(http):
        logger.info("X-Request-Id %r failed with %d: %s", request_id, failure.status, quoted(str(failure)))
    return failure


def _as_http_error(http: web.Request, error: Exception) -> HttpError:
    route = f"{http.method} {quoted(http.path)}"
    match error:
        case HttpError():
            return error
        case InvalidRequestError():
            is_too_long = "maximum context length" in str(error)
            return HttpError(400, str(error), "context_length_exceeded" if is_too_long else None)
        case OverloadedError():
            return HttpError(429, str(error), headers={"Retry-After": "1"})
        case UnavailableError():
            return HttpError(503, str(error))
        case web.RequestPayloadError():
            return HttpError(400, f"the body cannot be read: {error}")
        case web.HTTPNotFound():
            return HttpError(404, f"there is no route {route}")
        case web.HTTPMethodNotAllowed():
            allowed = error.headers["Allow"]
            return HttpError(405, f"{route} is not allowed; use {allowed}", headers={"Allow": allowed})
        case web.HTTPRequestEntityTooLarge():
            return HttpError(413, f"the body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB")
    logger.error("%s failed", route, exc_info=error)
    return HttpError(500, f"internal error ({type(error).__name__}); the server's log has the details")


async def _echo_request_id(http: web.Request, response: web.StreamResponse) -> None:
    if request_id := _request_id(http):
        response.headers["X-Request-Id"] = request_id


def _request_id(http: web.Request) -> str:
    """The client's own name for the request, as printable ASCII."""
    return re.sub(r"[^ -~]", "?", http.headers.get("X-Request-Id", "")[:MAX_REQUEST_ID_CHARS])


def _json(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, headers=headers, content_type="application/json")
