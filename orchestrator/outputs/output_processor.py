"""Turns one request's tokens into the Responses that its client gets.

The dispatcher calls it through the OutputSink protocol, which documents the public methods. vLLM
has one OutputProcessor for all requests; here each request has its own.
"""

from abc import ABC, abstractmethod
from dataclasses import replace

from baton.messages import PromptScores, Token, TokenizedRequest
from baton.request import Request
from baton.response import FinishReason, Logits, Response, Result
from orchestrator.dispatch.decoding_history import DecodingHistory
from orchestrator.dispatch.output_sink import OutputSink, PhaseEnd
from orchestrator.outputs.copies import copy_with
from orchestrator.outputs.sequence_output import FLOAT32_BYTES


class OutputProcessor(OutputSink, ABC):
    """What sampling, beam search and pooling share: the prompt's scores, and making Responses."""

    def __init__(
        self, request: Request, tokenized: TokenizedRequest, history: DecodingHistory
    ) -> None:
        self._client_id = request.client_id
        self._prompt_length = len(tokenized.prompt_token_ids)
        self._history = history  # only the dispatcher writes to it
        self._prompt_scores: list[PromptScores] = []

    @abstractmethod
    def add_token(self, token: Token) -> bool: ...

    @abstractmethod
    def cut_short(self, reason: FinishReason) -> None: ...

    @abstractmethod
    def _take_results(self, ends_phase: bool) -> list[Result]:
        """Returns the results that are due, and at least one if `ends_phase`."""

    def add_prompt_scores(self, scores: PromptScores) -> None:
        if self._history.has_begun:
            return
        if scores.start == 0:  # also when the prompt is computed again
            self._prompt_scores = []
        self._prompt_scores.append(scores)

    def take_responses(self, global_id: int, phase_end: PhaseEnd | None = None) -> list[Response]:
        results = self._take_results(ends_phase=phase_end is not None)
        # A request that was cut short during its prefill returns none of its prompt's scores.
        if self._prompt_scores and results and self._history.has_begun:
            results[0] = self._attach_prompt_scores(results[0])
        if phase_end:
            results[-1] = copy_with(
                results[-1],
                is_final=True,
                usage=phase_end.usage,
                timings=phase_end.timings,
                context_phase_params=phase_end.context_phase_params,
            )
        client_id = self._client_id
        return [
            Response(global_id=global_id, client_id=client_id, result=result) for result in results
        ]

    def build_error_response(self, global_id: int, error: str, is_invalid: bool) -> Response:
        return Response(
            global_id=global_id, client_id=self._client_id, error=error, is_invalid=is_invalid
        )

    def _attach_prompt_scores(self, result: Result) -> Result:
        """Joins the chunks of the prompt's scores, and moves them into a copy of `result`."""
        chunks = self._prompt_scores
        self._prompt_scores = []

        embeddings = None
        if parts := [chunk.embeddings for chunk in chunks if chunk.embeddings]:
            embeddings = replace(parts[0], data=b"".join(part.data for part in parts))

        context_logits = None
        if data := b"".join(chunk.logits for chunk in chunks):
            vocab_size = len(data) // FLOAT32_BYTES // self._prompt_length
            context_logits = Logits(vocab_size=vocab_size, data=data)

        return copy_with(
            result,
            embeddings=embeddings,
            prompt_log_probs=[log_prob for chunk in chunks for log_prob in chunk.log_probs],
            context_logits=context_logits,
        )
