"""Input processing for encoder-only (pooling) models: embeddings, classification and reranking."""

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
from orchestrator.inputs.tokenizer import find_added_ids

# A request to an encoder-only model may set only these fields.
_SUPPORTED_FIELDS = {
    "input_token_ids",
    "prompt",
    "text_pair",
    "token_type_ids",
    "language",
    "pooling",
    "truncate_prompt_tokens",
    "streaming",
    "client_id",
    "cache_salt",
    "return_timings",
    "priority",
    "allotted_time_ms",
    "type",
}
_UNSUPPORTED_FIELDS = [
    field.name for field in fields(Request) if field.name not in _SUPPORTED_FIELDS
]
_OUTPUT_CONFIG = OutputConfig(encoder_output=True)
# A text with more characters for each allowed token is cut or refused before it is tokenised,
# which could take seconds.
_MAX_CHARS_PER_TOKEN = 100


class PoolingDefaults(NamedTuple):
    """How the model's publisher runs it, as read by model/pooling_files.py."""

    method: PoolingMethod
    normalize: bool = False
    max_length: int | None = None
    do_lower_case: bool = False
    language: str | None = None
    truncation_side: str = "right"  # the side on which a text that is too long is cut
    uses_token_types: bool = True  # if not, the second text of a pair has type 0 too


