"""The API key, TLS, administration, and what one client can learn of another."""

import asyncio
import http.client
import json
import logging
import secrets
import ssl
import subprocess
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock
from urllib.parse import urlsplit

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from baton import (
    AccessError,
    AsyncClient,
    Client,
    ConfigError,
    InvalidRequestError,
    UnavailableError,
    load_config,
)
from baton.protobuf import CLIENT_TOKEN_HEADER
from baton.v1 import baton_pb2 as pb
from baton.v1.baton_pb2_grpc import BatonStub
from benchmarks.random_lora import save_lora_files
from orchestrator import Cluster
from orchestrator.frontends.access import AccessPolicy
from orchestrator.frontends.grpc.server import GrpcServer
from orchestrator.inputs.input_processor import InputProcessor
from tests.support.clusters import (
    ANY_PORTS,
    frozen,
    greedy,
    tokens_of,
    wait_until_clean,
    workers_of,
)
from tests.support.commands import baton_here
from tests.support.features import lora
from tests.support.input_processors import make_input_processor

pytestmark = pytest.mark.slow


KEY = "key-7f3a9c"
BEARER = {"Authorization": f"Bearer {KEY}"}
PRIVATE = "Quokka"  # stands for a prompt
CURVE = "ec -pkeyopt ec_paramgen_curve:"
TEMPLATE = "{{ raise_exception(messages[0].content) }}"


def make_certificate(folder, kind="rsa:2048", password="-nodes"):
    certfile = str(folder / "cert.pem")
    keyfile = str(folder / "key.pem")
    command = [
        "openssl",
        "req",
        "-x509",
        "-days",
        "1",
        "-subj",
        "/CN=baton",
        "-out",
        certfile,
        "-keyout",
        keyfile,
    ]
    command += [
        "-addext",
        "subjectAltName=IP:127.0.0.1,DNS:baton.test",
        "-newkey",
        *kind.split(),
        *password.split(),
    ]
    subprocess.run(command, check=True, capture_output=True)
    return {"ssl_certfile": certfile, "ssl_keyfile": keyfile}


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    return make_certificate(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="module")
def secured(cluster, pems):
    """A `Cluster` with a key and TLS on its own two ports, in front of `cluster`'s workers."""
    launched = (cluster._service, cluster._loop)
    with ExitStack() as stack:
        with mock.patch("orchestrator.cluster.launch", return_value=launched):
            running = stack.enter_context(Cluster({"api_key": KEY} | pems | ANY_PORTS))
        yield running


@pytest.fixture
def failing_template(cluster, tiny_model, tmp_path, monkeypatch):
    """Gives the shared cluster a chat template that fails, and quotes the prompt in its error."""
    template = tmp_path / "chat.jinja"
    template.write_text(TEMPLATE)
    failing = make_input_processor(tiny_model, {"chat_template": str(template)}, max_seq_len=512)
    tokenizer = cluster._service._input_runner._input_processor.tokenizer
    monkeypatch.setattr(tokenizer, "chat", failing.tokenizer.chat)


def connect(secured):
    context = ssl.create_default_context(cafile=secured.config.ssl_certfile)
    return closing(
        http.client.HTTPSConnection(urlsplit(secured.http_url).netloc, timeout=30, context=context)
    )


def call(secured, path, body=None, headers=None):
    with connect(secured) as connection:
        connection.request(
            "POST" if body else "GET", path, body and json.dumps(body), headers or {}
        )
        response = connection.getresponse()
        return response, json.load(response)


@pytest.mark.parametrize(
    "shown",
    [None, "", "Bearer", KEY, f"Basic {KEY}", f"Bearer {KEY}x", "Bearer key", "Bearer \xe9"],
)
def test_http_refuses_a_missing_or_wrong_key(secured, shown):
    for path, body in [
        ("/v1/completions", {"prompt": "a"}),
        ("/v1/cluster", None),
        ("/health/../v1/models", None),
    ]:
        response, reply = call(
            secured, path, body, None if shown is None else {"Authorization": shown}
        )
        assert (response.status, response.headers["WWW-Authenticate"]) == (401, "Bearer")
        assert reply["error"]["code"] == "invalid_api_key"


