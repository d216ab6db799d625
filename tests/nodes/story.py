"""Serves on a head and two nodes, then cuts one node off and kills the other.

test_nodes.py runs this in a new network namespace, and checks what it writes to story.json.
"""

import json
import logging
import os
import re
import secrets
import socket
import subprocess
import sys
import tempfile
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from logging.handlers import BufferingHandler
from pathlib import Path

import psutil

from tests.support.clusters import ANY_PORTS, wait_for, workers_of
from tests.support.load import steady_load
from tests.support.mock_hub import NAME, TOKEN, mock_hub

HEAD = "10.77.0.1"
GCS_PORT = 6379
CONFIG = {
    "model": NAME,
    "max_idle_seconds": 20,  # a longer pause ends the request
    "context_servers": {"pipeline_parallel_size": 2, "resources": {"context": 1}},
    "generation_servers": {"resources": {"generation": 1}, "router": {"type": "round_robin"}},
}


def ip(arguments, inside=None):
    """Runs `ip`, here or in the network namespace of the process whose ID is `inside`."""
    prefix = ["nsenter", f"--target={inside}", "--net"] if inside else []
    subprocess.run([*prefix, "ip", *arguments.split()], check=True)


class Node:
    """A Ray node. Number 1 is the head, and each other has a namespace wired to its bridge."""

    def __init__(self, number, resources, home):
        self.wire = f"wire{number}"
        self.address = f"10.77.0.{number}"
        command = [
            sys.executable,
            "-m",
            "tests.nodes.ray_node",
            self.address,
            f"{HEAD}:{GCS_PORT}",
            resources,
        ]
        environment = os.environ | {"HF_HOME": f"{home}/hub{number}", "RAY_NODE_TYPE_NAME": "any"}
        Path(environment["HF_HOME"]).mkdir()
        # This is where `hf auth login` on each node would save the token.
        Path(environment["HF_HOME"], "token").write_text(TOKEN)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(
            command if number == 1 else ["unshare", "--net", *command], env=environment, **pipes
        )
        self._process.stdout.readline()
        if number > 1:
            ip(f"link add {self.wire} type veth peer name eth0 netns {self._process.pid}")
            ip(f"link set {self.wire} master switch up")
            for arguments in (
                "link set lo up",
                f"address add {self.address}/24 dev eth0",
                "link set eth0 up",
            ):
                ip(arguments, inside=self._process.pid)

    def start(self):
        self._process.stdin.write(b"\n")
        self._process.stdin.flush()
        assert self._process.stdout.readline() == b"started\n"

    def kill(self):
        top = psutil.Process(self._process.pid)
        for process in [*top.children(recursive=True), top]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def isolate_ray(home):
    """Makes the nodes' bridge, and sets Ray up to contact nothing, as a private cluster does."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    for arguments in (
        "link set lo up",
        "link add switch type bridge",
        f"address add {HEAD}/24 dev switch",
        "link set switch up",
    ):
        ip(arguments)
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    for name in [
        name for name in os.environ if name.startswith("HF_") or name.lower().endswith("_proxy")
    ]:
        del os.environ[name]
    os.environ.update(
        HOME=home,
        RAY_TMPDIR=home,
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        HF_HUB_DISABLE_TELEMETRY="1",
        # Nothing reads Ray's metrics or can use an idle worker, and both cost CPU time.
        RAY_enable_metrics_collection="0",
        RAY_enable_worker_prestart="0",
        RAY_prestart_worker_first_driver="0",
    )


def run_story(folder, cleanup):
    """Runs the whole story, and returns what the tests check."""
    home = cleanup.enter_context(
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)
    )
    isolate_ray(home)
    url, served = cleanup.enter_context(mock_hub(folder / "model", HEAD))
    resources = ['{"context": 2}', '{"generation": 1}', '{"generation": 1}']
    head, first, second = nodes = [
        Node(number, own, home) for number, own in enumerate(resources, 1)
    ]
    for node in nodes:
        cleanup.callback(node.kill)
    head.start()
    first.start()
    os.environ.update(HF_ENDPOINT=url, HF_TOKEN=TOKEN, HF_HOME=f"{home}/hub0")  # not the nodes' own
    log = BufferingHandler(capacity=sys.maxsize)
    logger = logging.getLogger("baton")
    logger.setLevel(logging.INFO)
    logger.addHandler(log)
    logger.addHandler(logging.StreamHandler())

    def has_logged(text):
        return any(text in record.getMessage() for record in log.buffer)

    # Only now, because the Hub's library and Ray read the environment as they are imported.
    from orchestrator import Cluster

    cluster = cleanup.enter_context(Cluster(CONFIG | ANY_PORTS, ray_address=f"{HEAD}:{GCS_PORT}"))
    with cluster.client() as client, steady_load(client) as load, ThreadPoolExecutor(2) as threads:
        scaling = threads.submit(client.scale, generation=2)
        load.ease_off_until(lambda: has_logged("autoscaler"))
        starting = threads.submit(second.start)
        # The load is back at its full rate before the new worker joins.
        load.ease_off_until(lambda: has_logged("generation-1 has loaded") or scaling.done())
        starting.result()
        scaling.result()
        load.wait_for_completions(
            lambda usage: usage.generation_worker == "generation-1" and usage.kv_bytes_moved > 0
        )
        workers = client.status()["workers"]
        pauses = {}
        for name, fault in (
            ("generation-0", lambda: ip(f"link set {first.wire} down")),
            ("generation-1", second.kill),
        ):
            load.longest_pause_s = 0
            wait_for(lambda name=name: workers_of(client)[name]["requests"])
            fault()
            wait_for(lambda name=name: workers_of(client)[name]["last_death"])
            load.wait_for_completions(count=8)
            pauses[name] = load.longest_pause_s
        deaths = {name: worker["last_death"] for name, worker in workers_of(client).items()}
    metrics = urllib.request.urlopen(f"{cluster.http_url}/metrics").read().decode()
    return {
        "workers": workers,
        "deaths": deaths,
        "longest_pauses_s": pauses,
        "failovers": float(re.search(r'failovers_total\{cause="worker_lost".* (\S+)', metrics)[1]),
        "fetches": [[*caller_and_path, count] for caller_and_path, count in served.items()],
        "log": [record.getMessage() for record in log.buffer],
    }


if __name__ == "__main__":
    with ExitStack() as stack:
        Path(sys.argv[1], "story.json").write_text(
            json.dumps(run_story(Path(sys.argv[1]), stack), indent=1)
        )
