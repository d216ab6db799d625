"""Measures the host's side of a GPU decode step: scheduling, launching and applying its tokens.

    python -m benchmarks.standin_gpu --no-data python -m benchmarks.host_step

With overlap scheduling, the host prepares a step while the one before it runs, so it holds the
device up only if it takes longer than that. The stand-in GPU's own work on each torch call is
counted too. The model has Llama-3-8B's shape with two layers, since a decode is one graph launch
however many there are.
"""

import random
import statistics
import time
from dataclasses import replace
from typing import NamedTuple

from baton.config import KvCacheConfig
from baton.messages import RequestKey, SamplingParams, TokenizedRequest
from benchmarks.gpu.workloads import LLAMA_3_8B
from benchmarks.model_specs import change_spec
from benchmarks.tables import print_header, print_row
from model_engine.config.engine_settings import EngineSettings
from model_engine.engine import LoadedModel
from model_engine.request import EngineRequest
from model_engine.scheduler.scheduler import Scheduler
from model_engine.step_plan import StepRunner
from orchestrator.utils.gc_tuning import reduce_gc_pauses

# The cases take short turns, so that a drift in the machine's speed touches all alike.
_TURNS = 64
_STEPS_PER_TURN = 4
_TOKENS_PER_TURN = _STEPS_PER_TURN + 1
_PLAIN = SamplingParams(temperature=0.7, top_k=20, top_p=0.8)
_PENALIZED = replace(_PLAIN, repetition_penalty=1.05, presence_penalty=0.5, frequency_penalty=0.5)


class DecodeCase(NamedTuple):
    """A batch of decoding sequences, which is a row of the table."""

    num_sequences: int
    num_tokens: int  # a sequence's length halfway through the run; about half is the prompt
    has_penalties: bool


_CASES = [
    DecodeCase(256, 4096, has_penalties=True),
    DecodeCase(256, 4096, has_penalties=False),
    DecodeCase(256, 256, has_penalties=True),
    DecodeCase(256, 256, has_penalties=False),
    DecodeCase(512, 2048, has_penalties=False),
    DecodeCase(64, 4096, has_penalties=True),
    DecodeCase(64, 4096, has_penalties=False),
    DecodeCase(1, 4096, has_penalties=True),
    DecodeCase(1, 4096, has_penalties=False),
]


def main() -> None:
    settings = EngineSettings(
        spec=change_spec(LLAMA_3_8B, num_layers=2),
        checkpoint=None,
        device="cuda:0",
        dtype="bfloat16",
        deterministic=False,
        threads=1,
        max_batch_size=512,
        max_num_tokens=8192,
        kv_cache_config=KvCacheConfig(max_tokens=256 * 5120),
    )
    model = LoadedModel(settings)
    _, free_bytes = model.measure_free_memory()
    num_blocks = model.count_blocks(free_bytes)
    runner = model.build_runner(num_blocks)
    with reduce_gc_pauses():  # as in a real worker
        schedulers = {
            case: _start_decoding(case, model.build_scheduler(num_blocks), runner)
            for case in _CASES
        }
        turns = [
            {case: _seconds_per_step(case, schedulers[case], runner) for case in _CASES}
            for _ in range(_TURNS)
        ]

    # This is a mean and not a median, so that the steps which allocate new blocks count.
    seconds = {case: statistics.mean(turn[case] for turn in turns) for case in _CASES}
    print_header("Sequences", "Tokens each", "Penalties", "Host time a step")
    for case in _CASES:
        milliseconds = 1000 * seconds[case]
        penalties = "yes" if case.has_penalties else "no"
        print_row(
            str(case.num_sequences), str(case.num_tokens), penalties, f"{milliseconds:.2f} ms"
        )
    print()
    long_penalized, long_plain, short_penalized, short_plain = _CASES[:4]
    for name, case, other in [
        ("With penalties over without", long_penalized, long_plain),
        ("4,096 tokens over 256, with penalties", long_penalized, short_penalized),
        ("4,096 tokens over 256, without", long_plain, short_plain),
    ]:
        print(f"{name}: {seconds[case] / seconds[other]:.2f}")


def _start_decoding(case: DecodeCase, scheduler: Scheduler, runner: StepRunner) -> Scheduler:
    """Adds the case's requests, steps until all are decoding, and returns the scheduler."""
    rng = random.Random(0)
    sampling = _PENALIZED if case.has_penalties else _PLAIN
    length = case.num_tokens - _TURNS * _TOKENS_PER_TURN // 2
    for index in range(case.num_sequences):
        token_ids = rng.choices(range(LLAMA_3_8B.vocab_size), k=length)
        tokenized = TokenizedRequest(
            token_ids[: length // 2], max_tokens=case.num_tokens + 1024, sampling=sampling
        )
        request = EngineRequest(RequestKey(index, 0), tokenized, [token_ids[length // 2 :]])
        scheduler.add(request)
    while request.num_tokens == length:
        _launch_step(scheduler, runner)
        scheduler.apply(runner.collect())
    return scheduler


def _seconds_per_step(case: DecodeCase, scheduler: Scheduler, runner: StepRunner) -> float:
    """Returns a step's mean time over one turn, with a step always in flight."""
    _launch_step(scheduler, runner)
    started = time.perf_counter()
    for _ in range(_STEPS_PER_TURN):
        _launch_step(scheduler, runner)
        tokens = scheduler.apply(runner.collect())
        assert len(tokens) == case.num_sequences
    elapsed = time.perf_counter() - started
    scheduler.apply(runner.collect())
    return elapsed / _STEPS_PER_TURN


def _launch_step(scheduler: Scheduler, runner: StepRunner) -> None:
    plan = scheduler.schedule()
    assert plan
    runner.launch(plan)


if __name__ == "__main__":
    main()
