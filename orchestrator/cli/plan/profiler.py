"""Measures a profile: for each size of worker, it starts a small cluster with random weights and probes it."""

import asyncio
import logging
import secrets
from statistics import median

from baton.config import Role
from baton.config_file import load_config
from baton.errors import ConfigError
from model_engine.config.model_spec import ModelSpec
from orchestrator.cli.bench.endpoint import connect
from orchestrator.cli.plan.layout import size_key
from orchestrator.cli.plan.model_shape import shape_of, tensor_sizes
from orchestrator.cli.plan.profile import Profile, WorkerCosts
from orchestrator.cli.plan.step_probe import LONG_CHUNKS, LONG_PROMPTS, StepProbe
from orchestrator.cluster import Cluster
from orchestrator.supervision.ray_session import ray_session

log = logging.getLogger("baton")

_LIMITS = {"cpu": (256, 32), "cuda": (2048, 128)}  # the largest chunk and batch that are timed
_CPU_SIZES = 3  # all the cores, a half and a quarter
_ASSUMED_LINK_GB_PER_S = 10
_LEAST_POSITIONS = 512


def measure_profile(model: str, spec: ModelSpec, devices: int) -> Profile:
    if spec.max_positions < _LEAST_POSITIONS:
        raise ConfigError(
            f"{model} has {spec.max_positions} positions, and a profile needs {_LEAST_POSITIONS}"
        )
    with ray_session.use(None):
        # Ray must not be imported before its session
        from orchestrator.supervision.ray_resources import largest_node

        device, name, count = largest_node(load_config(), ray_session.is_embedded)
        most = min(devices, count)
        halves = sorted({most >> power for power in range(_CPU_SIZES)} - {0})
        profiler = _Profiler(model, spec, device)
        for size in halves if device == "cpu" else tensor_sizes(spec, most):
            profiler.measure(size, is_split=2 * size <= count)
    return profiler.profile(f"{count} {name}")


class _Profiler:
    def __init__(self, model: str, spec: ModelSpec, device: str) -> None:
        self._model = model
        self._spec = spec
        self._device = device
        chunk, batch = _LIMITS[device]
        self._chunk = min(chunk, 1 << (spec.max_positions // (LONG_CHUNKS + 1)).bit_length() - 1)
        self._batch = min(batch, self._chunk // 2)
        self._workers: list[WorkerCosts] = []
        self._requests_s: list[float] = []
        self._link_speeds: list[float] = []

    def measure(self, size: int, is_split: bool) -> None:
        key = size_key(self._device)
        log.info("Profiling workers with %s %d", key, size)
        settings = {"model": self._model, "load_format": "dummy", "device": self._device, key: size}
        settings |= {"port": 0, "grpc_port": 0, "api_key": secrets.token_hex()}
        settings |= {"max_num_tokens": self._chunk, "max_batch_size": self._batch}
        roles = (Role.CONTEXT, Role.GENERATION) if is_split else (Role.MIXED,)
        try:
            with Cluster(settings | {role.section_key: {} for role in roles}) as cluster:
                asyncio.run(self._probe(cluster, size, is_split))
        except ConfigError as error:
            log.warning("%s %d is left out: %s", key, size, error)

    def profile(self, hardware: str) -> Profile:
        if not self._workers:
            raise ConfigError(
                f"no worker could run {self._model} on {hardware}; the causes are above"
            )
        if not self._link_speeds:
            log.warning(
                "Two workers do not fit here, so links are taken to move %d GB/s",
                _ASSUMED_LINK_GB_PER_S,
            )
        return Profile(
            model=self._model,
            shape=shape_of(self._spec),
            device="cpu" if self._device == "cpu" else "cuda",
            hardware=hardware,
            is_measured=True,
            request_s=median(self._requests_s),
            link_bytes_per_s=median(self._link_speeds or [_ASSUMED_LINK_GB_PER_S * 1e9]),
            workers=tuple(self._workers),
        )

    async def _probe(self, cluster: Cluster, size: int, is_split: bool) -> None:
        with cluster.client() as client:
            block_size = cluster.config.workers()[0][2].kv_cache_config.tokens_per_block
            pool_tokens = block_size * min(
                each["kv_blocks"]["total"] for each in client.status()["workers"]
            )
            if pool_tokens < (LONG_PROMPTS + 1) * LONG_CHUNKS * self._chunk:
                raise ConfigError(f"its KV pool has only {pool_tokens} tokens")
            async with connect(cluster.http_url, api_key=cluster.config.api_key) as endpoint:
                probe = StepProbe(endpoint, client, self._spec.vocab_size, self._chunk, self._batch)
                await probe.run(is_split)
            self._workers.append(probe.costs(size, pool_tokens // len(self._spec.windows)))
            self._requests_s.append(probe.request_s())
            if is_split:
                self._link_speeds.append(
                    probe.link_bytes_per_s() / (1 if self._device == "cpu" else size)
                )
