"""One run of the simulation: requests and faults, then a calm in which the cluster must recover.

In the calm the workers check no deadlines, so that a timeout cannot hide a leak or a deadlock.
"""

import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from enum import StrEnum
from random import Random
from typing import NamedTuple

from benchmarks.simulation.checks.admission import AdmissionCheck
from benchmarks.simulation.checks.attempts import AttemptCheck
from benchmarks.simulation.checks.blocks import BlockCheck
from benchmarks.simulation.checks.drains import DrainCheck
from benchmarks.simulation.checks.leftovers import require_no_leftovers
from benchmarks.simulation.checks.links import LinkProtocolCheck
from benchmarks.simulation.checks.outputs import ResponseCheck
from benchmarks.simulation.checks.prefix_index import require_true_prefix_indexes
from benchmarks.simulation.checks.violation import ViolationError, require
from benchmarks.simulation.clients import ClientBehavior, Clients
from benchmarks.simulation.faults import Faults
from benchmarks.simulation.scenario import ToyHardware, build_random_config
from benchmarks.simulation.stages import StageTracker
from benchmarks.simulation.toy_model import NUM_GROUPS, generate_reference
from benchmarks.simulation.trace import trace
from model_engine.kv_cache.copies import BlockCopy
from orchestrator.dispatch.dispatcher import BETWEEN_PHASES_LIMIT_S
from orchestrator.simulator.clock import Clock, OutOfEventsError
from orchestrator.simulator.cluster import CHECK_INTERVAL_S, ClusterHooks, SimulatedCluster
from orchestrator.simulator.worker import SimulatedWorker
from orchestrator.utils.backoff import MAX_DELAY_S

_MAX_EVENTS = 100_000  # a run has a few thousand


class FaultMode(StrEnum):
    """How many faults a run has."""

    NO_FAULTS = "no faults"  # and no deadline is ever checked
    LETHAL_REQUEST = "one lethal request"
    MANY_FAULTS = "many faults"


class SimulationResult(NamedTuple):
    """What came of one seed."""

    seed: int
    failure: str | None  # the broken promise or the traceback, or None if the run passed
    seen: Counter[str]  # how often each fault and each notable event occurred


def simulate(seed: int, write: Callable[[str], None] | None = None) -> SimulationResult:
    """Runs one seed. If `write` is given, it is called with each line of the trace."""
    seen: Counter[str] = Counter()
    try:
        _Run(seed, seen, write).run()
    except (ViolationError, OutOfEventsError) as error:
        return SimulationResult(seed, str(error), seen)
    except Exception:
        return SimulationResult(seed, traceback.format_exc(), seen)
    return SimulationResult(seed, None, seen)


