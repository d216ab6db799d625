"""Turns Baton's responses and errors into OpenAI's JSON shapes."""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import ClassVar

import msgspec

from baton.errors import UnavailableError
from baton.response import (
    FinishReason,
    LogProb,
    Response,
    Result,
    Timings,
    ToolCall,
    Usage,
    error_type,
)
from orchestrator.frontends.openai.event_stream import event
from orchestrator.frontends.openai.json_fields import Json
from orchestrator.frontends.openai.log_probs import LogProbWriter
from orchestrator.frontends.openai.reasoning_filter import ReasoningFilter
from orchestrator.frontends.openai.requests import ChatBody, CompletionBody, GenerationBody
from orchestrator.outputs.copies import BLANK_RESULT

FINISH_REASONS = {
    FinishReason.LENGTH: "length",
    FinishReason.END_ID: "stop",
    FinishReason.STOP_WORDS: "stop",
    FinishReason.TIMED_OUT: "length",  # OpenAI's clients know it as "cut off at a limit of yours"
}
_HOLE = b"\0"  # JSON always escapes it


@dataclass
class EchoedPrompt:
    # known ahead only where the reply needs them
    token_ids: list[int] = field(default_factory=list)
    text: str = ""  # likewise
    length: int = 0  # with virtual tokens, and an encoder's rows
    log_probs: list[LogProb] = field(default_factory=list)
    usage: Usage | None = None
    timings: Timings | None = None


@dataclass
class ResponseChoice:
    """How far one sequence has come."""

    index: int
    prompt: EchoedPrompt
    output_tokens: int = 0
    text_offset: int = 0
    has_begun: bool = False
    has_calls: bool = False
    reasoning_filter: ReasoningFilter | None = None
    # a middle chunk's event, cut where its text and its usage go
    template: list[bytes] | None = None


