"""As much of the Hugging Face Hub as a download needs, for one private model."""

import base64
import hashlib
import json
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

NAME = "team/tiny"
TOKEN = "hf_secret"
COMMIT = "c0" * 20
PASSWORD = "of-a-mirror"
_ACCEPTED = (f"Bearer {TOKEN}", f"Basic {base64.b64encode(f'user:{PASSWORD}'.encode()).decode()}")
_NEWER_COMMIT = "d1" * 20  # as with a mirror, the index names it before its files are there


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        files = self.server.files
        if self.headers["Authorization"] not in _ACCEPTED:
            return self.send_error(401)
        if _NEWER_COMMIT in path:
            return self.send_error(404)
        if self.command == "GET":
            self.server.served[self.client_address[0], path] += 1
        if "/resolve/" in path:
            body = files[path.partition("/resolve/")[2].partition("/")[2]]
        elif "/tree/" in path:
            listing = [
                {"type": "file", "path": name, "size": len(data), "oid": _tag(data)}
                for name, data in files.items()
            ]
            body = json.dumps(listing).encode()
        else:
            body = json.dumps(
                {"id": NAME, "sha": COMMIT if COMMIT in path else _NEWER_COMMIT}
            ).encode()
        self.send_response(200)
        for header in {
            "X-Repo-Commit": COMMIT,
            "ETag": f'"{_tag(body)}"',
            "Content-Length": len(body),
        }.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def _tag(data):
    return hashlib.sha1(data).hexdigest()


def use_hub(monkeypatch, url):
    """Does for this process what HF_ENDPOINT does for a new one."""
    # it reads its environment as it is imported, which others set first
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)


@contextmanager
def mock_hub(folder, host="127.0.0.1"):
    """Gives its URL, and how often each caller has fetched each path."""
    with ThreadingHTTPServer((host, 0), _Handler) as server:
        paths = [path for path in folder.rglob("*") if path.is_file()]
        server.files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        server.served = Counter()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://{host}:{server.server_port}", server.served
        finally:
            server.shutdown()
