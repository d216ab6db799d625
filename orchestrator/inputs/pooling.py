"""Makes the task for a request to an encoder-only model."""

import threading
from dataclasses import fields
from typing import NamedTuple, get_args

from tokenizers import Encoding, Tokenizer

from baton.errors import InvalidRequestError
from baton.inputs import Pooling, PoolingMethod
from baton.messages import PoolingParams, TokenizedRequest
from baton.request import OutputConfig, Request
from model_engine.config.encoder_spec import BertSpec
from orchestrator.inputs.limits import InputLimits, require_range
from orchestrator.inputs.parsed_input import refuse_fields
from orchestrator.inputs.tokenizer import added_ids

_TAKEN = {
    *(
        "input_token_ids",
        "prompt",
        "text_pair",
        "token_type_ids",
        "language",
        "pooling",
        "truncate_prompt_tokens",
    ),
    *(
        "streaming",
        "client_id",
        "cache_salt",
        "return_timings",
        "priority",
        "allotted_time_ms",
        "type",
    ),
}
_NOT_TAKEN = [each.name for each in fields(Request) if each.name not in _TAKEN]
_OUTPUT = OutputConfig(encoder_output=True)
_MOST_CHARS_A_TOKEN = 100  # so that a huge text costs no seconds of tokenising


class PoolingDefaults(NamedTuple):
    """How the model's publisher uses it."""

    method: PoolingMethod
    normalize: bool = False
    max_length: int | None = None
    lowers_case: bool = False
    language: str | None = None
    truncation_side: str = "right"  # where a text that is too long is cut
    uses_token_types: bool = True  # or else the second text of a pair has type 0 too