class OpenAIResponse(ABC):
    """The answer to one HTTP request, whole or in chunks. It has `n` choices for each global ID."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self,
        model: str,
        prompts: dict[int, EchoedPrompt],
        body: GenerationBody,
        writer: LogProbWriter,
    ) -> None:
        self._head = {
            "id": f"{self.id_prefix}-{next(iter(prompts))}",
            "created": int(time.time()),
            "model": model,
        }
        self._prompts = prompts
        self._body = body
        self._writer = writer
        self.ends_with_usage = body.stream_options.include_usage or body.return_timings
        self._counts_continuously = body.stream_options.continuous_usage_stats
        echoes_log_probs = (
            isinstance(body, CompletionBody) and body.echo and body.logprobs is not None
        )
        self.num_echoes_due = len(prompts) * body.n if echoes_log_probs else 0
        self._choices = {
            global_id: [ResponseChoice(number * body.n + index, prompt) for index in range(body.n)]
            for number, (global_id, prompt) in enumerate(prompts.items())
        }

    def encode_choices(self, global_id: int, result: Result) -> dict[int, msgspec.Raw]:
        """The finished choices of a sequence's only result, by index. Log-probs take less memory as JSON."""
        return {
            choice.index: msgspec.Raw(
                msgspec.json.encode(_choice(choice, self._content(choice, part), part))
            )
            for choice, part in self._parts(global_id, result)
        }

    def whole(self, choices: dict[int, msgspec.Raw]) -> Json:
        """Takes what `encode_choices` gave for every result."""
        in_order = [choices[index] for index in sorted(choices)]
        return self._head | {"object": self.whole_object, "choices": in_order} | self._totals()

    def events(self, global_id: int, result: Result) -> list[bytes]:
        """A chunk for each token, with text or without, because load generators count them. At least one."""
        choice = self._choices[global_id][result.sequence_index]
        # most results
        if choice.template and len(result.output_token_ids[0]) == 1 and _has_only_text(result):
            choice.output_tokens += 1
            return [self._from_template(choice, choice.template, result.text)]
        events = []
        for choice, part in self._parts(global_id, result):
            new_tokens = len(part.output_token_ids[0])
            for _ in range(new_tokens - 1):
                choice.output_tokens += 1
                events.append(self._event(choice, BLANK_RESULT))
            choice.output_tokens += min(new_tokens, 1)
            events.append(self._event(choice, part))
        return events

    def usage_chunk(self) -> Json:
        return self._head | {"object": self.chunk_object, "choices": []} | self._totals()

    def _parts(self, global_id: int, result: Result) -> list[tuple[ResponseChoice, Result]]:
        prompt = self._prompts[global_id]
        choices = self._choices[global_id]
        prompt.log_probs = prompt.log_probs or result.prompt_log_probs
        prompt.usage = result.usage
        prompt.timings = result.timings
        if result.beams:
            return [
                (choices[index], _beam_result(result, index)) for index in range(len(result.beams))
            ]
        return [(choices[result.sequence_index], result)]

    def _event(self, choice: ResponseChoice, result: Result) -> bytes:
        if choice.template and _has_only_text(result):
            return self._from_template(choice, choice.template, result.text)
        usage = self._usage_so_far(choice) if self._counts_continuously else None
        chunk = self._chunk(_choice(choice, self._content(choice, result), result), usage)
        chunk |= self._take_opening_fields()
        # the template has no place for IDs
        if not choice.has_begun and not self._body.return_token_ids:
            hole = msgspec.Raw(_HOLE)
            choice.template = event(
                self._chunk(_choice(choice, self._plain(hole), BLANK_RESULT), hole)
            ).split(_HOLE)
        choice.has_begun = True
        return event(chunk)

    def _take_opening_fields(self) -> Json:
        """The top-level fields that only a whole reply or the first chunk of a stream has."""
        return {}

    def _token_ids(self, result: Result) -> Json:
        return {"token_ids": result.output_token_ids[0]} if self._body.return_token_ids else {}

    def _from_template(self, choice: ResponseChoice, template: list[bytes], text: str) -> bytes:
        before, between, after = template
        usage = (
            msgspec.json.encode(self._usage_so_far(choice))
            if self._counts_continuously
            else b"null"
        )
        return b"".join((before, msgspec.json.encode(text), between, usage, after))

    def _chunk(self, choice: Json, usage: object) -> Json:
        return self._head | {"object": self.chunk_object, "choices": [choice], "usage": usage}

    def _usage_so_far(self, choice: ResponseChoice) -> Json:
        if choice.prompt.usage and self._body.n == 1:
            return _final_usage([choice.prompt.usage])
        return _counts(choice.prompt.length, choice.output_tokens)

    def _totals(self) -> Json:
        prompts = self._prompts.values()
        totals = {"usage": _final_usage([prompt.usage for prompt in prompts if prompt.usage])}
        return (
            totals | {"timings": [prompt.timings for prompt in prompts]}
            if self._body.return_timings
            else totals
        )

    def _prompt_log_probs(self, prompt: EchoedPrompt) -> Json:
        num_top = self._body.prompt_logprobs
        return (
            {}
            if num_top is None
            else {"prompt_logprobs": self._writer.of_prompt(prompt.log_probs, num_top)}
        )

    @abstractmethod
    def _content(self, choice: ResponseChoice, result: Result) -> Json:
        """The fields of a choice that tell what the result has."""

    @abstractmethod
    def _plain(self, text: object) -> Json:
        """The same for a middle chunk with nothing but text."""


class CompletionResponse(OpenAIResponse):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    _body: CompletionBody

    def _parts(self, global_id: int, result: Result) -> list[tuple[ResponseChoice, Result]]:
        if not self._body.only_echoes:
            return super()._parts(global_id, result)
        usage = result.usage and replace(result.usage, output_tokens=0)
        nothing = replace(BLANK_RESULT, finish_reason=FinishReason.LENGTH)
        return [
            (choice, nothing)
            for choice, _ in super()._parts(global_id, replace(result, usage=usage))
        ]

    def _content(self, choice: ResponseChoice, result: Result) -> Json:
        prompt = choice.prompt
        echoes = self._body.echo and not choice.has_begun
        content: Json = {
            "text": prompt.text + result.text if echoes else result.text,
            "logprobs": None,
        }
        content |= self._token_ids(result)
        if self._body.return_token_ids and not choice.has_begun:
            content["prompt_token_ids"] = prompt.token_ids
        if (num_top := self._body.logprobs) is not None:
            choice.text_offset += len(prompt.text) if echoes else 0
            [new] = result.log_probs or [[]]
            log_probs = self._writer.of_completion(new, num_top, choice.text_offset)
            choice.text_offset += self._writer.count_characters(new)
            if echoes:
                self.num_echoes_due -= 1
                echoed = self._writer.of_echo(
                    prompt.token_ids[0], prompt.log_probs, num_top, len(prompt.text)
                )
                log_probs = {key: echoed[key] + values for key, values in log_probs.items()}
            return content | {"logprobs": log_probs} | self._prompt_log_probs(prompt)
        return content | self._prompt_log_probs(prompt)

    def _plain(self, text: object) -> Json:
        return {"text": text, "logprobs": None}


