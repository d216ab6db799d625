"""Serves /v1/audio/transcriptions: parses the form, decodes the audio and builds the response.

`transcriber.py` runs the model.
"""

import math
from functools import partial
from statistics import mode
from typing import ClassVar

import numpy as np

from baton.errors import InvalidRequestError
from baton.request import Request, SamplingConfig
from orchestrator.frontends.limits import SizeReporter
from orchestrator.frontends.openai import field_names, serving
from orchestrator.frontends.openai.errors import HttpError
from orchestrator.frontends.openai.field_names import NeutralValues
from orchestrator.frontends.openai.json_errors import quoted
from orchestrator.frontends.openai.json_fields import Json, parse_object
from orchestrator.frontends.openai.requests import (
    GENERATION_NEUTRAL_VALUES,
    OpenAIRequest,
    convert_vllm_priority,
)
from orchestrator.frontends.openai.transcriber import Transcriber
from orchestrator.service.service import Service
from orchestrator.utils.thread_pools import run_in_audio_pool

_RESPONSE_FORMATS = ("json", "text", "verbose_json")


class TranscriptionRequest(OpenAIRequest, kw_only=True):
    """The fields of a transcription's form, apart from `file`."""

    neutral_values: ClassVar[NeutralValues] = GENERATION_NEUTRAL_VALUES | field_names.TRANSCRIPTION

    language: str | None = None
    task: str | None = None
    prompt: str | None = None
    temperature: float = 0.0
    seed: int | None = None
    response_format: str = "json"
    cache_salt: str = ""
    priority: int = 0


async def transcribe(
    service: Service, file: bytes, fields: dict[str, str], report_size: SizeReporter
) -> Json | str:
    """Transcribes an audio file, and returns JSON or plain text as `response_format` asks.

    The caller must have checked that the model is a speech model.
    """
    body = _parse_form(fields)
    speech = service.speech_processor
    assert speech is not None
    if body.model is not None:
        serving.require_served_model(service, body.model)
    language = speech.resolve_language(body.language)
    task = speech.resolve_task(body.language)
    if body.task not in (None, task):
        raise InvalidRequestError(
            f"request: `task` is not supported; leave it out or set it to the model's, {task}"
        )
    base_request = Request(
        adapter=serving.requested_adapter(service, body),
        language=body.language,
        prompt=body.prompt,
        sampling=SamplingConfig(temperature=body.temperature, seed=body.seed),
        cache_salt=body.cache_salt,
        priority=convert_vllm_priority(body.priority),
    )
    samples = await run_in_audio_pool(partial(_decode_audio, file, speech.extractor.sampling_rate))
    seconds = len(samples) / speech.extractor.sampling_rate
    transcriber = Transcriber(
        service, speech, base_request, lambda num_bytes: report_size(len(file) + num_bytes)
    )
    results = await transcriber.transcribe(samples)
    text = "".join(result.text for result in results).strip()
    if body.response_format == "text":
        return text + "\n"
    response = {"text": text, "usage": {"type": "duration", "seconds": math.ceil(seconds)}}
    if body.response_format == "json":
        return response
    # A window's first output token names the language that the model detected.
    first_tokens = [token for result in results for token in result.output_token_ids[0][:1]]
    detected = list(filter(None, map(speech.token_to_language, first_tokens)))
    # A model that names no language knows only English.
    code = language or mode(detected or ["en"])
    details = {"task": task, "language": _language_name(code), "duration": round(seconds, 3)}
    return details | response


def _parse_form(fields: dict[str, str]) -> TranscriptionRequest:
    # A form spells a list as `name[]` and an object as `name[key]`. An empty field is one that was
    # not filled in.
    given = {name.partition("[")[0]: value for name, value in fields.items() if value}
    body = parse_object(given, TranscriptionRequest, "request", from_strings=True)
    if body.response_format not in _RESPONSE_FORMATS:
        raise InvalidRequestError(
            f"`response_format` {quoted(body.response_format)} is not supported; "
            f"use one of {', '.join(_RESPONSE_FORMATS)}"
        )
    return body


def _decode_audio(file: bytes, sampling_rate: int) -> np.ndarray:
    """Decodes an audio file to mono samples at `sampling_rate`.

    The package av is imported only here, so that everything else works on a machine without it.
    """
    try:
        from orchestrator.inputs.media.audio_files import decode_audio
    except ModuleNotFoundError as error:
        message = f"audio files need the package av on the server (pip install av): {error}"
        raise HttpError(501, message) from error
    return decode_audio(file, sampling_rate)


def _language_name(code: str) -> str:
    """Returns a language's name, since OpenAI responds with "english" and not "en"."""
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    return LANGUAGES.get(code, code)
