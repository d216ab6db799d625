"""Turns Baton's responses and errors into OpenAI's JSON shapes."""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import msgspec

from baton.errors import UnavailableError
from baton.response import FinishReason, Response, Result, Usage
from orchestrator.frontends.event_stream import event

Json = dict[str, Any]

FINISH_REASONS = {
    FinishReason.LENGTH: "length",
    FinishReason.END_ID: "stop",
    FinishReason.STOP_WORDS: "stop",
    FinishReason.TIMED_OUT: "length",  # OpenAI's clients know it as "cut off at a limit of yours"
}
_HOLE = b"\0"  # JSON always escapes it


@dataclass
class Choice:
    """How far the answer to one prompt has come."""

    index: int
    prompt_tokens: int | None = None  # known ahead only where every chunk reports usage
    output_tokens: int = 0
    has_begun: bool = False
    usage: Usage | None = None
    template: list[bytes] | None = None  # a middle chunk's event, cut where its text and its usage go


class Reply(ABC):
    """The answer to one HTTP request, whole or in chunks. It has a choice for each global ID."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: str, global_ids: list[int]) -> None:
        self._head = {"id": f"{self.id_prefix}-{global_ids[0]}", "created": int(time.time()), "model": model}
        self._choices = {global_id: Choice(index) for index, global_id in enumerate(global_ids)}

    def report_usage_continuously(self, prompt_lengths: list[int]) -> None:
        for choice, length in zip(self._choices.values(), prompt_lengths, strict=True):
            choice.prompt_tokens = length

    def whole(self, results: dict[int, Result]) -> Json:
        """From each global ID's only result."""
        choices = []
        for global_id, choice in self._choices.items():
            result = results[global_id]
            choice.usage = result.usage
            choices.append(_choice(choice.index, self._whole_text(result.text), result))
        return self._head | {"object": self.whole_object, "choices": choices, "usage": self._total_usage()}

    def events(self, global_id: int, result: Result) -> list[bytes]:
        """A chunk for each token, with text or without, because load generators count them. At least one."""
        choice = self._choices[global_id]
        new_tokens = len(result.output_token_ids[0])
        events = []
        for _ in range(new_tokens - 1):
            choice.output_tokens += 1
            events.append(self._event(choice, "", None))
        choice.output_tokens += min(new_tokens, 1)
        choice.usage = result.usage
        events.append(self._event(choice, result.text, result if result.finish_reason else None))
        return events

    def usage_chunk(self) -> Json:
        return self._head | {"object": self.chunk_object, "choices": [], "usage": self._total_usage()}

    def _event(self, choice: Choice, text: str, ending: Result | None) -> bytes:
        usage = None
        if choice.prompt_tokens is not None:
            usage = (
                _final_usage([choice.usage]) if choice.usage else _counts(choice.prompt_tokens, choice.output_tokens)
            )
        if choice.template and not ending:
            before, between, after = choice.template
            return b"".join((before, msgspec.json.encode(text), between, msgspec.json.encode(usage), after))
        chunk = self._chunk(choice, text, usage, ending)
        if not ending:
            choice.has_begun = True
            choice.template = event(self._chunk(choice, msgspec.Raw(_HOLE), msgspec.Raw(_HOLE), None)).split(_HOLE)
        return event(chunk)

    def _chunk(self, choice: Choice, text: object, usage: object, ending: Result | None) -> Json:
        choices = [_choice(choice.index, self._chunk_text(text, is_first=not choice.has_begun), ending)]
        return self._head | {"object": self.chunk_object, "choices": choices, "usage": usage}

    def _total_usage(self) -> Json:
        return _final_usage([choice.usage for choice in self._choices.values() if choice.usage])

    @abstractmethod
    def _whole_text(self, text: str) -> Json: ...

    @abstractmethod
    def _chunk_text(self, text: object, is_first: bool) -> Json: ...


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _whole_text(self, text: str) -> Json:
        return {"text": text}

    def _chunk_text(self, text: object, is_first: bool) -> Json:
        return {"text": text}


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _whole_text(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _chunk_text(self, text: object, is_first: bool) -> Json:
        return {"delta": {"role": "assistant", "content": text} if is_first else {"content": text}}


def result_of(response: Response, has_allotted_time: bool) -> Result:
    """Raises for an answer that was cut short unasked: no OpenAI finish reason says so."""
    result = response.result
    if result is None:
        raise UnavailableError(f"request {response.global_id} failed: {response.error}")
    reason = result.finish_reason
    if result.is_final and not (has_allotted_time if reason is FinishReason.TIMED_OUT else reason in FINISH_REASONS):
        raise UnavailableError(f"request {response.global_id} ended early: {reason}")
    return result


def model_card(name: str, max_seq_len: int, created: int) -> Json:
    return {"id": name, "object": "model", "created": created, "owned_by": "baton", "max_model_len": max_seq_len}


def _choice(index: int, text: Json, result: Result | None) -> Json:
    choice = {"index": index, **text, "logprobs": None, "finish_reason": None}
    if result and result.finish_reason:
        matched = result.stop_reason  # over HTTP, a stop string or a single stop token
        if result.finish_reason is FinishReason.TIMED_OUT:
            matched = result.finish_reason.value
        choice["finish_reason"] = FINISH_REASONS[result.finish_reason]
        choice["stop_reason"] = matched[0] if isinstance(matched, list) else matched
    return choice


def _counts(prompt_tokens: int, output_tokens: int) -> Json:
    total = prompt_tokens + output_tokens
    return {"prompt_tokens": prompt_tokens, "completion_tokens": output_tokens, "total_tokens": total}


def _final_usage(usages: list[Usage]) -> Json:
    counts = _counts(sum(each.prompt_tokens for each in usages), sum(each.output_tokens for each in usages))
    return counts | {"prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in usages)}}
