"""The OpenAI-compatible HTTP server: its routes, its access check and its streamed responses.

vLLM's counterpart is `entrypoints/openai/api_server.py`. A completion or a chat starts in
`HttpRoutes._generate`, which leaves all that is not HTTP to `openai/serving.py`.
"""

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
from orchestrator.frontends.access import AccessPolicy
from orchestrator.frontends.browser_policy import BrowserPolicy, is_preflight
from orchestrator.frontends.bug_log import aiohttp_log
from orchestrator.frontends.dashboard.files import DashboardFiles
from orchestrator.frontends.http import bodies
from orchestrator.frontends.http.listener import HttpListener
from orchestrator.frontends.limits import CallBudget, SizeReporter
from orchestrator.frontends.openai import serving
from orchestrator.frontends.openai.errors import HttpError, as_http_error, error_body
from orchestrator.frontends.openai.event_stream import EventStream, encode_event
from orchestrator.frontends.openai.json_errors import quoted
from orchestrator.frontends.openai.json_fields import Json
from orchestrator.frontends.openai.requests import (
    BodyT,
    ChatCompletionRequest,
    CompletionRequest,
    DetokenizeRequest,
    TokenizeRequest,
)
from orchestrator.frontends.openai.responses import OpenAIResponse, model_card, unwrap_result
from orchestrator.frontends.openai.transcriptions import transcribe
from orchestrator.service.service import ResponseStream, Service, trace_parent
from orchestrator.utils.thread_pools import HUGE_BYTES, run_in_pool, run_in_pool_if_large

log = logging.getLogger("baton")

MAX_REQUEST_ID_CHARS = 200
# This timeout also ends an idle connection, so it exceeds the 60 s for which proxies keep one.
HEADERS_TIMEOUT_S = 75.0
SHUTDOWN_WAIT_S = 0.25  # aiohttp waits this long twice before it cancels a handler
MAX_UNSENT_EVENTS = 512
PROBE_PATHS = frozenset({"/health", "/live"})


class HttpServer:
    """A running HTTP server, as `start_http_server` returns it."""

    def __init__(self, runner: web.AppRunner, listener: HttpListener, budget: CallBudget) -> None:
        self._runner = runner
        self._listener = listener
        self._budget = budget
        self.port = listener.port

    @property
    def has_pending_responses(self) -> bool:
        """Whether any request with a body is still being read or served."""
        return self._budget.num_open_calls > 0

    async def stop(self) -> None:
        """Frees the port, and cuts off the requests that are still open."""
        await self._listener.close()
        await self._runner.cleanup()


async def start_http_server(
    service: Service,
    host: str,
    port: int,
    access: AccessPolicy | None = None,
    keep_alive_s: float = ClusterConfig.keep_alive_seconds,
) -> HttpServer:
    """Starts the server. Port 0 picks a free port. Raises OSError if it cannot bind the address."""
    access = access or AccessPolicy()
    budget = CallBudget()
    routes = HttpRoutes(service, access, budget, keep_alive_s)
    dashboard = DashboardFiles()
    middleware = _make_middleware(access, keyless_paths=PROBE_PATHS | dashboard.paths)
    app = web.Application(middlewares=[middleware])
    app.add_routes(routes.route_table() + dashboard.route_table())
    app.on_response_prepare.append(_echo_request_id)
    app.on_response_prepare.append(partial(_add_cors_headers, access.browser_policy))
    runner = web.AppRunner(
        app,
        # A disconnect cancels the handler. It then exits `service.stream`, which cancels the
        # request in the workers.
        handler_cancellation=True,
        shutdown_timeout=SHUTDOWN_WAIT_S,
        keepalive_timeout=HEADERS_TIMEOUT_S,
        access_log=None,
        logger=aiohttp_log,
    )
    await runner.setup()
    assert runner.server
    try:
        listener = HttpListener(
            protocol_factory=runner.server,
            get_probe_responses=partial(_probe_responses, service),
            host=host,
            port=port,
            tls=access.tls.context if access.tls else None,
        )
        return HttpServer(runner, listener, budget)
    except BaseException:
        await runner.cleanup()
        raise


