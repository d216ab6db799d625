"""Decides what each step computes."""

from collections import deque
from collections.abc import Callable, Collection
from typing import cast

from baton.config import SchedulerConfig
from baton.messages import Failed, Output, PromptScores, RequestCounts
from model_engine.chunk_builder import take_chunk
from model_engine.kv_cache.manager import KvCacheManager
from model_engine.request import FINISHED, EngineRequest, Guide, RequestStatus, Sequence, Work
from model_engine.sampling.rules import can_overlap
from model_engine.scheduler.admission import ANY, LOCAL, REMOTE, Admission, Statuses
from model_engine.scheduler.batch_limits import BatchLimits
from model_engine.scheduler.capacity_policy import POLICIES
from model_engine.scheduler.lora_slots import LoraSlots
from model_engine.scheduler.output_update import OutputUpdater
from model_engine.scheduler.stats import SchedulerStats
from model_engine.scheduler.token_budget import CHUNKING_POLICIES, Chunking
from model_engine.scheduler.waiting_queue import by_age, by_priority
from model_engine.spec_decode.speculator import Speculator
from model_engine.step_plan import Outcome, Scores, StepPlan

_DEFAULT_CONFIG = SchedulerConfig()


class Scheduler:
    """In-flight batching under a token budget, with chunked prompts and preemption by recompute.

    Several steps may be in flight; they are applied in the order they were scheduled. A block is hashed or freed only
    once the steps that touch it have been applied. With `overlap_scheduling`, a sequence's next decode is scheduled while the
    step that draws its token still runs. If that token ends the sequence, the decode's result is dropped.
    A pipeline of `num_stages` has as many steps in flight, and each takes its share of the decodes.
    """

    def __init__(
        self,
        cache: KvCacheManager,
        max_batch_size: int,
        max_num_tokens: int,
        overlap_scheduling: bool = False,
        config: SchedulerConfig = _DEFAULT_CONFIG,
        new_guide: Callable[[EngineRequest, str], Guide] | None = None,
        num_stages: int = 1,
        speculator: Speculator | None = None,
        max_loras: int = 0,
        chunking: Chunking | None = None,
    ) -> None:
        self.cache = cache
        self.prefill_tokens = 0
        self.running: list[EngineRequest] = []  # in the order that they began
        pool_tokens = cache.num_blocks * cache.tokens_per_block
        self.limits = BatchLimits(
            max_batch_size, max_num_tokens, pool_tokens, config.dynamic_batch_config
        )
        self.activity = SchedulerStats(cache)
        self.speculator = speculator or Speculator(cache, max_batch_size)
        # they have blocks, but a link may not write to those yet
        self._reserved: list[EngineRequest] = []
        self._overlap_scheduling = overlap_scheduling
        self._num_stages = num_stages
        self._capacity = POLICIES[config.capacity_scheduler_policy](cache)
        self._chunking = chunking or CHUNKING_POLICIES[config.context_chunking_policy]
        self._loras = LoraSlots(max_loras)
        self._admission = Admission(cache, self._capacity, self.limits, self.activity, self._loras)
        self._progress = OutputUpdater(cache)
        self._new_guide = new_guide
        self._in_flight: deque[list[Work]] = deque()

    def add(self, request: EngineRequest) -> None:
        self._enqueue(request, RequestStatus.WAITING)

    def reserve(self, request: EngineRequest) -> list[EngineRequest]:
        """Queues a request whose KV comes from elsewhere, and gives what `reserve_waiting` gives."""
        self._enqueue(request, RequestStatus.WAITING_TO_RESERVE)
        return self.reserve_waiting()

    def reserve_waiting(self) -> list[EngineRequest]:
        """The requests for remote KV that get blocks and a place in the batch now. They need no step for that."""
        while self._admit(ANY if self._capacity.admits_together else REMOTE):
            pass
        settled = list(filter(self.is_settled, self._reserved))
        for request in settled:
            self._reserved.remove(request)
            request.status = RequestStatus.WAITING_FOR_REMOTE_KV
        return settled

    def is_settled(self, request: EngineRequest) -> bool:
        """Whether no copy to or from the host still involves its blocks. The other requests go on meanwhile."""
        return not self.cache.copies.is_busy or all(map(self.cache.is_settled, request.sequences))

    def count_requests(self, num_unseen: int) -> RequestCounts:
        """`num_unseen` more wait for blocks, but have not been given to it yet."""
        context = sum([not each.sequences[0].is_caught_up for each in self.running])
        in_transfer = self._admission.num_owners - len(self.running)
        return RequestCounts(
            self._admission.num_queued + num_unseen,
            context,
            in_transfer,
            len(self.running) - context,
        )

    def start_reserved(
        self, request: EngineRequest, num_landed: int, skipped: tuple[range, ...] = ()
    ) -> None:
        """The first `num_landed` tokens have their KV, but for each group's `skipped`. What is needed gets computed."""
        [sequence] = request.sequences
        sequence.unwritten = skipped
        usable = min(num_landed, len(sequence.token_ids) - 1)  # the last token's logits are needed
        self.cache.mark_computed(sequence, max(usable, sequence.num_computed))
        sequence.num_scheduled = sequence.num_computed
        self._progress.fork(request)
        self._progress.slide(request, sequence)
        request.status = RequestStatus.RUNNING
        self.running.append(request)
        # no first token came, and the prompt's last is in a block that others share
        if not request.num_unscheduled:
            self._preempt(request)

    def hold(self, request: EngineRequest, on_given_up: Callable[[], object]) -> None:
        """Stops running a request. It keeps its blocks until `end`, which `on_given_up` must call."""
        self.running.remove(request)
        request.status = RequestStatus.HELD
        self._admission.hold(request, on_given_up)

    def pin(self, request: EngineRequest) -> None:
        """Keeps the blocks of a request that does not decode until `unpin`, even if it ends first."""
        request.num_pins += 1

    def unpin(self, request: EngineRequest) -> None:
        request.num_pins -= 1
        if request.ended:
            self.end(request)

    def stop_sequence(self, request: EngineRequest, index: int) -> None:
        """Spares the work on a sequence that nobody reads any more, unless others are waiting to fork from it."""
        request.unforked = [each for each in request.unforked if each.index != index]
        for sequence in [] if request.unforked else request.sequences:
            sequence.finished |= sequence.index == index
        self._advance(request, request.sequences[0], [])

    def end(self, request: EngineRequest) -> None:
        """Forgets a request, whatever its state."""
        if not request.ended:
            self.limits.learn_from(request)
        if request.status is RequestStatus.RUNNING:
            self.running.remove(request)
        elif request.status is RequestStatus.RESERVED:
            self._reserved.remove(request)
        request.status = FINISHED
        self._admission.withdraw(request)
        if request.steps_in_flight == 0 and request.num_pins == 0:
            self._admission.free(request)

    def schedule(self) -> StepPlan | None:
        if self.speculator.is_drafting:
            return None
        self.speculator.keep_only(self.running)
        if (
            self._overlap_scheduling
            and self._in_flight
            and self.speculator.would_guess(self.running, self.limits.num_tokens)
        ):
            return None  # a step for the others would split the batch into halves that take turns
        while self._capacity.admits_together and self._admit_prompt():
            pass
        decodes: list[EngineRequest] = []
        prompts: list[EngineRequest] = []
        for request in self._make_room():
            if request.is_ready and self.is_settled(request):
                (decodes if request.needs_only_decodes else prompts).append(request)
        if self._num_stages > 1:
            share = -(-len(decodes) // self._num_stages)
            # Not one that is in the pipeline already: with its sequences out of step, it would take every turn.
            decodes = [
                each for each in decodes if each.num_unscheduled and not each.steps_in_flight
            ][:share]
        is_free = not (prompts or self._in_flight)
        if is_free and (drafting := self.speculator.plan_drafting(decodes, self.limits.num_tokens)):
            return drafting
        being_drawn = self._being_drawn()
        work: list[Work] = []
        # Decodes go first, so that a long prompt never stalls a stream. But they cannot shut out an earlier prompt.
        kept = int(bool(prompts) and prompts[0] is self.running[0])
        budget = kept + self._plan(decodes, self.limits.num_tokens - kept, being_drawn, work)
        for prompt, share in self._chunking(prompts, self._admit_prompt).divide(budget).items():
            budget -= share - self._plan([prompt], share, {}, work)
        work = self.speculator.add_guesses(work, budget)
        self.activity.count_growth(self.running)
        if not work:
            return None
        self._admission.note_step()
        self._in_flight.append(work)
        return StepPlan([chunk for _, _, chunk in work], lora_loads=self._loras.take_loads())

    def apply(self, outcomes: list[Outcome]) -> list[Output | PromptScores]:
        """Takes the oldest step's result."""
        if self.speculator.is_drafting:
            self.speculator.apply_drafting(outcomes)
            return []
        unread = iter(outcomes)
        events: list[Output | PromptScores] = []
        prefilled_before = self.prefill_tokens
        for request, sequence, chunk in self._in_flight.popleft():
            if chunk.scoring:
                events.append(PromptScores(request.key, chunk.start, *cast(Scores, next(unread))))
            drawn = [next(unread) for _ in chunk.draws]
            # a cancel drops a carried token
            end = min(chunk.start + len(chunk.token_ids), len(sequence.token_ids))
            if chunk.is_draft:
                drawn, end = self.speculator.judge(sequence, chunk, drawn)
            else:
                sequence.strayed = ()
            if chunk.start < len(request.tokenized.prompt):
                position = min(end, len(request.tokenized.prompt))
                self.prefill_tokens += position - chunk.start
                request.num_prefilled += position - chunk.start
                self.activity.on_prefilled(request, position)
            self.cache.mark_computed(sequence, end)
            request.steps_in_flight -= 1
            if None in drawn:
                for each in request.sequences:
                    self.cache.distrust(each)
            self._progress.slide(request, sequence)
            if request.status is FINISHED:
                self.end(request)
            elif (
                request.tokenized.width == 1 and drawn and isinstance(token_id := drawn[0], int)
            ):  # most draws, quickly
                events.append(self._progress.add_token(request, sequence, token_id, chunk.is_draft))
                if sequence.finished:
                    self.end(request)
            else:
                events += self._advance(request, sequence, drawn, chunk.is_draft)
        # a waiting request may fit now, by sharing these blocks
        if self.prefill_tokens > prefilled_before:
            self._admission.reconsider()
        return events

    def _enqueue(self, request: EngineRequest, status: RequestStatus) -> None:
        self._guide(request)
        request.status = status
        self._admission.enqueue(request)

    def _guide(self, request: EngineRequest) -> None:
        if (
            request.guide is None
            and request.tokenized.rules
            and (grammar := request.tokenized.rules.grammar)
        ):
            assert self._new_guide, "a worker without a vocabulary was sent a grammar"
            request.follow(self._new_guide(request, grammar))

    def _admit(self, statuses: Statuses, max_length: int | None = None) -> EngineRequest | None:
        request = self._admission.admit(statuses, max_length)
        if request is None:
            return None
        if request.status is RequestStatus.WAITING_TO_RESERVE:
            request.status = RequestStatus.RESERVED
            self._reserved.append(request)
        else:
            request.status = RequestStatus.RUNNING
            self.running.append(request)
        return request

    def _admit_prompt(self, max_length: int | None = None) -> EngineRequest | None:
        """Gives the first one that can be planned at once."""
        while not self._awaits_a_full_step() and (request := self._admit(LOCAL, max_length)):
            if request.is_ready and self.is_settled(request):
                return request
        return None

    def _awaits_a_full_step(self) -> bool:
        """If more began now, they would miss the prefixes that those which wait for a copy are about to compute."""
        if self._capacity.admits_together or not self.cache.copies.is_busy:
            return False
        return (
            sum(each.num_unscheduled for each in self.running if not self.is_settled(each))
            >= self.limits.num_tokens
        )

    def _plan(
        self,
        requests: list[EngineRequest],
        budget: int,
        being_drawn: dict[Sequence, int],
        work: list[Work],
    ) -> int:
        """Adds the requests' next chunks to `work`, and gives the budget that is left."""
        for request in requests:
            for sequence in request.sequences:
                if budget == 0:
                    return 0
                if (
                    sequence in being_drawn
                    and self.cache.grow(sequence, 1)
                    and self.cache.is_settled(sequence)
                ):
                    chunk = take_chunk(request, sequence, [0], carried_from=being_drawn[sequence])
                elif count := min(sequence.num_unscheduled, budget):
                    start = sequence.num_scheduled
                    count = count if count == 1 else min(count, self.cache.longest_chunk(sequence))
                    chunk = take_chunk(request, sequence, sequence.token_ids[start : start + count])
                else:
                    continue
                work.append((request, sequence, chunk))
                request.steps_in_flight += 1
                budget -= len(chunk.token_ids)
        return budget

    def _advance(
        self,
        request: EngineRequest,
        sequence: Sequence,
        outcomes: list[Outcome],
        follows_draft: bool = False,
    ) -> list[Output]:
        outputs = self._progress.add_outcomes(request, sequence, outcomes, follows_draft)
        has_failed = bool(outputs) and isinstance(outputs[0], Failed)
        if has_failed or all(each.finished for each in request.all_sequences):
            self.end(request)
        elif request.tokenized.width > 1:
            self._admission.recount(request)
        return outputs

    def _being_drawn(self) -> dict[Sequence, int]:
        """The sequences that can go on from a draw of the newest step, and that draw's number."""
        if not (self._overlap_scheduling and self._in_flight):
            return {}
        being_drawn = {}
        number = 0
        for request, sequence, chunk in self._in_flight[-1]:
            if (
                chunk.draw
                and request.decodes
                and not sequence.finished
                and sequence.num_scheduled == len(sequence.token_ids)
                and sequence.num_outputs + 1 < request.tokenized.max_tokens
                and can_overlap(request.tokenized)
            ):
                being_drawn[sequence] = number
            number += len(chunk.draws)
        return being_drawn

    def _make_room(self) -> Collection[EngineRequest]:
        """The running requests that have blocks for all their tokens."""
        if all(
            self.cache.grow(sequence) for request in self.running for sequence in request.sequences
        ):
            return self.running
        stalled = self._preempt_until_all_fit()
        return [request for request in self.running if request not in stalled]

    def _preempt_until_all_fit(self) -> set[EngineRequest]:
        """Frees blocks until all can grow, or the next to give way is in a step. Gives those that must wait for that.

        The lowest priority gives way first, and within it the newest. The oldest request does so last. One that does
        not decode never does: it needs no more blocks, and another pool may be waiting for it.
        """
        decoding = [request for request in self.running if request.decodes]
        oldest = min(decoding, key=by_age)
        ranked = deque(
            sorted(decoding, key=lambda request: (request is not oldest, by_priority(request)))
        )
        while ranked:
            if all(self.cache.grow(sequence) for sequence in ranked[0].sequences):
                ranked.popleft()
            elif not self._admission.give_up_lease():
                if ranked[-1].steps_in_flight:
                    break
                self._preempt(ranked.pop())
        return set(ranked)

    def _preempt(self, request: EngineRequest) -> None:
        self.running.remove(request)
        self._admission.withdraw(request)
        self._admission.free(request)
        request.unfork()
        self.activity.on_paused(request)
        self._enqueue(request, RequestStatus.PREEMPTED)
