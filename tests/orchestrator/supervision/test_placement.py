"""What worker rank is given, what a worker asks of Ray, and the error when that is not there."""

import os

import pytest

from baton import ConfigError, load_config
from baton.config import WorkerConfig
from baton.messages import WorkerInfo
from kv_transfer import nccl
from orchestrator.model.worker_settings import (
    DeviceInfo,
    build_worker_settings,
    require_memory_for_links,
)
from orchestrator.supervision.placement import (
    AvailableResources,
    build_resource_request,
    choose_device,
    describe_shortage,
    divide_devices,
    require_memory,
)
from tests.support.pipeline import TINY_SPEC
from worker_process.ranks import network

GIB = 1 << 30
ON_A_GPU = DeviceInfo("cuda", cpus=0, gpus=1)
PLAIN = WorkerConfig()
TENSOR_2 = WorkerConfig(tensor_parallel_size=2)
ON_H100 = WorkerConfig(accelerator_type="H100")


def ray_cluster(*nodes, may_grow=False):
    return AvailableResources(
        nodes, {name: sum(node.get(name, 0) for node in nodes) for name in ("CPU", "GPU")}, may_grow
    )


@pytest.mark.parametrize(
    ("workers", "cluster", "expected"),
    [
        ([PLAIN] * 2, ray_cluster({"CPU": 8}), DeviceInfo("cpu", cpus=4)),
        ([PLAIN, TENSOR_2], ray_cluster({"CPU": 8}, {"CPU": 3}), DeviceInfo("cpu", cpus=3)),
        ([PLAIN] * 4, ray_cluster({"CPU": 2}), DeviceInfo("cpu", cpus=0.5)),
        ([PLAIN] * 2, ray_cluster({"GPU": 8}), DeviceInfo("cuda", cpus=0, gpus=1)),
        ([PLAIN] * 2, ray_cluster({"GPU": 1}), DeviceInfo("cuda", cpus=0, gpus=0.5)),
        ([PLAIN, TENSOR_2], ray_cluster({"GPU": 1}), DeviceInfo("cuda", cpus=0, gpus=0.333)),
        # None of these may share a GPU.
        ([PLAIN] * 3, ray_cluster({"GPU": 1}, {"GPU": 1}), DeviceInfo("cuda", cpus=0, gpus=1)),
        ([PLAIN, ON_H100], ray_cluster({"GPU": 1}), DeviceInfo("cuda", cpus=0, gpus=1)),
        ([PLAIN] * 8, ray_cluster({"GPU": 1}, may_grow=True), DeviceInfo("cuda", cpus=0, gpus=1)),
    ],
)
def test_resources_are_shared_out(workers, cluster, expected):
    assert divide_devices(expected.device, workers, cluster) == expected


def test_start_up_names_the_faster_layout_when_workers_share_gpus(caplog):
    divide_devices("cuda", [PLAIN] * 2, ray_cluster({"GPU": 2}))
    assert not caplog.messages
    divide_devices("cuda", [PLAIN] * 2, ray_cluster({"GPU": 1}))
    divide_devices("cuda", [PLAIN] * 4, ray_cluster({"GPU": 2}))
    one, two = caplog.messages
    assert all(
        words in one for words in ("2 ranks share one GPU", "weights", "sockets", "`--mixed 1`")
    )
    assert "`--mixed 2`" in two


def test_choice_of_device(caplog):
    assert choose_device("auto", ray_cluster({"GPU": 1}), None) == "cuda"
    assert choose_device("auto", ray_cluster({"CPU": 1}), "no cupy") == "cpu"
    assert choose_device("cuda", ray_cluster({"CPU": 1}, may_grow=True), None) == "cuda"
    assert not caplog.messages
    assert choose_device("auto", ray_cluster({"GPU": 1}), "no cupy") == "cpu"
    assert "no cupy" in caplog.text
    with pytest.raises(ConfigError, match="no GPU"):
        choose_device("cuda", ray_cluster({"CPU": 1}), None)


def test_a_stage_is_one_bundle_so_that_its_ranks_share_a_node():
    worker = WorkerConfig(
        tensor_parallel_size=4,
        pipeline_parallel_size=2,
        accelerator_type="H100",
        resources={"a": 1},
    )
    request = build_resource_request(worker, ON_A_GPU, GIB)
    assert request.bundles == [{"GPU": 4, "a": 4, "accelerator_type:H100": 0.004}] * 2
    assert request.ranks_per_bundle == 4
    shared = build_resource_request(TENSOR_2, DeviceInfo("cuda", cpus=0, gpus=0.6), GIB)
    assert shared[:3] == ([{"GPU": 0.6}] * 2, 1, "STRICT_PACK")


@pytest.mark.parametrize(
    ("worker", "nodes", "message"),
    [
        (
            TENSOR_2,
            [{"CPU": 8}, {"GPU": 1}, {"GPU": 1}],
            "2 GPU on one node; the nearest node has only 1 GPU free",
        ),
        (
            ON_H100,
            [{"GPU": 8, "accelerator_type:A100": 1}],
            "1 GPU, accelerator type H100 on one node; "
            "the nearest node has no accelerator type H100",
        ),
        (
            WorkerConfig(pipeline_parallel_size=3, resources={"context": 1}),
            [{"GPU": 8, "context": 2}],
            "3 times 1 GPU, 1 context on one node; "
            "there is room for 2, and then the nearest node has no context",
        ),
    ],
)
def test_a_worker_that_does_not_fit_says_what_is_missing(worker, nodes, message):
    free_by_node = [node | {"memory": GIB} for node in nodes]
    assert describe_shortage(build_resource_request(worker, ON_A_GPU, GIB), free_by_node) == message


