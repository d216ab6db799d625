"""Resolves the name of a model or an adapter to a folder, on disk or in the Hugging Face cache.

This module imports neither torch nor transformers, so a wrong name is refused quickly at start-up.
"""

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
from orchestrator.hub.errors import describe_hub_error, hide_credentials_in_logs, strip_credentials
from orchestrator.hub.weight_files import WEIGHT_FILES, HubSnapshot, has_weights

T = TypeVar("T")

_SMALL_FILES = [
    "config.json",
    "*.json",
    "*.jinja",
    "merges.txt",
    "vocab.txt",
    "tokenizer.model",
    "tiktoken.model",
]
# Subfolders hold other exports of the model, so their configs and weights are not downloaded.
# Their templates are, because additional_chat_templates/ has the named chat templates.
_IGNORED_FILES = ["*/*.json", "*/*.safetensors"]
_PROBE_TIMEOUT_S = 10
_LFS_POINTER = b"version https://git-lfs"


class UnreachableError(ConfigError):
    """A model, adapter or template that this machine cannot get. Another machine may have it."""


class ModelSource:
    """The location of a model's files: a local folder, or one commit of a Hub repository.

    The constructor downloads only the small files (configs, tokenizer and templates), so that a
    model can be refused before `fetch_weights` downloads its weights.
    """

    def __init__(self, config: ClusterConfig, draft_name: str | None = None) -> None:
        """Finds the served model, or with `draft_name` one of its `speculative_model`s."""
        self.name = draft_name or config.model
        self.config = config
        revision = None if draft_name else config.revision
        self._chat_template = None if draft_name else config.chat_template
        path = Path(self.name).expanduser()
        self.is_local = path.is_dir()
        if self.is_local and revision:
            raise ConfigError(f"revision is for Hub models, and {self.name} is a folder")
        path = path.resolve()
        if path.is_file():
            raise ConfigError(
                f"the model {self.name} is a file: "
                "give a folder with config.json and safetensors files"
            )
        if self.is_local:
            self.folder = path
        else:
            self.folder = download("model", self.name, _SMALL_FILES, revision)

    @property
    def commit(self) -> str:
        """The commit of a Hub model. The Hugging Face cache names a snapshot's folder after it."""
        return self.folder.name

    @cached_property
    def chat_template(self) -> str | None:
        """The text of the cluster's `chat_template` setting, which is a template or a file name."""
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
        """Returns what a worker's node needs to fetch the same commit, or None for a folder."""
        if self.is_local:
            return None
        endpoint = strip_credentials(constants.ENDPOINT)
        return HubSnapshot(self.name, self.commit, endpoint, constants.HF_HUB_OFFLINE)

    @property
    def needs_download(self) -> bool:
        """Whether the weights are still to be fetched from the Hub to this machine."""
        return not (self.is_local or has_weights(self.folder))

    def require_cached_if_offline(self) -> None:
        if constants.HF_HUB_OFFLINE and self.needs_download:
            raise ConfigError(
                f"the Hugging Face cache lacks the weights of {self.name}, "
                "and HF_HUB_OFFLINE is set"
            )

    def fetch_weights(self) -> None:
        """Downloads a Hub model's weights into `folder`."""
        if not self.is_local:
            download("model", self.name, [*_SMALL_FILES, *WEIGHT_FILES], revision=self.commit)

    def fetch_file(self, name: str) -> None:
        """Downloads one more small file of a Hub model, such as a config in a subfolder."""
        if not self.is_local:
            _call_hub(
                f"the Hub did not give {name}",
                lambda: hf_hub_download(self.name, name, revision=self.commit),
            )

    def list_files(self) -> list[str]:
        """Lists the model's files, including those on the Hub that have not been downloaded."""
        if self.is_local:
            return sorted(path.name for path in self.folder.iterdir())
        return _call_hub(
            f"the Hub did not list the files of {self.name}",
            lambda: HfApi().list_repo_files(self.name, revision=self.commit),
        )

    def read_json(self, name: str, default: dict[str, Any] | list[Any] | None = None) -> Any:
        """Parses one of the model's JSON files, or returns `default` if the file is missing.

        Without a default the file must exist. It must hold a list if `default` is one, and
        otherwise an object.
        """
        path = self.folder / name
        if default is not None and not path.exists():
            return default
        try:
            content = json.loads(path.read_bytes())
        except OSError as error:
            raise ConfigError(f"cannot read {name}: {error.strerror}") from error
        except json.JSONDecodeError as error:
            require_no_lfs_pointer(path)
            raise ConfigError(
                f"{name} is not valid JSON at line {error.lineno}, column {error.colno}: "
                "correct it, or download it again"
            ) from error
        except UnicodeError as error:
            raise ConfigError(f"{name} is not UTF-8: save it as that") from error
        expects_list = isinstance(default, list)
        if not isinstance(content, list if expects_list else dict):
            raise ConfigError(f"{name} must hold a JSON {'list' if expects_list else 'object'}")
        return content

    @contextmanager
    def explain_errors(self, subject: str, *json_files: str) -> Iterator[None]:
        """Turns any error in the block into a ConfigError that names the model.

        `subject` is what the block reads: a file's name, or words such as "the tokenizer". After a
        library's error, `json_files` (by default `subject`) are checked for a clearer cause.
        """
        try:
            try:
                yield
            except ConfigError:
                raise
            except Exception as error:  # transformers has no error type of its own for a bad file
                for name in json_files or [subject]:
                    self._require_plain_json(name)
                cause = _describe_library_error(error)
                raise ConfigError(f"cannot read {subject}: {cause}") from error
        except ConfigError as error:
            raise type(error)(f"{self.name}: {error}") from error

    def _require_plain_json(self, name: str) -> None:
        """Refuses a JSON file that transformers cannot read: it needs UTF-8 without a BOM."""
        path = self.folder / name
        if not path.is_file():
            return
        self.read_json(name)
        data = path.read_bytes()
        if data.startswith(codecs.BOM_UTF8) or b"\0" in data:
            raise ConfigError(
                f"{name} has a byte order mark or is not UTF-8: save it as plain UTF-8"
            )


