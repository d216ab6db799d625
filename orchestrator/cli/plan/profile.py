"""A profile: the cost model of a step on some hardware, and the JSON file that stores it.

The field names are those of the file, which later releases must be able to read.
"""

from bisect import bisect_left
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from baton.config import DEFAULT_TOKENS_PER_BLOCK
from baton.errors import ConfigError

FORMAT_VERSION = 1
_MAX_FILE_BYTES = 1 << 20

_Count = Annotated[int, msgspec.Meta(ge=1, le=1 << 40)]
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=86400)]
_PositiveSeconds = Annotated[float, msgspec.Meta(ge=1e-6, le=86400)]


class WorkerCosts(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What a step costs on one size of worker. `step_s` adds the terms up."""

    devices: _Count  # threads on a CPU, and tensor-parallel ranks on GPUs
    pool_tokens: _Count  # the capacity of its KV pool, before any states take their part
    # These two are a table: a step with `rows[i]` tokens takes `rows_s[i]`, before the next three.
    rows: tuple[_Count, ...]
    rows_s: tuple[_PositiveSeconds, ...]
    draw_s: _Seconds  # for each token that is sampled
    read_s: _Seconds  # for each earlier token that a decode attends to
    pair_s: _Seconds  # for each token of a prompt, and each earlier one that it attends to
    # A step takes this many times as long while all other workers compute.
    crowding: Annotated[float, msgspec.Meta(ge=1, le=100)] = 1.0
    # This is the standard deviation of the log of a step's time.
    jitter: Annotated[float, msgspec.Meta(ge=0, le=2)] = 0.0
    # One sequence's recurrent state takes the memory of this many of `pool_tokens`.
    state_tokens: Annotated[float, msgspec.Meta(ge=0, le=1 << 40)] = 0.0
    # Its ranks together hold, and receive, a token's KV this many times, since some is replicated.
    kv_copies: Annotated[float, msgspec.Meta(ge=1, le=1024)] = 1.0

    def __post_init__(self) -> None:
        if not 2 <= len(self.rows) == len(self.rows_s) or list(self.rows) != sorted(set(self.rows)):
            raise ValueError("rows must be two or more rising numbers, with one rows_s for each")
        if list(self.rows_s) != sorted(self.rows_s):
            raise ValueError("rows_s must not fall")

    def matmul_s(self, num_tokens: float) -> float:
        """Returns a step's time without its attention and sampling, which is mostly matmuls.

        It is linear between the table's points and beyond the last, and flat below the first.
        """
        after = bisect_left(self.rows, num_tokens, 1, len(self.rows) - 1)
        low, high = self.rows[after - 1 : after + 1]
        low_s, high_s = self.rows_s[after - 1 : after + 1]
        return low_s + (high_s - low_s) * max(num_tokens - low, 0) / (high - low)

    def step_s(
        self,
        num_tokens: float,
        num_sampled: float,
        num_context_tokens: float = 0,
        num_attention_pairs: float = 0,
    ) -> float:
        """Returns a step's time, without crowding or jitter.

        `num_context_tokens` is what all of its decodes attend to. `num_attention_pairs` counts the
        pairs of a query and a key in its prefill chunks.
        """
        return (
            self.matmul_s(num_tokens)
            + num_sampled * self.draw_s
            + num_context_tokens * self.read_s
            + num_attention_pairs * self.pair_s
        )


class ModelShape(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The sizes that decide a model's costs. Models that are alike in these can share a profile."""

    parameters: _Count
    kv_bytes_per_token: _Count
    has_fp8_weights: bool = False
    state_bytes: Annotated[int, msgspec.Meta(ge=0, le=1 << 40)] = 0  # of one sequence
    tokens_per_block: Annotated[int, msgspec.Meta(ge=1, le=1024)] = DEFAULT_TOKENS_PER_BLOCK


class Profile(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The costs of one model on one kind of hardware, for each size of worker."""

    format_version: int = FORMAT_VERSION
    model: str
    shape: ModelShape
    device: Literal["cpu", "cuda"]
    hardware: str
    is_measured: bool  # False if it is estimated from a data sheet
    request_s: _Seconds  # the part of the time to first token that is not in steps
    link_bytes_per_s: Annotated[float, msgspec.Meta(ge=1)]  # from one rank to another
    workers: Annotated[tuple[WorkerCosts, ...], msgspec.Meta(min_length=1, max_length=16)]


class _ProfileHeader(msgspec.Struct):
    """The one field that a profile of any format has."""

    format_version: int


def save_profile(profile: Profile, path: Path) -> None:
    path.write_bytes(msgspec.json.format(msgspec.json.encode(profile)) + b"\n")


def read_profile(path: Path) -> Profile:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_FILE_BYTES)
        version = msgspec.json.decode(text, type=_ProfileHeader).format_version
        if version != FORMAT_VERSION:
            raise ConfigError(
                f"{path} is a profile of format {version}, "
                f"and this Baton reads format {FORMAT_VERSION}"
            )
        return msgspec.json.decode(text, type=Profile)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text") from error
    except (msgspec.DecodeError, RecursionError) as error:
        raise ConfigError(f"{path} is no profile that --save-profile wrote: {error}") from error
