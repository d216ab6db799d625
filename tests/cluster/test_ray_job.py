"""`ray job submit` on a Ray cluster that Baton did not start."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from baton import Client, InvalidRequestError, Request
from tests.support.clusters import greedy, tokens_of, wait_for, workers_of
from tests.support.mock_proxy import PROXY_VARIABLES, mock_proxy
from tests.support.paths import ROOT
from tests.support.processes import Spawned, baton, free_ports, spawn

pytestmark = pytest.mark.slow


RAY = str(Path(sys.executable).with_name("ray"))
NODE = "127.0.0.2"  # loopback, but not the address that Baton would print without asking Ray
POLL_S = 0.25


def poll(condition, timeout_s=30.0):
    """Does what `wait_for` does, but less often, because asking Ray slows what is awaited."""

    def ask_then_rest():
        value = condition()
        if not value:
            time.sleep(POLL_S)
        return value

    return wait_for(ask_then_rest, timeout_s)


@dataclass
class Head:
    """A Ray head node that takes jobs."""

    process: Spawned
    url: str
    environment: dict[str, str]
    proxied: list[str]  # what was sent to the proxy that the head's environment names

    def api(self, path, body=None):
        """Calls the dashboard's REST API, because the `ray` command takes seconds to start."""
        headers = {
            "Authorization": f"Bearer {self.environment['RAY_AUTH_TOKEN']}",
            "Content-Type": "application/json",
        }
        data = None if body is None else json.dumps(body).encode()
        with urllib.request.urlopen(
            urllib.request.Request(f"{self.url}/api/{path}", data, headers)
        ) as reply:
            return json.load(reply)

    def submit(self, name, *arguments, flags=()):
        call = [
            RAY,
            "job",
            "submit",
            f"--address={self.url}",
            f"--submission-id={name}",
            "--working-dir=.",
            *flags,
        ]
        call += ["--", "python", "-m", "orchestrator", *map(str, arguments)]
        return subprocess.run(call, env=self.environment, cwd=ROOT, capture_output=True, text=True)

    def log(self, name):
        """Reads a job's log file, because Ray's API turns a carriage return into a line end."""
        path = Path(self.environment["HOME"], "session_latest", "logs", f"job-driver-{name}.log")
        return path.read_bytes().decode() if path.exists() else ""

    def outcome(self, name):
        job = self.api(f"jobs/{name}")
        return job["status"], job["driver_exit_code"]

    def live_resources(self):
        """Returns the actors and placement groups that Ray still has."""
        found = self.api("v0/actors")["data"]["result"]["result"]
        found += self.api("v0/placement_groups")["data"]["result"]["result"]
        return [each for each in found if each["state"] not in ("DEAD", "REMOVED")]


@pytest.fixture(scope="module")
def head():
    """Starts a head that listens on loopback and contacts nothing."""
    port, dashboard, agent, client, nowhere = free_ports(5)
    with (
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home,
        mock_proxy() as (proxy, proxied),
    ):
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        environment = os.environ | {
            "HOME": home,
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": f"http://localhost:{nowhere}",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            # No job here reads Ray's metrics or can use an idle worker, and both cost CPU time.
            "RAY_enable_metrics_collection": "0",
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
        }

        flags = {
            "port": port,
            "dashboard-port": dashboard,
            "dashboard-agent-listen-port": agent,
            "num-cpus": 2,
            "ray-client-server-port": client,
            "dashboard-host": "127.0.0.1",
            "temp-dir": home,
            "node-ip-address": NODE,
        }
        start = [
            RAY,
            "start",
            "--head",
            "--block",
            "--disable-usage-stats",
            "--object-store-memory=100000000",
        ]
        start += [f"--{name}={value}" for name, value in flags.items()]
        behind_proxy = (
            environment | dict.fromkeys(PROXY_VARIABLES, proxy) | {"no_proxy": "localhost"}
        )
        with spawn(start, env=behind_proxy) as process:
            running = Head(process, f"http://127.0.0.1:{dashboard}", environment, proxied)

            def is_up():
                with suppress(OSError):
                    return running.api("v0/nodes")["data"]["result"]["result"]

            poll(is_up, timeout_s=90)
            yield running


