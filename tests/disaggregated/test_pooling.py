"""Encoder-only models, against transformers, and real ones against sentence-transformers."""

import json
import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from baton import (
    ConfigError,
    InvalidRequestError,
    Pooling,
    Request,
    RequestType,
    SamplingConfig,
    load_config,
)
from baton.config import SpeculativeConfig
from baton.messages import PromptScores
from orchestrator.hub.model_source import ModelSource
from orchestrator.inputs.limits import InputLimits
from orchestrator.model.files import ModelFiles
from tests.support.checkpoints import edit_json
from tests.support.encoder_models import (
    EMBEDDER,
    RERANKER,
    VOCAB_SIZE,
    download_model,
    save_tiny,
    serving,
)
from tests.support.pipeline import worker

pytestmark = pytest.mark.slow


LANGUAGES = ["en_XX", "de_DE", "fr_XX"]
LENGTHS = [1, 2, 15, 16, 17, 33, 64, 5, 40]
TEXTS = [
    "A relay",
    "Ça va très bien, merci. 東京は晴れです。",
    "  The runner hands the baton on,\nand the next one takes it. " * 12,
    "word " * 600,
]


def prompts(seed=0):
    rng = random.Random(seed)
    return [[rng.randrange(VOCAB_SIZE) for _ in range(length)] for length in LENGTHS]


def embed(cluster, requests):
    return [np.asarray(response.result.embeddings) for [response] in cluster.serve(requests)]


def unpooled_request(token_ids, **fields):
    return Request(input_token_ids=token_ids, pooling=Pooling(method="none"), **fields)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    return folder, save_tiny(folder, AutoModel, "bert").requires_grad_(False)


@pytest.fixture(scope="module")
def split(bert):
    with serving(bert[0], context=[worker(max_num_tokens=70)], generation=[worker()]) as cluster:
        yield cluster


