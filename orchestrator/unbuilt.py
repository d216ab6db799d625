"""Settings that a cluster YAML may hold, but that no cluster can run yet."""

from baton.config import ClusterConfig
from baton.errors import ConfigError


def unbuilt_settings(config: ClusterConfig) -> list[str]:
    found = [
        f"{role.section_key}.kv_cache_config.dtype: {worker.kv_cache_config.dtype}"
        for _, role, worker in config.workers()
        if worker.kv_cache_config.dtype != "auto"
    ]
    return list(dict.fromkeys(found))


def require_built(config: ClusterConfig) -> None:
    if unbuilt := unbuilt_settings(config):
        raise ConfigError(f"not built yet: {', '.join(unbuilt)}")
