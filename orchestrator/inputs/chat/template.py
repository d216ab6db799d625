"""A model's way to write a chat, and so to read its answer."""

import inspect
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from baton.errors import InvalidRequestError
from baton.request import GuidedDecoding, Request, ToolConfig
from orchestrator.inputs.chat import plain_tools
from orchestrator.inputs.chat.control_tokens import ControlTokens, control_spellings, map_strings
from orchestrator.inputs.chat.messages import (
    Message,
    as_parts,
    checked_messages,
    has_tool_use,
    one_call_each,
    with_one_system_message,
)
from orchestrator.inputs.chat.roles import require_all_shown, require_known_roles
from orchestrator.inputs.chat.template_features import detect_template_features, needs_parts
from orchestrator.inputs.chat.tool_grammar import ToolGrammarBuilder
from orchestrator.inputs.chat.tools import (
    allows_several_calls,
    callable_functions,
    forces_call,
    may_call,
    needs_grammar,
)
from orchestrator.inputs.structured_outputs.grammars import json_rule
from orchestrator.outputs.parsers.reasoning import THINK_CLOSING, THINK_OPENING, ReasoningRules
from orchestrator.outputs.parsers.reasoning_parser import ChatOutputParser
from orchestrator.outputs.parsers.tool_formats import (
    FALLBACK_TOOL_CALL_FORMAT,
    TAGS,
    TOOL_CALL_FORMATS,
)
from orchestrator.outputs.parsers.tool_parser import ToolCallRules

_OPEN_TEMPLATE_OPTIONS = {"add_generation_prompt", "continue_final_message", "documents"}
_PROMPT_END_TOKENS = 16  # enough for an opening tag in single bytes, and white space after it
_MAX_CAUSE_CHARS = 400


