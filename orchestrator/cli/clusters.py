"""How a command reaches a cluster: it starts its own, or connects to the one at `--server`."""

import logging
from argparse import Namespace
from typing import Any

import orchestrator
from baton import Client, ClusterConfig, ConfigError, load_config
from orchestrator.frontends.access import AccessPolicy
from orchestrator.utils.addresses import require_free_ports

log = logging.getLogger("baton")

CLUSTER_NOT_LIVE_MESSAGE = (
    "the cluster can no longer replace its workers; the log above has the cause"
)

# These override a cluster file: only the command itself calls its private cluster.
_PRIVATE_SETTINGS = {
    "hostname": "127.0.0.1",
    "port": 0,
    "grpc_port": 0,
    "ssl_certfile": None,
    "ssl_keyfile": None,
}


def start_cluster(config: ClusterConfig, ray_address: str | None = None) -> "orchestrator.Cluster":
    # `Cluster` makes these two checks too, but importing it takes seconds.
    require_free_ports(config)
    AccessPolicy.from_config(config)
    log.info("Starting Baton")
    return orchestrator.Cluster(config, ray_address=ray_address)


def load_private_config(arguments: Namespace) -> ClusterConfig:
    """Returns the settings of a cluster that serves only this command, on free loopback ports."""
    if any(access_options(arguments).values()):
        raise ConfigError("--api-key, --tls, --ca-file and --server-name need --server")
    return load_config(arguments.config, _PRIVATE_SETTINGS | model_override(arguments.model))


def model_override(model: str | None) -> dict[str, Any]:
    """Returns `--model` as overrides for `load_config`."""
    return {} if model is None else {"model": model}


def connect_client(arguments: Namespace) -> Client:
    return Client(arguments.server, **access_options(arguments))


def access_options(arguments: Namespace) -> dict[str, Any]:
    """Returns the API key and TLS flags as keyword arguments for a `Client`."""
    return {name: getattr(arguments, name) for name in ("api_key", "tls", "ca_file", "server_name")}
