"""The requests that a plan is for."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from orchestrator.cli.bench.workload import RequestShape, reusable_tokens, with_poisson_arrivals

_STRATA = 100
_SEED = 0  # every layout meets the same requests, and a plan can be repeated


class Traffic:
    def __init__(self, shapes: Sequence[RequestShape]) -> None:
        self._shapes = shapes
        self.inputs = np.array([each.input_tokens for each in shapes])
        self.outputs = np.array([each.output_tokens for each in shapes])
        self.mean_input, self.mean_output = float(self.inputs.mean()), float(self.outputs.mean())
        self.reusable_share = reusable_tokens(shapes) / self.inputs.sum()
        # That a token is decoded after, so long answers weigh more.
        self.mean_context = float(np.average(self.inputs + self.outputs / 2, weights=self.outputs))

    def typical(self, count: int = 2 * _STRATA) -> list[RequestShape]:
        """Evenly spread over the prompts' lengths."""
        order = np.lexsort((self.outputs, self.inputs))
        return [self._shapes[order[int((at + 0.5) * len(order) / count)]] for at in range(count)]

    def sample(self, count: int, rate: float) -> list[RequestShape]:
        """With Poisson arrivals."""
        shapes = self._in_order(count) if self.reusable_share else self._stratified(count)
        return with_poisson_arrivals(shapes, rate, _SEED)

    def _stratified(self, count: int) -> list[RequestShape]:
        """Each hundred has one from each percentile of the prompts' lengths, so a short run has the whole mix."""
        rng = np.random.default_rng(_SEED)
        order = np.lexsort((self.outputs, self.inputs))
        strata = np.concatenate([rng.permutation(_STRATA) for _ in range(-(-count // _STRATA))])[
            :count
        ]
        return [
            self._shapes[at]
            for at in order[((strata + rng.random(count)) * len(order) / _STRATA).astype(int)]
        ]

    def _in_order(self, count: int) -> list[RequestShape]:
        """So that shared prefixes stay together. A second round shares none with the first."""
        rounds = (
            replace(shape, prefix_ids=tuple(hash((number, each)) for each in shape.prefix_ids))
            for number in range(count)
            for shape in self._shapes
        )
        return list(islice(rounds, count))
