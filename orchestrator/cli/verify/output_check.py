"""Compares a pair's answers with those of its second worker alone."""

import random
from collections.abc import Sequence
from contextlib import nullcontext
from statistics import fmean

from baton.errors import ConfigError
from baton.messages import SamplingParams, TokenizedRequest
from baton.request import OutputConfig
from orchestrator.cli.verify.causes import Trouble, likely_cause
from orchestrator.cli.verify.driver import Answer, NoAnswerError, VerifyDriver
from orchestrator.cli.verify.findings import CheckOutcome
from orchestrator.cli.verify.versions import must_be_exact
from orchestrator.cli.verify.workers import WorkerPair, WorkerUnderTest

# On the difference of log-probs. Even from equal logits, torch's last bits depend on the processor.
_EXACT_LIMIT = 1e-4
_MEAN_LIMITS = {"float32": 0.01, "float16": 0.05, "bfloat16": 0.25}
_CPU_MEAN_LIMIT = 0.05  # in any one dtype, because activations are float32 there
# at least, because a last bit can tip a key or an activation to the next FP8 number
_FP8_MEAN_LIMIT = 0.1

_ANSWER_TOKENS = 16
_SHORTEST_SEQUENCE = 8
_PROBES = {
    "greedy": (45, SamplingParams()),
    "sampled": (131, SamplingParams(seed=7, temperature=1.0, top_p=0.95)),
}


def probe_tasks(subjects: Sequence[WorkerUnderTest]) -> dict[str, TokenizedRequest]:
    """A prompt is random tokens that begin to repeat. A model goes on by copying them, which takes their KV."""
    limit = min(each.process.max_seq_len for each in subjects)
    if limit < _SHORTEST_SEQUENCE:
        raise ConfigError(
            f"a worker holds {limit} tokens a sequence, and verifying needs {_SHORTEST_SEQUENCE}"
        )
    max_tokens = min(_ANSWER_TOKENS, limit // 2)
    vocab_size = subjects[0].settings.engine.spec.vocab_size
    tasks = {}
    for kind, (length, sampling) in _PROBES.items():
        length = min(length, limit - max_tokens - 1)
        # a vocabulary's ends have special and untrained tokens
        common = range(vocab_size // 64, vocab_size // 4 + 1)
        phrase = random.Random(kind).choices(common, k=length - length // 4)
        tasks[kind] = TokenizedRequest(
            (2 * phrase)[:length], max_tokens, sampling, output_config=OutputConfig(log_probs=0)
        )
    return tasks


class OutputCheck:
    def __init__(self, outcome: CheckOutcome, switchboard: VerifyDriver) -> None:
        self._outcome = outcome
        self._pair = outcome.pair
        self._switchboard = switchboard
        self._is_exact = outcome.is_exact = must_be_exact(self._pair)
        self._mean_limit = _mean_limit_for(self._pair)
        self._largest_mean = 0.0

    async def run(self, tasks: dict[str, TokenizedRequest]) -> None:
        outcome = self._outcome
        pair = self._pair
        switchboard = self._switchboard
        try:
            async with switchboard.linked(pair) if pair.is_link else nullcontext():
                for kind, tokenized in tasks.items():
                    answering = (
                        switchboard.answer_split(pair, tokenized)
                        if pair.is_link
                        else self._first_alone(tokenized)
                    )
                    if difference := await self._difference(tokenized, await answering):
                        outcome.answers = "DIFFER"
                        symptom = f"the {kind} answer is not that of {pair.second.name} alone: {difference}"
                        return outcome.fail(symptom, await self._cause(tokenized))
        except NoAnswerError as error:
            outcome.answers = "FAILED"
            return outcome.fail(error.symptom, error.cause)
        outcome.answers = (
            "equal"
            if self._is_exact
            else f"close ({self._largest_mean:.2g} < {self._mean_limit:g})"
        )

    async def _first_alone(self, tokenized: TokenizedRequest) -> Answer:
        return await self._switchboard.answer_alone(self._pair.first, tokenized)

    async def _difference(self, tokenized: TokenizedRequest, answer: Answer) -> str:
        if self._is_exact:
            return _first_difference(
                answer, await self._switchboard.answer_alone(self._pair.second, tokenized)
            )
        # Rounding can tip one draw and so change all that follows. Scoring the same tokens compares like with like.
        scored = await self._switchboard.score(
            self._pair.second, tokenized.prompt_token_ids, [each.token_id for each in answer]
        )
        mean = fmean(
            abs(own.log_prob - other.log_prob) for own, other in zip(answer, scored, strict=True)
        )
        if mean < self._mean_limit:
            self._largest_mean = max(self._largest_mean, mean)
            return ""
        return f"its log-probs are off by {mean:.2g} on average, and rounding explains up to {self._mean_limit:g}"

    async def _cause(self, tokenized: TokenizedRequest) -> str:
        pair = self._pair
        if not pair.is_link or await self._difference(
            tokenized, await self._first_alone(tokenized)
        ):
            return "answers differ with no link involved, so a device, its driver or a worker's own collectives are faulty"
        return (
            "the two agree when each answers alone, so KV is damaged on its way, though the pattern was not: "
            + likely_cause(pair, Trouble.CORRUPT)
        )


def _mean_limit_for(pair: WorkerPair) -> float:
    first, second = (end.settings.engine for end in pair.ends)
    limit = max(_MEAN_LIMITS[first.dtype], _MEAN_LIMITS[second.dtype])
    if first.device == "cpu" and first.dtype == second.dtype:
        limit = min(limit, _CPU_MEAN_LIMIT)
    rounds_to_fp8 = first.kv_cache.dtype == "fp8" or (
        first.device == "cuda" and first.spec.quantization
    )
    return max(limit, _FP8_MEAN_LIMIT) if rounds_to_fp8 else limit


def _first_difference(answer: Answer, expected: Answer) -> str:
    for position, (own, other) in enumerate(zip(answer, expected, strict=True)):
        if own.token_id != other.token_id:
            return f"token {position} is {own.token_id}, not {other.token_id}"
        if not abs(own.log_prob - other.log_prob) <= _EXACT_LIMIT:
            return f"token {position} has the log-prob {own.log_prob:.5f}, not {other.log_prob:.5f}"
    return ""