@pytest.mark.parametrize(
    ("method", "pool"),
    [
        ("none", lambda x: x),
        ("cls", lambda x: x[:1]),
        ("last", lambda x: x[-1:]),
        (None, lambda x: x.mean(0)[None]),
    ],
)
@pytest.mark.parametrize("normalize", [False, True])
def test_each_pooling_with_token_types(bert, split, method, pool, normalize):
    types = [[int(index >= length // 2) for index in range(length)] for length in LENGTHS]
    pooling = Pooling(method=method, normalize=normalize)
    requests = [
        Request(input_token_ids=ids, token_type_ids=type_ids, pooling=pooling)
        for ids, type_ids in zip(prompts(), types, strict=True)
    ]
    for rows, ids, type_ids in zip(embed(split, requests), prompts(), types, strict=True):
        expected = pool(
            bert[1](torch.tensor([ids]), token_type_ids=torch.tensor([type_ids])).last_hidden_state[
                0
            ]
        )
        expected = torch.nn.functional.normalize(expected) if normalize else expected
        np.testing.assert_allclose(rows, expected, atol=5e-5)


def test_a_text_has_the_same_bits_alone_and_packed_and_nothing_is_moved_or_kept(split):
    requests = list(map(unpooled_request, prompts()))
    before = sum(split.stats(name).prefill_tokens for name in split.workers)
    packed = split.serve(requests)
    assert sum(split.stats(name).prefill_tokens for name in split.workers) - before == sum(LENGTHS)
    assert [response.result.embeddings for [response] in packed] == [
        split.results(request)[0].embeddings for request in requests
    ]
    for [response] in packed:
        usage = response.result.usage
        assert (usage.kv_bytes_moved, usage.cached_tokens, usage.output_tokens) == (0, 0, 0)
    assert [split.stats(name).kv_blocks.cached for name in split.workers] == [0, 0]


def test_a_text_is_read_again_if_its_worker_dies(split):
    request = unpooled_request(prompts()[5])
    [expected] = split.results(request)
    global_id = split.start(request)
    dead = split.kill_at(lambda event: isinstance(event, PromptScores))
    [response] = split.finish(global_id)
    split.restore(dead)
    assert response.result.embeddings == expected.embeddings
    assert response.result.usage.context_worker != dead


@pytest.mark.parametrize("fields", [{"type": RequestType.CONTEXT_ONLY}, {"streaming": True}])
def test_the_context_phase_is_all_there_is(split, fields):
    [result] = split.results(unpooled_request([5, 6, 7], **fields))
    assert (result.is_final, result.context_phase_params, len(result.embeddings)) == (True, None, 3)


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta"])
def test_a_classifier_gives_its_logits(tmp_path, family):
    model = save_tiny(
        tmp_path, AutoModelForSequenceClassification, family, num_labels=3
    ).requires_grad_(False)
    with_padding = [*prompts(), [7, 1, 1, 9]]  # RoBERTa gives its padding token no position
    with serving(tmp_path, mixed=[worker()]) as cluster:
        logits = embed(cluster, [Request(input_token_ids=ids) for ids in with_padding])
    for row, ids in zip(logits, with_padding, strict=True):
        np.testing.assert_allclose(row, model(torch.tensor([ids])).logits, atol=5e-5)


def test_each_text_of_a_batch_has_its_own_language_adapter(tmp_path):
    model = save_tiny(
        tmp_path, AutoModel, "xmod", languages=LANGUAGES, default_language="de_DE"
    ).requires_grad_(False)
    languages = ["fr_XX", "fr_XX", None, "en_XX", "fr_XX", "de_DE", "en_XX", "en_XX", None]
    with serving(tmp_path, mixed=[worker()]) as cluster:
        actual = embed(
            cluster,
            [
                unpooled_request(ids, language=language)
                for ids, language in zip(prompts(), languages, strict=True)
            ],
        )
        with pytest.raises(
            InvalidRequestError, match="one of the model's adapters: en_XX, de_DE, fr_XX"
        ):
            cluster.start(unpooled_request([5], language="sv_SE"))
    for rows, ids, language in zip(actual, prompts(), languages, strict=True):
        lang_ids = torch.tensor([LANGUAGES.index(language or "de_DE")])
        np.testing.assert_allclose(
            rows, model(torch.tensor([ids]), lang_ids=lang_ids).last_hidden_state[0], atol=5e-5
        )


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input_token_ids": []}, "the input is empty"),
        ({"input_token_ids": [5] * 71}, "maximum context length is 70 tokens"),
        ({"input_token_ids": [VOCAB_SIZE]}, "outside the vocabulary"),
        ({"token_type_ids": [0]}, "token_type_ids has 1 entries for 2 tokens"),
        ({"token_type_ids": [0, 2]}, "token_type_ids must be from 0 to 1"),
        ({"text_pair": "a"}, "text_pair cannot be used"),
        ({"language": "de"}, "no language adapters"),
        ({"pooling": Pooling(method="score")}, "no classifier"),
        ({"pooling": Pooling(method="max")}, "pooling.method must be one of"),
        ({"max_tokens": 5}, "max_tokens cannot be used: the model has only an encoder"),
        ({"sampling": SamplingConfig(top_k=2)}, "sampling cannot be used"),
    ],
)
def test_what_an_encoder_cannot_take_is_refused_by_name(split, fields, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        split.start(replace(Request(input_token_ids=[5, 6]), **fields))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tensor_parallel_size": 3}, "tensor_parallel_size"),
        ({"pipeline_parallel_size": 2}, "pipeline_parallel_size"),
        ({"speculative_config": SpeculativeConfig(decoding_type="NGram")}, "speculative_config"),
        ({"host_bytes": 1 << 20}, "host_cache_size"),
    ],
)
def test_settings_that_an_encoder_cannot_have_are_refused_at_start(bert, settings, cause):
    with pytest.raises(ConfigError, match=cause):
        serving(bert[0], mixed=[worker(**settings)])


@pytest.mark.parametrize(
    ("module", "pooling", "cause"),
    [
        ("Dense", {}, "has a Dense module"),
        ("Pooling", {"pooling_mode_max_tokens": True}, "pooling by max_tokens"),
    ],
)
def test_a_model_whose_embeddings_would_come_out_wrong_is_refused(
    bert, tmp_path, module, pooling, cause
):
    shutil.copytree(bert[0], tmp_path, dirs_exist_ok=True)
    (tmp_path / "modules.json").write_text(
        json.dumps([{"type": f"sentence_transformers.models.{module}", "path": "1"}])
    )
    (tmp_path / "1").mkdir()
    (tmp_path / "1" / "config.json").write_text(json.dumps(pooling))
    with pytest.raises(ConfigError, match=cause):
        serving(tmp_path, mixed=[worker()])


