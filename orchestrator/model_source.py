"""Finds a model, on disk or on the Hugging Face Hub. It needs neither torch nor transformers, so it is quick."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import constants, get_token, hf_hub_download, snapshot_download

from baton.config import ClusterConfig
from baton.errors import ConfigError
from orchestrator.weight_files import WEIGHT_FILES, HubSnapshot

_SMALL_FILES = ["config.json", "*.json", "*.jinja", "merges.txt", "vocab.txt", "tokenizer.model"]


class ModelSource:
    """Making it fetches the small files alone, so that a model is refused before its weights are downloaded."""

    def __init__(self, config: ClusterConfig, other_name: str | None = None) -> None:
        """Of the served model, or of another that it needs."""
        self.name, self.config = other_name or config.model, config
        revision, self.chat_template = (None, None) if other_name else (config.revision, config.chat_template)
        self._is_local = Path(self.name).expanduser().is_dir()
        if self._is_local and revision:
            raise ConfigError(f"revision is for Hub models, and {self.name} is a folder")
        local = Path(self.name).expanduser().resolve()
        self.folder = local if self._is_local else download("model", self.name, _SMALL_FILES, revision)
        if self.chat_template and "{" not in self.chat_template:
            with self.reading("chat_template"):
                self.chat_template = Path(self.chat_template).expanduser().read_text("utf-8-sig")

    def snapshot(self) -> HubSnapshot | None:
        """For the workers' nodes. A snapshot's folder is named after its commit."""
        if self._is_local:
            return None
        return HubSnapshot(self.name, self.folder.name, constants.ENDPOINT, constants.HF_HUB_OFFLINE, get_token())

    def fetch_weights(self) -> None:
        if not self._is_local:
            download("model", self.name, [*_SMALL_FILES, *WEIGHT_FILES], revision=self.folder.name)

    def fetch_file(self, name: str) -> Path:
        """A small one from a subfolder."""
        return (
            self.folder / name if self._is_local else Path(hf_hub_download(self.name, name, revision=self.folder.name))
        )

    @contextmanager
    def reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            raise ConfigError(f"{self.name}: {error}") from error
        except Exception as error:  # transformers has no error type of its own for a bad file
            raise ConfigError(f"cannot read {what} for {self.name}: {error}") from error


def download(kind: str, name: str, patterns: list[str], revision: str | None = None) -> Path:
    """The first pattern is a file's name. Its commit is the one fetched: a mirror's index may be ahead of its files."""

    def fetch() -> Path:
        commit = Path(hf_hub_download(name, patterns[0], revision=revision)).parent.name
        return Path(snapshot_download(name, revision=commit, allow_patterns=patterns, ignore_patterns="*/*"))

    # On a thread that an interrupt leaves behind: the Hub's library would finish the file first.
    pool = ThreadPoolExecutor(1, thread_name_prefix="download")
    try:
        return pool.submit(fetch).result()
    except Exception as error:  # the Hub's errors, and those of its HTTP library, have no common base
        cause = " ".join(str(error).split())[:400]
        raise ConfigError(f"the {kind} {name!r} is no folder, and the Hub did not give it: {cause}") from error
    finally:
        pool.shutdown(wait=False)
