"""What is particular to one family's checkpoint or layers, in combination with other features."""

import json
import re
import sys
from dataclasses import replace
from types import ModuleType

import pytest
import safetensors.torch

from baton.config import SpeculativeConfig
from benchmarks.model_specs import change_spec
from benchmarks.random_lora import random_lora, save_lora_files
from model_engine.config.engine_settings import DraftFiles
from model_engine.config.head_specs import EagleSpec, with_draft_head_caches
from model_engine.models.registry import FAMILIES
from tests.support.checkpoints import edit_tensors
from tests.support.conformance import TOLERANCE, TinyDecoder, generate, max_error
from tests.support.encoder_models import serving
from tests.support.engine_harness import read_spec
from tests.support.paths import ROOT
from tests.support.pipeline import TINY_SPEC, Pipeline, layout, varied_requests, worker
from tests.support.serving import Serving
from tests.support.tiny_configs import make_tiny_config

pytestmark = pytest.mark.slow


def test_olmo_2_normalises_keys_that_several_ranks_share(tmp_path):
    model = TinyDecoder(tmp_path, make_tiny_config("olmo2", num_hidden_layers=1))
    with serving(tmp_path, mixed=[worker(tensor_parallel_size=4)]) as mixed:
        assert max_error(model, generate(mixed, model.requests)) < TOLERANCE


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_gemma_3_loads_under_its_released_names_and_its_newer_ones(tmp_path, prefix):
    model = TinyDecoder(tmp_path, make_tiny_config("gemma3"))
    stored = safetensors.torch.load_file(tmp_path / "model.safetensors")
    pattern = r"^(language_model\.model|model\.language_model)\."
    renamed = {re.sub(pattern, prefix, name): tensor for name, tensor in stored.items()}
    assert f"{prefix}embed_tokens.weight" in renamed
    edit_tensors(tmp_path, dict.fromkeys(stored) | renamed)
    with serving(tmp_path, mixed=[worker()], model_impl="baton") as mixed:
        assert max_error(model, generate(mixed, model.requests)) < TOLERANCE


@pytest.mark.parametrize(
    ("model_type", "saved_prefix"), [("phi3", "model."), ("gemma3", "language_model.model.")]
)
def test_lora_of_fused_projections_and_under_older_names(tmp_path, model_type, saved_prefix):
    folder = tmp_path / "model"
    model = TinyDecoder(folder, make_tiny_config(model_type))
    config, weights = random_lora(read_spec(folder), rank=4, seed=0)
    tensors = safetensors.torch.load(weights)
    for name, lora_a in tensors.items():
        if match := re.fullmatch(r"base_model\.model\.(.*)\.lora_A\.weight", name):
            delta = tensors[name.replace("lora_A", "lora_B")].float() @ lora_a.float()
            model.oracle.get_submodule(match[1]).weight += delta / 4
    saved = {
        f"base_model.model.{saved_prefix}layers.{name.partition('.layers.')[2]}": tensor
        for name, tensor in tensors.items()
    }
    adapter = save_lora_files(tmp_path / "adapter", config, safetensors.torch.save(saved))
    requests = [replace(request, adapter="tuned") for request in model.requests]
    workers = [worker(tensor_parallel_size=2)]
    with Serving(folder, mixed=workers, adapters={"tuned": str(adapter)}) as mixed:
        assert max_error(model, generate(mixed, requests)) < TOLERANCE


def test_workers_may_have_eagle_heads_of_unlike_shapes():
    heads = {
        str(count): EagleSpec(change_spec(TINY_SPEC, num_layers=1, num_kv_heads=count), False)
        for count in (1, 4)
    }
    drafting = [
        worker(
            speculative_config=SpeculativeConfig(
                decoding_type="Eagle", speculative_model=name, adaptive=False
            )
        )
        for name in heads
    ]
    spec = with_draft_head_caches(TINY_SPEC, heads.values())
    drafts = {name: DraftFiles(head, None) for name, head in heads.items()}
    requests = varied_requests(0, [5, 20, 33, 9])
    with Pipeline(layout(mixed=[worker()])) as plain:
        expected = plain.run(requests)
    with Pipeline(layout([worker()], drafting), spec=spec, drafts=drafts) as split:
        assert split.run(requests) == expected
        assert all(split.stats(f"generation-{index}").kv_bytes_received for index in (0, 1))


def test_the_example_of_adding_a_model_works(tmp_path, monkeypatch):
    page = (ROOT / "docs/how-to/add-a-model.md").read_text(encoding="utf-8")
    [source] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    [registry_line] = re.findall(r'`("seed_oss": .*?)`', page)
    module = ModuleType("model_engine.models.seed_oss")
    exec(source, vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(FAMILIES, *json.loads(f"{{{registry_line}}}").popitem())
    model = TinyDecoder(tmp_path, make_tiny_config("seed_oss"))
    with serving(tmp_path, context=[worker()], generation=[worker()], model_impl="baton") as split:
        assert max_error(model, generate(split, model.requests)) < TOLERANCE
