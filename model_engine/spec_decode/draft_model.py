"""The draft model proposer: a smaller model decodes ahead of the target model.

It samples with the same seed as the target, and so often samples the same token. Its KV is in a
pool of its own, and is never transferred. It computes a sequence's earlier tokens only once
drafting seems worth that, so it costs nothing while it is not used.
"""

from collections.abc import Collection
from dataclasses import dataclass

from baton.config import SpeculativeConfig
from baton.messages import RequestKey, TokenizedRequest
from model_engine.chunk_builder import schedule_chunk
from model_engine.kv_cache.manager import KvCacheManager
from model_engine.request import EngineRequest, Sequence
from model_engine.spec_decode.acceptance_rate import AcceptanceRate, WorkerAcceptanceRate
from model_engine.spec_decode.draft_length import StepCosts, choose_draft_lengths
from model_engine.step_plan import DraftTree, Outcome, StepPlan

_PRIOR_RATE = 0.7
_EXPECTED_TOKENS = 96  # that an output still has to come, unless it is longer than that already
_CATCH_UP_STEPS = 2  # catching up delays each of the target's steps by about this many of them
# When all drafts are accepted, the draft model still lacks the last one and the token after it.
_USUAL_LAG = 2


@dataclass(eq=False)
class _DraftState:
    """The draft model's copy of a target sequence: the target's tokens, then the draft tokens."""

    request: EngineRequest
    sequence: Sequence
    acceptance: AcceptanceRate
    # A step gave no draft token, so it gets no more steps until the target has a new token.
    is_stopped: bool = False
    has_unknown_token: bool = False  # one that is not in the draft model's vocabulary

    @property
    def num_final(self) -> int:
        return len(self.sequence.token_ids) - self.sequence.num_draft_tokens

    @property
    def draft_ids(self) -> list[int]:
        return self.sequence.token_ids[self.num_final :]


