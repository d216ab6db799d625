"""Settings that a cluster YAML may hold, but that no cluster can run yet."""

from baton.config import ClusterConfig, Role
from baton.errors import ConfigError


def unbuilt_settings(config: ClusterConfig) -> list[str]:
    found = []
    for role in Role:
        for worker in config.section(role).instances:
            asked = {
                "speculative_config": bool(worker.speculative_config),
                f"kv_cache_config.dtype: {worker.kv_cache_config.dtype}": worker.kv_cache_config.dtype != "auto",
            }
            found += [f"{role.section_key}.{setting}" for setting, is_asked in asked.items() if is_asked]
    return list(dict.fromkeys(found))


def require_built(config: ClusterConfig) -> None:
    if unbuilt := unbuilt_settings(config):
        raise ConfigError(f"not built yet: {', '.join(unbuilt)}")
