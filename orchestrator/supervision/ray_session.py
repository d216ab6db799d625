"""Joins a Ray cluster, or starts a private one that listens on loopback and contacts nothing."""

import logging
import os
import secrets
import site
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from pathlib import Path

from baton.errors import ConfigError
from orchestrator.supervision.ray_address import is_connected, require_listening
from orchestrator.supervision.ray_folder import ray_folder

# A Ray worker lowers its own priority by this much as it starts, and only root could raise it
# again. Ray's default, 15, lets any other program on the machine starve it.
_NICENESS_VARIABLE = "RAY_worker_niceness"
_WORKER_NICENESS = {_NICENESS_VARIABLE: os.environ.get(_NICENESS_VARIABLE, "0")}
_ALWAYS_ENV = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1"}
_LOOPBACK_ENV = {
    # Despite its name, this is the one setting that binds Ray to loopback.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    **_WORKER_NICENESS,
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),  # Ray reads it once a process
}
# Nothing reads a private cluster's metrics or resource reports, and Ray's timers share the
# kernels' cores.
_SLOW_TIMERS_ENV = {
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_raylet_check_gc_period_milliseconds": "1000",
    "RAY_object_manager_timer_freq_ms": "1000",
    "RAY_kill_idle_workers_interval_ms": "2000",
    "RAY_local_fs_monitor_interval_ms": "2000",
    # Ray then looks for new log files twice a second, not ten times.
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "1",
    "REPORTER_UPDATE_INTERVAL_MS": "600000",
    "AUTOSCALER_UPDATE_INTERVAL_S": "600",
}
_RAY_STOP_WAIT_S = 3
_OBJECT_STORE_BYTES = 100 << 20  # KV never goes through it


def is_ray_job() -> bool:
    """Returns whether `ray job submit` started this process."""
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def job_stop_wait_s() -> int:
    """Returns how long `ray job stop` waits between its SIGTERM and its SIGKILL."""
    setting = os.environ.get("RAY_JOB_STOP_WAIT_TIME_S", "")
    return int(setting) if setting.isdecimal() else _RAY_STOP_WAIT_S


class _RaySession:
    """This process's connection to Ray. It can have only one, so its clusters share it."""

    def __init__(self) -> None:
        self.is_embedded = False  # whether Ray is a private one, which this process started
        self._num_users = 0
        self._lock = threading.Lock()
        self._cleanup = ExitStack()
        # Ray's processes die with the thread that started them, and an interrupt must not leave
        # them half started. So Ray is started on this thread.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="ray")

    @property
    def node_address(self) -> str | None:
        """This node's address as the other nodes know it, or None on a private Ray.

        Read it only while the session is in use.
        """
        import ray

        return None if self.is_embedded else ray.util.get_node_ip_address()

    @property
    def worker_runtime_env(self) -> dict[str, dict[str, str]]:
        """The runtime environment for each actor.

        On a private Ray the actors inherit the variables instead, which spares them Ray's runtime
        env agent.
        """
        return {} if self.is_embedded else {"env_vars": dict(_WORKER_NICENESS)}

    @contextmanager
    def use(self, address: str | None) -> Iterator[None]:
        """Keeps this process connected to Ray while the context lasts.

        An existing connection is kept. Otherwise it joins `address` or RAY_ADDRESS, which a Ray job
        has, and with neither it starts a private Ray. The last user to leave undoes that.
        """
        try:
            with self._lock:
                self._num_users += 1
                if not is_connected():
                    address = address or os.environ.get("RAY_ADDRESS")
                    connecting = self._thread.submit(self._connect, address)
                    try:
                        connecting.result()
                    finally:
                        if self.is_embedded:
                            wait([connecting])
            yield
        finally:
            with self._lock:
                self._num_users -= 1
                if self._num_users == 0:
                    self.is_embedded = False
                    self._cleanup.close()

    def _connect(self, address: str | None) -> None:
        self.is_embedded = address is None
        variables = _ALWAYS_ENV
        if self.is_embedded:
            variables = _ALWAYS_ENV | _LOOPBACK_ENV | _SLOW_TIMERS_ENV
        self._cleanup.enter_context(_set_environment(variables))
        import ray  # only now: it reads its environment as it is imported

        if self.is_embedded:
            self._start_embedded()
            return
        require_listening(address)
        try:
            ray.init(address=address, logging_level=logging.ERROR)
        except Exception as error:
            raise ConfigError(f"cannot join Ray at {address}: {error}") from error
        self._cleanup.callback(ray.shutdown)

    def _start_embedded(self) -> None:
        import ray
        from ray._private import ray_constants

        ray_constants.ENABLE_RAY_CLUSTER = False  # in case the program had imported Ray before
        folder = self._cleanup.enter_context(ray_folder())
        self._cleanup.callback(ray.shutdown, wait_for_processes=True)
        # Without this file in its HOME, Ray asks the cloud metadata addresses where it is running.
        (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        # Workers inherit that HOME, so they are told where the real caches are.
        cache_folders = {
            "XDG_CACHE_HOME": str(Path.home() / ".cache"),
            "TRITON_HOME": str(Path.home()),
            "PYTHONUSERBASE": site.getuserbase(),
        }
        variables = {name: os.environ.get(name) or path for name, path in cache_folders.items()}
        with _set_environment(variables | {"HOME": str(folder)}):
            ray.init(
                address="local",
                include_dashboard=False,
                num_cpus=0,  # or Ray starts an idle process for each core
                object_store_memory=_OBJECT_STORE_BYTES,
                logging_level=logging.ERROR,
                _temp_dir=str(folder / "r"),  # Ray opens this one to every user
            )
        # Ray starts a dashboard process even when told not to, and an autoscaler that only watches.
        # Nothing here uses them, and they take 130 MB.
        node = ray._private.worker.global_worker.node
        assert node
        node.kill_dashboard(check_alive=False)
        node.kill_monitor(check_alive=False)


@contextmanager
def _set_environment(values: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables while the context lasts."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)


ray_session = _RaySession()
