"""Finds the known field name that a misspelt one was meant to be, for "did you mean" errors."""

import difflib
from collections.abc import Iterable
from functools import cached_property

_MIN_LETTERS_FOR_ONE_TYPO = 4
_MIN_LETTERS_FOR_TWO_TYPOS = 12
_MIN_SIMILARITY = 0.8  # so that `step` is not taken for `stop`


class NearMisses:
    """An index of known names. A look-up takes the same short time however many there are.

    Two names are a typo apart if deleting a letter from either or both makes them equal. So
    difflib, which is slow, only has to choose among the few known names for which that holds.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self._name_by_spelling = {_normalize_spelling(name): name for name in names}
        self._max_letters = max(map(len, self._name_by_spelling), default=0) + 2

    @cached_property
    def _spellings_by_deletion(self) -> dict[str, list[str]]:
        """The typo index. It is built at the first search, which most servers never make."""
        index: dict[str, list[str]] = {}
        for spelling in self._name_by_spelling:
            for shortened in _deletions(spelling):
                index.setdefault(shortened, []).append(spelling)
        return index

    def find_respelling(self, name: str) -> str | None:
        """Returns the known name that differs only in case and separators, or None."""
        return self._name_by_spelling.get(_normalize_spelling(name))

    def find_closest(self, name: str) -> str | None:
        """Returns the known name that differs by one typo, or by two in a long name, or None."""
        spelling = _normalize_spelling(name)
        if len(spelling) > self._max_letters:
            return None
        candidates = {
            known
            for shortened in _deletions(spelling)
            for known in self._spellings_by_deletion.get(shortened, ())
        }
        matches = difflib.get_close_matches(spelling, candidates, n=1, cutoff=_MIN_SIMILARITY)
        # Swapped letters count as a match too, though they can score below the cut-off.
        matches += sorted(known for known in candidates if sorted(known) == sorted(spelling))
        return self._name_by_spelling[matches[0]] if matches else None


def _normalize_spelling(name: str) -> str:
    """Drops case and separators, so that `max_tokens`, `maxTokens` and `Max-Tokens` are equal."""
    return name.lower().replace("_", "").replace("-", "").replace(" ", "")


def _deletions(spelling: str) -> set[str]:
    """Returns the spelling, and its variants with one letter deleted, or two if it is long."""
    variants = {spelling}
    for min_letters in (_MIN_LETTERS_FOR_ONE_TYPO, _MIN_LETTERS_FOR_TWO_TYPOS):
        if len(spelling) >= min_letters:
            variants |= {
                variant[:index] + variant[index + 1 :]
                for variant in variants
                for index in range(len(variant))
            }
    return variants
