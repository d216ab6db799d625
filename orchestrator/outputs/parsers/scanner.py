"""A scanner for streamed text, which lets a parser be written as if all the text were there.

Parsers are generators. `yield from scanner.take(...)` suspends one until enough text has arrived to
decide, and `ChatOutputParser.push` resumes it.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Parser = Generator[None, None, T]  # yields whenever it needs more text, and returns a T
Sink = Callable[[str], None]  # receives the text that a parser consumes

SPACE = re.compile(r"\s*")
EVERYTHING = re.compile(r".*", re.DOTALL)


def discard(text: str) -> None:
    """Drops the text. This is the sink for markup."""


class Scanner:
    """A cursor over text that is still arriving.

    Each method waits until the text settles its result, so results never depend on how the text was
    cut into chunks. Between chunks, at most an unfinished tag is buffered.
    """

    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self._has_ended = False

    def feed(self, text: str) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0

    def end(self) -> None:
        """Marks the end of the text, after which no method waits."""
        self._has_ended = True

    def peek(self) -> Parser[str]:
        """Returns the next character without consuming it, or "" at the end of the text."""
        while self._position == len(self._text) and not self._has_ended:
            yield
        return self._text[self._position : self._position + 1]

    def starts_with(self, literal: str) -> Parser[bool]:
        """Returns whether `literal` comes next, without consuming it."""
        while (found := self._text[self._position : self._position + len(literal)]) != literal:
            if self._has_ended or not literal.startswith(found):
                return False
            yield
        return True

    def take(self, literal: str, sink: Sink) -> Parser[bool]:
        """Consumes `literal` into the sink if all of it comes next, and returns whether it did."""
        if not (yield from self.starts_with(literal)):
            return False
        self._position += len(literal)
        sink(literal)
        return True

    def take_run(self, run: re.Pattern[str], sink: Sink) -> Parser[None]:
        r"""Consumes a run of characters, which the sink gets as they arrive.

        `run` must match any number of characters of one class, as `\s*` does.
        """
        while True:
            match = run.match(self._text, self._position)
            if match and match[0]:
                self._position = match.end()
                sink(match[0])
            if self._position < len(self._text) or self._has_ended:
                return
            yield

    def take_through(self, tag: str, sink: Sink, tag_sink: Sink) -> Parser[bool]:
        """Consumes the text before `tag` into `sink`, and then the tag into `tag_sink`.

        Returns False if the text ends without the tag.
        """
        other = re.compile(f"[^{re.escape(tag[0])}]*")
        while True:
            yield from self.take_run(other, sink)
            if (yield from self.take(tag, tag_sink)):
                return True
            if not (yield from self.take(tag[0], sink)):
                return False
