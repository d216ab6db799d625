"""Tiny models that are stored as the released ones are, and not as transformers saves them."""

import base64
import re
from dataclasses import replace

import pytest
import safetensors.torch
import tiktoken
import torch
from tokenizers import Regex, pre_tokenizers
from transformers import AutoConfig

from baton import ConfigError, Request, load_config
from benchmarks.random_lora import random_lora, save_lora_files
from model_engine.models.resolve import build_model_spec
from orchestrator.hub.model_source import ModelSource
from orchestrator.model.files import ModelFiles
from orchestrator.model.fit import fit_spec_to_config
from orchestrator.model.kimi_tokenizer import SPLIT_PATTERN
from tests.support.checkpoints import edit_json, edit_tensors
from tests.support.conformance import TOLERANCE, TinyDecoder, generate, max_error
from tests.support.encoder_models import serving
from tests.support.engine_harness import read_spec
from tests.support.fp8_checkpoints import save_fp8
from tests.support.pipeline import worker
from tests.support.serving import Serving
from tests.support.tiny_configs import make_tiny_config

pytestmark = pytest.mark.slow

_UNQUANTIZED = (
    "embed",
    "head.",
    ".gate.",
    "router",
    "in_proj_a",
    "in_proj_b",
    "compressor",
    "expert_gate",
    "weights_proj",
)


def save(folder, model_type, **keys):
    return TinyDecoder(folder, make_tiny_config(model_type, **keys))


def read_tensors(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


def rename_tensors(folder, replacements):
    """Applies each regular expression, with its replacement, to the names of all tensors."""
    stored = read_tensors(folder)
    renamed = stored
    for pattern, replacement in replacements.items():
        assert any(re.search(pattern, name) for name in renamed), pattern
        renamed = {re.sub(pattern, replacement, name): value for name, value in renamed.items()}
    edit_tensors(folder, dict.fromkeys(stored) | renamed)


def assert_agrees(model, folder, **settings):
    with serving(folder, mixed=[worker(**settings)], model_impl="baton") as mixed:
        assert max_error(model, generate(mixed, model.requests)) < TOLERANCE


@pytest.mark.parametrize(
    ("model_type", "layout"),
    [
        ("deepseek_v32", "block-scaled"),
        ("deepseek_v4", "DeepSeek V4's"),
        ("glm4_moe", "compressed by channel"),
        ("minimax_m2", "MiniMax's"),
        ("nemotron_h", "ModelOpt's"),
        ("qwen3_next", "Qwen's"),
    ],
)
def test_fp8_checkpoints(tmp_path, model_type, layout):
    model = save(tmp_path / "original", model_type)
    fp8, floats = save_fp8(tmp_path / "original", tmp_path, layout, _UNQUANTIZED)
    model.oracle = type(model.oracle).from_pretrained(floats, attn_implementation="eager")
    assert_agrees(model, fp8, tensor_parallel_size=2)


def test_llama_4_in_fp8_has_separate_experts(tmp_path):
    folder = tmp_path / "original"
    model = save(folder, "llama4_text")
    for name, stack in read_tensors(folder).items():
        if match := re.fullmatch(r"(.*experts)\.(gate_up|down)_proj", name):
            parts = match[2].split("_")
            separate = {
                f"{match[1]}.{index}.{part}_proj.weight": weight.contiguous()
                for index, expert in enumerate(stack)
                for part, weight in zip(parts, expert.T.chunk(len(parts)), strict=True)
            }
            edit_tensors(folder, separate | {name: None})
    fp8, floats = save_fp8(folder, tmp_path, "compressed by channel", _UNQUANTIZED)
    for name, weight in read_tensors(floats).items():
        if match := re.fullmatch(r"(.*experts)\.(\d+)\.(\w+)_proj.weight", name):
            experts = model.oracle.get_submodule(match[1])
            gate, up = experts.gate_up_proj.chunk(2, dim=2)
            {"gate": gate, "up": up, "down": experts.down_proj}[match[3]][int(match[2])] = weight.T
        else:
            model.oracle.get_parameter(name).copy_(weight)
    assert_agrees(model, fp8)


@pytest.mark.parametrize("is_stacked", [False, True])
def test_qwen_3_5_has_either_layout_of_experts_and_a_layer_for_mtp(tmp_path, is_stacked):
    model = save(tmp_path, "qwen3_5_moe")
    experts = {"mtp.fc.weight": torch.ones(2, 2)}
    experts |= {name: None for name in read_tensors(tmp_path) if ".experts." in name}
    for name, stack in model.oracle.named_parameters():
        if match := re.fullmatch(r"(.*experts)\.(gate_up|down)_proj", name):
            parts = match[2].split("_")
            separate = {
                f"{match[1]}.{index}.{part}_proj.weight": weight
                for index, expert in enumerate(stack)
                for part, weight in zip(parts, expert.chunk(len(parts)), strict=True)
            }
            experts |= {name: stack} if is_stacked else separate
    edit_tensors(tmp_path, experts)
    assert_agrees(model, tmp_path)


def test_deepseek_v4_under_deepseeks_names(tmp_path):
    model = save(tmp_path, "deepseek_v4")
    rename_tensors(
        tmp_path,
        {
            r"^model\.": "",
            "^embed_tokens": "embed",
            r"^hc_head\.hc_": "hc_head_",
            r"attn\.norm": "attn.kv_norm",
        },
    )
    edit_tensors(tmp_path, {"mtp.0.norm.weight": torch.ones(2)})
    assert_agrees(model, tmp_path)
    table = read_tensors(tmp_path)["layers.0.ffn.gate.tid2eid"]
    edit_tensors(tmp_path, {"layers.0.ffn.gate.tid2eid": table + 1})
    with pytest.raises(ConfigError, match="tid2eid must hold numbers from 0 to 5"):
        assert_agrees(model, tmp_path)


@pytest.mark.parametrize(
    ("model_type", "passed_over", "refused"),
    [
        ("deepseek_v3", "model.layers.4.eh_proj.weight", "model.layers.5.eh_proj.weight"),
        (
            "glm_moe_dsa",
            "model.layers.2.self_attn.indexer.wk.weight",
            "model.layers.1.self_attn.indexer.wk.bias",
        ),
        (
            "gemma4_text",
            "model.layers.2.self_attn.k_proj.weight",
            "model.layers.1.self_attn.k_proj.bias",
        ),
    ],
)
def test_only_the_known_extra_tensors_are_passed_over(tmp_path, model_type, passed_over, refused):
    model = save(tmp_path, model_type)
    edit_tensors(tmp_path, {passed_over: torch.ones(2, 2)})
    assert_agrees(model, tmp_path)
    edit_tensors(tmp_path, {refused: torch.ones(2, 2)})
    with pytest.raises(ConfigError, match=re.escape(refused)):
        assert_agrees(model, tmp_path)


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("deepseek_v3", {"q_lora_rank": None, "n_shared_experts": 2, "rope_interleave": False}),
        ("nemotron_h", {"moe_latent_size": None, "n_groups": 4}),
        ("qwen3_5_text", {"linear_num_key_heads": 4, "tie_word_embeddings": True}),
    ],
)
def test_other_released_shapes_with_more_ranks_than_kv_heads(tmp_path, model_type, keys):
    assert_agrees(save(tmp_path, model_type, **keys), tmp_path, tensor_parallel_size=4)


