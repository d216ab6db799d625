"""Turns Baton's results into OpenAI's completion and chat responses, streamed or not.

`OpenAIResponse` has what the two share. It runs for every streamed token, so most chunks are made
by filling in a template that was encoded once.
"""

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
    get_error_factory,
)
from orchestrator.frontends.openai.event_stream import encode_event
from orchestrator.frontends.openai.json_fields import Json
from orchestrator.frontends.openai.log_probs import LogProbFormatter
from orchestrator.frontends.openai.reasoning_filter import ReasoningFilter
from orchestrator.frontends.openai.requests import (
    BaseCompletionRequest,
    ChatCompletionRequest,
    CompletionRequest,
)
from orchestrator.outputs.copies import BLANK_RESULT

FINISH_REASONS = {
    FinishReason.LENGTH: "length",
    FinishReason.END_ID: "stop",
    FinishReason.STOP_WORDS: "stop",
    FinishReason.TIMED_OUT: "length",  # OpenAI's clients know it as "cut off at a limit of yours"
}
# This byte marks the gaps in a chunk's template. JSON always escapes it, so it occurs nowhere else.
_PLACEHOLDER = b"\0"


@dataclass
class EchoedPrompt:
    """What a response reports about one prompt and its request."""

    token_ids: list[int] = field(default_factory=list)  # filled in only if the response needs them
    text: str = ""  # filled in only for `echo`
    length: int = 0  # including virtual tokens, and an encoder's rows
    log_probs: list[LogProb] = field(default_factory=list)
    usage: Usage | None = None
    timings: Timings | None = None


@dataclass
class ResponseChoice:
    """The state of one entry of `choices`: how much of its sequence has been encoded."""

    index: int
    prompt: EchoedPrompt
    num_output_tokens: int = 0
    text_offset: int = 0  # of the next token, for a completion's log-probs
    has_sent_chunk: bool = False
    has_tool_calls: bool = False
    reasoning_filter: ReasoningFilter | None = None
    # The template is the event of a text-only chunk, split where its text and its usage go.
    template: list[bytes] | None = None