def test_the_key_opens_both_ports_and_health_needs_none(secured, monkeypatch):
    assert secured.http_url.startswith("https://")
    assert (
        call(secured, "/v1/completions", {"prompt": "a"}, {"Authorization": f"bearer {KEY}"})[
            0
        ].status
        == 200
    )
    assert [call(secured, path)[0].status for path in ("/health", "/live")] == [200, 200]
    with secured.client() as client:
        expected = tokens_of(client.generate(greedy([1, 2])))

    async def with_the_key_from_the_environment():
        async with AsyncClient(secured.grpc_address, ca_file=secured.config.ssl_certfile) as client:
            [responses] = (await client.run([greedy([1, 2])])).values()
            return tokens_of(responses)

    monkeypatch.setenv("BATON_API_KEY", KEY)
    assert asyncio.run(with_the_key_from_the_environment()) == expected


@pytest.mark.parametrize("metadata", [[], [("authorization", "Bearer other")]])
def test_every_grpc_method_but_health_needs_the_key(secured, metadata):
    methods = [
        f"/baton.v1.Baton/{each.name}" for each in pb.DESCRIPTOR.services_by_name["Baton"].methods
    ]
    credentials = grpc.ssl_channel_credentials(secured._access.tls.certificate_chain)
    with grpc.secure_channel(secured.grpc_address, credentials) as channel:
        for method in [*methods, "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"]:
            with pytest.raises(grpc.RpcError) as refusal:
                channel.unary_unary(method)(b"", metadata=metadata, timeout=30)
            assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED, method
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health_pb2.HealthCheckResponse.SERVING


def test_a_client_checks_the_certificate_and_neither_port_speaks_in_the_clear(secured):
    trusted = {"ca_file": secured.config.ssl_certfile}
    with secured.client(server_name="baton.test") as client:
        assert client.can_enqueue()
    for options, cause in [
        ({}, "if the server has TLS"),
        ({"tls": True}, "CERTIFICATE_VERIFY_FAILED"),
        (trusted | {"server_name": "other.test"}, "unavailable"),
    ]:
        with (
            Client(secured.grpc_address, **options) as client,
            pytest.raises(UnavailableError, match=cause),
        ):
            client.status()
    with (
        Client(secured.grpc_address, **trusted) as client,
        pytest.raises(AccessError, match="BATON_API_KEY"),
    ):
        next(client.generate(greedy([1])))
    with closing(
        http.client.HTTPConnection(urlsplit(secured.http_url).netloc, timeout=30)
    ) as plain:
        plain.request("GET", "/health")
        with pytest.raises((ConnectionError, http.client.BadStatusLine)):
            plain.getresponse()


def test_commands_take_the_key_and_the_certificate(secured):
    def baton(*arguments):
        server = ["--server", secured.grpc_address, "--ca-file", secured.config.ssl_certfile]
        return baton_here(*arguments, *server)

    refused = baton("drain", "--all", "--api-key", "other")
    assert (refused.returncode, refused.stderr) == (2, "baton: the API key is wrong\n")
    assert baton("drain", "--all", "--api-key", KEY).stdout == "The cluster is drained\n"
    assert "has drained" in baton("status", "--api-key", KEY).stdout
    assert [call(secured, path)[0].status for path in ("/health", "/live")] == [503, 200]
    assert call(secured, "/v1/completions", {"prompt": "a"}, BEARER)[0].status == 503
    assert baton("drain", "--all", "--undo", "--api-key", KEY).returncode == 0
    assert call(secured, "/health")[0].status == 200


def test_unusable_secrets_are_refused_before_the_model_is_read(pems, tmp_path_factory, monkeypatch):
    other = make_certificate(tmp_path_factory.mktemp("other"))
    locked = make_certificate(tmp_path_factory.mktemp("locked"), password="-passout pass:word")
    for settings, cause in [
        (pems | {"ssl_keyfile": other["ssl_keyfile"]}, "MISMATCH"),
        (pems | {"ssl_certfile": pems["ssl_keyfile"]}, "ssl_certfile .* holds no PEM certificate"),
        (pems | {"ssl_keyfile": pems["ssl_certfile"]}, "ssl_keyfile .* holds no PEM key"),
        (pems | {"ssl_keyfile": "/no/such.pem"}, "cannot read ssl_keyfile /no/such.pem"),
        (pems | {"ssl_keyfile": f"-----BEGIN PRIVATE KEY----- {KEY}"}, "not its contents"),
        (locked, "encrypted"),
        ({"api_key": f"{KEY}\n"}, "api_key must be"),
    ]:
        with (
            pytest.raises(ConfigError, match=cause) as refusal,
            Cluster({"model": "./none"} | settings | ANY_PORTS),
        ):
            pass
        assert KEY not in str(refusal.value)
    monkeypatch.setenv("BATON_API_KEY", "")
    with (
        pytest.raises(ConfigError, match="BATON_API_KEY"),
        Cluster({"model": "./none"} | ANY_PORTS),
    ):
        pass


