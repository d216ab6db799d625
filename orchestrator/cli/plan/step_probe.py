"""Times the steps of a running cluster's workers, while it streams answers over HTTP as it would for users."""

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
from orchestrator.cli.bench.endpoint import ApiFeatures, Endpoint, now
from orchestrator.cli.bench.timeline import RequestTiming
from orchestrator.cli.bench.workload import RequestShape
from orchestrator.cli.plan.profile import WorkerCosts
from orchestrator.monitoring.metrics import MAX_ITERATIONS

LONG_CHUNKS = 4
LONG_PROMPTS = 4
_ROUNDS = 3
_SHORT = 17  # tokens: one cached block, so that a batch begins together
_DECODE_STEPS = 14
_CROWDING_PROMPTS = 4

Step = dict[str, Any]  # as `stats` gives it


class StepProbe:
    """Each kind of step is timed in every round, so that a slow spell of the machine hits them all alike."""

    def __init__(
        self, endpoint: Endpoint, client: Client, vocab_size: int, chunk: int, batch: int
    ) -> None:
        """`chunk` and `batch` are the workers' limits, and powers of two."""
        self._endpoint = replace(endpoint, dialect=ApiFeatures(True, True))
        self._client = client
        self._vocab_size = vocab_size
        self._chunk = chunk
        self._rng = random.Random(0)
        self._batches = [1 << power for power in range(batch.bit_length())]
        self._prefills = [batch << power for power in range((chunk // batch).bit_length())]
        self._short = [self._prompt(_SHORT) for _ in range(batch)]
        self._seen: dict[str, int] = defaultdict(int)  # each worker's last step
        self._samples: dict[object, list[float]] = defaultdict(list)

    async def run(self, is_split: bool) -> None:
        await self._steps_of(self._short, 2)
        long = [self._prompt(LONG_CHUNKS * self._chunk) for _ in range(LONG_PROMPTS)]
        for prompt in long:
            steps = await self._steps_of([prompt], 1)
            self._samples["pair"].append(
                linear_regression(range(len(steps)), _seconds(steps)).slope / self._chunk**2
            )
        for _ in range(_ROUNDS):
            for size in self._prefills:
                self._samples["prefill", size] += _seconds(
                    await self._steps_of([self._prompt(size)], 1)
                )
            for size in self._batches:
                self._samples["decode", size] += await self._decodes_s(self._short[:size])
            self._samples["long"] += await self._decodes_s(long)
            await self._time_overheads()
            if is_split:
                await self._time_crowding()

    def link_bytes_per_s(self) -> float:
        request = Request(
            input_token_ids=self._prompt(self._chunk),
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

    def request_s(self) -> float:
        return max(0.0, median(self._samples["request"]))

    def costs(self, devices: int, pool_tokens: int) -> WorkerCosts:
        seconds = {
            kind: max(0.0, median(samples)) for kind, samples in self._samples.items() if samples
        }
        pair_s = seconds["pair"]
        batch = self._batches[-1]
        reads = LONG_PROMPTS * (LONG_CHUNKS * self._chunk - _SHORT)
        read_s = max(0.0, seconds["long"] - seconds["decode", LONG_PROMPTS]) / reads
        decodes = {size: seconds["decode", size] - size * _SHORT * read_s for size in self._batches}
        prefills = {
            size: seconds["prefill", size] - size**2 / 2 * pair_s for size in self._prefills
        }
        # The largest batch and the shortest prompt have the same rows, and differ only in their draws.
        draw_s = max(0.0, decodes[batch] - prefills[batch]) / (batch - 1)
        rows_s = {size: each - draw_s for size, each in prefills.items()}
        rows_s = dict(
            sorted(
                (rows_s | {size: each - size * draw_s for size, each in decodes.items()}).items()
            )
        )
        return WorkerCosts(
            devices=devices,
            pool_tokens=pool_tokens,
            rows=tuple(rows_s),
            rows_s=tuple(
                accumulate((max(each + seconds["between"], 1e-6) for each in rows_s.values()), max)
            ),
            draw_s=draw_s,
            read_s=read_s,
            pair_s=pair_s,
            crowding=max(1.0, seconds.get("crowding", 1.0)),
            jitter=self._jitter(),
        )

    def _jitter(self) -> float:
        """From the slow tail of the decodes, since that is what a limit on gaps meets."""
        alike = [self._samples["decode", size] for size in self._batches]
        slow = quantiles([each / median(samples) for samples in alike for each in samples], n=10)[
            -1
        ]
        return min(2.0, math.log(max(slow, 1)) / NormalDist().inv_cdf(0.9))

    async def _decodes_s(self, prompts: list[list[int]]) -> list[float]:
        """Answers get longer until they overlap, since the first may end before the last has begun."""
        for length in (_DECODE_STEPS << power for power in range(6)):
            steps = await self._steps_of(prompts, length)
            if len(together := _decoding(steps, len(prompts))) >= _DECODE_STEPS // 2:
                return _seconds(together)
        raise UnavailableError(
            f"{len(prompts)} requests never shared a step, so the worker cannot be profiled"
        )

    async def _time_overheads(self) -> None:
        for _ in range(_ROUNDS):
            [timeline] = await self._send([self._prompt(1)], 1)
            self._samples["request"].append(timeline.ttft_s - sum(_seconds(self._new_steps())))
        for before, step in pairwise(
            _decoding(await self._steps_of(self._short[:1], _DECODE_STEPS), 1)
        ):
            self._samples["between"].append(
                step["time"] - before["time"] - step["latency_ms"] / 1000
            )

    async def _time_crowding(self) -> None:
        """A decode alone, and then while the context worker computes without a pause.

        The batch is large and whole periods count, because the front end then has no core of its own for its tokens.
        """
        prompts = self._short[: len(self._short) // 2]
        alone = _decoding(await self._steps_of(prompts, 2 * _DECODE_STEPS), len(prompts))
        decoding = asyncio.ensure_future(self._send(prompts, 2 * _DECODE_STEPS))
        while not decoding.done():
            await self._send([self._prompt(self._prefills[0]) for _ in range(_CROWDING_PROMPTS)], 1)
        await decoding
        crowded = _decoding(self._new_steps(), len(prompts))
        if len(alone) > 1 and len(crowded) > 1:
            self._samples["crowding"].append(_period_s(crowded) / _period_s(alone))

    async def _steps_of(self, prompts: list[list[int]], max_tokens: int) -> list[Step]:
        await self._send(prompts, max_tokens)
        return self._new_steps()

    async def _send(self, prompts: list[list[int]], max_tokens: int) -> list[RequestTiming]:
        timelines = [
            RequestTiming(RequestShape(len(each), max_tokens), now(), now()) for each in prompts
        ]
        await asyncio.gather(*map(self._endpoint.complete, prompts, timelines))
        if failure := next((each.failure for each in timelines if each.failure), None):
            raise UnavailableError(f"a request of the profile failed: {failure}")
        return timelines

    def _new_steps(self) -> list[Step]:
        steps = self._client.stats(MAX_ITERATIONS // 2)["iterations"]
        steps = [each for each in steps if each["iteration"] > self._seen[each["worker"]]]
        self._seen |= {each["worker"]: each["iteration"] for each in steps}
        return steps

    def _prompt(self, length: int) -> list[int]:
        return self._rng.choices(range(self._vocab_size), k=length)


def _decoding(steps: list[Step], batch: int) -> list[Step]:
    return [each for each in steps if each["batch_size"] == batch and not each["context_tokens"]]


def _seconds(steps: list[Step]) -> list[float]:
    return [each["latency_ms"] / 1000 for each in steps]


def _period_s(steps: list[Step]) -> float:
    return fmean(step["time"] - before["time"] for before, step in pairwise(steps))