class HttpRoutes:
    """The handlers of every route but the dashboard's static files."""

    def __init__(
        self, service: Service, access: AccessPolicy, budget: CallBudget, keep_alive_s: float
    ) -> None:
        self._service = service
        self._access = access
        self._budget = budget
        self._keep_alive_s = keep_alive_s
        self._started_at = int(time.time())

    def route_table(self) -> list[web.RouteDef]:
        return [
            *(web.post(url, self._generate) for url in serving.GENERATION_ROUTES),
            *(web.post(url, self._embed_or_rerank) for url in serving.POOLING_ROUTES),
            web.post(serving.TRANSCRIPTION_ROUTE, self._transcribe),
            web.get("/v1/models", self._list_models),
            web.get("/v1/models/{name:.+}", self._get_model),  # Hugging Face names have a slash
            web.post("/tokenize", self._tokenize),
            web.post("/detokenize", self._detokenize),
            web.get("/health", self._probe),
            web.get("/live", self._probe),
            web.get("/v1/cluster", self._get_cluster),
            web.get("/v1/stats", self._get_stats),
            web.get("/v1/debug_tensors", self._get_debug_tensors),
            web.get("/metrics", self._get_metrics),
            web.get("/dashboard/data", self._get_dashboard_data),
        ]

    async def _generate(self, http_request: web.Request) -> web.StreamResponse:
        """Serves /v1/completions and /v1/chat/completions, streamed or not."""
        self._begin_inference(http_request)
        body_type = serving.GENERATION_ROUTES[http_request.path]
        body: CompletionRequest | ChatCompletionRequest
        async with (
            self._read_body(http_request, body_type) as (body, size, report_size),
            serving.generate(self._service, body, size, report_size) as (stream, openai_response),
        ):
            if request_id := _request_id(http_request):
                global_ids = ", ".join(map(str, stream.global_ids))
                log.info("X-Request-Id %r has global ID %s", request_id, global_ids)
            if not body.stream:
                data = await serving.collect_full_response(stream, openai_response, body)
                return web.Response(body=data, content_type="application/json")
            unwrap = partial(unwrap_result, has_allotted_time=body.allotted_time_ms is not None)
            return await self._stream_events(http_request, stream, openai_response, unwrap)

    async def _stream_events(
        self,
        http_request: web.Request,
        stream: ResponseStream,
        openai_response: OpenAIResponse,
        unwrap: Callable[[Response], Result],
    ) -> web.StreamResponse:
        """Sends the results as server-sent events. Every streamed token passes through this loop.

        An error before the first write is raised, and so gets its own HTTP status. A later error
        becomes the stream's last event.
        """
        events = EventStream(http_request)
        unsent: list[bytes] = []
        with suppress(ConnectionError):  # the client has left
            try:
                with events.keep_alive(self._keep_alive_s):
                    while responses := await stream.next():
                        for response in responses:
                            # A client with a long backlog must not monopolise the event loop.
                            if len(unsent) > MAX_UNSENT_EVENTS:
                                await events.flush(unsent)
                                await asyncio.sleep(0)
                            global_id = response.global_id
                            result = unwrap(response)
                            # Encoding a prompt's log-probs can take a large part of a second.
                            if openai_response.num_pending_echoes:
                                encode = partial(openai_response.encode_events, global_id, result)
                                unsent += await run_in_pool(HUGE_BYTES, encode)
                            else:
                                unsent += openai_response.encode_events(global_id, result)
                        await events.flush(unsent)
                if openai_response.ends_with_usage:
                    unsent.append(encode_event(openai_response.usage_chunk()))
                unsent.append(b"data: [DONE]\n\n")
            except Exception as error:
                if isinstance(error, ConnectionError) or not events.response.prepared:
                    raise
                unsent.append(encode_event(_report_error(http_request, error).body))
            await events.response.write_eof(b"".join(unsent))
        return events.response

    async def _embed_or_rerank(self, http_request: web.Request) -> web.Response:
        self._begin_inference(http_request)
        body_type = serving.POOLING_ROUTES[http_request.path]
        async with self._read_body(http_request, body_type) as (body, size, _):
            data = await serving.serve_pooling(self._service, body, size)
        return web.Response(body=data, content_type="application/json")

    async def _transcribe(self, http_request: web.Request) -> web.Response:
        self._begin_inference(http_request)
        with self._budget.open_call() as report_size:
            file, fields = await bodies.read_form(http_request, report_size)
            transcription = await transcribe(self._service, file, fields, report_size)
        if isinstance(transcription, str):
            return web.Response(text=transcription, headers={"X-Content-Type-Options": "nosniff"})
        return _json_response(transcription)

    async def _list_models(self, http_request: web.Request) -> web.Response:
        names = [*self._service.served_names, *self._service.adapters.by_name]
        return _json_response({"object": "list", "data": list(map(self._model_card, names))})

    async def _get_model(self, http_request: web.Request) -> web.Response:
        name = http_request.match_info["name"]
        serving.require_served_model(self._service, name)
        return _json_response(self._model_card(name))

    async def _tokenize(self, http_request: web.Request) -> web.Response:
        async with self._read_body(http_request, TokenizeRequest) as (body, size, report_size):
            request = await run_in_pool_if_large(size, body.to_request)
            request = await serving.attach_images(
                self._service, request, body.messages or [], size=size, report_size=report_size
            )
            tokens = await self._service.tokenize(
                request, add_special_tokens=body.add_special_tokens is not False
            )
        return _json_response(
            {"count": len(tokens), "max_model_len": self._service.max_seq_len, "tokens": tokens}
        )

    async def _detokenize(self, http_request: web.Request) -> web.Response:
        async with self._read_body(http_request, DetokenizeRequest) as (body, _, _):
            return _json_response({"prompt": await self._service.detokenize(body.tokens)})

    async def _probe(self, http_request: web.Request) -> web.Response:
        """Serves the health probes that the connection acceptor does not answer itself.

        Those come under TLS, from a web page, or on a connection that has made another request.
        """
        status, body = _probe_responses(self._service)[http_request.path]
        response = _json_response(body, status)
        if not http_request.secure:
            response.force_close()  # so that the next probe reaches the acceptor
        return response

    async def _get_cluster(self, http_request: web.Request) -> web.Response:
        return _json_response(self._service.status())

    async def _get_stats(self, http_request: web.Request) -> web.Response:
        text = http_request.query.get("iterations")
        if text is not None and not re.fullmatch(r"-?[0-9]{1,9}", text):
            raise HttpError(400, f"iterations must be a whole number, not {quoted(text)}")
        iterations = None if text is None else int(text)
        return _json_response(await self._service.monitor.stats(iterations))

    async def _get_debug_tensors(self, http_request: web.Request) -> web.Response:
        self._access.require_administration()
        if self._access.api_key is None:
            _require_local_caller(http_request)
        worker = http_request.query.get("worker")
        if not worker:
            raise HttpError(400, "name a worker, as in ?worker=context-0")
        tensors = await self._service.debug_tensors(worker)
        return web.Response(
            body=tensors,
            content_type="application/octet-stream",
            headers={"Cache-Control": "no-store"},
        )

    async def _get_metrics(self, http_request: web.Request) -> web.Response:
        text = await self._service.monitor.metrics()
        if text is None:
            raise HttpError(404, "there are no metrics, because enable_metrics is false")
        return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def _get_dashboard_data(self, http_request: web.Request) -> web.Response:
        snapshot = self._service.monitor.dashboard(self._service.status())
        return _json_response(snapshot, headers={"Cache-Control": "no-store"})

    def _begin_inference(self, http_request: web.Request) -> None:
        """Joins the caller's trace, and checks that the model and the queue can take the request.

        Call this before the body is read, so that a refusal is quick and costs no memory.
        """
        trace_parent.set(http_request.headers.get("traceparent", ""))
        serving.require_supported_route(self._service, http_request.path)
        self._service.require_capacity()

    @asynccontextmanager
    async def _read_body(
        self, http_request: web.Request, body_type: type[BodyT]
    ) -> AsyncIterator[tuple[BodyT, int, SizeReporter]]:
        """Reads and parses a JSON body, which counts against the budget until the block ends.

        Yields the body, its size in bytes, and the function to which to report a larger size.
        """
        with self._budget.open_call() as report_size:
            data = await bodies.read_bytes(http_request, report_size)
            size = len(data)
            body = await serving.load_body(self._service, data, body_type)
            del data  # or the raw bytes would live as long as the request
            yield body, size, report_size

    def _model_card(self, name: str) -> Json:
        """Returns the /v1/models entry of the model, or of a LoRA adapter, which has a parent."""
        card = model_card(name, self._service.max_seq_len, self._started_at)
        if name not in self._service.model_names:
            card["parent"] = self._service.model_name
        return card


