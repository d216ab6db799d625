"""Parses the server-sent events of a streamed completion into a `RequestTiming`.

This runs for every token, so it decodes only the few fields that it needs.
"""

from typing import Any

import msgspec

from baton.credentials import redact_key
from orchestrator.cli.bench.timing import Failure, RequestTiming

MAX_MESSAGE_CHARS = 300


class _ChunkChoice(msgspec.Struct):
    """An entry of a chunk's `choices`."""

    text: str | None = None
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct):
    """The `prompt_tokens_details` of a chunk's usage."""

    cached_tokens: int | None = None


class _ChunkUsage(msgspec.Struct):
    """A chunk's `usage`. Its counts are the totals so far."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _CompletionChunk(msgspec.Struct):
    """The JSON of one event in the stream."""

    choices: list[_ChunkChoice] | None = None
    usage: _ChunkUsage | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_CompletionChunk).decode


class CompletionStreamReader:
    """An incremental parser of one response, which records its tokens in a `RequestTiming`."""

    def __init__(self, timing: RequestTiming, api_key: str | None = None) -> None:
        self._timing = timing
        self._api_key = api_key
        self._partial_line = b""
        self._is_complete = False
        self._failure: Failure | None = None

    def feed(self, data: bytes, now: float) -> None:
        """Reads the next bytes of the body, which arrived at `now`. They may end in mid-line."""
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                self._read_event(line[5:].strip(), now)

    def finish(self, now: float) -> Failure | None:
        """Ends the stream. Returns why it was not a whole completion, or None if it was."""
        self.feed(b"\n", now)
        if self._failure:
            return self._failure
        if not self._timing.token_times:
            return Failure("no tokens", "the reply held no streamed tokens")
        if not self._is_complete:
            return Failure("cut off", "the stream ended with no finish_reason or [DONE]")
        return None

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
        if chunk.error and not self._failure:
            message = parse_error_message(event, self._api_key)
            self._failure = Failure("error in the stream", message)
        if chunk.choices:
            self._read_choice(chunk.choices[0], chunk.usage, now)
        if chunk.usage:
            self._read_usage(chunk.usage)

    def _read_choice(self, choice: _ChunkChoice, usage: _ChunkUsage | None, now: float) -> None:
        timing = self._timing
        self._is_complete |= bool(choice.finish_reason)
        num_new_tokens = (usage.completion_tokens or 0) - timing.output_tokens if usage else 0
        # Without usage, an empty chunk counts as a token only in mid-stream, because servers also
        # open and close a stream with one.
        if choice.text or (not usage and timing.token_times and not choice.finish_reason):
            num_new_tokens = max(num_new_tokens, 1)
        if num_new_tokens > 0:
            timing.first_chunk_tokens = timing.first_chunk_tokens or num_new_tokens
            timing.output_tokens += num_new_tokens
            timing.token_times.append(now)

    def _read_usage(self, usage: _ChunkUsage) -> None:
        timing = self._timing
        timing.input_tokens = usage.prompt_tokens or timing.input_tokens
        timing.output_tokens = usage.completion_tokens or timing.output_tokens
        if usage.prompt_tokens_details:
            timing.cached_tokens = usage.prompt_tokens_details.cached_tokens


def parse_error_message(body: bytes, api_key: str | None = None) -> str:
    """Returns an OpenAI error's message, or else the start of the body, as one printable line.

    The key is hidden: some servers quote one that they refuse, and the message goes into reports.
    """
    text = body.decode(errors="replace")
    try:
        error = msgspec.json.decode(text)["error"]
        text = str(error["message"] if isinstance(error, dict) else error)
    except (msgspec.DecodeError, LookupError, TypeError):
        pass
    one_line = " ".join(redact_key(text, api_key).split())
    printable = "".join(filter(str.isprintable, one_line))
    return printable[:MAX_MESSAGE_CHARS] or "no message"
