"""A model's chat template: renders a chat into a prompt, and sets up the parsing of its output.

`PromptTokenizer` owns one. Since the template shows how the model writes tool calls and reasoning,
it also supplies a request's tool-call grammar and its output parser.
"""

import inspect
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from baton.errors import InvalidRequestError
from baton.request import GuidedDecoding, Request, ToolConfig
from orchestrator.inputs.chat import plain_tools
from orchestrator.inputs.chat.control_tokens import (
    ControlTokens,
    find_control_spellings,
    map_strings,
)
from orchestrator.inputs.chat.messages import (
    Message,
    as_parts,
    has_tool_use,
    merge_system_messages,
    normalize_messages,
    split_parallel_calls,
)
from orchestrator.inputs.chat.roles import require_all_shown, require_known_roles
from orchestrator.inputs.chat.template_features import detect_template_features, needs_parts
from orchestrator.inputs.chat.tool_grammar import ToolGrammarBuilder
from orchestrator.inputs.chat.tools import (
    allows_several_calls,
    forces_call,
    may_call,
    needs_grammar,
    parse_callable_functions,
)
from orchestrator.inputs.structured_outputs.grammars import build_json_rule
from orchestrator.outputs.parsers.chat_output_parser import ChatOutputParser
from orchestrator.outputs.parsers.reasoning import THINK_CLOSING, THINK_OPENING, ReasoningRules
from orchestrator.outputs.parsers.tool_formats import (
    FALLBACK_TOOL_CALL_FORMAT,
    OUTPUT_TAGS,
    TOOL_CALL_FORMATS,
)
from orchestrator.outputs.parsers.tool_parser import ToolCallRules

# These are the arguments of `apply_chat_template` that `chat_template_kwargs` may set.
_ALLOWED_TEMPLATE_OPTIONS = {"add_generation_prompt", "continue_final_message", "documents"}
_PROMPT_END_TOKENS = 16  # enough for an opening tag in single bytes, and white space after it
_MAX_CAUSE_CHARS = 400