def _probe_responses(service: Service) -> dict[str, tuple[int, Json]]:
    """Returns the current status and body of each health probe, by path."""

    def respond(is_ok: bool, problem: str) -> tuple[int, Json]:
        return (200, {"status": "ok"}) if is_ok else (503, error_body(503, problem))

    return {
        "/health": respond(
            service.can_serve(), "the cluster cannot serve a request now; /v1/cluster shows why"
        ),
        "/live": respond(
            service.is_live,
            "the orchestrator has failed, and needs a restart; its log has the cause",
        ),
    }


def _make_middleware(access: AccessPolicy, keyless_paths: frozenset[str]) -> Middleware:
    """Returns the middleware that checks access, answers CORS preflights and formats errors."""

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if access.api_key is None and request.path not in PROBE_PATHS:
                access.browser_policy.require_allowed(request.method, request.headers)
            if is_preflight(request.method, request.headers):  # a preflight never has a key
                headers = access.browser_policy.preflight_headers(request.headers)
                return web.Response(status=204, headers=headers)
            if request.path not in keyless_paths:
                access.require_key(request.headers.get("Authorization"))
            return await handler(request)
        except Exception as error:
            http_error = _report_error(request, error)
            return _json_response(http_error.body, http_error.status, http_error.headers)

    return middleware


