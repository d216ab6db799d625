"""`ray job submit` on a Ray cluster that Baton did not start."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from baton import Client, InvalidRequestError, Request, UnavailableError
from tests.support.clusters import greedy, tokens_of, wait_for, workers_of
from tests.support.processes import free_ports, spawn

ROOT = Path(__file__).parents[2]
RAY = str(Path(sys.executable).with_name("ray"))


@pytest.fixture
def ray_job():
    """Runs `ray job` against a head that listens on loopback and contacts nothing."""
    port, dashboard, agent, client, nowhere = free_ports(5)
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        environment = os.environ | {
            "HOME": home,
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{nowhere}",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }

        def run(command, *arguments):
            call = [RAY, "job", command, f"--address=http://127.0.0.1:{dashboard}", *map(str, arguments)]
            return subprocess.run(call, env=environment, cwd=ROOT, capture_output=True, text=True)

        flags = {"port": port, "dashboard-port": dashboard, "dashboard-agent-listen-port": agent, "num-cpus": 2}
        flags |= {"ray-client-server-port": client, "dashboard-host": "127.0.0.1", "temp-dir": home}
        start = [RAY, "start", "--head", "--block", "--disable-usage-stats", "--object-store-memory=100000000"]
        with spawn([*start, *(f"--{name}={value}" for name, value in flags.items())], env=environment):
            wait_for(lambda: run("list").returncode == 0, timeout_s=90)
            yield run


def test_a_submitted_job_serves_grpc_and_stops_its_workers(ray_job, tiny_model, tmp_path):
    shutil.copy(tiny_model / "config.json", tmp_path)  # random weights need nothing else
    [grpc_port] = free_ports(1)
    config = tmp_path / "cluster.yaml"
    config.write_text(f"model: {tmp_path}\nload_format: dummy\ndevice: cpu\nport: 0\ngrpc_port: {grpc_port}\n")
    serve = ["python", "-m", "orchestrator", "serve", "--config", config]
    submitted = ray_job("submit", "--no-wait", "--submission-id=baton", "--working-dir", ".", "--", *serve)
    assert submitted.returncode == 0, submitted.stdout + submitted.stderr

    def is_up():
        with Client(f"127.0.0.1:{grpc_port}") as probe, suppress(UnavailableError):
            return probe.can_enqueue()
        status = ray_job("status", "baton").stdout
        assert "failed" not in status.lower(), status

    wait_for(is_up, timeout_s=240)
    with Client(f"127.0.0.1:{grpc_port}") as client:
        [response] = client.generate(greedy(range(1, 40), 8))
        assert len(tokens_of([response])) == 8
        assert response.result.usage.kv_bytes_moved > 0
        with pytest.raises(InvalidRequestError, match="tokenizer"):
            next(client.generate(Request(prompt="text")))
        workers = [psutil.Process(worker["pid"]) for worker in workers_of(client).values()]
    assert all("runtime_resources" in worker.cwd() for worker in workers)  # the head's workers, on the uploaded code
    assert f"gRPC 127.0.0.1:{grpc_port}" in ray_job("logs", "baton").stdout

    assert ray_job("stop", "baton").returncode == 0
    assert psutil.wait_procs(workers, timeout=30)[1] == []
