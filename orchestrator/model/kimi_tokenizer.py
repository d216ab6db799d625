"""Loads Kimi's tokenizer, which is published as a tiktoken vocabulary and a Python file.

Baton runs no code from a model's repository, so the one fact in that file is here: how text is
split into words.
"""

import base64
from pathlib import Path
from typing import Any

from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

from baton.errors import ConfigError
from orchestrator.hub.model_source import ModelSource, require_no_lfs_pointer

VOCABULARY_FILE = "tiktoken.model"
_MAX_ADDED_TOKENS = 1024  # with the reserved IDs between them; Kimi K2 has 256

_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
SPLIT_PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        f"{_PREFIX}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_PREFIX}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)


class _LocalTikTokenConverter(TikTokenConverter):
    """transformers' converter, without its need for the tiktoken package."""

    @staticmethod
    def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
        """Reads a file whose every line has a token in base64, and its rank."""
        path = Path(tiktoken_url)
        require_no_lfs_pointer(path)
        try:
            words = path.read_bytes().split()
            lines = zip(words[::2], words[1::2], strict=True)
            ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
        except ValueError:
            ranks = {}
        if len(ranks) < 256 or sorted(ranks.values()) != list(range(len(ranks))):
            raise ConfigError(f"{path.name} is not a whole tiktoken vocabulary: download it again")
        return ranks


def has_kimi_tokenizer(source: ModelSource) -> bool:
    """Returns whether the model has Kimi's tokenizer, and no tokenizer.json that was made of it."""
    folder = source.folder
    if (folder / "tokenizer.json").exists() or not (folder / VOCABULARY_FILE).exists():
        return False
    return source.read_json("tokenizer_config.json").get("tokenizer_class") == "TikTokenTokenizer"


def load_kimi_tokenizer(source: ModelSource) -> Any:
    """Returns a transformers tokenizer, with the special tokens and the chat template."""
    config = source.read_json("tokenizer_config.json")
    path = str(source.folder / VOCABULARY_FILE)
    backend = _LocalTikTokenConverter(path, SPLIT_PATTERN).converted()
    first_id = backend.get_vocab_size()
    listed = {int(token_id): token for token_id, token in config["added_tokens_decoder"].items()}
    if min(listed) != first_id or max(listed) > first_id + _MAX_ADDED_TOKENS:
        raise ConfigError(
            f"the added tokens of tokenizer_config.json do not follow the {first_id} tokens "
            f"of {VOCABULARY_FILE}: download both again"
        )
    reserved: dict[int, Any] = {
        token_id: {"content": f"<|reserved_token_{token_id}|>", "special": True}
        for token_id in range(first_id, max(listed))
    }
    backend.add_tokens(
        [
            AddedToken(token["content"], special=token["special"], normalized=False)
            for _, token in sorted((reserved | listed).items())
        ]
    )
    template = source.folder / "chat_template.jinja"
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=template.read_text("utf-8")
        if template.exists()
        else config.get("chat_template"),
        **{name: config.get(name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")},
    )
