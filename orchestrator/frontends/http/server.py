"""The OpenAI-compatible HTTP server: its routes, event streams and error statuses."""

import asyncio
import logging
import re
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4

from baton.config import ClusterConfig
from baton.errors import AccessError, OverloadedError, UnavailableError
from baton.response import Response, Result
from orchestrator.frontends.access import Access
from orchestrator.frontends.browser_policy import BrowserPolicy, is_preflight
from orchestrator.frontends.bug_log import aiohttp_log
from orchestrator.frontends.dashboard.files import DashboardFiles
from orchestrator.frontends.http import bodies
from orchestrator.frontends.http.listener import Listener
from orchestrator.frontends.limits import CallBudget
from orchestrator.frontends.openai import serving
from orchestrator.frontends.openai.errors import HttpError, as_http_error, error_body
from orchestrator.frontends.openai.event_stream import EventStream, event
from orchestrator.frontends.openai.json_errors import quoted
from orchestrator.frontends.openai.json_fields import Json
from orchestrator.frontends.openai.requests import (
    BodyT,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
)
from orchestrator.frontends.openai.responses import OpenAIResponse, model_card, result_of
from orchestrator.frontends.openai.transcriptions import transcribe
from orchestrator.service.service import ResponseStream, Service, trace_parent
from orchestrator.utils.thread_pools import HUGE_BYTES, in_lane, in_lane_if_large

logger = logging.getLogger("baton")

MAX_REQUEST_ID_CHARS = 200
# it also ends an idle connection, so it is longer than the 60 s for which proxies keep one
HEADERS_TIMEOUT_S = 75.0
SHUTDOWN_WAIT_S = 0.25  # aiohttp waits this long twice before it cancels a handler
MAX_UNSENT_EVENTS = 512
PROBE_PATHS = frozenset({"/health", "/live"})

ResultOf = Callable[[Response], Result]


class HttpServer:
    def __init__(self, runner: web.AppRunner, listener: Listener, budget: CallBudget) -> None:
        self._runner = runner
        self._listener = listener
        self._budget = budget
        self.port = listener.port

    @property
    def owes_responses(self) -> bool:
        return self._budget.open_calls > 0

    async def stop(self) -> None:
        """Frees the port, and cuts off the requests that are still open."""
        await self._listener.close()
        await self._runner.cleanup()


async def start_http(
    service: Service,
    host: str,
    port: int,
    access: Access | None = None,
    keep_alive_s: float = ClusterConfig.keep_alive_seconds,
) -> HttpServer:
    """Port 0 takes any free one. Raises OSError if the address cannot be bound."""
    access = access or Access()
    budget = CallBudget()
    page = DashboardFiles()
    app = web.Application(middlewares=[_guard(access, PROBE_PATHS | page.paths)])
    app.add_routes(Routes(service, access, budget, keep_alive_s).table() + page.table())
    app.on_response_prepare.append(_echo_request_id)
    app.on_response_prepare.append(partial(_add_cors_headers, access.browsers))
    runner = web.AppRunner(
        app,
        # a disconnect then leaves `service.stream`, which cancels the request
        handler_cancellation=True,
        shutdown_timeout=SHUTDOWN_WAIT_S,
        keepalive_timeout=HEADERS_TIMEOUT_S,
        access_log=None,
        logger=aiohttp_log,
    )
    await runner.setup()
    assert runner.server
    tls = access.tls.context if access.tls else None
    try:
        return HttpServer(
            runner,
            Listener(runner.server, partial(_probe_answers, service), host, port, tls),
            budget,
        )
    except BaseException:
        await runner.cleanup()
        raise


