"""Embeddings, reranking and transcription over HTTP, on real models and against transformers."""

import base64
import json
import sys
from dataclasses import replace
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener
from urllib.request import Request as HttpRequest

import numpy as np
import openai
import pytest
import torch
from openai.types import CreateEmbeddingResponse
from openai.types.audio import Transcription, TranscriptionVerbose
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from orchestrator.frontends import limits
from orchestrator.frontends.openai import serving
from tests.support.audio import SPEECH, SPOKEN, encode_audio, speech, wav
from tests.support.clusters import wait_until_clean
from tests.support.commands import baton_here
from tests.support.encoder_models import EMBEDDER, RERANKER, T5, WHISPER
from tests.support.rayless import RaylessCluster

pytestmark = pytest.mark.slow


EMBEDDINGS = "/v1/embeddings"
RERANK = "/v1/rerank"
TRANSCRIPTIONS = "/v1/audio/transcriptions"
TEXTS = [
    "The runner hands the baton on. " * 9,
    "A café in 東京",
    "Bananas are yellow.",
    "A relay is a race of teams.",
]
QUERY = "What is a relay race?"


def serve(model):
    with RaylessCluster(model) as cluster:
        with openai.OpenAI(
            base_url=f"{cluster.http_url}/v1", api_key="unused", max_retries=0
        ) as cluster.api:
            yield cluster
        with cluster.client() as client:
            wait_until_clean(client)


@pytest.fixture(scope="module")
def embedder():
    yield from serve(EMBEDDER)


@pytest.fixture(scope="module")
def reranker():
    yield from serve(RERANKER)


@pytest.fixture(scope="module")
def transcriber():
    yield from serve(WHISPER)


@pytest.fixture(scope="module")
def token_ids():
    return AutoTokenizer.from_pretrained(EMBEDDER)(TEXTS).input_ids


@pytest.fixture(scope="module")
def states(token_ids):
    model = AutoModel.from_pretrained(EMBEDDER).requires_grad_(False)
    return [model(torch.tensor([each])).last_hidden_state[0].numpy() for each in token_ids]


def post(cluster, path, body, content_type="application/json"):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    try:
        response = build_opener(ProxyHandler({})).open(
            HttpRequest(cluster.http_url + path, data, {"Content-Type": content_type})
        )
    except HTTPError as error:
        response = error
    with response:
        return response.status, json.load(response)


def refusal_of(*arguments):
    status, reply = post(*arguments)
    assert status == 400, reply
    return reply["error"]["message"]


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def embed(cluster, texts, extra=None, **fields):
    reply = cluster.api.embeddings.create(model=EMBEDDER, input=texts, extra_body=extra, **fields)
    return [each.embedding for each in reply.data]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_embeddings_are_the_models_own_in_every_form_of_input_and_output(
    embedder, token_ids, states
):
    expected = [unit(each.mean(0)) for each in states]
    raw = embedder.api.embeddings.with_raw_response.create(
        model=EMBEDDER, input=TEXTS, encoding_format="float"
    )
    reply = CreateEmbeddingResponse.model_validate_json(raw.text)
    assert [each.index for each in reply.data] == [0, 1, 2, 3]
    assert (reply.model, reply.usage.prompt_tokens) == (EMBEDDER, sum(map(len, token_ids)))
    assert_close([each.embedding for each in reply.data], expected)
    for given, count in [(TEXTS, 4), (TEXTS[0], 1), (token_ids, 4), (token_ids[0], 1)]:
        assert_close(embed(embedder, given), expected[:count])  # the package asks for base64


@pytest.mark.parametrize(
    ("fields", "pooled"),
    [
        ({"pooling": "cls"}, lambda rows: unit(rows[0])),
        ({"pooling": "last", "normalize": False}, lambda rows: rows[-1]),
        ({"pooling": "none", "normalize": False}, lambda rows: rows),
        ({"dimensions": 7}, lambda rows: unit(rows.mean(0)[:7])),
        ({"dimensions": 7, "normalize": False}, lambda rows: rows.mean(0)[:7]),
        ({"dimensions": 7, "pooling": "none"}, lambda rows: unit(rows[:, :7])),
    ],
)
def test_pooling_normalize_and_dimensions(embedder, states, fields, pooled):
    [numbers] = embed(embedder, TEXTS[1], fields, encoding_format="float")
    assert np.shape(numbers) == pooled(states[1]).shape
    assert_close(numbers, pooled(states[1]))
    [text] = embed(embedder, TEXTS[1], fields, encoding_format="base64")
    assert_close(np.frombuffer(base64.b64decode(text), "<f4"), np.ravel(numbers))


