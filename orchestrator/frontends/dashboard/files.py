"""Serves the dashboard's static files. They hold no data, so they need no API key."""

from importlib.resources import files
from pathlib import PurePath

from aiohttp import web

_CONTENT_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # The next two together make the browser refuse innerHTML and its like.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_CONTENT_SECURITY_POLICY),
    "X-Content-Type-Options": "nosniff",
    # Under no-referrer, a browser may post with `Origin: null`, which the server refuses.
    "Referrer-Policy": "same-origin",
    # Otherwise a browser could run an old script against an upgraded server.
    "Cache-Control": "no-cache",
}


class DashboardFiles:
    """The files in `page/`, read into memory once, and the routes that serve them."""

    def __init__(self) -> None:
        self._by_path: dict[str, tuple[bytes, str]] = {}  # the content and its type
        for file in (files("orchestrator.frontends.dashboard") / "page").iterdir():
            if content_type := _CONTENT_TYPES.get(PurePath(file.name).suffix):
                path = "/" if file.name == "index.html" else f"/dashboard/{file.name}"
                self._by_path[path] = (file.read_bytes(), content_type)
        self.paths = frozenset(self._by_path)

    def route_table(self) -> list[web.RouteDef]:
        return [web.get(path, self._serve) for path in self._by_path]

    async def _serve(self, http_request: web.Request) -> web.Response:
        body, content_type = self._by_path[http_request.path]
        return web.Response(body=body, content_type=content_type, charset="utf-8", headers=_HEADERS)
