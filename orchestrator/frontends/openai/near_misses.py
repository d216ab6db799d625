"""Finds the known field name that a misspelt one was meant to be."""

import difflib
from collections.abc import Iterable
from functools import cached_property

_MIN_LETTERS_FOR_ONE_TYPO = 4
_MIN_LETTERS_FOR_TWO_TYPOS = 12
_MIN_SIMILARITY = 0.8  # so that `step` is not taken for `stop`


def plain_spelling(name: str) -> str:
    """What `max_tokens`, `maxTokens`, `Max-Tokens` and `max tokens` have in common."""
    return name.lower().replace("_", "").replace("-", "").replace(" ", "")


class NearMisses:
    """An index of known names. A look-up takes the same short time however many there are.

    Two names are a typo apart if deleting a letter from either or both makes them equal. So difflib, which is slow,
    only has to choose among the few known names for which that holds.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self._names = {plain_spelling(name): name for name in names}
        self._max_letters = max(map(len, self._names), default=0) + 2

    @cached_property
    def _by_deletion(self) -> dict[str, list[str]]:
        """Built at the first search, which most servers never need."""
        index: dict[str, list[str]] = {}
        for spelling in self._names:
            for shortened in _deletions(spelling):
                index.setdefault(shortened, []).append(spelling)
        return index

    def respelt(self, name: str) -> str | None:
        """The known name that differs only in case and separators."""
        return self._names.get(plain_spelling(name))

    def closest(self, name: str) -> str | None:
        """The known name that differs by at most one typo, or two in a long name."""
        spelling = plain_spelling(name)
        if len(spelling) > self._max_letters:
            return None
        candidates = {
            known for each in _deletions(spelling) for known in self._by_deletion.get(each, ())
        }
        matches = difflib.get_close_matches(spelling, candidates, n=1, cutoff=_MIN_SIMILARITY)
        # swapped letters
        matches += sorted(each for each in candidates if sorted(each) == sorted(spelling))
        return self._names[matches[0]] if matches else None


def _deletions(spelling: str) -> set[str]:
    """The spelling itself, and what is left of it without each letter, or each two letters if it is long."""
    variants = {spelling}
    for min_letters in (_MIN_LETTERS_FOR_ONE_TYPO, _MIN_LETTERS_FOR_TWO_TYPOS):
        if len(spelling) >= min_letters:
            variants |= {each[:at] + each[at + 1 :] for each in variants for at in range(len(each))}
    return variants