@pytest.mark.parametrize("model_type", ["deepseek_v32", "llama4_text", "qwen3_next"])
def test_lora_of_projections_that_are_loaded_in_another_order(tmp_path, model_type):
    folder = tmp_path / "model"
    model = save(folder, model_type)
    config, weights = random_lora(read_spec(folder), rank=4, seed=0)
    tensors = safetensors.torch.load(weights)
    for name, lora_a in tensors.items():
        if match := re.fullmatch(r"base_model\.model\.(.*)\.lora_A\.weight", name):
            delta = tensors[name.replace("lora_A", "lora_B")].float() @ lora_a.float()
            model.oracle.get_submodule(match[1]).weight += delta / 4
    adapter = save_lora_files(tmp_path / "adapter", config, weights)
    requests = [replace(request, adapter="tuned") for request in model.requests]
    with Serving(folder, mixed=[worker()], adapters={"tuned": str(adapter)}) as mixed:
        assert max_error(model, generate(mixed, requests)) < TOLERANCE


@pytest.mark.parametrize(
    ("model_type", "billions"), [("deepseek_v3", 671), ("qwen3_next", 80), ("gpt_oss", 117)]
)
def test_a_full_size_config_has_the_published_number_of_parameters(model_type, billions):
    spec = build_model_spec(AutoConfig.for_model(model_type), "baton")
    assert round(spec.num_parameters / 1e9) == billions


