"""Applies a chunk's outcomes to its request: appends tokens, and forks and finishes sequences.

Scheduler.apply calls this for each chunk of a step.
"""

from collections.abc import Sequence as SequenceOf
from typing import cast

from baton.messages import BeamStep, EngineOutput, Failed, Token
from model_engine.kv_cache.manager import KvCacheManager
from model_engine.request import EngineRequest, Sequence
from model_engine.sampling.beam_search import extend_beams
from model_engine.sampling.rules import check_stop
from model_engine.step_plan import Outcome, SampledToken, SamplingFailure


class OutputUpdater:
    """Turns outcomes into the outputs for the orchestrator, and keeps the blocks in step."""

    def __init__(self, cache: KvCacheManager) -> None:
        self._cache = cache

    def add_token(
        self,
        request: EngineRequest,
        sequence: Sequence,
        sampled: int | SampledToken,
        follows_draft: bool = False,
    ) -> Token:
        """Appends a token to a sequence, and finishes the sequence if the token is its last."""
        token_id, log_prob, logits = (sampled, None, None) if isinstance(sampled, int) else sampled
        sequence.token_ids.append(token_id)
        finish_reason, stop_word = check_stop(request.tokenized, sequence.token_ids)
        sequence.finished = finish_reason is not None
        position = sequence.num_outputs - 1
        # Every token comes here, and keywords would slow the call down.
        return Token(
            request.key,
            sequence.index,
            position,
            token_id,
            finish_reason,
            stop_word,
            request.cached_tokens,
            log_prob,
            logits,
            follows_draft,
        )

    def add_outcomes(
        self,
        request: EngineRequest,
        sequence: Sequence,
        outcomes: SequenceOf[Outcome],
        follows_draft: bool = False,
    ) -> list[EngineOutput]:
        """Applies all that was sampled from one chunk, which may be nothing.

        The caller ends the request if the output is Failed, or if all its sequences have finished.
        """
        sequences = [sequence, *request.unforked]  # in the order of the outcomes
        self.fork_sequences(request)
        outputs: list[EngineOutput] = []
        if outcomes and not sequence.finished:
            if failed := _find_failure(request, outcomes):
                return [failed]
            if isinstance(outcomes[0], list):
                sequence.candidates = outcomes[0]
                return self._advance_beams(request)
            tokens = cast(SequenceOf[int | SampledToken], outcomes)
            for owner, token in zip(sequences, tokens, strict=False):
                outputs.append(self.add_token(request, owner, token, follows_draft))
        self._free_finished_sequences(request)
        return outputs

    def fork_sequences(self, request: EngineRequest) -> None:
        """Lets the unforked sequences share the prompt's blocks, once those are complete."""
        first = request.sequences[0]
        prompt_length = len(request.tokenized.prompt_token_ids)
        if request.unforked and request.decodes and first.num_computed >= prompt_length:
            for sequence in request.unforked:
                self._cache.fork(sequence, first, prompt_length)
            request.sequences = request.all_sequences
            request.unforked = []

    def slide_windows(self, request: EngineRequest, sequence: Sequence) -> None:
        """Frees the blocks that sliding windows have left behind, but none that a fork needs."""
        if self._cache.has_windows and sequence.block_tables:
            num_tokens = sequence.num_computed
            if request.unforked:
                num_tokens = min(num_tokens, len(request.tokenized.prompt_token_ids))
            self._cache.slide_windows(sequence, num_tokens)

    def _free_finished_sequences(self, request: EngineRequest) -> None:
        """Frees the sequences that have finished before the others, once no step touches them."""
        finished = [sequence for sequence in request.sequences if sequence.finished]
        for sequence in finished:
            if len(request.sequences) > 1 and sequence.num_scheduled == sequence.num_computed:
                request.sequences.remove(sequence)
                self._cache.free(sequence)

    def _advance_beams(self, request: EngineRequest) -> list[EngineOutput]:
        """Takes one step of a beam search, once every beam has its candidates."""
        parents = request.all_sequences
        if any(parent.candidates is None for parent in parents):
            return []
        step = extend_beams(request)
        if not (step.extensions or request.finished_scores):
            return [Failed(request.key, "the request's rules allow no token", is_invalid=True)]
        for parent in parents:
            parent.candidates = None
            parent.finished = step.is_last
        if request.decodes and not step.is_last:
            request.sequences = self._fork_beams(parents, step)
        return [step]

    def _fork_beams(self, parents: list[Sequence], step: BeamStep) -> list[Sequence]:
        """Returns the new live beams, and frees the parents that have no child.

        A parent's best child takes over its blocks, and its other children fork from that one.
        """
        children: list[Sequence] = []
        childless = set(parents)
        length = len(parents[0].token_ids)
        for extension in step.extensions:
            if extension.token.finish_reason:
                continue
            parent = parents[extension.parent]
            if parent in childless:
                childless.remove(parent)
                child = parent
            else:
                child = Sequence(parent.tokenized, 0, parent.token_ids[:length])
                self._cache.fork(child, parent, length)
            child.index = len(children)
            child.score = extension.score
            child.token_ids.append(extension.token.token_id)
            children.append(child)
        for parent in parents:
            if parent in childless:
                self._cache.free(parent)
        return children


def _find_failure(request: EngineRequest, outcomes: SequenceOf[Outcome]) -> Failed | None:
    if None in outcomes:
        reason = "the logits are not finite, or the sampling settings allow no token"
        return Failed(request.key, reason)
    for outcome in outcomes:
        if isinstance(outcome, SamplingFailure):
            return Failed(request.key, outcome.reason, is_invalid=True)
    return None
