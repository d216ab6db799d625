"""A synthetic workload: the lengths of requests, their random prompts and their arrival times."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

# These are ordinary tokens in every common vocabulary, whose special ones lie at either end.
TOKEN_IDS = range(1000, 30000)
# Each of these selects an independent random stream of one seed.
_UNSHARED_STREAM = 0
_PREFIX_STREAM = 1
_ARRIVAL_STREAM = 2


@dataclass(frozen=True)
class RequestShape:
    """A request without its content: its lengths, its arrival time and the prefixes that it shares.

    Each of `prefix_ids` stands for `tokens_per_id` tokens, as Mooncake's `hash_ids` do. So prompts
    with equal IDs begin alike.
    """

    input_tokens: int
    output_tokens: int
    arrival_s: float = 0.0
    prefix_ids: tuple[int, ...] = ()
    tokens_per_id: float = 0.0

    def shrink(self, divisor: float) -> "RequestShape":
        """Returns a copy with every length divided by `divisor`, but at least one token."""
        return replace(
            self,
            input_tokens=max(1, round(self.input_tokens / divisor)),
            output_tokens=max(1, round(self.output_tokens / divisor)),
            tokens_per_id=self.tokens_per_id / divisor,
        )

    def prefix_parts(self) -> Iterator[tuple[int, int]]:
        """Yields each prefix ID, with the number of this prompt's tokens that it stands for."""
        start = 0
        for count, prefix_id in enumerate(self.prefix_ids, 1):
            end = min(round(count * self.tokens_per_id), self.input_tokens)
            yield prefix_id, end - start
            start = end


class RandomPrompts:
    """A generator of random prompts, which share only what their shapes' prefix IDs say.

    Equal seeds give equal sequences of prompts.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._rng = np.random.default_rng([seed, _UNSHARED_STREAM])

    def generate(self, shape: RequestShape) -> list[int]:
        """Returns the token IDs of the next prompt."""
        tokens: list[int] = []
        for prefix_id, length in shape.prefix_parts():
            prefix_rng = np.random.default_rng([self._seed, _PREFIX_STREAM, prefix_id % 2**64])
            tokens += _random_token_ids(prefix_rng, length)
        return tokens + _random_token_ids(self._rng, shape.input_tokens - len(tokens))


def with_poisson_arrivals(
    shapes: Sequence[RequestShape], rate: float, seed: int
) -> list[RequestShape]:
    """Returns the shapes with the arrival times of a Poisson process, the first at 0.

    The intervals are scaled to a mean of exactly 1 / `rate`, or a short run would offer quite
    another rate.
    """
    intervals = np.random.default_rng([seed, _ARRIVAL_STREAM]).exponential(size=len(shapes))
    arrivals = (intervals.cumsum() - intervals) / intervals.mean() / rate
    return [
        replace(shape, arrival_s=arrival)
        for shape, arrival in zip(shapes, arrivals.tolist(), strict=True)
    ]


def count_reusable_tokens(shapes: Sequence[RequestShape]) -> int:
    """Counts the prompt tokens that a prefix cache without a size limit would already hold."""
    cached_lengths: dict[int, int] = {}  # by prefix ID
    total = 0
    for shape in shapes:
        for prefix_id, length in shape.prefix_parts():
            num_cached = cached_lengths.get(prefix_id, 0)
            total += min(length, num_cached)
            cached_lengths[prefix_id] = max(length, num_cached)
    return total


def _random_token_ids(rng: np.random.Generator, count: int) -> list[int]:
    return rng.integers(TOKEN_IDS.start, TOKEN_IDS.stop, count).tolist()
