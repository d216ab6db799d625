"""What is sent and when: the shapes of requests, their prompts and their arrival times."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

# Ordinary tokens in every common vocabulary: special ones lie at either end.
TOKEN_IDS = range(1000, 30000)
_OWN_TOKENS, _SHARED_TOKENS, _ARRIVALS = range(3)  # independent random streams of one seed


@dataclass(frozen=True)
class RequestShape:
    """A request without its content. Prompts with equal `prefix_ids` begin alike, for `tokens_per_id` tokens each."""

    input_tokens: int
    output_tokens: int
    arrival_s: float = 0.0
    prefix_ids: tuple[int, ...] = ()
    tokens_per_id: float = 0.0

    def shrunk(self, divisor: float) -> "RequestShape":
        return replace(
            self,
            input_tokens=max(1, round(self.input_tokens / divisor)),
            output_tokens=max(1, round(self.output_tokens / divisor)),
            tokens_per_id=self.tokens_per_id / divisor,
        )

    def prefix_parts(self) -> Iterator[tuple[int, int]]:
        """Each prefix ID, with the number of this prompt's tokens that it stands for."""
        start = 0
        for count, prefix_id in enumerate(self.prefix_ids, 1):
            end = min(round(count * self.tokens_per_id), self.input_tokens)
            yield prefix_id, end - start
            start = end


class Prompts:
    """Random prompts, which have nothing in common but their shapes' prefix IDs. Equal seeds give equal prompts."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._own = np.random.default_rng([seed, _OWN_TOKENS])

    def draw(self, shape: RequestShape) -> list[int]:
        tokens: list[int] = []
        for prefix_id, length in shape.prefix_parts():
            tokens += _token_ids(
                np.random.default_rng([self._seed, _SHARED_TOKENS, prefix_id % 2**64]), length
            )
        return tokens + _token_ids(self._own, shape.input_tokens - len(tokens))


def with_poisson_arrivals(
    shapes: Sequence[RequestShape], rate: float, seed: int
) -> list[RequestShape]:
    """The pauses are scaled to a mean of exactly 1 / `rate`, or a short run would offer quite another rate."""
    pauses = np.random.default_rng([seed, _ARRIVALS]).exponential(size=len(shapes))
    arrivals = (pauses.cumsum() - pauses) / pauses.mean() / rate
    return [
        replace(shape, arrival_s=arrival)
        for shape, arrival in zip(shapes, arrivals.tolist(), strict=True)
    ]


def reusable_tokens(shapes: Sequence[RequestShape]) -> int:
    """The prompt tokens that a prefix cache without a size limit would already hold."""
    longest: dict[int, int] = {}
    total = 0
    for shape in shapes:
        for prefix_id, length in shape.prefix_parts():
            held = longest.get(prefix_id, 0)
            total += min(length, held)
            longest[prefix_id] = max(length, held)
    return total


def _token_ids(rng: np.random.Generator, count: int) -> list[int]:
    return rng.integers(TOKEN_IDS.start, TOKEN_IDS.stop, count).tolist()
