"""Finds a layout's goodput by simulation: first at saturation, and then at lower rates until the limits hold."""

import math
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

import numpy as np

from orchestrator.cli.bench.timeline import LatencyLimits, RequestTiming
from orchestrator.cli.plan.candidates import CandidateLayout
from orchestrator.cli.plan.estimate import BUSIEST, WITHIN_LIMITS
from orchestrator.cli.plan.layout import Cell, Layout
from orchestrator.cli.plan.profile import Profile
from orchestrator.cli.plan.replay import Replay
from orchestrator.cli.plan.segments import SEGMENT_TOKENS, in_segments, is_continuation
from orchestrator.cli.plan.traffic import Traffic
from orchestrator.utils.gc_tuning import lighter_collections

_OVERLOAD = 1.25  # times the estimate of saturation
_FEWEST_REQUESTS, _MOST_REQUESTS = 60, 3000  # in a run, unless it needs more to settle
_LIFETIMES = 2.5  # a run lasts at least as long as so many answers
# what simulating one takes, in decoded tokens
_REQUEST_EFFORT, _STEP_EFFORT, _PROMPT_TOKEN_EFFORT = 60, 8, 1 / 80
_WARM_UP, _COOL_DOWN = 0.35, 0.05  # shares of a run, whose requests are not judged
_PRECISION = 1.07
_MOST_RUNS = 8


class RateTrial(NamedTuple):
    rate: float
    within_limits: float  # the share of the requests
    ttft_ms: float  # medians
    gap_ms: float


class GoodputResult(NamedTuple):
    layout: Layout
    best: RateTrial | None  # the highest rate at which the limits held
    offered: RateTrial | None  # at the traffic's own rate, unless that saturates it

    @property
    def goodput(self) -> float:
        return self.best.rate if self.best else 0.0


@dataclass(frozen=True)
class GoodputSearch:
    profile: Profile
    traffic: Traffic
    limits: LatencyLimits
    offered_rate: float | None = None
    effort: int = 120_000  # of one run, in decoded tokens: about three seconds
    # with a greater mean, answers are simulated in segments
    long_answer: float = 2 * SEGMENT_TOKENS

    def run(self, candidate: CandidateLayout) -> GoodputResult:
        layout, estimate = candidate
        with lighter_collections():
            saturation = self._saturation(layout, _OVERLOAD * estimate.saturation)
            best = (
                self._highest(layout, BUSIEST * saturation, estimate.goodput)
                if saturation
                else None
            )
            rate = self.offered_rate
            return GoodputResult(
                layout, best, self.trial(layout, rate) if rate and rate < saturation else None
            )

    def trial(self, layout: Layout, rate: float) -> RateTrial:
        timelines, end_s = self._replay(layout, rate)
        timelines = [each for each in timelines if not is_continuation(each.shape)]
        judged = [
            each
            for each in timelines
            if _WARM_UP * end_s <= each.sent_at <= (1 - _COOL_DOWN) * end_s
        ]
        served = [each for each in judged if each.failure is None]
        for timeline in served:
            timeline.token_times = timeline.token_times or [end_s]  # it has waited at least so long
        in_time = [each for each in served if 1000 * each.ttft_s <= self.limits.ttft_ms]
        fluent = [self.limits.met_by(each) for each in in_time if each.shape.output_tokens > 1]
        ttfts_s = [each.ttft_s for each in served]
        gaps_s = np.concatenate([[], *(each.gaps_s for each in served)])
        medians_ms = (
            1000 * float(np.median(each)) if len(each) else 0.0 for each in (ttfts_s, gaps_s)
        )
        return RateTrial(rate, len(in_time) / len(judged) * fmean(fluent or [1]), *medians_ms)

    def _saturation(self, layout: Layout, rate: float) -> float:
        """The rate at which the slower of prompts and answers gets done."""
        timelines, end_s = self._replay(layout, rate)
        start_s = _WARM_UP * end_s
        prompts = [each for each in timelines if not is_continuation(each.shape)]
        read = sum(
            each.shape.input_tokens
            for each in prompts
            if each.token_times and each.token_times[0] > start_s
        )
        shares = [read / sum(each.shape.input_tokens for each in prompts)]
        if asked := sum(each.shape.output_tokens - 1 for each in timelines):
            shares.append(
                sum(at > start_s for each in timelines for at in each.token_times[1:]) / asked
            )
        return rate * min(shares) / (1 - _WARM_UP)

    def _highest(self, layout: Layout, ceiling: float, guess: float) -> RateTrial | None:
        best = None
        failed = math.inf
        rate = ceiling if guess * _PRECISION**2 > ceiling else guess
        for number in range(1, _MOST_RUNS + 1):
            if (trial := self.trial(layout, rate)).within_limits >= WITHIN_LIMITS:
                best = trial
            else:
                failed = rate
            if best and (best.rate == ceiling or failed <= best.rate * _PRECISION * 1.001):
                break
            stride = _PRECISION ** (2**number)
            if best is None:
                rate /= stride
            else:
                rate = (
                    min(rate * stride, ceiling)
                    if failed == math.inf
                    else math.sqrt(best.rate * failed)
                )
        return best

    @property
    def _plays_segments(self) -> bool:
        return self.traffic.mean_output > self.long_answer

    def _replay(self, layout: Layout, rate: float) -> tuple[list[RequestTiming], float]:
        """Up to the last arrival, whose time it gives too."""
        cell = layout.cell()
        shapes = self.traffic.sample(self._count_requests(cell, rate), rate * cell.prompt_share)
        answered = cell.answer_share / cell.prompt_share
        is_answered = np.diff(np.ceil(answered * np.arange(len(shapes) + 1)))  # spread evenly
        shapes = [
            each if is_answered[at] else replace(each, output_tokens=1)
            for at, each in enumerate(shapes)
        ]
        played = in_segments(shapes) if self._plays_segments else shapes
        replay = Replay(self.profile, cell.layout, played, enable_metrics=False)
        replay.clock.run_for(shapes[-1].arrival_s)
        return replay.timelines, shapes[-1].arrival_s

    def _count_requests(self, cell: Cell, rate: float) -> int:
        writers = cell.layout.sides[-1]
        most = cell.layout.max_batch_size
        traffic = self.traffic
        tokens_per_s = rate * cell.answer_share * traffic.mean_output / writers.workers
        longest_step_s = writers.costs.step_s(
            most if cell.layout.is_split else cell.layout.max_num_tokens,
            most,
            most * traffic.mean_context,
        )
        in_flight = writers.workers * min(tokens_per_s * longest_step_s, _OVERLOAD * most)
        least_batch = min(max(tokens_per_s * writers.costs.step_s(1, 1), 1), most)
        answered = cell.answer_share / cell.prompt_share
        effort = _REQUEST_EFFORT + traffic.mean_input * _PROMPT_TOKEN_EFFORT
        effort += answered * traffic.mean_output * (1 + _STEP_EFFORT / least_batch)
        segments = traffic.mean_output / SEGMENT_TOKENS if self._plays_segments else 1
        to_settle = max(_LIFETIMES * in_flight / segments, _FEWEST_REQUESTS) / answered
        return round(max(to_settle, min(self.effort / effort, _MOST_REQUESTS)))