def test_a_long_input_is_refused_unless_it_may_be_cut(embedder):
    with pytest.raises(openai.BadRequestError) as raised:
        embed(embedder, ["a", "word " * 600])
    assert raised.value.code == "context_length_exceeded"
    assert_close(*embed(embedder, ["word " * 600, "word " * 600 + "more"], {"truncate": True}))
    assert_close(*embed(embedder, ["word " * 600, "word " * 300], {"truncate_prompt_tokens": -1}))
    assert_close(
        embed(embedder, "one two three four", {"truncate_prompt_tokens": 4}),
        embed(embedder, "one two"),
    )
    status, tokenized = post(embedder, "/tokenize", {"prompt": "word " * 300})
    assert (status, tokenized["max_model_len"]) == (200, 256)
    assert_close(*embed(embedder, ["word " * 300, tokenized["tokens"]], {"truncate": True}))


def test_a_reply_has_a_limit(embedder, monkeypatch):
    monkeypatch.setattr(serving, "MAX_EMBEDDING_BYTES", 4 * 384 * 10)
    assert post(embedder, EMBEDDINGS, {"input": TEXTS})[0] == 200
    assert "shorter `input`" in refusal_of(
        embedder, EMBEDDINGS, {"input": TEXTS, "pooling": "none"}
    )


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (EMBEDDINGS, {}, "input"),
        (EMBEDDINGS, {"input": []}, "`input` must have from 1 to 2048"),
        (EMBEDDINGS, {"input": ["a"] * 2049}, "`input` must have from 1 to 2048"),
        (EMBEDDINGS, {"input": [1, "a"]}, "`input` must be"),
        (EMBEDDINGS, {"input": [[]]}, "empty"),
        (EMBEDDINGS, {"input": [101, 10**30, 102]}, "vocabulary"),
        (
            EMBEDDINGS,
            {"input": "a", "dimensions": 385},
            "`dimensions` must be from 1 to the model's 384",
        ),
        (EMBEDDINGS, {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        (EMBEDDINGS, {"input": "a", "pooling": "score"}, "pooling"),
        (EMBEDDINGS, {"input": "a", "language": "de"}, "language"),
        (
            EMBEDDINGS,
            {"input": "a", "truncate_prompt_tokens": 0},
            "truncate_prompt_tokens must be at least 1",
        ),
        (RERANK, {"query": "a", "documents": ["b"]}, "classifier"),
        (RERANK, {"query": "a", "documents": []}, "`documents` must have"),
        (RERANK, {"query": "a", "documents": [{"image": "b"}]}, "image"),
        (RERANK, {"query": "a", "documents": ["b"], "top_n": -1}, "top_n"),
        (RERANK, {"query": "a" * 9000, "documents": ["b"] * 2048}, "`query`'s length"),
        (
            "/v1/completions",
            {"prompt": "a"},
            "is encoder-only, so it cannot answer /v1/completions; use /v1/embeddings",
        ),
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": "a"}]},
            "is encoder-only",
        ),
        (TRANSCRIPTIONS, {}, "is encoder-only"),
    ],
)
def test_a_bad_call_to_an_encoder_is_a_400_that_names_the_cause(embedder, path, body, cause):
    assert cause in refusal_of(embedder, path, body)


def test_a_batch_file_may_ask_for_embeddings(embedder, states, tmp_path):
    calls = [
        (EMBEDDINGS, {"model": EMBEDDER, "input": TEXTS[:2]}),
        ("/v1/completions", {"prompt": "a"}),
    ]
    source = tmp_path / "in.jsonl"
    target = tmp_path / "out.jsonl"
    source.write_text(
        "\n".join(json.dumps({"custom_id": url, "url": url, "body": body}) for url, body in calls)
    )
    result = baton_here("batch", source, "-o", target, "--server", embedder.grpc_address)
    assert result.returncode == 0, result.stderr
    embedded, completed = [json.loads(row)["response"] for row in target.read_text().splitlines()]
    assert_close(
        [each["embedding"] for each in embedded["body"]["data"]],
        [unit(each.mean(0)) for each in states[:2]],
    )
    assert completed["status_code"] == 400


def test_a_classifiers_logit_is_not_passed_off_as_an_embedding(reranker):
    assert "use /v1/rerank" in refusal_of(reranker, EMBEDDINGS, {"input": "a"})
    assert (
        len(post(reranker, EMBEDDINGS, {"input": "a", "pooling": "cls"})[1]["data"][0]["embedding"])
        == 384
    )