def find_adapter_folder(location: str) -> Path:
    """Returns the folder of an adapter that is given as a path or as a name on the Hub."""
    path = Path(location).expanduser()
    return path if path.is_dir() else download("adapter", location, [CONFIG_FILE, WEIGHTS_FILE])


def download(kind: str, name: str, patterns: list[str], revision: str | None = None) -> Path:
    """Downloads the files of a Hub repository that match `patterns`, and returns their folder.

    `kind` is "model" or "adapter", for errors. The first pattern must be a file's exact name. That
    file decides which commit is fetched, because a mirror's index may be ahead of its files.
    """

    def fetch() -> Path:
        first_file = Path(hf_hub_download(name, patterns[0], revision=revision))
        commit = first_file.parent.name
        folder = snapshot_download(
            name, revision=commit, allow_patterns=patterns, ignore_patterns=_IGNORED_FILES
        )
        return Path(folder)

    return _call_hub(f"the {kind} {name!r} is no folder, and the Hub did not give it", fetch)


def require_hub_or_cache(name: str, revision: str | None) -> None:
    """Refuses a model that is not on disk, in the Hugging Face cache or on the Hub.

    It asks the Hub only once, whereas a download would retry for half a minute.
    """
    if Path(name).expanduser().exists():
        return

    def probe() -> None:
        cached_path = try_to_load_from_cache(name, "config.json", revision=revision)
        if not isinstance(cached_path, str):
            url = hf_hub_url(name, "config.json", revision=revision)
            get_hf_file_metadata(url, timeout=_PROBE_TIMEOUT_S)

    _call_hub(f"the model {name!r} is no folder, and the Hub did not give it", probe)


def require_no_lfs_pointer(path: Path) -> None:
    """Refuses the stub that a clone without Git LFS leaves in place of a large file."""
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ConfigError(
                f"{path.name} is only a Git LFS pointer: run `git lfs pull` in the model's folder"
            )


def _call_hub(error_prefix: str, call: Callable[[], T]) -> T:
    """Makes a call to the Hub, and turns any failure into an UnreachableError."""
    hide_credentials_in_logs()
    # The call runs on a thread that Ctrl-C can abandon. On this thread, huggingface_hub would
    # finish the file first.
    pool = ThreadPoolExecutor(1, thread_name_prefix="download")
    try:
        return pool.submit(call).result()
    except HFValidationError:
        raise UnreachableError(
            f"{error_prefix}: a name on the Hub has the form owner/name"
        ) from None
    except Exception as error:  # the Hub's errors and its HTTP library's have no common base
        cause = describe_hub_error(error, "this machine")
        if constants.HF_HUB_OFFLINE:
            cause = "it is not in the Hugging Face cache, and HF_HUB_OFFLINE is set"
        # The library's error is not chained, because it may show credentials.
        raise UnreachableError(f"{error_prefix}: {cause}") from None
    finally:
        pool.shutdown(wait=False)


def _describe_library_error(error: BaseException) -> str:
    """Puts a library's error on one line, in plain words where its form is known."""
    text = " ".join(str(error).split())
    if isinstance(error, KeyError) and " " not in text:
        return f"the key {text} is missing"
    if match := re.match(r"Validation error for field '(\w+)'", text):
        return f"{match[1]} has a value of the wrong type or range"
    return re.sub(r"^Class validation error for validator '\w+': \w+: ", "", text)
