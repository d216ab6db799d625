"""Starts a whole cluster, and stops all of it again."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, Self

from baton import Client, ClusterConfig, ConfigError, load_config
from orchestrator.addresses import local_address, require_free_ports
from orchestrator.frontends.grpc_server import GrpcServer
from orchestrator.frontends.http_server import start_http
from orchestrator.launch import launch
from orchestrator.unbuilt import require_built


class Cluster:
    """A context manager. Entering it returns once the cluster serves; leaving it stops all that it started.

    `config` is a ClusterConfig, a YAML file's path, or a mapping with the YAML's keys.
    """

    grpc_address: str
    http_url: str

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
            require_built(self.config)
            require_free_ports(self.config)
            self._service, self._loop = launch(self.config, self._ray_address, self._cleanup)
            self._loop.run(self._open_ports())
        except BaseException:
            self._cleanup.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def client(self) -> Client:
        return Client(self.grpc_address)

    async def _open_ports(self) -> None:
        config = self.config
        try:
            grpc_server = GrpcServer(self._service, config.hostname, config.grpc_port)
            await grpc_server.start()
            self._cleanup.callback(lambda: self._loop.run(grpc_server.stop()))
            http_server = await start_http(self._service, config.hostname, config.port)
            self._cleanup.callback(lambda: self._loop.run(http_server.stop()))
        except OSError as error:
            raise ConfigError(f"a port was taken while the cluster started: {error}") from error
        self.grpc_address = local_address(config.hostname, grpc_server.port)
        self.http_url = f"http://{local_address(config.hostname, http_server.port)}"
