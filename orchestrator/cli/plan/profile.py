"""What a step costs on some hardware, and the file that keeps it."""

from bisect import bisect_left
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from baton.errors import ConfigError

FORMAT_VERSION = 1
_MAX_FILE_BYTES = 1 << 20

_Count = Annotated[int, msgspec.Meta(ge=1, le=1 << 40)]
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=86400)]


class WorkerCosts(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Of a worker that has so many `devices`: threads on a CPU, and tensor ranks on GPUs."""

    devices: _Count
    pool_tokens: _Count
    rows: tuple[_Count, ...]  # rising
    # a step of so many tokens, less the rest
    rows_s: tuple[Annotated[float, msgspec.Meta(ge=1e-6, le=86400)], ...]
    draw_s: _Seconds  # for each token that is drawn
    read_s: _Seconds  # for each earlier token that a decode attends to
    pair_s: _Seconds  # for each token of a prompt, and each earlier one that it attends to
    # the slowdown while all other workers compute
    crowding: Annotated[float, msgspec.Meta(ge=1, le=100)] = 1.0
    # the standard deviation of the log of a step's time
    jitter: Annotated[float, msgspec.Meta(ge=0, le=2)] = 0.0

    def __post_init__(self) -> None:
        if not 2 <= len(self.rows) == len(self.rows_s) or list(self.rows) != sorted(set(self.rows)):
            raise ValueError("rows must be two or more rising numbers, with one rows_s for each")
        if list(self.rows_s) != sorted(self.rows_s):
            raise ValueError("rows_s must not fall")

    def matrices_s(self, rows: float) -> float:
        """Along straight lines between the table's points, and on beyond its last."""
        after = bisect_left(self.rows, rows, 1, len(self.rows) - 1)
        low, high = self.rows[after - 1 : after + 1]
        low_s, high_s = self.rows_s[after - 1 : after + 1]
        return low_s + (high_s - low_s) * max(rows - low, 0) / (high - low)

    def step_s(self, rows: float, draws: float, reads: float = 0, pairs: float = 0) -> float:
        return (
            self.matrices_s(rows) + draws * self.draw_s + reads * self.read_s + pairs * self.pair_s
        )


class ModelShape(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Models that are alike in these cost the same."""

    parameters: _Count
    kv_bytes_per_token: _Count
    has_fp8_weights: bool = False


class Profile(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    format_version: int = FORMAT_VERSION
    model: str
    shape: ModelShape
    device: Literal["cpu", "cuda"]
    hardware: str
    is_measured: bool
    request_s: _Seconds  # of the time to first token, besides its steps
    link_bytes_per_s: Annotated[float, msgspec.Meta(ge=1)]  # from one rank to another
    workers: Annotated[tuple[WorkerCosts, ...], msgspec.Meta(min_length=1, max_length=16)]


class _Versioned(msgspec.Struct):
    format_version: int


def save_profile(profile: Profile, path: Path) -> None:
    path.write_bytes(msgspec.json.format(msgspec.json.encode(profile)) + b"\n")


def read_profile(path: Path) -> Profile:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_FILE_BYTES)
        if (version := msgspec.json.decode(text, type=_Versioned).format_version) != FORMAT_VERSION:
            raise ConfigError(
                f"{path} is a profile of format {version}, and this Baton reads format {FORMAT_VERSION}"
            )
        return msgspec.json.decode(text, type=Profile)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text") from error
    except (msgspec.DecodeError, RecursionError) as error:
        raise ConfigError(f"{path} is no profile that --save-profile wrote: {error}") from error
