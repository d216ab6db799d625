"""Gets from a step's logits what its plan asks for besides plain tokens. Both runners use it, around their sampler."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from model_engine.kernels.upload import upload
from model_engine.sampling.draft_acceptance import lenient_token
from model_engine.sampling.log_probs import LogProbs, to_host
from model_engine.sampling.logits_processors import PostProcessors, shape_logits
from model_engine.sampling.sampler import adjusted_scores, best_tokens, token_weights
from model_engine.step_plan import (
    BeamCandidate,
    Chunk,
    Outcome,
    SampledToken,
    SamplingFailure,
    SamplingMetadata,
    Scores,
    StepPlan,
)


class LogitsPipeline:
    """Its methods are called in this order. Only the last needs the device to have caught up."""

    def __init__(self, plan: StepPlan, post_processors: PostProcessors) -> None:
        self.draws = [draw for chunk in plan.chunks for draw in chunk.draws]
        self._chunks = plan.chunks
        self._post_processors = post_processors
        self._prompts: list[_PromptRows] = []
        # By draw:
        self._raw: dict[int, Tensor] = {}  # the model's logits, on the host
        self._shaped: dict[int, Tensor] = {}  # those that the sampler saw, on the host
        # by the number of top tokens: the draws that the device reports on
        self._to_measure: dict[int, list[int]] = {}
        self._measured: list[tuple[list[int], LogProbs]] = []

    def score_prompt(self, chunk: Chunk, slices: Iterable[Tensor]) -> None:
        """For each chunk that has a `scoring`: the logits of its rows, less the one that is drawn from."""
        self._prompts.append(_PromptRows(chunk, slices))

    def prepare_draws(self, logits: Tensor) -> Tensor:
        """From a row for each chunk that draws, to a row for each draw."""
        drawing = [chunk for chunk in self._chunks if chunk.draw]
        for rows in self._prompts:
            if rows.chunk.draw:
                rows.add_last(
                    logits[next(row for row, chunk in enumerate(drawing) if chunk is rows.chunk)]
                )
        if len(self.draws) > len(drawing):
            logits = logits[
                upload(
                    np.repeat(np.arange(len(drawing)), [len(each.draws) for each in drawing]),
                    logits.device,
                )
            ]
        on_host = [row for row, draw in enumerate(self.draws) if _needs_host(draw)]
        for row, draw in enumerate(self.draws):
            if draw.extras and (output := draw.extras.output):
                if output.generation_logits or (output.log_probs is not None and _needs_host(draw)):
                    self._raw[row] = to_host(logits[row])
                if output.log_probs is not None and not _needs_host(draw):
                    self._to_measure.setdefault(output.log_probs, []).append(row)
        # Each number of top tokens by itself, or a neighbour's could change which of two equal tokens is named.
        self._unshaped = [
            logits[upload(np.array(rows), logits.device)] for rows in self._to_measure.values()
        ]
        self._refusals = shape_logits(logits, self.draws, self._post_processors)
        self._shaped = {row: to_host(logits[row]) for row in on_host}
        self._logits = logits
        return logits

    def measure(self, tokens: Tensor) -> None:
        """`tokens` is the sampler's result, on the logits' device, with -1 for none."""
        for (num_top, rows), logits in zip(self._to_measure.items(), self._unshaped, strict=True):
            chosen = tokens[upload(np.array(rows), tokens.device)].clamp(min=0)
            self._measured.append((rows, LogProbs(logits, chosen[:, None], num_top)))

    def outcomes(self, tokens: list[int | None]) -> list[Outcome]:
        self._log_probs = {
            row: each
            for rows, measured in self._measured
            for row, each in zip(rows, measured.by_row(), strict=True)
        }
        drawn = (self._outcome(row, token) for row, token in enumerate(tokens))
        prompts: Iterator[_PromptRows] = iter(self._prompts)
        outcomes: list[Outcome] = []
        for chunk in self._chunks:
            if chunk.scoring:
                outcomes.append(next(prompts).scores())
            outcomes += [next(drawn) for _ in chunk.draws]
        return outcomes

    def _outcome(self, row: int, token: int | None) -> Outcome:
        draw = self.draws[row]
        if (extras := draw.extras) is None:
            return token
        if row in self._refusals:
            return SamplingFailure(self._refusals[row])
        if token is None:
            if not (self._logits[row] < torch.inf).all():  # which no ban can cause
                return None
            return (
                []
                if extras.num_candidates
                else SamplingFailure("the request's rules allow no token")
            )
        if extras.leniency:
            token = lenient_token(
                adjusted_scores(self._shaped[row].numpy(), draw), draw, extras.leniency, token
            )
        if not extras.num_candidates:
            return self._reported(row, [token])[0]
        scores = adjusted_scores(self._shaped[row].numpy(), draw)
        token_ids = best_tokens(scores, extras.num_candidates)
        return list(map(BeamCandidate, self._reported(row, token_ids), scores[token_ids].tolist()))

    def _reported(self, row: int, token_ids: list[int]) -> list[SampledToken]:
        draw = self.draws[row]
        if not (draw.extras and (output := draw.extras.output)):
            return list(map(SampledToken, token_ids))
        logits = self._raw[row].numpy().tobytes() if output.generation_logits else None
        if output.log_probs is None:
            return [SampledToken(token_id, None, logits) for token_id in token_ids]
        if row not in self._log_probs:
            source = (
                _distribution(self._shaped[row], draw)
                if output.normalize_log_probs
                else self._raw[row]
            )
            [self._log_probs[row]] = LogProbs(
                source[None], torch.tensor([token_ids]), output.log_probs
            ).by_row()
        return [SampledToken(each.token_id, each, logits) for each in self._log_probs[row]]


class _PromptRows:
    def __init__(self, chunk: Chunk, slices: Iterable[Tensor]) -> None:
        assert chunk.scoring
        self.chunk = chunk
        next_ids, self._output = chunk.scoring
        self._log_probs: list[LogProbs] = []
        self._logits: list[Tensor] = []
        for logits in slices:
            if (num_top := self._output.prompt_log_probs) is not None:
                targets = next_ids[: len(logits)]
                next_ids = next_ids[len(logits) :]
                self._log_probs.append(
                    LogProbs(logits, upload(np.array(targets), logits.device)[:, None], num_top)
                )
            self.add_last(logits)

    def add_last(self, logits: Tensor) -> None:
        if self._output.context_logits:
            self._logits.append(to_host(logits))

    def scores(self) -> Scores:
        log_probs = [each for part in self._log_probs for [each] in part.by_row()]
        return Scores(log_probs, b"".join(part.numpy().data for part in self._logits))


def _needs_host(draw: SamplingMetadata) -> bool:
    """Whether its outcome needs the penalised scores, which only the host's sampler gives."""
    extras = draw.extras
    return extras is not None and bool(
        extras.num_candidates
        or extras.leniency
        or (extras.output and extras.output.normalize_log_probs)
    )


def _distribution(shaped: Tensor, draw: SamplingMetadata) -> Tensor:
    """Logits of what was drawn from. A greedy draw has no distribution, so there it is the scores themselves."""
    scores = adjusted_scores(shaped.numpy(), draw)
    return (
        torch.from_numpy(token_weights(scores, draw)).log()
        if draw.sampling.temperature
        else torch.from_numpy(scores)
    )
