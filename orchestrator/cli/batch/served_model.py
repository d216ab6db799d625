"""Identifies the model that serves a batch, so that one output never mixes two models' rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from baton.adapter import read_adapter_files
from baton.config import ClusterConfig


@dataclass(frozen=True)
class ServedModel:
    """The names and fingerprints of a cluster's model and adapters.

    orchestrator/hub/fingerprints.py computes the fingerprints. One that is not known is empty.
    """

    names: tuple[str, ...]  # responses give the first
    fingerprint: str
    adapters: Mapping[str, str]  # each one's fingerprint, by name

    @classmethod
    def from_status(cls, status: Mapping[str, Any]) -> Self:
        """Reads what a running cluster serves from the body of `GET /v1/cluster`."""
        adapters = dict.fromkeys(status["adapters"], "")
        adapters.update(status.get("adapter_fingerprints", {}))
        return cls((status["model"],), status.get("model_fingerprint", ""), adapters)

    @classmethod
    def from_config(cls, config: ClusterConfig) -> Self:
        """Works out what a cluster would serve, without downloading the model's weights."""
        # A run with --server should not wait for the Hub's library, or for torch.
        from orchestrator.hub.fingerprints import adapter_fingerprint, model_fingerprint
        from orchestrator.hub.model_source import ModelSource, find_adapter_folder
        from orchestrator.model.files import read_spec
        from orchestrator.model.fit import describe_arithmetic, fit_spec_to_config

        model_source = ModelSource(config)
        spec = fit_spec_to_config(config, read_spec(model_source, config.model_impl))
        fingerprint = model_fingerprint(model_source, describe_arithmetic(spec))
        adapters = {
            name: adapter_fingerprint(*read_adapter_files(find_adapter_folder(source)))
            for name, source in config.adapters.items()
        }
        return cls((*config.served_names, config.model), fingerprint, adapters)

    def fingerprints_for(self, name: str | None) -> list[str]:
        """Returns the fingerprints that a row stores if its response's `model` is `name`.

        The model's comes first, and then the adapter's if `name` is an adapter.
        """
        if not self.fingerprint:
            return []
        adapter = self.adapters.get(name or "")
        return [self.fingerprint, adapter] if adapter else [self.fingerprint]

    def describe_mismatch(self, name: str | None, fingerprints: list[str]) -> str | None:
        """Describes the model behind an earlier response, or returns None if it may be this one.

        `name` and `fingerprints` are the response's. Fingerprints decide if both sides have them,
        and otherwise names do.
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
        # A folder has several spellings: `./model/` is `model`.
        return any(Path(name).absolute() == Path(served).absolute() for served in self.names)
