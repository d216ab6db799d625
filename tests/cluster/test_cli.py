"""The `baton` command in processes of its own. See test_refusals.py for what it refuses at once."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import urllib.request

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from baton import Client, UnavailableError
from tests.support.clusters import frozen, greedy, tokens_of, wait_for
from tests.support.commands import ANY_PORT_FLAGS, assert_refused, baton_here
from tests.support.models import REAL_MODEL
from tests.support.processes import BATON, baton, free_ports, spawn

pytestmark = pytest.mark.slow


def test_the_real_model_generates_as_transformers_does_and_leaves_no_process(tmp_path):
    question = "Why do relay runners carry a baton?"
    config = tmp_path / "cluster.yaml"
    config.write_text(f"model: {REAL_MODEL}\ndtype: float32\ndevice: cpu\n")
    command = [*BATON, "generate", question, "--config", str(config), "--max-tokens", "24"]
    with spawn(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        stdout, stderr = process.communicate()
        assert process.returncode == 0, stderr
        assert process.family() == []

    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    chat = [{"role": "user", "content": question}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)
    length = inputs["input_ids"].shape[1]
    expected = model.generate(**inputs, max_new_tokens=24, do_sample=False)[0, length:]
    assert stdout == tokenizer.decode(expected, skip_special_tokens=True) + "\n"
    kv_bytes = -(-length // 16) * 16 * 30 * 2 * 3 * 64 * 4  # 30 layers of 3 KV heads of 64 float32
    assert f"context-0 -> generation-0 | {kv_bytes:,} KV bytes moved" in stderr


def test_serve_listens_on_loopback_only_and_sigterm_drains_then_stops_everything(
    tiny_model, cluster
):
    command = [*BATON, "serve", str(tiny_model), "--mixed", "1", *ANY_PORT_FLAGS]
    # Neither limit may run out while the worker is frozen.
    command += ["--set", "worker_timeout_seconds=600", "--set", "drain_grace_seconds=600"]
    with spawn(command, stdout=subprocess.PIPE) as server:
        url, address = re.search(r"HTTP (\S+), gRPC (\S+)", server.stdout.readline()).groups()
        request = greedy(range(1, 70), 30)
        with Client(address) as mixed, cluster.client() as split:
            assert tokens_of(mixed.generate(request)) == tokens_of(split.generate(request))
        generated = baton_here("generate", "hi", "--server", address, "--max-tokens", 3)
        assert "mixed-0 | 0 KV bytes moved" in generated.stderr
        table = baton_here("status", "--server", address).stdout
        assert re.search(r"RESTARTS +LAST DEATH\nmixed-0 +ready .* 0 +-\n", table)
        by_grpc = json.loads(baton_here("status", "--server", address, "--json").stdout)
        assert by_grpc == json.load(urllib.request.urlopen(f"{url}/v1/cluster"))

        family = server.family()
        assert by_grpc["workers"][0]["pid"] in [member.pid for member in family]
        hosts = {
            connection.laddr.ip
            for member in family
            for connection in member.net_connections()
            if connection.status == psutil.CONN_LISTEN
        }
        assert {host.removeprefix("::ffff:") for host in hosts} == {"127.0.0.1"}

        with Client(address) as client:
            stream = client.generate(greedy([1], 500, streaming=True))
            responses = [next(stream)]
            with frozen(client, "mixed-0"):
                [enqueued] = client.enqueue([greedy([1], 500)])
                server.terminate()
                wait_for(lambda: client.status()["draining"])
                with pytest.raises(UnavailableError, match="draining"):
                    client.enqueue([request])
            responses += stream
            assert tokens_of(responses) == tokens_of(client.await_responses(enqueued))
            assert len(tokens_of(responses)) == 500
        assert server.wait() == 0
        assert server.family() == []


@pytest.mark.parametrize("victim", ["orchestrator", "raylet"])
def test_the_workers_end_when_the_orchestrator_or_its_ray_is_killed(tiny_model, victim):
    command = [*BATON, "serve", str(tiny_model), "--mixed", "1", *ANY_PORT_FLAGS]
    with spawn(command, stdout=subprocess.PIPE) as server:
        with Client(server.stdout.readline().split()[-1]) as client:
            [worker] = client.status()["workers"]
        assert worker["pid"] in [member.pid for member in server.family()]
        if victim == "orchestrator":
            process = server
        else:
            [process] = [member for member in server.family() if member.name() == victim]
        process.kill()
        wait_for(lambda: worker["pid"] not in [member.pid for member in server.family()])
        assert server.wait() == {"orchestrator": -signal.SIGKILL, "raylet": 1}[victim]


ENDLESS_DRAIN = """
import sys, threading
from unittest.mock import MagicMock
from baton import UnavailableError
from orchestrator.cli import main, serve

failures = [UnavailableError("the drain was undone")]

def drain():
    if failures:
        raise failures.pop()
    print("draining", flush=True)
    threading.Event().wait()

serve.start_cluster = MagicMock()
cluster = serve.start_cluster()
cluster.__enter__().drain = drain
cluster.__exit__.side_effect = lambda *_: print("stopped")
sys.exit(main.main(["serve"]))
"""


@pytest.mark.parametrize(
    "numbers", [[signal.SIGINT], [signal.SIGTERM] * 2, [signal.SIGTERM, signal.SIGINT]]
)
def test_an_undone_drain_starts_again_and_only_ctrl_c_or_a_second_signal_cuts_it_short(numbers):
    with spawn([sys.executable, "-c", ENDLESS_DRAIN], stdout=subprocess.PIPE) as server:
        for number, awaited in zip(numbers, ["Baton is ready", "draining"], strict=False):
            assert server.stdout.readline().startswith(awaited)
            server.send_signal(number)
        assert (server.stdout.read(), server.wait()) == ("stopped\n", 0)


def test_bench_counts_every_token_of_a_real_cluster(cluster):
    shape = ["--input-tokens", 5, "--output-tokens", 9, "--concurrency", 3, "--requests", 6]
    result = baton_here("bench", cluster.http_url, *shape, "--json")
    assert result.returncode == 0, result.stderr
    summary = json.loads(result.stdout)["summary"]
    assert (summary["succeeded"], summary["output_tokens"], summary["ended_early"]) == (6, 54, 0)
    too_long = baton_here("bench", cluster.http_url, "--input-tokens", 20000, "--requests", 1)
    assert_refused(too_long, "maximum context length")


@pytest.mark.parametrize("moment", ["Connecting to Ray", "Starting context-0"])
def test_ctrl_c_during_start_up_stops_everything(tiny_model, moment):
    with spawn(
        [*BATON, "serve", str(tiny_model), *ANY_PORT_FLAGS], stderr=subprocess.PIPE
    ) as server:
        assert any(moment in line for line in server.stderr)
        wait_for(lambda: len(server.family()) > 2)
        os.killpg(server.pid, signal.SIGINT)  # as a terminal does
        assert "Traceback" not in server.stderr.read()
        assert server.wait() == 0
        assert server.family() == []


def test_ctrl_c_ends_a_download_that_hangs(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{silent_hub.getsockname()[1]}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
        }
        with (
            spawn([*BATON, "serve", "some/model", *ANY_PORT_FLAGS], env=environment) as server,
            silent_hub.accept()[0],
        ):
            server.send_signal(signal.SIGINT)
            assert server.wait() == 0


def test_a_ray_address_where_nothing_listens_is_named(tiny_model):
    address = f"127.0.0.1:{free_ports(1)[0]}"
    assert_refused(
        baton("serve", tiny_model, "--ray-address", address, *ANY_PORT_FLAGS),
        f"join Ray at {address}",
    )