@pytest.mark.parametrize("kind", ["ed25519", "rsa-pss", f"{CURVE}P-521"])
def test_a_certificate_that_grpc_cannot_serve_is_refused(tmp_path, kind):
    with pytest.raises(ConfigError, match="gRPC cannot serve"):
        AccessPolicy.from_config(load_config(make_certificate(tmp_path, kind)))


@pytest.mark.parametrize("curve", ["P-256", "P-384"])
def test_an_elliptic_key_is_served_from_one_file_as_windows_saves_it(
    cluster, tmp_path, curve, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))
    certificate, key = (
        Path(each).read_text() for each in make_certificate(tmp_path, CURVE + curve).values()
    )
    (tmp_path / "both.pem").write_text(certificate + key, "utf-8-sig", newline="\r\n")
    both = "~/both.pem"
    access = AccessPolicy.from_config(load_config({"ssl_certfile": both, "ssl_keyfile": both}))
    with another_port(cluster, access) as address, Client(address, ca_file=both) as client:
        assert client.can_enqueue()


def test_a_damaged_ca_file_is_named(pems, tmp_path):
    lines = Path(pems["ssl_certfile"]).read_text().splitlines(keepends=True)
    (tmp_path / "ca.pem").write_text("".join(lines[:3] + lines[4:]))
    with pytest.raises(ConfigError, match=r"ca\.pem holds no PEM certificate, or a damaged one"):
        Client(ca_file=tmp_path / "ca.pem")


@pytest.mark.parametrize(
    ("host", "is_exposed"),
    [
        ("127.0.0.1", False),
        ("localhost", False),
        ("::1", False),
        ("0.0.0.0", True),
        ("::", True),
        ("10.1.2.3", True),
    ],
)
def test_any_address_but_loopback_counts_as_exposed(host, is_exposed):
    assert (
        AccessPolicy.from_config(
            load_config({"hostname": host, "allow_anonymous": True})
        ).is_exposed
        == is_exposed
    )


@contextmanager
def another_port(cluster, access):
    async def start():
        server = GrpcServer(cluster._service, "127.0.0.1", 0, access)
        await server.start()
        return server

    server = cluster._loop.run(start())
    try:
        yield f"127.0.0.1:{server.port}"
    finally:
        cluster._loop.run(server.stop())


def test_an_exposed_server_takes_administration_only_with_a_key(cluster, tmp_path):
    with (
        another_port(cluster, AccessPolicy(is_exposed=True)) as address,
        Client(address, api_key="any") as client,
    ):
        adapter = save_lora_files(tmp_path, lora(0).config, lora(0).weights)
        client.load_adapter(1, adapter)  # under a task ID, as a request could
        adapters = (
            partial(client.load_adapter, "mine", adapter),
            partial(client.unload_adapter, "mine"),
        )
        for administer in (client.drain, client.resume, *adapters):
            with pytest.raises(AccessError, match="start it with BATON_API_KEY"):
                administer()
        assert client.can_enqueue()
    with (
        another_port(cluster, AccessPolicy(KEY, is_exposed=True)) as address,
        Client(address, api_key=KEY) as client,
    ):
        client.drain("context-0")
        assert workers_of(client)["context-0"]["state"] == "drained"
        client.resume("context-0")
        assert workers_of(client)["context-0"]["state"] == "ready"


def test_a_drain_that_names_nothing_drains_nothing(cluster):
    with cluster.client() as client, grpc.insecure_channel(cluster.grpc_address) as channel:
        with pytest.raises(grpc.RpcError, match="name a worker"):
            BatonStub(channel).Drain(pb.DrainTarget())
        for name in ("", "nobody"):
            with pytest.raises(InvalidRequestError):
                client.drain(name)
        assert client.can_enqueue()


@pytest.mark.parametrize(
    "token", ["me", "my-client-1", "0" * 32, "00000000-0000-0000-0000-000000000000", "ab1cd2" * 22]
)
def test_a_client_token_that_could_be_guessed_is_refused(cluster, token):
    request = pb.Request(input_token_ids=[1], max_tokens=1)
    with grpc.insecure_channel(cluster.grpc_address) as channel:
        stub = BatonStub(channel)
        for attempt in (
            lambda: stub.Enqueue(pb.EnqueueRequest(client_token=token, requests=[request])),
            lambda: stub.AwaitResponses(pb.AwaitRequest(filter={"client_token": token})),
            lambda: list(stub.Generate(request, metadata=[(CLIENT_TOKEN_HEADER, token)])),
        ):
            with pytest.raises(grpc.RpcError, match="random characters"):
                attempt()


