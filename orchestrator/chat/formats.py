"""The ways in which models write tool calls and reasoning."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

THINK_OPENING, THINK_CLOSING = "<think>", "</think>"
PYTHON_TAG = "<|python_tag|>"
_BARE_CALL_START = r"\s*(<\|python_tag\|>\s*)?\{"


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """A call is a JSON object. Between tags it may stand anywhere; without them it has to begin the answer."""

    arguments_key: str
    separator: str  # between two calls
    opening: str = ""
    closing: str = ""

    def head(self, name: str) -> str:
        """A call's object, up to its arguments."""
        return f'{{"name": {json.dumps(name)}, "{self.arguments_key}": '

    def write(self, name: str, arguments: Any) -> str:
        call = self.head(name) + json.dumps(arguments, ensure_ascii=False) + "}"
        return f"{self.opening}\n{call}\n{self.closing}" if self.opening else call

    def grammar(
        self, argument_rules: Mapping[str, str], may_repeat: bool, allows_text: bool, added_token_ids: Mapping[str, int]
    ) -> str:
        """Its calls are what `write` gives. `argument_rules` has the body of a Lark rule for each function's name."""

        def tag(text: str) -> str:  # llguidance never matches an added token by its spelling
            return f"<[{added_token_ids[text]}]>" if text in added_token_ids else json.dumps(text)

        calls = f"call ({json.dumps(self.separator)} call)*" if may_repeat else "call"
        objects = (f'{json.dumps(self.head(name))} arguments_{at} "}}"' for at, name in enumerate(argument_rules))
        rules = [
            self._rules_with_text(calls, added_token_ids) if allows_text else f"start: {calls}",
            f"call: {tag(self.opening)} opened" if self.opening else "call: object",
            *([rf'opened: "\n" object "\n" {tag(self.closing)}'] if self.opening else []),
            f"object: {' | '.join(objects)}",
            *(f"arguments_{at}: {rule}" for at, rule in enumerate(argument_rules.values())),
        ]
        return "\n".join(rules)

    def _rules_with_text(self, calls: str, added_token_ids: Mapping[str, int]) -> str:
        """Any text will do, unless it would be read as the start of a call."""
        if not self.opening:
            python_tag = f"<[{added_token_ids[PYTHON_TAG]}]>?" if PYTHON_TAG in added_token_ids else ""
            return f"start: {python_tag} {calls} | TEXT?\nTEXT: /(?s:.+)/ & ~/{_BARE_CALL_START}(?s:.*)/"
        marks = [f"<[{added_token_ids[each]}]>" for each in (THINK_OPENING, THINK_CLOSING) if each in added_token_ids]
        marks += ["call"] if self.opening in added_token_ids else []
        parts = ["spelled opened", *(f"TEXT? {mark}" for mark in marks)]
        return "\n".join(
            [
                f"start: ({' | '.join(parts)})* TEXT?",
                f"spelled[lazy]: /(?s:.*){self.opening}/",
                f"TEXT: /(?s:.+)/ & ~/(?s:.*){self.opening}(?s:.*)/",
            ]
        )


HERMES = CallFormat(arguments_key="arguments", separator="\n", opening="<tool_call>", closing="</tool_call>")
LLAMA3 = CallFormat(arguments_key="parameters", separator="; ")
CALL_FORMATS = {"hermes": HERMES, "llama3": LLAMA3}

# An answer's text must show these. PYTHON_TAG is optional, so it is no loss where it is dropped as a special token.
TAGS = frozenset({HERMES.opening, HERMES.closing, THINK_OPENING, THINK_CLOSING})
