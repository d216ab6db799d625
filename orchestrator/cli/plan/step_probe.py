"""Times the steps of a running cluster's workers, and fits `WorkerCosts` to the times.

The requests stream over HTTP, as users' would. The steps' times come from `Client.stats`.
"""

import asyncio
import math
import random
from collections import defaultdict
from dataclasses import replace
from itertools import accumulate, pairwise
from statistics import NormalDist, fmean, linear_regression, median, quantiles
from typing import Any

from baton import Client, Request
from baton.errors import UnavailableError
from orchestrator.cli.bench.endpoint import ApiFeatures, CompletionsEndpoint, now
from orchestrator.cli.bench.timing import RequestTiming
from orchestrator.cli.bench.workload import RequestShape
from orchestrator.cli.plan.profile import WorkerCosts
from orchestrator.monitoring.metrics import MAX_ITERATIONS

CHUNKS_PER_LONG_PROMPT = 4
NUM_LONG_PROMPTS = 4
_NUM_ROUNDS = 3
# A short prompt is one cached block and a token, so that the requests of a batch begin together.
_SHORT_PROMPT_TOKENS = 17
_NUM_DECODE_STEPS = 14
_NUM_CROWDING_PROMPTS = 4

StepStats = dict[str, Any]  # an entry of "iterations" in `Client.stats`


