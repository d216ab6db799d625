"""ModelConfig: a model's config as plain data, which notes the keys that are read from it.

A key that changes the arithmetic and that nothing has read would give wrong answers in silence.
`models/resolve.py` uses the notes to refuse such a config, or to send it to the fallback.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

from baton.errors import ConfigError

T = TypeVar("T")


class UnsupportedModelError(ConfigError):
    """A model that one implementation would run wrongly. Another may be able to run it."""


class MissingKeyError(UnsupportedModelError, AttributeError):
    """A key that the config lacks. As an AttributeError, it lets `getattr` give a default."""


class ModelConfig:
    """The keys of config.json, with the defaults that transformers fills in, as attributes."""

    def __init__(self, values: Mapping[str, Any], read_keys: set[str] | None = None) -> None:
        self.values = values
        self.read_keys = set() if read_keys is None else read_keys

    def __getattr__(self, key: str) -> Any:
        if key not in self.values:
            raise MissingKeyError(f"the config has no {key}")
        return self.get(key)

    def get(self, key: str, default: Any = None) -> Any:
        """Returns a key's value, or `default` if the key is missing or null."""
        self.read_keys.add(key)
        value = self.values.get(key)
        return default if value is None else value

    def section(self, key: str) -> "ModelConfig":
        """Returns a nested config, such as `text_config`. Its keys are noted here too."""
        return ModelConfig(getattr(self, key), self.read_keys)

    def text_section(self) -> "ModelConfig":
        """Returns a multimodal model's `text_config`, or else this config itself."""
        return self.section("text_config") if "text_config" in self.values else self

    def require(self, key: str, *supported: object) -> None:
        """Raises UnsupportedModelError if the key is set to any but the `supported` values."""
        value = self.get(key)
        if value is not None and value not in supported:
            known = f"; Baton runs {', '.join(map(str, supported))}" if supported else ""
            raise UnsupportedModelError(f"{key} {value} is not supported{known}")

    def look_up(self, key: str, table: Mapping[Any, T]) -> T:
        """Returns the table's entry for the key's value, or raises UnsupportedModelError."""
        self.require(key, *table)
        return table[getattr(self, key)]