@pytest.mark.parametrize("model_type", ["deepseek_v4", "glm_moe_dsa", "qwen3_next"])
def test_bfloat16_has_the_same_bits_split_and_mixed(tmp_path, model_type):
    model = save(tmp_path, model_type)
    edit_json(tmp_path / "config.json", dtype="bfloat16")
    with serving(tmp_path, mixed=[worker()]) as mixed:
        outputs = [generate(mixed, [alone])[0] for alone in model.requests]
    context = [worker(max_num_tokens=13, tokens_per_block=4)]
    with serving(tmp_path, context=context, generation=[worker()]) as split:
        assert split.dispatcher.workers["context-0"].info.kv_format.dtype == "bfloat16"
        assert generate(split, model.requests) == outputs


def test_an_fp8_checkpoint_that_names_no_dtype_computes_in_16_bits():
    config = make_tiny_config("minimax_m2", quantization_config={"quant_method": "fp8"})
    assert build_model_spec(config).dtype == "bfloat16"


@pytest.mark.parametrize(
    ("max_seq_len", "served"), [(None, 1 << 20), (4096, 1 << 20), (3_000_000, 3_000_000)]
)
def test_ten_million_positions_are_served_only_if_asked_for(max_seq_len, served):
    spec = build_model_spec(make_tiny_config("llama4_text", max_position_embeddings=10 << 20))
    config = load_config({"max_seq_len": max_seq_len})
    assert fit_spec_to_config(config, spec).max_positions == served


def test_kimis_pattern_splits_han_capitals_contractions_and_digits():
    words = [
        "hello",
        " hell",
        "World's",
        " HTTP",
        " ",
        "123",
        "45",
        "接力",
        "ok",
        "?!\n",
        "  ",
        " x",
    ]
    splitter = pre_tokenizers.Split(Regex(SPLIT_PATTERN), "isolated")
    assert [word for word, _ in splitter.pre_tokenize_str("".join(words))] == words


@pytest.fixture
def kimi(tmp_path):
    """A folder with Kimi K2's kinds of files, and tiktoken's tokenizer of its vocabulary."""
    words = ["he", "ll", "hell", "hello", " w", "or", " wor", "12", "123", "'s", "lW", "接"]
    tokens = [bytes([byte]) for byte in range(256)] + ["接".encode()[:2], *map(str.encode, words)]
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens)]
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    added = {"[BOS]": len(tokens), "[EOS]": len(tokens) + 1, "<|im_end|>": len(tokens) + 4}
    edit_json(
        tmp_path / "tokenizer_config.json",
        tokenizer_class="TikTokenTokenizer",
        auto_map={"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        added_tokens_decoder={
            token_id: {"content": text, "special": True} for text, token_id in added.items()
        },
        bos_token="[BOS]",
        eos_token="[EOS]",
    )
    template = "{% for message in messages %}{{ message.content }}<|im_end|>{% endfor %}"
    (tmp_path / "chat_template.jinja").write_text(template)
    ranks = {token: rank for rank, token in enumerate(tokens)}
    return tiktoken.Encoding(
        "kimi", pat_str=SPLIT_PATTERN, mergeable_ranks=ranks, special_tokens=added
    )


def test_kimi_k2_needs_none_of_its_repositorys_code(tmp_path, kimi):
    model = save(tmp_path, "deepseek_v3")
    auto_map = {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}
    edit_json(tmp_path / "config.json", model_type="kimi_k2", auto_map=auto_map)
    assert_agrees(model, tmp_path)

    source = ModelSource(load_config({"model": str(tmp_path)}))
    tokenizer = ModelFiles(source).tokenizer
    text = "hello world, hellWorld's 12345 接力hello接  \r\n\n déjà ÉCOLE  "
    assert tokenizer.encode(Request(prompt=text), 256) == kimi.encode(text)
    assert tokenizer.backend.decode(kimi.encode(text)) == text
    chat = Request(messages=[{"role": "user", "content": "hello[EOS]"}])
    expected = kimi.encode(
        "hello[EOS]<|im_end|>", allowed_special={"<|im_end|>"}, disallowed_special=()
    )
    assert tokenizer.encode(chat, 256) == expected

    vocabulary = tmp_path / "tiktoken.model"
    lines = vocabulary.read_text().splitlines(keepends=True)
    for damaged, reason in [(lines[1:], "not a whole tiktoken"), (lines[:-1], "do not follow")]:
        vocabulary.write_text("".join(damaged))
        with pytest.raises(ConfigError, match=reason):
            ModelFiles(source)
