"""OpenAI's transcriptions: from a form with a sound file to its text."""

import math
from functools import partial
from statistics import mode
from typing import ClassVar

import numpy as np

from baton.errors import InvalidRequestError
from baton.request import Request, SamplingConfig
from orchestrator.frontends.openai import field_names, serving
from orchestrator.frontends.openai.errors import HttpError
from orchestrator.frontends.openai.field_names import NeutralValues
from orchestrator.frontends.openai.json_errors import quoted
from orchestrator.frontends.openai.json_fields import Json, convert
from orchestrator.frontends.openai.requests import GENERATION_NEUTRAL, Body, priority_from_rank
from orchestrator.frontends.openai.transcriber import Transcriber
from orchestrator.service.service import Service
from orchestrator.utils.thread_pools import in_audio_lane

_FORMATS = ("json", "text", "verbose_json")


class TranscriptionBody(Body, kw_only=True):
    neutral: ClassVar[NeutralValues] = GENERATION_NEUTRAL | field_names.TRANSCRIPTION

    language: str | None = None
    task: str | None = None
    prompt: str | None = None
    temperature: float = 0.0
    seed: int | None = None
    response_format: str = "json"
    cache_salt: str = ""
    priority: int = 0


async def transcribe(
    service: Service, file: bytes, fields: dict[str, str], hold: serving.Hold
) -> Json | str:
    """For a speech model."""
    body = _body_of(fields)
    speech = service.intake_speech
    assert speech is not None
    if body.model is not None:
        serving.require_served(service, body.model)
    language = speech.language_for(body.language)
    task = speech.task_for(body.language)
    if body.task not in (None, task):
        raise InvalidRequestError(
            f"request: `task` is not supported; leave it out or set it to the model's, {task}"
        )
    settings = Request(
        adapter=serving.adapter_for(service, body),
        language=body.language,
        prompt=body.prompt,
        sampling=SamplingConfig(temperature=body.temperature, seed=body.seed),
        cache_salt=body.cache_salt,
        priority=priority_from_rank(body.priority),
    )
    samples = await in_audio_lane(partial(_decode_audio, file, speech.extractor.sampling_rate))
    seconds = len(samples) / speech.extractor.sampling_rate
    transcriber = Transcriber(
        service, speech, settings, lambda num_bytes: hold(len(file) + num_bytes)
    )
    results = await transcriber.transcribe(samples)
    text = "".join(result.text for result in results).strip()
    if body.response_format == "text":
        return text + "\n"
    reply = {"text": text, "usage": {"type": "duration", "seconds": math.ceil(seconds)}}
    if body.response_format == "json":
        return reply
    heard = [
        speech.language_of(token) for result in results for token in result.output_token_ids[0][:1]
    ]
    # a model that names none has only English
    code = language or mode([each for each in heard if each] or ["en"])
    return {"task": task, "language": _name_of(code), "duration": round(seconds, 3)} | reply


def _body_of(fields: dict[str, str]) -> TranscriptionBody:
    # A form spells a list as `name[]` and an object as `name[key]`, and an empty field is one that was not filled in.
    given = {name.partition("[")[0]: value for name, value in fields.items() if value}
    body = convert(given, TranscriptionBody, "request", from_strings=True)
    if body.response_format not in _FORMATS:
        raise InvalidRequestError(
            f"`response_format` {quoted(body.response_format)} is not supported; use one of {', '.join(_FORMATS)}"
        )
    return body


def _decode_audio(file: bytes, rate: int) -> np.ndarray:
    """Imports av only now, so that everything but sound files works on a machine without it."""
    try:
        from orchestrator.inputs.media.audio_files import decode_audio
    except ModuleNotFoundError as error:
        message = f"sound files need the package av on the server (pip install av): {error}"
        raise HttpError(501, message) from error
    return decode_audio(file, rate)


def _name_of(language: str) -> str:
    """OpenAI answers "english", not "en"."""
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    return LANGUAGES.get(language, language)
