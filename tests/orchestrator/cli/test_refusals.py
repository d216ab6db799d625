"""What the `baton` command refuses before it starts Ray, and what `baton check` finds."""

import codecs
import json
import os
import shutil
import socket

import pytest
import torch
from huggingface_hub import constants

from orchestrator.supervision.ray_session import ray_session
from tests.support.checkpoints import edit_json, edit_tensors
from tests.support.commands import ANY_PORT_FLAGS, assert_refused, baton_here
from tests.support.fp8_checkpoints import save_fp8
from tests.support.mock_hub import NAME, TOKEN, mock_hub, use_hub
from tests.support.models import save_tiny_model
from tests.support.processes import free_ports

UP = "model.layers.1.mlp.up_proj.weight"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"


@pytest.fixture(autouse=True)
def _neither_ray_nor_the_hub(monkeypatch, tmp_path):
    monkeypatch.setattr(ray_session, "use", lambda *_, **__: pytest.fail("Ray was started"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_TOKEN", TOKEN)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.fixture
def cluster_file(tmp_path):
    def write(**settings):
        (tmp_path / "cluster.yaml").write_text(json.dumps(settings, default=str))
        return tmp_path / "cluster.yaml"

    return write


def assert_both_refuse(file, cause):
    checked = baton_here("check", file)
    assert_refused(checked, cause)
    assert checked.stdout == ""
    assert_refused(baton_here("serve", "--config", file, *ANY_PORT_FLAGS), cause)


def notices_of_passing_check(file):
    result = baton_here("check", file)
    assert result.returncode == 0, result.stderr
    assert "model" in json.loads(result.stdout)
    return result.stderr


def test_check_takes_the_model_that_a_tensorrt_file_lacks(tmp_path, original):
    path = tmp_path / "disagg_config.yaml"
    path.write_text("backend: pytorch")
    assert_refused(baton_here("check", path), "name no model")
    settings = json.loads(baton_here("check", path, "--model", original).stdout)
    assert settings["model"] == str(original)


def test_check_prints_the_resolved_settings(cluster_file, original):
    result = baton_here(
        "check", cluster_file(model=original, api_key="key-7f3a9c", max_batch_size=3)
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert json.loads(result.stdout)["generation_servers"]["instances"][0]["max_batch_size"] == 3
    assert "7f3a9c" not in result.stdout
    assert_refused(
        baton_here("serve", *ANY_PORT_FLAGS, "--api-key", "two words"), "api_key must be"
    )
    assert_refused(baton_here("check", cluster_file(api_key="two words")), "api_key must be")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["serve", "--mixed", "x"], "--mixed"),
        (["serve", "--context", "2"], "no worker would generate"),
        (["serve", "--set", "max_bach_size=1"], "max_batch_size"),
        (["serve", "--set", "port"], "KEY=VALUE"),
        (["serve", "./no/such/folder", *ANY_PORT_FLAGS], "./no/such/folder"),
        (["serve", __file__, *ANY_PORT_FLAGS], "is a file: give a folder"),
        (["check", "missing.yaml"], "missing.yaml"),
        (["generate", " "], "empty"),
        (["generate", "hi", "--tls"], "need --server"),
        (["status", "--ca-file", "missing.pem"], "missing.pem"),
        (["drain"], "WORKER --all"),
        (["scale"], "at least one of --context"),
        (
            ["serve", *ANY_PORT_FLAGS, "--set", "ssl_certfile=a.pem", "--set", "ssl_keyfile=b.pem"],
            "a.pem",
        ),
    ],
)
def test_a_wrong_call_exits_2_with_its_cause(arguments, cause):
    assert_refused(baton_here(*arguments), cause)


