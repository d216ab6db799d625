"""What a cluster can serve, and the checks that all parts of the intake share."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from baton.config import WorkerConfig
from baton.errors import InvalidRequestError
from baton.messages import WorkerInfo
from model_engine.config.model_spec import Kind


@dataclass(frozen=True, kw_only=True)
class InputLimits:
    vocab_size: int
    hidden_size: int
    num_positions: int  # of the model
    prompt_limit: int  # the smallest max_seq_len of all workers
    generators: Sequence[WorkerInfo]  # the workers that generate
    max_beam_width: int = WorkerConfig.max_beam_width  # the smallest of all workers
    post_processors: frozenset[str] = frozenset()
    block_sizes: frozenset[int] = frozenset()
    kind: Kind = "decoder"
    takes_images: bool = False

    @cached_property
    def max_seq_len(self) -> int:
        return min(each.max_seq_len for each in self.generators)

    def check_vocabulary(self, where: str, token_ids: Collection[int]) -> None:
        for token_id in (min(token_ids), max(token_ids)) if token_ids else ():
            if not 0 <= token_id < self.vocab_size:
                raise InvalidRequestError(
                    f"token ID {token_id} in {where} is outside the vocabulary (0 to {self.vocab_size - 1})"
                )


def require_range(name: str, value: float | None, low: float, high: float) -> None:
    if value is not None and not low <= value <= high:  # NaN fails too
        raise InvalidRequestError(f"{name} must be from {low} to {high}, not {value}")


def require_duration(name: str, value: float | None) -> None:
    if value is not None and not 0 < value < math.inf:
        raise InvalidRequestError(f"{name} must be a finite number above 0, not {value}")


def require_entries(
    name: str, entries: Sequence[Sequence[object]], max_entries: int, max_length: int
) -> None:
    if len(entries) > max_entries:
        raise InvalidRequestError(f"{name} may have at most {max_entries} entries")
    if not all(0 < len(entry) <= max_length for entry in entries):
        raise InvalidRequestError(f"each entry of {name} must have a length from 1 to {max_length}")
