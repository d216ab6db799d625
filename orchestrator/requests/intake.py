"""The one place where a request is validated and its defaults are filled in."""

import math
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from baton.errors import InvalidRequestError
from baton.messages import Sampling, Task
from baton.request import Request, RequestType, SamplingConfig
from orchestrator.requests.answer import Answer
from orchestrator.requests.flight import NewRequest
from orchestrator.requests.text import Detokenizer
from orchestrator.requests.tokenizer import PromptTokenizer

MAX_STOPS = 64  # of each kind
MAX_STOP_LENGTH = 256  # characters or tokens
MAX_SALT_LENGTH = 1024

_INT64_MAX = 2**63 - 1
_SAMPLING_RANGES: dict[str, tuple[float, float]] = {
    "temperature": (0, 100),
    "top_k": (0, 2**31 - 1),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "seed": (-_INT64_MAX - 1, _INT64_MAX),
    "min_tokens": (0, 2**31 - 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}


def checked_settings(config: SamplingConfig) -> dict[str, Any]:
    """Those that are set."""
    given = {name: value for name, value in vars(config).items() if value is not None and name in _SAMPLING_RANGES}
    for name, value in given.items():
        low, high = _SAMPLING_RANGES[name]
        if not low <= value <= high:  # NaN fails too
            raise InvalidRequestError(f"{name} must be from {low} to {high}, not {value}")
    return given


def _check_urgency(request: Request) -> None:
    if not 0 <= request.priority <= 1:
        raise InvalidRequestError(f"priority must be from 0 to 1, not {request.priority}")
    if request.allotted_time_ms is not None and not 0 < request.allotted_time_ms < math.inf:
        raise InvalidRequestError(f"allotted_time_ms must be a finite number above 0, not {request.allotted_time_ms}")


@dataclass(frozen=True, kw_only=True)
class Intake:
    tokenizer: PromptTokenizer | None  # None for a model folder without one, which serves token IDs alone
    vocab_size: int
    end_ids: list[int]
    sampling_defaults: dict[str, Any]
    prompt_limit: int  # the smallest max_seq_len of all workers
    max_seq_len: int  # the smallest of the workers that generate

    def admit(self, request: Request) -> NewRequest | Request:
        """A generation-only request passes as it is: the dispatcher compares it with its context request."""
        if request.type is RequestType.GENERATION_ONLY:
            return request
        if request.context_phase_params:
            raise InvalidRequestError("context_phase_params belong in a generation-only request")
        if request.max_tokens is not None and request.max_tokens < 1:
            raise InvalidRequestError(f"max_tokens must be at least 1, not {request.max_tokens}")
        if len(request.cache_salt) > MAX_SALT_LENGTH:
            raise InvalidRequestError(f"cache_salt may have at most {MAX_SALT_LENGTH} characters")
        _check_urgency(request)
        sampling = self._sampling(request.sampling)
        self._check_stops(request)
        prompt = self._prompt(request)
        max_tokens = min(request.max_tokens or self.max_seq_len, self.max_seq_len - len(prompt))
        if sampling.min_tokens > max_tokens:
            raise InvalidRequestError(f"min_tokens is {sampling.min_tokens}, but at most {max_tokens} can be generated")
        end_ids = self.end_ids if request.end_id is None else [request.end_id]
        task = Task(
            prompt=prompt,
            max_tokens=max_tokens,
            sampling=sampling,
            end_ids=[] if request.ignore_eos else end_ids,
            stop_words=[[token_id] for token_id in request.stop_token_ids] + request.stop_words,
            cache_salt=request.cache_salt,
            priority=request.priority,
        )
        continues = [] if request.messages else prompt
        detokenizer = Detokenizer(self.tokenizer.whole_tokens, continues) if self.tokenizer else None
        return NewRequest(request, task, Answer(request, task, detokenizer))

    def tokenize(self, request: Request, add_special_tokens: bool = True) -> list[int]:
        inputs = (request.input_token_ids, request.prompt, request.messages)
        if sum(each is not None for each in inputs) > 1:
            raise InvalidRequestError("give only one of input_token_ids, prompt and messages")
        if not any(inputs):
            raise InvalidRequestError("the prompt is empty: give input_token_ids, prompt or messages")
        if request.chat_template_kwargs and not request.messages:
            raise InvalidRequestError("chat_template_kwargs need messages")
        if request.input_token_ids:
            return request.input_token_ids
        return self._require_tokenizer("a text prompt").encode(request, self.prompt_limit, add_special_tokens)

    def detokenize(self, token_ids: list[int]) -> str:
        self._check_vocabulary("tokens", token_ids)
        backend = self._require_tokenizer("detokenizing").backend
        return backend.decode_batch([token_ids], skip_special_tokens=False)[0]  # the batch call releases the GIL

    def _prompt(self, request: Request) -> list[int]:
        prompt = self.tokenize(request)
        if not prompt:
            raise InvalidRequestError("the prompt is empty once it is tokenized")
        if len(prompt) >= self.prompt_limit:
            raise InvalidRequestError(
                f"This model's maximum context length is {self.prompt_limit} tokens, "
                f"and the prompt's {len(prompt)} leave no room for an answer"
            )
        self._check_vocabulary("the prompt", prompt)
        return prompt

    def _sampling(self, config: SamplingConfig) -> Sampling:
        given = checked_settings(config)
        return Sampling(**{"temperature": 1.0, "seed": secrets.randbits(63), **self.sampling_defaults, **given})

    def _check_stops(self, request: Request) -> None:
        for name in ("stop", "stop_words", "stop_token_ids"):
            if len(getattr(request, name)) > MAX_STOPS:
                raise InvalidRequestError(f"{name} may have at most {MAX_STOPS} entries")
        for name in ("stop", "stop_words"):
            if not all(0 < len(entry) <= MAX_STOP_LENGTH for entry in getattr(request, name)):
                raise InvalidRequestError(f"each entry of {name} must have a length from 1 to {MAX_STOP_LENGTH}")
        self._check_vocabulary("stop_token_ids", request.stop_token_ids)
        self._check_vocabulary("stop_words", (token_id for word in request.stop_words for token_id in word))
        for name, token_id in (("end_id", request.end_id), ("pad_id", request.pad_id)):
            self._check_vocabulary(name, [] if token_id is None else [token_id])
        if request.stop:
            self._require_tokenizer("a stop string")

    def _check_vocabulary(self, where: str, token_ids: Iterable[int]) -> None:
        for token_id in token_ids:
            if not 0 <= token_id < self.vocab_size:
                raise InvalidRequestError(
                    f"token ID {token_id} in {where} is outside the vocabulary (0 to {self.vocab_size - 1})"
                )

    def _require_tokenizer(self, purpose: str) -> PromptTokenizer:
        if self.tokenizer is None:
            raise InvalidRequestError(f"{purpose} needs a tokenizer, and the model has none")
        return self.tokenizer