class StepProbe:
    """A fixed set of experiments on one cluster. Call `run`, and then read the results.

    Each kind of step is timed in every round, so that a slow spell of the machine hits all alike.
    """

    def __init__(
        self,
        endpoint: CompletionsEndpoint,
        client: Client,
        *,
        vocab_size: int,
        max_num_tokens: int,
        max_batch_size: int,
    ) -> None:
        """`max_num_tokens` and `max_batch_size` are the workers' settings, and powers of two."""
        self._endpoint = replace(endpoint, features=ApiFeatures(token_ids=True, ignore_eos=True))
        self._client = client
        self._vocab_size = vocab_size
        self._chunk_size = max_num_tokens
        self._rng = random.Random(0)
        # Decodes time the steps of up to `max_batch_size` tokens, and prefills those from there on.
        self._batch_sizes = [1 << power for power in range(max_batch_size.bit_length())]
        num_prefill_sizes = (max_num_tokens // max_batch_size).bit_length()
        self._prefill_sizes = [max_batch_size << power for power in range(num_prefill_sizes)]
        self._short_prompts = [
            self._random_prompt(_SHORT_PROMPT_TOKENS) for _ in range(max_batch_size)
        ]
        self._last_iteration: dict[str, int] = defaultdict(int)  # the last one read, by worker

        # These are the samples, in seconds but for the last.
        self._prefill_s: dict[int, list[float]] = defaultdict(list)  # by the prompt's length
        self._decode_s: dict[int, list[float]] = defaultdict(list)  # by batch size
        self._long_decode_s: list[float] = []
        self._pair_s: list[float] = []
        self._request_overhead_s: list[float] = []
        self._between_steps_s: list[float] = []
        self._crowding: list[float] = []

    async def run(self, is_split: bool) -> None:
        """Takes the samples. Crowding needs a second worker, so only a split has it measured."""
        await self._run_and_read_steps(self._short_prompts, max_tokens=2)  # caches the prompts
        long_prompts = [
            self._random_prompt(CHUNKS_PER_LONG_PROMPT * self._chunk_size)
            for _ in range(NUM_LONG_PROMPTS)
        ]
        for prompt in long_prompts:
            # Each chunk has the square of its size more attention pairs than the one before it.
            steps = await self._run_and_read_steps([prompt], max_tokens=1)
            slope_s = linear_regression(range(len(steps)), _latencies_s(steps)).slope
            self._pair_s.append(slope_s / self._chunk_size**2)
        for _ in range(_NUM_ROUNDS):
            for size in self._prefill_sizes:
                steps = await self._run_and_read_steps([self._random_prompt(size)], max_tokens=1)
                self._prefill_s[size] += _latencies_s(steps)
            for size in self._batch_sizes:
                self._decode_s[size] += await self._time_decodes(self._short_prompts[:size])
            self._long_decode_s += await self._time_decodes(long_prompts)
            await self._time_overheads()
            if is_split:
                await self._time_crowding()

    def measure_link_bytes_per_s(self) -> float:
        """Times the KV transfer of one request, over all of the workers' ranks together."""
        request = Request(
            input_token_ids=self._random_prompt(self._chunk_size),
            max_tokens=2,
            ignore_eos=True,
            return_timings=True,
        )
        *_, last = self._client.generate(request)
        assert last.result
        usage = last.result.usage
        timings = last.result.timings
        if not (usage and timings and timings.transfer_start_ms and timings.transfer_end_ms):
            raise UnavailableError(
                "no KV moved between the workers; `baton verify` tests the links"
            )
        return 1000 * usage.kv_bytes_moved / (timings.transfer_end_ms - timings.transfer_start_ms)

    def request_overhead_s(self) -> float:
        """Returns the part of the time to first token that is not spent in steps."""
        return _clipped_median(self._request_overhead_s)

    def fit_costs(self, devices: int, pool_tokens: int) -> WorkerCosts:
        """Separates the samples into the terms of the cost model: attention, sampling, the rest."""
        decode_s = {size: _clipped_median(samples) for size, samples in self._decode_s.items()}
        prefill_s = {size: _clipped_median(samples) for size, samples in self._prefill_s.items()}
        pair_s = _clipped_median(self._pair_s)

        # A batch of long prompts and one of short prompts differ only in what they attend to.
        extra_tokens = CHUNKS_PER_LONG_PROMPT * self._chunk_size - _SHORT_PROMPT_TOKENS
        extra_s = max(0.0, _clipped_median(self._long_decode_s) - decode_s[NUM_LONG_PROMPTS])
        read_s = extra_s / (NUM_LONG_PROMPTS * extra_tokens)
        for size in decode_s:
            decode_s[size] -= size * _SHORT_PROMPT_TOKENS * read_s
        for size in prefill_s:
            prefill_s[size] -= size**2 / 2 * pair_s

        # The largest batch and the shortest prefill have as many tokens as each other. With
        # attention taken out, they differ only in how many tokens they sample.
        batch_size = self._batch_sizes[-1]
        sample_s = max(0.0, decode_s[batch_size] - prefill_s[batch_size]) / (batch_size - 1)
        rest_s = {size: seconds - sample_s for size, seconds in prefill_s.items()}
        rest_s |= {size: seconds - size * sample_s for size, seconds in decode_s.items()}

        rows = sorted(rest_s)
        between_steps_s = _clipped_median(self._between_steps_s)
        rows_s = [max(rest_s[size] + between_steps_s, 1e-6) for size in rows]
        return WorkerCosts(
            devices=devices,
            pool_tokens=pool_tokens,
            rows=tuple(rows),
            rows_s=tuple(accumulate(rows_s, max)),  # noise must not make a larger step faster
            draw_s=sample_s,
            read_s=read_s,
            pair_s=pair_s,
            crowding=max(1.0, median(self._crowding or [1.0])),
            jitter=self._fit_jitter(),
        )

    def _fit_jitter(self) -> float:
        """Fits a log-normal to the decodes' p90, since a limit on gaps meets their slow tail."""
        ratios = []
        for samples in self._decode_s.values():
            median_s = median(samples)
            ratios += [seconds / median_s for seconds in samples]
        p90 = quantiles(ratios, n=10)[-1]
        return min(2.0, math.log(max(p90, 1)) / NormalDist().inv_cdf(0.9))

    async def _time_decodes(self, prompts: list[list[int]]) -> list[float]:
        """Returns the times of steps that decode all of the prompts as one batch.

        The first request may end before the last has begun, so the outputs are doubled in length
        until the requests overlap.
        """
        for power in range(6):
            steps = await self._run_and_read_steps(prompts, max_tokens=_NUM_DECODE_STEPS << power)
            full_steps = _select_decode_steps(steps, len(prompts))
            if len(full_steps) >= _NUM_DECODE_STEPS // 2:
                return _latencies_s(full_steps)
        raise UnavailableError(
            f"{len(prompts)} requests never shared a step, so the worker cannot be profiled"
        )

    async def _time_overheads(self) -> None:
        """Samples the time outside steps: before a first token, and between two decodes."""
        for _ in range(_NUM_ROUNDS):
            [timing] = await self._send([self._random_prompt(1)], max_tokens=1)
            in_steps_s = sum(_latencies_s(self._read_new_steps()))
            self._request_overhead_s.append(timing.ttft_s - in_steps_s)
        steps = await self._run_and_read_steps(self._short_prompts[:1], _NUM_DECODE_STEPS)
        for before, step in pairwise(_select_decode_steps(steps, batch_size=1)):
            self._between_steps_s.append(step["time"] - before["time"] - step["latency_ms"] / 1000)

    async def _time_crowding(self) -> None:
        """Samples how much slower decoding is while the context worker computes without a pause.

        The batch is large, and the time between steps counts too, because the front end then has
        no core of its own for the batch's tokens.
        """
        prompts = self._short_prompts[: len(self._short_prompts) // 2]
        max_tokens = 2 * _NUM_DECODE_STEPS
        steps = await self._run_and_read_steps(prompts, max_tokens)
        alone = _select_decode_steps(steps, len(prompts))
        decoding = asyncio.ensure_future(self._send(prompts, max_tokens))
        while not decoding.done():
            size = self._prefill_sizes[0]
            prefills = [self._random_prompt(size) for _ in range(_NUM_CROWDING_PROMPTS)]
            await self._send(prefills, max_tokens=1)
        await decoding
        crowded = _select_decode_steps(self._read_new_steps(), len(prompts))
        if len(alone) > 1 and len(crowded) > 1:
            self._crowding.append(_mean_period_s(crowded) / _mean_period_s(alone))

    async def _run_and_read_steps(
        self, prompts: list[list[int]], max_tokens: int
    ) -> list[StepStats]:
        await self._send(prompts, max_tokens)
        return self._read_new_steps()

    async def _send(self, prompts: list[list[int]], max_tokens: int) -> list[RequestTiming]:
        """Sends the prompts all at once, and waits for their responses."""
        timings = [
            RequestTiming(RequestShape(len(prompt), max_tokens), sent_at=now(), ended_at=now())
            for prompt in prompts
        ]
        await asyncio.gather(*map(self._endpoint.complete, prompts, timings))
        for timing in timings:
            if timing.failure:
                raise UnavailableError(f"a request of the profile failed: {timing.failure}")
        return timings

    def _read_new_steps(self) -> list[StepStats]:
        """Returns the steps that any worker has run since the last call."""
        steps = self._client.stats(MAX_ITERATIONS // 2)["iterations"]
        steps = [step for step in steps if step["iteration"] > self._last_iteration[step["worker"]]]
        self._last_iteration |= {step["worker"]: step["iteration"] for step in steps}
        return steps

    def _random_prompt(self, length: int) -> list[int]:
        return self._rng.choices(range(self._vocab_size), k=length)


def _select_decode_steps(steps: list[StepStats], batch_size: int) -> list[StepStats]:
    """Returns the steps that decoded exactly `batch_size` requests, and had no prefill."""
    return [
        step for step in steps if step["batch_size"] == batch_size and not step["context_tokens"]
    ]


def _latencies_s(steps: list[StepStats]) -> list[float]:
    return [step["latency_ms"] / 1000 for step in steps]


def _mean_period_s(steps: list[StepStats]) -> float:
    return fmean(step["time"] - before["time"] for before, step in pairwise(steps))


def _clipped_median(samples: list[float]) -> float:
    """Returns the median, but at least 0: noise can make a difference of two times negative."""
    return max(0.0, median(samples))