def _require_local_caller(http_request: web.Request) -> None:
    """Refuses the hosts and the pages that only `allowed_hosts` and `allowed_origins` let in."""
    try:
        BrowserPolicy().require_allowed(http_request.method, http_request.headers)
    except HttpError:
        raise AccessError(
            "this server has no API key, so it answers this only at localhost or an IP address, "
            "and to no web page"
        ) from None


def _report_error(http_request: web.Request, error: Exception) -> HttpError:
    """Converts an exception for the client, and logs it if the request has an X-Request-Id."""
    http_error = _convert_error(http_request, error)
    if request_id := _request_id(http_request):
        cause = ""
        # Only these two kinds have their message logged. Any other may quote the request.
        if isinstance(error, OverloadedError | UnavailableError):
            cause = f": {quoted(str(error))}"
        log.info("X-Request-Id %r failed with %d%s", request_id, http_error.status, cause)
    return http_error


def _convert_error(http_request: web.Request, error: Exception) -> HttpError:
    """Converts aiohttp's own exceptions, and leaves all others to `as_http_error`."""
    route = f"{http_request.method} {quoted(http_request.path)}"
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
    policy: BrowserPolicy, http_request: web.Request, response: web.StreamResponse
) -> None:
    response.headers.update(policy.cors_headers(http_request.headers))


async def _echo_request_id(http_request: web.Request, response: web.StreamResponse) -> None:
    if request_id := _request_id(http_request):
        response.headers["X-Request-Id"] = request_id


def _request_id(http_request: web.Request) -> str:
    """Returns the client's X-Request-Id, shortened and as printable ASCII, or an empty string."""
    request_id = http_request.headers.get("X-Request-Id", "")
    return re.sub(r"[^ -~]", "?", request_id[:MAX_REQUEST_ID_CHARS])


def _json_response(
    body: Json, status: int = 200, headers: dict[str, str] | None = None
) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(body),
        status=status,
        headers=headers,
        content_type="application/json",
    )
