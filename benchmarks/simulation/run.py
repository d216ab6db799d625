"""One run: a storm of requests and faults, and then a calm in which the cluster must come right unaided."""

import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from enum import StrEnum
from random import Random
from typing import NamedTuple

from benchmarks.simulation.checks.admission import AdmissionCheck
from benchmarks.simulation.checks.answers import AnswerCheck
from benchmarks.simulation.checks.blocks import BlockCheck
from benchmarks.simulation.checks.drains import DrainCheck
from benchmarks.simulation.checks.leftovers import require_no_leftovers
from benchmarks.simulation.checks.links import LinkCheck
from benchmarks.simulation.checks.mirrors import require_true_mirrors
from benchmarks.simulation.checks.tries import TryCheck
from benchmarks.simulation.checks.violation import ViolationError, require
from benchmarks.simulation.clients import Clients, Habits
from benchmarks.simulation.faults import Faults
from benchmarks.simulation.scenario import ToyHardware, random_config
from benchmarks.simulation.stages import Stages
from benchmarks.simulation.toy_model import NUM_GROUPS, reference
from benchmarks.simulation.trace import trace
from orchestrator.dispatch.dispatcher import BETWEEN_PHASES_LIMIT_S
from orchestrator.simulator.clock import Clock, OutOfEventsError
from orchestrator.simulator.cluster import CHECK_INTERVAL_S, ClusterHooks, SimulatedCluster
from orchestrator.utils.backoff import MAX_DELAY_S

_MAX_EVENTS = 100_000  # a run has a few thousand


class Weather(StrEnum):
    FAIR = "no faults"  # and no deadline is ever checked
    LETHAL_REQUEST = "one lethal request"
    STORM = "many faults"


class Outcome(NamedTuple):
    seed: int
    failure: str | None
    seen: Counter[str]


def simulate(seed: int, write: Callable[[str], None] | None = None) -> Outcome:
    """`write` gets the trace."""
    seen: Counter[str] = Counter()
    try:
        _Run(seed, seen, write).play()
    except (ViolationError, OutOfEventsError) as error:
        return Outcome(seed, str(error), seen)
    except Exception:
        return Outcome(seed, traceback.format_exc(), seen)
    return Outcome(seed, None, seen)