def test_a_machine_with_too_little_memory_says_so():
    require_memory(2, 18 * GIB, 20 * GIB)
    with pytest.raises(ConfigError, match=r"2 worker processes need 32.8 GiB.* 20.0 GiB"):
        require_memory(2, 32 * GIB, 20 * GIB)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"resources": {"GPU": 1}}, "custom resources"),
        ({"resources": {"context": 0}}, "resources.context must be at least"),
        ({"nccl_env": {"LD_PRELOAD": "x"}}, "NCCL's variables"),
        ({"accelerator_type": " "}, "accelerator_type is empty"),
        ({"max_links": 1}, "max_links must be at least 2"),
    ],
)
def test_wrong_placement_settings_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        load_config(settings)


def test_nccl_gets_the_nodes_interface_and_then_each_sections_own_settings(monkeypatch):
    own = {"nccl_env": {"NCCL_SOCKET_IFNAME": "ib0", "NCCL_IB_DISABLE": 1}}
    config = load_config({"nccl_env": {"NCCL_DEBUG": "WARN"}, "generation_servers": own})
    seen = []
    for settings in build_worker_settings(
        config, TINY_SPEC, None, DeviceInfo("cuda", cpus=0, gpus=1)
    ):
        monkeypatch.setattr(os, "environ", {})
        network.set_nccl_environment(settings, 0, "127.0.0.1")
        seen.append({name: value for name, value in os.environ.items() if name.startswith("NCCL")})
        monkeypatch.undo()
    assert seen[0].pop("NCCL_SOCKET_IFNAME") in ("=lo", "=lo0")
    assert seen == [
        {"NCCL_DEBUG": "WARN"},
        {"NCCL_DEBUG": "WARN", "NCCL_SOCKET_IFNAME": "ib0", "NCCL_IB_DISABLE": "1"},
    ]


def start_transport(monkeypatch, config, environment):
    """Returns a GPU rank's variables as it first touches CUDA, and its transport's options."""
    settings = build_worker_settings(load_config(config), TINY_SPEC, None, ON_A_GPU)[0]
    seen = {}
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", dict(environment))
        patch.setattr(nccl, "unavailable_reason", lambda: seen.update(os.environ))
        patch.setattr(nccl, "NcclTransport", lambda device, **options: options)
        options = network.build_transport(settings, 0, "127.0.0.1")
    return seen, options


def test_module_data_is_loaded_eagerly_unless_the_node_says_otherwise(monkeypatch):
    name = "CUDA_MODULE_DATA_LOADING"
    assert start_transport(monkeypatch, {}, {})[0][name] == "EAGER"
    assert start_transport(monkeypatch, {}, {name: "LAZY"})[0][name] == "LAZY"


def test_tensor_ranks_gather_without_nvls_and_bound_the_all_to_alls_memory(monkeypatch):
    variables, _ = start_transport(monkeypatch, {"tensor_parallel_size": 2}, {})
    assert variables["NCCL_ALGO"] == "allgather:^nvls"
    assert variables["NCCL_MAX_P2P_NCHANNELS"] == "16"


def test_an_abort_may_wait_out_another_links_deadline(monkeypatch):
    _, options = start_transport(monkeypatch, {"transfer_timeout_seconds": 500}, {})
    assert options["abort_timeout_s"] > 500


@pytest.mark.parametrize(
    ("nccl_env", "num_channels"),
    [
        ({}, 4),
        ({"NCCL_MAX_CTAS": 2}, 2),
        ({"NCCL_MAX_CTAS": "24"}, 32),
        ({"NCCL_MIN_NCHANNELS": 16}, 16),
    ],
)
def test_the_memory_set_aside_for_a_link_follows_its_channels(nccl_env, num_channels):
    settings = build_worker_settings(
        load_config({"nccl_env": nccl_env}), TINY_SPEC, None, ON_A_GPU
    )[0]
    staging_bytes = nccl.NcclTransport.num_staging_buffers * settings.staging_bytes
    assert staging_bytes == 128 << 20
    assert settings.link_bytes - staging_bytes == (28 + 18 * num_channels) << 20


def test_links_cost_a_gpu_of_32_by_32_workers_under_a_gibibyte():
    config = load_config(
        {"context_servers": {"num_instances": 32}, "generation_servers": {"num_instances": 32}}
    )
    settings = build_worker_settings(config, TINY_SPEC, None, DeviceInfo("cuda", cpus=0, gpus=1))
    assert {worker.link_bytes >> 20 for worker in settings} == {4 * (128 + 100)}


def test_a_running_worker_gets_only_as_many_partners_as_its_gpu_has_room_for():
    def context_worker_beside(num_generation):
        config = load_config(
            {"context_servers": {}, "generation_servers": {"num_instances": num_generation}}
        )
        return build_worker_settings(config, TINY_SPEC, None, ON_A_GPU)[0]

    set_aside = context_worker_beside(1).link_bytes
    # The worker's pool leaves 2 GiB free.
    running = WorkerInfo(max_seq_len=1, memory_shares=(set_aside + 20 * GIB,))
    require_memory_for_links(context_worker_beside(5), set_aside, running)
    with pytest.raises(
        ConfigError, match="context-0 would need 1368 MiB for its links, and has room for 1251"
    ):
        require_memory_for_links(context_worker_beside(6), set_aside, running)


def test_a_rank_sets_memory_aside_for_each_rank_that_it_exchanges_kv_with():
    config = load_config(
        {
            "context_servers": {"pipeline_parallel_size": 2},
            "generation_servers": {"tensor_parallel_size": 2},
        }
    )
    assert [
        worker.link_bytes >> 20
        for worker in build_worker_settings(config, TINY_SPEC, None, ON_A_GPU)
    ] == [128 + 2 * 100] * 2
