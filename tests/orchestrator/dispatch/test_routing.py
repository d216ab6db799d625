"""Where the cache-aware router sends requests, and how it learns what the workers have."""

import random
from collections import Counter

import pytest

from baton import KvEventKind, OutputConfig, RequestType
from baton.messages import (
    Admitted,
    Generate,
    KvChange,
    ListCachedBlocks,
    Prefill,
    PrefillProgress,
    TokenizedRequest,
    WorkerReport,
    WorkerStats,
)
from orchestrator.dispatch.routing.hashed_prompt import HashedPrompt
from orchestrator.dispatch.routing.prefix_index import ASK_AGAIN_S
from orchestrator.dispatch.routing.routers import REQUEST_COST, CacheAwareRouter
from tests.support.dispatching import ScriptedCluster
from tests.support.pipeline import new_request

FOUR_AND_TWO = {"context_servers": {"num_instances": 4}, "generation_servers": {"num_instances": 2}}
LOCAL = FOUR_AND_TWO | {"conditional_disagg_config": {"max_local_prefill_length": 100}}


def tokens(length, seed):
    return random.Random(seed).choices(range(1000), k=length)


def prompt_of(token_ids):
    prompt = HashedPrompt(TokenizedRequest([*token_ids, 0], 1))
    prompt.compute_hashes([1])
    return prompt


class Caches(ScriptedCluster):
    """A cluster whose workers' prefix caches a test fills. A block has one token."""

    def change(self, worker, kind, token_ids, lost=0):
        count = (
            0
            if kind is KvEventKind.CREATED
            else self.workers[worker].stats.num_kv_changes + 1 + lost
        )
        change = KvChange(kind, prompt_of(token_ids).hashes[1])
        self.on_report(worker, WorkerReport([], WorkerStats(num_kv_changes=count), [change]))

    def store(self, worker, token_ids, **options):
        self.change(worker, KvEventKind.STORED, token_ids, **options)

    def start(self, token_ids, batch=False, output=None, **options):
        self.submit(
            [new_request(TokenizedRequest(token_ids, 4, output_config=output), **options)],
            batch=batch,
        )
        return self.req_states()[-1]

    def serve(self, token_ids):
        """Routes a prompt, has its workers cache it, and returns their names."""
        req_state = self.start(token_ids)
        self.cancel(req_state.key.global_id, None)
        for worker in req_state.workers:
            self.store(worker.name, token_ids)
        return tuple(worker.name for worker in req_state.workers)


def test_the_choice_is_the_cheapest_of_all():
    rng = random.Random(0)
    for _ in range(100):
        cluster = Caches({"mixed_servers": {"num_instances": 8}})
        token_ids = tokens(199, 0)
        costs = {}
        for worker in cluster.workers.values():
            held = rng.randrange(200)
            cluster.store(worker.name, token_ids[:held])
            worker.load_estimate.queued_tokens = rng.randrange(300)
            worker.requests = set(range(rng.randrange(3)))
            costs[worker] = (
                worker.load_estimate.queued_tokens
                + REQUEST_COST * len(worker.requests)
                + 3 * (200 - held)
            )
        picked = CacheAwareRouter(miss_cost=3).pick(list(costs), prompt_of(token_ids))
        assert costs[picked] == min(costs.values())


def test_every_turn_of_a_chat_stays_with_its_workers_and_new_chats_spread():
    cluster = Caches(FOUR_AND_TWO)
    chats = [tokens(900, seed) for seed in range(8)]
    first = [cluster.serve(chat[:30]) for chat in chats]
    assert set(Counter(context for context, _ in first).values()) == {2}
    for length in range(60, 900, 30):
        assert [cluster.serve(chat[:length]) for chat in reversed(chats)] == first[::-1]


@pytest.mark.parametrize("settings", [FOUR_AND_TWO, LOCAL, {"mixed_servers": {"num_instances": 4}}])
@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.slow
def test_a_prefix_that_all_share_piles_nothing_up(settings, at_once):
    cluster = Caches(settings)
    shared = tokens(500, 0)
    served = Counter()
    cluster.serve([*shared, 1])
    for seed in range(1, 64 if at_once else 400):
        prompt = shared + tokens(10, seed)
        if at_once:
            served.update({worker.name for worker in cluster.start(prompt).workers})
        else:
            served.update(set(cluster.serve(prompt)))
    roles = ("generation", "mixed") if settings is LOCAL else ("context", "generation", "mixed")
    for role in roles:
        counts = [served[name] for name in cluster.workers if name.startswith(role)]
        assert max(counts, default=0) * len(counts) <= 1.3 * sum(counts), served