class _Run:
    def __init__(self, seed: int, seen: Counter[str], write: Callable[[str], None] | None) -> None:
        self._rng = rng = Random(seed)
        self._seen = seen
        self._write = write
        [self._weather] = rng.choices(list(Weather), weights=[15, 10, 75])
        is_storm = self._weather is Weather.STORM
        self._config = config = random_config(
            rng, has_deadlines=is_storm, fewest_tries=1 if is_storm else 2
        )
        self._clock = Clock(_MAX_EVENTS)
        hooks = ClusterHooks()
        if write:
            write(f"{self._weather}\n{config}")
            trace(hooks, self._log)
        BlockCheck(hooks)
        hooks.copied.add(
            lambda worker, copy: seen.update(
                "offloads" if move.to_host else "onboardings" for move in copy
            )
        )
        self._tries = TryCheck(config, self._clock, hooks, seen)
        self._answers = AnswerCheck(config, self._clock, hooks, self._tries, seen)
        self._links = LinkCheck(
            config,
            hooks,
            self._answers,
            lambda: self._faults.slow_until,
            seen,
            lambda: [each.role for each in self._cluster.dispatcher.workers.values()],
        )
        self._hardware = ToyHardware(rng, config, self._clock)
        self._cluster = SimulatedCluster(config, self._hardware, self._clock, hooks)
        self._admission = AdmissionCheck(self._cluster, seen)
        self._drains = DrainCheck(self._cluster, self._tries, seen)
        self._faults: Faults = Faults(rng, self._cluster, Stages(hooks), seen, self._log)
        habits = Habits(
            two_phases=rng.choice([0, 0.25, 0.25, 0.9]), named_worker=rng.choice([0, 0.3, 1])
        )
        if is_storm:
            habits = replace(
                habits,
                allotted_time=rng.choice([0, 0, 0.3]),
                never_collected=rng.choice([0, 0, 0.4]),
            )
        self._clients = Clients(rng, self._cluster, habits)

    def play(self) -> None:
        self._seen[f"runs with {self._weather}"] += 1
        self._storm()
        self._log("CALM")
        self._cluster.stop_workers_deadlines()
        self._settle()
        if not self._admission.parked:  # which a draining worker may hold under a lease
            self._drains.require_finished()
        self._cluster.resume(None)
        self._clients.send_in_bursts(2, within_s=0)
        self._settle()
        self._require_all_finished()
        self._expire_uncollected()
        require_no_leftovers(self._cluster)
        require_true_mirrors(self._cluster)
        self._links.require_no_stray_ends(self._cluster.workers.values())
        self._count_early_sends()

    def _log(self, line: str) -> None:
        if self._write:
            self._write(f"{self._clock.now:9.4f} {line}")

    def _storm(self) -> None:
        rng = self._rng
        duration_s = self._rng.choice([0.5, 2, 6])
        self._clients.send_in_bursts(rng.randint(4, 20), duration_s)
        # Not beside the one lethal request, whose kills are counted with no allowance for tries that were moved.
        if self._weather is not Weather.LETHAL_REQUEST and rng.random() < 0.3:
            self._clock.after(rng.uniform(0, duration_s), self._clients.send_list_of_prompts)
        if self._weather is Weather.FAIR:
            return
        self._cluster.keep_time()
        if self._weather is Weather.LETHAL_REQUEST:
            self._tries.spares_all_but = self._send_lethal_request(duration_s)
        else:
            self._faults.inject(rng.randint(1, 12), duration_s + 1)
            for _ in range(rng.choice([0] * 8 + [1, 2])):
                self._send_lethal_request(duration_s)
        self._clock.run_for(duration_s + 1)

    def _send_lethal_request(self, within_s: float) -> int:
        new = self._clients.random_request()
        tokenized = new.tokenized
        tokens, _ = reference(new.tokenized, new.request.stop)
        self._hardware.lethal_draws.add(
            (
                tokenized.sampling.seed,
                len(tokenized.prompt_token_ids) + self._rng.randrange(len(tokens)),
            )
        )
        self._clock.after(self._rng.uniform(0, within_s), self._clients.send, new)
        return tokenized.sampling.seed

    def _settle(self) -> None:
        """Time passes only for work, for replacements, and for links that are backing off."""
        self._clock.run_until_quiet()
        waited_s = 0.0
        while down := self._links.down(self._cluster.dispatcher):
            require(
                waited_s <= MAX_DELAY_S * len(down) + 1,
                "these links never came up again: {}",
                down,
            )
            self._clock.run_for(CHECK_INTERVAL_S)
            waited_s = (
                0.0
                if len(self._links.down(self._cluster.dispatcher)) < len(down)
                else waited_s + CHECK_INTERVAL_S
            )
            self._clock.run_until_quiet()

    def _require_all_finished(self) -> None:
        require(
            not self._answers.unfinished, "deadlock: {} never finished", self._answers.unfinished
        )
        held = self._admission.parked.values()
        for name, worker in self._cluster.workers.items():
            in_use = worker.core.stats().kv_blocks.in_use
            cache = worker.engine.scheduler.cache
            allowed = NUM_GROUPS * sum(cache.blocks_for(length) for length in held)
            require(in_use <= allowed, "{} has leaked {} blocks", name, in_use - allowed)

    def _expire_uncollected(self) -> None:
        if self._admission.parked:
            self._seen["context results never collected"] += len(self._admission.parked)
            self._clock.skip(self._config.lease_seconds)
            for name, worker in self._cluster.workers.items():
                worker.change(worker.core.check_deadlines)
                require(
                    not worker.core.stats().kv_blocks.in_use,
                    "{} keeps blocks beyond their lease",
                    name,
                )
            self._clock.skip(BETWEEN_PHASES_LIMIT_S + 1)
            self._cluster.keep_time()
            self._clock.run_until_quiet()

    def _count_early_sends(self) -> None:
        for global_id in self._links.sent_early:
            call = self._answers.calls[global_id]
            is_first = len(call.token_ids) == 1 and call.ending in ("end_id", "stop_words")
            self._seen[
                f"ending after an early send: {'first token' if is_first else call.ending}"
            ] += 1
