"""`Cluster`, which starts a whole cluster with its gRPC and HTTP ports, and stops it again.

launch.py starts the workers and the service behind those ports.
"""

import asyncio
import logging
import os
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any, Self

from baton import Client, ClusterConfig, ConfigError, load_config
from orchestrator.frontends.access import AccessPolicy
from orchestrator.frontends.grpc.server import GrpcServer
from orchestrator.frontends.http.server import start_http_server
from orchestrator.launch import launch
from orchestrator.supervision.ray_session import ray_session
from orchestrator.utils.addresses import advertised_address, local_address, require_free_ports
from orchestrator.utils.open_files import raise_open_file_limit

log = logging.getLogger("baton")

DELIVERY_WAIT_S = 5.0  # how long a drained cluster waits for clients to take their last responses
_DELIVERY_POLL_S = 0.02


class Cluster:
    """A Baton cluster, as a context manager.

    Entering it returns once the cluster serves, and leaving it stops all that it started. `config`
    is a ClusterConfig, a YAML file's path, or a mapping with the YAML's keys.
    """

    # These are for clients on this machine.
    grpc_address: str
    http_url: str
    # These are for other machines. On a joined Ray cluster, a wildcard hostname becomes this node's
    # address.
    advertised_grpc_address: str
    advertised_http_url: str

    def __init__(
        self,
        config: ClusterConfig | str | os.PathLike[str] | Mapping[str, Any] | None = None,
        *,
        ray_address: str | None = None,
    ) -> None:
        self.config = config if isinstance(config, ClusterConfig) else load_config(config)
        self._ray_address = ray_address
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        try:
            require_free_ports(self.config)
            self._access = AccessPolicy.from_config(self.config)
            self._access.warn_if_exposed()
            if self.config.allow_anonymous and self._access.api_key:
                log.warning(
                    "Callers must show the API key: "
                    "allow_anonymous applies only to a server that has none"
                )
            raise_open_file_limit()
            self._service, self._loop = launch(self.config, self._ray_address, self._cleanup)
            self._loop.run(self._open_ports())
        except BaseException:
            self._cleanup.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    @property
    def is_live(self) -> bool:
        """Whether the cluster is live, as `/live` says: False once only a restart can help."""
        return self._service.is_live

    def client(
        self, *, ca_file: str | os.PathLike[str] | None = None, server_name: str | None = None
    ) -> Client:
        """Returns a new client that has the cluster's API key.

        Under TLS it trusts the cluster's own certificate, unless it is given `ca_file`.
        """
        ca_file = ca_file or self.config.ssl_certfile
        return Client(
            self.grpc_address,
            api_key=self._access.api_key,
            ca_file=ca_file,
            server_name=server_name,
        )

    def drain(self, worker: str | None = None) -> None:
        """Takes a worker out of service, and returns once its requests have moved away.

        With no name it drains the whole cluster, and returns once every request has ended.
        """
        self._loop.run(self._drain(worker))

    def resume(self, worker: str | None = None) -> None:
        """Undoes `drain`."""

        async def resume() -> None:
            self._service.resume(worker)

        self._loop.run(resume())

    async def _drain(self, worker: str | None) -> None:
        await self._service.drain(worker)
        if worker is not None:
            return
        # Stopping usually comes next, and must not cut off the last responses.
        servers = (self._grpc_server, self._http_server)
        with suppress(TimeoutError):
            async with asyncio.timeout(DELIVERY_WAIT_S):
                while any(server.has_pending_responses for server in servers):
                    await asyncio.sleep(_DELIVERY_POLL_S)

    async def _open_ports(self) -> None:
        config = self.config
        access = self._access
        host = self.config.hostname
        try:
            self._grpc_server = GrpcServer(self._service, host, config.grpc_port, access)
            await self._grpc_server.start()
            self._cleanup.callback(lambda: self._loop.run(self._grpc_server.stop()))
            self._http_server = await start_http_server(
                self._service, host, config.port, access, config.keep_alive_seconds
            )
            self._cleanup.callback(lambda: self._loop.run(self._http_server.stop()))
        except OSError as error:
            raise ConfigError(f"a port was taken while the cluster started: {error}") from error
        scheme = "https" if access.tls else "http"
        node = ray_session.node_address
        grpc_port = self._grpc_server.port
        http_port = self._http_server.port
        self.grpc_address = local_address(host, grpc_port)
        self.http_url = f"{scheme}://{local_address(host, http_port)}"
        self.advertised_grpc_address = advertised_address(host, grpc_port, node)
        self.advertised_http_url = f"{scheme}://{advertised_address(host, http_port, node)}"