class PoolingInputProcessor:
    """Validates and tokenises requests to an encoder-only model. Thread-safe."""

    def __init__(
        self, spec: BertSpec, defaults: PoolingDefaults, tokenizer: Tokenizer | None
    ) -> None:
        self._spec = spec
        self._defaults = defaults
        self._tokenizer = tokenizer
        # The truncation length is state of the whole tokenizer, so requests that truncate use a
        # copy, one at a time.
        self._truncating_tokenizer = Tokenizer.from_str(tokenizer.to_str()) if tokenizer else None
        self._truncating_lock = threading.Lock()
        self._leading_ids, self._trailing_ids = find_added_ids(tokenizer) if tokenizer else ([], [])

    @property
    def scores_by_default(self) -> bool:
        """Whether the model's default is to return a classifier's scores, not embeddings."""
        return self._defaults.method == "score"

    def max_input_tokens(self, limits: InputLimits) -> int:
        """Returns the most tokens that an input may have."""
        return min(limits.prompt_limit - 1, self._defaults.max_length or limits.prompt_limit)

    def has_special_tokens(self, token_ids: list[int]) -> bool:
        """Whether the IDs begin and end with the tokenizer's own, such as [CLS] and [SEP]."""
        leading = token_ids[: len(self._leading_ids)]
        trailing = token_ids[len(token_ids) - len(self._trailing_ids) :]
        return leading == self._leading_ids and trailing == self._trailing_ids

    def process(self, request: Request, limits: InputLimits) -> TokenizedRequest:
        """Validates and tokenises a request, and fills in the model's pooling defaults."""
        refuse_fields(
            request, "the model has only an encoder, and generates nothing", *_UNSUPPORTED_FIELDS
        )
        pooling = request.pooling or Pooling()
        max_length = self.max_input_tokens(limits)
        truncate_to = request.truncate_prompt_tokens
        if truncate_to is not None and truncate_to != -1:
            if truncate_to < 1:
                raise InvalidRequestError(
                    f"truncate_prompt_tokens must be at least 1, or -1, not {truncate_to}"
                )
            max_length = min(max_length, truncate_to)
        truncate = pooling.truncate or truncate_to is not None
        token_ids, token_types = self._tokenize(request, max_length, truncate)
        if len(token_ids) > max_length:
            raise _too_long_error(max_length, f"{len(token_ids)} tokens")
        limits.check_vocabulary("the prompt", token_ids)
        return TokenizedRequest(
            prompt_token_ids=token_ids,
            max_tokens=1,
            priority=request.priority,
            output_config=_OUTPUT_CONFIG,
            pooling=self._build_pooling_params(request, pooling, token_types),
        )

    def _build_pooling_params(
        self, request: Request, pooling: Pooling, token_types: list[int] | None
    ) -> PoolingParams:
        method = pooling.method or self._defaults.method
        if method not in get_args(PoolingMethod):
            raise InvalidRequestError(
                f"pooling.method must be one of {', '.join(get_args(PoolingMethod))}"
            )
        if method == "score" and not self._spec.num_labels:
            raise InvalidRequestError(
                "the model has no classifier, so it gives embeddings and no score"
            )
        normalize = pooling.normalize
        if normalize is None:
            normalize = self._defaults.normalize and method != "score"
        return PoolingParams(
            method=method,
            normalize=normalize,
            token_type_ids=token_types if token_types and any(token_types) else None,
            language_index=self._find_language_adapter(request),
        )

    def _tokenize(
        self, request: Request, max_length: int, truncate: bool
    ) -> tuple[list[int], list[int] | None]:
        """Returns the token IDs of the request's input, and their token types if it has any."""
        if not (request.prompt or request.input_token_ids):
            raise InvalidRequestError("the input is empty")
        if request.prompt and request.input_token_ids:
            raise InvalidRequestError("give only one of input_token_ids and prompt")
        if request.prompt:
            refuse_fields(request, "a text's come from the tokenizer", "token_type_ids")
            texts = [request.prompt]
            if request.text_pair is not None:
                texts.append(request.text_pair)
            return self._encode(texts, max_length, truncate)
        refuse_fields(request, "it goes with prompt, not with input_token_ids", "text_pair")
        token_ids = request.input_token_ids or []
        token_types = request.token_type_ids
        if token_types is not None:
            if len(token_types) != len(token_ids):
                raise InvalidRequestError(
                    f"token_type_ids has {len(token_types)} entries for {len(token_ids)} tokens"
                )
            for token_type in (min(token_types), max(token_types)):
                require_range("token_type_ids", token_type, 0, self._spec.num_token_types - 1)
        if truncate:
            token_ids = _truncate_keeping_last(token_ids, max_length)
            if token_types:
                token_types = _truncate_keeping_last(token_types, max_length)
        return token_ids, token_types

    def _encode(
        self, texts: list[str], max_length: int, truncate: bool
    ) -> tuple[list[int], list[int] | None]:
        """Tokenises one text or a pair, with special tokens. It returns what `_tokenize` does."""
        if self._tokenizer is None:
            raise InvalidRequestError("a text prompt needs a tokenizer, and the model has none")
        num_chars = sum(map(len, texts))
        max_chars = max_length * _MAX_CHARS_PER_TOKEN
        if truncate:
            keeps_start = self._defaults.truncation_side == "right"
            texts = [text[:max_chars] if keeps_start else text[-max_chars:] for text in texts]
        elif num_chars > max_chars:
            raise _too_long_error(max_length, f"{num_chars} characters")
        if self._defaults.do_lower_case:
            texts = [text.lower() for text in texts]
        text_or_pair = texts[0] if len(texts) == 1 else tuple(texts)
        if truncate:
            encoding = self._encode_truncated(text_or_pair, max_length)
        else:
            # Only the batch call releases the GIL.
            encoding = self._tokenizer.encode_batch_fast([text_or_pair])[0]
        if not encoding.ids:
            raise InvalidRequestError("the prompt is empty once it is tokenized")
        has_types = self._defaults.uses_token_types and self._spec.num_token_types > 1
        return encoding.ids, (encoding.type_ids if has_types else None)

    def _encode_truncated(self, text_or_pair: str | tuple[str, ...], max_length: int) -> Encoding:
        tokenizer = self._truncating_tokenizer
        assert tokenizer
        num_special = tokenizer.num_special_tokens_to_add(is_pair=isinstance(text_or_pair, tuple))
        if max_length <= num_special:
            raise InvalidRequestError(
                f"truncate_prompt_tokens must be more than the {num_special} special tokens "
                "that the model adds"
            )
        with self._truncating_lock:
            tokenizer.enable_truncation(max_length, direction=self._defaults.truncation_side)
            return tokenizer.encode_batch_fast([text_or_pair])[0]

    def _find_language_adapter(self, request: Request) -> int:
        """Returns the index of the request's language adapter, or 0 for a model that has none."""
        languages = self._spec.languages
        if not languages:
            refuse_fields(request, "the model has no language adapters", "language")
            return 0
        language = request.language or self._defaults.language
        if language not in languages:
            raise InvalidRequestError(
                f"language must name one of the model's adapters: {', '.join(languages)}"
            )
        return languages.index(language)


def _truncate_keeping_last(entries: list[int], max_length: int) -> list[int]:
    """Cuts the end of a list, but keeps its last entry, which is for the closing special token."""
    return entries[:-1][: max_length - 1] + entries[-1:]


def _too_long_error(max_length: int, size: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"This model's maximum context length is {max_length} tokens, and the input has {size}: "
        "shorten it, or set truncate"
    )
