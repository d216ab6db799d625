"""Settings that a cluster YAML may hold, but that no cluster can run yet."""

from baton.config import ClusterConfig, Role
from baton.errors import ConfigError
from orchestrator.requests.routing import ROUTERS


def unbuilt_settings(config: ClusterConfig) -> list[str]:
    found = []
    for role in Role:
        section = config.section(role)
        for worker in section.instances:
            asked = {
                f"tensor_parallel_size: {worker.tensor_parallel_size}": worker.tensor_parallel_size > 1,
                f"pipeline_parallel_size: {worker.pipeline_parallel_size}": worker.pipeline_parallel_size > 1,
                "speculative_config": bool(worker.speculative_config),
                "kv_cache_config.host_cache_size": worker.kv_cache_config.host_cache_size > 0,
                f"kv_cache_config.dtype: {worker.kv_cache_config.dtype}": worker.kv_cache_config.dtype != "auto",
                f"router.type: {section.router.type}": section.router.type not in ROUTERS,
            }
            found += [f"{role.section_key}.{setting}" for setting, is_asked in asked.items() if is_asked]
    if config.conditional_disagg_config.max_local_prefill_length:
        found.append("conditional_disagg_config.max_local_prefill_length")
    return list(dict.fromkeys(found))


def require_built(config: ClusterConfig) -> None:
    if unbuilt := unbuilt_settings(config):
        raise ConfigError(f"not built yet: {', '.join(unbuilt)}")
