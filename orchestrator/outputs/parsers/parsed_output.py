"""Collects what has been read of an answer until it is taken."""

import hashlib
from dataclasses import replace
from typing import NamedTuple

from baton.response import ToolCall


class ParsedDelta(NamedTuple):
    text: str
    reasoning: str
    tool_calls: list[ToolCall]  # pieces: a call's first has its ID and name


def merged_calls(pieces: list[ToolCall]) -> list[ToolCall]:
    """One piece for each call."""
    by_index: dict[int, list[ToolCall]] = {}
    for piece in pieces:
        by_index.setdefault(piece.index, []).append(piece)
    return [
        replace(call[0], arguments="".join(piece.arguments for piece in call))
        for call in by_index.values()
    ]


class Prose:
    """Holds back white space at its end, which is only padding if markup follows."""

    def __init__(self, padding: str) -> None:
        self._padding = padding
        self._due: list[str] = []
        self._held: list[str] = []

    def add(self, text: str) -> None:
        if words := text.rstrip(self._padding):
            self.keep_padding()
            self._due.append(words)
        if len(words) < len(text):
            self._held.append(text[len(words) :])

    def keep_padding(self) -> None:
        self._due += self._held
        self._held.clear()

    def take(self) -> str:
        text = "".join(self._due)
        self._due.clear()
        return text


class ParsedOutput:
    def __init__(self, call_id_seed: str) -> None:
        self.text = Prose(padding=" \t\r\n")
        self.reasoning = Prose(padding="\n")
        self.call_count = 0
        self._call_id_seed = call_id_seed
        self._pieces: list[ToolCall] = []

    def begin_call(self, name: str) -> None:
        digest = hashlib.blake2b(
            f"{self._call_id_seed}/{self.call_count}".encode(), digest_size=12
        ).hexdigest()
        self._pieces.append(ToolCall(index=self.call_count, id=f"call_{digest}", name=name))
        self.call_count += 1

    def add_arguments(self, text: str) -> None:
        self._pieces.append(ToolCall(index=self.call_count - 1, arguments=text))

    def take(self) -> ParsedDelta:
        pieces = self._pieces
        self._pieces = []
        return ParsedDelta(self.text.take(), self.reasoning.take(), merged_calls(pieces))
