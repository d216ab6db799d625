"""Prompts and chat messages as token IDs."""

import inspect
from typing import Any

from tokenizers import Tokenizer

from baton.errors import InvalidRequestError
from baton.request import Request
from orchestrator.requests.text import WholeTokens

_MESSAGE_KEYS = {"role", "content", "name"}
_OPEN_TEMPLATE_OPTIONS = {"add_generation_prompt", "continue_final_message", "documents"}


class PromptTokenizer:
    """Wraps a transformers tokenizer. Any thread may call it."""

    def __init__(self, tokenizer: Any, chat_template: str | None) -> None:
        self._tokenizer, self._chat_template = tokenizer, chat_template
        self.backend: Tokenizer = tokenizer.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        self.whole_tokens = WholeTokens(self.backend)
        self._longest_token = max(map(len, self.backend.get_vocab()))
        # A caller's variables must not reach transformers' own arguments, such as the template to run.
        self._closed_options = set(inspect.signature(tokenizer.apply_chat_template).parameters) - _OPEN_TEMPLATE_OPTIONS

    def encode(self, request: Request, max_seq_len: int, add_special_tokens: bool = True) -> list[int]:
        text = self._render(request) if request.prompt is None else request.prompt
        if len(text) > max_seq_len * self._longest_token:  # refused without the seconds that tokenising would take
            raise InvalidRequestError(
                f"This model's maximum context length is {max_seq_len} tokens, "
                f"which a prompt of {len(text)} characters cannot fit"
            )
        # A chat template writes its own special tokens. The batch call is the one that releases the GIL.
        special = add_special_tokens and request.prompt is not None
        return self.backend.encode_batch_fast([text], add_special_tokens=special)[0].ids

    def _render(self, request: Request) -> str:
        if not (self._chat_template or self._tokenizer.chat_template):
            raise InvalidRequestError("the model has no chat template: send a prompt, or set chat_template in the YAML")
        for index, message in enumerate(request.messages or []):
            if not message.get("role") or "content" not in message or not message.keys() <= _MESSAGE_KEYS:
                raise InvalidRequestError(f"messages[{index}] must have a role and a content, and may have a name")
        options = request.chat_template_kwargs
        if closed := self._closed_options & options.keys():
            raise InvalidRequestError(f"chat_template_kwargs may not set {', '.join(sorted(closed))}")
        options = {"add_generation_prompt": not options.get("continue_final_message")} | options
        try:
            return self._tokenizer.apply_chat_template(
                request.messages, chat_template=self._chat_template, tokenize=False, **options
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise InvalidRequestError(f"the chat template refused the messages: {error}") from error
