"""Buffers what the parsers have found in a chat's output, until it is taken as a delta."""

import hashlib
from dataclasses import replace
from typing import NamedTuple

from baton.response import ToolCall


class ParsedDelta(NamedTuple):
    """The text, reasoning and tool calls that were parsed since the last delta."""

    text: str
    reasoning: str
    tool_calls: list[ToolCall]  # deltas; a call's first has its ID and name


def merge_tool_call_deltas(deltas: list[ToolCall]) -> list[ToolCall]:
    """Merges tool-call deltas into one for each call, by joining their arguments."""
    by_index: dict[int, list[ToolCall]] = {}
    for delta in deltas:
        by_index.setdefault(delta.index, []).append(delta)
    return [
        replace(group[0], arguments="".join(delta.arguments for delta in group))
        for group in by_index.values()
    ]


class _TextBuffer:
    """Text that waits to be streamed.

    Trailing white space is held back, since it is dropped as padding if only markup follows it.
    """

    def __init__(self, padding: str) -> None:
        self._padding = padding
        self._ready: list[str] = []
        self._held_padding: list[str] = []

    def add(self, text: str) -> None:
        if unpadded := text.rstrip(self._padding):
            self.keep_padding()
            self._ready.append(unpadded)
        if len(unpadded) < len(text):
            self._held_padding.append(text[len(unpadded) :])

    def keep_padding(self) -> None:
        """Releases the white space that was held back, now that it is known to be text."""
        self._ready += self._held_padding
        self._held_padding.clear()

    def take(self) -> str:
        """Removes and returns the text that is ready."""
        text = "".join(self._ready)
        self._ready.clear()
        return text


class ParsedOutput:
    """The buffers into which the parsers write one sequence's text, reasoning and tool calls."""

    def __init__(self, call_id_seed: str) -> None:
        self.text = _TextBuffer(padding=" \t\r\n")
        self.reasoning = _TextBuffer(padding="\n")
        self.num_calls = 0
        self._call_id_seed = call_id_seed
        self._call_deltas: list[ToolCall] = []

    def begin_call(self, name: str) -> None:
        """Begins the next tool call. Its ID depends only on the seed and the call's index."""
        source = f"{self._call_id_seed}/{self.num_calls}"
        digest = hashlib.blake2b(source.encode(), digest_size=12).hexdigest()
        self._call_deltas.append(ToolCall(index=self.num_calls, id=f"call_{digest}", name=name))
        self.num_calls += 1

    def add_arguments(self, text: str) -> None:
        """Appends JSON text to the arguments of the latest call."""
        self._call_deltas.append(ToolCall(index=self.num_calls - 1, arguments=text))

    def take(self) -> ParsedDelta:
        """Removes and returns all that is ready to be streamed."""
        deltas = self._call_deltas
        self._call_deltas = []
        return ParsedDelta(self.text.take(), self.reasoning.take(), merge_tool_call_deltas(deltas))
