"""Loads a model's tokenizer, and finds its chat template and the tokens with which these end an answer."""

import logging
from typing import Any

from transformers import AutoTokenizer

from orchestrator.hub.model_source import ModelSource
from orchestrator.inputs.tokenizer import PromptTokenizer

log = logging.getLogger("baton")

_VOCABULARY_FILES = ["tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt"]
_JSON_FILES = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.json",
    "vocab.json",
]
# in transformers' order of precedence
_PROCESSOR_TEMPLATE_FILES = ["processor_config.json", "chat_template.json"]
_SAMPLE_ANSWER = "A sample answer"


class TokenizerFiles:
    """A model may have no tokenizer. Then `tokenizer` and `pretrained` are None, and there are no IDs."""

    def __init__(self, source: ModelSource, has_processor: bool = False) -> None:
        """`has_processor` says that transformers writes this model's chats with a processor, as for a vision model."""
        self.tokenizer: PromptTokenizer | None = None
        self.pretrained: Any = None  # transformers' own tokenizer
        self.special_ids: dict[str, int] = {}
        self.eos_id: int | None = None
        self.end_of_turn_id: int | None = None  # what the chat template writes after an answer
        if not any((source.folder / name).exists() for name in _VOCABULARY_FILES):
            log.warning("%s has no tokenizer, so it takes and gives token IDs only", source.name)
            return
        own_template = source.chat_template
        with source.reading("the tokenizer", *_JSON_FILES):
            pretrained = AutoTokenizer.from_pretrained(source.folder, trust_remote_code=False)
            if has_processor or not pretrained.chat_template:
                pretrained.chat_template = _processor_template(source) or pretrained.chat_template
            # a byte order mark would begin every prompt
            if isinstance(pretrained.chat_template, str):
                pretrained.chat_template = pretrained.chat_template.removeprefix("\ufeff")
            config = source.config
            self.tokenizer = PromptTokenizer(
                pretrained, own_template, config.tool_call_format, config.reasoning_format
            )
        self.pretrained = pretrained
        added_tokens = pretrained.added_tokens_decoder.items()
        self.special_ids = {
            token.content: token_id for token_id, token in added_tokens if token.special
        }
        self.eos_id = pretrained.eos_token_id
        self.end_of_turn_id = self._find_end_of_turn(own_template)

    def _find_end_of_turn(self, template: str | None) -> int | None:
        chat = [
            {"role": "user", "content": "Hello"},
            {"role": "assistant", "content": _SAMPLE_ANSWER},
        ]
        try:
            text = self.pretrained.apply_chat_template(chat, chat_template=template, tokenize=False)
        except Exception:  # there is no template, or it refuses this chat
            return None
        if _SAMPLE_ANSWER not in text:
            return None
        after_answer = text.rpartition(_SAMPLE_ANSWER)[2].lstrip()
        matches = [token for token in self.special_ids if after_answer.startswith(token)]
        return self.special_ids[max(matches, key=len)] if matches else None


def _processor_template(source: ModelSource) -> str | None:
    """Gives the template from the files that only transformers' processors read."""
    for name in _PROCESSOR_TEMPLATE_FILES:
        if template := source.read_json(name, {}).get("chat_template"):
            return template
    return None