class _Chat(NamedTuple):
    """All that a caller gives the template."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None
    options: dict[str, Any]


class ChatTemplate:
    """Wraps a transformers tokenizer's chat template, or the one given. Any thread may call it."""

    def __init__(
        self,
        tokenizer: Any,
        source: str | None,
        tool_call_format: str = "auto",
        reasoning_format: str = "auto",
    ) -> None:
        self._tokenizer = tokenizer
        self._source = source
        added_token_ids: dict[str, int] = tokenizer.get_added_vocab()
        # A caller's variables must not reach transformers' own arguments, such as the template to run.
        self._closed_options = (
            set(inspect.signature(tokenizer.apply_chat_template).parameters)
            - _OPEN_TEMPLATE_OPTIONS
        )
        templates = source or tokenizer.chat_template or ""
        self._source_text = (
            "\n".join(templates.values()) if isinstance(templates, dict) else templates
        )
        self._needs_parts = needs_parts(self._apply_as_given)
        self._abilities = detect_template_features(self._apply)
        known_format = (
            self._abilities.call_format
            if tool_call_format == "auto"
            else TOOL_CALL_FORMATS[tool_call_format]
        )
        self._call_format = known_format or FALLBACK_TOOL_CALL_FORMAT
        self._grammar_builder = ToolGrammarBuilder(self._call_format, added_token_ids)
        self._has_own_call_format = known_format is not None
        knows_think = THINK_OPENING in added_token_ids or "think>" in self._source_text
        self._may_think = knows_think if reasoning_format == "auto" else reasoning_format == "think"
        sample_chats = self._abilities.turn_sample + self._abilities.tool_use_sample
        self.control_tokens = ControlTokens(
            control_spellings(tokenizer, sample_chats, self._source_text)
        )
        # An answer's text can have these, so they stay tokens when it is sent back. None of them begins a turn.
        self._answer_tokens = TAGS | {
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if not token.special and token.content not in self._abilities.turn_sample
        }

    def render(self, request: Request) -> str:
        """The prompt's text, with a placeholder for each control token that the caller typed; see `ControlTokens`."""
        if not (self._source or self._tokenizer.chat_template):
            raise InvalidRequestError(
                "the model has no chat template: use /v1/completions or a plain prompt, or set chat_template"
            )
        messages = checked_messages(request.messages or [])
        require_known_roles(messages, self._abilities, self._source_text)
        options = self._checked_options(request.chat_template_kwargs)
        # A model that sees tools calls them, so it is shown none if it may call none.
        tools = request.tools.tools if request.tools and callable_functions(request.tools) else None
        try:
            return self._render_escaped(_Chat(messages, tools, options))
        except RecursionError:  # JSON that could just be read may be too deep to write
            raise InvalidRequestError(
                "tools, tool_calls or chat_template_kwargs are nested too deeply"
            ) from None
        except InvalidRequestError as error:  # a template's complaint may quote the whole chat
            raise InvalidRequestError(
                self.control_tokens.unescape(str(error))[:_MAX_CAUSE_CHARS]
            ) from error

    def call_grammar(self, tools: ToolConfig) -> str | None:
        """The grammar for a call that is demanded, or for strict or allowed tools. None if the answer is free."""
        if not needs_grammar(tools):
            return None
        return self._grammar_builder.build_grammar(
            _argument_rules(tools),
            allows_several=allows_several_calls(tools),
            allows_text=not forces_call(tools),
        )

    def calls_or_text_grammar(self, request: Request, text_grammar: str) -> str:
        """The grammar for an answer that is either calls of the request's tools, or text that fits `text_grammar`."""
        tools = request.tools
        assert tools
        guidance = request.guided_decoding
        assert guidance
        start, rules = self._grammar_builder.build_calls_or_text(
            _argument_rules(tools),
            self._unlike_a_call(text_grammar, guidance, tools),
            allows_several=allows_several_calls(tools),
            is_one_lexeme=guidance.regex is not None or guidance.choice is not None,
        )
        if self._may_think and _leaves_room_for_thoughts(request):
            is_open = self._is_thinking(request, self.render(request))
            start = self._grammar_builder.prepend_reasoning(start, is_open=is_open)
        return f"start: {start}\n{rules}"

    def reader_maker(
        self, request: Request, prompt: list[int]
    ) -> Callable[[str], ChatOutputParser] | None:
        """It takes a seed for call IDs. None if the whole answer is text."""
        calls = None
        thoughts = None
        if request.tools and (functions := callable_functions(request.tools)):
            is_guided = request.guided_decoding is not None
            calls = ToolCallRules(
                self._call_format,
                frozenset(functions),
                allows_several_calls(request.tools),
                is_guided,
            )
        # Thoughts that stay in the text are read too, because a call that is only thought of is not made.
        reads_thoughts = request.messages and (calls or request.separate_reasoning)
        if self._may_think and reads_thoughts and _leaves_room_for_thoughts(request):
            end = self._tokenizer.backend_tokenizer.decode(
                prompt[-_PROMPT_END_TOKENS:], skip_special_tokens=False
            )
            thoughts = ReasoningRules(
                is_open=self._is_thinking(request, end), is_separate=request.separate_reasoning
            )
        return partial(ChatOutputParser, thoughts, calls) if thoughts or calls else None

    def _unlike_a_call(self, text_grammar: str, guidance: GuidedDecoding, tools: ToolConfig) -> str:
        """Keeps guided text from beginning as a call does, since it would be read as one that nothing has checked."""
        functions = callable_functions(tools)
        call_start = self._grammar_builder.call_start_regex(functions)
        if guidance.regex is not None:
            return f"start: TEXT\nTEXT: {text_grammar.removeprefix('start: ')} & ~/{call_start}(?s:.*)/"
        if alike := next(filter(re.compile(call_start).match, guidance.choice or ()), None):
            raise InvalidRequestError(
                f"choice has {alike!r:.64}, which would be read as a tool call; "
                'leave it out, or set tool_choice to "none"'
            )
        if guidance.grammar is not None and any(
            function.is_strict for function in functions.values()
        ):
            raise InvalidRequestError(
                "grammar cannot be combined with a strict tool, since its text could pass for a call that does not "
                "fit; use a JSON schema or a regex, or leave out strict"
            )
        return text_grammar

    def _checked_options(self, options: dict[str, Any]) -> dict[str, Any]:
        if closed := self._closed_options & options.keys():
            raise InvalidRequestError(
                f"chat_template_kwargs may not set {', '.join(sorted(closed))}"
            )
        if options.get("documents") and "documents" not in self._source_text:
            raise InvalidRequestError(
                "documents would not reach the model, whose chat template has no place for them; "
                "put their text into a message"
            )
        if options.get("continue_final_message") and options.get("add_generation_prompt"):
            raise InvalidRequestError(
                "continue_final_message goes on with the last message, and add_generation_prompt begins a new one; "
                "set only one of them"
            )
        return {"add_generation_prompt": not options.get("continue_final_message")} | options

    def _render_escaped(self, given: _Chat) -> str:
        control_tokens = self.control_tokens
        chat = _Chat(
            list(map(self._escaped, given.messages)),
            map_strings(given.tools, control_tokens.escape),
            map_strings(given.options, control_tokens.escape),
        )
        text = self._render(chat)
        require_all_shown(
            chat.messages,
            self._abilities,
            lambda samples: self._render(chat._replace(messages=samples)),
        )
        # Two texts that the template joins may spell a control token between them.
        kept_apart = _Chat(*map_strings(chat, control_tokens.escape_end))
        if kept_apart != chat:
            other_text = self._render(kept_apart)
            if control_tokens.count(other_text) < control_tokens.count(text):
                return other_text
        return text

    def _escaped(self, message: Message) -> Message:
        escape = self.control_tokens.escape
        escape_content = (
            partial(escape, kept=self._answer_tokens) if message["role"] == "assistant" else escape
        )
        return {
            key: map_strings(value, escape_content if key == "content" else escape)
            for key, value in message.items()
        }

    def _render(self, chat: _Chat) -> str:
        can = self._abilities
        if not (
            can.shows_two_system_messages_with_tools
            if chat.tools
            else can.shows_two_system_messages
        ):
            chat = chat._replace(messages=with_one_system_message(chat.messages))
        if not (chat.tools or has_tool_use(chat.messages)):
            return self._apply(*chat)
        text = self._apply(*self._fitted(chat.messages, chat.tools), chat.options)
        # JSON can spell half a character; UTF-8 cannot
        return text.encode(errors="backslashreplace").decode()

    def _fitted(
        self, messages: list[Message], tools: list[dict[str, Any]] | None
    ) -> tuple[list[Message], list[dict[str, Any]] | None]:
        """What the template cannot show in a readable format goes into the messages' text."""
        can = self._abilities
        passed_tools = tools if self._has_own_call_format and can.shows_tools else None
        shows_tool_use = can.shows_tool_use if passed_tools else can.shows_tool_use_without_tools
        if not (self._has_own_call_format and shows_tool_use):
            messages = plain_tools.with_plain_tool_use(messages, self._call_format)
        elif can.call_format and can.call_format.one_call_per_message:
            messages = one_call_each(messages)
        if tools and not passed_tools:
            role = "system" if can.shows_system_message else "user"
            messages = plain_tools.with_instructions(messages, tools, self._call_format, role)
        return messages, passed_tools

    def _apply(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]] | None,
        options: dict[str, Any] | None = None,
    ) -> str:
        if self._needs_parts:
            messages = [message | {"content": as_parts(message["content"])} for message in messages]
        return self._apply_as_given(messages, tools, options)

    def _apply_as_given(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]] | None,
        options: dict[str, Any] | None = None,
    ) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=self._source, tokenize=False, **options or {}
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise InvalidRequestError(
                f"the model's chat template refused the messages: {error}"
            ) from error

    def _is_thinking(self, request: Request, prompt_end: str) -> bool:
        """Whether the prompt ends inside the assistant's thoughts. A tag in any other message does not count."""
        assert request.messages
        *earlier, last = request.messages
        content = str(last.get("content") or "")
        if last.get("role") == "assistant":
            continued = request.chat_template_kwargs.get("continue_final_message")
            is_unclosed = content.rfind(THINK_OPENING) > content.rfind(THINK_CLOSING)
            if continued == "reasoning_content" or (continued and is_unclosed):
                return True
        # the template may add nothing after it
        elif THINK_OPENING in content and _ends_in_opening(prompt_end):
            untagged = map_strings(last, lambda text: text.replace(THINK_OPENING, "think"))
            prompt_end = self.render(replace(request, messages=[*earlier, untagged]))
        return _ends_in_opening(prompt_end)


def _ends_in_opening(prompt: str) -> bool:
    return prompt.rstrip().endswith(THINK_OPENING)


def _argument_rules(tools: ToolConfig) -> dict[str, str]:
    """By name, the Lark rule for each callable function's arguments. Only a demanded or strict call has to fit."""
    is_forced = forces_call(tools)
    return {
        name: json_rule(
            function.schema if is_forced or function.is_strict else {"type": "object"},
            function.field,
        )
        for name, function in callable_functions(tools).items()
    }


def _leaves_room_for_thoughts(request: Request) -> bool:
    """Whether the answer may begin with thoughts. A demanded call, or guided text, begins with the first token.

    A model that has to choose between a call and guided text may think first, if that stays out of the text.
    """
    if request.tools and forces_call(request.tools):
        return False
    if request.guided_decoding is None:
        return True
    return request.separate_reasoning and may_call(request.tools)
