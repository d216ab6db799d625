"""Who may reach a server that has no key, and what an allowed web page may read."""

import asyncio
import socket
from contextlib import asynccontextmanager
from unittest.mock import AsyncMock, MagicMock

import aiohttp
import grpc
import pytest

from baton import ConfigError, OverloadedError, load_config
from baton.v1 import baton_pb2 as pb
from baton.v1.baton_pb2_grpc import BatonStub
from orchestrator import Cluster
from orchestrator.cli.check import check_cluster_file
from orchestrator.frontends.access import AccessPolicy, check_access_settings
from orchestrator.frontends.grpc.server import GrpcServer
from orchestrator.frontends.http.server import HttpRoutes, start_http_server
from orchestrator.frontends.openai.event_stream import EventStream
from tests.support.processes import baton

APP = "http://localhost:3000"
FOREIGN = "https://evil.example"
ANONYMOUS = {"hostname": "0.0.0.0", "allow_anonymous": True}
PREFLIGHT = {
    "Access-Control-Request-Method": "POST",
    "Access-Control-Request-Headers": "authorization,x-stainless-os",
}


@pytest.fixture(autouse=True)
def no_key_in_the_environment(monkeypatch):
    monkeypatch.delenv("BATON_API_KEY", raising=False)


@asynccontextmanager
async def serving(settings):
    """Yields a client session with a server that answers 429 to any completion that it lets in.

    The server listens on loopback, whatever hostname the settings have.
    """
    service = MagicMock(is_live=True, debug_tensors=AsyncMock(return_value=b""))
    service.limits.kind = "decoder"
    service.status.return_value = {}
    service.require_capacity.side_effect = OverloadedError("the queue is full")
    server = await start_http_server(
        service, "127.0.0.1", 0, AccessPolicy.from_config(load_config(settings))
    )
    try:
        async with aiohttp.ClientSession(f"http://127.0.0.1:{server.port}") as session:
            yield session
    finally:
        await server.stop()


def send_calls(settings, calls):
    """Returns the response to each call, which is a method, a path, headers and perhaps a body."""

    async def run():
        responses = []
        async with serving(settings) as session:
            for method, path, headers, *body in calls:
                response = await session.request(
                    method, path, headers=headers, data=body[0] if body else None
                )
                await response.read()
                responses.append(response)
        return responses

    return asyncio.run(run())


def read_error(response):
    return asyncio.run(response.json())["error"]


def admitted_hosts(settings, hosts):
    responses = send_calls(settings, [("GET", "/v1/cluster", {"Host": host}) for host in hosts])
    assert {response.status for response in responses} <= {200, 403}
    return [host for host, response in zip(hosts, responses, strict=True) if response.status == 200]


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "0", "192.0.2.7"])
def test_listening_beyond_loopback_needs_a_key_or_allow_anonymous(host, monkeypatch):
    with pytest.raises(ConfigError, match=r"BATON_API_KEY.*--allow-anonymous"):
        AccessPolicy.from_config(load_config({"hostname": host}))
    anonymous = {"hostname": host, "allow_anonymous": True}
    assert AccessPolicy.from_config(load_config(anonymous)).api_key is None
    assert (
        AccessPolicy.from_config(load_config({"hostname": host, "api_key": "key"})).api_key == "key"
    )
    monkeypatch.setenv("BATON_API_KEY", "other")
    assert AccessPolicy.from_config(load_config(anonymous)).api_key == "other"


def test_the_class_and_the_command_refuse_it_before_they_look_for_the_model():
    settings = {"model": "./none", "hostname": "0.0.0.0", "port": 0, "grpc_port": 0}
    with pytest.raises(ConfigError, match="allow_anonymous"), Cluster(settings):
        pass
    result = baton("serve", "./none", "--host", "0.0.0.0", "--port", 0, "--grpc-port", 0)
    assert result.returncode == 2
    assert result.stderr.startswith("baton: listening on 0.0.0.0 with no API key")


def test_a_file_that_leaves_its_key_to_the_environment_passes_the_check_with_a_warning(caplog):
    check_access_settings(load_config(ANONYMOUS))
    assert caplog.text == ""
    check_access_settings(load_config({"hostname": "0.0.0.0"}))
    assert "will need BATON_API_KEY" in caplog.text


@pytest.mark.parametrize(
    ("setting", "entry"),
    [
        *[
            ("allowed_hosts", host)
            for host in ("", "http://a.example", "a.example:8000", "a*.example", "a,b", "é.fr")
        ],
        *[
            ("allowed_origins", origin)
            for origin in ("", "null", "localhost:3000", f"{APP}/chat", "https://*.example")
        ],
    ],
)
def test_an_entry_that_no_request_could_match_is_refused(setting, entry, tmp_path):
    path = tmp_path / "cluster.yaml"
    path.write_text(f"{setting}: ['{entry}']", "utf-8")
    with pytest.raises(ConfigError, match=setting):
        AccessPolicy.from_config(load_config(path))
    with pytest.raises(ConfigError, match=setting):
        check_cluster_file(str(path))


