"""`baton batch` against a stand-in gRPC server: its files, its resuming and its retries."""

import gzip
import json
import logging
import re
import shutil
import signal
import subprocess
import sys
import threading
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from pathlib import Path
from unittest.mock import MagicMock

import fsspec
import grpc
import numpy as np
import pytest
from safetensors.numpy import save_file

from baton.errors import AccessError, BatonError, ConfigError, UnavailableError
from baton.v1 import baton_pb2 as pb
from baton.v1 import baton_pb2_grpc
from orchestrator.cli import main
from orchestrator.cli.batch import command as batch_command
from orchestrator.cli.batch import input_file, multipart_output, progress, runner
from orchestrator.cli.batch.grpc_caller import GrpcCaller
from orchestrator.cli.batch.output import BatchOutput
from orchestrator.cli.batch.storage import locate
from orchestrator.frontends.openai.errors import OUT_OF_TRIES_CODE, error_body
from tests.support.clusters import wait_for
from tests.support.processes import BATON, spawn

PROBE = "probe"


class EchoServer(baton_pb2_grpc.BatonServicer):
    """A gRPC server that echoes each prompt, unless `hook` returns the arguments of an error."""

    def __init__(self):
        self.bodies = []
        self.urls = []
        self.model = None  # with a name, replies have a `model`
        self.hook = lambda prompt, context: None

    @property
    def prompts(self):
        return [body["prompt"] for body in self.bodies]

    def GetCluster(self, call, context):
        return pb.ClusterStatus(workers=[{"name": "mixed-0"}], model=self.model)

    def CallOpenAi(self, call, context):
        body = json.loads(call.body)
        prompt = body["prompt"]
        if isinstance(prompt, str):
            self.bodies.append(body)
            self.urls.append(call.url)
        else:
            prompt = PROBE
        failure = self.hook(prompt, context)
        reply = error_body(*failure) if failure else {"text": prompt}
        if self.model and not failure:
            reply["model"] = body.get("model", self.model)
        return pb.OpenAiReply(
            status_code=failure[0] if failure else 200, body=json.dumps(reply).encode()
        )


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(runner, "POLL_INTERVAL_S", 0.005)
    echo_server = EchoServer()
    running = grpc.server(ThreadPoolExecutor(16))
    baton_pb2_grpc.add_BatonServicer_to_server(echo_server, running)
    echo_server.address = f"127.0.0.1:{running.add_insecure_port('127.0.0.1:0')}"
    running.start()
    yield echo_server
    running.stop(None)


@pytest.fixture
def source(tmp_path):
    return tmp_path / "in.jsonl"


@pytest.fixture(params=["appended", "multipart"])
def any_target(request, tmp_path):
    if request.param == "appended":
        return tmp_path / "out.jsonl"
    return f"memory://{uuid.uuid4()}/out.jsonl"


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out.jsonl"


def tensors_of(seed):
    sizes = {"large": 100_000} | {f"norm.{layer}": 4 for layer in range(300)}
    return {name: np.full(size, seed, np.float32) for name, size in sizes.items()}


@pytest.fixture
def own_cluster(server, tmp_path, monkeypatch):
    """Makes `server` the batch's own cluster. The current folder gets two models and adapters."""
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["first", "second"]):
        Path(name).mkdir()
        Path(name, "config.json").write_text(json.dumps({"model_type": "llama"}))
        save_file(tensors_of(seed), Path(name, "model.safetensors"))
        Path(name, "adapter_config.json").write_text("{}")
        Path(name, "adapter_model.safetensors").write_text(name)
    cluster = MagicMock(grpc_address=server.address, is_live=True, starts=0)

    def start(config):
        cluster.starts += 1
        server.model = config.served_names[0]
        return nullcontext(cluster)

    monkeypatch.setattr(batch_command, "start_cluster", start)
    return cluster


