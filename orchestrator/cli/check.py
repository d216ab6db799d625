"""`baton check`: validates a cluster file and its model without starting the cluster."""

import json
import sys
from dataclasses import asdict

from baton import ClusterConfig, load_config
from orchestrator.frontends.access import check_access_settings


def check_cluster_file(path: str, model: str | None = None) -> None:
    """Prints the resolved settings, or raises ConfigError."""
    config = load_config(path, {} if model is None else {"model": model})
    check_access_settings(config)
    _check_model(config)
    settings = asdict(config) | {"api_key": config.api_key and "(hidden)"}
    print(json.dumps(settings, indent=2, default=str))


def _check_model(config: ClusterConfig) -> None:
    """Files that are out of reach pass with a note, since the cluster's machines may have them."""
    # Imported here, because the other commands should wait neither for the Hub's library nor for torch.
    from orchestrator.hub.model_source import ModelSource, UnreachableError, require_hub_or_cache

    try:
        require_hub_or_cache(config.model, config.revision)
        source = ModelSource(config)
    except UnreachableError as error:
        print(f"The model was not checked: {error}", file=sys.stderr)
        return

    from orchestrator.model.check import read_servable_model

    try:
        model = read_servable_model(source)
    except UnreachableError as error:
        print(f"The model was checked only in part: {error}", file=sys.stderr)
        return
    for each in (source, *model.draft_sources.values()):
        if each.needs_download and config.load_format != "dummy":
            print(
                f"The tensors of {each.name} were not checked: its weights are not downloaded",
                file=sys.stderr,
            )
