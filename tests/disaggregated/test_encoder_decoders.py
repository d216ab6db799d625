"""T5 and Whisper give transformers' tokens, and the same ones mixed, split and on failover."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
    AutoProcessor,
    AutoTokenizer,
)

from baton import (
    ConfigError,
    EncoderInput,
    InvalidRequestError,
    OutputConfig,
    Pooling,
    Request,
    RequestType,
    SamplingConfig,
)
from baton.config import SpeculativeConfig
from baton.messages import BeamStep, PromptScores, Token
from tests.support.audio import SPOKEN, speech
from tests.support.checkpoints import edit_tensors
from tests.support.encoder_models import (
    AUDIO_ROWS,
    MEL_BINS,
    T5,
    VOCAB_SIZE,
    WHISPER,
    download_model,
    save_tiny,
    serving,
)
from tests.support.features import by_sequence
from tests.support.pipeline import worker

pytestmark = pytest.mark.slow


GREEDY = SamplingConfig(temperature=0)
NUM_TOKENS = 25  # past the distance at which T5's positions share a bucket
SOURCES = [
    random.Random(length).choices(range(2, VOCAB_SIZE), k=length) for length in (1, 16, 45, 70)
]
SOURCE = SOURCES[2]
MASK = [index % 3 != 1 for index in range(len(SOURCE))]
FEATURES = torch.randn(2, MEL_BINS, 2 * AUDIO_ROWS, generator=torch.Generator().manual_seed(0))


def translation(source=SOURCE, **fields):
    fields = {
        "input_token_ids": source,
        "max_tokens": NUM_TOKENS,
        "ignore_eos": True,
        "sampling": GREEDY,
    } | fields
    return Request(**fields)


def transcription(features=FEATURES[0], **fields):
    return Request(
        encoder_input=EncoderInput(features=features.numpy().tobytes()),
        **{"sampling": GREEDY} | fields,
    )


VARIED = {
    "greedy": translation(),
    "sampled": translation(
        sampling=SamplingConfig(temperature=1.5, seed=3, repetition_penalty=1.3)
    ),
    "sequences": translation(
        sampling=SamplingConfig(temperature=1.5, seed=3, num_return_sequences=3)
    ),
    "beams": translation(sampling=SamplingConfig(beam_width=3)),
    "a decoder's prompt": translation(
        [0, *SOURCES[1]], encoder_input=EncoderInput(token_ids=SOURCE)
    ),
    "a mask": translation(encoder_input=EncoderInput(cross_attention_mask=MASK)),
    "the encoder's output": translation(output=OutputConfig(encoder_output=True, log_probs=2)),
}


def tokens_of(cluster, requests):
    return [responses[-1].result.output_token_ids[0] for responses in cluster.serve(requests)]


def greedy(model, source, decoder_ids=(0,), **inputs):
    """Returns transformers' greedy tokens, without `generate`, whose settings would take part."""
    decoder_ids = list(decoder_ids)
    start = len(decoder_ids)
    for _ in range(NUM_TOKENS):
        logits = model(
            torch.tensor([source]), decoder_input_ids=torch.tensor([decoder_ids]), **inputs
        ).logits
        decoder_ids.append(logits[0, -1].argmax().item())
    return decoder_ids[start:]


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    folder = tmp_path_factory.mktemp("t5")
    settings = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
    return folder, save_tiny(folder, AutoModelForSeq2SeqLM, "t5", **settings).requires_grad_(False)


@pytest.fixture(scope="module")
def mixed(t5):
    with serving(t5[0], mixed=[worker(reuse=False)]) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def split(t5):
    generation = [worker(tokens_per_block=24)] * 2
    with serving(t5[0], context=[worker(max_num_tokens=20)], generation=generation) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    model = save_tiny(folder, AutoModelForSpeechSeq2Seq, "whisper")
    with serving(folder, context=[worker(max_num_tokens=20)], generation=[worker()] * 2) as cluster:
        yield cluster, model


def test_t5_gives_the_tokens_of_transformers(t5, mixed):
    expected = [greedy(t5[1], source) for source in SOURCES]
    assert tokens_of(mixed, map(translation, SOURCES)) == expected
    assert len(set(map(tuple, expected))) == len(SOURCES)
    assert tokens_of(mixed, [VARIED["a decoder's prompt"]]) == [
        greedy(t5[1], SOURCE, [0, *SOURCES[1]])
    ]