def line(name, **body):
    fields = {
        "custom_id": name,
        "method": "POST",
        "url": "/v1/completions",
        "body": {"prompt": name, **body},
    }
    return json.dumps(fields, ensure_ascii=False).encode() + b"\n"


def names(number):
    return [str(index) for index in range(number)]


def write_lines(path, number):
    path.write_bytes(b"".join(map(line, names(number))))


def batch(source, target, server=None, *flags):
    address = ["--server", server.address] if server else []
    words = ["batch", str(source), "-o", str(target), *address, *map(str, flags)]
    batch_command.run(main.new_parser("").parse_args(words))


def content(target):
    with fsspec.open(str(target)) as file:
        return file.read()


def rows(target):
    return [json.loads(data) for data in content(target).splitlines()]


def texts(target):
    """Returns each row's text, or the code of its error."""

    def text_of(row):
        assert (row["error"] is None) != (row["response"] is None)
        if row["error"]:
            return row["error"]["code"]
        body = row["response"]["body"]
        if row["response"]["status_code"] == 200:
            return body["text"]
        return body["error"]["code"] or body["error"]["type"]

    return list(map(text_of, rows(target)))


# The input


def test_a_row_keeps_the_shape_and_id_that_stored_outputs_have(server, source, target):
    source.write_bytes(line("a"))
    batch(source, target, server)
    digest = "6d8abc3ba761cd3536dad770a1b260bc"
    response = {"status_code": 200, "request_id": f"req_{digest}", "body": {"text": "a"}}
    assert rows(target) == [
        {"id": f"batch_req_v1_{digest}", "custom_id": "a", "response": response, "error": None}
    ]


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("bom.jsonl", lambda clean: b"\xef\xbb\xbf" + clean),
        ("crlf.jsonl", lambda clean: clean.replace(b"\n", b"\r\n")),
        ("blank.jsonl", lambda clean: b"\n" + clean.replace(b"\n", b" \n\t\r\n\n")),
        ("unended.jsonl", bytes.rstrip),
        ("joined.jsonl", lambda clean: clean.replace(b"\n", b"\n\xef\xbb\xbf")),
        ("in [1].jsonl.gz", gzip.compress),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_result(
    server, source, target, tmp_path, name, save
):
    source.write_bytes(line("é") + line("a\u2028b\x85") + line("c"))
    (tmp_path / name).write_bytes(save(source.read_bytes()))
    batch(source, target, server)
    batch(tmp_path / name, tmp_path / "other.jsonl", server)
    assert texts(target) == ["é", "a\u2028b\x85", "c"]
    assert content(tmp_path / "other.jsonl") == content(target)


def test_a_line_may_be_spelt_as_other_batch_services_have_it(server, source, target):
    urls = {
        "/chat/completions": "/v1/chat/completions",
        "v1/chat/completions/": "/v1/chat/completions",
        "/openai/v1/embeddings": "/v1/embeddings",
        "https://api.example.com/v1/completions": "/v1/completions",
        "/openai/deployments/tuned/chat/completions?api-version=2024-10-21": "/v1/chat/completions",
        "/v2/rerank": "/v2/rerank",
        "/v1/fine_tuning/completions": "/v1/fine_tuning/completions",
    }
    calls = [
        {"custom_id": n, "method": "post", "url": url, "body": {"prompt": "a"}}
        for n, url in enumerate(urls)
    ]
    source.write_text("\n".join(map(json.dumps, calls)))
    batch(source, target, server, "--concurrency", 1)
    assert server.urls == list(urls.values())
    assert [body.get("model") for body in server.bodies] == [None] * 4 + ["tuned", None, None]
    assert [row["custom_id"] for row in rows(target)] == names(len(urls))


