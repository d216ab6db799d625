"""An answer's text, a token at a time."""

import codecs
import re
from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import ByteLevel

_REPLACEMENT_CHARACTER = "\ufffd"
_CONTEXT_TOKENS = 8
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_HIDDEN = "\ud800"  # half a character, which no decoded text has


def _byte_level_alphabet() -> dict[str, int]:
    """The byte that each character of a byte-level vocabulary stands for, as GPT-2 defined them."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {
        chr(256 + at): byte for at, byte in enumerate(others)
    }


_BYTE_LEVEL_ALPHABET = _byte_level_alphabet()


class TokenTexts(dict[int, str | bytes]):
    """By ID, a token's text at the start of an answer, or its bytes if they need not be whole characters.

    It is filled as it is used. A special token's text is empty.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        # a token reads the same after any other
        self.is_context_free = isinstance(tokenizer.decoder, ByteLevel)
        added = tokenizer.get_added_tokens_decoder()
        self.special_tokens = {
            token_id: token.content for token_id, token in added.items() if token.special
        }

    def __missing__(self, token_id: int) -> str | bytes:
        self[token_id] = self._read(token_id)
        return self[token_id]

    def _read(self, token_id: int) -> str | bytes:
        text = self.tokenizer.decode([token_id])
        token = self.tokenizer.id_to_token(token_id)
        if token is None or token_id in self.special_tokens:
            return ""
        byte_token = _BYTE_TOKEN.fullmatch(token)
        if byte_token and token not in text:
            return bytes.fromhex(byte_token[1])
        if _REPLACEMENT_CHARACTER in text and all(each in _BYTE_LEVEL_ALPHABET for each in token):
            return bytes(_BYTE_LEVEL_ALPHABET[each] for each in token)
        return text

    def is_shown(self, token_id: int) -> bool:
        return (
            token_id not in self.special_tokens and self.tokenizer.id_to_token(token_id) is not None
        )


class Detokenizer:
    """Turns one sequence's tokens into text. It gives only whole characters, and leaves out invalid bytes."""

    def __init__(
        self, token_texts: TokenTexts, continues: Sequence[int], keeps_leading_space: bool = False
    ) -> None:
        self._token_texts = token_texts
        # even if there is no text that it continues
        self._keeps_leading_space = keeps_leading_space
        self._unfinished = b""  # the first bytes of a character
        # Some tokenizers drop a text's leading space, so a token has to be decoded after the one before it.
        self._previous_id = next(
            filter(token_texts.is_shown, reversed(continues[-_CONTEXT_TOKENS:])), None
        )

    def push(self, token_id: int) -> str:
        token_texts = self._token_texts
        text = token_texts[token_id]
        if not text and not token_texts.is_shown(token_id):
            return ""
        previous_id = self._previous_id
        self._previous_id = token_id
        if isinstance(text, bytes):
            data = self._unfinished + text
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
        """The text that is safe to show, and the stop string that follows it, if one does."""
        return self._push(new_text, new_text, may_stop)

    def push_special(self, spelling: str, may_stop: bool) -> tuple[str, str | None]:
        """As `push`, for a special token, which is never shown.

        It counts only if a stop string has its spelling, or ends in the first two or more of its characters. So
        `<|im_end|>` matches neither the stop "end" nor "<".
        """
        if not any(spelling in each or self._ends_inside(each, spelling) for each in self._strings):
            return "", None
        return self._push(spelling, _HIDDEN * len(spelling), may_stop)

    def flush(self) -> str:
        return self._release(len(self._held))

    def _ends_inside(self, string: str, spelling: str) -> bool:
        """Whether the held text and a beginning of `spelling` complete the stop string."""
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
            found = [
                (text.find(string, max(0, old_length - len(string) + 1)), string)
                for string in self._strings
            ]
            first = min(((start, string) for start, string in found if start >= 0), default=None)
            if first:
                before = self._release(first[0])
                self._release(len(self._held))
                return before, first[1]
        safe = min((_unfinished_from(text, string) for string in self._strings), default=len(text))
        return self._release(safe), None

    def _release(self, length: int) -> str:
        text = self._held_as_shown[:length]
        self._held = self._held[length:]
        self._held_as_shown = self._held_as_shown[length:]
        return text.replace(_HIDDEN, "")


def _unfinished_from(text: str, string: str) -> int:
    """Where the longest beginning of `string` that ends `text` starts."""
    start = max(0, len(text) - len(string) + 1)
    while (start := text.find(string[0], start)) >= 0:
        if string.startswith(text[start:]):
            return start
        start += 1
    return len(text)