class OpenAIResponse(ABC):
    """The builder of one call's response. It has `n` choices for each prompt's global ID.

    A streamed call uses `encode_events`, and then `usage_chunk`. Any other call uses
    `encode_choices`, and then `build_full_response`.
    """

    id_prefix: ClassVar[str]
    full_object: ClassVar[str]  # the `object` field of a response that is not streamed
    chunk_object: ClassVar[str]  # the `object` field of a streamed chunk

    def __init__(
        self,
        model: str,
        prompts: dict[int, EchoedPrompt],
        body: BaseCompletionRequest,
        formatter: LogProbFormatter,
    ) -> None:
        self._header = {
            "id": f"{self.id_prefix}-{next(iter(prompts))}",
            "created": int(time.time()),
            "model": model,
        }
        self._prompts = prompts
        self._body = body
        self._formatter = formatter
        self.ends_with_usage = body.stream_options.include_usage or body.return_timings
        self._continuous_usage_stats = body.stream_options.continuous_usage_stats
        echoes_log_probs = (
            isinstance(body, CompletionRequest) and body.echo and body.logprobs is not None
        )
        # This counts the choices that have yet to echo their prompt's log-probs, which is slow.
        self.num_pending_echoes = len(prompts) * body.n if echoes_log_probs else 0
        self._choices: dict[int, list[ResponseChoice]] = {}
        for prompt_index, (global_id, prompt) in enumerate(prompts.items()):
            first = prompt_index * body.n
            self._choices[global_id] = [
                ResponseChoice(index, prompt) for index in range(first, first + body.n)
            ]

    def encode_choices(self, global_id: int, result: Result) -> dict[int, msgspec.Raw]:
        """Encodes the choices that a final result completes, and returns them by index.

        They are encoded now, because log-probs take less memory as JSON.
        """
        encoded = {}
        for choice, part in self._split_by_choice(global_id, result):
            fields = _build_choice(choice, self._build_content(choice, part), part)
            encoded[choice.index] = msgspec.Raw(msgspec.json.encode(fields))
        return encoded

    def build_full_response(self, choices: dict[int, msgspec.Raw]) -> Json:
        """Builds the whole response from what `encode_choices` returned for every result."""
        in_order = [choices[index] for index in sorted(choices)]
        return self._header | {"object": self.full_object, "choices": in_order} | self._totals()

    def encode_events(self, global_id: int, result: Result) -> list[bytes]:
        """Encodes a streamed result as server-sent events: one for each token, and at least one.

        A token gets a chunk even if it has no text, because load generators count chunks.
        """
        choice = self._choices[global_id][result.sequence_index]
        # This is the fast path, which most results take.
        if choice.template and len(result.output_token_ids[0]) == 1 and _has_only_text(result):
            choice.num_output_tokens += 1
            return [self._fill_template(choice, choice.template, result.text)]
        events = []
        for choice, part in self._split_by_choice(global_id, result):
            num_new_tokens = len(part.output_token_ids[0])
            for _ in range(num_new_tokens - 1):
                choice.num_output_tokens += 1
                events.append(self._encode_chunk(choice, BLANK_RESULT))
            choice.num_output_tokens += min(num_new_tokens, 1)
            events.append(self._encode_chunk(choice, part))
        return events

    def usage_chunk(self) -> Json:
        """Returns the chunk that follows the last token of a stream, if `ends_with_usage`."""
        return self._header | {"object": self.chunk_object, "choices": []} | self._totals()

    def _split_by_choice(
        self, global_id: int, result: Result
    ) -> list[tuple[ResponseChoice, Result]]:
        """Pairs a result with its choice, or each beam of a beam search with its own.

        This also records the result's usage, timings and prompt log-probs on the prompt.
        """
        prompt = self._prompts[global_id]
        choices = self._choices[global_id]
        prompt.log_probs = prompt.log_probs or result.prompt_log_probs
        prompt.usage = result.usage
        prompt.timings = result.timings
        if result.beams:
            return [
                (choices[index], _extract_beam(result, index)) for index in range(len(result.beams))
            ]
        return [(choices[result.sequence_index], result)]

    def _encode_chunk(self, choice: ResponseChoice, result: Result) -> bytes:
        """Encodes one chunk as an event. A choice's first chunk also makes its template."""
        if choice.template and _has_only_text(result):
            return self._fill_template(choice, choice.template, result.text)
        usage = self._usage_so_far(choice) if self._continuous_usage_stats else None
        content = self._build_content(choice, result)
        chunk = self._build_chunk(_build_choice(choice, content, result), usage)
        chunk |= self._take_opening_fields()
        # A template has no gap for token IDs, so `return_token_ids` does without one.
        if not choice.has_sent_chunk and not self._body.return_token_ids:
            choice.template = self._make_template(choice)
        choice.has_sent_chunk = True
        return encode_event(chunk)

    def _make_template(self, choice: ResponseChoice) -> list[bytes]:
        placeholder = msgspec.Raw(_PLACEHOLDER)
        fields = _build_choice(choice, self._build_text_content(placeholder), BLANK_RESULT)
        chunk = self._build_chunk(fields, usage=placeholder)
        return encode_event(chunk).split(_PLACEHOLDER)

    def _fill_template(self, choice: ResponseChoice, template: list[bytes], text: str) -> bytes:
        before, between, after = template
        usage = b"null"
        if self._continuous_usage_stats:
            usage = msgspec.json.encode(self._usage_so_far(choice))
        return b"".join((before, msgspec.json.encode(text), between, usage, after))

    def _build_chunk(self, choice: Json, usage: object) -> Json:
        return self._header | {"object": self.chunk_object, "choices": [choice], "usage": usage}

    def _take_opening_fields(self) -> Json:
        """Returns the top-level fields that only a full response or a stream's first chunk has."""
        return {}

    def _token_ids_field(self, result: Result) -> Json:
        return {"token_ids": result.output_token_ids[0]} if self._body.return_token_ids else {}

    def _prompt_log_probs_field(self, prompt: EchoedPrompt) -> Json:
        num_top = self._body.prompt_logprobs
        if num_top is None:
            return {}
        return {"prompt_logprobs": self._formatter.format_prompt(prompt.log_probs, num_top)}

    def _usage_so_far(self, choice: ResponseChoice) -> Json:
        if choice.prompt.usage and self._body.n == 1:
            return _build_final_usage([choice.prompt.usage])
        return _build_usage(choice.prompt.length, choice.num_output_tokens)

    def _totals(self) -> Json:
        """Returns the whole call's `usage` field, and its `timings` if the caller asked."""
        prompts = self._prompts.values()
        usages = [prompt.usage for prompt in prompts if prompt.usage]
        totals: Json = {"usage": _build_final_usage(usages)}
        if self._body.return_timings:
            totals["timings"] = [prompt.timings for prompt in prompts]
        return totals

    @abstractmethod
    def _build_content(self, choice: ResponseChoice, result: Result) -> Json:
        """Builds the fields of a choice that carry the result: its text, log-probs and so on."""

    @abstractmethod
    def _build_text_content(self, text: object) -> Json:
        """Builds the same fields for a chunk, after the first, that has nothing but text."""


