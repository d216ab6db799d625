"""Image parts and their URLs. The only server is the test's own, on loopback."""

import asyncio
import base64
import json
import socket
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from baton import InvalidRequestError, OverloadedError
from orchestrator.frontends.limits import CallBudget
from orchestrator.frontends.openai import image_urls, serving
from orchestrator.frontends.openai.requests import ChatCompletionRequest, parse_body

FILE = bytes(range(256))
ENCODED = base64.b64encode(FILE).decode()
DATA_URL = f"data:image/png;base64,{ENCODED}"


class ImageSite:
    """A web server that serves images, well or badly, and records the requests that it gets."""

    def __init__(self):
        self.seen = []

    async def handle(self, request):
        self.seen.append(request)
        match request.path:
            case "/to":
                raise web.HTTPFound(request.query.get("url", "/to"), headers={"Set-Cookie": "a=b"})
            case "/missing":
                raise web.HTTPNotFound()
            case "/endless" | "/stalled":
                response = web.StreamResponse()
                await response.prepare(request)
                while True:
                    await response.write(b"x" * (1 << 20 if request.path == "/endless" else 1))
                    await asyncio.sleep(0.001)
        return web.Response(
            body=request.query.get("text", "").encode() * int(request.query.get("times", 1))
        )

    def build_request(self, *parts, hosts=("127.0.0.1",), takes_images=True, budget=None):
        """Returns the `Request` of a chat with these parts.

        A string stands for an image's URL, in which PORT becomes this site's port.
        """
        parts = [
            {"type": "image_url", "image_url": {"url": part}} if isinstance(part, str) else part
            for part in parts
        ]
        limits = SimpleNamespace(takes_images=takes_images)
        service = SimpleNamespace(model_name="m", allowed_media_domains=hosts, limits=limits)

        async def run():
            async with RawTestServer(self.handle) as server:
                data = json.dumps({"messages": [{"role": "user", "content": parts}]})
                data = data.replace("PORT", str(server.port))
                body = parse_body(data.encode(), ChatCompletionRequest)
                with CallBudget(budget).open_call() as report_size:
                    return await serving.attach_images(
                        service, body.to_requests()[0], body.messages, len(data), report_size
                    )

        return asyncio.run(run())


@pytest.fixture
def site():
    return ImageSite()


def test_images_keep_their_positions_among_the_text(site):
    text = {"type": "text", "text": "a"}
    image = {"type": "image"}
    request = site.build_request(
        "http://127.0.0.1:PORT/to?url=/%3Ftext=first",
        text,
        DATA_URL,
        "HTTP://127.0.0.1:PORT?text=3",
    )
    assert request.messages == [{"role": "user", "content": [image, text, image, image]}]
    assert [loaded.data for loaded in request.images] == [b"first", FILE, b"3"]
    assert not any("Cookie" in fetch.headers for fetch in site.seen)


@pytest.mark.parametrize(
    "given",
    [
        DATA_URL,
        {"url": DATA_URL, "detail": "auto"},
        {"url": DATA_URL.rstrip("="), "detail": "high"},
        {"url": "DATA:;name=a.png;BASE64," + base64.encodebytes(FILE).decode(), "detail": None},
    ],
    ids=range(4),
)
def test_a_data_url_is_read_as_clients_write_it(site, given):
    request = site.build_request({"type": "image_url", "image_url": given}, hosts=())
    assert request.images[0].data == FILE


