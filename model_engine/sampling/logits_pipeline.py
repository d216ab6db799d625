"""Everything that a step does with its logits besides sampling a plain token.

That is logit bias, post-processors and grammar masks before the sampler, and log-probs, returned
logits, beam candidates and relaxed draft acceptance after it. Both model runners call it around
their own sampler, and only for a plan that has extras.
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from baton.response import LogProb
from model_engine.kernels.upload import upload
from model_engine.sampling.draft_acceptance import accept_or_reject_draft
from model_engine.sampling.log_probs import PendingLogProbs, copy_to_host
from model_engine.sampling.logits_processors import PostProcessors, apply_logits_processors
from model_engine.sampling.sampler import apply_penalties, compute_token_weights, find_top_tokens
from model_engine.step_plan import (
    BeamCandidate,
    Chunk,
    ChunkScores,
    Outcome,
    SampledToken,
    SamplingFailure,
    SamplingMetadata,
    StepPlan,
)


class LogitsPipeline:
    """Turns one step's logits and sampled tokens into the outcomes that its plan asks for.

    A runner calls `score_prompt`, `process_logits`, its own sampler, `start_log_probs` and
    `build_outcomes`, in that order. Only the last needs the device to have finished the step.

    A *row* here is one token to sample: an index into `metadatas`.
    """

    def __init__(self, plan: StepPlan, post_processors: PostProcessors) -> None:
        self.metadatas = [
            metadata for chunk in plan.chunks for metadata in chunk.all_sampling_metadata
        ]
        self._chunks = plan.chunks
        self._post_processors = post_processors
        self._prompt_scorers: list[_PromptScorer] = []
        # These are host copies of some rows' logits: the model's, and those that the sampler saw.
        self._raw_logits: dict[int, Tensor] = {}
        self._processed_logits: dict[int, Tensor] = {}
        # The device computes log-probs for batches of rows. Each has its rows, its number of top
        # tokens and its raw logits.
        self._log_prob_batches: list[tuple[list[int], int, Tensor]] = []
        self._pending_log_probs: list[tuple[list[int], PendingLogProbs]] = []
        self._log_probs: dict[int, list[LogProb]] = {}
        self._failures: dict[int, str] = {}

    def score_prompt(self, chunk: Chunk, logits_slices: Iterable[Tensor]) -> None:
        """Starts on a chunk's prompt log-probs and logits. Call it for each chunk with `scoring`.

        The slices cover all the chunk's rows but the one that is sampled from.
        """
        self._prompt_scorers.append(_PromptScorer(chunk, logits_slices))

    def process_logits(self, logits: Tensor) -> Tensor:
        """Returns the sampler's input: the logits after bias, post-processors and masks.

        `logits` has a row for each chunk that samples, and may be overwritten. The result has a
        row for each token to sample, since all of a request's sequences start from one row.
        """
        sampling_chunks = [chunk for chunk in self._chunks if chunk.sampling_metadata]
        for scorer in self._prompt_scorers:
            if scorer.chunk.sampling_metadata:
                index = next(i for i, chunk in enumerate(sampling_chunks) if chunk is scorer.chunk)
                scorer.keep_logits(logits[index])
        if len(self.metadatas) > len(sampling_chunks):
            repeats = [len(chunk.all_sampling_metadata) for chunk in sampling_chunks]
            logits = logits[upload(np.repeat(np.arange(len(repeats)), repeats), logits.device)]
        self._keep_raw_logits(logits)
        self._failures = apply_logits_processors(logits, self.metadatas, self._post_processors)
        for row, metadata in enumerate(self.metadatas):
            if _needs_host_scores(metadata):
                self._processed_logits[row] = copy_to_host(logits[row])
        self._sampler_logits = logits
        return logits

    def start_log_probs(self, token_ids: Tensor) -> None:
        """Starts to compute the sampled tokens' log-probs on the device.

        `token_ids` is the sampler's result, on the logits' device, with -1 for no token.
        """
        for rows, num_top, logits in self._log_prob_batches:
            sampled = token_ids[upload(np.array(rows), token_ids.device)].clamp(min=0)
            pending = PendingLogProbs(logits, sampled[:, None], num_top)
            self._pending_log_probs.append((rows, pending))

    def build_outcomes(self, token_ids: list[int | None]) -> list[Outcome]:
        """Returns the step's outcomes: for each chunk, any prompt scores and then its tokens."""
        for rows, pending in self._pending_log_probs:
            self._log_probs.update(zip(rows, pending.read(), strict=True))
        token_outcomes = (
            self._build_outcome(row, token_id) for row, token_id in enumerate(token_ids)
        )
        scorers = iter(self._prompt_scorers)
        outcomes: list[Outcome] = []
        for chunk in self._chunks:
            if chunk.scoring:
                outcomes.append(next(scorers).build_scores())
            outcomes += [next(token_outcomes) for _ in chunk.all_sampling_metadata]
        return outcomes

    def _keep_raw_logits(self, logits: Tensor) -> None:
        """Copies the rows whose log-probs or logits are returned, before anything changes them."""
        # Each number of top tokens is a batch of its own. Otherwise another request's number could
        # change which of two equally likely tokens is reported.
        rows_by_num_top: dict[int, list[int]] = {}
        for row, metadata in enumerate(self.metadatas):
            output = metadata.extras.output if metadata.extras else None
            if not output:
                continue
            num_top = output.log_probs
            is_on_host = _needs_host_scores(metadata)
            if output.generation_logits or (num_top is not None and is_on_host):
                self._raw_logits[row] = copy_to_host(logits[row])
            if num_top is not None and not is_on_host:
                rows_by_num_top.setdefault(num_top, []).append(row)
        for num_top, rows in rows_by_num_top.items():
            raw_logits = logits[upload(np.array(rows), logits.device)]
            self._log_prob_batches.append((rows, num_top, raw_logits))

    def _build_outcome(self, row: int, token_id: int | None) -> Outcome:
        metadata = self.metadatas[row]
        extras = metadata.extras
        if extras is None:
            return token_id
        if row in self._failures:
            return SamplingFailure(self._failures[row])
        if token_id is None:
            # A ban gives -inf. It cannot cause NaN or +inf, so those are not the rules' doing.
            if not (self._sampler_logits[row] < torch.inf).all():
                return None
            if extras.num_candidates:
                return []
            return SamplingFailure("the request's rules allow no token")
        if extras.draft_acceptance:
            scores = apply_penalties(self._processed_logits[row].numpy(), metadata)
            token_id = accept_or_reject_draft(scores, metadata, extras.draft_acceptance, token_id)
        if not extras.num_candidates:
            return self._build_sampled_tokens(row, [token_id])[0]
        scores = apply_penalties(self._processed_logits[row].numpy(), metadata)
        candidate_ids = find_top_tokens(scores, extras.num_candidates)
        candidates = self._build_sampled_tokens(row, candidate_ids)
        return list(map(BeamCandidate, candidates, scores[candidate_ids].tolist()))

    def _build_sampled_tokens(self, row: int, token_ids: list[int]) -> list[SampledToken]:
        """Returns a row's tokens, each with the log-prob and logits that its request asks for."""
        metadata = self.metadatas[row]
        output = metadata.extras.output if metadata.extras else None
        if not output:
            return [SampledToken(token_id) for token_id in token_ids]
        logits = self._raw_logits[row].numpy().tobytes() if output.generation_logits else None
        if output.log_probs is None:
            return [SampledToken(token_id, logits=logits) for token_id in token_ids]
        log_probs = self._log_probs.get(row)
        if log_probs is None:
            if output.normalize_log_probs:
                source = _compute_sampling_logits(self._processed_logits[row], metadata)
            else:
                source = self._raw_logits[row]
            pending = PendingLogProbs(source[None], torch.tensor([token_ids]), output.log_probs)
            [log_probs] = pending.read()
        return [SampledToken(log_prob.token_id, log_prob, logits) for log_prob in log_probs]


