"""Chooses the grammar that a request's output must follow, from `guided_decoding` and `tools`.

The grammars themselves are built in structured_outputs/ and by the chat template.
"""

from baton.errors import InvalidRequestError
from baton.request import Request
from orchestrator.inputs.chat.tools import forces_call, may_call, needs_grammar
from orchestrator.inputs.structured_outputs.grammar_checker import GrammarChecker
from orchestrator.inputs.structured_outputs.grammars import build_guided_grammar, get_guided_field
from orchestrator.inputs.tokenizer import PromptTokenizer


def find_grammar_field(request: Request) -> str | None:
    """Names what constrains the output to a grammar, for errors. Returns None if nothing does."""
    if request.guided_decoding and not (request.tools and forces_call(request.tools)):
        return "guided_decoding"
    if request.tools and needs_grammar(request.tools):
        return "a required, allowed or strict call of tools"
    return None


def build_request_grammar(
    request: Request, tokenizer: PromptTokenizer | None, grammar_checker: GrammarChecker | None
) -> str | None:
    """Returns the request's grammar in llguidance's Lark, or None if its output is unconstrained.

    The grammar is the same for all prompts of a call.
    """
    field = find_grammar_field(request)
    if not field:
        return None
    if grammar_checker is None or tokenizer is None:
        raise InvalidRequestError(
            f"{field} needs a model with an end ID and a tokenizer that llguidance can read"
        )
    tools = request.tools
    if request.guided_decoding:
        text_grammar = build_guided_grammar(request.guided_decoding, grammar_checker.to_lark)
        if not (tools and may_call(tools)):
            return text_grammar
        if not forces_call(tools):  # a forced tool call leaves no text to constrain
            return tokenizer.chat.build_calls_or_text_grammar(request, text_grammar)
    assert tools
    return tokenizer.chat.build_call_grammar(tools)


def describe_grammar_source(request: Request) -> str:
    """Names the fields that the request's grammar was built from, for an error in compiling it."""
    if request.guided_decoding is None or (request.tools and forces_call(request.tools)):
        return "tools"
    field = get_guided_field(request.guided_decoding)
    return f"{field} with tools" if may_call(request.tools) else field
