"""Says which model answers a batch, so that one output never holds the answers of two."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from baton.adapter import read_files
from baton.config import ClusterConfig


@dataclass(frozen=True)
class ServedModel:
    """A cluster's model and adapters. See orchestrator/hub/fingerprints.py; a fingerprint that is not known is empty."""

    names: tuple[str, ...]  # replies give the first
    fingerprint: str
    adapters: Mapping[str, str]  # each one's fingerprint, by name

    @classmethod
    def from_status(cls, status: Mapping[str, Any]) -> Self:
        adapters = dict.fromkeys(status["adapters"], "") | dict(
            status.get("adapter_fingerprints", {})
        )
        return cls((status["model"],), status.get("model_fingerprint", ""), adapters)

    @classmethod
    def from_config(cls, config: ClusterConfig) -> Self:
        """What a cluster with these settings would serve. It downloads none of the model's weights."""
        # A run with --server should not wait for the Hub's library.
        from orchestrator.hub.fingerprints import adapter_fingerprint, model_fingerprint
        from orchestrator.hub.model_source import ModelSource, folder_of

        fingerprint = model_fingerprint(ModelSource(config))
        adapters = {
            name: adapter_fingerprint(*read_files(folder_of(place)))
            for name, place in config.adapters.items()
        }
        return cls((*config.served_names, config.model), fingerprint, adapters)

    def fingerprints_for(self, name: str | None) -> list[str]:
        """What a row stores if its reply has this `model`: the model's fingerprint, then the adapter's if any."""
        if not self.fingerprint:
            return []
        adapter = self.adapters.get(name or "")
        return [self.fingerprint, adapter] if adapter else [self.fingerprint]

    def difference_from(self, name: str | None, fingerprints: list[str]) -> str | None:
        """How what gave an earlier reply differs from this, or None if it is the same as far as can be told.

        Fingerprints decide if both sides have them, and otherwise names do.
        """
        can_compare = bool(fingerprints and self.fingerprint)
        current = self.fingerprints_for(name)[: len(fingerprints)]  # the row may lack its adapter's
        if can_compare and fingerprints == current:
            return None
        if name is not None and not self._serves(name):
            return f"the model {name!r}, and this run has {self.names[0]!r}"
        if not can_compare:
            return None
        if fingerprints[0] == self.fingerprint:
            return f"the adapter {name!r} with other files than it has now"
        return (
            f"another checkpoint or revision than {self.names[0]!r} is now, "
            "or with another chat_template, dtype or other setting that changes answers"
        )

    def _serves(self, name: str) -> bool:
        if name in self.names or name in self.adapters:
            return True
        # `./model/` is `model`
        return any(Path(name).absolute() == Path(each).absolute() for each in self.names)
