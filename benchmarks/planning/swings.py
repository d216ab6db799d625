"""Simulates the goodput of rebalancing, on traffic that swings between long prompts and outputs.

Eight workers that change roles are compared with every fixed split of them, and with mixed workers
at several sizes of chunked prefill.
"""

import argparse
import multiprocessing
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any, NamedTuple

import msgspec

from baton.config import Role
from benchmarks.contenders import positive
from benchmarks.errors import clean_exit
from benchmarks.planning.models import MODELS
from benchmarks.tables import print_header, print_row
from orchestrator.cli.bench.timing import LatencyLimits
from orchestrator.cli.bench.workload import RequestShape, with_poisson_arrivals
from orchestrator.cli.plan.candidates import CandidateLayouts
from orchestrator.cli.plan.data_sheets import estimate_profile
from orchestrator.cli.plan.layout import ClusterLayout, PoolLayout
from orchestrator.cli.plan.profile import Profile
from orchestrator.cli.plan.replay import Replay
from orchestrator.cli.plan.traffic import TrafficModel
from orchestrator.simulator.cluster import SimulatedCluster
from orchestrator.supervision.autoscale_policy import INTERVAL_S, AutoscalePolicy, ScalingDecision
from orchestrator.supervision.resize import initial_members, plan_resize
from orchestrator.utils.gc_tuning import reduce_gc_pauses

NUM_WORKERS = 8
GPUS_PER_WORKER = 4
KINDS = [RequestShape(4000, 40), RequestShape(200, 750)]  # each length varies by up to 50%
# A small token budget keeps every gap short, and a large one makes long gaps rare.
MIXED_MAX_NUM_TOKENS = [64, 96, 128, 256, 512, 2048, 8192]
LOAD = 0.8  # of what the best split for the harder kind is estimated to carry


class SwingResult(NamedTuple):
    """How one layout did on the traffic, and what its autoscaler decided, if it had one."""

    num_within_limits: int  # a number of requests
    decisions: list[str]


class SimulatedAutoscaler:
    """A stand-in for the autoscaler and the scaler, with the real policy. It only changes roles."""

    def __init__(self, cluster: SimulatedCluster) -> None:
        self.decisions: list[str] = []
        self._cluster = cluster
        self._policy = AutoscalePolicy(cluster.config)
        self._changes: deque[tuple[str, Role]] = deque()
        self._decision: ScalingDecision | None = None
        self._poll()

    def _poll(self) -> None:
        """Makes a decision if none is under way, and carries it out one role change at a time."""
        cluster = self._cluster
        now = self._cluster.clock.now
        if not self._decision:
            self._decide(now)
        while self._changes and not cluster.pending_roles:
            cluster.change_role(*self._changes.popleft())
        if self._decision and not cluster.pending_roles:
            self._policy.on_done(self._decision, now)
            self._decision = None
        cluster.clock.poll_after(INTERVAL_S, self._poll)

    def _decide(self, now: float) -> None:
        """Asks the policy for a decision, and queues the role changes that it needs."""
        config = self._cluster.config
        workers = self._cluster.dispatcher.workers
        counts = {role: sum(worker.role is role for worker in workers.values()) for role in Role}
        demand = self._cluster.dispatcher.observer.demand.read(workers.values(), now)
        self._decision = self._policy.decide(counts, demand, now)
        if self._decision:
            self.decisions.append(f"At {now:.0f} s: {self._decision}")
            members = [
                member._replace(role=workers[member.name].role)
                for member in initial_members(config)
            ]
            new_counts = self._decision.applied_to(counts)
            resize = plan_resize(config, members, new_counts, lambda *_: True)
            self._changes += resize.new_roles.items()


def build_swinging_traffic(
    kinds: Sequence[RequestShape], rate: float, phase_s: float, phases: int
) -> list[RequestShape]:
    """Returns requests at a Poisson `rate`, whose kind changes every `phase_s` seconds."""

    def vary(length: int) -> int:
        return round(length * rng.uniform(0.5, 1.5))

    rng = Random(0)
    shapes = []
    for phase in range(phases):
        kind = kinds[phase % len(kinds)]
        phase_shapes = [
            RequestShape(vary(kind.input_tokens), vary(kind.output_tokens))
            for _ in range(round(rate * phase_s))
        ]
        shapes += [
            replace(shape, arrival_s=shape.arrival_s + phase * phase_s)
            for shape in with_poisson_arrivals(phase_shapes, rate, phase)
        ]
    return shapes


