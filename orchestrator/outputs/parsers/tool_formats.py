"""The ways in which models write tool calls and reasoning."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

THINK_OPENING = "<think>"
THINK_CLOSING = "</think>"
PYTHON_TAG = "<|python_tag|>"
# Python and llguidance read these regexes alike. Only Python's \s has the four separators.
_SPACE = r"[\s\x1c-\x1f]*"
_BARE_CALL_START = rf"{_SPACE}(<\|python_tag\|>{_SPACE})?\{{"
_THOUGHTS = r"(?s:.*)<\/think>"


@dataclass(frozen=True, kw_only=True)
class ToolCallFormat:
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
        self,
        argument_rules: Mapping[str, str],
        may_repeat: bool,
        allows_text: bool,
        added_token_ids: Mapping[str, int],
    ) -> str:
        """Its calls are what `write` gives. `argument_rules` has the body of a Lark rule for each function's name."""
        calls = self._calls(may_repeat)
        start = self._rules_with_text(calls, added_token_ids) if allows_text else f"start: {calls}"
        heads = [json.dumps(self.head(name)) for name in argument_rules]
        return f"{start}\n{self._call_rules(heads, argument_rules, added_token_ids)}"

    def guided_start(self, names: Iterable[str]) -> str:
        """A regex for each beginning of a guided answer that is read as a call of one of these functions."""
        if self.opening:
            return f"({_THOUGHTS})?{_SPACE}{self.opening}"
        name = "|".join(map(re.escape, names))
        head = [_BARE_CALL_START, '"name"', ":", f'"({name})"', ",", f'"{self.arguments_key}"']
        return f"({_THOUGHTS})?{_SPACE.join(head)}"

    def calls_or_text(
        self,
        argument_rules: Mapping[str, str],
        may_repeat: bool,
        text_grammar: str,
        added_token_ids: Mapping[str, int],
        is_one_lexeme: bool = False,
    ) -> tuple[str, str]:
        """The body of a Lark rule for either calls or a text that fits `text_grammar`, and the rules that it uses.

        The rules keep a JSON text from beginning as a call does. For a text that `is_one_lexeme`, the caller must.
        """
        calls = self._calls(may_repeat)
        if not self.opening:
            calls = f"{_optional_python_tag(added_token_ids)} {calls}"
        rules = [f"text: %lark {{\n{text_grammar}\n}}"]
        if self.opening or is_one_lexeme:
            heads = [json.dumps(self.head(name)) for name in argument_rules]
        else:
            heads = [_head_as_json_lexemes(name) for name in argument_rules]
            # A lazy lexeme wins over all others that match, so from this key on the answer cannot be the text.
            rules.append(f"key_of_call[lazy]: {json.dumps(json.dumps(self.arguments_key))}")
        return f"({calls} | text)", "\n".join(
            [self._call_rules(heads, argument_rules, added_token_ids), *rules]
        )

    def _calls(self, may_repeat: bool) -> str:
        return f"call ({json.dumps(self.separator)} call)*" if may_repeat else "call"

    def _call_rules(
        self,
        heads: list[str],
        argument_rules: Mapping[str, str],
        added_token_ids: Mapping[str, int],
    ) -> str:
        """The rule `call`, and those that it uses."""
        objects = (f'{head} arguments_{at} "}}"' for at, head in enumerate(heads))
        rules = [
            f"call: {_tag(self.opening, added_token_ids)} opened"
            if self.opening
            else "call: object",
            *(
                [rf'opened: "\n" object "\n" {_tag(self.closing, added_token_ids)}']
                if self.opening
                else []
            ),
            f"object: {' | '.join(objects)}",
            *(f"arguments_{at}: {rule}" for at, rule in enumerate(argument_rules.values())),
        ]
        return "\n".join(rules)

    def _rules_with_text(self, calls: str, added_token_ids: Mapping[str, int]) -> str:
        """Any text will do, unless it would be read as the start of a call."""
        if not self.opening:
            return _bare_rules_with_text(calls, added_token_ids)
        marks = [
            f"<[{added_token_ids[each]}]>"
            for each in (THINK_OPENING, THINK_CLOSING)
            if each in added_token_ids
        ]
        marks += ["call"] if self.opening in added_token_ids else []
        parts = ["spelled opened", *(f"TEXT? {mark}" for mark in marks)]
        return "\n".join(
            [
                f"start: ({' | '.join(parts)})* TEXT?",
                f"spelled[lazy]: /(?s:.*){self.opening}/",
                f"TEXT: /(?s:.+)/ & ~/(?s:.*){self.opening}(?s:.*)/",
            ]
        )


