"""Tells the control tokens that a chat template writes from the same spellings in a caller's text.

A control token is a special token, or another added token that marks a turn, a call or a result: `<tool_response>`.
Before a chat is rendered, each one in the caller's text is replaced by a placeholder. Placeholders are digits, which
come through `tojson`, `trim` and the like unchanged. `ChatEncoder` then tokenises what they stand for as plain text.
"""

import re
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import groupby
from typing import Any

from orchestrator.outputs.parsers.reasoning import THINK_CLOSING, THINK_OPENING

# Random, so that no text has it by chance. Its only 9 is its first digit, so it cannot overlap itself.
_PLACEHOLDER_START = "9" + "".join(secrets.choice("012345678") for _ in range(17))
_INDEX_DIGITS = 6
_HTML_TAG = re.compile(
    r"</?(?:[biup]|br|code|div|em|h[1-6]|li|[ou]l|pre|span|strong|su[bp]|table|t[dhr])>"
)
_SCAN_CHARS = 1 << 16  # a regex holds the GIL, so a long text is searched in windows of this size


class ControlTokens:
    """Finds, escapes and restores a model's control tokens. Any thread may call it."""

    def __init__(self, spellings: Collection[str]) -> None:
        self.spellings = frozenset(spellings)
        self._pattern = re.compile(_trie_pattern(sorted(spellings)) or "(?!)")
        self._longest = max(map(len, spellings), default=1)
        # Not of tokens that begin with a letter, since a key such as "role" could end in one's beginning.
        tags = [each for each in spellings if not each[0].isalnum()]
        self._prefixes = {each[:length] for each in tags for length in range(1, len(each))}
        self._first_character = re.compile(
            _trie_pattern(sorted({each[0] for each in tags})) or "(?!)"
        )
        self._placeholders = {
            spelling: f"{_PLACEHOLDER_START}{index:0{_INDEX_DIGITS}}"
            for index, spelling in enumerate(["", *sorted(spellings)])
        }
        self._escaped = {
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
        """Puts an empty placeholder after an unfinished control token, which the next text could otherwise finish."""
        trimmed = text.rstrip()
        starts = self._first_character.finditer(trimmed, max(0, len(trimmed) - self._longest))
        if any(trimmed[each.start() :] in self._prefixes for each in starts):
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
            parts.append(self._escaped.get(text[start:done], text[start:done]))
        parts.append(text[done:])
        return "".join(parts)

    def _matches(self, text: str) -> Iterator[re.Match[str]]:
        """The leftmost and longest matches, as a tokenizer finds its added tokens."""
        start = 0
        while start < len(text):
            window_end = start + _SCAN_CHARS
            for match in self._pattern.finditer(text, start, window_end + self._longest):
                if match.start() >= window_end:
                    break
                yield match
                start = match.end()
            start = max(start, window_end)


def control_spellings(tokenizer: Any, sample_chats: str, template_source: str) -> set[str]:
    """The control tokens of a transformers tokenizer. `sample_chats` has turns, a call and a result, as rendered.

    A tag that is only in the template's source may mark a rarer role, so it counts too, unless it is HTML's. Typing the
    tags of thoughts forges no turn, so they count only if they are special.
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
    """A copy of a JSON value in which every string, keys included, has been changed."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, change) for item in value]
    return value


def _is_tag(spelling: str) -> bool:
    """Whether it has both letters and signs. Added tokens for words, white space or punctuation are ordinary text."""
    return any(map(str.isalpha, spelling)) and not "".join(spelling.split()).isalnum()


def _trie_pattern(spellings: Iterable[str]) -> str:
    """A regex for the longest of some sorted strings. A plain alternation would try each of them at every `<`."""
    branches = []
    may_end = False
    for first, group in groupby(spellings, lambda each: each[:1]):
        if first:
            branches.append(re.escape(first) + _trie_pattern(each[1:] for each in group))
        else:
            may_end = True
    if not branches or (len(branches) == 1 and not may_end):
        return "".join(branches)
    return f"(?:{'|'.join(branches)}){'?' if may_end else ''}"
