"""What `baton verify` makes of clusters that are not to be had here: other versions, GPUs, nodes and sizes."""

from pathlib import Path

import pytest

from baton.errors import ConfigError
from baton.messages import RankProcess, WorkerInfo
from orchestrator.cli.verify.causes import Trouble, likely_cause
from orchestrator.cli.verify.output_check import probe_tasks
from orchestrator.cli.verify.versions import differences, must_be_exact
from orchestrator.cli.verify.workers import WorkerPair, WorkerUnderTest, in_rounds
from orchestrator.dispatch.routing.partners import choose_link_partners
from orchestrator.model.worker_settings import DeviceInfo, build_worker_settings
from tests.support.pipeline import TINY_SPEC, layout, worker

USUAL = {
    "device": "H100",
    "Baton": "1+a",
    "torch": "2.13",
    "driver for CUDA": "13.0",
    "NCCL": "2.28.9",
    "Triton": "3.6",
}


def subjects_of(config, device="cuda", nodes=("a",), has_rdma=False, max_seq_len=512):
    subjects = []
    for index, settings in enumerate(
        build_worker_settings(config, TINY_SPEC, Path(), DeviceInfo(device, cpus=1, gpus=1))
    ):
        ranks = tuple(RankProcess(1, nodes[index % len(nodes)], has_rdma) for _ in settings.shards)
        subjects.append(
            WorkerUnderTest(
                settings,
                WorkerInfo(ranks=ranks, max_seq_len=max_seq_len),
                None,
                [USUAL] * len(ranks),
            )
        )
    return subjects


def links_of(subjects):
    return [
        WorkerPair(*ends)
        for ends in choose_link_partners(
            [(each, each.settings.role) for each in subjects], max_links=4
        )
    ]


@pytest.mark.parametrize(
    ("what", "device", "deterministic", "is_failure", "is_exact"),
    [
        ("Baton", "cpu", False, True, False),
        ("NCCL", "cuda", False, True, False),
        ("device", "cuda", True, True, False),
        ("device", "cuda", False, False, False),
        ("device", "cpu", True, False, True),
        ("Triton", "cuda", True, True, False),
        ("torch", "cpu", True, True, False),
        ("driver for CUDA", "cuda", True, False, True),
    ],
)
def test_a_difference_fails_only_if_it_breaks_links_or_the_promise(
    what, device, deterministic, is_failure, is_exact
):
    subjects = subjects_of(layout([worker()], [worker()], deterministic=deterministic), device)
    subjects[1].inventories = [USUAL | {what: "other"}]
    [link] = links_of(subjects)
    [fault] = differences(subjects, [link], USUAL["Baton"])
    assert (fault.subject, fault.is_failure, must_be_exact(link)) == (what, is_failure, is_exact)
    assert fault.symptom.endswith("context-0; other on generation-0")


def test_nccl_may_differ_between_workers_that_never_talk_but_not_within_one():
    subjects = subjects_of(layout(mixed=[worker(tensor_parallel_size=2)] * 2))
    other = USUAL | {"NCCL": "2.27.5"}
    subjects[1].inventories = [other, other]
    assert [fault.is_failure for fault in differences(subjects, [], "1+a")] == [False]
    subjects[1].inventories = [USUAL, other]
    [fault] = differences(subjects, [], "1+a")
    assert fault.is_failure
    assert fault.symptom.endswith("2.27.5 on mixed-1 rank 1")


def test_the_orchestrators_own_baton_counts():
    [fault] = differences(subjects_of(layout(mixed=[worker()] * 5)), [], "2+b")
    assert fault.symptom == "2+b on the orchestrator; 1+a on mixed-0, mixed-1, mixed-2 and 2 more"


@pytest.mark.parametrize(
    ("place", "trouble", "error", "cause"),
    [
        ({"device": "cpu", "nodes": "ab"}, Trouble.UNMADE, "", "firewall between the nodes"),
        ({"nodes": "ab"}, Trouble.UNMADE, "", "NCCL_SOCKET_IFNAME"),
        ({"nodes": "ab", "has_rdma": True}, Trouble.STALLED, "", "NCCL_IB_HCA"),
        ({}, Trouble.UNMADE, "", "/dev/shm"),
        ({}, Trouble.CORRUPT, "", "ACS"),
        ({}, Trouble.UNMADE, "OutOfMemoryError('CUDA out of memory')", "free_gpu_memory_fraction"),
    ],
)
def test_the_likely_cause_suits_the_path(place, trouble, error, cause):
    [link] = links_of(subjects_of(layout([worker()], [worker()]), **place))
    assert cause in likely_cause(link, trouble, error)


def test_32_by_32_workers_try_all_their_links_in_a_few_rounds():
    links = links_of(subjects_of(layout([worker()] * 32, [worker()] * 32)))
    rounds = in_rounds(links)
    assert sorted(str(pair) for each in rounds for pair in each) == sorted(map(str, links))
    assert all(len({end for pair in each for end in pair.ends}) == 2 * len(each) for each in rounds)
    assert len(rounds) < 8


def test_probes_fit_the_shortest_worker_even_when_they_are_scored():
    config = layout(mixed=[worker()])
    assert [
        len(tokenized.prompt_token_ids) + tokenized.max_tokens
        for tokenized in probe_tasks(subjects_of(config, max_seq_len=9)).values()
    ] == [8, 8]
    with pytest.raises(ConfigError, match="holds 4 tokens"):
        probe_tasks(subjects_of(config, max_seq_len=4))
