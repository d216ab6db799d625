"""Builds the grammars that constrain tool calls, in llguidance's Lark, for any `ToolCallFormat`.

`ChatTemplate` asks for one when a request forces a call, has a strict tool, allows only some of its
tools, or combines tools with guided decoding. The grammars must agree with the parser in
orchestrator/outputs/parsers/tool_parser.py: text that it would read as a call must be a valid call.
"""

import json
import re
from collections.abc import Iterable, Mapping

from orchestrator.outputs.parsers.reasoning import THINK_CLOSING, THINK_OPENING
from orchestrator.outputs.parsers.tool_formats import ToolCallFormat

# By function name, the body of the Lark rule for that function's arguments.
ArgumentRules = Mapping[str, str]

# Python and llguidance must read the regexes here alike. Only Python's \s has the four ASCII
# separators, so they are listed.
_SPACE = r"[\s\x1c-\x1f]*"
_ANY_TEXT = "(?s:.*)"


class ToolGrammarBuilder:
    """A builder of tool-call grammars for one format and one vocabulary."""

    def __init__(self, call_format: ToolCallFormat, added_token_ids: Mapping[str, int]) -> None:
        self._format = call_format
        self._added_token_ids = added_token_ids

    def build_grammar(
        self, argument_rules: ArgumentRules, *, allows_several: bool, allows_text: bool
    ) -> str:
        """Builds a whole grammar for calls as `ToolCallFormat.write` writes them.

        With `allows_text`, any text is allowed too, unless it would be read as the start of a call.
        """
        calls = self._calls_rule(allows_several)
        if not allows_text:
            start = f"start: {calls}"
        elif self._format.opening_tag:
            start = self._tagged_rules_with_text()
        else:
            start = self._untagged_rules_with_text(calls)
        heads = [json.dumps(self._format.head(name)) for name in argument_rules]
        return f"{start}\n{self._call_rules(heads, argument_rules)}"

    def build_calls_or_text(
        self,
        argument_rules: ArgumentRules,
        text_grammar: str,
        *,
        allows_several: bool,
        is_one_lexeme: bool = False,
    ) -> tuple[str, str]:
        """Builds the body of a rule for either calls or guided text, and the rules that it uses.

        The rules keep JSON text from beginning as a call does. If `text_grammar` `is_one_lexeme`
        (a regex or a choice), the caller must see to that, with `call_start_regex`.
        """
        calls = self._calls_rule(allows_several)
        if not self._format.opening_tag:
            calls = f"{self._optional_token(self._format.optional_prefix)} {calls}"
        rules = [f"text: %lark {{\n{text_grammar}\n}}"]
        if self._format.opening_tag or is_one_lexeme:
            heads = [json.dumps(self._format.head(name)) for name in argument_rules]
        else:
            heads = [_head_as_json_lexemes(name) for name in argument_rules]
            # A lazy lexeme wins over all others that match, so from this key on the output can only
            # be a call.
            rules.append(f"key_of_call[lazy]: {_json_string_literal(self._format.arguments_key)}")
        call_rules = self._call_rules(heads, argument_rules)
        return f"({calls} | text)", "\n".join([call_rules, *rules])

    def prepend_reasoning(self, rule_body: str, *, is_open: bool) -> str:
        """Puts a reasoning block before the body of a rule, and appends the rules for the block.

        The block is optional, unless the prompt has opened it.
        """
        closing = _escape(THINK_CLOSING)
        if THINK_CLOSING in self._added_token_ids:
            rules = [
                f"thoughts: THOUGHTS? {self._tag(THINK_CLOSING)}",
                f"THOUGHTS: {_text_unlike(_ANY_TEXT + closing)}",
            ]
        else:
            rules = [f"thoughts[lazy]: /{_ANY_TEXT}{closing}/"]
        rest = r"thoughts /\n{1,2}/?"
        block = rest if is_open else f"({self._tag(THINK_OPENING)} {rest})?"
        return "\n".join([f"{block} {rule_body}", *rules])

    def call_start_regex(self, names: Iterable[str]) -> str:
        """Returns a regex for the beginnings of guided text that the parser reads as a call."""
        reasoning = f"({_ANY_TEXT}{_escape(THINK_CLOSING)})?"
        if self._format.opening_tag:
            return f"{reasoning}{_SPACE}{_escape(self._format.opening_tag)}"
        any_name = "|".join(map(re.escape, names))
        key = _escape(self._format.arguments_key)
        head = [self._untagged_start_regex(), '"name"', ":", f'"({any_name})"', ",", f'"{key}"']
        return reasoning + _SPACE.join(head)

    def _calls_rule(self, allows_several: bool) -> str:
        if not allows_several:
            return "call"
        return f"call ({json.dumps(self._format.separator)} call)*"

    def _call_rules(self, heads: list[str], argument_rules: ArgumentRules) -> str:
        """Builds the rule `call` and those that it uses. `heads` has each function's, in Lark."""
        if self._format.opening_tag:
            rules = [
                f"call: {self._tag(self._format.opening_tag)} opened",
                rf'opened: "\n" object "\n" {self._tag(self._format.closing_tag)}',
            ]
        else:
            rules = ["call: object"]
        objects = (f'{head} arguments_{index} "}}"' for index, head in enumerate(heads))
        rules.append(f"object: {' | '.join(objects)}")
        for index, rule in enumerate(argument_rules.values()):
            rules.append(f"arguments_{index}: {rule}")
        return "\n".join(rules)

    def _tagged_rules_with_text(self) -> str:
        """Builds the start rule for free text with tagged calls anywhere in it.

        Even if the opening tag is one token, a model can spell it out, so `spelled` matches that.
        """
        marks = [
            self._tag(tag) for tag in (THINK_OPENING, THINK_CLOSING) if tag in self._added_token_ids
        ]
        if self._format.opening_tag in self._added_token_ids:
            marks.append("call")
        parts = ["spelled opened", *(f"TEXT? {mark}" for mark in marks)]
        through_opening = _ANY_TEXT + _escape(self._format.opening_tag)
        rules = [
            f"start: ({' | '.join(parts)})* TEXT?",
            f"spelled[lazy]: /{through_opening}/",
            f"TEXT: {_text_unlike(through_opening)}",
        ]
        return "\n".join(rules)

    def _untagged_rules_with_text(self, calls: str) -> str:
        """Builds the start rule for optional reasoning, and then untagged calls or free text.

        Such calls begin the output or follow its reasoning, so the text may not begin with `{`.
        """
        reasoning = "spelled"
        if THINK_CLOSING in self._added_token_ids:
            reasoning += f" | TEXT? {self._tag(THINK_CLOSING)}"
        opening = self._optional_token(THINK_OPENING)
        content = f"{self._optional_token(self._format.optional_prefix)} {calls} | TEXT?"
        call_start = self._untagged_start_regex()
        rules = [
            rf"start: {opening} (({reasoning}) /\n{{1,2}}/?)? ({content})",
            "spelled[lazy]: THOUGHTS",
            f"THOUGHTS: /{_ANY_TEXT}{_escape(THINK_CLOSING)}/ & ~/{call_start}{_ANY_TEXT}/",
            f"TEXT: {_text_unlike(call_start)}",
        ]
        return "\n".join(rules)

    def _untagged_start_regex(self) -> str:
        """Returns a regex for the start of an untagged call, through its opening brace."""
        if not self._format.optional_prefix:
            return rf"{_SPACE}\{{"
        return rf"{_SPACE}({_escape(self._format.optional_prefix)}{_SPACE})?\{{"

    def _tag(self, text: str) -> str:
        """Writes a tag in Lark. llguidance matches an added token by its ID, never by its text."""
        if text in self._added_token_ids:
            return f"<[{self._added_token_ids[text]}]>"
        return json.dumps(text)

    def _optional_token(self, text: str) -> str:
        """Writes an optional added token in Lark, or nothing if the vocabulary lacks it."""
        return f"{self._tag(text)}?" if text in self._added_token_ids else ""


def _head_as_json_lexemes(name: str) -> str:
    """Writes the head of an untagged call in Lark, as one lexeme for each JSON token.

    llguidance's lexer never backtracks, so a head in one piece would rule out JSON text that begins
    alike. The spaces are optional, since that text's grammar skips them for as long as it fits.
    """
    return rf'"{{" "\"name\"" ":" " "? {_json_string_literal(name)} "," " "? key_of_call ":" " "?'


def _json_string_literal(text: str) -> str:
    """Writes a Lark literal that matches `text` as a JSON string, with its quotes."""
    return json.dumps(json.dumps(text))


def _text_unlike(start_regex: str) -> str:
    """Writes a Lark terminal for any text that is not empty and does not begin with the regex."""
    return f"/(?s:.+)/ & ~/{start_regex}{_ANY_TEXT}/"


def _escape(text: str) -> str:
    """Escapes text for a regex that stands between Lark's slashes."""
    return re.escape(text).replace("/", r"\/")
