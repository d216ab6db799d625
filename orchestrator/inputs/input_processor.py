"""The one place where a request is validated and its defaults are filled in."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from baton.adapter import PromptTable
from baton.errors import InvalidRequestError
from baton.messages import LogitsRules, LoraWeights, TokenizedRequest, VirtualTokens
from baton.request import Request, RequestType
from model_engine.structured_outputs.grammar import GrammarCompiler
from orchestrator.dispatch.request_state import NewRequest
from orchestrator.inputs.adapters.registry import AdapterRegistry
from orchestrator.inputs.call_limits import CallTotals, SharedWork
from orchestrator.inputs.field_checks import (
    check_draft,
    check_retention,
    output_of,
    refuse_conflicts,
    virtual_tokens_of,
    with_virtual_ids,
)
from orchestrator.inputs.limits import InputLimits, require_duration, require_entries, require_range
from orchestrator.inputs.logits_rules import RULE_FIELDS, rules_of
from orchestrator.inputs.media.encoder_inputs import EncoderInputProcessor
from orchestrator.inputs.media.images import ImageInputProcessor
from orchestrator.inputs.memory_estimate import count_log_probs, rules_bytes, task_bytes
from orchestrator.inputs.output_setup import transcript_maker
from orchestrator.inputs.parsed_input import ParsedInput, refuse_fields
from orchestrator.inputs.pooling import PoolingInputProcessor
from orchestrator.inputs.request_grammar import grammar_source, request_grammar
from orchestrator.inputs.sampling_params import beams_of, sampling_of
from orchestrator.inputs.structured_outputs.grammar_checker import GrammarChecker
from orchestrator.inputs.structured_outputs.grammars import refusing_as
from orchestrator.inputs.tokenizer import PromptTokenizer
from orchestrator.inputs.truncation import tokens_to_keep, truncated
from orchestrator.outputs.factory import build_new_request

MAX_STOPS = 64  # of each kind
MAX_STOP_LENGTH = 256  # characters or tokens
MAX_SALT_LENGTH = 1024


def check_salt(cache_salt: str) -> None:
    if len(cache_salt) > MAX_SALT_LENGTH:
        raise InvalidRequestError(f"cache_salt may have at most {MAX_SALT_LENGTH} characters")


def _check_urgency(request: Request) -> None:
    require_range("priority", request.priority, 0, 1)
    require_duration("allotted_time_ms", request.allotted_time_ms)


@dataclass(frozen=True, kw_only=True)
class InputProcessor:
    # None for a model folder without one, which serves token IDs alone
    tokenizer: PromptTokenizer | None
    compiler: GrammarCompiler | None  # None for a model that lacks a tokenizer or end IDs
    trials: GrammarChecker | None  # likewise
    end_ids: list[int]
    sampling_defaults: dict[str, Any]
    limits: InputLimits
    adapters: AdapterRegistry
    # runs of token IDs that the checkpoint bans from every answer
    model_bad_words: Sequence[list[int]] = ()
    with_model_defaults: Callable[[Request, TokenizedRequest], TokenizedRequest] = (
        lambda request, tokenized: tokenized
    )  # from generation_config.json
    # At most one of these, by the kind of model:
    images: ImageInputProcessor | None = None
    encoder: EncoderInputProcessor | None = None
    texts: PoolingInputProcessor | None = None

    def admit(
        self, request: Request, shared: SharedWork | None = None, totals: CallTotals | None = None
    ) -> NewRequest | Request:
        """Validates one request of a call, whose other requests are given the same `shared` and `totals`.

        A generation-only request passes as it is: the dispatcher compares it with its context request.
        """
        if request.type is RequestType.GENERATION_ONLY:
            return request
        shared = shared or SharedWork()
        totals = totals or CallTotals()
        if request.context_phase_params:
            raise InvalidRequestError("context_phase_params belong in a generation-only request")
        if request.max_tokens is not None and request.max_tokens < 1:
            raise InvalidRequestError(f"max_tokens must be at least 1, not {request.max_tokens}")
        check_salt(request.cache_salt)
        _check_urgency(request)
        if request.retention:
            shared.once(
                "retention", (request.retention,), partial(check_retention, request.retention)
            )
        if request.draft:
            check_draft(request.draft, self.limits)
        tokenized = (
            self.texts.tokenized(request, self.limits)
            if self.texts
            else self._tokenized(request, shared)
        )
        bulk_bytes = task_bytes(request, tokenized, self.limits)
        bulk_bytes |= shared.once(
            "size of rules", (tokenized.rules,), lambda: rules_bytes(request, tokenized.rules)
        )
        totals.add(len(tokenized.prompt), count_log_probs(request, tokenized), bulk_bytes)
        new = build_new_request(
            request,
            tokenized,
            transcript_maker(request, tokenized, self.tokenizer),
            sum(bulk_bytes.values()),
        )
        new.prompt.hash_for(self.limits.block_sizes)
        return new

    def prepare_grammar(self, request: Request, shared: SharedWork) -> None:
        """Translates a request's EBNF, which can take seconds. `admit` then finds it in `shared`."""
        self._grammar(request, shared)

    def check_grammar(self, new: NewRequest) -> None:
        """The last check of an admitted request: its grammar must compile. That can take seconds too."""
        if new.grammar and self.trials:
            with refusing_as(grammar_source(new.request)):
                self.trials.compile(new.grammar)

    def tokenize(self, request: Request, add_special_tokens: bool = True) -> list[int]:
        inputs = (request.input_token_ids, request.prompt, request.messages)
        if sum(each is not None for each in inputs) > 1:
            raise InvalidRequestError("give only one of input_token_ids, prompt and messages")
        if not any(inputs):
            raise InvalidRequestError(
                "the prompt is empty: give input_token_ids, prompt or messages"
            )
        for name in ("chat_template_kwargs", "tools", "separate_reasoning"):
            if getattr(request, name) and not request.messages:
                raise InvalidRequestError(f"{name} cannot be used without messages")
        if request.truncate_prompt_tokens is not None:
            return self._truncated_tokens(request, add_special_tokens)
        if request.input_token_ids:
            return request.input_token_ids
        return self._require_tokenizer("a text prompt").encode(
            request, self.limits.prompt_limit, add_special_tokens
        )

    def shown_tokens(self, request: Request, add_special_tokens: bool) -> list[int]:
        """With each image's token expanded."""
        prompt = self.tokenize(request, add_special_tokens)
        if self.images and request.images:
            return self.images.expand(request, prompt, self.limits.prompt_limit)[0]
        return prompt

    def detokenize(self, token_ids: list[int]) -> str:
        self.limits.check_vocabulary("tokens", token_ids)
        backend = self._require_tokenizer("detokenizing").backend
        # the batch call releases the GIL
        return backend.decode_batch([token_ids], skip_special_tokens=False)[0]

    def token_bytes(self, token_id: int) -> bytes | None:
        """They need not be whole characters."""
        if self.compiler or not self.tokenizer:
            return self.compiler.tokenizer.decode_bytes([token_id]) if self.compiler else None
        once, twice = self.tokenizer.backend.decode_batch(
            [[token_id], [token_id] * 2], skip_special_tokens=False
        )
        return twice[len(once) :].encode()  # a text's first token loses its space

    def _truncated_tokens(self, request: Request, add_special_tokens: bool) -> list[int]:
        count = tokens_to_keep(request, self.limits)
        if request.input_token_ids:
            special_ids = self.tokenizer.backend.encode("").ids if self.tokenizer else []
            return truncated(request.input_token_ids, count, special_ids)
        tokenizer = self._require_tokenizer("a text prompt")
        token_ids = tokenizer.encode(request, sys.maxsize, add_special_tokens)
        return truncated(token_ids, count, tokenizer.backend.encode("").ids)

    def _tokenized(self, request: Request, shared: SharedWork) -> TokenizedRequest:
        config = request.sampling
        limits = self.limits
        sampling = sampling_of(config, self.sampling_defaults)
        beams = beams_of(config, limits.max_beam_width)
        width = config.beam_width if beams else config.num_return_sequences or 1
        refuse_conflicts(request, self.end_ids)
        stops = (
            request.stop,
            request.stop_words,
            request.stop_token_ids,
            request.end_id,
            request.pad_id,
        )
        shared.once("stops", stops, lambda: self._check_stops(request))
        output = output_of(request.output)
        lora, virtual = shared.once(
            "tunings",
            (request.adapter, request.prompt_table, request.cache_salt, request.output),
            lambda: self._tunings(request),
        )
        reading = self._read(request, virtual)
        max_tokens = self._max_tokens(request, reading, width)
        if sampling.min_tokens > max_tokens:
            raise InvalidRequestError(
                f"min_tokens is {sampling.min_tokens}, but at most {max_tokens} can be generated"
            )
        end_ids = self.end_ids if request.end_id is None else [request.end_id]
        tokenized = TokenizedRequest(
            prompt=reading.prompt,
            max_tokens=max_tokens,
            sampling=sampling,
            end_ids=[] if request.ignore_eos else end_ids,
            stop_words=[[token_id] for token_id in request.stop_token_ids] + request.stop_words,
            cache_salt=request.cache_salt,
            priority=request.priority,
            width=width,
            beams=beams,
            rules=self._rules(request, reading, shared),
            output=output,
            position_ids=request.position_ids,
            retention=request.retention,
            counts_blocks=request.return_timings,
            draft=request.draft,
            lora=lora,
            virtual=virtual,
            media=reading.media,
            num_encoded=reading.num_encoded,
        )
        return self.with_model_defaults(request, tokenized)

    def _tunings(self, request: Request) -> tuple[LoraWeights | None, VirtualTokens | None]:
        tuning = (
            None
            if request.adapter is None
            else self.adapters.find(request.adapter, request.cache_salt)
        )
        lora, table = (
            (None, tuning) if isinstance(tuning, PromptTable) else (tuning, request.prompt_table)
        )
        if request.prompt_table and table is not request.prompt_table:
            raise InvalidRequestError(
                "prompt_table cannot be combined with an adapter for prompt tuning"
            )
        if table and request.output.prompt_log_probs is not None:
            raise InvalidRequestError(
                "prompt_log_probs cannot be combined with virtual tokens, which have none"
            )
        return lora, virtual_tokens_of(table, self.limits) if table else None

    def _read(self, request: Request, virtual: VirtualTokens | None) -> ParsedInput:
        refuse_fields(
            request, "it is for encoder-only models", "pooling", "text_pair", "token_type_ids"
        )
        if not self.images:
            refuse_fields(request, "the model does not read images", "images")
        if self.encoder:
            reading = self.encoder.read(request, self.tokenize, self.limits)
        else:
            reading = self._read_for_decoder(request, virtual)
        if len(reading.prompt) >= self.limits.prompt_limit:
            raise InvalidRequestError(
                f"This model's maximum context length is {self.limits.prompt_limit} tokens, "
                f"and the prompt's {len(reading.prompt)} leave no room for an answer"
            )
        own = reading.prompt[reading.num_encoded :]
        self.limits.check_vocabulary(
            "the prompt", [each for each in own if each < virtual.first_id] if virtual else own
        )
        return reading

    def _read_for_decoder(self, request: Request, virtual: VirtualTokens | None) -> ParsedInput:
        refuse_fields(request, "the model has no encoder", "encoder_input", "output.encoder_output")
        refuse_fields(request, "the model has no language adapters", "language")
        if request.images and (virtual or request.position_ids is not None):
            raise InvalidRequestError(
                "images cannot be combined with virtual tokens or position_ids"
            )
        if not (prompt := self.tokenize(request)):
            raise InvalidRequestError("the prompt is empty once it is tokenized")
        if virtual:
            prompt = with_virtual_ids(prompt, virtual, always_in_front=request.prompt_table is None)
        return (
            ParsedInput(*self.images.expand(request, prompt, self.limits.prompt_limit))
            if self.images
            else ParsedInput(prompt)
        )

    def _grammar(self, request: Request, shared: SharedWork) -> str | None:
        chat = (request.messages, request.chat_template_kwargs, request.separate_reasoning)
        settings = (request.guided_decoding, request.tools, *chat)
        return shared.once(
            "grammar", settings, lambda: request_grammar(request, self.tokenizer, self.trials)
        )

    def _rules(
        self, request: Request, reading: ParsedInput, shared: SharedWork
    ) -> LogitsRules | None:
        grammar = self._grammar(request, shared)
        backend = self.tokenizer.backend if self.tokenizer else None
        settings = (grammar, reading.allowed, *(getattr(request, name) for name in RULE_FIELDS))
        return shared.once(
            "rules",
            settings,
            lambda: rules_of(request, reading, grammar, self.limits, backend, self.model_bad_words),
        )

    def _max_tokens(self, request: Request, reading: ParsedInput, width: int) -> int:
        limits = self.limits
        prompt_length = len(reading.prompt)
        max_tokens = min(
            request.max_tokens or limits.max_seq_len,
            reading.max_tokens,
            limits.max_seq_len - prompt_length,
        )
        if (positions := request.position_ids) is not None:
            if len(positions) != prompt_length:
                raise InvalidRequestError(
                    f"position_ids has {len(positions)} entries for {prompt_length} prompt tokens"
                )
            for position in (min(positions), max(positions)):
                require_range("position_ids", position, 0, limits.num_positions - 1)
            max_tokens = min(max_tokens, limits.num_positions - positions[-1])
        room = max(1, min(each.room_after(prompt_length, width) for each in limits.generators))
        if request.max_tokens and max_tokens > room:
            field = "beam_width" if request.sampling.beam_width > 1 else "num_return_sequences"
            raise InvalidRequestError(
                f"with {field} at {width}, a worker's KV pool has room for {room} tokens each, "
                f"and max_tokens is {request.max_tokens}"
            )
        return min(max_tokens, room)

    def _check_stops(self, request: Request) -> None:
        for name in ("stop", "stop_words"):
            require_entries(name, getattr(request, name), MAX_STOPS, MAX_STOP_LENGTH)
        if len(request.stop_token_ids) > MAX_STOPS:
            raise InvalidRequestError(f"stop_token_ids may have at most {MAX_STOPS} entries")
        self.limits.check_vocabulary("stop_token_ids", request.stop_token_ids)
        self.limits.check_vocabulary(
            "stop_words", [token_id for word in request.stop_words for token_id in word]
        )
        for name, token_id in (("end_id", request.end_id), ("pad_id", request.pad_id)):
            self.limits.check_vocabulary(name, [] if token_id is None else [token_id])
        if request.stop:
            self._require_tokenizer("a stop string")

    def _require_tokenizer(self, purpose: str) -> PromptTokenizer:
        if self.tokenizer is None:
            raise InvalidRequestError(f"{purpose} needs a tokenizer, and the model has none")
        return self.tokenizer
