"""What a checkpoint's generation config and tokenizer files mean for a request."""

import json
import shutil

import pytest
import torch
from huggingface_hub import constants
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, ProcessorMixin

from baton import ConfigError, GuidedDecoding, Request, SamplingConfig, load_config
from baton.messages import WorkerInfo
from orchestrator.dispatch.routing.worker_record import WorkerRecord
from orchestrator.hub.model_source import ModelSource
from orchestrator.model.files import ModelFiles
from orchestrator.service.builder import build_input_processor
from tests.support.checkpoints import edit_json
from tests.support.mock_hub import NAME, TOKEN, mock_hub, use_hub
from tests.support.models import END_ID, END_TOKEN, save_tiny_model
from tests.support.pipeline import worker
from tests.support.serving import Serving
from tests.support.vision_models import save_tiny_vision_model

PROMPT = [5, 6, 7, 8]
CHAT = [{"role": "user", "content": "hi"}]
GREEDY = SamplingConfig(temperature=0)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"), dtype="float32")


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def process(model, request):
    config = load_config({"model": str(model)})
    records = [
        WorkerRecord(name, role, WorkerInfo(max_seq_len=64)) for name, role, _ in config.workers()
    ]
    input_processor = build_input_processor(config, ModelFiles(ModelSource(config)), records)
    try:
        return input_processor.process_request(request).tokenized
    finally:
        if input_processor.grammar_checker:
            input_processor.grammar_checker.close()


def process_with_config(folder, generation_config, **sampling):
    (folder / "config.json").write_text(
        json.dumps({"model_type": "llama", "vocab_size": 100, "eos_token_id": 9})
    )
    (folder / "generation_config.json").write_text(json.dumps(generation_config))
    return process(folder, Request(input_token_ids=[1], sampling=SamplingConfig(**sampling)))


