"""A mock of the Hugging Face Hub with one private model, and just enough API to download it."""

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
_BASIC_CREDENTIALS = base64.b64encode(f"user:{PASSWORD}".encode()).decode()
_AUTHORIZATIONS = (f"Bearer {TOKEN}", f"Basic {_BASIC_CREDENTIALS}")
# As on a mirror, the index names this commit before its files are there.
_NEWER_COMMIT = "d1" * 20


class _HubHandler(BaseHTTPRequestHandler):
    """Serves a file, the list of files, or the model's description, to an authorised caller."""

    def do_GET(self):
        path = self.path.partition("?")[0]
        files = self.server.files
        if self.headers["Authorization"] not in _AUTHORIZATIONS:
            return self.send_error(401)
        if _NEWER_COMMIT in path:
            return self.send_error(404)
        if self.command == "GET":
            self.server.served[self.client_address[0], path] += 1
        if "/resolve/" in path:
            body = files[path.partition("/resolve/")[2].partition("/")[2]]
        elif "/tree/" in path:
            listing = [
                {"type": "file", "path": name, "size": len(data), "oid": _etag(data)}
                for name, data in files.items()
            ]
            body = json.dumps(listing).encode()
        else:
            commit = COMMIT if COMMIT in path else _NEWER_COMMIT
            body = json.dumps({"id": NAME, "sha": commit}).encode()
        self.send_response(200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{_etag(body)}"')
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def _etag(data):
    return hashlib.sha1(data).hexdigest()


def use_hub(monkeypatch, url):
    """Points this process at a Hub, as HF_ENDPOINT does for a new process."""
    # This import is late: huggingface_hub reads the environment on import, after others set it.
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)


@contextmanager
def mock_hub(folder, host="127.0.0.1"):
    """Serves a folder as the model. Yields the URL, and a count of GETs by (client, path)."""
    with ThreadingHTTPServer((host, 0), _HubHandler) as server:
        paths = [path for path in folder.rglob("*") if path.is_file()]
        server.files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        server.served = Counter()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://{host}:{server.server_port}", server.served
        finally:
            server.shutdown()
