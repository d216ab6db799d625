"""Random requests, and the clients that send and continue them."""

from dataclasses import dataclass, replace
from itertools import count
from random import Random

from baton.config import Role
from baton.errors import BatonError
from baton.messages import SamplingParams, TokenizedRequest
from baton.request import Draft, Request, RequestType, Retention, RetentionRange
from baton.response import Response
from benchmarks.simulation.toy_model import VOCABULARY, ToyDetokenizer, reference, text_of
from orchestrator.dispatch.request_state import NewRequest
from orchestrator.dispatch.routing.worker_record import WorkerState
from orchestrator.outputs.factory import build_new_request
from orchestrator.outputs.sequence_output import SequenceOutput
from orchestrator.simulator.cluster import SimulatedCluster


@dataclass(frozen=True)
class Habits:
    """The share of requests that have each."""

    two_phases: float
    named_worker: float  # which is what makes mixed workers send to each other
    allotted_time: float = 0.0
    never_collected: float = 0.0  # of the context results


class Clients:
    """Each request has a seed of its own, by which a device knows it."""

    def __init__(self, rng: Random, cluster: SimulatedCluster, habits: Habits) -> None:
        self._rng = rng
        self._cluster = cluster
        self._habits = habits
        self._seeds = count()
        self._requests: dict[int, Request] = {}
        self._prefixes = [[rng.randrange(VOCABULARY) for _ in range(32)] for _ in range(2)]
        records = cluster.dispatcher.workers.values()
        self._prompt_limit = min(each.process.max_seq_len for each in records)
        self._max_seq_len = min(
            each.process.max_seq_len for each in records if each.role.runs_decode
        )
        cluster.hooks.responded.add(self._on_response)

    def send_in_bursts(self, num_requests: int, within_s: float) -> None:
        bursts = [self._rng.uniform(0, within_s) for _ in range(self._rng.randint(1, 5))]
        for _ in range(num_requests):
            self._cluster.clock.after(
                self._rng.choice(bursts) + 0.3 * self._rng.random() ** 2, self.send
            )

    def send(self, new: NewRequest | None = None) -> None:
        new = new or self.random_request()
        if (global_id := self._cluster.submit(new, self._random_worker(Role.CONTEXT))) is not None:
            self._requests[global_id] = new.request

    def send_list_of_prompts(self) -> None:
        """Sends one call with several prompts, if the cluster has room for it."""
        priority = self._rng.choice([0.5, 0.5, 0.0, 1.0])
        tasks = [
            replace(self._random_task(), priority=priority) for _ in range(self._rng.randint(2, 8))
        ]
        try:
            self._cluster.dispatcher.require_capacity_for(
                len(tasks), sum(len(tokenized.prompt_token_ids) for tokenized in tasks)
            )
        except BatonError:
            return
        request = Request(streaming=self._rng.random() < 0.6)
        entries = [
            _new_request(replace(request, input_token_ids=tokenized.prompt_token_ids), tokenized)
            for tokenized in tasks
        ]
        self._cluster.submit_paced(entries)

    def random_request(self) -> NewRequest:
        rng = self._rng
        tokenized = self._random_task()
        stop = []
        if rng.random() < 0.25:
            guesses = [each if rng.random() < 0.8 else 0 for each in reference(tokenized, [])[0]]
            tokenized = replace(tokenized, draft=Draft(token_ids=guesses))
        if rng.random() < 0.4:
            tokens, _ = reference(tokenized, [])
            last = rng.randrange(min(len(tokens), 3))
            if rng.random() < 0.5:
                tokenized = replace(tokenized, end_ids=[tokens[last]])
            else:  # which only the orchestrator can see
                stop = ["".join(map(text_of, tokens[max(0, last - 1) : last + 1]))]
        is_split = rng.random() < self._habits.two_phases
        is_timed = rng.random() < self._habits.allotted_time
        request = Request(
            input_token_ids=tokenized.prompt_token_ids,
            stop=stop,
            streaming=rng.random() < 0.6,
            allotted_time_ms=2000 * rng.random() ** 2 if is_timed else None,
            type=RequestType.CONTEXT_ONLY if is_split else RequestType.CONTEXT_AND_GENERATION,
        )
        return _new_request(request, tokenized)

    def _random_task(self) -> TokenizedRequest:
        rng = self._rng
        prefix = rng.choice(self._prefixes)[: rng.choice([0, rng.randint(1, 32)])]
        prompt = prefix + [rng.randrange(VOCABULARY) for _ in range(rng.randint(not prefix, 9))]
        del prompt[self._prompt_limit - 1 :]
        return TokenizedRequest(
            prompt_token_ids=prompt,
            max_tokens=min(rng.choice([1, 2, 3, 5, 8, 14]), self._max_seq_len - len(prompt)),
            sampling=SamplingParams(seed=next(self._seeds)),
            priority=rng.choice([0.5, 0.5, 0.0, 1.0, rng.random()]),
            retention=self._random_retention() if rng.random() < 0.3 else None,
            reports_added_blocks=rng.random() < 0.2,
        )

    def _random_retention(self) -> Retention:
        rng = self._rng
        part = RetentionRange(
            start=rng.randrange(12),
            priority=rng.choice([0, 32, 90]),
            duration_ms=rng.choice([None, 300]),
        )
        return Retention(ranges=[part], generated_priority=rng.choice([None, 0, 100]))

    def _random_worker(self, phase: Role) -> int | None:
        if self._rng.random() >= self._habits.named_worker:
            return None
        records = self._cluster.dispatcher.workers.values()
        pool = [each for role in (phase, Role.MIXED) for each in records if each.role is role]
        index = self._rng.randrange(len(pool))
        return index if pool[index].state is WorkerState.READY else None

    def _on_response(self, response: Response) -> None:
        params = response.result and response.result.context_phase_params
        if params and self._rng.random() >= self._habits.never_collected:
            request = self._requests[response.global_id].for_generation(params)
            for _ in range(1 + (self._rng.random() < 0.1)):  # a second use must be refused
                self._cluster.clock.after(self._rng.random() ** 4, self._continue, request)

    def _continue(self, request: Request) -> None:
        self._cluster.submit(request, self._random_worker(Role.GENERATION))


def _new_request(request: Request, tokenized: TokenizedRequest) -> NewRequest:
    return build_new_request(
        request,
        tokenized,
        lambda index: SequenceOutput(request, tokenized, index, ToyDetokenizer()),
    )