def test_the_first_t5_with_relu_and_tied_embeddings_gives_their_log_probs(tmp_path):
    model = save_tiny(tmp_path, AutoModelForSeq2SeqLM, "t5").requires_grad_(False)
    with serving(tmp_path, mixed=[worker()]) as cluster:
        [result] = cluster.results(translation(output=OutputConfig(generation_logits=True)))
    decoder_ids = torch.tensor([[0, *result.output_token_ids[0][:-1]]])
    expected = model(torch.tensor([SOURCE]), decoder_input_ids=decoder_ids).logits[0]
    np.testing.assert_allclose(result.generation_logits[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    "mlp",
    [{"feed_forward_proj": "gated-gelu", "dense_act_fn": "silu"}, {"dense_act_fn": "gelu"}],
    ids=str,
)
def test_t5_obeys_dense_act_fn_and_tables_that_differ_from_the_shared_one(tmp_path, mlp):
    save_tiny(tmp_path, AutoModelForSeq2SeqLM, "t5", **mlp)
    tables = torch.randn(2, VOCAB_SIZE, 48, generator=torch.Generator().manual_seed(1))
    edit_tensors(
        tmp_path,
        {"encoder.embed_tokens.weight": tables[0], "decoder.embed_tokens.weight": tables[1]},
    )
    model = AutoModelForSeq2SeqLM.from_pretrained(tmp_path).requires_grad_(False)
    with serving(tmp_path, mixed=[worker()]) as cluster:
        [result] = cluster.results(
            translation(max_tokens=4, output=OutputConfig(generation_logits=True))
        )
    decoder_ids = torch.tensor([[0, *result.output_token_ids[0][:-1]]])
    expected = model(torch.tensor([SOURCE]), decoder_input_ids=decoder_ids).logits[0]
    np.testing.assert_allclose(result.generation_logits[0], expected, atol=1e-4)


def test_whisper_with_a_head_of_its_own(tmp_path):
    save_tiny(tmp_path, AutoModelForSpeechSeq2Seq, "whisper")
    edit_tensors(
        tmp_path,
        {
            "proj_out.weight": torch.randn(
                VOCAB_SIZE, 48, generator=torch.Generator().manual_seed(1)
            )
        },
    )
    model = AutoModelForSpeechSeq2Seq.from_pretrained(tmp_path).requires_grad_(False)
    request = transcription(
        input_token_ids=[191, 5], max_tokens=1, output=OutputConfig(generation_logits=True)
    )
    with serving(tmp_path, mixed=[worker()]) as cluster:
        [result] = cluster.results(request)
    expected = model(FEATURES[:1], decoder_input_ids=torch.tensor([[191, 5]])).logits[0, -1:]
    np.testing.assert_allclose(result.generation_logits[0], expected, atol=1e-3)


@pytest.mark.parametrize(
    ("encoder_input", "visible"),
    [
        (EncoderInput(), [True] * len(SOURCE)),
        (EncoderInput(cross_attention_mask=MASK), MASK),
        (EncoderInput(output_length=7), [index < 7 for index in range(len(SOURCE))]),
    ],
)
def test_the_decoder_sees_and_returns_the_rows_that_are_asked_for(
    t5, split, encoder_input, visible
):
    [result] = split.results(
        translation(encoder_input=encoder_input, output=OutputConfig(encoder_output=True))
    )
    encoded = t5[1].encoder(torch.tensor([SOURCE]))
    np.testing.assert_allclose(result.embeddings, encoded.last_hidden_state[0, visible], atol=1e-4)
    expected = greedy(
        t5[1], SOURCE, encoder_outputs=encoded, attention_mask=torch.tensor([visible])
    )
    assert result.output_token_ids == [expected]


def test_skipping_cross_attention_leaves_those_layers_out(t5, split):
    [tokens] = tokens_of(
        split, [translation([0, 9, 8], encoder_input=EncoderInput(skip_cross_attention=True))]
    )
    outputs = [block.layer[1].EncDecAttention.o for block in t5[1].decoder.block]
    hooks = [
        projection.register_forward_hook(lambda module, inputs, output: 0 * output)
        for projection in outputs
    ]
    expected = greedy(t5[1], SOURCE, [0, 9, 8])
    for hook in hooks:
        hook.remove()
    assert tokens == expected != greedy(t5[1], SOURCE, [0, 9, 8])


@pytest.mark.parametrize("name", VARIED)
def test_split_from_the_cache_and_after_a_death_as_mixed(mixed, split, name):
    request = replace(VARIED[name], streaming=True, cache_salt=name)
    expected = by_sequence(mixed.serve([request])[0])
    before = [split.stats(f"generation-{index}").prefill_tokens for index in (0, 1)]
    [cold] = split.serve([request])
    [warm] = split.serve([request])
    assert by_sequence(cold) == by_sequence(warm) == expected
    assert [split.stats(f"generation-{index}").prefill_tokens for index in (0, 1)] == before
    # Each encoder row has 3 layers of K and V, each of 64 float32 numbers.
    assert cold[-1].result.usage.kv_bytes_moved >= sum(MASK) * 3 * 2 * 64 * 4

    global_id = split.start(request)
    dead = split.kill_at(lambda event: isinstance(event, Token | BeamStep) and event.position == 3)
    assert by_sequence(split.finish(global_id)) == expected
    split.restore(dead)


def test_a_generation_worker_encodes_for_itself_once_the_context_worker_is_dead(mixed, split):
    request = replace(VARIED["the encoder's output"], cache_salt="no context worker")
    global_id = split.start(request)
    dead = split.kill_at(lambda event: isinstance(event, PromptScores) and event.start > 0)
    assert by_sequence(split.finish(global_id)) == by_sequence(mixed.serve([request])[0])
    split.restore(dead)


def test_only_the_whole_input_is_a_cache_hit(t5, split):
    """Each row of the encoder's output depends on the tokens after it too."""
    longer = [*SOURCE, 5]
    usages = [
        split.results(translation(source, cache_salt="hits"))[0].usage
        for source in (SOURCE, longer, SOURCE)
    ]
    assert [usage.cached_tokens for usage in usages] == [0, 0, 32]
    assert tokens_of(split, [translation(longer, cache_salt="hits")]) == [greedy(t5[1], longer)]


def test_in_two_phases(mixed, split):
    request = translation(type=RequestType.CONTEXT_ONLY)
    [first] = split.finish(split.start(request))
    [rest] = tokens_of(split, [request.for_generation(first.result.context_phase_params)])
    assert [first.result.output_token_ids[0] + rest] == tokens_of(mixed, [translation()])


@pytest.mark.parametrize("kind", ["NGram", "Lookahead"])
def test_all_at_once_with_speculation_in_pools_too_small_for_them(t5, mixed, kind):
    requests = [replace(request, cache_salt=name) for name, request in VARIED.items()]
    speculation = SpeculativeConfig(decoding_type=kind, adaptive=False)
    small = {"pool_tokens": 192, "max_num_tokens": 30, "host_bytes": 1 << 20}
    with serving(
        t5[0],
        context=[worker(**small)],
        generation=[worker(**small, speculative_config=speculation)],
    ) as crowded:
        assert list(map(by_sequence, crowded.serve(requests))) == list(
            map(by_sequence, mixed.serve(requests))
        )
        assert crowded.stats("generation-0").draft_tokens > 0


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"encoder_input": EncoderInput(features=b"1234")}, "the model's encoder reads tokens"),
        ({"encoder_input": EncoderInput(token_ids=[])}, "the encoder's input is empty"),
        (
            {"encoder_input": EncoderInput(token_ids=[VOCAB_SIZE])},
            "in the encoder's input is outside the vocabulary",
        ),
        (
            {"encoder_input": EncoderInput(token_ids=[5] * 5000, output_length=1)},
            "the encoder's input has 5000",
        ),
        ({"encoder_input": EncoderInput(output_length=46)}, "output_length must be from 1 to 45"),
        (
            {"encoder_input": EncoderInput(cross_attention_mask=[True])},
            "has 1 entries for the encoder's 45 rows",
        ),
        ({"encoder_input": EncoderInput(cross_attention_mask=[False] * 45)}, "hides every row"),
        (
            {"encoder_input": EncoderInput(token_ids=[5], skip_cross_attention=True)},
            "combined with token_ids",
        ),
        ({"output": OutputConfig(prompt_log_probs=1)}, "prompt_log_probs cannot be used"),
        ({"pooling": Pooling()}, "pooling cannot be used"),
        ({"language": "de"}, "language cannot be used"),
    ],
)
def test_what_t5_cannot_take_is_refused_by_name(mixed, fields, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        mixed.start(translation(**fields))


def test_a_draft_model_is_refused_at_start(t5):
    speculation = SpeculativeConfig(decoding_type="DraftTarget", speculative_model=str(t5[0]))
    with pytest.raises(ConfigError, match="speculative_model"):
        serving(t5[0], mixed=[worker(speculative_config=speculation)])


@pytest.mark.parametrize("language", ["fr", None])
def test_whisper_gives_the_tokens_of_transformers_also_after_a_death(whisper, language):
    cluster, model = whisper
    for features in FEATURES:
        options = {
            "language": language,
            "task": "transcribe",
            "max_new_tokens": 20,
            "return_dict_in_generate": True,
        }
        expected = (
            model.generate(features[None], **options).sequences[0, 4 if language else 1 :].tolist()
        )
        request = transcription(features, language=language, max_tokens=len(expected))
        assert tokens_of(cluster, [request]) == [expected]

        global_id = cluster.start(request)
        dead = cluster.kill_at(lambda event: isinstance(event, Token) and event.position == 2)
        assert cluster.finish(global_id)[-1].result.output_token_ids == [expected]
        cluster.restore(dead)


def test_whisper_stops_where_its_decoders_positions_end(whisper):
    [result] = whisper[0].results(transcription(language="en", ignore_eos=True))
    assert (len(result.output_token_ids[0]), result.finish_reason) == (40 - 4, "length")


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (Request(input_token_ids=[5]), "it needs encoder_input.features"),
        (transcription(FEATURES[0, :, 1:]), "which are not 10 x 74 float32 numbers"),
        (transcription(FEATURES[0] / 0), "only finite numbers"),
        (transcription(language="sv"), "the model knows de, en, fr"),
        (transcription(input_token_ids=[191] * 40), "40 tokens besides the audio"),
        (transcription(sampling=SamplingConfig(beam_width=2)), "beams and grammars need language"),
    ],
)
def test_what_whisper_cannot_take_is_refused_by_name(whisper, request_, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        whisper[0].start(request_)


def check_everywhere(folder, requests, expected):
    """Checks the tokens mixed, split, and after a failover. Returns the first request's text."""
    settings = worker(dtype="float32")
    with serving(folder, mixed=[settings]) as cluster:
        assert tokens_of(cluster, requests) == expected
    with serving(folder, context=[settings], generation=[settings] * 2) as cluster:
        assert tokens_of(cluster, requests) == expected
        global_id = cluster.start(requests[0])
        cluster.kill_at(lambda event: isinstance(event, Token) and event.position == 4)
        [response] = cluster.finish(global_id)
    assert response.result.output_token_ids == expected[:1]
    return response.result.text


def test_the_real_t5():
    folder = download_model(T5)
    model = AutoModelForSeq2SeqLM.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    texts = [
        "Translate to German: The house is wonderful, and my friends are coming tomorrow.",
        "Summarize: "
        + "The first runner carries the baton for one lap, and then hands it on. " * 12,
    ]
    expected = [
        model.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=20)[0, 1:]
        for text in texts
    ]
    requests = [Request(prompt=text, max_tokens=20, sampling=GREEDY) for text in texts]
    output_text = check_everywhere(folder, requests, [tokens.tolist() for tokens in expected])
    assert output_text == tokenizer.decode(expected[0], skip_special_tokens=True)


def test_the_real_whisper():
    folder = download_model(WHISPER)
    inputs = AutoProcessor.from_pretrained(folder)(
        speech() / 32768, sampling_rate=16_000, return_tensors="pt"
    )
    model = AutoModelForSpeechSeq2Seq.from_pretrained(folder)
    expected = (
        model.generate(inputs.input_features, return_dict_in_generate=True)
        .sequences[0, 1:]
        .tolist()
    )
    assert (
        check_everywhere(folder, [transcription(inputs.input_features[0])], [expected]).strip()
        == SPOKEN
    )
