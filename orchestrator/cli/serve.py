"""`baton serve`: runs a cluster until a signal stops it. It is the counterpart of `vllm serve`.

SIGTERM drains the cluster first, so that running requests finish. Ctrl-C, or a second signal, stops
it at once. Context workers do the prefill, generation workers the decode, and mixed workers both.
"""

import logging
import signal
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

import orchestrator
from baton import ClusterConfig, ConfigError, UnavailableError, load_config
from baton.config import Role
from baton.config_file import parse_override
from orchestrator.cli.clusters import CLUSTER_NOT_LIVE_MESSAGE, start_cluster
from orchestrator.cli.flags import ADAPTER_SOURCE_HELP, MODEL_HELP, RAY_ADDRESS_HELP, Subparsers
from orchestrator.supervision.ray_session import is_ray_job, job_stop_wait_s, ray_session
from orchestrator.utils.addresses import is_loopback

log = logging.getLogger("baton")

# The main thread polls, because a signal that another thread receives does not end its wait.
_SIGNAL_POLL_S = 0.1
_SHUTDOWN_S = 10  # the time after a drain to send the last responses and end the workers


def add_commands(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser("serve", help="run a cluster until it is stopped")
    parser.set_defaults(run=run)
    parser.add_argument("model", nargs="?", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--config", metavar="FILE", help="a cluster YAML")
    for role in Role:
        parser.add_argument(
            f"--{role}", type=int, metavar="N", help=f"{role} workers; a count left out is then 0"
        )
    parser.add_argument(
        "--adapter",
        action="append",
        default=[],
        metavar="NAME=SOURCE",
        help=f"serves {ADAPTER_SOURCE_HELP}",
    )
    parser.add_argument("--host", metavar="H", help="the address to listen on (default: 127.0.0.1)")
    parser.add_argument("--port", type=int, metavar="P", help="for HTTP (default: 8000)")
    parser.add_argument("--grpc-port", type=int, metavar="P", help="for gRPC (default: 50051)")
    parser.add_argument(
        "--api-key", metavar="KEY", help="that callers must show (default: BATON_API_KEY, or none)"
    )
    parser.add_argument(
        "--allow-anonymous",
        action="store_true",
        help="lets anyone who can reach --host use the model with no API key",
    )
    parser.add_argument("--ray-address", metavar="A", help=RAY_ADDRESS_HELP)
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a YAML setting, such as a.b=c",
    )


def run(arguments: Namespace) -> None:
    """Serves until a signal comes. It never returns: a stop is raised as KeyboardInterrupt."""
    config = load_config(arguments.config, _build_overrides(arguments))
    with start_cluster(config, arguments.ray_address) as cluster:
        _serve_until_sigterm(cluster)
        _drain(cluster)
        # This reaches the handler in main.py, so later signals cannot cut the clean-up short.
        signal.raise_signal(signal.SIGTERM)


def _build_overrides(arguments: Namespace) -> dict[str, Any]:
    """Turns the flags into settings that override the cluster file. A flag wins over `--set`."""
    overrides = dict(map(parse_override, arguments.set))
    flags = {
        "model": arguments.model,
        "hostname": arguments.host,
        "port": arguments.port,
        "grpc_port": arguments.grpc_port,
        "api_key": arguments.api_key,
    }
    overrides |= {key: value for key, value in flags.items() if value is not None}
    if arguments.allow_anonymous:
        overrides["allow_anonymous"] = True
    if arguments.adapter:
        overrides["adapters"] = dict(map(_parse_adapter, arguments.adapter))
    counts = {role: getattr(arguments, role) for role in Role}
    if any(count is not None for count in counts.values()):
        for role, count in counts.items():
            overrides[f"{role.section_key}.num_instances"] = count or 0
    return overrides


def _parse_adapter(argument: str) -> tuple[str, str]:
    name, _, source = argument.partition("=")
    if not (name and source):
        raise ConfigError(f"--adapter takes NAME=SOURCE, not {argument!r}")
    return name, source


def _serve_until_sigterm(cluster: "orchestrator.Cluster") -> None:
    """Says that the cluster is ready, and waits for SIGTERM. A second one gets the old handler."""
    is_terminated = False
    old_handler = signal.getsignal(signal.SIGTERM)

    def on_sigterm(*_: object) -> None:
        nonlocal is_terminated
        is_terminated = True
        signal.signal(signal.SIGTERM, old_handler)

    signal.signal(signal.SIGTERM, on_sigterm)
    if is_ray_job():
        _warn_about_job_defaults(cluster.config)
    addresses = f"HTTP {cluster.advertised_http_url}, gRPC {cluster.advertised_grpc_address}"
    print(f"Baton is ready: {addresses}", flush=True)
    while not is_terminated:
        if not cluster.is_live:
            raise UnavailableError(CLUSTER_NOT_LIVE_MESSAGE)
        time.sleep(_SIGNAL_POLL_S)


def _drain(cluster: "orchestrator.Cluster") -> None:
    """Drains the cluster on another thread, so that the main one can still handle signals."""

    def drain_until_done() -> None:
        while True:
            # The error means that someone undid the drain. Stopping now would cut requests off.
            with suppress(UnavailableError):
                return cluster.drain()

    grace_s = cluster.config.drain_grace_seconds
    log.info("Draining for up to %g s; another signal stops at once", grace_s)
    draining = ThreadPoolExecutor(1).submit(drain_until_done)
    while not draining.done():
        wait([draining], _SIGNAL_POLL_S)


def _warn_about_job_defaults(config: ClusterConfig) -> None:
    """Warns of two defaults that suit a terminal, but surprise whoever submits a Ray job."""
    if is_loopback(config.hostname):
        log.warning(
            "Only the node %s can reach this job; --host 0.0.0.0 opens it to others",
            ray_session.node_address,
        )
    if job_stop_wait_s() < config.drain_grace_seconds:
        log.warning(
            "`ray job stop` will cut requests off after %d s; to let them finish, "
            "submit the job with RAY_JOB_STOP_WAIT_TIME_S=%.0f in its env_vars",
            job_stop_wait_s(),
            config.drain_grace_seconds + _SHUTDOWN_S,
        )
