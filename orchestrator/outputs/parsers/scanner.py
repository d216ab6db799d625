"""Lets a parser read text that is still arriving as if it were all there."""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]  # yields whenever it needs more text
Sink = Callable[[str], None]

SPACE = re.compile(r"\s*")
EVERYTHING = re.compile(r".*", re.DOTALL)


def discard(text: str) -> None:
    """The sink for markup."""


class Scanner:
    """No method decides before the text does, so where the text was cut never shows. At most a tag is kept."""

    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._has_ended = False

    def feed(self, text: str) -> None:
        self._text = self._text[self._at :] + text
        self._at = 0

    def end(self) -> None:
        self._has_ended = True

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self._at == len(self._text) and not self._has_ended:
            yield
        return self._text[self._at : self._at + 1]

    def starts_with(self, literal: str) -> Reading[bool]:
        """Whether it comes next. Nothing is taken."""
        while (found := self._text[self._at : self._at + len(literal)]) != literal:
            if self._has_ended or not literal.startswith(found):
                return False
            yield
        return True

    def take(self, literal: str, sink: Sink) -> Reading[bool]:
        """Takes all of it or nothing."""
        if not (yield from self.starts_with(literal)):
            return False
        self._at += len(literal)
        sink(literal)
        return True

    def take_run(self, run: re.Pattern[str], sink: Sink) -> Reading[None]:
        """`run` is any number of characters of one class. The sink gets them as they come."""
        while True:
            if (match := run.match(self._text, self._at)) and match[0]:
                self._at = match.end()
                sink(match[0])
            if self._at < len(self._text) or self._has_ended:
                return
            yield

    def take_through(self, tag: str, sink: Sink, tag_sink: Sink) -> Reading[bool]:
        """Takes the text up to `tag`, and then the tag, unless the text ends first."""
        other = re.compile(f"[^{re.escape(tag[0])}]*")
        while True:
            yield from self.take_run(other, sink)
            if (yield from self.take(tag, tag_sink)):
                return True
            if not (yield from self.take(tag[0], sink)):
                return False
