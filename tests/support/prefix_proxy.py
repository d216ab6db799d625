"""A reverse proxy that serves a server under a path, and can spoil its event streams."""

import asyncio

import aiohttp
from aiohttp import web

PREFIX = "/team/baton/"
_PASSED_HEADERS = (
    "Authorization",
    "Content-Type",
    "Content-Security-Policy",
    "X-Content-Type-Options",
)


class PrefixProxy:
    """A proxy for `upstream`. A test sets its fields to change what passes through."""

    def __init__(self, upstream):
        self.upstream = upstream
        self.added_fields = {}  # for the body of each POST
        self.stream_ending = None  # bytes that replace all but a stream's first events
        self.holds_streams = False  # after their first events, until the client leaves
        self.posts = []
        self.num_abandoned = 0

    async def start(self):
        app = web.Application()
        app.router.add_route("*", PREFIX + "{path:.*}", self._forward)
        self._session = aiohttp.ClientSession()
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}{PREFIX}"

    async def stop(self):
        await self._runner.cleanup()
        await self._session.close()

    async def _forward(self, request):
        path = request.match_info["path"]
        body = None
        if request.method == "POST":
            body = await request.json() | self.added_fields
            self.posts.append((path, body))
        url = f"{self.upstream}/{path}"
        headers = _filter_headers(request.headers)
        try:
            async with self._session.request(
                request.method, url, json=body, headers=headers
            ) as reply:
                content = await reply.read()
        except aiohttp.ClientError:
            return web.Response(status=502, text="Bad gateway")
        response = web.StreamResponse(status=reply.status, headers=_filter_headers(reply.headers))
        await response.prepare(request)
        spoils_streams = self.holds_streams or self.stream_ending is not None
        if spoils_streams and reply.content_type == "text/event-stream":
            first_events = content.split(b"\n\n")[:8]
            content = b"".join(event + b"\n\n" for event in first_events)
            content += self.stream_ending or b""
            if self.holds_streams:
                await response.write(content)
                await self._hold()
        await response.write_eof(content)
        return response

    async def _hold(self):
        try:
            await asyncio.Event().wait()
        finally:
            self.num_abandoned += 1


def _filter_headers(headers):
    return {name: headers[name] for name in _PASSED_HEADERS if name in headers}
