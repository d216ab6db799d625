"""The one place where a request is validated and tokenised, and its defaults are filled in.

Every front end's requests come here, to `InputProcessor.process_request`. It turns the public
Request into the TokenizedRequest that workers get. The other modules of this package each check
one part of a request: sampling parameters, for example, are in sampling_params.py.
"""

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
    add_virtual_ids,
    build_virtual_tokens,
    check_draft,
    check_retention,
    parse_output_config,
    refuse_conflicts,
)
from orchestrator.inputs.limits import InputLimits, require_duration, require_entries, require_range
from orchestrator.inputs.logits_rules import RULE_FIELDS, build_logits_rules
from orchestrator.inputs.media.encoder_inputs import EncoderInputProcessor
from orchestrator.inputs.media.images import ImageInputProcessor
from orchestrator.inputs.memory_estimate import (
    count_log_probs,
    estimate_bulk_bytes,
    estimate_rules_bytes,
)
from orchestrator.inputs.output_setup import build_sequence_output_factory
from orchestrator.inputs.parsed_input import ParsedInput, refuse_fields
from orchestrator.inputs.pooling import PoolingInputProcessor
from orchestrator.inputs.request_grammar import build_request_grammar, describe_grammar_source
from orchestrator.inputs.sampling_params import build_beam_settings, build_sampling_params
from orchestrator.inputs.structured_outputs.grammar_checker import GrammarChecker
from orchestrator.inputs.structured_outputs.grammars import translate_grammar_errors
from orchestrator.inputs.tokenizer import PromptTokenizer
from orchestrator.inputs.truncation import count_tokens_to_keep, truncate_prompt
from orchestrator.outputs.factory import build_new_request

MAX_STOPS = 64  # of each kind: strings, token IDs, and sequences of token IDs
MAX_STOP_LENGTH = 256  # characters or tokens
MAX_SALT_LENGTH = 1024


def check_salt(cache_salt: str) -> None:
    if len(cache_salt) > MAX_SALT_LENGTH:
        raise InvalidRequestError(f"cache_salt may have at most {MAX_SALT_LENGTH} characters")


def _keep_unchanged(request: Request, tokenized: TokenizedRequest) -> TokenizedRequest:
    return tokenized


