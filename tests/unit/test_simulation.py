"""The real dispatcher, roles and schedulers under seeded delays and faults, with a toy model in place of torch.

The toy KV of a position is a hash of all tokens up to it, and the next token is a hash of all the KV that is read.
So one wrong, stale or missing slot anywhere changes the answer.
"""

import random
from collections import Counter, defaultdict, deque
from itertools import accumulate, count, permutations

import pytest

from baton import FinishReason, RequestType
from baton.messages import Task
from kv_transfer.plan import TransferPlanner
from model_engine.kv_cache.manager import KvCacheManager
from model_engine.scheduler import Scheduler
from orchestrator.requests.dispatcher import Dispatcher
from orchestrator.requests.routing import WorkerRecord
from orchestrator.supervision import wire
from tests.support.pipeline import layout, new_request, worker
from worker_process.core import WorkerCore

BLOCK, GROUPS, VOCABULARY = 4, 2, 1000


def toy_kv(tokens):
    return list(accumulate(tokens, lambda before, token: hash((before, token)), initial=0))[1:]


def reference(task):
    tokens = list(task.prompt)
    for _ in range(task.max_tokens):
        tokens.append(hash(tuple(toy_kv(tokens) * GROUPS)) % VOCABULARY)
    return tokens[len(task.prompt) :]


class ToyWorker:
    def __init__(self, name, rng, clock):
        cache = KvCacheManager(rng.randint(10, 30), BLOCK, reuse=rng.random() < 0.8, num_groups=GROUPS)
        scheduler = Scheduler(cache, max_batch_size=rng.randint(1, 6), max_num_tokens=rng.randint(1, 20))
        self.core = WorkerCore(name, scheduler, TransferPlanner(BLOCK, [1, 2], 4), clock, 50, 20)
        self.blocks = defaultdict(lambda: [-1] * BLOCK)  # by (group, block)
        self.inbox, self.outbox, self.plans = deque(), deque(), deque()

    def execute(self, plan):
        drawn = []
        for chunk in plan.chunks:
            read = []
            for group, table in enumerate(chunk.block_tables):
                kv = [self.blocks[group, table[at // BLOCK]][at % BLOCK] for at in range(chunk.start)]
                for at, token in enumerate(chunk.token_ids, chunk.start):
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
    def __init__(self, seed, faults):
        self.rng = rng = random.Random(seed)
        self.now, self.faults = 0.0, faults
        mixed = rng.randint(0, 1)
        config = layout(*([worker()] * n for n in (rng.randint(1 - mixed, 2), rng.randint(1 - mixed, 2), mixed)))
        records = [WorkerRecord(name, role) for name, role, _ in config.workers()]
        self.dispatcher = Dispatcher(config, records, count(1), lambda: self.now)
        self.workers = {record.name: ToyWorker(record.name, rng, lambda: self.now) for record in records}
        self.links = {}
        for one, other in permutations(records, 2):
            if one.role.sends_to(other.role):
                self.links[one.name, other.name] = ends = ToyLinkEnd(), ToyLinkEnd()
                self.workers[one.name].core.context.add_link(other.name, ends[0])
                self.workers[other.name].core.generation.add_link(one.name, ends[1])
        self.tasks, self.requests, self.tokens, self.endings = {}, {}, defaultdict(list), {}
        self.parked = []

    def run(self):
        prefixes = [[self.rng.randrange(VOCABULARY) for _ in range(20)] for _ in range(2)]
        for _ in range(3000):
            if self.rng.random() < 0.01 and self.dispatcher.can_serve:
                self.submit(self.rng.choice(prefixes)[: self.rng.randint(0, 20)])
            if self.faults and self.rng.random() < 0.01:
                self.inject_fault()
            self.advance()
        for turn in range(50_000):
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
        new = new_request(Task(prompt, self.rng.randint(1, 12)), streaming=self.rng.random() < 0.5, type=kind)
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
        elif action == 2 and toy.plans:
            toy.core.apply(toy.execute(toy.plans.popleft()))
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


@pytest.mark.parametrize("faults", [False, True])
def test_every_request_ends_with_its_own_tokens_and_no_block_leaks(faults):
    endings, bytes_moved = Counter(), 0
    for seed in range(150):
        simulation = Simulation(seed, faults)
        simulation.run()
        assert simulation.endings.keys() == simulation.tasks.keys(), seed
        for global_id, task in simulation.tasks.items():
            tokens, ending = simulation.tokens[global_id], simulation.endings[global_id]
            assert tokens == reference(task)[: None if ending is FinishReason.LENGTH else len(tokens)], seed
        assert [
            toy.core.stats().kv_blocks.in_use
            for toy in simulation.workers.values()
            if toy.core.stats().kv_blocks.in_use
        ] == [], seed
        assert not any(record.requests for record in simulation.dispatcher.workers.values()), seed
        endings.update(simulation.endings.values())
        bytes_moved += sum(toy.core.stats().kv_bytes_received for toy in simulation.workers.values())
    assert endings.keys() == (
        {FinishReason.LENGTH, FinishReason.CANCELLED, "error"} if faults else {FinishReason.LENGTH}
    )
    assert bytes_moved > 0
