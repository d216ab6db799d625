"""Compiles the CPU kernels that most tests need, into the cache that all processes share.

Otherwise the workers of the first clusters, and each test process, compile them at the same time.
Run it as `python -m tests.support.compile_kernels`. It needs none of the test tools.
"""

from baton.config import KvCacheConfig
from model_engine.config.engine_settings import EngineSettings
from model_engine.engine import LoadedModel
from tests.support.pipeline import TINY_SPEC

if __name__ == "__main__":
    for dtype in ("bfloat16", "float32"):
        settings = EngineSettings(
            spec=TINY_SPEC,
            checkpoint=None,
            device="cpu",
            dtype=dtype,
            deterministic=True,
            threads=1,
            max_batch_size=1,
            max_num_tokens=16,
            kv_cache_config=KvCacheConfig(),
            max_loras=1,
            max_lora_rank=8,
        )
        LoadedModel(settings).build_runner(num_blocks=4)  # its warm-up compiles them