def generate_with_transformers(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    output = model.generate(torch.tensor([PROMPT]), max_new_tokens=24, do_sample=False)
    return output[0, len(PROMPT) :].tolist()


@pytest.fixture(scope="module")
def usual(original):
    return generate_with_transformers(original)


@pytest.mark.parametrize(
    ("generation_config", "end_ids"),
    [
        ({"eos_token_id": [3, 0]}, [3, 0]),
        ({"eos_token_id": 0}, [0]),
        ({"eos_token_id": None}, [9]),
        ({}, [9]),
    ],
)
def test_every_end_id_counts(tmp_path, generation_config, end_ids):
    assert process_with_config(tmp_path, generation_config).end_ids == end_ids


def test_the_tokenizers_end_token_ends_a_turn_though_the_generation_config_lacks_it(folder):
    edit_json(folder / "generation_config.json", eos_token_id=299)
    with Serving(folder, mixed=[worker()]) as cluster:
        [result] = cluster.results(Request(messages=CHAT, max_tokens=5, logit_bias={END_ID: 100}))
    assert (result.output_token_ids, result.finish_reason) == ([[END_ID]], "end_id")


def remove_end_token(folder):
    """Edits the model so that END_TOKEN is a special token that only the template uses."""
    edit_json(folder / "generation_config.json", eos_token_id=299)
    edit_json(folder / "tokenizer_config.json", eos_token=None)


def test_the_token_that_the_template_writes_after_a_reply_ends_a_chat_and_no_completion(folder):
    remove_end_token(folder)
    assert process(folder, Request(messages=CHAT)).end_ids == [299, END_ID]
    assert process(folder, Request(prompt="hi")).end_ids == [299]
    assert process(folder, Request(messages=CHAT, ignore_eos=True)).end_ids == []


def test_a_grammar_lets_a_chat_end_at_the_token_that_the_template_writes(folder):
    remove_end_token(folder)
    guided = GuidedDecoding(regex="a+")
    with Serving(folder, mixed=[worker()]) as cluster:
        request = Request(
            messages=CHAT, max_tokens=5, logit_bias={END_ID: 100}, guided_decoding=guided
        )
        [result] = cluster.results(request)
    assert (result.output_token_ids[0][1:], result.finish_reason) == ([END_ID], "end_id")


def test_a_stop_string_that_is_a_special_token_is_an_end_token(folder):
    remove_end_token(folder)
    edit_json(folder / "generation_config.json", stop_strings=[END_TOKEN])
    assert process(folder, Request(prompt="hi")).end_ids == [299, END_ID]


def test_sampling_defaults_come_from_the_model(tmp_path):
    generation_config = {"temperature": 0.6, "top_k": 20.0, "top_p": 0.8}
    sampling = process_with_config(tmp_path, generation_config, top_p=0.5).sampling
    assert (sampling.temperature, repr(sampling.top_k), sampling.top_p) == (0.6, "20", 0.5)
    assert process_with_config(tmp_path, {}).sampling.temperature == 1
    no_sampling = {"do_sample": False, "temperature": 0.6}
    assert process_with_config(tmp_path, no_sampling).sampling.temperature == 0


# Each case builds a generation config from the tokens that the model usually generates.
OBEYED = {
    "suppress_tokens": lambda usual: {"suppress_tokens": [usual[0], usual[3], 9999]},
    "bad_words_ids": lambda usual: {"bad_words_ids": [usual[2:4], [usual[9]]]},
    "bad_words_ids with the end token": lambda usual: {
        "bad_words_ids": [[usual[2]]],
        "eos_token_id": [usual[2], END_ID],
    },
    "no_repeat_ngram_size": lambda usual: {"no_repeat_ngram_size": 1},
    "min_new_tokens": lambda usual: {"min_new_tokens": 3, "eos_token_id": [usual[2], END_ID]},
    "min_length": lambda usual: {"min_length": len(PROMPT) + 3, "eos_token_id": [usual[2], END_ID]},
    "min_length that is just met": lambda usual: {
        "min_length": len(PROMPT) + 2,
        "eos_token_id": [usual[2], END_ID],
    },
    "in config.json": lambda usual: {"suppress_tokens": [usual[1]]},
}


@pytest.mark.parametrize("case", OBEYED)
def test_a_generation_config_gives_the_tokens_that_it_gives_transformers(folder, usual, case):
    path = folder / "generation_config.json"
    if case == "in config.json":
        path.unlink()
        path = folder / "config.json"
    edit_json(path, **OBEYED[case](usual))
    with Serving(folder, mixed=[worker()]) as cluster:
        [result] = cluster.results(Request(input_token_ids=PROMPT, max_tokens=24, sampling=GREEDY))
    assert result.output_token_ids[0] == generate_with_transformers(folder) != usual


def test_a_requests_own_settings_and_grammar_win_over_the_models(folder):
    edit_json(folder / "generation_config.json", no_repeat_ngram_size=2, min_new_tokens=9)
    sampling = SamplingConfig(no_repeat_ngram_size=5, min_tokens=1)
    own = process(folder, Request(prompt="hi", sampling=sampling))
    assert (own.logits_rules.no_repeat_ngram_size, own.sampling.min_tokens) == (5, 1)
    choice = GuidedDecoding(choice=["aaaa"])
    guided = process(folder, Request(prompt="hi", guided_decoding=choice))
    assert (guided.logits_rules.no_repeat_ngram_size, guided.sampling.min_tokens) == (0, 0)
    assert process(folder, Request(prompt="hi", max_tokens=4)).sampling.min_tokens == 4


@pytest.mark.parametrize(
    "wrong",
    [
        {"repetition_penalty": 0},
        {"top_k": "many"},
        {"bad_words_ids": [[100]]},
        {"suppress_tokens": 5},
        {"stop_strings": ["\n\n"]},
        {"begin_suppress_tokens": [5]},
        {"sequence_bias": [[[5], 2.0]]},
        {"forced_bos_token_id": 0},
        {"forced_eos_token_id": 9},
        {"encoder_no_repeat_ngram_size": 3},
        {"exponential_decay_length_penalty": [4, 1.5]},
        {"watermarking_config": {"bias": 2.0}},
        {"typical_p": 0.9, "do_sample": True},
        {"penalty_alpha": 0.6, "top_k": 4},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_a_default_that_is_wrong_or_cannot_be_obeyed_is_refused_by_name(tmp_path, wrong):
    with pytest.raises(ConfigError, match=next(iter(wrong))) as refusal:
        process_with_config(tmp_path, wrong)
    assert "generation_config.json" in str(refusal.value)


def test_the_defaults_that_older_versions_of_transformers_wrote_out_ask_for_nothing(tmp_path):
    old_defaults = GenerationConfig._get_default_generation_params()
    tokenized = process_with_config(tmp_path, old_defaults | {"typical_p": 0.9})
    assert tokenized.logits_rules is None
    assert (tokenized.sampling.min_tokens, tokenized.sampling.temperature) == (0, 0)


def prompt_text(original, model, request):
    return AutoTokenizer.from_pretrained(original).decode(process(model, request).prompt_token_ids)


def test_chat_template_json_serves_a_tokenizer_that_has_no_template(original, folder):
    edit_json(folder / "chat_template.json", chat_template="Q: {{ messages[0].content }}")
    assert prompt_text(original, folder, Request(messages=CHAT)) == f"user: hi{END_TOKEN}assistant:"
    (folder / "chat_template.jinja").unlink()
    assert prompt_text(original, folder, Request(messages=CHAT)) == "Q: hi"


def test_a_vision_model_takes_the_template_that_its_processor_does(tmp_path):
    save_tiny_vision_model(tmp_path, "idefics3")
    edit_json(tmp_path / "chat_template.json", chat_template="Q: {{ messages[0].content }}")
    expected = ProcessorMixin.get_processor_dict(tmp_path)[0]["chat_template"]
    assert expected.startswith("Q: ")
    assert prompt_text(tmp_path, tmp_path, Request(messages=CHAT)) == "Q: hi"


def test_a_templates_byte_order_mark_is_not_in_the_prompt(original, folder):
    (folder / "chat_template.jinja").write_text("Q: {{ messages[0].content }}", "utf-8-sig")
    assert prompt_text(original, folder, Request(messages=CHAT)) == "Q: hi"


def test_named_templates_are_fetched_from_the_hub_and_other_exports_are_not(
    folder, tmp_path, monkeypatch
):
    for name in ("additional_chat_templates/tool_use.jinja", "onnx/config.json"):
        (folder / name).parent.mkdir()
        (folder / name).write_text("{}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    with mock_hub(folder) as (url, _):
        use_hub(monkeypatch, url)
        fetched = ModelSource(load_config({"model": NAME})).folder
    assert [path.name for path in fetched.glob("*/*")] == ["tool_use.jinja"]
