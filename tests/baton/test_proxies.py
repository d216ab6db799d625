"""Which calls of the gRPC clients go through an HTTP proxy."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import pytest

from baton import AsyncClient, Client, ConfigError, UnavailableError, proxies
from baton.v1 import baton_pb2 as pb
from orchestrator.cli.batch.grpc_caller import GrpcCaller
from orchestrator.monitoring.traces import Tracer
from tests.support.mock_proxy import PROXY_VARIABLES, mock_proxy


@pytest.fixture
def address():
    """Yields the address of a server with no TLS that can always enqueue."""
    reply = pb.CanEnqueueReply(can_enqueue=True).SerializeToString()
    methods = {"CanEnqueue": grpc.unary_unary_rpc_method_handler(lambda *_: reply)}
    server = grpc.server(
        ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("baton.v1.Baton", methods)]
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"127.0.0.1:{port}"
    server.stop(0).wait()


@pytest.fixture
def proxy(monkeypatch):
    for name in (*PROXY_VARIABLES, "no_proxy", "no_grpc_proxy", "BATON_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with mock_proxy() as url_and_requests:
        yield url_and_requests


def treat_loopback_as_remote(monkeypatch):
    """Makes loopback count as remote, so that no test has to name another machine."""
    monkeypatch.setattr(proxies, "is_this_machine", lambda host: False)


def call(address, **options):
    with Client(address, **options) as client, suppress(UnavailableError):
        return client.can_enqueue()


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("variable", PROXY_VARIABLES)
def test_no_client_sends_a_call_without_tls_to_the_environments_proxy(
    address, proxy, variable, is_remote, monkeypatch
):
    url, proxied_requests = proxy
    monkeypatch.setenv(variable, url)
    if is_remote:
        treat_loopback_as_remote(monkeypatch)

    async def call_async():
        async with AsyncClient(address) as client:
            return await client.can_enqueue()

    with GrpcCaller(address, is_shared=True) as batch_server:
        assert batch_server.can_enqueue()
    assert call(address)
    assert asyncio.run(call_async())
    assert proxied_requests == []


def test_traces_without_tls_do_not_go_to_the_environments_proxy(address, proxy, monkeypatch):
    url, proxied_requests = proxy
    monkeypatch.setenv("https_proxy", url)
    treat_loopback_as_remote(monkeypatch)
    tracer = Tracer(f"http://{address}", "tiny")
    tracer._tracer.start_span("request").end()
    tracer.close()  # it exports the span, which this server does not take
    assert proxied_requests == []


def test_a_call_with_tls_follows_the_environments_proxy_but_not_to_loopback(
    address, proxy, monkeypatch
):
    url, proxied_requests = proxy
    monkeypatch.setenv("https_proxy", url)
    call(address, tls=True)
    assert proxied_requests == []
    treat_loopback_as_remote(monkeypatch)
    call(address, tls=True)
    assert proxied_requests[0].startswith(f"CONNECT {address} ")


@pytest.mark.parametrize("by_variable", [False, True])
def test_a_proxy_that_is_asked_for_carries_any_call_but_to_loopback(
    address, proxy, by_variable, monkeypatch
):
    url, proxied_requests = proxy
    options = {} if by_variable else {"proxy": url}
    monkeypatch.setenv("BATON_PROXY", url if by_variable else "")
    assert call(address, **options)
    assert proxied_requests == []
    treat_loopback_as_remote(monkeypatch)
    assert not call(address, **options)
    assert proxied_requests[0].startswith(f"CONNECT {address} ")


@pytest.mark.parametrize(
    "url", ["socks5://me:sesame@proxy:1080", "me:sesame@proxy:3128", "https://me:sesame@proxy"]
)
def test_a_proxy_that_grpc_would_pass_over_is_refused_without_its_password(url):
    with pytest.raises(ConfigError, match="proxy must be a URL") as refusal:
        Client(proxy=url)
    assert "sesame" not in str(refusal.value)


def test_loopback_is_known_however_a_target_spells_it():
    local = [
        "localhost",
        "LOCALHOST.:1",
        "a.localhost:1",
        "127.8.0.1:1",
        "[::1]:1",
        "::1",
        "[::ffff:127.0.0.1]:1",
    ]
    local += [
        "0.0.0.0:1",
        "dns:///localhost:1",
        "dns:localhost:1",
        "ipv4:127.0.0.1:1,127.0.0.2:1",
        "ipv6:[::1]:1",
    ]
    remote = [
        "10.0.0.10:1",
        "localhost.example:1",
        "127.0.0.1.example",
        "[2001:db8::1]:1",
        "dns://127.0.0.1/box:1",
    ]
    assert [
        target for target in local + remote if proxies.proxy_options(target, has_tls=True)
    ] == local
