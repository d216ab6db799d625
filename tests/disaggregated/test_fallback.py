"""The fallback's refusals, its start-up test, and the features that work through it.

LongRoPE is here too, since its factors are chosen in one way for it and for a family's own file.
"""

import logging
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from transformers.models.llama import modeling_llama

from baton import PromptTable, Request, SamplingConfig, load_config
from baton.config import SpeculativeConfig
from baton.errors import ConfigError
from model_engine.kernels.reference import ReferenceKernels
from model_engine.models.resolve import build_model_spec
from orchestrator.cli.batch.served_model import ServedModel
from orchestrator.hub.model_source import ModelSource
from orchestrator.model.check import read_servable_model
from orchestrator.service.builder import log_serving_summary, require_promised_determinism
from tests.support.checkpoints import edit_tensors
from tests.support.conformance import TOLERANCE, TinyDecoder, generate, make_requests, max_error
from tests.support.encoder_models import serving
from tests.support.engine_harness import CPU, load_decoder, read_spec
from tests.support.pipeline import Pipeline, layout, varied_requests, worker
from tests.support.tiny_configs import make_tiny_config

pytestmark = pytest.mark.slow


def save(folder, model_type, **keys):
    model = TinyDecoder(folder, make_tiny_config(model_type, **keys))
    model.folder = folder
    return model


def load_by_the_fallback(folder):
    return load_decoder(folder, torch.float32, spec=read_spec(folder, "transformers"))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save(tmp_path_factory.mktemp("llama"), "llama", num_hidden_layers=2)


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [
        ("mamba", "takes no attention back end"),
        ("qwen3_next", "linear_attention layers"),
        ("llama4_text", "chunked_attention layers"),
        ("gpt_oss", "its attention takes s_aux"),
        ("doge", "mask is neither causal nor a sliding window"),
        ("paligemma", "its attention is not causal"),
        ("distilbert", "does not have it as a causal language model"),
    ],
)
def test_the_trace_refuses_with_the_reason(model_type, reason):
    with pytest.raises(ConfigError, match=reason):
        build_model_spec(make_tiny_config(model_type), "transformers")


def test_a_model_that_counts_positions_itself_is_refused_as_it_loads(tmp_path):
    save(tmp_path, "roberta")
    with pytest.raises(ConfigError, match="differ from transformers' own"):
        load_by_the_fallback(tmp_path)


def _patch_layer(monkeypatch, change):
    """Applies `change(hidden_states, options)` before each of transformers' Llama layers."""
    forward = modeling_llama.LlamaDecoderLayer.forward

    def changed(self, hidden_states, **options):
        return forward(self, change(hidden_states, options), **options)

    monkeypatch.setattr(modeling_llama.LlamaDecoderLayer, "forward", changed)


def _scale_by_cache_length(x, options):
    cache = options.get("cache")
    return x * 2 if cache is not None and cache.get_seq_length() > 100 else x


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda x, _: x.cumsum(1), "passes something else between tokens"),
        (
            lambda x, options: x * 2 if options["position_ids"].max() > 100 else x,
            "depend on the other tokens",
        ),
        (_scale_by_cache_length, "from the length of transformers' cache"),
    ],
)
def test_the_self_check_finds_what_the_trace_cannot(llama, monkeypatch, change, reason):
    _patch_layer(monkeypatch, change)
    with pytest.raises(ConfigError, match=reason):
        load_by_the_fallback(llama.folder)


@pytest.mark.parametrize(
    ("noise", "promise"), [(0, "is the same, bit for bit"), (1e-6, "can vary")]
)
def test_start_up_says_what_runs_and_what_its_test_has_shown(
    llama, monkeypatch, caplog, noise, promise
):
    _patch_layer(monkeypatch, lambda x, _: x + noise * (len(x) == 1))
    with serving(llama.folder, mixed=[worker()], model_impl="transformers") as mixed:
        infos = [mixed.dispatcher.workers["mixed-0"].info]
    with caplog.at_level(logging.INFO, "baton"):
        log_serving_summary(mixed.settings, infos, SimpleNamespace(max_seq_len=256))
    assert "runs as transformers' LlamaForCausalLM, because model_impl is" in caplog.text
    assert f"an answer {promise}" in caplog.text
    require_promised_determinism(load_config({}), infos)
    if noise:
        with pytest.raises(ConfigError, match="leave out deterministic"):
            require_promised_determinism(load_config({"deterministic": True}), infos)


@pytest.mark.parametrize(
    ("tensors", "named"),
    [
        ({"model.norm.weight": None}, r"no tensor model\.norm\.weight"),
        ({"model.norm.weight": torch.ones(3)}, r"shape \(3,\), but config.json implies \(64,\)"),
        ({"model.norm.bias": torch.ones(64)}, r"model\.norm\.bias, for which"),
    ],
)
def test_a_missing_misshapen_or_surplus_tensor_is_refused(tmp_path, tensors, named):
    save(tmp_path, "llama", num_hidden_layers=1)
    edit_tensors(tmp_path, tensors)
    with pytest.raises(ConfigError, match=named):
        load_by_the_fallback(tmp_path)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_self_check_tells_16_bit_rounding_from_a_fault(tmp_path, monkeypatch, dtype):
    """As in GPT-2, all logits share a large offset. As in Pythia, scores overflow float16."""
    weights = save(tmp_path, "llama", num_hidden_layers=1, attention_bias=True).oracle.state_dict()
    attention = "model.layers.0.self_attn"
    biases = {
        f"{attention}.{name}_proj.bias": weights[f"{attention}.{name}_proj.bias"] for name in "qk"
    }
    for bias in biases.values():
        bias[7::16] = 300
    edit_tensors(tmp_path, biases | {"lm_head.weight": weights["lm_head.weight"] + 8})
    load = partial(
        load_decoder,
        tmp_path,
        dtype,
        ReferenceKernels(dtype, CPU),
        read_spec(tmp_path, "transformers"),
    )
    assert not load().is_batch_invariant
    _patch_layer(monkeypatch, lambda x, _: x.cumsum(1))
    with pytest.raises(ConfigError, match="differ from transformers' own"):
        load()


