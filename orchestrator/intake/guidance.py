"""Chooses the grammar that a request's answer must follow, from its guided decoding and its tools."""

from baton.errors import InvalidRequestError
from baton.request import Request
from orchestrator.intake.conflicts import grammar_field
from orchestrator.intake.grammar_trials import GrammarTrials
from orchestrator.intake.tokenizer import PromptTokenizer
from orchestrator.requests.grammars import grammar_of


def request_grammar(request: Request, tokenizer: PromptTokenizer | None, trials: GrammarTrials | None) -> str | None:
    """The grammar in llguidance's Lark, or None for a free answer. It does not depend on the prompt."""
    if not (field := grammar_field(request)):
        return None
    if trials is None or tokenizer is None:
        raise InvalidRequestError(f"{field} needs a model with an end ID and a tokenizer that llguidance can read")
    if request.guided_decoding:
        return grammar_of(request.guided_decoding, trials.lark_of)
    assert request.tools
    return tokenizer.chat.call_grammar(request.tools)
