"""Chooses the grammar that a request's answer must follow, from its guided decoding and its tools."""

from baton.errors import InvalidRequestError
from baton.request import Request
from orchestrator.inputs.chat.tools import forces_call, may_call, needs_grammar
from orchestrator.inputs.structured_outputs.grammar_checker import GrammarChecker
from orchestrator.inputs.structured_outputs.grammars import field_of, grammar_of
from orchestrator.inputs.tokenizer import PromptTokenizer


def grammar_field(request: Request) -> str | None:
    """The field that binds the answer to a grammar, if one does."""
    if request.guided_decoding and not (request.tools and forces_call(request.tools)):
        return "guided_decoding"
    return (
        "a required, allowed or strict call of tools"
        if request.tools and needs_grammar(request.tools)
        else None
    )


def request_grammar(
    request: Request, tokenizer: PromptTokenizer | None, trials: GrammarChecker | None
) -> str | None:
    """The grammar in llguidance's Lark, or None for a free answer. It is the same for all prompts of a call."""
    if not (field := grammar_field(request)):
        return None
    if trials is None or tokenizer is None:
        raise InvalidRequestError(
            f"{field} needs a model with an end ID and a tokenizer that llguidance can read"
        )
    tools = request.tools
    if request.guided_decoding:
        text_grammar = grammar_of(request.guided_decoding, trials.lark_of)
        if not (tools and may_call(tools)):
            return text_grammar
        if not forces_call(tools):  # a demanded call leaves no text to guide
            return tokenizer.chat.calls_or_text_grammar(request, text_grammar)
    assert tools
    return tokenizer.chat.call_grammar(tools)


def grammar_source(request: Request) -> str:
    """Names the fields that the request's grammar was made from, for an error."""
    if request.guided_decoding is None or (request.tools and forces_call(request.tools)):
        return "tools"
    field = field_of(request.guided_decoding)
    return f"{field} with tools" if may_call(request.tools) else field