class DraftModelProposer:
    """The SteppingProposer for `decoding_type: DraftTarget`. Each draft step adds one token."""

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
        """`cache` and `costs` are the draft model's. `vocab_size` counts the IDs that both have."""
        self.costs = costs
        self.max_depth = config.resolved_max_draft_len
        self._target_costs = target_costs
        self._config = config
        self._cache = cache
        self._vocab_size = vocab_size
        self._max_positions = max_positions
        self._max_num_tokens = max_num_tokens
        max_catch_up_s = _CATCH_UP_STEPS * target_costs(1)
        sizes = (size for size in range(16, max_num_tokens, 8) if costs(size) <= max_catch_up_s)
        self._max_catch_up_tokens = max(sizes, default=16)  # in one draft step
        self._rates = {is_random: WorkerAcceptanceRate(_PRIOR_RATE) for is_random in (False, True)}
        self._states: dict[Sequence, _DraftState] = {}  # by the target's sequence
        self._in_flight: list[_DraftState] = []

    def free_all_except(self, sequences: Collection[Sequence]) -> None:
        gone = [target for target in self._states if target not in sequences]
        for target in gone:
            self._cache.free(self._states.pop(target).sequence)

    def acceptance_probs(self, sequence: Sequence) -> list[float]:
        state = self._sync(sequence)
        if state.has_unknown_token:
            return []
        length = min(self.max_depth, self._max_positions - state.num_final)
        probs = [state.acceptance.rate ** (depth + 1) for depth in range(length)]
        if self._config.adaptive and not self._is_worth_catching_up(state, probs):
            return []
        return probs

    def propose(self, sequence: Sequence, max_drafts: int) -> DraftTree:
        return DraftTree.chain(self._states[sequence].draft_ids[:max_drafts])

    def plan_step(self, draft_lengths: dict[Sequence, int]) -> StepPlan | None:
        chunks = []
        budget = self._max_num_tokens
        catch_up_budget = self._max_catch_up_tokens
        for target, length in draft_lengths.items():
            state = self._states[target]
            sequence = state.sequence
            if state.is_stopped or len(state.draft_ids) >= length or not budget:
                continue
            if not self._allocate_or_grow(sequence):
                continue
            num_tokens = min(
                sequence.num_unscheduled,
                _USUAL_LAG + catch_up_budget,
                budget,
                self._cache.max_chunk_tokens(sequence),
            )
            budget -= num_tokens
            catch_up_budget -= max(0, num_tokens - _USUAL_LAG)
            start = sequence.num_scheduled
            token_ids = sequence.token_ids[start : start + num_tokens]
            chunks.append(schedule_chunk(state.request, sequence, token_ids))
            self._in_flight.append(state)
        return StepPlan(chunks, is_for_draft_model=True) if chunks else None

    def has_step_in_flight(self) -> bool:
        return bool(self._in_flight)

    def apply(self, outcomes: list[Outcome]) -> None:
        unread = iter(outcomes)
        for state in self._in_flight:
            token_id = None if state.sequence.num_unscheduled else next(unread)
            if isinstance(token_id, int) and token_id < self._vocab_size:
                state.sequence.token_ids.append(token_id)
                state.sequence.num_draft_tokens += 1
            else:
                state.is_stopped = True
        self._in_flight = []

    def _sync(self, target: Sequence) -> _DraftState:
        """Replaces the draft tokens with the target's new ones, and keeps the KV that is right."""
        state = self._states.get(target)
        if state is None:
            state = self._new_state(target)
            self._states[target] = state
        sequence = state.sequence
        num_final = state.num_final
        new_ids = target.token_ids[num_final:]
        if not new_ids:
            return state
        draft_ids = state.draft_ids
        if not draft_ids:
            state.acceptance.decay()
        num_accepted = 0
        for draft_id, token_id in zip(draft_ids, new_ids, strict=False):
            state.acceptance.record(draft_id == token_id)
            if draft_id != token_id:
                break
            num_accepted += 1
        sequence.token_ids[num_final:] = new_ids
        sequence.num_draft_tokens = 0
        state.is_stopped = False
        state.has_unknown_token |= max(new_ids) >= self._vocab_size
        if sequence.block_tables:
            sequence.num_scheduled = min(
                sequence.num_scheduled, num_final + num_accepted, len(sequence.token_ids) - 1
            )
            self._cache.mark_computed(sequence, sequence.num_scheduled)
            self._cache.slide_windows(sequence, sequence.num_computed)
        return state

    def _new_state(self, target: Sequence) -> _DraftState:
        """Builds a copy with the target's prompt and sampling parameters, but no logits rules."""
        prompt = target.tokenized.prompt_token_ids
        sampling = target.tokenized.sampling
        tokenized = TokenizedRequest(
            prompt, target.tokenized.max_tokens, sampling, cache_salt=target.tokenized.cache_salt
        )
        request = EngineRequest(RequestKey(0, 0), tokenized, outputs=[[]])
        [sequence] = request.sequences
        sequence.index = target.index
        acceptance = AcceptanceRate(self._rates[sampling.temperature > 0])
        has_unknown_token = max(prompt) >= self._vocab_size
        return _DraftState(request, sequence, acceptance, has_unknown_token=has_unknown_token)

    def _is_worth_catching_up(self, state: _DraftState, probs: list[float]) -> bool:
        """Whether drafting should save more time than computing the tokens that are missing."""
        sequence = state.sequence
        lag = state.num_final - sequence.num_scheduled
        if lag <= _USUAL_LAG:
            return True
        _, speedup = choose_draft_lengths(
            [probs],
            num_rows=1,
            max_drafts=len(probs),
            costs=self._target_costs,
            draft_costs=[self.costs] * self.max_depth,
        )
        num_to_come = min(
            sequence.tokenized.max_tokens - sequence.num_outputs,
            max(_EXPECTED_TOKENS, sequence.num_outputs),
        )
        saved_s = num_to_come * self._target_costs(1) * (1 - 1 / speedup)
        return saved_s > self.costs(lag)

    def _allocate_or_grow(self, sequence: Sequence) -> bool:
        if sequence.block_tables:
            return self._cache.grow(sequence)
        return self._cache.allocate(sequence)
