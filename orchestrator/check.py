"""`baton check`: validates a cluster file without starting the cluster."""

import json
from dataclasses import asdict

from baton import load_config
from baton.credentials import require_usable_key


def check_cluster_file(path: str) -> None:
    """Prints the resolved settings, or raises ConfigError."""
    config = load_config(path)
    if config.api_key:
        require_usable_key(config.api_key, "api_key")
    settings = asdict(config) | {"api_key": config.api_key and "(hidden)"}
    print(json.dumps(settings, indent=2, default=str))