def modules(*types):
    return [{"type": kind, "path": ""} for kind in types]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (
            "config_sentence_transformers.json",
            {"truncate_dim": 16},
            r"truncate_dim \(16\).*`dimensions: 16`",
        ),
        (
            "config_sentence_transformers.json",
            {"default_prompt_name": "q", "prompts": {"q": "q: "}},
            "default_prompt",
        ),
        ("sentence_bert_config.json", {"config_args": {"hidden_act": "relu"}}, "config_args"),
        (
            "sentence_roberta_config.json",
            {"processing_kwargs": {"text": {"max_length": 9}}},
            "processing_kwargs",
        ),
        (
            "sentence_bert_config.json",
            {"modality_config": {"text": {"method_output_name": "pooler_output"}}},
            "modal",
        ),
        ("modules.json", modules("custom_st.Transformer"), "custom_st.Transformer module"),
        (
            "modules.json",
            modules("sentence_transformers.Normalize", "sentence_transformers.Pooling"),
            "out of order",
        ),
    ],
)
def test_a_model_that_sentence_transformers_would_call_differently_is_refused(
    bert, tmp_path, name, content, cause
):
    shutil.copytree(bert[0], tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_text(json.dumps(content))
    with pytest.raises(ConfigError, match=cause):
        serving(tmp_path, mixed=[worker()])


@pytest.mark.parametrize(
    "tokenizer_settings",
    [{}, {"truncation_side": "left", "model_input_names": ["input_ids", "attention_mask"]}],
)
def test_a_pair_is_cut_and_typed_as_its_tokenizer_does(tmp_path, tokenizer_settings):
    shutil.copytree(
        download_model(RERANKER),
        tmp_path,
        dirs_exist_ok=True,
        ignore=shutil.ignore_patterns("*.safetensors"),
    )
    edit_json(tmp_path / "tokenizer_config.json", **tokenizer_settings)
    harmless = {"default_prompt_name": "document", "prompts": {"document": ""}, "truncate_dim": 384}
    edit_json(tmp_path / "config_sentence_transformers.json", **harmless)
    processor = ModelFiles(ModelSource(load_config({"model": str(tmp_path)}))).pooling_processor
    limits = InputLimits(
        vocab_size=30522,
        hidden_size=384,
        max_positions=513,
        prompt_limit=513,
        generating_workers=[],
    )
    request = Request(prompt="What is a relay race?", text_pair=TEXTS[2])
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    for length in (20, 9):
        tokenized = processor.process(replace(request, truncate_prompt_tokens=length), limits)
        expected = tokenizer(request.prompt, request.text_pair, truncation=True, max_length=length)
        assert (tokenized.prompt_token_ids, tokenized.pooling.token_type_ids) == (
            expected["input_ids"],
            expected.get("token_type_ids"),
        )
    with pytest.raises(InvalidRequestError, match="more than the 3 special tokens"):
        processor.process(replace(request, truncate_prompt_tokens=3), limits)


def test_real_embeddings_are_those_of_sentence_transformers():
    folder = download_model(EMBEDDER)
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
    with serving(
        folder, context=[worker(dtype="float32")], generation=[worker(dtype="float32")]
    ) as cluster:
        actual = embed(
            cluster, [Request(prompt=text, pooling=Pooling(truncate=True)) for text in TEXTS]
        )
    assert (np.concatenate(actual) * expected).sum(1).min() >= 0.9999
    np.testing.assert_allclose(np.concatenate(actual), expected, atol=1e-5)


def test_real_scores_are_those_of_sentence_transformers():
    pairs = [("What is a relay race?", text) for text in [*TEXTS, ""]]
    folder = download_model(RERANKER)
    expected = CrossEncoder(str(folder), device="cpu").predict(
        pairs, activation_fn=torch.nn.Identity()
    )
    with serving(folder, mixed=[worker(dtype="float32")]) as cluster:
        actual = embed(
            cluster,
            [Request(prompt=a, text_pair=b, pooling=Pooling(truncate=True)) for a, b in pairs],
        )
    np.testing.assert_allclose(np.ravel(actual), expected, atol=1e-4)