def test_t5_spells_its_tokens_and_counts_its_prompt_alike_in_every_chunk():
    for cluster in serve(T5):
        asked = {
            "prompt": "Translate to German: The house is small.",
            "temperature": 0,
            "max_tokens": 4,
            "logprobs": 1,
        }
        options = {"include_usage": True, "continuous_usage_stats": True}
        chunks = list(
            cluster.api.completions.create(model=T5, stream=True, stream_options=options, **asked)
        )
    assert len({each.usage.prompt_tokens for each in chunks}) == 1
    assert [token for each in chunks[:3] for token in each.choices[0].logprobs.tokens] == [
        " Das",
        " Haus",
        " ist",
    ]


def test_reranking_sorts_by_the_models_scores(reranker):
    pairs = AutoTokenizer.from_pretrained(RERANKER)(
        [QUERY] * 4, TEXTS, padding=True, return_tensors="pt"
    )
    model = AutoModelForSequenceClassification.from_pretrained(RERANKER).requires_grad_(False)
    scores, order = model(**pairs).logits[:, 0].sigmoid().sort(descending=True)
    _, reply = post(reranker, RERANK, {"model": RERANKER, "query": QUERY, "documents": TEXTS})
    assert [(each["index"], each["document"]["text"]) for each in reply["results"]] == [
        (index, TEXTS[index]) for index in order.tolist()
    ]
    assert [each["relevance_score"] for each in reply["results"]] == pytest.approx(
        scores.tolist(), rel=1e-3
    )
    assert reply["usage"]["total_tokens"] == pairs.attention_mask.sum()

    body = {
        "query": QUERY,
        "documents": [{"text": each} for each in TEXTS],
        "top_n": 1,
        "return_documents": False,
    }
    for path in ("/rerank", "/v2/rerank"):
        best = {"index": 3, "relevance_score": pytest.approx(scores[0].item(), rel=1e-3)}
        assert post(reranker, path, body)[1]["results"] == [best]

    long = {"query": QUERY, "documents": ["word " * 600]}
    assert [
        post(reranker, RERANK, long | {"truncate": truncate})[0] for truncate in (False, True)
    ] == [400, 200]


def transcribe(cluster, file, **fields):
    return cluster.api.audio.transcriptions.with_raw_response.create(
        **{"model": WHISPER, "file": file} | fields
    ).text


def test_speech_is_transcribed_in_each_format_of_reply(transcriber):
    assert Transcription.model_validate_json(transcribe(transcriber, SPEECH)).text == SPOKEN
    webm = encode_audio(speech(), "webm", "libopus", 48_000, "stereo")
    assert (
        transcribe(transcriber, webm, language="en", response_format="text", stream=False)
        == SPOKEN + "\n"
    )
    reply = TranscriptionVerbose.model_validate_json(
        transcribe(transcriber, SPEECH, response_format="verbose_json")
    )
    assert (reply.text, reply.language, reply.duration, reply.usage.seconds) == (
        SPOKEN,
        "english",
        3.751,
        4,
    )


def test_the_prompt_the_language_and_the_temperature_reach_the_model(transcriber, monkeypatch):
    service = transcriber._service
    seen = []
    stream = service.stream
    monkeypatch.setattr(
        service, "stream", lambda requests: seen.extend(requests) or stream(requests)
    )
    fields = {"prompt": "Ça va?", "language": "fr", "temperature": 0.25, "extra_body": {"seed": 1}}
    reply = json.loads(transcribe(transcriber, SPEECH, response_format="verbose_json", **fields))
    request = seen[0]
    assert (request.prompt, request.language, reply["language"]) == ("Ça va?", "fr", "french")
    assert (request.sampling.temperature, request.sampling.seed) == (0.25, 1)


def test_a_sentence_across_the_thirtieth_second_is_heard_whole(transcriber):
    samples = np.concatenate([speech(), np.zeros(25 * 16_000, np.int16), speech()])
    assert json.loads(transcribe(transcriber, wav(samples)))["text"] == f"{SPOKEN} {SPOKEN}"


def test_silence_gives_no_text(transcriber):
    assert json.loads(transcribe(transcriber, wav(np.zeros(16_000))))["text"] == ""


def test_a_quiet_room_with_a_knock_gives_no_text(transcriber):
    """It is not steady, so only the model can tell that it has no speech."""
    room = np.random.default_rng(0).normal(0, 10, 5 * 16_000)
    room[30_000:33_000] *= 5
    assert json.loads(transcribe(transcriber, wav(room.round()), language="en"))["text"] == ""


def limit_tokens(transcriber, monkeypatch, max_tokens):
    stream = transcriber._service.stream

    def limited(requests):
        return stream(
            [replace(each, max_tokens=each.max_tokens or max_tokens) for each in requests]
        )

    monkeypatch.setattr(transcriber._service, "stream", limited)


