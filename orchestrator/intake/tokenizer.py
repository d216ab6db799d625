"""Prompts and chat messages as token IDs."""

import json
from typing import Any

from tokenizers import Tokenizer

from baton.errors import InvalidRequestError
from baton.request import Request
from orchestrator.answers.text import WholeTokens
from orchestrator.chat.formats import TAGS
from orchestrator.chat.template import ChatTemplate


class PromptTokenizer:
    """Wraps a transformers tokenizer. Any thread may call it."""

    def __init__(
        self, tokenizer: Any, chat_template: str | None, tool_call_format: str = "auto", reasoning_format: str = "auto"
    ) -> None:
        self.chat = ChatTemplate(tokenizer, chat_template, tool_call_format, reasoning_format)
        self.backend = _with_visible_tags(tokenizer.backend_tokenizer)
        self.backend.no_truncation()
        self.backend.no_padding()
        self.whole_tokens = WholeTokens(self.backend)
        self._longest_token = max(map(len, self.backend.get_vocab()))

    def encode(self, request: Request, max_seq_len: int, add_special_tokens: bool = True) -> list[int]:
        text = self.chat.render(request) if request.prompt is None else request.prompt
        if len(text) > max_seq_len * self._longest_token:  # refused without the seconds that tokenising would take
            raise InvalidRequestError(
                f"This model's maximum context length is {max_seq_len} tokens, "
                f"which a prompt of {len(text)} characters cannot fit"
            )
        # A chat template writes its own special tokens. The batch call is the one that releases the GIL.
        special = add_special_tokens and request.prompt is not None
        return self.backend.encode_batch_fast([text], add_special_tokens=special)[0].ids


def _with_visible_tags(backend: Tokenizer) -> Tokenizer:
    """Special tokens are left out of an answer's text, and some tokenizers count the tags of calls among them."""
    if not any(token.special and token.content in TAGS for token in backend.get_added_tokens_decoder().values()):
        return backend
    description = json.loads(backend.to_str())
    for token in description["added_tokens"]:
        token["special"] &= token["content"] not in TAGS
    return Tokenizer.from_str(json.dumps(description))