class PoolingInputProcessor:
    def __init__(
        self, shape: BertSpec, defaults: PoolingDefaults, tokenizer: Tokenizer | None
    ) -> None:
        self._shape = shape
        self._defaults = defaults
        self._tokenizer = tokenizer
        # The length to cut at is a setting of a whole tokenizer, so texts that are cut take turns on a copy.
        self._truncating = Tokenizer.from_str(tokenizer.to_str()) if tokenizer else None
        self._truncating_lock = threading.Lock()
        self._opening_ids, self._closing_ids = added_ids(tokenizer) if tokenizer else ([], [])

    @property
    def scores_by_default(self) -> bool:
        return self._defaults.method == "score"

    def longest(self, limits: InputLimits) -> int:
        return min(limits.prompt_limit - 1, self._defaults.max_length or limits.prompt_limit)

    def has_special_tokens(self, token_ids: list[int]) -> bool:
        """Whether they begin and end as the tokenizer's own output does, such as with [CLS] and [SEP]."""
        opening = token_ids[: len(self._opening_ids)]
        closing = token_ids[len(token_ids) - len(self._closing_ids) :]
        return opening == self._opening_ids and closing == self._closing_ids

    def tokenized(self, request: Request, limits: InputLimits) -> TokenizedRequest:
        refuse_fields(request, "the model has only an encoder, and generates nothing", *_NOT_TAKEN)
        pooling = request.pooling or Pooling()
        defaults = self._defaults
        limit = self.longest(limits)
        num_kept = request.truncate_prompt_tokens
        if num_kept is not None and num_kept != -1:
            if num_kept < 1:
                raise InvalidRequestError(
                    f"truncate_prompt_tokens must be at least 1, or -1, not {num_kept}"
                )
            limit = min(limit, num_kept)
        token_ids, types = self._tokens(request, limit, pooling.truncate or num_kept is not None)
        if len(token_ids) > limit:
            raise _too_long(limit, f"{len(token_ids)} tokens")
        limits.check_vocabulary("the prompt", token_ids)
        if (method := pooling.method or defaults.method) not in get_args(PoolingMethod):
            raise InvalidRequestError(
                f"pooling.method must be one of {', '.join(get_args(PoolingMethod))}"
            )
        if method == "score" and not self._shape.num_labels:
            raise InvalidRequestError(
                "the model has no classifier, so it gives embeddings and no score"
            )
        normalize = (
            defaults.normalize and method != "score"
            if pooling.normalize is None
            else pooling.normalize
        )
        return TokenizedRequest(
            prompt=token_ids,
            max_tokens=1,
            priority=request.priority,
            output=_OUTPUT,
            pooling=PoolingParams(
                method, normalize, types if types and any(types) else None, self._language(request)
            ),
        )

    def _tokens(
        self, request: Request, limit: int, truncates: bool
    ) -> tuple[list[int], list[int] | None]:
        if not (request.prompt or request.input_token_ids):
            raise InvalidRequestError("the input is empty")
        if request.prompt and request.input_token_ids:
            raise InvalidRequestError("give only one of input_token_ids and prompt")
        if request.prompt:
            refuse_fields(request, "a text's come from the tokenizer", "token_type_ids")
            pair = [] if request.text_pair is None else [request.text_pair]
            return self._encode([request.prompt, *pair], limit, truncates)
        refuse_fields(request, "it goes with prompt, not with input_token_ids", "text_pair")
        token_ids = request.input_token_ids or []
        types = request.token_type_ids
        if types is not None:
            if len(types) != len(token_ids):
                raise InvalidRequestError(
                    f"token_type_ids has {len(types)} entries for {len(token_ids)} tokens"
                )
            for each in (min(types), max(types)):
                require_range("token_type_ids", each, 0, self._shape.num_token_types - 1)
        return (
            (_cut(token_ids, limit), types and _cut(types, limit))
            if truncates
            else (token_ids, types)
        )

    def _encode(
        self, texts: list[str], limit: int, truncates: bool
    ) -> tuple[list[int], list[int] | None]:
        if (tokenizer := self._tokenizer) is None:
            raise InvalidRequestError("a text prompt needs a tokenizer, and the model has none")
        if (num_chars := sum(map(len, texts))) > (
            most_chars := limit * _MOST_CHARS_A_TOKEN
        ) and not truncates:
            raise _too_long(limit, f"{num_chars} characters")
        if truncates:
            keeps_start = self._defaults.truncation_side == "right"
            texts = [text[:most_chars] if keeps_start else text[-most_chars:] for text in texts]
        first, *second = map(str.lower, texts) if self._defaults.lowers_case else texts
        text = (first, *second) if second else first
        # The batch call is the one that releases the GIL.
        encoding = (
            self._encode_truncated(text, limit)
            if truncates
            else tokenizer.encode_batch_fast([text])[0]
        )
        if not encoding.ids:
            raise InvalidRequestError("the prompt is empty once it is tokenized")
        has_types = self._defaults.uses_token_types and self._shape.num_token_types > 1
        return encoding.ids, encoding.type_ids if has_types else None

    def _encode_truncated(self, text: str | tuple[str, ...], limit: int) -> Encoding:
        assert self._truncating
        num_special = self._truncating.num_special_tokens_to_add(is_pair=isinstance(text, tuple))
        if limit <= num_special:
            raise InvalidRequestError(
                f"truncate_prompt_tokens must be more than the {num_special} special tokens that the model adds"
            )
        with self._truncating_lock:
            self._truncating.enable_truncation(limit, direction=self._defaults.truncation_side)
            return self._truncating.encode_batch_fast([text])[0]

    def _language(self, request: Request) -> int:
        if not (known := self._shape.languages):
            refuse_fields(request, "the model has no language adapters", "language")
            return 0
        if (language := request.language or self._defaults.language) not in known:
            raise InvalidRequestError(
                f"language must name one of the model's adapters: {', '.join(known)}"
            )
        return known.index(language)


def _cut(entries: list[int], limit: int) -> list[int]:
    """The last is the model's closing token, which stays."""
    return entries[:-1][: limit - 1] + entries[-1:]


def _too_long(limit: int, size: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"This model's maximum context length is {limit} tokens, and the input has {size}: shorten it, or set truncate"
    )