class Routes:
    def __init__(
        self, service: Service, access: Access, budget: CallBudget, keep_alive_s: float
    ) -> None:
        self._service = service
        self._access = access
        self._budget = budget
        self._keep_alive_s = keep_alive_s
        self._started_at = int(time.time())

    def table(self) -> list[web.RouteDef]:
        return [
            *(web.post(url, self._generate) for url in serving.BODIES),
            *(web.post(url, self._pool) for url in serving.POOLING_BODIES),
            web.post(serving.TRANSCRIPTIONS, self._transcribe),
            web.get("/v1/models", self._models),
            web.get("/v1/models/{name:.+}", self._model),  # Hugging Face names have a slash
            web.post("/tokenize", self._tokenize),
            web.post("/detokenize", self._detokenize),
            web.get("/health", self._probe),
            web.get("/live", self._probe),
            web.get("/v1/cluster", self._cluster),
            web.get("/v1/stats", self._stats),
            web.get("/v1/debug_tensors", self._debug_tensors),
            web.get("/metrics", self._metrics),
            web.get("/dashboard/data", self._dashboard),
        ]

    async def _models(self, http: web.Request) -> web.Response:
        names = [*self._service.served_names, *self._service.adapters.named]
        return _json({"object": "list", "data": list(map(self._card, names))})

    async def _model(self, http: web.Request) -> web.Response:
        serving.require_served(self._service, http.match_info["name"])
        return _json(self._card(http.match_info["name"]))

    async def _tokenize(self, http: web.Request) -> web.Response:
        async with self._reading(http, TokenizeBody) as (body, size, hold):
            request = await in_lane_if_large(size, body.request)
            request = await serving.with_images(
                self._service, request, body.messages or [], size, hold
            )
            tokens = await self._service.tokenize(
                request, add_special_tokens=body.add_special_tokens is not False
            )
        return _json(
            {"count": len(tokens), "max_model_len": self._service.max_seq_len, "tokens": tokens}
        )

    async def _detokenize(self, http: web.Request) -> web.Response:
        async with self._reading(http, DetokenizeBody) as (body, _, _):
            return _json({"prompt": await self._service.detokenize(body.tokens)})

    async def _probe(self, http: web.Request) -> web.Response:
        """For those that the doorman cannot see: under TLS, or on a connection that has asked for something else."""
        status, body = _probe_answers(self._service)[http.path]
        response = _json(body, status)
        if not http.secure:
            response.force_close()  # so that the next probe meets the doorman
        return response

    async def _cluster(self, http: web.Request) -> web.Response:
        return _json(self._service.status())

    async def _stats(self, http: web.Request) -> web.Response:
        asked = http.query.get("iterations")
        if asked is not None and not re.fullmatch(r"-?[0-9]{1,9}", asked):
            raise HttpError(400, f"iterations must be a whole number, not {quoted(asked)}")
        return _json(await self._service.monitor.stats(None if asked is None else int(asked)))

    async def _debug_tensors(self, http: web.Request) -> web.Response:
        self._access.require_administration()
        if self._access.api_key is None:
            _require_local_caller(http)
        if not (worker := http.query.get("worker")):
            raise HttpError(400, "name a worker, as in ?worker=context-0")
        tensors = await self._service.debug_tensors(worker)
        return web.Response(
            body=tensors,
            content_type="application/octet-stream",
            headers={"Cache-Control": "no-store"},
        )

    async def _metrics(self, http: web.Request) -> web.Response:
        if (text := await self._service.monitor.metrics()) is None:
            raise HttpError(404, "there are no metrics, because enable_metrics is false")
        return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def _dashboard(self, http: web.Request) -> web.Response:
        return _json(
            self._service.monitor.dashboard(self._service.status()),
            headers={"Cache-Control": "no-store"},
        )

    def _begin(self, http: web.Request) -> None:
        """Before the body is read, so that a refusal is quick and costs no memory."""
        trace_parent.set(http.headers.get("traceparent", ""))
        serving.require_answered(self._service, http.path)
        self._service.require_room()

    async def _pool(self, http: web.Request) -> web.Response:
        self._begin(http)
        async with self._reading(http, serving.POOLING_BODIES[http.path]) as (body, size, _):
            reply = await serving.pooled_reply(self._service, body, size)
        return web.Response(body=reply, content_type="application/json")

    async def _transcribe(self, http: web.Request) -> web.Response:
        self._begin(http)
        with self._budget.open_call() as grow_to:
            file, fields = await bodies.read_form(http, grow_to)
            reply = await transcribe(self._service, file, fields, grow_to)
        if isinstance(reply, str):
            return web.Response(text=reply, headers={"X-Content-Type-Options": "nosniff"})
        return _json(reply)

    async def _generate(self, http: web.Request) -> web.StreamResponse:
        self._begin(http)
        body: CompletionBody | ChatBody
        async with (
            self._reading(http, serving.BODIES[http.path]) as (body, size, hold),
            serving.running(self._service, body, size, hold) as (stream, reply),
        ):
            if request_id := _request_id(http):
                logger.info(
                    "X-Request-Id %r has global ID %s",
                    request_id,
                    ", ".join(map(str, stream.global_ids)),
                )
            if not body.stream:
                whole = await serving.whole_reply(stream, reply, body)
                return web.Response(body=whole, content_type="application/json")
            checked = partial(result_of, has_allotted_time=body.allotted_time_ms is not None)
            return await self._send_events(http, stream, reply, checked)

    async def _send_events(
        self, http: web.Request, stream: ResponseStream, reply: OpenAIResponse, checked: ResultOf
    ) -> web.StreamResponse:
        events = EventStream(http)
        unsent: list[bytes] = []
        with suppress(ConnectionError):  # the client has left
            try:
                with events.kept_alive(self._keep_alive_s):
                    while responses := await stream.next():
                        for response in responses:
                            # a reader that catches up takes turns with the rest
                            if len(unsent) > MAX_UNSENT_EVENTS:
                                await events.flush(unsent)
                                await asyncio.sleep(0)
                            # a prompt's log-probs can take a large part of a second
                            if reply.num_echoes_due:
                                work = partial(reply.events, response.global_id, checked(response))
                                unsent += await in_lane(HUGE_BYTES, work)
                            else:
                                unsent += reply.events(response.global_id, checked(response))
                        await events.flush(unsent)
                if reply.ends_with_usage:
                    unsent.append(event(reply.usage_chunk()))
                unsent.append(b"data: [DONE]\n\n")
            except Exception as error:
                if isinstance(error, ConnectionError) or not events.response.prepared:
                    raise
                unsent.append(event(_report(http, error).body))
            await events.response.write_eof(b"".join(unsent))
        return events.response

    @asynccontextmanager
    async def _reading(
        self, http: web.Request, shape: type[BodyT]
    ) -> AsyncIterator[tuple[BodyT, int, serving.Hold]]:
        """The body and its size, which counts against the budget for as long as the body is in use."""
        with self._budget.open_call() as grow_to:
            data = await bodies.read_bytes(http, grow_to)
            size = len(data)
            body = await serving.read_body(self._service, data, shape)
            del data
            yield body, size, grow_to

    def _card(self, name: str) -> Json:
        card = model_card(name, self._service.max_seq_len, self._started_at)
        return (
            card
            if name in self._service.model_names
            else card | {"parent": self._service.model_name}
        )


