"""The real dispatcher, roles and schedulers under seeded delays and faults, with a toy model in place of torch.

The toy KV of a position is a hash of all tokens up to it, and the next token is a hash of all the KV that is read.
So one wrong, stale or missing slot anywhere changes the answer.
"""

import random
from collections import defaultdict, deque
from dataclasses import replace
from itertools import accumulate, count, permutations

import pytest

from baton import FinishReason, RequestType
from baton.messages import Task, Token
from kv_transfer.plan import TransferPlanner
from model_engine.kv_cache.manager import KvCacheManager
from model_engine.scheduler import Scheduler
from orchestrator.requests.dispatcher import Dispatcher
from orchestrator.requests.routing import WorkerRecord
from orchestrator.supervision import wire
from tests.support.pipeline import layout, new_request, worker
from worker_process.core import WorkerCore

BLOCK, GROUPS, VOCABULARY = 4, 2, 1000
COMPLETE = {FinishReason.LENGTH, FinishReason.END_ID}


def toy_kv(tokens):
    return list(accumulate(tokens, lambda before, token: hash((before, token)), initial=0))[1:]


def reference(task):
    tokens = list(task.prompt)
    for _ in range(task.max_tokens):
        tokens.append(hash(tuple(toy_kv(tokens) * GROUPS)) % VOCABULARY)
        if tokens[-1] in task.end_ids:
            break
    return tokens[len(task.prompt) :]


