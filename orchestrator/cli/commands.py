"""What each `baton` command does."""

import json
import logging
import signal
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import orchestrator
from baton import (
    Client,
    ClusterConfig,
    ConfigError,
    InvalidRequestError,
    Request,
    SamplingConfig,
    Usage,
    load_config,
)
from baton.config import Role
from baton.config_file import parse_override
from baton.errors import UnavailableError
from orchestrator.cli.check import check_cluster_file
from orchestrator.frontends.access import Access
from orchestrator.monitoring.status_table import status_table
from orchestrator.supervision.ray_session import is_ray_job, job_stop_wait_s, ray_session
from orchestrator.utils.addresses import is_loopback, require_free_ports

log = logging.getLogger("baton")

_SIGNAL_POLL_S = 0.1  # a signal that another thread receives does not end the main thread's wait
_STOPPING_S = 10  # after a drain: for the last responses, and to end the workers


def serve(arguments: Namespace) -> None:
    overrides = dict(map(parse_override, arguments.set))
    flags = {"model": arguments.model, "hostname": arguments.host, "port": arguments.port}
    flags |= {"grpc_port": arguments.grpc_port, "api_key": arguments.api_key}
    overrides |= {key: value for key, value in flags.items() if value is not None}
    if arguments.allow_anonymous:
        overrides["allow_anonymous"] = True
    if arguments.adapter:
        overrides["adapters"] = dict(map(_parse_adapter, arguments.adapter))
    counts = {role: getattr(arguments, role) for role in Role}
    if any(count is not None for count in counts.values()):
        for role, count in counts.items():
            overrides |= {f"{role.section_key}.num_instances": count or 0}
    with _cluster(load_config(arguments.config, overrides), arguments.ray_address) as cluster:
        is_terminated = False

        def note_termination(*_: object) -> None:
            nonlocal is_terminated
            is_terminated = True
            signal.signal(signal.SIGTERM, stop_at_once)

        stop_at_once = signal.getsignal(signal.SIGTERM)
        signal.signal(signal.SIGTERM, note_termination)
        if is_ray_job():
            _advise_job(cluster.config)
        print(
            f"Baton is ready: HTTP {cluster.advertised_http_url}, gRPC {cluster.advertised_grpc_address}",
            flush=True,
        )
        while not is_terminated:
            if not cluster.is_live:
                raise UnavailableError(
                    "the cluster can no longer replace its workers; the log above has the cause"
                )
            time.sleep(_SIGNAL_POLL_S)
        log.info(
            "Draining for up to %g s; another signal stops at once",
            cluster.config.drain_grace_seconds,
        )
        draining = ThreadPoolExecutor(1).submit(_drain_for_good, cluster)
        while not draining.done():
            wait([draining], _SIGNAL_POLL_S)
        # the usual way out, which later signals cannot cut short
        signal.raise_signal(signal.SIGTERM)


def generate(arguments: Namespace) -> None:
    if not arguments.prompt.strip():
        raise InvalidRequestError("the prompt is empty")
    request = Request(
        messages=[{"role": "user", "content": arguments.prompt}],
        max_tokens=arguments.max_tokens,
        sampling=SamplingConfig(temperature=arguments.temperature, seed=arguments.seed),
        adapter=arguments.adapter,
        streaming=True,
    )
    with ExitStack() as stack:
        if arguments.server is None:
            client = stack.enter_context(_cluster(_private_config(arguments))).client()
        else:
            client = _client(arguments)
        times = [time.monotonic()]
        for response in stack.enter_context(client).generate(request):
            times.append(time.monotonic())
            assert response.result  # `generate` raises errors
            print(response.result.text, end="\n" if response.is_final else "", flush=True)
            if response.result.usage:
                print(_summary(response.result.usage, times), file=sys.stderr)


def batch(arguments: Namespace) -> None:
    from orchestrator.cli.batch.command import run  # the other commands should not wait for fsspec
    from orchestrator.cli.batch.grpc_caller import GrpcCaller
    from orchestrator.cli.batch.served_model import ServedModel

    if arguments.server is not None:
        with GrpcCaller(arguments.server, is_shared=True, **_access_options(arguments)) as server:
            return run(arguments, lambda _: nullcontext(server), server.served_model)
    config = _private_config(arguments)

    @contextmanager
    def start(only_model: str | None) -> Iterator[GrpcCaller]:
        if only_model not in (None, *config.model_names, *config.adapters):
            raise ConfigError(
                f"every line asks for the model {only_model!r}, but the cluster would serve {config.model!r}; "
                "change --model, or name it in a --config file: under adapters if it is one, else as served_model_name"
            )
        with (
            _cluster(config) as cluster,
            GrpcCaller(
                cluster.grpc_address,
                is_shared=False,
                is_live=lambda: cluster.is_live,
                api_key=config.api_key,
            ) as server,
        ):
            yield server

    run(arguments, start, lambda: ServedModel.from_config(config))