def test_each_bad_line_gets_an_error_row_in_its_place(server, source, target, monkeypatch, caplog):
    monkeypatch.setattr(input_file, "MAX_LINE_BYTES", 5000)
    monkeypatch.setattr(logging.getLogger("baton"), "propagate", True)
    caplog.set_level(logging.INFO, "baton")
    server.hook = lambda prompt, _: (
        (400, "too long", "context_length_exceeded") if prompt == "refused" else None
    )
    cases = [
        (b"[1]\n", None, "invalid_request"),
        (line("a"), "a", "a"),
        (b"\n" + line("cut")[:20] + b"\n", None, "invalid_json_line"),
        (line("a"), "a", "duplicate_custom_id"),
        (b'{"url": "/v1/completions", "body": {}}\n', None, "invalid_request"),
        (b'{"custom_id": "bare"}\n', "bare", "invalid_request"),
        (line("get").replace(b"POST", b"GET"), "get", "invalid_request"),
        (line("latin", user="?").replace(b"?", b"\xe9"), "latin", "invalid_encoding"),
        (line("long", user="x" * 20000), None, "line_too_long"),
        (line("wide", user="é" * 3000), "wide", "line_too_long"),
        (line("deep", user=0).replace(b"0", b"[" * 4000), None, "invalid_json_line"),
        (line("refused"), "refused", "context_length_exceeded"),
        (line("z"), "z", "z"),
    ]
    source.write_bytes(b"".join(data for data, *_ in cases))
    batch(source, target, server)
    assert [row["custom_id"] for row in rows(target)] == [custom_id for _, custom_id, _ in cases]
    assert texts(target) == [text for *_, text in cases]
    assert rows(target)[3]["error"]["message"] == "line 5 has line 2's custom_id"
    assert rows(target)[-2]["response"]["status_code"] == 400
    assert rows(target)[-2]["error"] is None
    assert "2 succeeded, 11 failed" in caplog.text


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\n\n", "is empty"),
        (line("a").decode().encode("utf-16"), "line 1 is not UTF-8"),
        (b"[\n" + line("a") + b"]\n", "JSON array"),
        (line("a", temperature=float("nan")), 'near .*"temperature": NaN'),
        (b"\x1b[2J\n", r"near '\\x1b\[2J'"),
        (b'{"prompt": "a"}\n', "line 1 needs a custom_id"),
        (line("a", model="gpt-4o"), "every line asks for the model 'gpt-4o'"),
    ],
)
def test_a_wrong_input_is_refused_before_a_cluster_starts(source, target, data, cause):
    source.write_bytes(data)
    with pytest.raises(ConfigError, match=cause):
        batch(source, target, None, "--model", "./no/such/model")


@pytest.mark.parametrize(
    ("source_name", "target_name", "cause"),
    [
        ("absent.jsonl", "out.jsonl", "cannot read absent.jsonl: no such file"),
        (".", "out.jsonl", "not a regular file"),
        ("nowhere://in.jsonl", "out.jsonl", "Protocol not known"),
        ("nowhere://me:secret@host/in.jsonl", "out.jsonl", r"nowhere://me:\*\*\*@host/in.jsonl"),
        ("plain.gz", "out.jsonl", "cannot read plain.gz"),
        ("in.jsonl", "./in.jsonl", "is the input"),
        ("in.jsonl", "absent/out.jsonl", "cannot write absent/out.jsonl"),
        ("in.jsonl", ".", "not a regular file"),
        ("in.jsonl", "-", "not a file"),
        ("in.jsonl", "out.jsonl.gz", "not compressed"),
    ],
)
def test_a_wrong_path_is_refused_before_a_cluster_starts(
    source, monkeypatch, source_name, target_name, cause
):
    monkeypatch.chdir(source.parent)
    write_lines(source, 1)
    write_lines(source.with_name("plain.gz"), 1)
    with pytest.raises(ConfigError, match=cause):
        batch(source_name, target_name, None, "--model", "./no/such/model")


# Resuming


