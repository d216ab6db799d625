"""From a profile and traffic to layouts that are ranked by goodput."""

import multiprocessing
import os
import signal
from dataclasses import dataclass

from tqdm import tqdm

from baton.errors import BatonError, ConfigError
from orchestrator.cli.bench.timeline import LatencyLimits
from orchestrator.cli.plan.candidates import CandidateLayout, CandidateLayouts
from orchestrator.cli.plan.estimate import WITHIN_LIMITS
from orchestrator.cli.plan.goodput import GoodputResult, GoodputSearch

ORCHESTRATOR_TOKENS_PER_S = 14_500  # as in docs/performance.md


class UnmetLimitsError(BatonError):
    def __init__(self, limits: LatencyLimits, nearest: LatencyLimits) -> None:
        self.nearest = nearest
        super().__init__(
            f"no layout gives {WITHIN_LIMITS:.0%} of these requests their first token within {limits.ttft_ms:g} ms and "
            f"gaps within {limits.gap_ms:g} ms, even when nearly idle. The nearest limits that can be met are "
            f"--ttft-ms {nearest.ttft_ms:g} --gap-ms {nearest.gap_ms:g}"
        )


@dataclass(frozen=True)
class Plan:
    search: GoodputSearch
    devices: int
    considered: list[CandidateLayout]
    results: list[GoodputResult]  # the best first

    def best(self, is_split: bool) -> GoodputResult | None:
        return next(
            (each for each in self.results if each.layout.is_split == is_split and each.best), None
        )

    @property
    def orchestrator_rate(self) -> float:
        """The most requests a second whose tokens one can stream."""
        return ORCHESTRATOR_TOKENS_PER_S / self.search.traffic.mean_output


def make_plan(search: GoodputSearch, devices: int) -> Plan:
    _require_room(search, devices)
    candidates = CandidateLayouts(search.profile, devices, search.traffic, search.limits)
    results = sorted(
        _simulate(search, candidates.finalists()),
        key=lambda each: (-each.goodput, each.layout.is_split),
    )
    if not (results and results[0].best):
        raise UnmetLimitsError(search.limits, candidates.nearest_limits())
    return Plan(search, devices, candidates.ranked, results)


def _require_room(search: GoodputSearch, devices: int) -> None:
    workers = search.profile.workers
    traffic = search.traffic
    if not (fitting := [each for each in workers if each.devices <= devices]):
        raise ConfigError(
            f"a worker needs {min(each.devices for each in workers)} devices, and --devices is {devices}"
        )
    pool_tokens = max(each.pool_tokens for each in fitting)
    if (share := (traffic.inputs + traffic.outputs > pool_tokens).mean()) > (1 - WITHIN_LIMITS) / 2:
        raise ConfigError(
            f"{share:.0%} of the requests are longer than the largest KV pool, of {pool_tokens:,} tokens"
        )


def _simulate(search: GoodputSearch, finalists: list[CandidateLayout]) -> list[GoodputResult]:
    if not finalists:
        return []
    count = min(len(finalists), len(os.sched_getaffinity(0)))
    with multiprocessing.get_context("spawn").Pool(
        count, signal.signal, (signal.SIGINT, signal.SIG_IGN)
    ) as pool:
        results = pool.imap(search.run, finalists)
        return list(
            tqdm(results, "Simulating", len(finalists), leave=False, unit=" layouts", disable=None)
        )