@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
def test_a_port_in_use_is_named(flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_refused(baton_here("serve", *ANY_PORT_FLAGS, flag, port), f"127.0.0.1:{port}")


def config_with(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def written(name, text):
    return lambda folder: (folder / name).write_text(text)


def with_bom(name):
    return lambda folder: (folder / name).write_bytes(
        codecs.BOM_UTF8 + (folder / name).read_bytes()
    )


def renamed_weights(name):
    return lambda folder: (folder / "model.safetensors").rename(folder / name)


def without_a_shard(folder):
    (folder / "model.safetensors").rename(folder / "model-1.safetensors")
    edit_json(
        folder / "model.safetensors.index.json",
        weight_map={"a": "model-1.safetensors", UP: "model-2.safetensors"},
    )


FAULTS = {
    "MambaForCausalLM, and it cannot run as transformers' module": config_with(
        model_type="mamba", architectures=["MambaForCausalLM"]
    ),
    "is_causal False": config_with(is_causal=False),
    "hidden_size has a value of the wrong type": config_with(hidden_size="wide"),
    "no multiple of num_key_value_heads, 3": config_with(num_key_value_heads=3),
    "config.json is not valid JSON at line 1, column 2": written("config.json", "{"),
    "config.json must hold a JSON object": written("config.json", "[]"),
    "cannot read config.json: No such file": lambda folder: (folder / "config.json").unlink(),
    "config.json has a byte order mark": with_bom("config.json"),
    "tokenizer_config.json has a byte order mark": with_bom("tokenizer_config.json"),
    "tokenizer.json is only a Git LFS pointer": written("tokenizer.json", LFS_POINTER),
    "guidance_scale in generation_config.json": written(
        "generation_config.json", '{"guidance_scale": 3}'
    ),
    "it has no weights": lambda folder: (folder / "model.safetensors").unlink(),
    "its weights are in pytorch_model.bin": renamed_weights("pytorch_model.bin"),
    "lists model-2.safetensors, which is missing": without_a_shard,
    "model.safetensors is only a Git LFS pointer": written("model.safetensors", LFS_POINTER),
    "model.safetensors (5,000 bytes) is cut off": lambda folder: os.truncate(
        folder / "model.safetensors", 5000
    ),
    f"no tensor {UP}": lambda folder: edit_tensors(folder, {UP: None}),
    "gate_proj.weight has the shape (112, 64), but config.json implies (96, 64)": config_with(
        intermediate_size=96
    ),
    f"{UP} is I8": lambda folder: edit_tensors(
        folder, {UP: torch.zeros(112, 64, dtype=torch.int8)}
    ),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_model_that_cannot_be_served_is_refused_by_check_and_before_ray(
    cluster_file, folder, cause
):
    FAULTS[cause](folder)
    assert_both_refuse(cluster_file(model=folder), cause)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tensor_parallel_size": 3}, "does not divide the model's 4 heads"),
        ({"pipeline_parallel_size": 3}, "more than the model's 2 layers"),
        (
            {"tensor_parallel_size": 2, "quantization": "int8"},
            "down_proj.weight would change scales every 8 inputs",
        ),
        (
            {"debug_config": {"debug_tensor_names": ["layers.2"]}},
            "debug_tensor_names has 'layers.2'",
        ),
    ],
)
def test_so_are_settings_that_do_not_fit_the_model(cluster_file, original, settings, cause):
    assert_both_refuse(cluster_file(model=original, **settings), cause)


def test_so_is_a_draft_model_with_a_missing_tensor(cluster_file, original, folder):
    edit_tensors(folder, {UP: None})
    speculation = {"decoding_type": "DraftTarget", "speculative_model": folder}
    assert_both_refuse(
        cluster_file(model=original, speculative_config=speculation),
        f"{folder}: the weights have no",
    )


def test_fp8_weights_pass_only_with_their_scales(cluster_file, original, tmp_path):
    fp8, _ = save_fp8(original, tmp_path, "block-scaled")
    assert notices_of_passing_check(cluster_file(model=fp8)) == ""
    edit_tensors(fp8, {f"{UP}_scale_inv": None})
    assert_both_refuse(cluster_file(model=fp8), f"no tensor {UP}_scale_inv")


def test_dummy_weights_need_no_files(cluster_file, folder):
    (folder / "model.safetensors").unlink()
    assert notices_of_passing_check(cluster_file(model=folder, load_format="dummy")) == ""


@pytest.mark.parametrize("model", ["/only/on/the/cluster", NAME])
def test_check_passes_a_model_that_is_out_of_reach_and_says_so(cluster_file, monkeypatch, model):
    assert notices_of_passing_check(cluster_file(model=model)).startswith(
        "The model was not checked"
    )
    use_hub(monkeypatch, f"http://127.0.0.1:{free_ports(1)[0]}")
    assert notices_of_passing_check(cluster_file(model=model)).startswith(
        "The model was not checked"
    )


@pytest.mark.parametrize(
    "settings", [{"adapters": {"sql": "/elsewhere/sql"}}, {"chat_template": "/elsewhere/a.jinja"}]
)
def test_a_part_that_is_out_of_reach_does_not_keep_the_rest_from_being_checked(
    cluster_file, folder, settings
):
    file = cluster_file(model=folder, **settings)
    assert "checked only in part" in notices_of_passing_check(file)
    assert_refused(baton_here("serve", "--config", file, *ANY_PORT_FLAGS), "/elsewhere/")
    edit_tensors(folder, {UP: None})
    assert_both_refuse(file, UP)


def test_check_downloads_no_weights(cluster_file, original, monkeypatch):
    with mock_hub(original) as (url, served):
        use_hub(monkeypatch, url)
        assert f"The tensors of {NAME} were not checked" in notices_of_passing_check(
            cluster_file(model=NAME)
        )
    paths = [path for _, path in served]
    assert any(path.endswith("tokenizer.json") for path in paths)
    assert not any(path.endswith(".safetensors") for path in paths)

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    # Other tests may have a Ray running.
    monkeypatch.setattr("orchestrator.launch.would_start_ray", lambda _: True)
    assert_refused(
        baton_here("serve", NAME, *ANY_PORT_FLAGS),
        f"lacks the weights of {NAME}, and HF_HUB_OFFLINE",
    )


def test_a_hub_model_with_only_pickles_is_refused_from_its_listing(
    cluster_file, folder, monkeypatch
):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with mock_hub(folder) as (url, _):
        use_hub(monkeypatch, url)
        assert_both_refuse(cluster_file(model=NAME), "its weights are in pytorch_model.bin")