@pytest.fixture
def config(tiny_model, tmp_path):
    shutil.copy(tiny_model / "config.json", tmp_path)  # random weights need nothing else
    path = tmp_path / "cluster.yaml"
    path.write_text(f"model: {tmp_path}\nload_format: dummy\ndevice: cpu\nport: 0\ngrpc_port: 0\n")
    return path


@pytest.fixture
def source(tmp_path):
    body = {"prompt": [1, 2, 3], "max_tokens": 4, "ignore_eos": True}
    path = tmp_path / "in.jsonl"
    path.write_text(
        "\n".join(
            json.dumps({"custom_id": name, "url": "/v1/completions", "body": body}) for name in "ab"
        )
    )
    return path


def test_a_job_serves_at_the_address_it_prints_and_leaves_nothing_when_stopped_in_a_request(
    head, config
):
    key = secrets.token_hex(16)
    flags = ["--no-wait", "--runtime-env-json", json.dumps({"env_vars": {"BATON_API_KEY": key}})]
    submitted = head.submit("serve", "serve", "--config", config, "--host", "0.0.0.0", flags=flags)
    assert submitted.returncode == 0, submitted.stdout + submitted.stderr

    def addresses():
        assert head.outcome("serve")[0] != "FAILED", head.log("serve")
        return re.search(r"Baton is ready: HTTP (\S+), gRPC (\S+)\n", head.log("serve"))

    url, address = poll(addresses, timeout_s=240).groups()
    assert url.startswith(f"http://{NODE}:")
    assert address.startswith(f"{NODE}:")
    assert urllib.request.urlopen(f"{url}/health").status == 200
    assert "RAY_JOB_STOP_WAIT_TIME_S=40" in head.log("serve")
    with Client(address, api_key=key) as client:
        [response] = client.generate(greedy(range(1, 40), 8))
        assert len(tokens_of([response])) == 8
        assert response.result.usage.kv_bytes_moved > 0
        with pytest.raises(InvalidRequestError, match="tokenizer"):
            next(client.generate(Request(prompt="text")))
        workers = [psutil.Process(worker["pid"]) for worker in workers_of(client).values()]
        # The workers are the head's own, and run the uploaded code.
        assert all("runtime_resources" in worker.cwd() for worker in workers)
        assert {worker.nice() for worker in workers} == {os.nice(0)}
        started = [
            each
            for each in head.process.family()
            if "RAY_JOB_CONFIG_JSON_ENV_VAR" in each.info["environ"]
        ]
        assert any("acceptor.py" in " ".join(each.cmdline()) for each in started)
        assert {worker.pid for worker in workers} <= {
            each.get("pid") for each in head.live_resources()
        }

        drained = baton(
            "drain", "--all", "--server", address, env=os.environ | {"BATON_API_KEY": key}
        )
        assert drained.stdout == "The cluster is drained\n", drained.stderr
        client.resume()

        client.enqueue([greedy([1], 8)])  # never collected, so the drain outlasts Ray's patience
        assert head.api("jobs/serve/stop", {})["stopped"]
        poll(lambda: head.outcome("serve")[0] == "STOPPED")
    poll(lambda: not head.live_resources())
    poll(lambda: not set(workers + started) & set(head.process.family()))
    assert head.proxied == []
    assert key not in submitted.stdout + submitted.stderr + head.log("serve")


def test_a_batch_job_succeeds_with_a_plain_log(head, config, source, tmp_path):
    target = tmp_path / "out.jsonl"
    # One worker will do, because the job above has the split.
    config.write_text(config.read_text() + "mixed_servers: {num_instances: 1}\n")
    submitted = head.submit("batch", "batch", source, "-o", target, "--config", config)
    log = head.log("batch")
    assert (submitted.returncode, head.outcome("batch")) == (0, ("SUCCEEDED", 0)), log
    rows = map(json.loads, target.read_text().splitlines())
    assert [row["response"]["body"]["usage"]["completion_tokens"] for row in rows] == [4, 4]
    assert "\n2/2 rows [" in log
    assert "\r" not in log
    poll(lambda: not head.live_resources())


def test_a_batch_that_would_write_into_the_upload_is_a_failed_job_that_says_why(head, source):
    submitted = head.submit("lost", "batch", source, "-o", "out.jsonl")
    assert (submitted.returncode, head.outcome("lost")) == (1, ("FAILED", 2))
    assert (
        "baton: out.jsonl is in Ray's copy of the working directory"
        in submitted.stdout + submitted.stderr
    )