def check(arguments: Namespace) -> None:
    check_cluster_file(arguments.file, arguments.model)


def verify(arguments: Namespace) -> None:
    config = load_config(
        arguments.config, {} if arguments.model is None else {"model": arguments.model}
    )
    # a wrong file should not wait for the orchestrator's imports
    from orchestrator.cli.verify.command import run

    run(config, arguments.ray_address)


def status(arguments: Namespace) -> None:
    with _client(arguments) as client:
        cluster = client.status()
    print(json.dumps(cluster, indent=2) if arguments.json else status_table(cluster))


def scale(arguments: Namespace) -> None:
    counts = {role.value: getattr(arguments, role) for role in Role}
    if all(count is None for count in counts.values()):
        raise ConfigError("give at least one of --context, --generation and --mixed")
    with _client(arguments) as client:
        print(status_table(client.scale(**counts)))


def drain(arguments: Namespace) -> None:
    name = "The cluster" if arguments.all else arguments.worker
    with _client(arguments) as client:
        if arguments.undo:
            client.resume(arguments.worker)
            print(f"{name} is no longer drained")
        else:
            client.drain(arguments.worker)
            print(f"{name} is drained")


def load_adapter(arguments: Namespace) -> None:
    # the other commands should not wait for the Hub's library
    from orchestrator.hub.model_source import folder_of

    with _client(arguments) as client:
        client.load_adapter(arguments.name, folder_of(arguments.source))
    print(f"{arguments.name} is loaded")


def unload_adapter(arguments: Namespace) -> None:
    with _client(arguments) as client:
        client.unload_adapter(arguments.name)
    print(f"{arguments.name} is unloaded")


def bench(arguments: Namespace) -> None:
    # the other commands should not wait for numpy and aiohttp
    from orchestrator.cli.bench.command import run

    run(arguments)


def plan(arguments: Namespace) -> None:
    from orchestrator.cli.plan.command import run  # the other commands should not wait for numpy

    run(arguments)


def _access_options(arguments: Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in ("api_key", "tls", "ca_file", "server_name")}


def _client(arguments: Namespace) -> Client:
    return Client(arguments.server, **_access_options(arguments))


def _private_config(arguments: Namespace) -> ClusterConfig:
    """Of a cluster that serves only this command."""
    if any(_access_options(arguments).values()):
        raise ConfigError("--api-key, --tls, --ca-file and --server-name need --server")
    private = {
        "hostname": "127.0.0.1",
        "port": 0,
        "grpc_port": 0,
        "ssl_certfile": None,
        "ssl_keyfile": None,
    }
    model = {} if arguments.model is None else {"model": arguments.model}
    return load_config(arguments.config, private | model)


def _cluster(config: ClusterConfig, ray_address: str | None = None) -> "orchestrator.Cluster":
    # Cluster checks these too, but importing it takes seconds.
    require_free_ports(config)
    Access.from_config(config)
    log.info("Starting Baton")
    return orchestrator.Cluster(config, ray_address=ray_address)


def _advise_job(config: ClusterConfig) -> None:
    """Two defaults that suit a terminal, and surprise whoever submits a job."""
    if is_loopback(config.hostname):
        log.warning(
            "Only the node %s can reach this job; --host 0.0.0.0 opens it to others",
            ray_session.node_address,
        )
    if job_stop_wait_s() < config.drain_grace_seconds:
        log.warning(
            "`ray job stop` will cut requests off after %d s; to let them finish, submit the job with "
            "RAY_JOB_STOP_WAIT_TIME_S=%.0f in its env_vars",
            job_stop_wait_s(),
            config.drain_grace_seconds + _STOPPING_S,
        )


def _drain_for_good(cluster: "orchestrator.Cluster") -> None:
    while True:
        # someone undid the drain, and stopping now would cut requests off
        with suppress(UnavailableError):
            return cluster.drain()


def _parse_adapter(argument: str) -> tuple[str, str]:
    name, _, source = argument.partition("=")
    if not (name and source):
        raise ConfigError(f"--adapter takes NAME=SOURCE, not {argument!r}")
    return name, source


def _summary(usage: Usage, times: list[float]) -> str:
    """`times` has the moment of asking, then that of each token."""
    workers = " -> ".join(
        dict.fromkeys(filter(None, (usage.context_worker, usage.generation_worker)))
    )
    parts = [
        workers,
        f"{usage.kv_bytes_moved:,} KV bytes moved",
        f"first token in {(times[1] - times[0]) * 1e3:.0f} ms",
    ]
    if usage.output_tokens > 1:
        parts.append(f"{(usage.output_tokens - 1) / (times[-1] - times[1]):.1f} tokens/s")
    return " | ".join(parts)