def test_a_prompt_that_is_still_being_computed_attracts_prompts_with_its_prefix():
    cluster = Caches(FOUR_AND_TWO)
    document = tokens(500, 0)
    first, second, other = map(cluster.start, ([*document, 1], [*document, 2], tokens(500, 1)))
    assert first.context is second.context is not other.context


def test_a_dozen_questions_on_a_long_document_cause_no_copy_even_if_the_first_is_cancelled():
    cluster = Caches(FOUR_AND_TWO)
    document = tokens(2000, 0)
    req_states = [cluster.start(document + tokens(12, seed)) for seed in range(1, 4)]
    cluster.cancel(req_states[0].key.global_id, None)
    req_states += [cluster.start(document + tokens(12, seed)) for seed in range(4, 13)]
    [worker] = {req_state.context for req_state in req_states}
    others = worker.load_estimate.queued_tokens - 12
    for event in (
        Admitted(req_states[1].key, 0, 2012, cached_tokens=0, num_new_blocks=1),
        PrefillProgress(req_states[1].key, 500),
    ):
        cluster.report(worker.name, event)
    assert worker.load_estimate.queued_tokens - others == pytest.approx(1512, abs=8)


def test_a_long_queue_outweighs_a_short_hit():
    cluster = Caches(FOUR_AND_TWO)
    cluster.store("context-0", tokens(50, 0))
    cluster.submit([new_request(TokenizedRequest(tokens(1000, 1), 4))], worker=0)
    assert cluster.start(tokens(60, 0)).context.name != "context-0"


def test_evicted_blocks_and_a_dead_workers_attract_nothing():
    cluster = Caches(FOUR_AND_TWO)
    prompt = tokens(50, 0)
    for worker, length in (("context-1", 20), ("context-2", 50), ("context-3", 50)):
        cluster.store(worker, prompt[:length])
    cluster.change("context-2", KvEventKind.REMOVED, prompt)
    cluster.on_worker_lost("context-3", "killed")
    cluster.replace("context-3")
    assert cluster.start(prompt).context.name == "context-1"


def test_after_a_lost_event_the_worker_is_asked_until_it_has_listed_its_blocks():
    cluster = Caches(FOUR_AND_TWO)
    evicted = tokens(50, 0)
    kept = tokens(50, 1)
    cluster.store("context-2", evicted)
    assert cluster.sent(ListCachedBlocks) == []
    cluster.store("context-2", kept, lost=1)
    cluster.store("context-2", kept)
    assert cluster.sent(ListCachedBlocks) == [("context-2", ListCachedBlocks())]
    cluster.wait(ASK_AGAIN_S)
    cluster.store("context-2", kept)
    assert cluster.sent(ListCachedBlocks) == [("context-2", ListCachedBlocks())]
    cluster.change("context-2", KvEventKind.CREATED, [])
    cluster.store("context-2", kept)
    assert [cluster.serve(prompt)[0] for prompt in (evicted, kept)] == ["context-0", "context-2"]
    assert cluster.sent(ListCachedBlocks) == []


@pytest.mark.parametrize(
    ("num_new", "options", "is_local"),
    [
        (100, {}, True),
        (101, {}, False),
        (1, {"batch": True}, False),
        (1, {"type": RequestType.CONTEXT_ONLY}, False),
        (1, {"output": OutputConfig(prompt_log_probs=0)}, False),
    ],
)
def test_a_short_uncached_part_is_computed_where_the_rest_is(num_new, options, is_local):
    cluster = Caches(LOCAL)
    cluster.store("generation-1", tokens(300, 0))
    cluster.start(tokens(300 + num_new, 0), **options)
    [(worker, command)] = cluster.sent(Prefill, Generate)
    assert (worker, type(command)) == (
        ("generation-1", Generate) if is_local else ("context-0", Prefill)
    )


def test_a_short_chat_stays_with_its_cache_on_the_busier_worker():
    cluster = Caches(LOCAL)
    for seed in range(1, 9):
        cluster.store("generation-1", tokens(48, seed))
    assert {cluster.start(tokens(100, seed)).context.name for seed in range(1, 9)} == {
        "generation-1"
    }