def simulate_layout(
    profile: Profile,
    shapes: list[RequestShape],
    limits: LatencyLimits,
    layout: ClusterLayout,
    settings: dict[str, Any],
) -> SwingResult:
    """Simulates the requests on a layout, with an autoscaler if `settings` has "autoscale".

    A request is a miss if it has not ended by the time that the limits allow the longest output,
    counted from the last arrival.
    """
    with reduce_gc_pauses():
        replay = Replay(profile, layout, shapes, **settings)
        decisions = SimulatedAutoscaler(replay.cluster).decisions if "autoscale" in settings else []
        max_output_tokens = max(shape.output_tokens for shape in shapes)
        longest_s = limits.ttft_ms / 1000 + max_output_tokens * limits.gap_ms / 1000
        replay.clock.run_for(shapes[-1].arrival_s + longest_s)
    ended = [
        timing for timing in replay.timings if timing.output_tokens == timing.shape.output_tokens
    ]
    # A p95 gap overlooks one long wait for a generation worker, so in addition no gap may be longer
    # than the first token's limit.
    without_stall = [
        timing for timing in ended if 1000 * timing.gaps_s.max(initial=0) <= limits.ttft_ms
    ]
    return SwingResult(sum(map(limits.met_by, without_stall)), decisions)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.planning.swings", description=__doc__
    )
    parser.add_argument("--ttft-ms", type=float, default=1000.0)
    parser.add_argument("--gap-ms", type=float, default=20.0)
    parser.add_argument("--phase-seconds", type=positive, default=90)
    parser.add_argument("--phases", type=positive, default=4)
    parser.add_argument(
        "--shrink",
        type=positive,
        default=1,
        metavar="X",
        help="divides the lengths, at a higher rate",
    )
    arguments = parser.parse_args()
    kinds = [kind.shrink(arguments.shrink) for kind in KINDS]
    limits = LatencyLimits(arguments.ttft_ms, arguments.gap_ms)
    profile = estimate_profile("H100", "70B", MODELS["70B"])
    [costs] = [worker for worker in profile.workers if worker.devices == GPUS_PER_WORKER]
    profile = msgspec.structs.replace(profile, workers=(costs,))
    ranked = (
        CandidateLayouts(
            profile, NUM_WORKERS * GPUS_PER_WORKER, TrafficModel([kind]), limits
        ).ranked
        for kind in kinds
    )
    best_splits = [
        next(candidate for candidate in candidates if candidate.layout.is_split)
        for candidates in ranked
    ]
    rate = LOAD * min(candidate.estimate.goodput for candidate in best_splits)
    shapes = build_swinging_traffic(kinds, rate, arguments.phase_seconds, arguments.phases)
    base = best_splits[-1].layout
    splits = [
        replace(
            base,
            pools=(
                PoolLayout(Role.CONTEXT, num_context, costs),
                PoolLayout(Role.GENERATION, NUM_WORKERS - num_context, costs),
            ),
        )
        for num_context in range(1, NUM_WORKERS)
    ]
    mixed = [
        ClusterLayout(
            pools=(PoolLayout(Role.MIXED, NUM_WORKERS, costs),),
            max_num_tokens=max_num_tokens,
            max_batch_size=min(max_num_tokens, base.max_batch_size),
        )
        for max_num_tokens in MIXED_MAX_NUM_TOKENS
    ]
    # The first run rebalances, starting from the even split. The other layouts are fixed.
    runs: list[tuple[ClusterLayout, dict[str, Any]]] = [
        (splits[len(splits) // 2], {"slo": vars(limits), "autoscale": {}})
    ]
    runs += [(layout, {"enable_metrics": False}) for layout in splits + mixed]
    print(f"{len(shapes):,} requests, at {rate:.1f} a second", flush=True)
    with multiprocessing.Pool() as pool, clean_exit():
        outcomes = pool.starmap(
            partial(simulate_layout, profile, shapes, limits), runs, chunksize=1
        )
    print("\n".join(outcomes[0].decisions))
    print_header("Layout", "Within the limits", "Goodput, requests/s", "Rebalancing's ratio to it")
    for (layout, settings), outcome in zip(runs, outcomes, strict=True):
        name = "Rebalanced" if "autoscale" in settings else layout.describe("cuda")
        num_met = outcome.num_within_limits
        goodput = num_met / (arguments.phase_seconds * arguments.phases)
        ratio = outcomes[0].num_within_limits / max(num_met, 1)
        print_row(name, f"{num_met / len(shapes):.0%}", f"{goodput:.1f}", f"{ratio:.2f}")


if __name__ == "__main__":
    main()