def test_on_loopback_only_localhost_and_ip_addresses_are_answered():
    own = [
        "localhost",
        "LocalHost.:8000",
        "app.localhost:1",
        "127.0.0.1:9",
        "10.0.0.10",
        "[::1]:8000",
    ]
    foreign = [
        "evil.example:8000",
        "localhost.evil.example",
        "127.0.0.1.evil.example",
        "notlocalhost",
        "baton",
        "printer.local",
        "localhost@evil.example",
        "localhost:80.evil.example",
        "evil.example.",
    ]
    assert admitted_hosts({}, own + foreign) == own


def test_allow_anonymous_adds_the_names_that_nobody_can_register(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "Box.corp.example")
    own = [
        "baton:8000",
        "baton.prod.svc",
        "baton.prod.svc.cluster.local",
        "ip-1.ec2.internal",
        "box.corp.example",
    ]
    foreign = ["evil.example", "baton.local.evil.example", "other.corp.example", "evil.notlocal"]
    assert admitted_hosts(ANONYMOUS, own + foreign) == own


def test_allowed_hosts_adds_names():
    listed = ["llm.example.com:443", "a.b.corp.example", "localhost"]
    others = ["a.llm.example.com", "corp.example", "evilcorp.example"]
    settings = {"allowed_hosts": ["LLM.example.com", "*.corp.example", "::1"]}
    assert admitted_hosts(settings, listed + others) == listed
    assert admitted_hosts({"allowed_hosts": ["*"]}, others) == others


def test_a_refusal_names_the_setting_and_probes_pass_by_any_name():
    name = {"Host": "evil.example"}
    page = {"Origin": FOREIGN}
    calls = [("GET", "/", name), ("GET", "/metrics", page)]
    calls += [
        ("GET", path, headers) for path in ("/health", "/live") for headers in (name, name | page)
    ]
    by_name, by_page, *probes = send_calls({}, calls)
    assert "'evil.example' in the Host header" in read_error(by_name)["message"]
    assert "allowed_hosts" in read_error(by_name)["message"]
    assert (
        f"{FOREIGN!r} may not call this server: add it to its allowed_origins"
        in read_error(by_page)["message"]
    )
    assert [probe.status for probe in probes] == [200] * 4
    assert not any("Access-Control-Allow-Origin" in probe.headers for probe in probes)


@pytest.mark.parametrize(
    "settings", [{}, ANONYMOUS, {"allowed_hosts": ["*"], "allowed_origins": ["http://other"]}]
)
def test_no_foreign_page_gets_in_however_it_asks(settings):
    host = {"Host": "localhost:8000"}
    origins = [
        FOREIGN,
        "null",
        APP,
        "http://localhost",
        "http://127.0.0.1:8000",
        "http://localhost:8000.evil.example",
    ]
    # These bodies are sent as text/plain.
    calls = [("POST", "/v1/completions", host | {"Origin": origin}, "{}") for origin in origins]
    form = aiohttp.FormData({"file": "RIFF"}, default_to_multipart=True)
    embedded = host | {"Sec-Fetch-Site": "cross-site"}
    calls += [
        ("POST", "/v1/audio/transcriptions", host | {"Origin": FOREIGN}, form),
        ("OPTIONS", "/v1/completions", host | {"Origin": FOREIGN} | PREFLIGHT),
        ("GET", "/v1/cluster", host | {"Origin": FOREIGN}),
        ("GET", "/v1/cluster", embedded | {"Sec-Fetch-Dest": "script"}),
        (
            "GET",
            "/v1/cluster",
            embedded | {"Sec-Fetch-Dest": "iframe", "Sec-Fetch-Mode": "navigate"},
        ),
        ("GET", "/v1/cluster", host | {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "image"}),
        ("POST", "/v1/completions", embedded | {"Sec-Fetch-Dest": "document"}),  # a form
        ("POST", "/v1/completions", embedded | {"Origin": "https://localhost:8000"}),
    ]
    for response in send_calls(settings, calls):
        assert (response.status, read_error(response)["code"]) == (403, "origin_not_allowed"), (
            response.request_info
        )
        assert "Access-Control-Allow-Origin" not in response.headers


