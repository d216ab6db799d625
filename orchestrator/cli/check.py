"""`baton check`: validates a cluster file and its model, and starts nothing."""

import json
import sys
from dataclasses import asdict

from baton import ClusterConfig, load_config
from orchestrator.cli.clusters import model_override
from orchestrator.cli.flags import Subparsers
from orchestrator.frontends.access import check_access_settings


def add_commands(subparsers: Subparsers) -> None:
    summary = "validate a cluster YAML and print its resolved settings"
    parser = subparsers.add_parser("check", help=summary)
    parser.set_defaults(run=lambda arguments: check_cluster_file(arguments.file, arguments.model))
    parser.add_argument("file", metavar="FILE")
    parser.add_argument(
        "--model", metavar="M", help="a Hugging Face name or a folder, in place of the file's"
    )


def check_cluster_file(path: str, model: str | None = None) -> None:
    """Prints the file's resolved settings, or raises ConfigError if they could not be served."""
    config = load_config(path, model_override(model))
    check_access_settings(config)
    _check_model(config)
    settings = asdict(config) | {"api_key": config.api_key and "(hidden)"}
    print(json.dumps(settings, indent=2, default=str))


def _check_model(config: ClusterConfig) -> None:
    """Checks the model's files against the settings, without downloading its weights.

    Files that are out of reach pass with a notice, since the cluster's machines may have them.
    """
    # The other commands should not wait for the Hub's library.
    from orchestrator.hub.model_source import ModelSource, UnreachableError, require_hub_or_cache

    try:
        require_hub_or_cache(config.model, config.revision)
        source = ModelSource(config)
    except UnreachableError as error:
        print(f"The model was not checked: {error}", file=sys.stderr)
        return

    from orchestrator.model.check import read_servable_model  # this imports torch

    try:
        model = read_servable_model(source)
    except UnreachableError as error:
        print(f"The model was checked only in part: {error}", file=sys.stderr)
        return
    for checkpoint in (source, *model.draft_sources.values()):
        if checkpoint.needs_download and config.load_format != "dummy":
            print(
                f"The tensors of {checkpoint.name} were not checked: "
                "its weights are not downloaded",
                file=sys.stderr,
            )
