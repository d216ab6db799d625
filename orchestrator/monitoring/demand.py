"""How many workers the recent traffic needs for each phase, to stay within the limits on latency."""

import math
from collections.abc import Collection
from typing import NamedTuple

from baton.config import Role, SloConfig
from baton.messages import IterationStats
from orchestrator.dispatch.request_state import RequestState
from orchestrator.dispatch.routing.worker_record import WorkerRecord

_HEADROOM = 0.85  # of a worker's capacity, and of the limit on gaps, that steady traffic should use
# the share of its time that a context worker should compute, however tight the limit
_LEAST_BUSY = 0.5
# likewise, a batch may always make a step this much longer than the shortest
_LEAST_STEP_GROWTH = 1.1
# A queue adds at most so many times the work that is done: prompts also queue when the other side has no room.
_MOST_CATCHING_UP = 2
_FEWEST_PROMPTS = 0.5  # in the window, for their mean cost to say anything
_STEADY_WINDOW_S = 45.0
_SHORTEST_STEADY_WINDOW_S = 5.0


class Demand(NamedTuple):
    """In workers. A side with fewer than that is overloaded."""

    context: float
    generation: float


class DemandMeter:
    """Sums over all workers' steps, which fade with a time constant of `window_s`."""

    def __init__(self, slo: SloConfig, window_s: float) -> None:
        self._ttft_s = slo.ttft_ms / 1000
        self._gap_s = slo.gap_ms / 1000
        self._window_s = window_s
        self._faded_at = -math.inf
        self._prefill_s = self._prefill_tokens = self._prompts = 0.0
        self._decode_s = self._decode_steps = self._decodes = 0.0
        self._shortest_decode_s = math.inf
        self._max_batch_size = 1

    def on_step(self, step: IterationStats, context_tokens: int, now: float) -> None:
        self._fade(now)
        if context_tokens:
            self._prefill_s += step.seconds
            self._prefill_tokens += context_tokens
        else:
            self._decode_s += step.seconds
            self._decode_steps += 1
            self._decodes += step.num_sequences
            self._shortest_decode_s = min(self._shortest_decode_s, step.seconds)
            self._max_batch_size = min(step.max_batch_size, step.max_num_tokens)

    def on_prompt(self) -> None:
        self._prompts += 1

    def read(
        self,
        workers: Collection[WorkerRecord],
        now: float,
        held_back: Collection[RequestState] = (),
    ) -> Demand:
        """`held_back` requests wait in the orchestrator, and count as if they were in the workers' queues."""
        self._fade(now)
        held_tokens = sum(each.prompt.length for each in held_back)
        held_sequences = sum(
            each.tokenized.num_sequences for each in held_back if each.needs_decode
        )
        generators = [each for each in workers if each.role.runs_decode]
        return Demand(
            self._context(workers, held_tokens), self._generation(generators, held_sequences)
        )

    def _covered_s(self) -> float:
        """The time that the sums stand for, by which they are divided to give rates."""
        return self._window_s

    def _fade(self, now: float) -> None:
        kept = math.exp((self._faded_at - now) / self._window_s)
        self._faded_at = now
        self._prefill_s *= kept
        self._prefill_tokens *= kept
        self._prompts *= kept
        self._decode_s *= kept
        self._decode_steps *= kept
        self._decodes *= kept

    def _context(self, workers: Collection[WorkerRecord], held_tokens: int) -> float:
        """The time spent on prompts, with slack for the limit, and what it takes to clear their queue."""
        if self._prefill_tokens < 1:
            return 0.0
        busy = self._prefill_s / self._covered_s()
        queued_tokens = held_tokens + sum(each.load_estimate.queued_tokens for each in workers)
        queued_s = queued_tokens * self._prefill_s / self._prefill_tokens
        catching_up = min(queued_s / (2 * self._covered_s()), _MOST_CATCHING_UP * busy)
        prompt_s = self._prefill_s / max(self._prompts, _FEWEST_PROMPTS)
        return busy / min(max(1 - prompt_s / self._ttft_s, _LEAST_BUSY), _HEADROOM) + catching_up

    def _generation(self, workers: list[WorkerRecord], held_sequences: int) -> float:
        """The rate of tokens over that of a worker with a full batch. Step time is taken to grow linearly with it."""
        if self._decode_steps < 1:
            return 0.0
        step_s = self._decode_s / self._decode_steps
        batch = self._decodes / self._decode_steps
        lone_s = self._shortest_decode_s
        each_s = max(step_s - lone_s, 1e-9) / max(batch - 1, 1)
        within_gap = (
            1 + (max(self._gap_s * _HEADROOM, lone_s * _LEAST_STEP_GROWTH) - lone_s) / each_s
        )
        full = max(
            1.0,
            min(
                within_gap, _HEADROOM * self._max_batch_size, _HEADROOM * _fitting_in_pool(workers)
            ),
        )
        running = self._decodes / self._covered_s() * (lone_s + (full - 1) * each_s) / full
        # Those that wait for a place, and those that make the batches too large.
        counts = [each.stats.requests for each in workers]
        waiting = sum(
            each.stats.requests.queued for each in workers if each.role is Role.GENERATION
        )
        backlog = (
            held_sequences + waiting + sum(max(0.0, each.generation - full) for each in counts)
        )
        return running + min(backlog / full, _MOST_CATCHING_UP * running)


class SteadyDemandMeter(DemandMeter):
    """The demand over a window long enough to even out random arrivals, for people to read.

    After a quiet spell the window grows from a short one, so that a sudden overload still shows within seconds.
    """

    def __init__(self, slo: SloConfig) -> None:
        super().__init__(slo, _STEADY_WINDOW_S)
        self._traffic_began_at = -math.inf
        self._last_step_at = -math.inf

    def on_step(self, step: IterationStats, context_tokens: int, now: float) -> None:
        if now - step.seconds - self._last_step_at > _STEADY_WINDOW_S:
            self._faded_at = -math.inf  # which forgets the earlier traffic
            self._traffic_began_at = now - step.seconds
        self._last_step_at = now
        super().on_step(step, context_tokens, now)

    def _covered_s(self) -> float:
        share = 1 - math.exp((self._traffic_began_at - self._faded_at) / _STEADY_WINDOW_S)
        return max(share * _STEADY_WINDOW_S, _SHORTEST_STEADY_WINDOW_S)


def _fitting_in_pool(workers: list[WorkerRecord]) -> float:
    """How many requests like the present ones a worker has blocks for."""
    stats = [each.stats for each in workers if each.is_alive]
    owners = sum(
        each.requests.context + each.requests.transfer + each.requests.generation for each in stats
    )
    in_use = sum(each.kv_blocks.in_use for each in stats)
    total = sum(each.kv_blocks.total for each in stats)
    return owners * total / in_use / len(stats) if owners and in_use else math.inf