@dataclass(frozen=True, kw_only=True)
class InputProcessor:
    """Validates and tokenises requests for one model. A fault raises InvalidRequestError.

    Its methods can be slow, so orchestrator.service.input_runner calls them on threads.
    """

    tokenizer: PromptTokenizer | None  # a model without one serves only token IDs
    # The next two are None for a model that lacks a tokenizer or end IDs.
    grammar_compiler: GrammarCompiler | None
    grammar_checker: GrammarChecker | None
    end_ids: list[int]
    sampling_defaults: dict[str, Any]
    limits: InputLimits
    adapters: AdapterRegistry
    # The checkpoint bans these sequences of token IDs from every output.
    model_bad_words: Sequence[list[int]] = ()
    # This applies those defaults of generation_config.json that depend on the request.
    with_model_defaults: Callable[[Request, TokenizedRequest], TokenizedRequest] = _keep_unchanged
    # At most one of the next three is set, by the kind of model.
    image_processor: ImageInputProcessor | None = None  # for a vision-language model
    encoder_processor: EncoderInputProcessor | None = None  # for an encoder-decoder model
    pooling_processor: PoolingInputProcessor | None = None  # for an encoder-only model

    def process_request(
        self, request: Request, shared: SharedWork | None = None, totals: CallTotals | None = None
    ) -> NewRequest | Request:
        """Validates and tokenises one request, and returns what `Dispatcher.submit` takes.

        Give all the requests of one call the same `shared` and `totals`. A generation-only request
        is returned as it is: the dispatcher compares it with its context request.
        """
        if request.type is RequestType.GENERATION_ONLY:
            return request
        shared = shared or SharedWork()
        totals = totals or CallTotals()
        self._check_common_fields(request, shared)
        if self.pooling_processor:
            tokenized = self.pooling_processor.process(request, self.limits)
        else:
            tokenized = self._build_tokenized(request, shared)

        bulk_bytes = estimate_bulk_bytes(request, tokenized, self.limits)
        bulk_bytes |= shared.compute_once(
            "size of rules",
            (tokenized.logits_rules,),
            lambda: estimate_rules_bytes(request, tokenized.logits_rules),
        )
        totals.add(len(tokenized.prompt_token_ids), count_log_probs(request, tokenized), bulk_bytes)

        new_sequence_output = build_sequence_output_factory(request, tokenized, self.tokenizer)
        new = build_new_request(request, tokenized, new_sequence_output, sum(bulk_bytes.values()))
        new.prompt.compute_hashes(self.limits.block_sizes)
        return new

    def prepare_grammar(self, request: Request, shared: SharedWork) -> None:
        """Translates a request's EBNF, which can take seconds, and leaves it in `shared`.

        Call it before `process_request`, which then finds the work done.
        """
        self._build_grammar(request, shared)

    def check_grammar(self, new: NewRequest) -> None:
        """Raises unless a request's grammar compiles, which can take seconds.

        Call it after `process_request`, as the last check.
        """
        if new.grammar and self.grammar_checker:
            with translate_grammar_errors(describe_grammar_source(new.request)):
                self.grammar_checker.compile(new.grammar)

    def tokenize(self, request: Request, add_special_tokens: bool = True) -> list[int]:
        """Returns the prompt's token IDs, whether it is given as IDs, as text or as messages."""
        inputs = (request.input_token_ids, request.prompt, request.messages)
        if sum(given is not None for given in inputs) > 1:
            raise InvalidRequestError("give only one of input_token_ids, prompt and messages")
        if not any(inputs):
            raise InvalidRequestError(
                "the prompt is empty: give input_token_ids, prompt or messages"
            )
        for name in ("chat_template_kwargs", "tools", "separate_reasoning"):
            if getattr(request, name) and not request.messages:
                raise InvalidRequestError(f"{name} cannot be used without messages")
        if request.truncate_prompt_tokens is not None:
            return self._tokenize_and_truncate(request, add_special_tokens)
        if request.input_token_ids:
            return request.input_token_ids
        tokenizer = self._require_tokenizer("a text prompt")
        return tokenizer.encode(request, self.limits.prompt_limit, add_special_tokens)

    def tokenize_with_images(self, request: Request, add_special_tokens: bool) -> list[int]:
        """Tokenises a prompt, and expands each image's token to all the positions that it takes."""
        prompt = self.tokenize(request, add_special_tokens)
        if self.image_processor and request.images:
            prompt, _ = self.image_processor.expand(request, prompt, self.limits.prompt_limit)
        return prompt

    def detokenize(self, token_ids: list[int]) -> str:
        """Returns the text of token IDs that a client has sent, with their special tokens."""
        self.limits.check_vocabulary("tokens", token_ids)
        backend = self._require_tokenizer("detokenizing").backend
        # Unlike `decode`, the batch call releases the GIL.
        return backend.decode_batch([token_ids], skip_special_tokens=False)[0]

    def token_bytes(self, token_id: int) -> bytes | None:
        """Returns a token's bytes, perhaps not whole characters, or None with no tokenizer."""
        if self.grammar_compiler:
            return self.grammar_compiler.tokenizer.decode_bytes([token_id])
        if not self.tokenizer:
            return None
        # A text's first token can lose its leading space, so this takes the second of two.
        once, twice = self.tokenizer.backend.decode_batch(
            [[token_id], [token_id] * 2], skip_special_tokens=False
        )
        return twice[len(once) :].encode()

    def _check_common_fields(self, request: Request, shared: SharedWork) -> None:
        """Checks the fields that are checked alike for every kind of model."""
        if request.context_phase_params:
            raise InvalidRequestError("context_phase_params belong in a generation-only request")
        if request.max_tokens is not None and request.max_tokens < 1:
            raise InvalidRequestError(f"max_tokens must be at least 1, not {request.max_tokens}")
        check_salt(request.cache_salt)
        require_range("priority", request.priority, 0, 1)
        require_duration("allotted_time_ms", request.allotted_time_ms)
        if retention := request.retention:
            shared.compute_once("retention", (retention,), partial(check_retention, retention))
        if request.draft:
            check_draft(request.draft, self.limits)

    def _tokenize_and_truncate(self, request: Request, add_special_tokens: bool) -> list[int]:
        num_kept = count_tokens_to_keep(request, self.limits)
        if request.input_token_ids:
            special_ids = self.tokenizer.backend.encode("").ids if self.tokenizer else []
            return truncate_prompt(request.input_token_ids, num_kept, special_ids)
        tokenizer = self._require_tokenizer("a text prompt")
        token_ids = tokenizer.encode(request, sys.maxsize, add_special_tokens)
        return truncate_prompt(token_ids, num_kept, tokenizer.backend.encode("").ids)

    def _build_tokenized(self, request: Request, shared: SharedWork) -> TokenizedRequest:
        """Builds the request that workers get, for a model that generates tokens."""
        config = request.sampling
        sampling = build_sampling_params(config, self.sampling_defaults)
        beams = build_beam_settings(config, self.limits.max_beam_width)
        num_sequences = config.beam_width if beams else (config.num_return_sequences or 1)
        refuse_conflicts(request, self.end_ids)
        stop_settings = (
            request.stop,
            request.stop_words,
            request.stop_token_ids,
            request.end_id,
            request.pad_id,
        )
        shared.compute_once("stops", stop_settings, lambda: self._check_stops(request))
        output = parse_output_config(request.output)
        adapter_settings = (
            request.adapter,
            request.prompt_table,
            request.cache_salt,
            request.output,
        )
        lora, virtual = shared.compute_once(
            "adapter", adapter_settings, lambda: self._resolve_adapter(request)
        )
        parsed = self._parse_input(request, virtual)
        max_tokens = self._resolve_max_tokens(request, parsed, num_sequences)
        if sampling.min_tokens > max_tokens:
            raise InvalidRequestError(
                f"min_tokens is {sampling.min_tokens}, but at most {max_tokens} can be generated"
            )
        end_ids = self.end_ids if request.end_id is None else [request.end_id]
        tokenized = TokenizedRequest(
            prompt_token_ids=parsed.prompt_token_ids,
            max_tokens=max_tokens,
            sampling=sampling,
            end_ids=[] if request.ignore_eos else end_ids,
            stop_words=[[token_id] for token_id in request.stop_token_ids] + request.stop_words,
            cache_salt=request.cache_salt,
            priority=request.priority,
            num_sequences=num_sequences,
            beam_settings=beams,
            logits_rules=self._build_logits_rules(request, parsed, shared),
            output_config=output,
            position_ids=request.position_ids,
            retention=request.retention,
            reports_added_blocks=request.return_timings,
            draft=request.draft,
            lora=lora,
            virtual_tokens=virtual,
            mm_items=parsed.mm_items,
            num_encoder_tokens=parsed.num_encoder_tokens,
        )
        return self.with_model_defaults(request, tokenized)

    def _resolve_adapter(self, request: Request) -> tuple[LoraWeights | None, VirtualTokens | None]:
        """Returns the request's LoRA weights, and its virtual tokens for prompt tuning.

        Virtual tokens come from `prompt_table` or from an adapter, but not from both.
        """
        lora = None
        table = request.prompt_table
        if request.adapter is not None:
            adapter = self.adapters.find(request.adapter, request.cache_salt)
            if isinstance(adapter, PromptTable):
                table = adapter
            else:
                lora = adapter
        if request.prompt_table and table is not request.prompt_table:
            raise InvalidRequestError(
                "prompt_table cannot be combined with an adapter for prompt tuning"
            )
        if not table:
            return lora, None
        if request.output.prompt_log_probs is not None:
            raise InvalidRequestError(
                "prompt_log_probs cannot be combined with virtual tokens, which have none"
            )
        return lora, build_virtual_tokens(table, self.limits)

    def _parse_input(self, request: Request, virtual: VirtualTokens | None) -> ParsedInput:
        """Returns the prompt and its multimodal items, and checks its length and its token IDs."""
        refuse_fields(
            request, "it is for encoder-only models", "pooling", "text_pair", "token_type_ids"
        )
        if not self.image_processor:
            refuse_fields(request, "the model does not read images", "images")
        if self.encoder_processor:
            parsed = self.encoder_processor.parse(request, self.tokenize, self.limits)
        else:
            parsed = self._parse_decoder_only_input(request, virtual)
        if len(parsed.prompt_token_ids) >= self.limits.prompt_limit:
            raise InvalidRequestError(
                f"This model's maximum context length is {self.limits.prompt_limit} tokens, "
                f"and the prompt's {len(parsed.prompt_token_ids)} leave no room for an answer"
            )
        # The positions of an encoder's output, and virtual tokens, have IDs past the vocabulary.
        token_ids = parsed.prompt_token_ids[parsed.num_encoder_tokens :]
        if virtual:
            token_ids = [token_id for token_id in token_ids if token_id < virtual.first_id]
        self.limits.check_vocabulary("the prompt", token_ids)
        return parsed

    def _parse_decoder_only_input(
        self, request: Request, virtual: VirtualTokens | None
    ) -> ParsedInput:
        refuse_fields(request, "the model has no encoder", "encoder_input", "output.encoder_output")
        refuse_fields(request, "the model has no language adapters", "language")
        if request.images and (virtual or request.position_ids is not None):
            raise InvalidRequestError(
                "images cannot be combined with virtual tokens or position_ids"
            )
        prompt = self.tokenize(request)
        if not prompt:
            raise InvalidRequestError("the prompt is empty once it is tokenized")
        if virtual:
            prompt = add_virtual_ids(prompt, virtual, always_in_front=request.prompt_table is None)
        if not self.image_processor:
            return ParsedInput(prompt)
        prompt, mm_items = self.image_processor.expand(request, prompt, self.limits.prompt_limit)
        return ParsedInput(prompt, mm_items)

    def _build_grammar(self, request: Request, shared: SharedWork) -> str | None:
        """Returns the grammar for the request's structured output or tool calls, if it has one."""
        chat = (request.messages, request.chat_template_kwargs, request.separate_reasoning)
        settings = (request.guided_decoding, request.tools, *chat)
        return shared.compute_once(
            "grammar",
            settings,
            lambda: build_request_grammar(request, self.tokenizer, self.grammar_checker),
        )

    def _build_logits_rules(
        self, request: Request, parsed: ParsedInput, shared: SharedWork
    ) -> LogitsRules | None:
        grammar = self._build_grammar(request, shared)
        backend = self.tokenizer.backend if self.tokenizer else None
        settings = (
            grammar,
            parsed.allowed_token_masks,
            *(getattr(request, name) for name in RULE_FIELDS),
        )
        return shared.compute_once(
            "rules",
            settings,
            lambda: build_logits_rules(
                request, parsed, grammar, self.limits, backend, self.model_bad_words
            ),
        )

    def _resolve_max_tokens(self, request: Request, parsed: ParsedInput, num_sequences: int) -> int:
        """Returns the request's max_tokens, or a default, cut to what the model and workers allow.

        It raises if the client has asked for more than a KV pool can hold of all the sequences.
        """
        limits = self.limits
        prompt_length = len(parsed.prompt_token_ids)
        max_tokens = min(
            request.max_tokens or limits.max_seq_len,
            parsed.max_tokens,
            limits.max_seq_len - prompt_length,
        )
        position_ids = request.position_ids
        if position_ids is not None:
            self._check_position_ids(position_ids, prompt_length)
            max_tokens = min(max_tokens, limits.max_positions - position_ids[-1])
        capacities = [
            worker.max_output_tokens(prompt_length, num_sequences)
            for worker in limits.generating_workers
        ]
        capacity = max(1, min(capacities))
        field = "beam_width" if request.sampling.beam_width > 1 else "num_return_sequences"
        if not all(worker.has_states_for(num_sequences) for worker in limits.generating_workers):
            raise InvalidRequestError(
                f"{field} is {num_sequences}, and a worker has no room for so many recurrent "
                "states: lower it, or raise the workers' max_batch_size"
            )
        if request.max_tokens and max_tokens > capacity:
            raise InvalidRequestError(
                f"with {field} at {num_sequences}, a worker's KV pool has room for {capacity} "
                f"tokens each, and max_tokens is {request.max_tokens}"
            )
        return min(max_tokens, capacity)

    def _check_position_ids(self, position_ids: list[int], prompt_length: int) -> None:
        if len(position_ids) != prompt_length:
            raise InvalidRequestError(
                f"position_ids has {len(position_ids)} entries for {prompt_length} prompt tokens"
            )
        for position in (min(position_ids), max(position_ids)):
            require_range("position_ids", position, 0, self.limits.max_positions - 1)

    def _check_stops(self, request: Request) -> None:
        for name in ("stop", "stop_words"):
            require_entries(name, getattr(request, name), MAX_STOPS, MAX_STOP_LENGTH)
        if len(request.stop_token_ids) > MAX_STOPS:
            raise InvalidRequestError(f"stop_token_ids may have at most {MAX_STOPS} entries")
        self.limits.check_vocabulary("stop_token_ids", request.stop_token_ids)
        stop_word_ids = [token_id for word in request.stop_words for token_id in word]
        self.limits.check_vocabulary("stop_words", stop_word_ids)
        for name, token_id in (("end_id", request.end_id), ("pad_id", request.pad_id)):
            self.limits.check_vocabulary(name, [] if token_id is None else [token_id])
        if request.stop:
            self._require_tokenizer("a stop string")

    def _require_tokenizer(self, purpose: str) -> PromptTokenizer:
        if self.tokenizer is None:
            raise InvalidRequestError(f"{purpose} needs a tokenizer, and the model has none")
        return self.tokenizer
