"""Escapes the control tokens in a caller's text, so that a message cannot forge a turn.

A control token is a special token, or another added token that marks a turn, a call or a result,
such as `<tool_response>`. Before a chat is rendered, each one in the caller's text is replaced by a
placeholder. Placeholders are digits, which come through `tojson`, `trim` and the like unchanged.
`ChatEncoder` then tokenises what they stand for as plain text.
"""

import re
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import groupby
from typing import Any

from orchestrator.outputs.parsers.reasoning import THINK_CLOSING, THINK_OPENING

# The start of a placeholder is random, so that no text has it by chance. Its only 9 is its first
# digit, so it cannot overlap itself.
_PLACEHOLDER_START = "9" + "".join(secrets.choice("012345678") for _ in range(17))
_INDEX_DIGITS = 6
_HTML_TAG = re.compile(
    r"</?(?:[biup]|br|code|div|em|h[1-6]|li|[ou]l|pre|span|strong|su[bp]|table|t[dhr])>"
)
_SCAN_CHARS = 1 << 16  # a regex holds the GIL, so a long text is searched in windows of this size


class ControlTokens:
    """A model's control tokens, with the means to find, escape and restore them. Thread-safe."""

    def __init__(self, spellings: Collection[str]) -> None:
        self.spellings = frozenset(spellings)
        self._pattern = _compile_any_of(spellings)
        self._longest = max(map(len, spellings), default=1)
        # `escape_end` ignores the tokens that begin with a letter or a digit, since a key such as
        # "role" could end with the start of one.
        tags = [spelling for spelling in spellings if not spelling[0].isalnum()]
        self._prefixes = {tag[:length] for tag in tags for length in range(1, len(tag))}
        self._first_character = _compile_any_of({tag[0] for tag in tags})
        self._placeholders = {
            spelling: f"{_PLACEHOLDER_START}{index:0{_INDEX_DIGITS}}"
            for index, spelling in enumerate(["", *sorted(spellings)])
        }
        self._spellings_by_placeholder = {
            placeholder: spelling for spelling, placeholder in self._placeholders.items()
        }

    def count(self, text: str) -> int:
        return sum(1 for _ in self._matches(text))

    def replace(self, text: str, replacement: Callable[[str], str]) -> str:
        """Replaces each control token with what `replacement` gives for its spelling."""
        if len(text) <= _SCAN_CHARS and not self._pattern.search(text):
            return text
        parts = []
        done = 0
        for match in self._matches(text):
            parts.append(text[done : match.start()])
            parts.append(replacement(match[0]))
            done = match.end()
        parts.append(text[done:])
        return "".join(parts)

    def escape(self, text: str, kept: Collection[str] = ()) -> str:
        """Replaces each control token with its placeholder, except for those that are `kept`."""
        return self.replace(
            text, lambda spelling: spelling if spelling in kept else self._placeholders[spelling]
        )

    def escape_end(self, text: str) -> str:
        """Puts an empty placeholder after an unfinished control token at the end of a text.

        Otherwise, the next text that the template writes could finish the token.
        """
        trimmed = text.rstrip()
        starts = self._first_character.finditer(trimmed, max(0, len(trimmed) - self._longest))
        if any(trimmed[start.start() :] in self._prefixes for start in starts):
            return trimmed + self._placeholders[""] + text[len(trimmed) :]
        return text

    def has_placeholders(self, text: str) -> bool:
        return _PLACEHOLDER_START in text

    def unescape(self, text: str) -> str:
        """Replaces each placeholder with the spelling that it stands for."""
        parts = []
        done = 0
        while (start := text.find(_PLACEHOLDER_START, done)) >= 0:
            parts.append(text[done:start])
            done = start + len(_PLACEHOLDER_START) + _INDEX_DIGITS
            parts.append(self._spellings_by_placeholder.get(text[start:done], text[start:done]))
        parts.append(text[done:])
        return "".join(parts)

    def _matches(self, text: str) -> Iterator[re.Match[str]]:
        """Yields the leftmost and longest matches, as a tokenizer finds its added tokens."""
        start = 0
        while start < len(text):
            window_end = start + _SCAN_CHARS
            for match in self._pattern.finditer(text, start, window_end + self._longest):
                if match.start() >= window_end:
                    break
                yield match
                start = match.end()
            start = max(start, window_end)


def find_control_spellings(tokenizer: Any, sample_chats: str, template_source: str) -> set[str]:
    """Returns the spellings of a transformers tokenizer's control tokens.

    `sample_chats` has turns, a call and a result, as the template renders them. A tag that is only
    in the template's source may mark a rarer role, so it counts too, unless it is HTML's. Typing
    the reasoning tags forges no turn, so they count only if they are special.
    """
    listed = tokenizer.init_kwargs.get("chat_control_tokens") or ()
    added = tokenizer.added_tokens_decoder.values()
    declared = {token.content for token in added if token.special or token.content in listed}
    tags = {token.content for token in added if _is_tag(token.content)}
    written = {
        tag
        for tag in tags
        if tag in sample_chats or (tag in template_source and not _HTML_TAG.fullmatch(tag))
    }
    return declared | (written - {THINK_OPENING, THINK_CLOSING})


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Returns a copy of a JSON value with `change` applied to every string, keys included."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, change) for item in value]
    return value


def _is_tag(spelling: str) -> bool:
    """Returns whether an added token has both letters and punctuation.

    Added tokens for words, white space or punctuation alone are ordinary text.
    """
    return any(map(str.isalpha, spelling)) and not "".join(spelling.split()).isalnum()


def _compile_any_of(strings: Iterable[str]) -> re.Pattern[str]:
    """Compiles a regex for the longest of the strings. With none, it never matches."""
    return re.compile(_trie_pattern(sorted(strings)) or "(?!)")


def _trie_pattern(spellings: Iterable[str]) -> str:
    """Builds a regex for the longest of some sorted strings, as a trie.

    A plain alternation would try each of the strings at every `<`.
    """
    branches = []
    may_end = False
    for first, group in groupby(spellings, lambda spelling: spelling[:1]):
        if first:
            branches.append(re.escape(first) + _trie_pattern(spelling[1:] for spelling in group))
        else:
            may_end = True
    if not branches or (len(branches) == 1 and not may_end):
        return "".join(branches)
    return f"(?:{'|'.join(branches)}){'?' if may_end else ''}"
