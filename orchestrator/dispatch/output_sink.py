"""The dispatcher's view of the code that turns a request's tokens into text and responses.

orchestrator.outputs implements it, and the dispatcher imports nothing from there. vLLM draws the
same line between EngineCore and OutputProcessor. Here the calls are synchronous, so a stop string
takes effect at the very token that completes it: in a first token, it prevents the hand-over.
"""

from typing import NamedTuple, Protocol

from baton.messages import PromptScores, Token
from baton.request import ContextPhaseParams
from baton.response import FinishReason, Response, Timings, Usage


class PhaseEnd(NamedTuple):
    """What the dispatcher adds to the last response of a request, or of its context-only phase."""

    usage: Usage
    timings: Timings | None
    context_phase_params: ContextPhaseParams | None


class OutputSink(Protocol):
    """Receives one request's tokens, and makes the responses for its client.

    The steps of a beam search do not come here: the sink reads the beams from the BeamHistory.
    """

    def add_token(self, token: Token) -> bool:
        """Takes a sequence's next token. Returns True if a stop string ends the sequence with it.

        It returns False for a token that the worker has given a finish reason itself.
        """

    def add_prompt_scores(self, scores: PromptScores) -> None:
        """Takes the log-probs, logits or embeddings of one chunk of the prompt."""

    def cut_short(self, reason: FinishReason) -> None:
        """Ends every unfinished sequence, because the request was cancelled or has timed out."""

    def take_responses(self, global_id: int, phase_end: PhaseEnd | None = None) -> list[Response]:
        """Returns the responses that are due. With `phase_end` the list ends in a final one.

        For a stream, call it after each token or beam step once every sequence has begun.
        """

    def build_error_response(self, global_id: int, error: str, is_invalid: bool) -> Response:
        """Builds the final response of a request that has failed."""