def test_a_rerun_after_a_cut_at_any_place_completes_the_same_output(server, source, target):
    write_lines(source, 3)
    batch(source, target, server)
    whole = content(target)
    row_size = len(whole) // 3
    for size in (0, 1, 30, row_size - 1, row_size, row_size + 1, len(whole) - 1):
        target.write_bytes(whole[:size])
        server.bodies.clear()
        batch(source, target, server)
        assert content(target) == whole
        assert sorted(server.prompts) == names(3)[size // row_size :]


def test_a_finished_job_sends_nothing_and_added_lines_continue_it(server, source, any_target):
    write_lines(source, 2)
    batch(source, any_target, server)
    batch(source, any_target, server)
    write_lines(source, 4)
    batch(source, any_target, server)
    assert texts(any_target) == sorted(server.prompts) == names(4)


def test_another_inputs_output_and_other_files_are_left_alone(server, source, any_target):
    write_lines(source, 2)
    batch(source, any_target, server)
    written = content(any_target)
    for data, stored, cause in [
        (line("0") + line("1", seed=1), written, "row 2 does not answer line 2"),
        (line("0"), written, "row 2 is beyond the end"),
        (line("0"), line("0"), "row 1 was not written by"),
        (line("0"), b"notes with no line end", "row 1 was not written by"),
    ]:
        source.write_bytes(data)
        with fsspec.open(str(any_target), "wb") as file:
            file.write(stored)
        with pytest.raises(ConfigError, match=cause):
            batch(source, any_target, server)
        assert content(any_target) == stored


def batch_with(settings, source, target):
    Path("cluster.yaml").write_text(json.dumps(settings))
    batch(source, target, None, "--config", "cluster.yaml")


BEGUN_WITH = {"model": "first", "served_model_name": "name", "adapters": {"tuned": "first"}}


@pytest.mark.parametrize("is_complete", [True, False])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            {"model": "second", "served_model_name": None},
            "row 1 came from the model 'name', and this run has 'second'",
        ),
        ({"model": "second"}, "row 1 came from another checkpoint or revision"),
        ({"chat_template": "{{ messages }}"}, "another chat_template"),
        ({"generation_servers": {"dtype": "float16"}}, "another chat_template, dtype"),
        ({"kv_cache_config": {"dtype": "fp8"}}, "other setting that changes answers"),
        ({"adapters": {"tuned": "second"}}, "row 2 came from the adapter 'tuned' with other files"),
        ({"adapters": {}}, "row 2 came from the model 'tuned'"),
    ],
)
def test_a_rerun_with_another_model_is_refused(
    own_cluster, source, target, change, cause, is_complete
):
    source.write_bytes(line("a") + line("b", model="tuned"))
    batch_with(BEGUN_WITH, source, target)
    written = content(target)
    if not is_complete:
        source.write_bytes(source.read_bytes() + line("c"))
    with pytest.raises(ConfigError, match=cause):
        batch_with(BEGUN_WITH | change, source, target)
    assert content(target) == written
    assert own_cluster.starts == 1


def test_a_model_is_known_by_its_files_and_not_by_its_path_or_layout(
    own_cluster, source, any_target
):
    write_lines(source, 1)
    batch(source, any_target, None, "--model", "first")
    batch(source, any_target, None, "--model", "first")
    assert own_cluster.starts == 1
    shutil.copytree("first", "copy")
    write_lines(source, 2)
    batch_with(
        {"model": "copy", "mixed_servers": {}, "adapters": {"new": "second"}}, source, any_target
    )
    assert texts(any_target) == names(2)
    for changed in ("large", "norm.7"):  # as a fine-tune of only that tensor would
        save_file(tensors_of(0) | {changed: tensors_of(1)[changed]}, "first/model.safetensors")
        with pytest.raises(ConfigError, match="another checkpoint"):
            batch(source, any_target, None, "--model", "first")


def test_a_model_is_known_by_the_shards_that_its_index_names(own_cluster, source, target):
    for name in ("first", "second"):
        Path(name, "model.safetensors").rename(Path(name, "part-1.safetensors"))
        index = {"weight_map": {"large": "part-1.safetensors"}}
        Path(name, "model.safetensors.index.json").write_text(json.dumps(index))
    write_lines(source, 1)
    batch(source, target, None, "--model", "first")
    with pytest.raises(ConfigError, match="another model's answers"):
        batch(source, target, None, "--model", "second")