class _PromptScorer:
    """One chunk's prompt log-probs and context logits, on their way to the host."""

    def __init__(self, chunk: Chunk, logits_slices: Iterable[Tensor]) -> None:
        assert chunk.scoring
        self.chunk = chunk
        next_ids, self._output = chunk.scoring
        self._pending_log_probs: list[PendingLogProbs] = []
        self._logits: list[Tensor] = []
        num_top = self._output.prompt_log_probs
        for logits in logits_slices:
            if num_top is not None:
                targets = upload(np.array(next_ids[: len(logits)]), logits.device)
                next_ids = next_ids[len(logits) :]
                self._pending_log_probs.append(PendingLogProbs(logits, targets[:, None], num_top))
            self.keep_logits(logits)

    def keep_logits(self, logits: Tensor) -> None:
        """Appends the next rows' logits, if the request asks for its context logits."""
        if self._output.context_logits:
            self._logits.append(copy_to_host(logits))

    def build_scores(self) -> ChunkScores:
        rows = [row for pending in self._pending_log_probs for row in pending.read()]
        log_probs = [log_prob for [log_prob] in rows]
        return ChunkScores(log_probs, b"".join(logits.numpy().data for logits in self._logits))


def _needs_host_scores(metadata: SamplingMetadata) -> bool:
    """Returns whether a row's outcome needs its penalised scores, which only the host computes."""
    extras = metadata.extras
    if extras is None:
        return False
    normalizes_log_probs = extras.output and extras.output.normalize_log_probs
    return bool(extras.num_candidates or extras.draft_acceptance or normalizes_log_probs)


def _compute_sampling_logits(processed_logits: Tensor, metadata: SamplingMetadata) -> Tensor:
    """Returns the logits of the distribution that a token was sampled from.

    Greedy sampling has no distribution, so there they are the penalised scores themselves.
    """
    scores = apply_penalties(processed_logits.numpy(), metadata)
    if not metadata.sampling.temperature:
        return torch.from_numpy(scores)
    return torch.from_numpy(compute_token_weights(scores, metadata)).log()
