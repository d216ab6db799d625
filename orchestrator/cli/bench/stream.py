"""Turns the bytes of a streamed completion into a timeline. This runs for every token, so it does little."""

from typing import Any

import msgspec

from baton.credentials import without_key
from orchestrator.cli.bench.timeline import Failure, RequestTiming

MAX_MESSAGE_CHARS = 300


class _Choice(msgspec.Struct):
    text: str | None = None
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class StreamReader:
    def __init__(self, timeline: RequestTiming, api_key: str | None = None) -> None:
        self._timeline = timeline
        self._api_key = api_key
        self._partial_line = b""
        self._is_complete = False
        self._failure: Failure | None = None

    def feed(self, data: bytes, now: float) -> None:
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                self._read_event(line[5:].strip(), now)

    def end(self, now: float) -> Failure | None:
        """Why the stream was no whole answer, if it was not."""
        self.feed(b"\n", now)
        if self._failure:
            return self._failure
        if not self._timeline.token_times:
            return Failure("no tokens", "the reply held no streamed tokens")
        return (
            None
            if self._is_complete
            else Failure("cut off", "the stream ended with no finish_reason or [DONE]")
        )

    def _read_event(self, event: bytes, now: float) -> None:
        if event in (b"[DONE]", b""):
            self._is_complete |= bool(event)
            return
        try:
            # A token may be part of a character, and some servers send it as it is.
            chunk = _decode_chunk(event.decode(errors="replace"))
        except msgspec.DecodeError as error:
            self._failure = self._failure or Failure("bad chunk", str(error))
            return
        if chunk.error:
            self._failure = self._failure or Failure(
                "error in the stream", error_message(event, self._api_key)
            )
        if chunk.choices:
            self._read_choice(chunk.choices[0], chunk.usage, now)
        if chunk.usage:
            self._read_usage(chunk.usage)

    def _read_choice(self, choice: _Choice, usage: _Usage | None, now: float) -> None:
        timeline = self._timeline
        self._is_complete |= bool(choice.finish_reason)
        new_tokens = (usage.completion_tokens or 0) - timeline.output_tokens if usage else 0
        # Without a count, an empty chunk is a token only in mid-answer: servers also open and close with one.
        if choice.text or (not usage and timeline.token_times and not choice.finish_reason):
            new_tokens = max(new_tokens, 1)
        if new_tokens > 0:
            timeline.first_chunk_tokens = timeline.first_chunk_tokens or new_tokens
            timeline.output_tokens += new_tokens
            timeline.token_times.append(now)

    def _read_usage(self, usage: _Usage) -> None:
        timeline = self._timeline
        timeline.input_tokens = usage.prompt_tokens or timeline.input_tokens
        timeline.output_tokens = usage.completion_tokens or timeline.output_tokens
        if usage.prompt_tokens_details:
            timeline.cached_tokens = usage.prompt_tokens_details.cached_tokens


def error_message(body: bytes, api_key: str | None = None) -> str:
    """The message in OpenAI's error shape, or else the start of the body, as one printable line.

    Some servers quote the key that they refuse, and the message goes into reports, so the key is hidden.
    """
    text = body.decode(errors="replace")
    try:
        error = msgspec.json.decode(text)["error"]
        text = str(error["message"] if isinstance(error, dict) else error)
    except (msgspec.DecodeError, LookupError, TypeError):
        pass
    text = without_key(text, api_key)
    return (
        "".join(filter(str.isprintable, " ".join(text.split())))[:MAX_MESSAGE_CHARS] or "no message"
    )