def test_the_dashboard_and_a_link_to_it_are_not_foreign():
    pages = [
        # Browsers send no Sec-Fetch-Site over plain HTTP.
        {"Host": "10.0.0.10:8000", "Origin": "http://10.0.0.10:8000"},
        {"Host": "[::1]:8000", "Origin": "http://[::1]:8000"},
        {"Host": "baton:443", "Origin": "https://baton"},
        # Here a proxy has rewritten Host.
        {"Origin": "https://llm.example.com", "Sec-Fetch-Site": "same-origin"},
    ]
    links = [
        {"Sec-Fetch-Site": site, "Sec-Fetch-Dest": "document"} for site in ("none", "cross-site")
    ]
    calls = [("POST", "/v1/completions", headers, "{}") for headers in pages]
    calls += [("GET", "/", headers) for headers in links]
    statuses = [response.status for response in send_calls(ANONYMOUS, calls)]
    assert statuses == [429] * len(pages) + [200] * len(links)


@pytest.mark.parametrize("key", [None, "key"])
def test_an_allowed_page_passes_its_preflight_and_reads_streams_errors_and_probes(key, monkeypatch):
    async def stream(self, http_request):
        events = EventStream(http_request)
        await events.flush([b"data: [DONE]\n\n"])
        return events.response

    monkeypatch.setattr(HttpRoutes, "_tokenize", stream)
    page = {"Origin": APP, "Sec-Fetch-Site": "cross-site"}
    keyed = page | {"Authorization": "Bearer key"}
    calls = [
        (
            "OPTIONS",
            "/v1/completions",
            page | PREFLIGHT | {"Access-Control-Request-Private-Network": "true"},
        ),
        ("GET", "/health", page),
        ("POST", "/tokenize", keyed),
        ("POST", "/v1/completions", keyed),
        ("GET", "/nowhere", keyed),
        ("GET", "/v1/cluster", page),
    ]
    if key:
        monkeypatch.setenv("BATON_API_KEY", key)
    responses = send_calls({"allowed_origins": ["HTTP://localhost:3000/"]}, calls)
    assert [response.status for response in responses] == [
        204,
        200,
        200,
        429,
        404,
        401 if key else 200,
    ]
    for response in responses:
        assert response.headers["Access-Control-Allow-Origin"] == APP
        assert response.headers["Vary"] == "Origin"
        exposed = response.headers["Access-Control-Expose-Headers"].lower().split(", ")
        assert {"x-request-id", "retry-after", "x-should-retry"} <= set(exposed)
        assert "Access-Control-Allow-Credentials" not in response.headers
    preflight = responses[0].headers
    assert "POST" in preflight["Access-Control-Allow-Methods"]
    assert preflight["Access-Control-Allow-Headers"] == PREFLIGHT["Access-Control-Request-Headers"]
    assert preflight["Access-Control-Allow-Private-Network"] == "true"


def test_a_key_is_enough_by_any_name_but_only_listed_pages_get_cors():
    keyed = {"Host": "llm.example.com", "Authorization": "Bearer key"}
    origins = [FOREIGN, "https://app.example", "chrome-extension://abc"]
    calls = [("GET", "/v1/cluster", keyed | {"Origin": origin}) for origin in origins]
    calls.append(("OPTIONS", "/v1/cluster", {"Origin": FOREIGN} | PREFLIGHT))
    responses = send_calls(
        {"api_key": "key", "allowed_origins": ["https://app.example:443", origins[2]]}, calls
    )
    assert [response.status for response in responses] == [200, 200, 200, 403]
    allowed = [response.headers.get("Access-Control-Allow-Origin") for response in responses]
    assert allowed == [None, *origins[1:], None]


def test_a_star_lets_every_page_in_but_not_to_the_debug_tensors():
    callers = [{"Origin": FOREIGN}, {"Origin": "null"}, {"Host": "evil.example"}, {}]
    calls = [
        ("GET", path, headers)
        for path in ("/v1/cluster", "/v1/debug_tensors?worker=a")
        for headers in callers
    ]
    responses = send_calls({"allowed_hosts": ["*"], "allowed_origins": ["*"]}, calls)
    assert [response.status for response in responses] == [200, 200, 200, 200, 401, 401, 401, 200]
    assert responses[0].headers["Access-Control-Allow-Origin"] == "*"


def test_no_web_page_can_call_the_grpc_port_of_a_server_with_no_key():
    service = MagicMock(drain=AsyncMock())

    async def run():
        server = GrpcServer(
            service,
            "127.0.0.1",
            0,
            AccessPolicy.from_config(load_config({"allowed_origins": ["*"]})),
        )
        await server.start()
        try:
            async with grpc.aio.insecure_channel(f"127.0.0.1:{server.port}") as channel:
                stub = BatonStub(channel)
                with pytest.raises(grpc.RpcError, match="a web page may not call"):
                    await stub.Drain(
                        pb.DrainTarget(worker="by a page"), metadata=[("origin", FOREIGN)]
                    )
                await stub.Drain(pb.DrainTarget(worker="by a program"))
        finally:
            await server.stop()

    asyncio.run(run())
    service.drain.assert_called_once_with("by a program")
