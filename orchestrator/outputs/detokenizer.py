"""Incremental detokenisation, and the search for stop strings in the text as it grows.

SequenceOutput uses both, a token at a time. vLLM's IncrementalDetokenizer does the same two jobs.
"""

import codecs
import re
from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import ByteLevel

_REPLACEMENT_CHARACTER = "\ufffd"
_MAX_LOOKBACK_TOKENS = 8  # of the prompt, in the search for its last visible token
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")  # of a vocabulary with byte fallback
_HIDDEN = "\ud800"  # a lone surrogate, which no decoded text has


def _build_byte_level_alphabet() -> dict[str, int]:
    """Maps each character of a byte-level vocabulary to its byte, as GPT-2 defined them."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    unchanged = {chr(byte): byte for byte in printable}
    shifted = {chr(256 + index): byte for index, byte in enumerate(others)}
    return unchanged | shifted


_BYTE_LEVEL_ALPHABET = _build_byte_level_alphabet()


class TokenTexts(dict[int, str | bytes]):
    """A cache, by token ID, of each token's text when it is decoded alone. It fills as it is used.

    A token that need not be whole characters has its bytes instead. A special token has "".
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        # With a byte-level decoder, a token's text does not depend on the token before it.
        self.is_context_free = isinstance(tokenizer.decoder, ByteLevel)
        added = tokenizer.get_added_tokens_decoder()
        self.special_tokens = {
            token_id: token.content for token_id, token in added.items() if token.special
        }

    def __missing__(self, token_id: int) -> str | bytes:
        self[token_id] = self._decode(token_id)
        return self[token_id]

    def is_visible(self, token_id: int) -> bool:
        """Returns whether the ID is in the vocabulary, and is not a special token's."""
        if token_id in self.special_tokens:
            return False
        return self.tokenizer.id_to_token(token_id) is not None

    def _decode(self, token_id: int) -> str | bytes:
        text = self.tokenizer.decode([token_id])
        token = self.tokenizer.id_to_token(token_id)
        if token is None or token_id in self.special_tokens:
            return ""
        byte_token = _BYTE_TOKEN.fullmatch(token)
        if byte_token and token not in text:
            return bytes.fromhex(byte_token[1])
        if _REPLACEMENT_CHARACTER in text and all(char in _BYTE_LEVEL_ALPHABET for char in token):
            return bytes(_BYTE_LEVEL_ALPHABET[char] for char in token)
        return text


class Detokenizer:
    """Turns one sequence's tokens into text. It gives whole characters, and drops invalid bytes.

    `continues` has the tokens whose text this sequence continues, if there are any. If there are
    none, some tokenizers drop the text's leading space, which `keeps_leading_space` prevents.
    """

    def __init__(
        self, token_texts: TokenTexts, continues: Sequence[int], keeps_leading_space: bool = False
    ) -> None:
        self._token_texts = token_texts
        self._keeps_leading_space = keeps_leading_space
        self._unfinished = b""  # the first bytes of a character
        # To keep its leading space, a token has to be decoded after the visible token before it.
        latest_first = reversed(continues[-_MAX_LOOKBACK_TOKENS:])
        self._previous_id = next(filter(token_texts.is_visible, latest_first), None)

    def push(self, token_id: int) -> str:
        """Takes the next token, and returns the text that it adds, which may be empty."""
        token_texts = self._token_texts
        text = token_texts[token_id]
        if not text and not token_texts.is_visible(token_id):
            return ""
        previous_id = self._previous_id
        self._previous_id = token_id
        if isinstance(text, bytes):
            data = self._unfinished + text
            # The False says that more bytes may follow, so an incomplete character is left unread.
            characters, num_read = codecs.utf_8_decode(data, "ignore", False)
            self._unfinished = data[num_read:]
            return characters
        self._unfinished = b""
        if token_texts.is_context_free:
            return text
        if previous_id is None:
            if not self._keeps_leading_space:
                return text
            previous_id = token_id  # any token will do
        decode = token_texts.tokenizer.decode
        return decode([previous_id, token_id])[len(decode([previous_id])) :]


class StopStrings:
    """Finds stop strings, and holds back text for as long as it could be the start of one."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = strings
        self._held = ""
        self._held_as_shown = ""  # the same, with _HIDDEN for each character of a special token

    def push(self, new_text: str, may_stop: bool) -> tuple[str, str | None]:
        """Takes more text. Returns what is safe to show, and the stop string after that, if any.

        While `may_stop` is False, as it is within `min_tokens`, no stop string matches.
        """
        return self._push(new_text, new_text, may_stop)

    def push_special(self, spelling: str, may_stop: bool) -> tuple[str, str | None]:
        """Does what `push` does for a special token, which can match but is never shown.

        The token counts only if a stop string contains its spelling, or ends in the first two or
        more of its characters. So `<|im_end|>` matches neither the stop string "end" nor "<".
        """
        for string in self._strings:
            if spelling in string or self._ends_inside(string, spelling):
                return self._push(spelling, _HIDDEN * len(spelling), may_stop)
        return "", None

    def flush(self) -> str:
        """Returns the text that is held back, once the sequence has ended."""
        return self._release(len(self._held))

    def _ends_inside(self, string: str, spelling: str) -> bool:
        """Returns whether the held text and a prefix of `spelling` complete the stop string."""
        return any(
            string.endswith(spelling[:length]) and self._held.endswith(string[:-length])
            for length in range(2, min(len(string), len(spelling)) + 1)
        )

    def _push(self, new_text: str, as_shown: str, may_stop: bool) -> tuple[str, str | None]:
        old_length = len(self._held)
        self._held += new_text
        self._held_as_shown += as_shown
        text = self._held
        if may_stop:
            # A match must end in the new text.
            found = [
                (text.find(string, max(0, old_length - len(string) + 1)), string)
                for string in self._strings
            ]
            first = min(((start, string) for start, string in found if start >= 0), default=None)
            if first:
                start, stop_string = first
                before = self._release(start)
                self._release(len(self._held))  # drops the stop string and what follows it
                return before, stop_string
        partial_starts = (_find_partial_match(text, string) for string in self._strings)
        return self._release(min(partial_starts, default=len(text))), None

    def _release(self, length: int) -> str:
        """Removes the first `length` held characters, and returns those that are shown."""
        text = self._held_as_shown[:length]
        self._held = self._held[length:]
        self._held_as_shown = self._held_as_shown[length:]
        return text.replace(_HIDDEN, "")


def _find_partial_match(text: str, string: str) -> int:
    """Returns where the longest proper prefix of `string` that ends `text` starts, or len(text)."""
    start = max(0, len(text) - len(string) + 1)
    while (start := text.find(string[0], start)) >= 0:
        if string.startswith(text[start:]):
            return start
        start += 1
    return len(text)
