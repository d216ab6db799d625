"""Which key `baton bench` sends to a server, and that no key appears in what the commands print."""

import asyncio

import pytest
from aiohttp import web

from baton import BatonError, ConfigError
from orchestrator.cli.bench import api_keys, command
from orchestrator.cli.bench.endpoint import connect, parse_api_url
from orchestrator.cli.main import new_parser
from tests.support.mock_openai import MockServer
from tests.support.mock_proxy import PROXY_VARIABLES, mock_proxy

KEY = "sk-sesame/1"


@pytest.fixture(autouse=True)
def both_keys(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "openai")
    monkeypatch.setenv("BATON_API_KEY", "baton")
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)


class RecordingServer(MockServer):
    """A server that records each Authorization header that it is shown."""

    def __init__(self, **options):
        super().__init__(**options)
        self.shown = set()

    def _is_authorized(self, http):
        self.shown.add(http.headers.get("Authorization"))
        return super()._is_authorized(http)


def bench(url, *flags):
    command.run(new_parser("").parse_args(["bench", url, "--requests", "1", *flags]))


@pytest.mark.parametrize(
    ("changes", "flags", "expected"),
    [
        ({}, [], "Bearer baton"),
        ({"BATON_API_KEY": ""}, [], None),
        ({}, ["--api-key", "given"], "Bearer given"),
        ({"OPENAI_BASE_URL": "{url}/v1"}, [], "Bearer openai"),
        ({"OPENAI_BASE_URL": "http://127.0.0.1:1/v1", "BATON_API_KEY": ""}, [], None),
    ],
)
def test_a_local_server_gets_only_its_own_key_and_no_proxy_sees_it(
    changes, flags, expected, monkeypatch
):
    with RecordingServer().on_a_thread() as server, mock_proxy() as (proxy_url, asked):
        variables = changes | dict.fromkeys(PROXY_VARIABLES, proxy_url) | {"no_proxy": ""}
        for name, value in variables.items():
            monkeypatch.setenv(name, value.format(url=server.url))
        bench(server.url, *flags)
    assert (server.shown, asked) == ({expected}, [])


def test_openais_key_goes_to_openai_unless_it_belongs_to_another_base_url(monkeypatch):
    key_for = api_keys.key_from_environment
    assert key_for("https://API.openai.com:443") == "openai"
    for url in (
        "api.openai.com",
        "https://api.openai.com.evil.example",
        "https://api.openai.com:8443",
    ):
        assert key_for(url) is None
    monkeypatch.setenv("OPENAI_BASE_URL", "https://gateway.example/v1")
    assert key_for("https://gateway.example") == "openai"
    assert key_for("https://api.openai.com") is None


def test_a_remote_server_gets_no_key_unasked(monkeypatch):
    monkeypatch.setattr(api_keys, "is_this_machine", lambda host: False)
    with (
        RecordingServer(api_key="its own").on_a_thread() as other,
        pytest.raises(ConfigError, match="--api-key"),
    ):
        bench(other.url)
    assert other.shown == {None}


@pytest.mark.parametrize("model", [None, "mock"])
@pytest.mark.parametrize(
    "reply",
    [
        {
            "status": 401,
            "text": f'{{"error": {{"message": "Incorrect key: {KEY}"}}}}'.replace("/", "\\/"),
        },
        {"status": 500, "text": "." * 285 + f"Bearer {KEY}"},  # the message is cut inside the key
        {"status": 307, "headers": {"Location": f"/elsewhere?key={KEY}"}},
        {"status": 200, "text": f'data: {{"error": "{KEY} is out of credit"}}\n\n'},
    ],
)
def test_a_key_that_the_server_quotes_is_hidden_and_no_redirect_is_followed(reply, model):
    paths = []

    class QuotingServer(MockServer):
        def routes(self):
            return [web.route("*", "/{path:.*}", self._quote)]

        async def _quote(self, http):
            paths.append(http.path)
            return web.Response(**reply)

    async def run():
        async with QuotingServer().serving() as server, connect(server.url, model, KEY):
            pass

    with pytest.raises(BatonError) as failure:
        asyncio.run(run())
    assert "sk-s" not in str(failure.value)
    assert set(paths) == {"/v1/completions" if model else "/v1/models"}


def test_an_endpoint_does_not_show_its_key():
    async def run():
        async with MockServer().serving() as server, connect(server.url, None, KEY) as endpoint:
            return repr(endpoint)

    assert KEY not in asyncio.run(run())


@pytest.mark.parametrize(
    "url",
    ["http://h/v1?key=sesame", "me:sesame@h:port", "ftp://me:sesame@h", "http://me:sesame/1@h"],
)
def test_a_refused_url_is_not_shown_with_its_secret(url):
    with pytest.raises(ConfigError) as refusal:
        parse_api_url(url)
    assert "sesame" not in str(refusal.value)


@pytest.mark.parametrize(
    "call",
    [
        "bench URL --apikey sesame",
        "check a.yaml --api-key=sesame",
        "--api-key sesame status",
        "serve m --hf-token sesame",
    ],
)
def test_a_key_after_a_wrong_flag_is_not_printed(call, capsys):
    with pytest.raises(SystemExit):
        new_parser("").parse_args(call.split())
    message = capsys.readouterr().err
    assert "(hidden)" in message
    assert "sesame" not in message