def _probe_answers(service: Service) -> dict[str, tuple[int, Json]]:
    def answer(is_well: bool, trouble: str) -> tuple[int, Json]:
        return (200, {"status": "ok"}) if is_well else (503, error_body(503, trouble))

    return {
        "/health": answer(
            service.can_serve(), "the cluster cannot serve a request now; /v1/cluster shows why"
        ),
        "/live": answer(
            service.is_live,
            "the orchestrator has failed, and needs a restart; its log has the cause",
        ),
    }


def _guard(access: Access, keyless_paths: frozenset[str]) -> Middleware:
    """Checks who is calling, answers CORS preflights, and gives every failure OpenAI's shape."""

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if access.api_key is None and request.path not in PROBE_PATHS:
                access.browsers.require_allowed(request.method, request.headers)
            if is_preflight(request.method, request.headers):  # a browser sends no key with it
                return web.Response(
                    status=204, headers=access.browsers.preflight_headers(request.headers)
                )
            if request.path not in keyless_paths:
                access.require_key(request.headers.get("Authorization"))
            return await handler(request)
        except Exception as error:
            failure = _report(request, error)
            return _json(failure.body, failure.status, failure.headers)

    return guard


def _require_local_caller(http: web.Request) -> None:
    """Refuses the names and the pages that only `allowed_hosts` and `allowed_origins` let in."""
    try:
        BrowserPolicy().require_allowed(http.method, http.headers)
    except HttpError:
        raise AccessError(
            "this server has no API key, so it answers this only at localhost or an IP address, and to no web page"
        ) from None


def _report(http: web.Request, error: Exception) -> HttpError:
    failure = _as_http_error(http, error)
    if request_id := _request_id(http):
        # Any other message may quote the request.
        cause = (
            f": {quoted(str(error))}"
            if isinstance(error, OverloadedError | UnavailableError)
            else ""
        )
        logger.info("X-Request-Id %r failed with %d%s", request_id, failure.status, cause)
    return failure


def _as_http_error(http: web.Request, error: Exception) -> HttpError:
    route = f"{http.method} {quoted(http.path)}"
    match error:
        case web.RequestPayloadError():
            return HttpError(400, f"the body cannot be read: {error}")
        case web.HTTPNotFound():
            return HttpError(404, f"there is no route {route}")
        case web.HTTPMethodNotAllowed():
            allowed = error.headers["Allow"]
            return HttpError(
                405, f"{route} is not allowed; use {allowed}", headers={"Allow": allowed}
            )
    return as_http_error(route, error)


async def _add_cors_headers(
    browsers: BrowserPolicy, http: web.Request, response: web.StreamResponse
) -> None:
    response.headers.update(browsers.cors_headers(http.headers))


async def _echo_request_id(http: web.Request, response: web.StreamResponse) -> None:
    if request_id := _request_id(http):
        response.headers["X-Request-Id"] = request_id


def _request_id(http: web.Request) -> str:
    """The client's own name for the request, as printable ASCII."""
    return re.sub(r"[^ -~]", "?", http.headers.get("X-Request-Id", "")[:MAX_REQUEST_ID_CHARS])


def _json(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(body),
        status=status,
        headers=headers,
        content_type="application/json",
    )