def test_a_hub_model_is_known_by_its_commit(own_cluster, source, target, monkeypatch):
    commits = {None: "first", "v1": "first", "v2": "second"}
    monkeypatch.setattr(
        "orchestrator.hub.model_source.download", lambda *arguments: Path(commits[arguments[-1]])
    )
    write_lines(source, 1)
    batch_with({"model": "org/name"}, source, target)
    batch_with({"model": "org/name", "revision": "v1"}, source, target)
    with pytest.raises(ConfigError, match="another checkpoint or revision"):
        batch_with({"model": "org/name", "revision": "v2"}, source, target)


@pytest.mark.parametrize(
    "change", [{"model": "other", "model_fingerprint": "b"}, {"model_fingerprint": "b"}]
)
def test_a_server_that_has_another_model_is_refused_even_within_a_run(
    server, source, target, monkeypatch, change
):
    status = {"workers": [{}], "model": "name", "model_fingerprint": "a", "adapters": []}
    monkeypatch.setattr(GrpcCaller, "status", lambda _: status)
    server.model = "name"

    def restart(prompt, _):
        if prompt == "1":
            status.update(change)
            return 503, "the cluster is draining"

    server.hook = restart
    write_lines(source, 2)
    with pytest.raises(ConfigError, match="has come back with another model"):
        batch(source, target, server, "--concurrency", 1)
    with pytest.raises(ConfigError, match="holds another model's answers"):
        batch(source, target, server)
    assert texts(target) == ["0"]


# The first release wrote rows like these: with no fingerprint, and with both `response` and `error`
# for an HTTP failure.
RELEASED_ROWS = (
    b'{"id":"batch_req_v1_757fda4c12e7771a0cb71ad0776f5325","custom_id":"0",'
    b'"response":{"status_code":200,"request_id":"req_757fda4c12e7771a0cb71ad0776f5325",'
    b'"body":{"model":"first","text":"0"}},"error":null}\n'
    b'{"id":"batch_req_v1_f845bf7afa3e552554182594f8295ac5","custom_id":"1",'
    b'"response":{"status_code":400,"request_id":"req_f845bf7afa3e552554182594f8295ac5",'
    b'"body":{"error":{"message":"wrong","type":"invalid_request_error",'
    b'"param":null,"code":null}}},'
    b'"error":{"code":"invalid_request_error","message":"wrong"}}\n'
)


def test_an_output_of_the_first_release_resumes_but_only_with_its_model(
    own_cluster, server, source, target
):
    write_lines(source, 3)
    target.write_bytes(RELEASED_ROWS)
    with pytest.raises(
        ConfigError, match="row 1 came from the model 'first', and this run has 'second'"
    ):
        batch(source, target, None, "--model", "second")
    server.model = "second"
    with pytest.raises(ConfigError, match="row 1 came from the model 'first'"):
        batch(source, target, server)
    batch(source, target, None, "--model", "./first/")
    assert content(target).startswith(RELEASED_ROWS)
    assert server.prompts == ["2"]
    batch(source, target, None, "--model", "first")


@pytest.mark.parametrize("lost_bytes", [0, 10])
def test_parts_carry_a_job_across_runs_and_are_then_removed(
    server, source, monkeypatch, lost_bytes
):
    monkeypatch.setattr(multipart_output, "SAVE_INTERVAL_S", 0)
    store = fsspec.filesystem("memory")
    folder = f"/{uuid.uuid4()}"
    target = f"memory://{folder}/out.jsonl"
    write_lines(source, 6)
    server.hook = lambda prompt, _: None if prompt in "012" else (503, "the cluster is draining")
    with pytest.raises(UnavailableError):
        batch(source, target, server, "--concurrency", 1, "--wait", 0)
    parts = store.find(folder)
    assert parts == [
        f"{folder}/out.jsonl.baton-parts-v1/00000000000{index}.jsonl" for index in range(3)
    ]
    store.pipe(parts[-1], store.cat(parts[-1])[: -lost_bytes or None])

    server.hook = lambda *_: None
    server.bodies = []
    source.write_bytes(line("another input"))
    with pytest.raises(
        ConfigError, match=r"remove this one and the folder .*out.jsonl.baton-parts-v1"
    ):
        batch(source, target, server)
    write_lines(source, 6)
    batch(source, target, server)
    assert texts(target) == names(6)
    assert sorted(server.prompts) == names(6)[2 if lost_bytes else 3 :]
    assert store.find(folder) == [f"{folder}/out.jsonl"]