class CompletionResponse(OpenAIResponse):
    """The builder of a /v1/completions response."""

    id_prefix = "cmpl"
    full_object = "text_completion"
    chunk_object = "text_completion"
    _body: CompletionRequest

    def _split_by_choice(
        self, global_id: int, result: Result
    ) -> list[tuple[ResponseChoice, Result]]:
        if not self._body.only_echoes:
            return super()._split_by_choice(global_id, result)
        # The engine has sampled one token, which the caller did not ask for.
        usage = result.usage and replace(result.usage, output_tokens=0)
        parts = super()._split_by_choice(global_id, replace(result, usage=usage))
        empty_result = replace(BLANK_RESULT, finish_reason=FinishReason.LENGTH)
        return [(choice, empty_result) for choice, _ in parts]

    def _build_content(self, choice: ResponseChoice, result: Result) -> Json:
        prompt = choice.prompt
        echoes = self._body.echo and not choice.has_sent_chunk
        content: Json = {
            "text": prompt.text + result.text if echoes else result.text,
            "logprobs": None,
        }
        content |= self._token_ids_field(result)
        if self._body.return_token_ids and not choice.has_sent_chunk:
            content["prompt_token_ids"] = prompt.token_ids
        num_top = self._body.logprobs
        if num_top is not None:
            content["logprobs"] = self._build_log_probs(choice, result, num_top, echoes)
        return content | self._prompt_log_probs_field(prompt)

    def _build_log_probs(
        self, choice: ResponseChoice, result: Result, num_top: int, echoes: bool
    ) -> Json:
        """Builds a choice's `logprobs`, with the prompt's in front if `echoes`."""
        prompt = choice.prompt
        if echoes:
            choice.text_offset += len(prompt.text)
        [new_log_probs] = result.log_probs or [[]]
        fields = self._formatter.format_completion(new_log_probs, num_top, choice.text_offset)
        choice.text_offset += self._formatter.count_characters(new_log_probs)
        if not echoes:
            return fields
        self.num_pending_echoes -= 1
        prompt_fields = self._formatter.format_echo(
            prompt.token_ids[0], prompt.log_probs, num_top, len(prompt.text)
        )
        return {key: prompt_fields[key] + values for key, values in fields.items()}

    def _build_text_content(self, text: object) -> Json:
        return {"text": text, "logprobs": None}


class ChatCompletionResponse(OpenAIResponse):
    """The builder of a /v1/chat/completions response, which always has one prompt."""

    id_prefix = "chatcmpl"
    full_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    _body: ChatCompletionRequest
    _has_sent_opening_fields = False

    def build_full_response(self, choices: dict[int, msgspec.Raw]) -> Json:
        [prompt] = self._prompts.values()
        response = super().build_full_response(choices)
        return response | self._prompt_log_probs_field(prompt) | self._take_opening_fields()

    def _take_opening_fields(self) -> Json:
        if self._has_sent_opening_fields or not self._body.return_token_ids:
            return {}
        self._has_sent_opening_fields = True
        [prompt] = self._prompts.values()
        return {"prompt_token_ids": prompt.token_ids}

    def _build_content(self, choice: ResponseChoice, result: Result) -> Json:
        if not self._body.include_reasoning:
            if choice.reasoning_filter is None:
                choice.reasoning_filter = ReasoningFilter(self._formatter.token_bytes)
            result = choice.reasoning_filter.filter(result)
        is_streamed = self._body.stream
        message: Json = {} if choice.has_sent_chunk else {"role": "assistant"}
        message["content"] = result.text or (None if result.tool_calls else "")
        if result.reasoning:
            message["reasoning"] = result.reasoning
            message["reasoning_content"] = result.reasoning
        if result.tool_calls:
            choice.has_tool_calls = True
            message["tool_calls"] = [
                _build_tool_call(call, is_streamed) for call in result.tool_calls
            ]
        log_probs = self._formatter.format_chat(result.log_probs[0]) if result.log_probs else None
        content = {"delta": message} if is_streamed else {"message": message | {"refusal": None}}
        return content | {"logprobs": log_probs} | self._token_ids_field(result)

    def _build_text_content(self, text: object) -> Json:
        return {"delta": {"content": text}, "logprobs": None}


