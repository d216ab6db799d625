"""An answer's text, a token at a time."""

from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import ByteLevel, DecodeStream

_BROKEN = "\ufffd"
_CONTEXT_TOKENS = 8


class WholeTokens(dict[int, str | None]):
    """By ID, the text of each token that reads the same after any whole character, or None. Filled as it is used."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._is_byte_level = isinstance(tokenizer.decoder, ByteLevel)

    def __missing__(self, token_id: int) -> str | None:
        text = self.tokenizer.decode([token_id]) if self._is_byte_level else _BROKEN
        self[token_id] = None if _BROKEN in text else text
        return self[token_id]


class Detokenizer:
    """Gives only whole characters."""

    def __init__(self, whole_tokens: WholeTokens, continues: Sequence[int]) -> None:
        self._whole_tokens = whole_tokens
        self._tokenizer = tokenizer = whole_tokens.tokenizer
        # Some tokenizers drop a text's leading space, so a continuation has to be decoded after what it continues.
        context = list(continues[-_CONTEXT_TOKENS:])
        if _BROKEN in tokenizer.decode(context)[-1:]:
            context = []
        self._stream = DecodeStream(ids=context, skip_special_tokens=True)
        self._unshown: list[int] = []

    def push(self, token_id: int) -> str:
        if not self._unshown and (text := self._whole_tokens[token_id]) is not None:
            return text
        self._unshown.append(token_id)
        try:
            text = self._stream.step(self._tokenizer, token_id)
        except Exception:  # tokenizers' plain Exception, when invalid bytes change text that it has given already
            self._stream = DecodeStream(ids=[token_id], skip_special_tokens=True)
            text = self._tokenizer.decode(self._unshown)
        if not text:
            return ""
        self._unshown.clear()
        return text.replace(_BROKEN, "")

    def flush(self) -> str:
        """The whole characters before an unfinished one."""
        text = self._tokenizer.decode(self._unshown)
        self._unshown.clear()
        return text.replace(_BROKEN, "")


class StopStrings:
    """Finds stop strings, and holds back text for as long as it could be the start of one."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = strings
        self._held = ""

    def push(self, new_text: str, may_stop: bool) -> tuple[str, str | None]:
        """The text that is safe to show, and the stop string that follows it, if one does."""
        text, self._held = self._held + new_text, ""
        if may_stop:
            old = len(text) - len(new_text)
            found = [(text.find(string, max(0, old - len(string) + 1)), string) for string in self._strings]
            if first := min(((start, string) for start, string in found if start >= 0), default=None):
                return text[: first[0]], first[1]
        safe = min((_unfinished_from(text, string) for string in self._strings), default=len(text))
        self._held = text[safe:]
        return text[:safe], None

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text


def _unfinished_from(text: str, string: str) -> int:
    """Where the longest beginning of `string` that ends `text` starts."""
    start = max(0, len(text) - len(string) + 1)
    while (start := text.find(string[0], start)) >= 0:
        if string.startswith(text[start:]):
            return start
        start += 1
    return len(text)