class _Run:
    """The cluster, clients, faults and checks of one seed.

    They all share one random generator, so any change to the order of its calls changes the run.
    """

    def __init__(self, seed: int, seen: Counter[str], write: Callable[[str], None] | None) -> None:
        rng = Random(seed)
        self._rng = rng
        self._seen = seen
        self._write = write
        [self._mode] = rng.choices(list(FaultMode), weights=[15, 10, 75])
        has_many_faults = self._mode is FaultMode.MANY_FAULTS
        config = build_random_config(
            rng, has_deadlines=has_many_faults, min_request_tries=1 if has_many_faults else 2
        )
        self._config = config
        self._clock = Clock(_MAX_EVENTS)
        hooks = ClusterHooks()
        if write:
            write(f"{self._mode}\n{config}")
            trace(hooks, self._log)
        BlockCheck(hooks)
        hooks.copied.add(self._count_copy)
        self._attempts = AttemptCheck(config, self._clock, hooks, seen)
        self._responses = ResponseCheck(config, self._clock, hooks, self._attempts, seen)
        self._links = LinkProtocolCheck(
            config,
            hooks,
            self._responses,
            seen=seen,
            slow_until=lambda: self._faults.slow_until,
            roles=lambda: [worker.role for worker in self._cluster.dispatcher.workers.values()],
        )
        self._hardware = ToyHardware(rng, config, self._clock)
        self._cluster = SimulatedCluster(config, self._hardware, self._clock, hooks)
        self._admission = AdmissionCheck(self._cluster, seen)
        self._drains = DrainCheck(self._cluster, self._attempts, seen)
        self._faults: Faults = Faults(rng, self._cluster, StageTracker(hooks), seen, self._log)
        behavior = ClientBehavior(
            two_phases=rng.choice([0, 0.25, 0.25, 0.9]), named_worker=rng.choice([0, 0.3, 1])
        )
        if has_many_faults:
            behavior = replace(
                behavior,
                allotted_time=rng.choice([0, 0, 0.3]),
                never_collected=rng.choice([0, 0, 0.4]),
            )
        self._clients = Clients(rng, self._cluster, behavior)

    def run(self) -> None:
        self._seen[f"runs with {self._mode}"] += 1
        self._run_with_faults()
        self._log("CALM")
        self._cluster.stop_worker_deadlines()
        self._settle()
        if not self._admission.parked:  # a draining worker may still hold a parked request
            self._drains.require_finished()
        self._cluster.resume(None)
        self._clients.send_in_bursts(2, within_s=0)
        self._settle()
        self._require_all_finished()
        self._expire_uncollected()
        require_no_leftovers(self._cluster)
        require_true_prefix_indexes(self._cluster)
        self._links.require_no_stray_ends(self._cluster.workers.values())
        self._count_early_sends()

    def _count_copy(self, worker: SimulatedWorker, copy: BlockCopy) -> None:
        self._seen.update("offloads" if move.to_host else "onboardings" for move in copy)

    def _log(self, line: str) -> None:
        if self._write:
            self._write(f"{self._clock.now:9.4f} {line}")

    def _run_with_faults(self) -> None:
        rng = self._rng
        duration_s = self._rng.choice([0.5, 2, 6])
        self._clients.send_in_bursts(rng.randint(4, 20), duration_s)
        # A run with one lethal request has no such call, because its kills are counted with no
        # allowance for attempts that were moved.
        if self._mode is not FaultMode.LETHAL_REQUEST and rng.random() < 0.3:
            self._clock.after(rng.uniform(0, duration_s), self._clients.send_list_of_prompts)
        if self._mode is FaultMode.NO_FAULTS:
            return
        self._cluster.start_checking_deadlines()
        if self._mode is FaultMode.LETHAL_REQUEST:
            self._attempts.sole_lethal_seed = self._send_lethal_request(duration_s)
        else:
            self._faults.inject(rng.randint(1, 12), duration_s + 1)
            for _ in range(rng.choice([0] * 8 + [1, 2])):
                self._send_lethal_request(duration_s)
        self._clock.run_for(duration_s + 1)

    def _send_lethal_request(self, within_s: float) -> int:
        """Schedules a request that kills any worker at one of its tokens, and returns its seed."""
        new_request = self._clients.random_request()
        tokenized = new_request.tokenized
        tokens, _ = generate_reference(tokenized, new_request.request.stop)
        position = len(tokenized.prompt_token_ids) + self._rng.randrange(len(tokens))
        self._hardware.lethal_samples.add((tokenized.sampling.seed, position))
        self._clock.after(self._rng.uniform(0, within_s), self._clients.send, new_request)
        return tokenized.sampling.seed

    def _settle(self) -> None:
        """Runs until all work is done and every link is up.

        Time passes only for work, for replacements, and for links that are backing off.
        """
        self._clock.run_until_quiet()
        waited_s = 0.0
        while down := self._links.down(self._cluster.dispatcher):
            require(
                waited_s <= MAX_DELAY_S * len(down) + 1,
                "these links never came up again: {}",
                down,
            )
            self._clock.run_for(CHECK_INTERVAL_S)
            if len(self._links.down(self._cluster.dispatcher)) < len(down):
                waited_s = 0.0
            else:
                waited_s += CHECK_INTERVAL_S
            self._clock.run_until_quiet()

    def _require_all_finished(self) -> None:
        """Requires that every request has ended, and that only parked ones still hold blocks."""
        unfinished = self._responses.unfinished
        require(not unfinished, "deadlock: {} never finished", unfinished)
        parked_lengths = self._admission.parked.values()
        for name, worker in self._cluster.workers.items():
            in_use = worker.core.stats().kv_blocks.in_use
            cache = worker.engine.scheduler.cache
            allowed = NUM_GROUPS * sum(cache.blocks_for(length) for length in parked_lengths)
            require(in_use <= allowed, "{} has leaked {} blocks", name, in_use - allowed)

    def _expire_uncollected(self) -> None:
        """Skips past the parked requests' deadlines, and requires their blocks to be freed."""
        if self._admission.parked:
            self._seen["context results never collected"] += len(self._admission.parked)
            self._clock.skip(self._config.lease_seconds)
            for name, worker in self._cluster.workers.items():
                worker.change(worker.core.check_deadlines)
                in_use = worker.core.stats().kv_blocks.in_use
                require(not in_use, "{} keeps blocks beyond their lease", name)
            self._clock.skip(BETWEEN_PHASES_LIMIT_S + 1)
            self._cluster.start_checking_deadlines()
            self._clock.run_until_quiet()

    def _count_early_sends(self) -> None:
        """Counts how the requests ended whose KV was sent before their first token."""
        for global_id in self._links.sent_early:
            call = self._responses.calls[global_id]
            is_first = len(call.token_ids) == 1 and call.ending in ("end_id", "stop_words")
            ending = "first token" if is_first else call.ending
            self._seen[f"ending after an early send: {ending}"] += 1
