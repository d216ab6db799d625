"""Guesses with a smaller model, which draws with the same seed and so often draws alike.

Its KV is in a pool of its own and never travels. A sequence's tokens are computed there only once guessing seems worth
that, so the model costs nothing while it is not used.
"""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import takewhile

from baton.config import SpeculativeConfig
from baton.messages import RequestKey, TokenizedRequest
from model_engine.chunk_builder import take_chunk
from model_engine.kv_cache.manager import KvCacheManager
from model_engine.request import EngineRequest, Sequence
from model_engine.spec_decode.acceptance_rate import AcceptanceRate, WorkerAcceptanceRate
from model_engine.spec_decode.draft_length import StepCosts, choose_lengths
from model_engine.step_plan import DraftTree, Outcome, StepPlan

_FIRST_CHANCE = 0.7
_EXPECTED_TOKENS = 96  # that an answer still has, unless it has shown itself to be longer
_CATCH_UP_STEPS = 2  # catching up delays each step of the target by about so many of them


@dataclass(eq=False)
class _Shadow:
    """A sequence as the draft model has it: the tokens that it really has, and then the guesses."""

    request: EngineRequest
    sequence: Sequence
    odds: AcceptanceRate
    is_done: bool = False  # until the real sequence has moved on
    is_hopeless: bool = False  # it has a token that the draft model lacks

    @property
    def num_real(self) -> int:
        return len(self.sequence.token_ids) - self.sequence.num_draft_tokens

    @property
    def guesses(self) -> list[int]:
        return self.sequence.token_ids[self.num_real :]


class DraftModelProposer:
    def __init__(
        self,
        config: SpeculativeConfig,
        cache: KvCacheManager,
        costs: StepCosts,
        target_costs: StepCosts,
        vocab_size: int,
        max_positions: int,
        max_num_tokens: int,
    ) -> None:
        """`vocab_size` counts the token IDs that both models have."""
        self.costs = costs
        self._target_costs = target_costs
        self._config = config
        self._cache = cache
        self._vocab_size = vocab_size
        self._max_positions = max_positions
        self._max_num_tokens = max_num_tokens
        self.max_depth = config.max_length
        sizes = (
            size
            for size in range(16, max_num_tokens, 8)
            if costs(size) <= _CATCH_UP_STEPS * target_costs(1)
        )
        self._catch_up_tokens = max(sizes, default=16)
        self._odds = {
            is_sampled: WorkerAcceptanceRate(_FIRST_CHANCE) for is_sampled in (False, True)
        }
        self._shadows: dict[Sequence, _Shadow] = {}
        self._in_step: list[_Shadow] = []

    def keep_only(self, sequences: Collection[Sequence]) -> None:
        for sequence in [each for each in self._shadows if each not in sequences]:
            self._cache.free(self._shadows.pop(sequence).sequence)

    def chances(self, sequence: Sequence) -> list[float]:
        shadow = self._follow(sequence)
        length = (
            0
            if shadow.is_hopeless
            else min(self._config.max_length, self._max_positions - shadow.num_real)
        )
        chances = [shadow.odds.chance ** (depth + 1) for depth in range(length)]
        return (
            chances
            if not self._config.adaptive or self._repays_catching_up(shadow, chances)
            else []
        )

    def guesses(self, sequence: Sequence, count: int) -> DraftTree:
        return DraftTree.chain(self._shadows[sequence].guesses[:count])

    def plan(self, wanted: dict[Sequence, int]) -> StepPlan | None:
        chunks = []
        budget = self._max_num_tokens
        spare = self._catch_up_tokens
        for real, count in wanted.items():
            shadow = self._shadows[real]
            sequence = shadow.sequence
            if (
                shadow.is_done
                or len(shadow.guesses) >= count
                or not budget
                or not self._make_room(sequence)
            ):
                continue
            size = min(
                sequence.num_unscheduled, 2 + spare, budget, self._cache.longest_chunk(sequence)
            )
            budget = budget - size
            spare = spare - max(0, size - 2)
            start = sequence.num_scheduled
            chunks.append(
                take_chunk(shadow.request, sequence, sequence.token_ids[start : start + size])
            )
            self._in_step.append(shadow)
        return StepPlan(chunks, is_for_draft_model=True) if chunks else None

    def is_in_step(self) -> bool:
        return bool(self._in_step)

    def apply(self, outcomes: list[Outcome]) -> None:
        unread = iter(outcomes)
        for shadow in self._in_step:
            token_id = None if shadow.sequence.num_unscheduled else next(unread)
            if isinstance(token_id, int) and token_id < self._vocab_size:
                shadow.sequence.token_ids.append(token_id)
                shadow.sequence.num_draft_tokens += 1
            else:
                shadow.is_done = True
        self._in_step = []

    def _follow(self, real: Sequence) -> _Shadow:
        if (shadow := self._shadows.get(real)) is None:
            shadow = self._shadows[real] = self._new_shadow(real)
        sequence = shadow.sequence
        num_real = shadow.num_real
        if not (new := real.token_ids[num_real:]):
            return shadow
        verdicts = [guess == token_id for guess, token_id in zip(shadow.guesses, new, strict=False)]
        num_right = len(list(takewhile(bool, verdicts)))
        for was_right in verdicts[: num_right + 1]:
            shadow.odds.learn(was_right)
        if not verdicts:
            shadow.odds.rest()
        sequence.token_ids[num_real:] = new
        sequence.num_draft_tokens = 0
        shadow.is_done = False
        shadow.is_hopeless |= max(new) >= self._vocab_size
        if sequence.block_tables:
            sequence.num_scheduled = min(
                sequence.num_scheduled, num_real + num_right, len(sequence.token_ids) - 1
            )
            self._cache.mark_computed(sequence, sequence.num_scheduled)
            self._cache.slide(sequence, sequence.num_computed)
        return shadow

    def _new_shadow(self, real: Sequence) -> _Shadow:
        prompt = real.tokenized.prompt
        sampling = real.tokenized.sampling
        tokenized = TokenizedRequest(
            prompt, real.tokenized.max_tokens, sampling, cache_salt=real.tokenized.cache_salt
        )
        request = EngineRequest(RequestKey(0, 0), tokenized, [[]])
        [sequence] = request.sequences
        sequence.index = real.index
        odds = AcceptanceRate(self._odds[sampling.temperature > 0])
        return _Shadow(request, sequence, odds, is_hopeless=max(prompt) >= self._vocab_size)

    def _repays_catching_up(self, shadow: _Shadow, chances: list[float]) -> bool:
        sequence = shadow.sequence
        if (lag := shadow.num_real - sequence.num_scheduled) <= 2:
            return True
        _, gain = choose_lengths(
            [chances], 1, len(chances), self._target_costs, [self.costs] * self.max_depth
        )
        to_come = min(
            sequence.tokenized.max_tokens - sequence.num_outputs,
            max(_EXPECTED_TOKENS, sequence.num_outputs),
        )
        return to_come * self._target_costs(1) * (1 - 1 / gain) > self.costs(lag)

    def _make_room(self, sequence: Sequence) -> bool:
        return (
            self._cache.grow(sequence) if sequence.block_tables else self._cache.allocate(sequence)
        )
