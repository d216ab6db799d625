"""An HTTP proxy on loopback that records each request, and passes nothing on."""

import socketserver
import threading
from contextlib import contextmanager

PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")


class _Handler(socketserver.StreamRequestHandler):
    def handle(self):
        self.server.asked.append(self.rfile.readline().decode().strip())
        self.wfile.write(b"HTTP/1.1 502 Bad Gateway\r\nContent-Length: 0\r\n\r\n")


@contextmanager
def mock_proxy():
    """Yields its URL, and the list that gets the first line of each request."""
    with socketserver.TCPServer(("127.0.0.1", 0), _Handler) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}", server.asked
        finally:
            server.shutdown()
