"""Serves the dashboard's page. Its files hold no data, so they need no key."""

from importlib.resources import files
from pathlib import PurePath

from aiohttp import web

_CONTENT_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # with the next, the browser refuses innerHTML and its like
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    # under no-referrer, a browser may post with `Origin: null`, which is refused
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",  # or an upgraded server could meet an old script
}


class DashboardFiles:
    def __init__(self) -> None:
        self._by_path = {
            "/" if file.name == "index.html" else f"/dashboard/{file.name}": (
                file.read_bytes(),
                content_type,
            )
            for file in (files("orchestrator.frontends.dashboard") / "page").iterdir()
            if (content_type := _CONTENT_TYPES.get(PurePath(file.name).suffix))
        }
        self.paths = frozenset(self._by_path)

    def table(self) -> list[web.RouteDef]:
        return [web.get(path, self._serve) for path in self._by_path]

    async def _serve(self, http: web.Request) -> web.Response:
        body, content_type = self._by_path[http.path]
        return web.Response(body=body, content_type=content_type, charset="utf-8", headers=_HEADERS)
