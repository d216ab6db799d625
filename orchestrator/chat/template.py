"""A model's way to write a chat, and so to read its answer."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from baton.errors import InvalidRequestError
from baton.request import Request, ToolConfig
from orchestrator.chat import plain
from orchestrator.chat.abilities import abilities_of, needs_parts
from orchestrator.chat.calls import CallRules
from orchestrator.chat.formats import CALL_FORMATS, HERMES, LLAMA3, THINK_CLOSING, THINK_OPENING
from orchestrator.chat.messages import Message, as_parts, checked_messages, has_tool_use, one_call_each
from orchestrator.chat.reader import AnswerReader, ThoughtRules
from orchestrator.chat.tools import allows_several_calls, callable_functions, forces_call, needs_grammar
from orchestrator.requests.grammars import json_rule

_OPEN_TEMPLATE_OPTIONS = {"add_generation_prompt", "continue_final_message", "documents"}
_PROMPT_END_TOKENS = 16  # enough for an opening tag in single bytes, and white space after it


class ChatTemplate:
    """Wraps a transformers tokenizer's chat template, or the one given. Any thread may call it."""

    def __init__(
        self, tokenizer: Any, source: str | None, tool_call_format: str = "auto", reasoning_format: str = "auto"
    ) -> None:
        self._tokenizer, self._source = tokenizer, source
        self._added_token_ids: dict[str, int] = tokenizer.get_added_vocab()
        # A caller's variables must not reach transformers' own arguments, such as the template to run.
        self._closed_options = set(inspect.signature(tokenizer.apply_chat_template).parameters) - _OPEN_TEMPLATE_OPTIONS
        self._needs_parts = False
        self._needs_parts = needs_parts(self._apply)
        self._abilities = abilities_of(self._apply)
        known_format = self._abilities.call_format if tool_call_format == "auto" else CALL_FORMATS[tool_call_format]
        self._call_format = known_format or HERMES
        self._has_own_call_format = known_format is not None
        knows_think = THINK_OPENING in self._added_token_ids or "think>" in str(source or tokenizer.chat_template)
        self._may_think = knows_think if reasoning_format == "auto" else reasoning_format == "think"

    def render(self, request: Request) -> str:
        if not (self._source or self._tokenizer.chat_template):
            raise InvalidRequestError(
                "the model has no chat template: use /v1/completions or a plain prompt, or set chat_template"
            )
        messages = checked_messages(request.messages or [])
        options = request.chat_template_kwargs
        if closed := self._closed_options & options.keys():
            raise InvalidRequestError(f"chat_template_kwargs may not set {', '.join(sorted(closed))}")
        options = {"add_generation_prompt": not options.get("continue_final_message")} | options
        # A model that sees tools calls them, so it is shown none that it may not call at all.
        tools = request.tools.tools if request.tools and callable_functions(request.tools) else None
        if not (tools or has_tool_use(messages)):
            return self._apply(messages, None, options)
        try:
            text = self._apply(*self._fitted(messages, tools), options)
        except RecursionError:  # JSON that could just be read may be too deep to write
            raise InvalidRequestError("tools or tool_calls are nested too deeply") from None
        return text.encode(errors="backslashreplace").decode()  # JSON can spell half a character; UTF-8 cannot

    def call_grammar(self, tools: ToolConfig) -> str | None:
        """For a call that is demanded, or for strict tools."""
        if not needs_grammar(tools):
            return None
        is_forced = forces_call(tools)
        rules = {
            name: json_rule(function.schema if is_forced or function.is_strict else {"type": "object"}, function.field)
            for name, function in callable_functions(tools).items()
        }
        return self._call_format.grammar(rules, allows_several_calls(tools), not is_forced, self._added_token_ids)

    def reader_maker(self, request: Request, prompt: list[int]) -> Callable[[str], AnswerReader] | None:
        """It takes a seed for call IDs. None if the whole answer is text."""
        # A guided answer obeys its grammar from the start, so it cannot think.
        is_guided = request.guided_decoding or (request.tools and forces_call(request.tools))
        calls = thoughts = None
        if request.tools and (functions := callable_functions(request.tools)):
            calls = CallRules(self._call_format, frozenset(functions), allows_several_calls(request.tools))
        # Thoughts that stay in the text are read too, because a call that is only thought of is not made.
        if self._may_think and request.messages and not is_guided and (calls or request.separate_reasoning):
            thoughts = ThoughtRules(is_open=self._is_thinking(request, prompt), is_separate=request.separate_reasoning)
        return partial(AnswerReader, thoughts, calls) if thoughts or calls else None

    def _fitted(
        self, messages: list[Message], tools: list[dict[str, Any]] | None
    ) -> tuple[list[Message], list[dict[str, Any]] | None]:
        """What the template cannot show in a readable format goes into the messages' text."""
        can = self._abilities
        passed_tools = tools if self._has_own_call_format and can.shows_tools else None
        shows_tool_use = can.shows_tool_use if passed_tools else can.shows_tool_use_without_tools
        if not (self._has_own_call_format and shows_tool_use):
            messages = plain.with_plain_tool_use(messages, self._call_format)
        elif can.call_format is LLAMA3:
            messages = one_call_each(messages)
        if tools and not passed_tools:
            role = "system" if can.shows_system_message else "user"
            messages = plain.with_instructions(messages, tools, self._call_format, role)
        return messages, passed_tools

    def _apply(
        self, messages: list[Message], tools: list[dict[str, Any]] | None, options: dict[str, Any] | None = None
    ) -> str:
        if self._needs_parts:
            messages = [message | {"content": as_parts(message["content"])} for message in messages]
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=self._source, tokenize=False, **options or {}
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise InvalidRequestError(f"the chat template refused the messages: {error}") from error

    def _is_thinking(self, request: Request, prompt: list[int]) -> bool:
        """Whether the prompt ends inside the assistant's thoughts. A tag in an earlier message does not count."""
        if request.messages and (continued := request.chat_template_kwargs.get("continue_final_message")):
            content = str(request.messages[-1].get("content") or "")
            if continued == "reasoning_content" or content.rfind(THINK_OPENING) > content.rfind(THINK_CLOSING):
                return True
        end = self._tokenizer.backend_tokenizer.decode(prompt[-_PROMPT_END_TOKENS:], skip_special_tokens=False)
        return end.rstrip().endswith(THINK_OPENING)