class _Chat(NamedTuple):
    """Everything that a caller passes to the template."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None
    options: dict[str, Any]


class ChatTemplate:
    """A transformers tokenizer's chat template, or the Jinja `source` in its place. Thread-safe."""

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
        # A caller's variables must not reach transformers' own arguments, such as `chat_template`.
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved_options = set(arguments) - _ALLOWED_TEMPLATE_OPTIONS
        templates = source or tokenizer.chat_template or ""
        self._source_text = (
            "\n".join(templates.values()) if isinstance(templates, dict) else templates
        )
        self._needs_parts = needs_parts(self._apply_as_given)
        self._features = detect_template_features(self._apply)

        if tool_call_format == "auto":
            known_format = self._features.call_format
        else:
            known_format = TOOL_CALL_FORMATS[tool_call_format]
        self._call_format = known_format or FALLBACK_TOOL_CALL_FORMAT
        self._grammar_builder = ToolGrammarBuilder(self._call_format, added_token_ids)
        self._has_known_call_format = known_format is not None
        if reasoning_format == "auto":
            self._may_reason = THINK_OPENING in added_token_ids or "think>" in self._source_text
        else:
            self._may_reason = reasoning_format == "think"

        sample_chats = self._features.turn_sample + self._features.tool_use_sample
        self.control_tokens = ControlTokens(
            find_control_spellings(tokenizer, sample_chats, self._source_text)
        )
        # The model's output can have these tokens, so they are not escaped when it is sent back as
        # an assistant's message. None of them begins a turn.
        self._output_tokens = OUTPUT_TAGS | {
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if not token.special and token.content not in self._features.turn_sample
        }

    def render(self, request: Request) -> str:
        """Validates a request's chat, and renders it into the text of a prompt.

        Each control token that the caller typed comes out as a placeholder; see control_tokens.py.
        """
        if not (self._source or self._tokenizer.chat_template):
            raise InvalidRequestError(
                "the model has no chat template: use /v1/completions or a plain prompt, "
                "or set chat_template"
            )
        messages = normalize_messages(request.messages or [])
        require_known_roles(messages, self._features, self._source_text)
        options = self._check_options(request.chat_template_kwargs)
        # A model that sees tools calls them, so it is shown none if it may call none.
        tools = request.tools.tools if request.tools and may_call(request.tools) else None
        try:
            return self._render_escaped(_Chat(messages, tools, options))
        except RecursionError:  # JSON that was shallow enough to parse may be too deep to write
            raise InvalidRequestError(
                "tools, tool_calls or chat_template_kwargs are nested too deeply"
            ) from None
        except InvalidRequestError as error:  # a template's complaint may quote the whole chat
            cause = self.control_tokens.unescape(str(error))
            raise InvalidRequestError(cause[:_MAX_CAUSE_CHARS]) from error

    def build_call_grammar(self, tools: ToolConfig) -> str | None:
        """Builds the grammar that a request's tools need, or returns None if they need none."""
        if not needs_grammar(tools):
            return None
        return self._grammar_builder.build_grammar(
            _build_argument_rules(tools),
            allows_several=allows_several_calls(tools),
            allows_text=not forces_call(tools),
        )

    def build_calls_or_text_grammar(self, request: Request, text_grammar: str) -> str:
        """Builds the grammar for an output that is either tool calls or fits `text_grammar`."""
        tools = request.tools
        assert tools
        guidance = request.guided_decoding
        assert guidance
        start, rules = self._grammar_builder.build_calls_or_text(
            _build_argument_rules(tools),
            self._exclude_call_starts(text_grammar, guidance, tools),
            allows_several=allows_several_calls(tools),
            is_one_lexeme=guidance.regex is not None or guidance.choice is not None,
        )
        if self._may_reason and _allows_reasoning(request):
            is_open = self._ends_in_reasoning(request, self.render(request))
            start = self._grammar_builder.prepend_reasoning(start, is_open=is_open)
        return f"start: {start}\n{rules}"

    def make_parser_factory(
        self, request: Request, prompt: list[int]
    ) -> Callable[[str], ChatOutputParser] | None:
        """Returns a factory of output parsers for a request, or None if all its output is text.

        The factory takes the seed for a sequence's tool-call IDs.
        """
        call_rules = None
        functions = parse_callable_functions(request.tools) if request.tools else {}
        if request.tools and functions:
            call_rules = ToolCallRules(
                format=self._call_format,
                names=frozenset(functions),
                allows_several=allows_several_calls(request.tools),
                is_guided=request.guided_decoding is not None,
            )
        reasoning_rules = None
        # Reasoning that stays in the text is parsed too, since a call inside it is not a call.
        parses_reasoning = request.messages and (call_rules or request.separate_reasoning)
        if self._may_reason and parses_reasoning and _allows_reasoning(request):
            prompt_end = self._tokenizer.backend_tokenizer.decode(
                prompt[-_PROMPT_END_TOKENS:], skip_special_tokens=False
            )
            reasoning_rules = ReasoningRules(
                is_open=self._ends_in_reasoning(request, prompt_end),
                is_separate=request.separate_reasoning,
            )
        if not (reasoning_rules or call_rules):
            return None
        return partial(ChatOutputParser, reasoning_rules, call_rules)

    def _exclude_call_starts(
        self, text_grammar: str, guidance: GuidedDecoding, tools: ToolConfig
    ) -> str:
        """Keeps guided text from beginning as a tool call does, or refuses the request.

        Such text would be parsed as a call whose arguments nothing has checked.
        """
        functions = parse_callable_functions(tools)
        call_start = self._grammar_builder.call_start_regex(functions)
        if guidance.regex is not None:
            regex = text_grammar.removeprefix("start: ")
            return f"start: TEXT\nTEXT: {regex} & ~/{call_start}(?s:.*)/"
        call_pattern = re.compile(call_start)
        for choice in guidance.choice or ():
            if call_pattern.match(choice):
                raise InvalidRequestError(
                    f"choice has {choice!r:.64}, which would be read as a tool call; "
                    'leave it out, or set tool_choice to "none"'
                )
        has_strict = any(function.is_strict for function in functions.values())
        if guidance.grammar is not None and has_strict:
            raise InvalidRequestError(
                "grammar cannot be combined with a strict tool, since its text could pass for a "
                "call that does not fit; use a JSON schema or a regex, or leave out strict"
            )
        return text_grammar

    def _check_options(self, options: dict[str, Any]) -> dict[str, Any]:
        """Validates `chat_template_kwargs`, and adds the default for `add_generation_prompt`."""
        if reserved := self._reserved_options & options.keys():
            raise InvalidRequestError(
                f"chat_template_kwargs may not set {', '.join(sorted(reserved))}"
            )
        if options.get("documents") and "documents" not in self._source_text:
            raise InvalidRequestError(
                "documents would not reach the model, whose chat template has no place "
                "for them; put their text into a message"
            )
        if options.get("continue_final_message") and options.get("add_generation_prompt"):
            raise InvalidRequestError(
                "continue_final_message goes on with the last message, and add_generation_prompt "
                "begins a new one; set only one of them"
            )
        return {"add_generation_prompt": not options.get("continue_final_message")} | options

    def _render_escaped(self, given: _Chat) -> str:
        """Renders a chat with its control tokens escaped, and checks that no message is lost."""
        control_tokens = self.control_tokens
        chat = _Chat(
            list(map(self._escape_message, given.messages)),
            map_strings(given.tools, control_tokens.escape),
            map_strings(given.options, control_tokens.escape),
        )
        text = self._render(chat)
        require_all_shown(
            chat.messages,
            self._features,
            lambda samples: self._render(chat._replace(messages=samples)),
        )
        # Two texts that the template joins may spell a control token between them.
        kept_apart = _Chat._make(map_strings(chat, control_tokens.escape_end))
        if kept_apart != chat:
            other_text = self._render(kept_apart)
            if control_tokens.count(other_text) < control_tokens.count(text):
                return other_text
        return text

    def _escape_message(self, message: Message) -> Message:
        escape = self.control_tokens.escape
        escape_content: Callable[[str], str] = escape
        if message["role"] == "assistant":
            escape_content = partial(escape, kept=self._output_tokens)
        return {
            key: map_strings(value, escape_content if key == "content" else escape)
            for key, value in message.items()
        }

    def _render(self, chat: _Chat) -> str:
        """Renders a chat, after reshaping whatever the template does not support."""
        messages, tools, options = chat
        if tools:
            shows_two_system_messages = self._features.shows_two_system_messages_with_tools
        else:
            shows_two_system_messages = self._features.shows_two_system_messages
        if not shows_two_system_messages:
            messages = merge_system_messages(messages)
        if not (tools or has_tool_use(messages)):
            return self._apply(messages, tools, options)
        messages, tools = self._add_tool_fallbacks(messages, tools)
        text = self._apply(messages, tools, options)
        # The JSON of tools and calls can hold a lone surrogate, which UTF-8 cannot encode.
        return text.encode(errors="backslashreplace").decode()

    def _add_tool_fallbacks(
        self, messages: list[Message], tools: list[dict[str, Any]] | None
    ) -> tuple[list[Message], list[dict[str, Any]] | None]:
        """Moves tools and tool use into the messages' text, where the template cannot show them.

        A template that writes calls in no known format counts as unable to. Returns the messages
        and the tools to pass to the template.
        """
        features = self._features
        passed_tools = tools if self._has_known_call_format and features.shows_tools else None
        if passed_tools:
            shows_tool_use = features.shows_tool_use
        else:
            shows_tool_use = features.shows_tool_use_without_tools
        if not (self._has_known_call_format and shows_tool_use):
            messages = plain_tools.inline_tool_use(messages, self._call_format)
        elif features.call_format and features.call_format.one_call_per_message:
            messages = split_parallel_calls(messages)
        if tools and not passed_tools:
            role = "system" if features.shows_system_message else "user"
            messages = plain_tools.add_tool_instructions(messages, tools, self._call_format, role)
        return messages, passed_tools

    def _apply(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]] | None,
        options: dict[str, Any] | None = None,
    ) -> str:
        """Runs the template, with each content as a list of parts if the template needs that."""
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

    def _ends_in_reasoning(self, request: Request, prompt_end: str) -> bool:
        """Returns whether the prompt ends inside the assistant's reasoning block.

        An opening tag in a message of any other role does not count.
        """
        assert request.messages
        *earlier, last = request.messages
        content = str(last.get("content") or "")
        if last.get("role") == "assistant":
            continued = request.chat_template_kwargs.get("continue_final_message")
            is_unclosed = content.rfind(THINK_OPENING) > content.rfind(THINK_CLOSING)
            if continued == "reasoning_content" or (continued and is_unclosed):
                return True
        elif THINK_OPENING in content and _ends_in_opening_tag(prompt_end):
            # The tag may be the caller's, if the template adds nothing after the last message.
            untagged = map_strings(last, lambda text: text.replace(THINK_OPENING, "think"))
            prompt_end = self.render(replace(request, messages=[*earlier, untagged]))
        return _ends_in_opening_tag(prompt_end)


def _ends_in_opening_tag(prompt: str) -> bool:
    return prompt.rstrip().endswith(THINK_OPENING)


def _build_argument_rules(tools: ToolConfig) -> dict[str, str]:
    """Builds the Lark rule for the arguments of each function that may be called, by its name.

    Only a forced or strict call has to fit its schema. Any other takes any object.
    """
    is_forced = forces_call(tools)
    rules = {}
    for name, function in parse_callable_functions(tools).items():
        schema = function.schema if is_forced or function.is_strict else {"type": "object"}
        rules[name] = build_json_rule(schema, function.field)
    return rules


def _allows_reasoning(request: Request) -> bool:
    """Returns whether the output may begin with reasoning.

    A forced call, or guided text, begins with the first token. But a model that has to choose
    between a call and guided text may reason first, if the reasoning stays out of the text.
    """
    if request.tools and forces_call(request.tools):
        return False
    if request.guided_decoding is None:
        return True
    return request.separate_reasoning and may_call(request.tools)