class ToyWorker:
    def __init__(self, name, rng, clock, looks_ahead):
        cache = KvCacheManager(rng.randint(10, 30), BLOCK, reuse=rng.random() < 0.8, num_groups=GROUPS)
        scheduler = Scheduler(cache, rng.randint(1, 6), rng.randint(1, 20), looks_ahead)
        self.core = WorkerCore(name, scheduler, TransferPlanner(BLOCK, [1, 2], 4), clock, 50, 20)
        self.blocks = defaultdict(lambda: [-1] * BLOCK)  # by (group, block)
        self.inbox, self.outbox, self.plans = deque(), deque(), deque()
        self.drawn, self.num_carried = [], 0
        # Pieces overtake only steps that are slower than messages.
        self.speed = 1 if name.startswith("generation") else rng.choice([0.1, 1])

    def execute(self, plan):
        """A step runs only when it is applied, so KV that is sent any earlier is wrong."""
        drawn_before, drawn = self.drawn, []
        self.drawn = drawn
        for chunk in plan.chunks:
            token_ids = chunk.token_ids if chunk.carried_from is None else [drawn_before[chunk.carried_from]]
            self.num_carried += chunk.carried_from is not None
            read = []
            for group, table in enumerate(chunk.block_tables):
                kv = [self.blocks[group, table[at // BLOCK]][at % BLOCK] for at in range(chunk.start)]
                for at, token in enumerate(token_ids, chunk.start):
                    kv.append(hash((kv[-1] if kv else 0, token)))
                    self.blocks[group, table[at // BLOCK]][at % BLOCK] = kv[-1]
                read += kv
            if chunk.draw:
                drawn.append(hash(tuple(read)) % VOCABULARY)
        return drawn


class ToyLinkEnd:
    epoch = 0

    def __init__(self):
        self.posted, self.closed = deque(), False
        self.last_progress = 0.0

    def post(self, transfer):
        self.posted.append(transfer)

    def drop(self, transfer):
        transfer.dropped = True

    def close(self):
        self.closed = True


class Simulation:
    def __init__(self, seed, faults, looks_ahead):
        self.rng = rng = random.Random(seed)
        self.now, self.faults = 0.0, faults
        mixed = rng.randint(0, 1)
        config = layout(*([worker()] * n for n in (rng.randint(1 - mixed, 2), rng.randint(1 - mixed, 2), mixed)))
        records = [WorkerRecord(name, role) for name, role, _ in config.workers()]
        self.dispatcher = Dispatcher(config, records, count(1), lambda: self.now)
        self.workers = {record.name: ToyWorker(record.name, rng, lambda: self.now, looks_ahead) for record in records}
        self.links = {}
        for one, other in permutations(records, 2):
            if one.role.sends_to(other.role):
                self.links[one.name, other.name] = ends = ToyLinkEnd(), ToyLinkEnd()
                self.workers[one.name].core.context.add_link(other.name, ends[0])
                self.workers[other.name].core.generation.add_link(one.name, ends[1])
        self.tasks, self.requests, self.tokens, self.endings = {}, {}, defaultdict(list), {}
        self.parked = []
        self.have_first_token, self.sent_early = set(), set()

    def run(self):
        prefixes = [[self.rng.randrange(VOCABULARY) for _ in range(20)] for _ in range(2)]
        load = self.rng.choice([0.01, 0.01, 0.03])
        for _ in range(3000):
            if self.rng.random() < load and self.dispatcher.can_serve:
                self.submit(self.rng.choice(prefixes)[: self.rng.randint(0, 20)])
                self.deliver()
            if self.faults and self.rng.random() < 0.01:
                self.inject_fault()
            self.advance()
        for turn in range(200_000):
            if len(self.endings) == len(self.tasks) and turn > 500:
                break
            self.now += 0.02 if self.faults else 0  # without faults, nothing may depend on a deadline
            self.advance()
        for _ in range(2000):
            self.now += 0.1 if self.faults else 0
            self.advance()

    def submit(self, prefix):
        prompt = prefix + [self.rng.randrange(VOCABULARY) for _ in range(self.rng.randint(not prefix, 6))]
        kind = self.rng.choice([RequestType.CONTEXT_AND_GENERATION] * 3 + [RequestType.CONTEXT_ONLY])
        task = Task(prompt, self.rng.randint(1, 12))
        if self.rng.random() < 0.3:
            task = replace(task, end_ids=[self.rng.choice(reference(task)[:2])])
        new = new_request(task, streaming=self.rng.random() < 0.5, type=kind)
        [ticket] = self.dispatcher.submit([new])
        self.tasks[ticket.global_id], self.requests[ticket.global_id] = new.task, new.request

    def inject_fault(self):
        rng, dice = self.rng, self.rng.random()
        if dice < 0.7 and self.tasks:
            global_id = rng.choice(list(self.tasks)[-5:])
            self.drop_parked(global_id)
            self.dispatcher.cancel(global_id, owner=None)
        elif dice < 0.8:
            self.now += rng.choice([10, 60])
        elif dice < 0.85 and self.links:
            rng.choice(list(self.links.values()))[rng.randint(0, 1)].closed = True  # freezes it
        elif dice < 0.88 and len(self.workers) > 1:
            name = rng.choice(list(self.workers))
            del self.workers[name]
            self.dispatcher.on_worker_lost(name, "killed")
        self.deliver()

    def drop_parked(self, global_id):
        for params in [each for each in self.parked if each.global_id == global_id]:
            self.parked.remove(params)
            self.endings[global_id] = FinishReason.CANCELLED

    def advance(self):
        """One thing happens, chosen at random."""
        name = self.rng.choice(list(self.workers))
        toy, action = self.workers[name], self.rng.randrange(7)
        toy.core.check_deadlines()
        if action == 0:
            while toy.inbox and self.rng.random() < 0.9:
                toy.core.handle(toy.inbox.popleft())
        elif action == 1 and len(toy.plans) < 2 and (plan := toy.core.schedule()):
            toy.plans.append(plan)
        elif action == 2 and toy.plans and self.rng.random() < toy.speed:
            toy.core.apply(toy.execute(toy.plans.popleft()))
            self.have_first_token.update(event.key for event in toy.core._events if isinstance(event, Token))
        elif action == 3 and toy.core.has_events:
            toy.outbox.append(wire.encode_report(toy.core.take_report()))
        elif action == 4 and toy.outbox:
            self.dispatcher.on_report(name, wire.decode_report(toy.outbox.popleft()))
        elif action == 5 and self.links:
            self.move_piece(*self.rng.choice(list(self.links)))
        elif action == 6 and self.parked and self.rng.random() < 0.2:
            params = self.parked[0]
            if self.dispatcher.can_serve:
                self.dispatcher.submit([self.requests[self.parked.pop(0).global_id].for_generation(params)])
            else:
                self.drop_parked(params.global_id)
                self.dispatcher.cancel(params.global_id, owner=None)
        self.deliver()

    def move_piece(self, sender, receiver):
        out, into = self.links[sender, receiver]
        for end, name, role, peer in ((out, sender, "context", receiver), (into, receiver, "generation", sender)):
            if not end.posted:
                end.last_progress = self.now
            elif self.now - end.last_progress > 20 and name in self.workers:  # as a transport times out
                getattr(self.workers[name].core, role).close_link(peer)
        if out.closed or into.closed or not (out.posted and into.posted) or not {sender, receiver} <= set(self.workers):
            return
        out.last_progress = into.last_progress = self.now
        sent, received = out.posted.popleft(), into.posted.popleft()
        assert (sent.key, sent.piece) == (received.key, received.piece)  # no tags: the order must agree
        if sent.key not in self.have_first_token:
            self.sent_early.add(sent.key.global_id)
        if not received.dropped:
            for source, target in zip(sent.blocks, received.blocks, strict=True):
                group = sent.piece.group
                self.workers[receiver].blocks[group, target] = list(self.workers[sender].blocks[group, source])
        self.workers[sender].core.context.on_transferred(receiver, sent)
        self.workers[receiver].core.generation.on_transferred(sender, received)

    def deliver(self):
        commands, responses = self.dispatcher.take_decisions()
        for name, batch in commands.items():
            self.workers[name].inbox.extend(wire.decode_commands(wire.encode_commands(batch)))
        for response in responses:
            assert response.global_id not in self.endings
            result = response.result
            self.tokens[response.global_id] += result.output_token_ids[0] if result else []
            if result and result.context_phase_params:
                self.parked.append(result.context_phase_params)
            elif response.is_final:
                self.endings[response.global_id] = result.finish_reason if result else "error"


@pytest.mark.parametrize("looks_ahead", [False, True])
@pytest.mark.parametrize("faults", [False, True])
def test_every_request_ends_with_its_own_tokens_and_no_block_leaks(faults, looks_ahead):
    endings, endings_after_early_send, num_carried = set(), set(), 0
    for seed in range(looks_ahead, 200, 2):
        simulation = Simulation(seed, faults, looks_ahead)
        simulation.run()
        assert simulation.endings.keys() == simulation.tasks.keys(), seed
        for global_id, task in simulation.tasks.items():
            tokens, ending = simulation.tokens[global_id], simulation.endings[global_id]
            assert tokens == reference(task)[: None if ending in COMPLETE else len(tokens)], seed
            if global_id in simulation.sent_early:
                assert task.max_tokens > 1, seed
                assert simulation.requests[global_id].type is RequestType.CONTEXT_AND_GENERATION, seed
                endings_after_early_send.add("first token" if ending in COMPLETE and len(tokens) == 1 else ending)
        assert [
            toy.core.stats().kv_blocks.in_use
            for toy in simulation.workers.values()
            if toy.core.stats().kv_blocks.in_use
        ] == [], seed
        assert not any(record.requests for record in simulation.dispatcher.workers.values()), seed
        endings.update(simulation.endings.values())
        num_carried += sum(toy.num_carried for toy in simulation.workers.values())
    assert endings == COMPLETE | ({FinishReason.CANCELLED, "error"} if faults else set())
    assert endings_after_early_send == endings | {"first token"}
    assert bool(num_carried) == looks_ahead