class ChatCompletionResponse(OpenAIResponse):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    _body: ChatBody
    _has_opened = False

    def whole(self, choices: dict[int, msgspec.Raw]) -> Json:
        [prompt] = self._prompts.values()
        return super().whole(choices) | self._prompt_log_probs(prompt) | self._take_opening_fields()

    def _take_opening_fields(self) -> Json:
        if self._has_opened or not self._body.return_token_ids:
            return {}
        self._has_opened = True
        [prompt] = self._prompts.values()
        return {"prompt_token_ids": prompt.token_ids}

    def _content(self, choice: ResponseChoice, result: Result) -> Json:
        if not self._body.include_reasoning:
            choice.reasoning_filter = choice.reasoning_filter or ReasoningFilter(
                self._writer.token_bytes
            )
            result = choice.reasoning_filter.filter(result)
        streams = self._body.stream
        message: Json = {} if choice.has_begun else {"role": "assistant"}
        message["content"] = result.text or (None if result.tool_calls else "")
        if result.reasoning:
            message["reasoning"] = message["reasoning_content"] = result.reasoning
        if result.tool_calls:
            choice.has_calls = True
            message["tool_calls"] = [_call(call, streams) for call in result.tool_calls]
        log_probs = self._writer.of_chat(result.log_probs[0]) if result.log_probs else None
        content = {"delta": message} if streams else {"message": message | {"refusal": None}}
        return content | {"logprobs": log_probs} | self._token_ids(result)

    def _plain(self, text: object) -> Json:
        return {"delta": {"content": text}, "logprobs": None}


def result_of(response: Response, has_allotted_time: bool) -> Result:
    """Raises for an answer that was cut short unasked: no OpenAI finish reason says so."""
    result = response.result
    if result is None:
        raise error_type(response)(f"request {response.global_id} failed: {response.error}")
    reason = result.finish_reason
    if reason and not (
        has_allotted_time if reason is FinishReason.TIMED_OUT else reason in FINISH_REASONS
    ):
        raise UnavailableError(f"request {response.global_id} ended early: {reason}")
    return result


def model_card(name: str, max_seq_len: int, created: int) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "baton",
        "max_model_len": max_seq_len,
    }


def _has_only_text(result: Result) -> bool:
    return not (result.finish_reason or result.log_probs or result.reasoning or result.tool_calls)


def _choice(choice: ResponseChoice, content: Json, result: Result) -> Json:
    fields = {"index": choice.index, **content, "finish_reason": None}
    if result.finish_reason:
        matched = result.stop_reason  # over HTTP, a stop string or a single stop token
        if result.finish_reason is FinishReason.TIMED_OUT:
            matched = result.finish_reason.value
        reason = FINISH_REASONS[result.finish_reason]
        # a stop string may have cut one off
        has_whole_calls = choice.has_calls and not isinstance(matched, str)
        fields["finish_reason"] = "tool_calls" if reason == "stop" and has_whole_calls else reason
        fields["stop_reason"] = matched[0] if isinstance(matched, list) else matched
    return fields


def _beam_result(snapshot: Result, index: int) -> Result:
    beam = snapshot.beams[index]
    return Result(
        output_token_ids=[snapshot.output_token_ids[index]],
        text=beam.text,
        is_final=True,
        finish_reason=beam.finish_reason,
        stop_reason=beam.stop_reason,
        log_probs=snapshot.log_probs[index : index + 1],
    )


def _call(call: ToolCall, is_piece: bool) -> Json:
    place = {"index": call.index} if is_piece else {}
    if not call.id:
        return place | {"function": {"arguments": call.arguments}}
    return place | {
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": call.arguments},
    }


def _counts(prompt_tokens: int, output_tokens: int) -> Json:
    total = prompt_tokens + output_tokens
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": output_tokens,
        "total_tokens": total,
    }


def _final_usage(usages: list[Usage]) -> Json:
    counts = _counts(
        sum(each.prompt_tokens for each in usages), sum(each.output_tokens for each in usages)
    )
    return counts | {
        "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in usages)}
    }