def test_a_second_run_on_a_local_output_is_refused(server, source, target):
    write_lines(source, 1)
    with closing(BatchOutput(locate(str(target)))), pytest.raises(ConfigError, match="another run"):
        batch(source, target, server)


def test_a_run_stops_at_a_part_that_another_has_saved(server, source):
    store = fsspec.filesystem("memory")
    path = f"/{uuid.uuid4()}/out.jsonl"
    part = f"{path}.baton-parts-v1/000000000000.jsonl"
    write_lines(source, 1)
    server.hook = lambda *_: store.pipe(part, b"theirs\n")
    with pytest.raises(ConfigError, match="another run"):
        batch(source, f"memory://{path}", server)
    assert store.cat(part) == b"theirs\n"


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 130)]
)
def test_a_rerun_after_a_signal_neither_repeats_nor_loses_a_row(
    server, source, target, number, status
):
    write_lines(source, 20)
    released = threading.Event()
    server.hook = lambda prompt, _: prompt == "7" and not released.wait(60)
    command = [*BATON, "batch", str(source), "-o", str(target), "--server", server.address]
    with spawn(command, stderr=subprocess.PIPE) as process:
        wait_for(lambda: len(server.bodies) == 20 and content(target).count(b"\n") == 7)
        process.send_signal(number)
        assert "Traceback" not in process.stderr.read()
        assert process.wait() == status
    released.set()
    server.bodies.clear()
    batch(source, target, server)
    assert texts(target) == names(20)
    assert sorted(server.prompts, key=int) == names(20)[7:]


# The server


def test_a_slow_line_holds_up_no_other_and_the_rows_keep_their_order(server, source, target):
    write_lines(source, 100)
    server.hook = lambda prompt, _: (
        prompt == "0" and not wait_for(lambda: len(server.bodies) == 100)
    )
    batch(source, target, server, "--concurrency", 2)
    assert texts(target) == names(100)


def test_calls_go_behind_other_callers_in_their_own_order(server, source, target):
    source.write_bytes(
        line("a") + line("b", priority=-5) + line("c", priority=-(2**31)) + line("d", priority="x")
    )
    batch(source, target, server, "--concurrency", 1)
    assert [body["priority"] for body in server.bodies] == [1_000_000, 999_995, 1, "x"]


@pytest.mark.parametrize(
    "refusal", [429, 503, 500, grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.UNAVAILABLE]
)
def test_a_long_spell_of_refusals_leaves_no_error_row(server, source, target, refusal):
    write_lines(source, 2)
    refusals = iter(range(3 * runner.MAX_ATTEMPTS_IF_UNAVAILABLE))

    def refuse(prompt, context):
        if next(refusals, None) is None:
            return None
        if isinstance(refusal, int):
            return refusal, "not now"
        return context.abort(refusal, "not now")

    server.hook = refuse
    batch(source, target, server)
    assert texts(target) == names(2)


def test_a_line_that_always_fails_on_a_working_server_becomes_an_error_row(server, source, target):
    write_lines(source, 4)
    failures = {"0": (500, "a bug"), "1": (503, "given up", OUT_OF_TRIES_CODE), "3": (503, "odd")}
    server.hook = lambda prompt, _: failures.get(prompt)
    batch(source, target, server)
    assert texts(target) == ["server_error", "out_of_tries", "2", "server_error"]
    assert Counter(server.prompts) == {"0": 3, "1": 1, "2": 1, "3": 20}


