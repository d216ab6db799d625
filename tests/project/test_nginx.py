"""The shipped nginx file, in front of two mock clusters."""

import hashlib
import json
import re
import shutil
import sys
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path

import pytest
from aiohttp import web

from benchmarks.behind_nginx import replace_once, running_nginx
from benchmarks.switch import SITE, SITE_ADDRESSES
from orchestrator.frontends.http.bodies import (
    MAX_BODY_BYTES,
    MAX_FIELD_BYTES,
    MAX_FIELDS,
    MAX_FILE_BYTES,
)
from orchestrator.frontends.openai.errors import OUT_OF_TRIES_CODE
from tests.support.mock_openai import MockServer

NGINX = shutil.which("nginx") or shutil.which("nginx", path=Path(sys.executable).parent)
PART_HEADER_BYTES = 1024
LARGEST_FORM_BYTES = MAX_FILE_BYTES + MAX_FIELDS * (MAX_FIELD_BYTES + PART_HEADER_BYTES)

needs_nginx = pytest.mark.skipif(not NGINX, reason="nginx is not on PATH")


class MockCluster(MockServer):
    """A server that records each request and replies with `status`, or hangs up if that is None."""

    def __init__(self):
        super().__init__()
        self.status = 200
        self.headers = {}
        self.requests = []

    def routes(self):
        return [web.route("*", "/{path:.*}", self._respond)]

    async def _respond(self, http):
        digest = hashlib.sha256(await http.content.read()).digest()
        self.requests.append((http.method, http.path_qs, http.host, digest))
        if self.status is None:
            http.transport.close()
        return web.Response(status=self.status or 200, headers=self.headers, text=self.url)


@pytest.fixture
def proxied():
    """Yields nginx's port, and the two clusters behind it."""
    with ExitStack() as stack:
        clusters = [stack.enter_context(MockCluster().on_a_thread()) for _ in SITE_ADDRESSES]
        site = SITE.read_text()
        for address, cluster in zip(SITE_ADDRESSES, clusters, strict=True):
            site = replace_once(site, address, cluster.url.removeprefix("http://"))
        yield stack.enter_context(running_nginx(NGINX, site)), *clusters


def post(port, body=b"{}"):
    with closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request("POST", "/v1/completions?a=b", body, {"Host": "llm.example:8080"})
        reply = connection.getresponse()
        return reply, reply.read().decode()


def test_it_allows_the_largest_body_that_baton_does():
    [megabytes] = re.findall(r"client_max_body_size (\d+)m;", SITE.read_text())
    assert int(megabytes) << 20 >= max(MAX_BODY_BYTES, LARGEST_FORM_BYTES)


@needs_nginx
@pytest.mark.parametrize("status", [503, None], ids=["draining", "gone"])
def test_the_second_cluster_gets_the_whole_request_under_the_clients_name(proxied, status):
    port, first, second = proxied
    first.status = status
    body = b"RIFF" * (LARGEST_FORM_BYTES // 4)
    reply, text = post(port, body)
    assert (reply.status, text) == (200, second.url)
    expected = ("POST", "/v1/completions?a=b", "llm.example:8080", hashlib.sha256(body).digest())
    assert first.requests == second.requests == [expected]


@needs_nginx
def test_other_responses_of_the_first_and_any_of_the_second_reach_the_client_unchanged(proxied):
    port, first, second = proxied
    for first.status in (200, 400, 429, 500):
        reply, text = post(port)
        assert (reply.status, text, second.requests) == (first.status, first.url, [])
    first.status = second.status = 503
    second.headers = {"x-should-retry": "false"}
    reply, text = post(port)
    assert (reply.status, text) == (503, second.url)
    assert reply.headers.get_all("x-should-retry") == ["false"]


@needs_nginx
def test_a_request_that_must_not_be_retried_does_not_reach_the_second_cluster(proxied):
    port, first, second = proxied
    first.status = 503
    first.headers = {
        "x-should-retry": "false",
        "X-Request-Id": "mine",
        "Access-Control-Allow-Origin": "*",
    }
    reply, text = post(port)
    assert (reply.status, reply.headers["Content-Type"]) == (503, "application/json")
    assert second.requests == []
    assert {name: reply.headers[name] for name in first.headers} == first.headers
    assert json.loads(text)["error"]["code"] == OUT_OF_TRIES_CODE
