"""Finds a model, on disk or on the Hugging Face Hub. It needs neither torch nor transformers, so it is quick."""

import codecs
import json
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import (
    HfApi,
    constants,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.errors import HFValidationError

from baton.adapter import CONFIG_FILE, WEIGHTS_FILE
from baton.config import ClusterConfig
from baton.errors import ConfigError
from orchestrator.hub.errors import hide_credentials_in_logs, hub_failure, without_credentials
from orchestrator.hub.weight_files import WEIGHT_FILES, HubSnapshot, has_weights

T = TypeVar("T")

_SMALL_FILES = ["config.json", "*.json", "*.jinja", "merges.txt", "vocab.txt", "tokenizer.model"]
# Subfolders hold other exports of the model. Their templates do count: additional_chat_templates/ has the named ones.
_IN_SUBFOLDERS = ["*/*.json", "*/*.safetensors"]
_PROBE_TIMEOUT_S = 10
_LFS_POINTER = b"version https://git-lfs"


class UnreachableError(ConfigError):
    """A model, adapter or template cannot be got from this machine. Another machine may have it."""


class ModelSource:
    """Making it fetches the small files alone, so that a model is refused before its weights are downloaded."""

    def __init__(self, config: ClusterConfig, other_name: str | None = None) -> None:
        """Of the served model, or of another that it needs."""
        self.name = other_name or config.model
        self.config = config
        revision = None if other_name else config.revision
        self._chat_template = None if other_name else config.chat_template
        self.is_local = Path(self.name).expanduser().is_dir()
        if self.is_local and revision:
            raise ConfigError(f"revision is for Hub models, and {self.name} is a folder")
        local = Path(self.name).expanduser().resolve()
        if local.is_file():
            raise ConfigError(
                f"the model {self.name} is a file: give a folder with config.json and safetensors files"
            )
        self.folder = (
            local if self.is_local else download("model", self.name, _SMALL_FILES, revision)
        )

    @cached_property
    def chat_template(self) -> str | None:
        """The text of the cluster's own `chat_template`, which may name a file."""
        if not self._chat_template or "{" in self._chat_template:
            return self._chat_template
        try:
            return Path(self._chat_template).expanduser().read_text("utf-8-sig")
        except OSError as error:
            raise UnreachableError(
                f"cannot read the chat_template {self._chat_template}: {error.strerror}"
            ) from error
        except UnicodeError as error:
            raise ConfigError(
                f"the chat_template {self._chat_template} is not UTF-8: save it as that"
            ) from error

    def snapshot(self) -> HubSnapshot | None:
        """For the workers' nodes. A snapshot's folder is named after its commit."""
        if self.is_local:
            return None
        endpoint = without_credentials(constants.ENDPOINT)
        return HubSnapshot(self.name, self.folder.name, endpoint, constants.HF_HUB_OFFLINE)

    @property
    def needs_download(self) -> bool:
        """Whether the weights are still to be fetched from the Hub to this machine."""
        return not (self.is_local or has_weights(self.folder))

    def require_cached_if_offline(self) -> None:
        if constants.HF_HUB_OFFLINE and self.needs_download:
            raise ConfigError(
                f"the Hugging Face cache lacks the weights of {self.name}, and HF_HUB_OFFLINE is set"
            )

    def fetch_weights(self) -> None:
        if not self.is_local:
            download("model", self.name, [*_SMALL_FILES, *WEIGHT_FILES], revision=self.folder.name)

    def fetch_file(self, name: str) -> None:
        """Adds a small file from a subfolder to `folder`."""
        if not self.is_local:
            _from_hub(
                f"the Hub did not give {name}",
                lambda: hf_hub_download(self.name, name, revision=self.folder.name),
            )

    def file_names(self) -> list[str]:
        """Lists the model's files, including those on the Hub that have not been downloaded."""
        if self.is_local:
            return sorted(path.name for path in self.folder.iterdir())
        failure = f"the Hub did not list the files of {self.name}"
        return _from_hub(
            failure, lambda: HfApi().list_repo_files(self.name, revision=self.folder.name)
        )

    def read_json(self, name: str, default: dict[str, Any] | list[Any] | None = None) -> Any:
        """Reads a file that holds an object, or a list if `default` is one. Without a default it must exist."""
        path = self.folder / name
        if default is not None and not path.exists():
            return default
        try:
            content = json.loads(path.read_bytes())
        except OSError as error:
            raise ConfigError(f"cannot read {name}: {error.strerror}") from error
        except json.JSONDecodeError as error:
            require_no_lfs_pointer(path)
            place = f"line {error.lineno}, column {error.colno}"
            raise ConfigError(
                f"{name} is not valid JSON at {place}: correct it, or download it again"
            ) from error
        except UnicodeError as error:
            raise ConfigError(f"{name} is not UTF-8: save it as that") from error
        if not isinstance(content, list if isinstance(default, list) else dict):
            raise ConfigError(
                f"{name} must hold a JSON {'list' if isinstance(default, list) else 'object'}"
            )
        return content

    @contextmanager
    def reading(self, what: str, *json_files: str) -> Iterator[None]:
        """Turns any error into a ConfigError that names the model. `json_files` are those that `what` is read from."""
        try:
            try:
                yield
            except ConfigError:
                raise
            except Exception as error:  # transformers has no error type of its own for a bad file
                for name in json_files or [what]:
                    self._require_plain_json(name)
                raise ConfigError(f"cannot read {what}: {_described(error)}") from error
        except ConfigError as error:
            raise type(error)(f"{self.name}: {error}") from error

    def _require_plain_json(self, name: str) -> None:
        """Names what is wrong with the file's form, if anything. transformers reads only UTF-8 with no mark."""
        path = self.folder / name
        if not path.is_file():
            return
        self.read_json(name)
        data = path.read_bytes()
        if data.startswith(codecs.BOM_UTF8) or b"\0" in data:
            raise ConfigError(
                f"{name} has a byte order mark or is not UTF-8: save it as plain UTF-8"
            )


def require_no_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ConfigError(
                f"{path.name} is only a Git LFS pointer: run `git lfs pull` in the model's folder"
            )


def download(kind: str, name: str, patterns: list[str], revision: str | None = None) -> Path:
    """The first pattern is a file's name. Its commit is the one fetched: a mirror's index may be ahead of its files."""

    def fetch() -> Path:
        commit = Path(hf_hub_download(name, patterns[0], revision=revision)).parent.name
        return Path(
            snapshot_download(
                name, revision=commit, allow_patterns=patterns, ignore_patterns=_IN_SUBFOLDERS
            )
        )

    return _from_hub(f"the {kind} {name!r} is no folder, and the Hub did not give it", fetch)


def require_hub_or_cache(name: str, revision: str | None) -> None:
    """Asks the Hub once for a model that is neither a folder nor cached. A download would try for half a minute."""
    if Path(name).expanduser().exists():
        return

    def probe() -> None:
        if not isinstance(try_to_load_from_cache(name, "config.json", revision=revision), str):
            get_hf_file_metadata(
                hf_hub_url(name, "config.json", revision=revision), timeout=_PROBE_TIMEOUT_S
            )

    _from_hub(f"the model {name!r} is no folder, and the Hub did not give it", probe)


def _from_hub(failure: str, call: Callable[[], T]) -> T:
    """Makes a call to the Hub. `failure` begins the message if it fails."""
    hide_credentials_in_logs()
    # On a thread that an interrupt leaves behind: the Hub's library would finish the file first.
    pool = ThreadPoolExecutor(1, thread_name_prefix="download")
    try:
        return pool.submit(call).result()
    except HFValidationError:
        raise UnreachableError(f"{failure}: a name on the Hub has the form owner/name") from None
    # the Hub's errors, and those of its HTTP library, have no common base
    except Exception as error:
        cause = hub_failure(error, "this machine")
        if constants.HF_HUB_OFFLINE:
            cause = "it is not in the Hugging Face cache, and HF_HUB_OFFLINE is set"
        # the library's error may show credentials
        raise UnreachableError(f"{failure}: {cause}") from None
    finally:
        pool.shutdown(wait=False)


def _described(error: BaseException) -> str:
    """Puts a library's error on one line, in plain words where its form is known."""
    text = " ".join(str(error).split())
    if isinstance(error, KeyError) and " " not in text:
        return f"the key {text} is missing"
    if field := re.match(r"Validation error for field '(\w+)'", text):
        return f"{field[1]} has a value of the wrong type or range"
    return re.sub(r"^Class validation error for validator '\w+': \w+: ", "", text)


def folder_of(source: str) -> Path:
    local = Path(source).expanduser()
    return local if local.is_dir() else download("adapter", source, [CONFIG_FILE, WEIGHTS_FILE])