def test_a_batch_knows_the_fingerprint_that_its_cluster_will_have(llama):
    fingerprints = set()
    for model_impl in ("baton", "transformers"):
        config = load_config({"model": str(llama.folder), "model_impl": model_impl})
        fingerprint = read_servable_model(ModelSource(config)).fingerprint
        assert ServedModel.from_config(config).fingerprint == fingerprint
        fingerprints.add(fingerprint)
    assert len(fingerprints) == 2


def test_no_code_in_the_models_folder_is_run(tmp_path):
    auto_map = {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}
    model = save(tmp_path, "gpt2", auto_map=auto_map, n_layer=1)
    (tmp_path / "custom_generate").mkdir()
    for name in ("mine.py", "custom_generate/generate.py"):
        (tmp_path / name).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with serving(tmp_path, mixed=[worker()]) as mixed:
        assert max_error(model, generate(mixed, model.requests)) < TOLERANCE
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"pipeline_parallel_size": 2}, "leave out pipeline_parallel_size"),
        ({"lora_config": {"max_loras": 1}}, "LoRA needs a model with a file of its own"),
        ({"debug_config": {"debug_tensor_names": ["layers.0"]}}, "the model has token_ids"),
    ],
)
def test_a_setting_that_needs_a_file_is_refused(llama, settings, named):
    config = load_config({"model": str(llama.folder), "model_impl": "transformers"} | settings)
    with pytest.raises(ConfigError, match=named):
        read_servable_model(ModelSource(config))


def test_features_give_what_they_do_by_the_familys_own_file(llama):
    """These are int8, a narrower window, draft trees, beams, virtual tokens and position IDs."""
    rows = torch.randn(2, 64, generator=torch.Generator().manual_seed(0))
    greedy = Request(
        input_token_ids=[7, 8, 9] * 9, max_tokens=12, sampling=SamplingConfig(temperature=0)
    )
    requests = [
        greedy,
        replace(greedy, sampling=SamplingConfig(beam_width=2)),
        replace(
            greedy,
            input_token_ids=[300, 301, 5],
            prompt_table=PromptTable(width=64, data=rows.numpy().tobytes()),
        ),
        replace(greedy, input_token_ids=[4, 5, 6], position_ids=[0, 9, 30]),
    ]
    drafting = worker(
        speculative_config=SpeculativeConfig(decoding_type="Lookahead", adaptive=False)
    )
    drafting = replace(
        drafting, kv_cache_config=replace(drafting.kv_cache_config, max_attention_window=[10])
    )
    outputs = []
    for model_impl in ("baton", "transformers"):
        with serving(
            llama.folder, mixed=[drafting], model_impl=model_impl, quantization="int8"
        ) as mixed:
            outputs.append(
                [response.result.output_token_ids for [response] in mixed.serve(requests)]
            )
    assert outputs[0] == outputs[1]


def test_layers_of_unlike_shapes_come_back_from_the_host_tier_on_dummy_weights():
    config = make_tiny_config("gemma4_text", sliding_window=256, num_kv_shared_layers=0)
    spec = build_model_spec(config, "transformers")
    assert [layer.head_dim for layer in spec.cache.layers] == [16, 32, 16, 32]
    assert spec.cache.windows == (None,)
    requests = varied_requests(0, [60] * 4, spec.vocab_size, max_tokens=3)
    small = worker(pool_tokens=96, host_bytes=1 << 20)
    with Pipeline(layout(mixed=[small]), spec=spec) as mixed:
        first = mixed.run(requests)
        computed = mixed.stats("mixed-0").prefill_tokens
        assert mixed.run(requests) == first
        assert mixed.stats("mixed-0").prefill_tokens - computed == 4 * (60 % 16)


@pytest.mark.parametrize(
    ("model_type", "model_impl"), [("phi3", "baton"), ("phi3", "transformers"), ("phimoe", "auto")]
)
def test_longrope_has_its_short_factors_unless_max_seq_len_needs_the_long_ones(
    tmp_path, model_type, model_impl
):
    rope = {
        "rope_type": "longrope",
        "rope_theta": 100.0,
        "original_max_position_embeddings": 40,
        "short_factor": [1 + index / 8 for index in range(8)],
        "long_factor": [2.0 + index for index in range(8)],
    }
    if model_type == "phimoe":  # transformers changes only this model's amplitude with the length
        rope |= {"short_mscale": 1.1, "long_mscale": 1.3}
    model = save(
        tmp_path,
        model_type,
        num_hidden_layers=1,
        rope_parameters=rope,
        original_max_position_embeddings=40,
    )
    with serving(tmp_path, mixed=[worker()], model_impl=model_impl) as mixed:
        assert mixed.settings[0].max_seq_len == 40
        model.requests = make_requests([list(range(5, 30))])
        assert max_error(model, generate(mixed, model.requests)) < TOLERANCE
    with serving(tmp_path, mixed=[worker(max_seq_len=41 + 60)], model_impl=model_impl) as mixed:
        model.requests = make_requests([list(range(5, 65))])
        assert max_error(model, generate(mixed, model.requests)) < TOLERANCE