def test_a_stranger_cannot_cancel_or_continue_a_context_result(cluster):
    request = greedy(range(1, 30))
    with cluster.client() as owner, cluster.client() as stranger:
        [global_id] = owner.enqueue_context([request])
        [first] = owner.await_context_responses(timeout=30)
        stranger.enqueue_context([request])
        own = stranger.await_context_responses(timeout=30)[0].result.context_phase_params
        for forged in (
            replace(own, global_id=global_id),
            replace(own, global_id=global_id, opaque_state=b""),
            replace(own, global_id=global_id, opaque_state=secrets.token_bytes(16)),
            replace(own, first_tokens=[own.first_tokens[0] ^ 1]),
        ):
            with pytest.raises(InvalidRequestError, match="unknown"):
                stranger.enqueue_generation([request.for_generation(forged)])
        with pytest.raises(InvalidRequestError, match="cache_salt"):
            stranger.enqueue_generation([replace(request, cache_salt="other").for_generation(own)])
        stranger.cancel(global_id)
        owner.enqueue_generation([request.for_generation(first.result.context_phase_params)])
        assert tokens_of([first, *owner.await_generation_responses(timeout=30)]) == tokens_of(
            owner.generate(request)
        )


def test_a_request_with_no_token_cannot_be_cancelled_with_none(cluster, client):
    request = pb.Request(input_token_ids=[1], max_tokens=20, ignore_eos=True, streaming=True)
    with grpc.insecure_channel(cluster.grpc_address) as channel:
        stub = BatonStub(channel)
        with frozen(client, "generation-0"):
            stream = stub.Generate(request)
            global_id = next(stream).global_id
            stub.CloseClient(pb.CloseClientRequest())
            stub.Cancel(pb.CancelRequest(client_token=secrets.token_hex(16), global_id=global_id))
            with pytest.raises(grpc.RpcError, match="client_token"):
                stub.Cancel(pb.CancelRequest(global_id=global_id))
        assert list(stream)[-1].result.finish_reason == pb.LENGTH


def test_salts_keep_the_caches_of_both_roles_apart(cluster):
    with cluster.client() as client:
        salts = ["tenant a", "tenant b", "", "tenant a"]
        responses = [
            next(client.generate(greedy(range(250, 210, -1), cache_salt=salt))) for salt in salts
        ]
        wait_until_clean(client)
    usages = [each.result.usage for each in responses]
    assert [each.cached_tokens for each in usages] == [0, 0, 0, 32]
    assert [each.kv_bytes_moved // usages[-1].kv_bytes_moved for each in usages] == [3, 3, 3, 1]


def test_neither_a_prompt_nor_the_key_reaches_a_log(
    secured, failing_template, caplog, capfd, monkeypatch
):
    caplog.set_level(logging.DEBUG)
    headers = BEARER | {"X-Request-Id": "traced"}
    messages = [{"role": "user", "content": PRIVATE}]
    assert call(secured, "/v1/completions", {"prompt": PRIVATE}, headers)[0].status == 200
    assert (
        PRIVATE
        in call(secured, "/v1/chat/completions", {"messages": messages}, headers)[1]["error"][
            "message"
        ]
    )
    assert (
        call(secured, "/v1/completions", {"prompt": "a", "model": PRIVATE}, headers)[0].status
        == 404
    )
    assert call(secured, f"/v1/{PRIVATE}", None, headers)[0].status == 404
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEY}"
    for malformed in (
        f"{head}\r\nTransfer-Encoding: chunked\r\n\r\n{PRIVATE}\r\n",
        f"{head}\r\nContent-Length: 2\r\n\r\n{{}}{PRIVATE} is past the length\r\n",
        f"{head}\x00\r\n\r\n",
    ):
        with connect(secured) as connection:
            connection.connect()
            connection.sock.sendall(malformed.encode())
            assert b" 400 " in b"".join(iter(lambda: connection.sock.recv(4096), b""))

    def admit(self, request, *_):
        raise KeyError(request.prompt)

    monkeypatch.setattr(InputProcessor, "process_request", admit)
    assert call(secured, "/v1/completions", {"prompt": PRIVATE}, headers)[0].status == 500
    with secured.client() as client, pytest.raises(Exception, match=r"internal error \(KeyError\)"):
        next(client.generate(replace(greedy([]), prompt=PRIVATE)))

    logged = caplog.text + "".join(capfd.readouterr())
    assert (
        logged.count("X-Request-Id 'traced'"),
        logged.count("raise KeyError(request.prompt)"),
    ) == (5, 2)
    assert PRIVATE not in logged
    assert KEY not in logged
