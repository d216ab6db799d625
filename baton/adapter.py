"""Per-request changes to the model: PEFT adapters (such as LoRA) and prompt-tuning tables."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from baton.errors import InvalidRequestError

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
MAX_ADAPTER_BYTES = 1 << 30


@dataclass(frozen=True, kw_only=True)
class Adapter:
    """A PEFT adapter (LoRA or prompt tuning) that a request brings along, or refers to by ID.

    The first request gives the files, most easily with `Adapter.read`. The cluster keeps them under
    `task_id`, so later requests with the same `cache_salt` need only `Adapter(task_id=...)`.
    """

    task_id: int
    config: bytes = field(default=b"", repr=False)  # adapter_config.json
    weights: bytes = field(default=b"", repr=False)  # adapter_model.safetensors

    @classmethod
    def read(cls, folder: str | os.PathLike[str], *, task_id: int) -> "Adapter":
        """Reads an adapter from a PEFT folder on this machine."""
        config, weights = read_adapter_files(folder)
        return cls(task_id=task_id, config=config, weights=weights)


@dataclass(frozen=True, kw_only=True)
class PromptTable:
    """A prompt-tuning table: the embeddings of virtual tokens.

    Row i is the token with the ID `vocab_size + i`. If the prompt has no such ID, all the rows go
    in front of it.
    """

    width: int  # the model's hidden size
    data: bytes = field(repr=False)  # a row of little-endian float32 for each token


def read_adapter_files(folder: str | os.PathLike[str]) -> tuple[bytes, bytes]:
    """Returns the config and the weights in a PEFT folder on this machine. Internal."""
    folder = Path(folder).expanduser()
    if not (folder / WEIGHTS_FILE).exists() and (folder / "adapter_model.bin").exists():
        raise InvalidRequestError(
            f"{folder} has adapter_model.bin, which is a pickle: save it as {WEIGHTS_FILE}"
        )
    try:
        num_bytes = sum((folder / name).stat().st_size for name in (CONFIG_FILE, WEIGHTS_FILE))
        require_loadable_size(num_bytes)
        return (folder / CONFIG_FILE).read_bytes(), (folder / WEIGHTS_FILE).read_bytes()
    except OSError as error:
        raise InvalidRequestError(f"cannot read {error.filename}: {error.strerror}") from error


def require_loadable_size(num_bytes: int) -> None:
    """Raises InvalidRequestError if an adapter is larger than MAX_ADAPTER_BYTES. Internal."""
    if num_bytes > MAX_ADAPTER_BYTES:
        raise InvalidRequestError(f"an adapter may have at most {MAX_ADAPTER_BYTES >> 20} MiB")
