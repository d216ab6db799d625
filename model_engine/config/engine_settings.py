"""The settings that a rank builds its model, KV cache and scheduler from."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from baton.config import DebugConfig, KvCacheConfig, SchedulerConfig, SpeculativeConfig
from model_engine.config.head_specs import HeadSpec
from model_engine.config.model_spec import ModelSpec
from model_engine.kernels.interface import CoreShare
from model_engine.structured_outputs.grammar import Vocabulary


class DraftFiles(NamedTuple):
    """A draft model, or Medusa or EAGLE heads: the spec, and the folder of its weights."""

    spec: ModelSpec | HeadSpec
    checkpoint: Path | None


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    """Everything that an engine is built from. vLLM's counterpart is VllmConfig.

    The orchestrator's `build_worker_settings` fills it in from the cluster's config.
    """

    spec: ModelSpec
    checkpoint: Path | None  # None for random weights
    device: str
    dtype: str
    deterministic: bool
    threads: int  # a CPU rank's own, without those on borrowed cores
    core_share: CoreShare | None = None  # None if the rank neither lends nor borrows cores
    may_use_dot_products: bool = True  # a CPU's instructions for bfloat16 and int8
    max_batch_size: int
    max_num_tokens: int
    kv_cache_config: KvCacheConfig
    scheduler_config: SchedulerConfig = field(default_factory=SchedulerConfig)
    vocabulary: Vocabulary | None = None  # structured outputs need it
    logits_post_processors: dict[str, str] = field(default_factory=dict)
    batched_logits_post_processors: dict[str, str] = field(default_factory=dict)
    speculative_config: SpeculativeConfig | None = None
    draft: DraftFiles | None = None
    max_loras: int = 0
    max_lora_rank: int = 0
    # If this is false, a vision encoder or other encoder is loaded when it is first needed.
    preload_encoder: bool = True
    debug_config: DebugConfig | None = None
    gpu_weights_percent: float = 1.0  # the share of the layers' weights that stays on the device

    def forward_only(self) -> "EngineSettings":
        """Returns the settings for a model that only runs forward passes, as a follower's does.

        They have no grammars, logits post-processors or draft model, and preload no encoder.
        """
        return replace(
            self,
            vocabulary=None,
            logits_post_processors={},
            batched_logits_post_processors={},
            draft=None,
            preload_encoder=False,
        )

    def for_draft_model(self, spec: ModelSpec, checkpoint: Path | None) -> "EngineSettings":
        """Returns the settings for this engine's draft model."""
        settings = self.forward_only()
        return replace(
            settings,
            spec=spec,
            checkpoint=checkpoint,
            max_loras=0,
            debug_config=None,
            gpu_weights_percent=1.0,
        )
