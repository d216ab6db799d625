"""An engine and requests for each kind of model and for draft trees, to compare two back ends."""

from dataclasses import replace
from unittest import mock

import numpy as np

from baton import OutputConfig
from baton.config import KvCacheConfig, SpeculativeConfig
from baton.messages import (
    MultiModalItem,
    PoolingParams,
    PromptScores,
    SamplingParams,
    TokenizedRequest,
)
from benchmarks.model_specs import change_spec
from model_engine.checkpoint.files import random_weights
from model_engine.config.engine_settings import DraftFiles, EngineSettings
from model_engine.config.head_specs import EagleSpec, with_draft_head_caches
from model_engine.config.vision_spec import VisionSpec
from model_engine.engine import LoadedModel
from model_engine.pooling_engine import LoadedPoolingModel
from tests.support.overlap import collect_events
from tests.support.pipeline import TINY_SPEC

_ONE_LAYER = change_spec(TINY_SPEC, num_layers=1, vocab_size=5)
_LOGITS = OutputConfig(generation_logits=True)
_WHISPER_STACK = {"attention_heads": 2, "layers": 1, "ffn_dim": 32}
_NUMBERS = np.random.default_rng(0).standard_normal(6 * 64, np.float32).tobytes()


def _encoder_spec(family, **shape):
    # The import takes seconds, and most processes on the stand-in GPU never need it.
    from transformers import AutoConfig

    from model_engine.models.resolve import build_model_spec

    return build_model_spec(AutoConfig.for_model(family, vocab_size=50, **shape))


def _encoder_requests(kind, data, length):
    mm_item = MultiModalItem(kind, data, b"digest", ((0, length),))
    return [
        TokenizedRequest(
            [0] * length + [3],
            3,
            output_config=_LOGITS,
            mm_items=(mm_item,),
            num_encoder_tokens=length,
        )
    ]


def _bert():
    shape = {
        "hidden_size": 64,
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
        "intermediate_size": 32,
    }
    tokenized = TokenizedRequest(
        [4, 5, 6], 1, output_config=OutputConfig(encoder_output=True), pooling=PoolingParams("none")
    )
    return {"spec": _encoder_spec("bert", **shape)}, [
        tokenized,
        replace(tokenized, prompt_token_ids=[7]),
    ]


def _t5():
    spec = _encoder_spec("t5", d_model=64, d_kv=16, num_heads=2, d_ff=32, num_layers=1)
    return {"spec": spec}, _encoder_requests("tokens", np.arange(6, dtype=np.int32).tobytes(), 6)


def _whisper():
    shape = {
        f"{stack}_{name}": size
        for stack in ("encoder", "decoder")
        for name, size in _WHISPER_STACK.items()
    }
    spec = _encoder_spec(
        "whisper", d_model=64, num_mel_bins=32, max_source_positions=6, pad_token_id=0, **shape
    )
    return {"spec": spec}, _encoder_requests("features", _NUMBERS, 6)


def _m_rope():
    vision = VisionSpec(model_type="qwen2_vl", image_token_id=0, config={}, processor=None)
    rope = {"rope_type": "default", "rope_theta": 10000, "mrope_section": (2, 3, 3)}
    image = MultiModalItem("rows", _NUMBERS, b"digest", ((1, 7),), grid=(2, 3))
    spec = change_spec(
        _ONE_LAYER, model_type="qwen2_vl", config={"rope_parameters": rope}, vision=vision
    )
    return {"spec": spec, "preload_encoder": False}, [
        TokenizedRequest([1] + [0] * 6 + [2], 3, output_config=_LOGITS, mm_items=(image,))
    ]


def _eagle():
    heads = EagleSpec(_ONE_LAYER, has_bias=True)
    sizes = {"max_draft_len": 6, "max_depth": 2, "max_branches": 4}
    config = SpeculativeConfig(
        decoding_type="Eagle", speculative_model="random", adaptive=False, **sizes
    )
    settings = {
        "spec": with_draft_head_caches(_ONE_LAYER, [heads]),
        "speculative_config": config,
        "draft": DraftFiles(heads, None),
    }
    return settings, [
        TokenizedRequest([1, 2, 3], 12, SamplingParams(temperature=1), output_config=_LOGITS)
    ]


KINDS = {"bert": _bert, "t5": _t5, "whisper": _whisper, "m-rope": _m_rope, "eagle": _eagle}


def run_kind(kind, device="cpu"):
    """Returns all the outputs' logits or embeddings, and the number of accepted draft tokens."""
    settings, requests = KINDS[kind]()
    plain = {
        "checkpoint": None,
        "dtype": "float32",
        "deterministic": True,
        "threads": 1,
        "max_batch_size": 8,
    }
    settings = EngineSettings(
        device=device, max_num_tokens=16, kv_cache_config=KvCacheConfig(), **plain, **settings
    )
    with mock.patch(
        "model_engine.engine.random_weights",
        lambda name, shape, device: random_weights(name, shape),
    ):
        model = (LoadedPoolingModel if kind == "bert" else LoadedModel)(settings)
    model_runner = model.build_runner(80)
    runner = model.build_leader_runner(model_runner, model_runner.kv)
    scheduler = model.build_scheduler(80)
    # With overlap scheduling a GPU decodes one more token before its first draft, which would
    # change how many draft tokens are accepted.
    overlaps = not settings.speculative_config
    events = [
        event
        for events in collect_events((scheduler, runner), requests, overlaps)
        for event in events
    ]
    parts = [
        event.embeddings.data if isinstance(event, PromptScores) else event.logits or b""
        for event in events
    ]
    return np.frombuffer(b"".join(parts), np.float32), scheduler.speculator.num_accepted


def check_same_as_the_cpus(actual, expected):
    np.testing.assert_allclose(actual[0], expected[0], atol=2e-3)
    assert len(expected[0]) > 0
    assert actual[1] == expected[1]