@pytest.mark.parametrize(
    ("hook", "kind", "cause"),
    [
        (lambda *_: (503, "no worker is ready"), UnavailableError, "--wait.*no worker is ready"),
        (
            lambda *_: (404, "this server has 'smol'", "model_not_found"),
            ConfigError,
            "this server has 'smol'",
        ),
        (
            lambda _, context: context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong key"),
            AccessError,
            "wrong key",
        ),
    ],
)
def test_what_is_no_lines_fault_stops_the_run_and_writes_no_row(
    server, source, target, hook, kind, cause
):
    source.write_bytes(line("a", model="m") + line("b", model="m"))
    server.hook = hook
    with pytest.raises(kind, match=cause):
        batch(source, target, server, "--wait", 0.02)
    assert rows(target) == []


def test_a_job_with_nothing_but_errors_fails(server, source, target):
    write_lines(source, 2)
    server.hook = lambda *_: (400, "wrong")
    with pytest.raises(BatonError, match="every row is an error, such as row 1: 'wrong'"):
        batch(source, target, server)
    assert texts(target) == ["invalid_request_error"] * 2


def test_a_cluster_of_its_own_that_cannot_recover_fails_the_run_without_the_wait(
    server, source, target, own_cluster
):
    write_lines(source, 2)

    def fail_for_good(prompt, _):
        if prompt != "0":
            own_cluster.is_live = False
            return 503, "no worker is ready"

    server.hook = fail_for_good
    with pytest.raises(UnavailableError, match="no longer replace its workers"):
        batch(source, target, None, "--model", "first", "--concurrency", 1, "--wait", 5)
    assert texts(target) == ["0"]


# Progress


@pytest.mark.parametrize(("interval_s", "counts"), [(0, ["6/8", "7/8", "8/8"]), (3600, ["8/8"])])
def test_a_log_gets_whole_lines_at_intervals_and_at_the_end(
    monkeypatch, caplog, capsys, interval_s, counts
):
    monkeypatch.setattr(progress, "LINE_INTERVAL_S", interval_s)
    with caplog.at_level(logging.INFO, "baton"), progress.progress_display(8, 5) as show:
        for done in (6, 7, 8):
            show(done, 1)
    assert [message.split()[0] for message in caplog.messages] == counts
    assert caplog.messages[-1].endswith(", 1 failed]")
    assert "\r" not in capsys.readouterr().err


def test_a_terminal_gets_a_bar(server, source, target, monkeypatch, capsys):
    write_lines(source, 3)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    batch(source, target, server)
    assert re.search(r"\r100%.* 3/3 .*0 failed", capsys.readouterr().err)


# In a Ray job


@pytest.fixture
def upload(tmp_path, monkeypatch):
    folder = tmp_path / "runtime_resources" / "working_dir_files" / "_ray_pkg_0"
    folder.mkdir(parents=True)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    return folder


def test_a_job_reads_from_its_upload_but_writes_only_elsewhere(server, upload, any_target):
    with pytest.raises(ConfigError, match=r"in\.jsonl: it is not in the uploaded.*gitignore"):
        batch("in.jsonl", any_target, server)
    write_lines(upload / "in.jsonl", 2)
    with pytest.raises(ConfigError, match="which Ray deletes"):
        batch("in.jsonl", "out.jsonl", server)
    assert (server.bodies, list(upload.iterdir())) == ([], [upload / "in.jsonl"])
    batch("in.jsonl", any_target, server)
    assert texts(any_target) == names(2)


def test_a_job_may_write_through_a_link_that_leads_out_of_its_upload(
    server, source, target, upload
):
    write_lines(source, 1)
    (upload / "results").symlink_to(target.parent)
    batch(source, f"results/{target.name}", server)
    assert texts(target) == ["0"]