@pytest.mark.parametrize(
    ("part", "refusal"),
    [
        ({"type": "image_url", "image_url": {}}, "url"),
        (
            {"type": "image_url", "image_url": {"url": DATA_URL, "detail": "low"}},
            "`detail` is not supported",
        ),
        ({"type": "input_audio"}, "'input_audio' are not supported"),
        ("data:image/png,abc", "must begin like"),
        ("data:image/png;base64,", "is empty"),
        (DATA_URL + "é", "not valid base64"),
        ("file:///a.png", "must begin with data:"),
        (ENCODED, "must begin with data:"),
        (ENCODED * 100, "more than 8000 characters"),
        ("http://127.0.0.1:x/", "malformed"),
        ("http://localhost:PORT/", "'localhost' is not in the server's allowed_media_domains"),
        ("http://127.0.0.1@localhost:PORT/", "'localhost' is not in"),
        ("http://127.0.0.1.localhost:PORT/", "is not in"),
        ("http://me:secret@127.0.0.1:PORT/", "user or a password"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_part_is_refused_by_its_path_before_anything_is_fetched(site, part, refusal):
    with pytest.raises(
        InvalidRequestError, match=rf"^messages\[0\]\.content\[1\].*{refusal}"
    ) as raised:
        site.build_request("http://127.0.0.1:PORT/?text=a", part)
    assert len(str(raised.value)) < 200
    assert site.seen == []


@pytest.mark.parametrize(
    ("count", "settings", "refusal"),
    [
        (1, {"hosts": ()}, "allowed_media_domains"),
        (1, {"takes_images": False}, "takes no images"),
        (17, {}, "most 16"),
    ],
)
def test_nothing_is_fetched_for_a_request_that_cannot_run(site, count, settings, refusal):
    with pytest.raises(InvalidRequestError, match=refusal):
        site.build_request(*["http://127.0.0.1:PORT/?text=a"] * count, **settings)
    assert site.seen == []


@pytest.mark.parametrize(
    ("path", "refusal", "num_calls"),
    [
        ("/missing", "status is 404", 1),
        ("/", "is empty", 1),
        ("/to", "more than 3 times", 4),
        ("/to?url=http://localhost:PORT/", "another host", 1),
        ("/to?url=file:///a.png", "another host", 1),
        ("/endless", "at most 16 MiB", 1),
    ],
)
def test_a_fetch_that_goes_wrong_names_the_part_and_the_cause(site, path, refusal, num_calls):
    with pytest.raises(
        InvalidRequestError, match=rf"content\[0\].image_url: cannot fetch.*{refusal}"
    ):
        site.build_request(f"http://127.0.0.1:PORT{path}", hosts=("127.0.0.1", "localhost"))
    assert len(site.seen) == num_calls


def test_a_requests_images_share_its_limits_and_count_against_the_budget(site, monkeypatch):
    large = f"http://127.0.0.1:PORT/?text=a&times={9 << 20}"
    assert len(site.build_request(large).images[0].data) == 9 << 20
    with pytest.raises(InvalidRequestError, match="at most 16 MiB"):
        site.build_request(large, large)
    with pytest.raises(OverloadedError):
        site.build_request(large, budget=8 << 20)
    monkeypatch.setattr(image_urls, "FETCH_TIMEOUT_S", 0.05)
    with pytest.raises(InvalidRequestError, match="did not arrive within"):
        site.build_request("http://127.0.0.1:PORT/stalled")


def test_the_environments_proxy_is_not_used(site, monkeypatch):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{refusing.getsockname()[1]}"
        monkeypatch.setenv("http_proxy", address)
        monkeypatch.setenv("no_proxy", "")
        assert site.build_request("http://127.0.0.1:PORT/?text=a").images[0].data == b"a"
        with pytest.raises(InvalidRequestError, match=r"from 127\.0\.0\.1: ClientConnectorError$"):
            site.build_request(address)


def test_a_tool_result_that_only_names_the_type_image_url_is_data():
    result = [{"type": "image_url", "count": 3}]
    data = json.dumps({"messages": [{"role": "tool", "content": result}]}).encode()
    body = parse_body(data, ChatCompletionRequest)
    [request] = body.to_requests()
    assert json.loads(request.messages[0]["content"]) == result
    attaching = serving.attach_images(None, request, body.messages, len(data), report_size=None)
    assert asyncio.run(attaching) is request