def test_a_text_that_reaches_the_token_limit_is_completed_or_refused(transcriber, monkeypatch):
    twice = wav(np.concatenate([speech(), np.zeros(16_000, np.int16), speech()]))
    limit_tokens(transcriber, monkeypatch, 16)  # enough for one sentence
    assert json.loads(transcribe(transcriber, twice, language="en"))["text"] == f"{SPOKEN} {SPOKEN}"
    limit_tokens(transcriber, monkeypatch, 1)
    with pytest.raises(openai.BadRequestError, match=r"from 0\.0 s to 1\.9 s: .* token limit"):
        transcribe(transcriber, wav(speech()[:30_400]), language="en")


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"response_format": "srt"}, 400, "`response_format` 'srt' is not supported"),
        (
            {"timestamp_granularities": ["word", "segment"]},
            400,
            "`timestamp_granularities` is not supported",
        ),
        (
            {"chunking_strategy": {"type": "server_vad"}},
            400,
            "`chunking_strategy` is not supported",
        ),
        ({"stream": True}, 400, "`stream` is not supported"),
        ({"temperature": "warm"}, 400, "temperature"),
        ({"temperature": "nan"}, 400, "temperature"),
        ({"language": "xx"}, 400, "language"),
        ({"model": "whisper-1"}, 404, "'whisper-1' does not exist"),
        ({"extra_body": {"task": "translate"}}, 400, "`task` is not supported"),
        ({"file": wav(np.ones(16_000))[:20_000]}, 400, "`file` is cut short"),
        ({"file": b"no sound"}, 400, "`file` is broken"),
        ({"file": bytes((25 << 20) + 1)}, 413, "'file' is larger than the limit of 25 MiB"),
        ({"prompt": "a" * 70_000}, 413, "'prompt' is larger than the limit of 64 KiB"),
    ],
)
def test_a_bad_transcription_is_refused_by_name(transcriber, fields, status, cause):
    with pytest.raises(openai.APIStatusError, match=cause) as raised:
        transcribe(transcriber, **{"file": SPEECH} | fields)
    assert raised.value.status_code == status


def test_a_server_without_av_says_so(transcriber, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delitem(sys.modules, "orchestrator.inputs.media.audio_files", raising=False)
    with pytest.raises(openai.APIStatusError, match="need the package av") as raised:
        transcribe(transcriber, SPEECH)
    assert raised.value.status_code == 501


def part(name, data=b"a"):
    return b'--b\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n' % (name, data)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid multipart"),
        (part(b"file"), "not valid multipart"),
        (b"--b\r\nno header\r\n\r\na\r\n--b--", "not valid multipart"),
        (b"--b\r\n\r\na\r\n--b--", "must have a name"),
        (part(b"model") + b"--b--", "`file` is missing"),
        (part(b"file", b"") + b"--b--", "`file` is empty"),
        (part(b"file") * 2 + b"--b--", "'file' twice"),
        (part(b"file") + part(b"prompt", b"\xe9") + b"--b--", "'prompt' is not UTF-8"),
        (part(b"include[]") * 65 + b"--b--", "more than 64 parts"),
    ],
    ids=range(9),
)
def test_a_bad_form_is_a_400(transcriber, body, cause):
    assert cause in refusal_of(transcriber, TRANSCRIPTIONS, body, "multipart/form-data; boundary=b")


def test_a_speech_model_takes_only_forms_and_their_features_count_against_the_budget(
    transcriber, monkeypatch
):
    assert "must be multipart/form-data" in refusal_of(
        transcriber, TRANSCRIPTIONS, {"file": "a.wav"}
    )
    assert f"use {TRANSCRIPTIONS}" in refusal_of(transcriber, EMBEDDINGS, {"input": "a"})
    monkeypatch.setattr(limits, "MAX_HELD_BYTES", 500_000)  # more than the file
    with pytest.raises(openai.RateLimitError):
        transcribe(transcriber, SPEECH)


@pytest.mark.parametrize(
    ("name", "task"), [("embedder", "embed"), ("reranker", "score"), ("transcriber", "transcribe")]
)
def test_the_dashboard_knows_what_the_model_is_for(request, name, task):
    url = request.getfixturevalue(name).http_url + "/dashboard/data"
    with build_opener(ProxyHandler({})).open(url) as reply:
        assert json.load(reply)["task"] == task


def test_token_ids_of_another_tokenizer_are_refused(embedder, token_ids):
    foreign = [32, 2951, 7102]  # inside the vocabulary, but with no [CLS] and no [SEP]
    with pytest.raises(openai.BadRequestError, match=r"at index 1.*check_embedding_ctx_length"):
        embedder.api.embeddings.create(model=EMBEDDER, input=[token_ids[0], foreign])