def unwrap_result(response: Response, has_allotted_time: bool) -> Result:
    """Returns a response's result, or raises its error.

    This also raises for output that was cut short without the caller asking, since OpenAI has no
    finish reason for that. A time-out is a normal finish only if the caller allotted a time.
    """
    result = response.result
    if result is None:
        raise get_error_factory(response)(f"request {response.global_id} failed: {response.error}")
    reason = result.finish_reason
    if reason:
        has_timed_out = reason is FinishReason.TIMED_OUT
        is_expected = has_allotted_time if has_timed_out else reason in FINISH_REASONS
        if not is_expected:
            raise UnavailableError(f"request {response.global_id} ended early: {reason}")
    return result


def model_card(name: str, max_seq_len: int, created: int) -> Json:
    """Returns an entry of /v1/models."""
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "baton",
        "max_model_len": max_seq_len,
    }


def _has_only_text(result: Result) -> bool:
    return not (result.finish_reason or result.log_probs or result.reasoning or result.tool_calls)


def _build_choice(choice: ResponseChoice, content: Json, result: Result) -> Json:
    """Builds an entry of `choices`: its index, `content`, and the reason if it has finished."""
    fields = {"index": choice.index, **content, "finish_reason": None}
    if result.finish_reason:
        stop_reason = result.stop_reason  # over HTTP, a stop string or a single stop token
        if result.finish_reason is FinishReason.TIMED_OUT:
            stop_reason = result.finish_reason.value
        finish_reason = FINISH_REASONS[result.finish_reason]
        # A stop string may have cut a tool call off, so the reason then stays "stop".
        has_complete_calls = choice.has_tool_calls and not isinstance(stop_reason, str)
        if finish_reason == "stop" and has_complete_calls:
            finish_reason = "tool_calls"
        fields["finish_reason"] = finish_reason
        fields["stop_reason"] = stop_reason[0] if isinstance(stop_reason, list) else stop_reason
    return fields


def _extract_beam(result: Result, index: int) -> Result:
    """Returns one beam of a beam search's result as a final result of its own."""
    beam = result.beams[index]
    return Result(
        output_token_ids=[result.output_token_ids[index]],
        text=beam.text,
        is_final=True,
        finish_reason=beam.finish_reason,
        stop_reason=beam.stop_reason,
        log_probs=result.log_probs[index : index + 1],
    )


def _build_tool_call(call: ToolCall, is_streamed: bool) -> Json:
    """Builds an entry of `tool_calls`. A call with no ID continues an earlier one's arguments."""
    index_field = {"index": call.index} if is_streamed else {}
    if not call.id:
        return index_field | {"function": {"arguments": call.arguments}}
    return index_field | {
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": call.arguments},
    }


def _build_usage(num_prompt_tokens: int, num_output_tokens: int) -> Json:
    return {
        "prompt_tokens": num_prompt_tokens,
        "completion_tokens": num_output_tokens,
        "total_tokens": num_prompt_tokens + num_output_tokens,
    }


def _build_final_usage(usages: list[Usage]) -> Json:
    """Sums the usage of finished requests, including their prefix cache hits."""
    num_prompt_tokens = sum(usage.prompt_tokens for usage in usages)
    num_output_tokens = sum(usage.output_tokens for usage in usages)
    num_cached_tokens = sum(usage.cached_tokens for usage in usages)
    details = {"prompt_tokens_details": {"cached_tokens": num_cached_tokens}}
    return _build_usage(num_prompt_tokens, num_output_tokens) | details
