"""Lists that are copied incrementally to a device or a follower, against the originals."""

import random
import threading
from unittest import mock

import torch

from model_engine.kernels import device_lists
from model_engine.kernels.device_lists import DeviceLists
from model_engine.step_plan import Chunk, StepPlan
from worker_process.ranks import table_deltas
from worker_process.ranks.follower_runner import FollowerRunner
from worker_process.ranks.table_deltas import TableDecoder, TableEncoder

CPU = torch.device("cpu")


def changing_batches(num_steps):
    """Yields batches of up to 4 lists of up to 40 items, which grow, skip steps or are replaced."""
    rng = random.Random(0)
    lists = [[index] for index in range(6)]
    for _ in range(num_steps):
        for index, items in enumerate(lists):
            items += rng.choices(range(1000), k=rng.choice([0, 1, 1, 7]))
            if len(items) > 40 or rng.random() < 0.05:
                lists[index] = [rng.randrange(1000)]
        yield rng.choices(lists, k=rng.randint(1, 4))


def test_each_copy_equals_its_list_through_growth_and_refills():
    copies = DeviceLists(CPU, max_lists=4, max_items=4 * 42)
    for step, batch in enumerate(changing_batches(500)):
        headers = [(7, step // 50), (), (7, 0), (7, 0)]
        starts = copies.update(
            [(header, items, len(items)) for header, items in zip(headers, batch, strict=False)]
        )
        for start, header, items in zip(starts, headers, batch, strict=False):
            copy = copies.buffer[start - len(header) : start + len(items)]
            assert copy.tolist() == [*header, *items]


def test_a_step_uploads_only_the_new_items():
    copies = DeviceLists(CPU, max_lists=1, max_items=5000)
    items = list(range(4096))
    copies.update([((), items, 4096)])
    items += [5, 6]
    with mock.patch.object(device_lists, "upload", wraps=device_lists.upload) as upload:
        copies.update([((), items, 4096)])
        copies.update([((), items, 4097)])
    assert [call.args[0].tolist() for call in upload.call_args_list] == [[[4096], [5]]]


def test_a_follower_gets_each_table_whole_from_its_new_blocks(monkeypatch):
    monkeypatch.setattr(table_deltas, "_MAX_TABLES", 20)
    encoder = TableEncoder()
    decoder = TableDecoder()
    num_sent = 0
    num_held = 0
    for batch in changing_batches(500):
        deltas = encoder.encode([[table] for table in batch])
        assert decoder.decode(deltas) == [[table] for table in batch]
        num_sent += sum(map(len, deltas.new_blocks.values()))
        num_held += sum(map(len, batch))
    assert num_sent < num_held / 2


def test_a_follower_that_lags_launches_each_step_with_the_table_that_the_leader_had():
    """The table's length helps choose the CUDA graph, and ranks in different graphs would hang."""

    def launch(plan):
        all_are_submitted.wait()
        seen.append(list(plan.chunks[0].block_tables[0]))

    all_are_submitted = threading.Event()
    seen = []
    runner = FollowerRunner(mock.Mock(launch=launch))
    encoder = TableEncoder()
    table = []
    steps = []
    for block in (7, 8, 9):
        table.append(block)
        steps.append(runner.submit(StepPlan([Chunk([0], 0, [], None)]), encoder.encode([[table]])))
    all_are_submitted.set()
    steps[-1].result(timeout=10)
    assert seen == [[7], [7, 8], [7, 8, 9]]
