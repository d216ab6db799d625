"""Loads a model's tokenizer and chat template, and finds the tokens that end an output."""

import logging
from typing import Any

from transformers import AutoTokenizer

from orchestrator.hub.model_source import ModelSource
from orchestrator.inputs.tokenizer import PromptTokenizer
from orchestrator.model.kimi_tokenizer import has_kimi_tokenizer, load_kimi_tokenizer

log = logging.getLogger("baton")

_VOCABULARY_FILES = ["tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt"]
_JSON_FILES = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.json",
    "vocab.json",
]
# These files are in transformers' order of precedence.
_PROCESSOR_TEMPLATE_FILES = ["processor_config.json", "chat_template.json"]
_SAMPLE_REPLY = "A sample answer"


class TokenizerFiles:
    """A model's tokenizer, as Baton's and as transformers', with the IDs of its special tokens.

    A model may have no tokenizer. Then `tokenizer` and `hf_tokenizer` are None, and no IDs are set.
    """

    def __init__(self, source: ModelSource, has_processor: bool = False) -> None:
        """Loads the tokenizer.

        `has_processor` says that transformers renders this model's chats with a processor, as for a
        vision model. The processor's chat template then wins over the tokenizer's.
        """
        self.tokenizer: PromptTokenizer | None = None
        self.hf_tokenizer: Any = None
        self.special_ids: dict[str, int] = {}  # by the token's text
        self.eos_id: int | None = None
        self.end_of_turn_id: int | None = None  # what the chat template writes after a reply
        is_kimi = has_kimi_tokenizer(source)
        if not (is_kimi or any((source.folder / name).exists() for name in _VOCABULARY_FILES)):
            log.warning("%s has no tokenizer, so it takes and gives token IDs only", source.name)
            return
        template_override = source.chat_template
        with source.explain_errors("the tokenizer", *_JSON_FILES):
            if is_kimi:
                hf_tokenizer = load_kimi_tokenizer(source)
            else:
                hf_tokenizer = AutoTokenizer.from_pretrained(source.folder, trust_remote_code=False)
            template = hf_tokenizer.chat_template
            if has_processor or not template:
                template = _read_processor_template(source) or template
            if isinstance(template, str):
                # A byte order mark would otherwise begin every prompt.
                template = template.removeprefix("\ufeff")
            hf_tokenizer.chat_template = template
            config = source.config
            self.tokenizer = PromptTokenizer(
                hf_tokenizer, template_override, config.tool_call_format, config.reasoning_format
            )
        self.hf_tokenizer = hf_tokenizer
        added_tokens = hf_tokenizer.added_tokens_decoder.items()
        self.special_ids = {
            token.content: token_id for token_id, token in added_tokens if token.special
        }
        self.eos_id = hf_tokenizer.eos_token_id
        self.end_of_turn_id = self._find_end_of_turn(template_override)

    def _find_end_of_turn(self, template: str | None) -> int | None:
        """Renders a sample chat, and returns the special token that follows the reply, if any."""
        chat = [
            {"role": "user", "content": "Hello"},
            {"role": "assistant", "content": _SAMPLE_REPLY},
        ]
        try:
            text = self.hf_tokenizer.apply_chat_template(
                chat, chat_template=template, tokenize=False
            )
        except Exception:  # there is no template, or it refuses this chat
            return None
        if _SAMPLE_REPLY not in text:
            return None
        after_reply = text.rpartition(_SAMPLE_REPLY)[2].lstrip()
        matches = [token for token in self.special_ids if after_reply.startswith(token)]
        return self.special_ids[max(matches, key=len)] if matches else None


def _read_processor_template(source: ModelSource) -> str | None:
    """Returns the chat template from the files that only transformers' processors read."""
    for name in _PROCESSOR_TEMPLATE_FILES:
        if template := source.read_json(name, {}).get("chat_template"):
            return template
    return None