def _bare_rules_with_text(calls: str, added_token_ids: Mapping[str, int]) -> str:
    """For calls without tags. They begin the answer, or what follows its thoughts, so no text may begin with `{`."""
    opening = f"{_tag(THINK_OPENING, added_token_ids)}?" if THINK_OPENING in added_token_ids else ""
    closed = (
        f" | TEXT? {_tag(THINK_CLOSING, added_token_ids)}"
        if THINK_CLOSING in added_token_ids
        else ""
    )
    answer = f"{_optional_python_tag(added_token_ids)} {calls} | TEXT?"
    return "\n".join(
        [
            rf"start: {opening} ((spelled{closed}) /\n{{1,2}}/?)? ({answer})",
            "spelled[lazy]: THOUGHTS",
            f"THOUGHTS: /{_THOUGHTS}/ & ~/{_BARE_CALL_START}(?s:.*)/",
            f"TEXT: /(?s:.+)/ & ~/{_BARE_CALL_START}(?s:.*)/",
        ]
    )


def _head_as_json_lexemes(name: str) -> str:
    """llguidance's lexer never goes back, so a head in one piece would rule out a JSON text that begins alike.

    The spaces are optional, since such a text's grammar skips them for as long as it still fits.
    """
    return rf'"{{" "\"name\"" ":" " "? {json.dumps(json.dumps(name))} "," " "? key_of_call ":" " "?'


def after_thoughts(answer: str, is_open: bool, added_token_ids: Mapping[str, int]) -> str:
    """Puts a block of thoughts before the body of a Lark rule, and appends the rules that this uses.

    The block is optional, unless the prompt has opened it.
    """
    closing = THINK_CLOSING.replace("/", r"\/")
    if THINK_CLOSING in added_token_ids:
        rules = [
            f"thoughts: THOUGHTS? {_tag(THINK_CLOSING, added_token_ids)}",
            f"THOUGHTS: /(?s:.+)/ & ~/(?s:.*){closing}(?s:.*)/",
        ]
    else:
        rules = [f"thoughts[lazy]: /(?s:.*){closing}/"]
    rest = r"thoughts /\n{1,2}/?"
    block = rest if is_open else f"({_tag(THINK_OPENING, added_token_ids)} {rest})?"
    return "\n".join([f"{block} {answer}", *rules])


def _tag(text: str, added_token_ids: Mapping[str, int]) -> str:
    """A tag in Lark. llguidance never matches an added token by its spelling."""
    return f"<[{added_token_ids[text]}]>" if text in added_token_ids else json.dumps(text)


def _optional_python_tag(added_token_ids: Mapping[str, int]) -> str:
    return f"<[{added_token_ids[PYTHON_TAG]}]>?" if PYTHON_TAG in added_token_ids else ""


HERMES = ToolCallFormat(
    arguments_key="arguments", separator="\n", opening="<tool_call>", closing="</tool_call>"
)
LLAMA3 = ToolCallFormat(arguments_key="parameters", separator="; ")
TOOL_CALL_FORMATS = {"hermes": HERMES, "llama3": LLAMA3}

# An answer's text must show these. PYTHON_TAG is optional, so it is no loss where it is dropped as a special token.
TAGS = frozenset({HERMES.opening, HERMES.closing, THINK_OPENING, THINK_CLOSING})
