"""Takes a step's outcome into a request's sequences: tokens are added, and sequences fork and end."""

from collections.abc import Sequence as SequenceOf
from typing import cast

from baton.messages import BeamStep, Failed, Output, Token
from model_engine.kv_cache.manager import KvCacheManager
from model_engine.request import EngineRequest, Sequence
from model_engine.sampling.beam_search import extend_beams
from model_engine.sampling.rules import finish_of
from model_engine.step_plan import Outcome, SampledToken, SamplingFailure


class OutputUpdater:
    def __init__(self, cache: KvCacheManager) -> None:
        self._cache = cache

    def add_token(
        self,
        request: EngineRequest,
        sequence: Sequence,
        drawn: int | SampledToken,
        follows_draft: bool = False,
    ) -> Token:
        token_id, log_prob, logits = (drawn, None, None) if isinstance(drawn, int) else drawn
        sequence.token_ids.append(token_id)
        reason, stop_word = finish_of(request.tokenized, sequence.token_ids)
        sequence.finished = reason is not None
        position = sequence.num_outputs - 1
        cached_tokens = request.cached_tokens
        return Token(
            request.key,
            sequence.index,
            position,
            token_id,
            reason,
            stop_word,
            cached_tokens,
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
    ) -> list[Output]:
        """Of one chunk's draws, if it has any. The caller ends the request if it fails, or nothing of it goes on."""
        sequences = [sequence, *request.unforked]
        self.fork(request)
        outputs: list[Output] = []
        if not outcomes or sequence.finished:
            pass
        elif None in outcomes:
            return [
                Failed(
                    request.key,
                    "the logits are not finite, or the sampling settings allow no token",
                )
            ]
        elif refusal := next(
            (each for each in outcomes if isinstance(each, SamplingFailure)), None
        ):
            return [Failed(request.key, refusal.reason, is_invalid=True)]
        elif isinstance(candidates := outcomes[0], list):
            sequence.candidates = candidates
            return self._advance_beams(request)
        else:
            tokens = cast(SequenceOf[int | SampledToken], outcomes)
            outputs += [
                self.add_token(request, *each, follows_draft)
                for each in zip(sequences, tokens, strict=False)
            ]
        self.drop_finished(request)
        return outputs

    def fork(self, request: EngineRequest) -> None:
        """Lets the other sequences share the prompt's blocks, once those are complete."""
        first = request.sequences[0]
        length = len(request.tokenized.prompt)
        if request.unforked and request.decodes and first.num_computed >= length:
            for sequence in request.unforked:
                self._cache.fork(sequence, first, length)
            request.sequences = request.all_sequences
            request.unforked = []

    def slide(self, request: EngineRequest, sequence: Sequence) -> None:
        """Frees the blocks that the attention windows have left behind, but none that a fork will need."""
        if self._cache.has_windows and sequence.block_tables:
            fork_at = len(request.tokenized.prompt) if request.unforked else sequence.num_computed
            self._cache.slide(sequence, min(sequence.num_computed, fork_at))

    def drop_finished(self, request: EngineRequest) -> None:
        """Frees the blocks of sequences that have ended before the others, once no step touches them."""
        for sequence in [each for each in request.sequences if each.finished]:
            if len(request.sequences) > 1 and sequence.num_scheduled == sequence.num_computed:
                request.sequences.remove(sequence)
                self._cache.free(sequence)

    def _advance_beams(self, request: EngineRequest) -> list[Output]:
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
            request.sequences = self._children(parents, step)
        return [step]

    def _children(self, parents: list[Sequence], step: BeamStep) -> list[Sequence]:
        """A parent's best child takes over its blocks, and the others fork from it."""
        children: list[Sequence] = []
        childless = set(parents)
        length = len(parents[0].token_ids)
        for extension in step.extensions:
            if extension.token.finish_reason:
                continue
            child = parent = parents[extension.parent]
            if parent not in childless:
                child = Sequence(parent.tokenized, 0, parent.token_ids[:length])
                self._cache.fork(child, parent, length)
            childless.discard(parent)
            child.index = len(children)
            child.score = extension.score
            child.token_ids.append(extension.token.token_id)
            children.append(child)
        for parent in filter(childless.__contains__, parents):
            self._cache.free(parent)
        return children
