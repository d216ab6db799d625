"""An OpenAI-compatible server with known timings, on an event loop whose clock is simulated."""

import asyncio
import json
import selectors
import threading
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field

from aiohttp import web


class _SkippingSelector(selectors.DefaultSelector):
    """A selector whose clock jumps to the next timer. So loopback bytes arrive in no time."""

    now = 0.0

    def select(self, timeout=None):
        ready = super().select(0.002 if timeout else timeout)
        if not ready and timeout:
            self.now += timeout
        return ready


class _SimulatedLoop(asyncio.SelectorEventLoop):
    """An event loop that runs on the skipping selector's clock."""

    def __init__(self):
        self._skipping = _SkippingSelector()
        super().__init__(self._skipping)

    def time(self):
        return self._skipping.now


def simulate(coroutine):
    """Runs a coroutine as `asyncio.run` does, but in simulated time."""
    with asyncio.Runner(loop_factory=_SimulatedLoop) as runner:
        return runner.run(coroutine)


@dataclass
class MockServer:
    """A server of `/v1/completions` with set latencies and faults, which records its requests.

    The load generator's probe gets its response at once, and is left out of `bodies`.
    """

    ttft_s: float = 0.0
    gap_s: float = 0.0
    tokens_per_chunk: int = 1
    models: tuple = ("mock",)
    api_key: str | None = None
    takes_token_ids: bool = True
    takes_extensions: bool = True
    wrong_usage: dict = field(default_factory=dict)
    faults: dict = field(default_factory=dict)  # by a request's index: a status, "drop" or "hang"
    bodies: list = field(default_factory=list)
    max_open: int = 0
    url: str = ""
    _num_open: int = 0

    @asynccontextmanager
    async def serving(self):
        app = web.Application()
        app.add_routes(self.routes())
        runner = web.AppRunner(app, handler_cancellation=True)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        try:
            yield self
        finally:
            await runner.cleanup()

    @contextmanager
    def on_a_thread(self):
        """Serves in real time, for callers that have a loop or a process of their own."""
        loop = asyncio.new_event_loop()
        serving = self.serving()
        loop.run_until_complete(serving.__aenter__())
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        try:
            yield self
        finally:
            asyncio.run_coroutine_threadsafe(serving.__aexit__(None, None, None), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()

    def routes(self):
        return [web.get("/v1/models", self._models), web.post("/v1/completions", self._completions)]

    async def before_first_token(self, body):
        await asyncio.sleep(self.ttft_s)

    async def between_tokens(self):
        await asyncio.sleep(self.gap_s)

    async def _models(self, http):
        if not self._is_authorized(http):
            return _error(401)
        return web.json_response({"data": [{"id": name} for name in self.models]})

    async def _completions(self, http):
        body = await http.json()
        if not self._is_authorized(http):
            return _error(401)
        if body["model"] not in self.models:
            return _error(404, f"no model {body['model']}")
        if isinstance(body["prompt"], list) and not self.takes_token_ids:
            return _error(400, "prompt must be text")
        has_extensions = "ignore_eos" in body or "continuous_usage_stats" in body["stream_options"]
        if has_extensions and not self.takes_extensions:
            return _error(400, "unknown field")
        if len(_tokens(body)) == body["max_tokens"] == 2:  # the probe
            return web.Response(
                body=_event({"choices": [{"text": "x", "finish_reason": "length"}]})
            )
        fault = self.faults.get(len(self.bodies))
        self.bodies.append(body)
        if isinstance(fault, int):
            return _error(fault, f"request {len(self.bodies) - 1} is refused")
        self._num_open += 1
        self.max_open = max(self.max_open, self._num_open)
        try:
            return await self._stream(http, body, fault)
        finally:
            self._num_open -= 1

    async def _stream(self, http, body, fault):
        reply = web.StreamResponse()
        await reply.prepare(http)
        await reply.write(b": keep-alive\n\n")
        await self.before_first_token(body)
        usage = {"prompt_tokens": len(_tokens(body)), "completion_tokens": body["max_tokens"]}
        for count in range(self.tokens_per_chunk, body["max_tokens"] + 1, self.tokens_per_chunk):
            if count > self.tokens_per_chunk:
                await self.between_tokens()
            await reply.write(
                _event({"choices": [{"text": "x"}], "usage": usage | {"completion_tokens": count}})
            )
            if fault == "hang":
                await asyncio.Event().wait()
            if fault == "drop":
                http.transport.close()
                return reply
        await reply.write(
            _event({"choices": [], "usage": usage | self.wrong_usage}) + b"data: [DONE]\n\n"
        )
        return reply

    def _is_authorized(self, http):
        return not self.api_key or http.headers.get("Authorization") == f"Bearer {self.api_key}"


def _tokens(body):
    return body["prompt"] if isinstance(body["prompt"], list) else body["prompt"].split()


def _event(data):
    return f"data: {json.dumps(data)}\n\n".encode()


def _error(status, message="not allowed"):
    return web.json_response({"error": {"message": message}}, status=status)
