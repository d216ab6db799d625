"""Tokenises a rendered chat, in which only the template's own control tokens get their IDs."""

import secrets
from collections.abc import Callable

from tokenizers import AddedToken, Tokenizer

from orchestrator.inputs.chat.control_tokens import ControlTokens

Encode = Callable[[Tokenizer, str], list[int]]


class ChatEncoder:
    """The tokenizer for the text that `ChatTemplate.render` returns. Thread-safe.

    A chat in which no control token was typed goes to the model's own tokenizer. Any other goes to
    a second one that shares its vocabulary, but knows each control token only by a secret alias.
    The text is still tokenised in one piece, so SentencePiece's prefix space and the white space
    that a token strips come out as usual.
    """

    def __init__(
        self, backend: Tokenizer, control_tokens: ControlTokens, unknown_id: int | None
    ) -> None:
        self._backend = backend
        self._control_tokens = control_tokens
        self._has_normalizer = backend.normalizer is not None
        added = backend.get_added_tokens_decoder()
        control = {
            token_id: token.content
            for token_id, token in added.items()
            if token.content in control_tokens.spellings
        }
        self._control_ids = frozenset(control.keys() - {unknown_id})
        secret = secrets.token_hex(8)
        self._aliases = {
            spelling: f"<{secret}:{token_id}>" for token_id, spelling in control.items()
        }

        self._aliased = Tokenizer(backend.model)
        self._aliased.normalizer = backend.normalizer
        self._aliased.pre_tokenizer = backend.pre_tokenizer
        aliased_tokens = {token_id: self._alias_token(token) for token_id, token in added.items()}
        self._aliased.add_tokens(list(aliased_tokens.values()))

        # This maps the aliased tokenizer's IDs to the model's. Some vocabularies, Unigram's above
        # all, find a control token in plain text too, and such a token is spelled out.
        self._true_ids = {
            token_id: self._spell_out(control[token_id]) for token_id in self._control_ids
        }
        for token_id, token in aliased_tokens.items():
            aliased_id = self._aliased.token_to_id(token.content)
            assert aliased_id is not None
            self._true_ids[aliased_id] = [token_id]

    def encode(self, text: str, encode: Encode) -> list[int]:
        """Tokenises a rendered chat. `encode` runs a tokenizer, and must add no special tokens."""
        control_tokens = self._control_tokens
        if not control_tokens.has_placeholders(text):
            token_ids = encode(self._backend, text)
            if not self._has_normalizer or not self._has_extra_control_ids(text, token_ids):
                return token_ids
        aliased_text = control_tokens.replace(text, self._aliases.__getitem__)
        aliased_ids = encode(self._aliased, control_tokens.unescape(aliased_text))
        return [
            token_id
            for aliased_id in aliased_ids
            for token_id in self._true_ids.get(aliased_id, (aliased_id,))
        ]

    def _has_extra_control_ids(self, text: str, token_ids: list[int]) -> bool:
        """Returns whether normalising has made a control token out of other text.

        Full-width or upper-case letters can become one.
        """
        num_control_ids = sum(map(self._control_ids.__contains__, token_ids))
        return num_control_ids > self._control_tokens.count(text)

    def _alias_token(self, token: AddedToken) -> AddedToken:
        """Returns a control token under its alias, and any other added token as it is."""
        if token.content not in self._aliases:
            return token
        return AddedToken(
            self._aliases[token.content], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
        )

    def _spell_out(self, spelling: str) -> list[int]:
        """Tokenises a control token's spelling one character at a time."""
        if self._backend.model.token_to_id(spelling) is None:
            return []  # the vocabulary lacks it, so it is never found there
        return [
            token.id for character in spelling for token in self._backend.model.tokenize(character)
        ]
