"""Whisper's decoder prompt for a configured language and task, compared with transformers'."""

from types import SimpleNamespace

import pytest
from transformers import GenerationConfig
from transformers.models.whisper.generation_whisper import WhisperGenerationMixin

from baton import ConfigError, EncoderInput, InvalidRequestError, Request
from orchestrator.inputs.media.speech import SpeechInputProcessor
from tests.support.encoder_models import VOCAB_SIZE, WHISPER_CONVENTIONS


def make_processor(configured):
    spec = SimpleNamespace(vocab_size=VOCAB_SIZE, max_positions=41)
    encoder_spec = SimpleNamespace(max_length=1, num_mel_bins=1, num_frames=1)
    return SpeechInputProcessor(
        spec, encoder_spec, WHISPER_CONVENTIONS | configured, extractor=None
    )


def decoder_prompt(configured, language):
    request = Request(encoder_input=EncoderInput(features=bytes(4)), language=language)
    return (
        make_processor(configured).parse(request, tokenize=None, limits=None).prompt_token_ids[1:]
    )


@pytest.mark.parametrize("language", [None, "de", "German"])
@pytest.mark.parametrize(
    "configured",
    [
        {"language": "french"},
        {"language": "<|fr|>", "task": "translate"},
        {"forced_decoder_ids": [[1, 194], [2, 196], [3, 199]]},
        {"forced_decoder_ids": [[1, 193], [2, 196]], "language": "fr"},
    ],
    ids=str,
)
def test_the_configured_language_and_task_are_read(configured, language):
    requested = {"language": language} if language else {}
    config = GenerationConfig(
        **WHISPER_CONVENTIONS | configured | requested, return_timestamps=False
    )
    model = SimpleNamespace(device="cpu")
    [expected] = WhisperGenerationMixin._retrieve_init_tokens(
        model, None, 1, config, None, 1, {}
    ).tolist()
    assert decoder_prompt(configured, language) == expected


def test_a_locale_names_its_language_and_an_open_language_is_detected():
    assert decoder_prompt({}, "fr-CA") == [191, 194, 195, 199]
    assert decoder_prompt({"forced_decoder_ids": [[1, None], [2, 195]]}, None) == [191]


def test_a_language_or_task_that_the_model_lacks_is_refused_at_start():
    with pytest.raises(InvalidRequestError, match="'swedish', and the model knows de, en, fr"):
        make_processor({"language": "swedish"})
    with pytest.raises(ConfigError, match="set it to transcribe or translate"):
        make_processor({"task": "sing"})
