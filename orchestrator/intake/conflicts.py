"""Refuses fields that make sense alone, but not together."""

from baton.errors import InvalidRequestError
from baton.request import Request
from orchestrator.chat.tools import forces_call, may_call, needs_grammar


def refuse_conflicts(request: Request, end_ids: list[int]) -> None:
    if request.sampling.beam_width > 1:
        _refuse(
            "beam_width above 1",
            guided_decoding=request.guided_decoding,
            tools=may_call(request.tools),
            stop=request.stop,
            draft=request.draft,
            separate_reasoning=request.separate_reasoning,
        )
    if field := grammar_field(request):  # a grammar ends its answer with one of the model's own end IDs
        has_other_end = request.end_id is not None and [request.end_id] != end_ids
        _refuse(field, min_tokens=request.sampling.min_tokens, ignore_eos=request.ignore_eos, end_id=has_other_end)


def grammar_field(request: Request) -> str | None:
    """The field that binds the answer to a grammar, if one does."""
    if request.guided_decoding and not (request.tools and forces_call(request.tools)):
        return "guided_decoding"
    return "a required, allowed or strict call of tools" if request.tools and needs_grammar(request.tools) else None


def _refuse(field: str, **others: object) -> None:
    for name, is_set in others.items():
        if is_set:
            raise InvalidRequestError(f"{field} cannot be combined with {name}; leave out one of them")
