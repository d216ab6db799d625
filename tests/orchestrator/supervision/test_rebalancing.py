"""Resize plans, the autoscaling policy, and both together in the simulator."""

import random
from collections import Counter

import pytest

from baton import ConfigError, load_config
from baton.config import Role
from benchmarks.planning.swings import build_swinging_traffic, simulate_layout
from orchestrator.cli.bench.timing import LatencyLimits
from orchestrator.cli.bench.workload import RequestShape, with_poisson_arrivals
from orchestrator.cli.plan.replay import Replay
from orchestrator.monitoring.demand import Demand
from orchestrator.supervision.autoscale_policy import AutoscalePolicy, obstacles_to_role_changes
from orchestrator.supervision.resize import initial_members, plan_resize
from tests.support.planning import PROFILE, split

CONTEXT, GENERATION, MIXED = Role
LOOKUP = {"speculative_config": {"decoding_type": "NGram"}}


def counts(context=0, generation=0, mixed=0):
    return {CONTEXT: context, GENERATION: generation, MIXED: mixed}


def make_config(context=0, generation=0, mixed=0, **settings):
    numbers = {
        f"{role.section_key}.num_instances": count
        for role, count in counts(context, generation, mixed).items()
    }
    return load_config(settings, numbers)


def plan_for(config, wanted, members=None, may_take=lambda *_: True):
    return plan_resize(config, members or initial_members(config), wanted, may_take)


def test_any_run_of_sizes_is_reached_with_the_fewest_starts():
    rng = random.Random(0)
    config = make_config(2, 2)
    members = initial_members(config)
    for _ in range(200):
        wanted = counts(rng.randint(1, 4), rng.randint(1, 4), rng.choice([0, 0, 2]))
        resize = plan_for(config, wanted, members)
        before = {member.name: member.role for member in members}
        after = {member.name: member.role for member in resize.members}
        assert Counter(after.values()) == +Counter(wanted)
        growth = sum(wanted.values()) - len(members)
        assert (len(resize.added), len(resize.removed)) == (max(growth, 0), max(-growth, 0))
        assert resize.new_roles == {
            name: after[name] for name in before.keys() & after if before[name] != after[name]
        }
        assert not {before[name] for name in resize.new_roles} & set(resize.new_roles.values())
        members = resize.members


def test_a_worker_goes_back_to_its_first_role_before_another_leaves_its_own():
    config = make_config(2, 2)
    there = plan_for(config, counts(3, 1))
    assert there.new_roles == {"generation-1": CONTEXT}
    assert plan_for(config, counts(2, 2), there.members).new_roles == {"generation-1": GENERATION}
    assert plan_for(config, counts(3, 2), there.members).added == ["generation-2"]


@pytest.mark.parametrize(
    ("settings", "may_take", "obstacles"),
    [
        ({"generation_servers": {"tensor_parallel_size": 2}}, True, ["tensor_parallel_size"]),
        (LOOKUP, True, ["speculative_config"]),  # a context worker has not loaded it
        ({}, False, []),
    ],
)
def test_a_worker_that_does_not_suit_the_role_is_replaced(settings, may_take, obstacles):
    config = make_config(2, 1, **settings)
    resize = plan_for(config, counts(1, 2), may_take=lambda *_: may_take)
    assert resize[1:] == (["generation-1"], {}, ["context-1"])
    assert obstacles_to_role_changes(config) == obstacles


def run_policy(demand_at, seconds, sizes=(4, 4), settings=(), **autoscale):
    """Returns the time of each decision, with the counts after it."""
    config = make_config(*sizes, slo={}, autoscale=autoscale, **dict(settings))
    policy = AutoscalePolicy(config)
    current = counts(*sizes)
    made = []
    for now in range(seconds):
        if decision := policy.decide(current, Demand(*demand_at(now)), now):
            current = decision.applied_to(current)
            policy.on_done(decision, now)
            made.append((now, *filter(None, current.values())))
    return made


def test_a_lasting_need_moves_as_many_workers_as_it_takes_and_a_short_one_none():
    assert run_policy(lambda now: (5.5, 1), 100) == [(5, 6, 2)]
    assert run_policy(lambda now: (7, 1) if now % 10 < 4 else (3, 1), 100) == []


def test_noise_around_a_boundary_does_not_make_it_flap():
    rng = random.Random(0)

    def noisy_demand(now):
        return 4.5 * rng.uniform(0.9, 1.1), 3.5 * rng.uniform(0.9, 1.1)

    assert len(run_policy(noisy_demand, 3000)) <= 1


def test_a_change_stands_for_the_cooldown():
    assert run_policy(lambda now: (6, 1) if now < 8 else (1, 6), 100) == [(5, 6, 2), (35, 2, 6)]


def test_workers_come_and_go_only_within_the_bounds():
    def surge(now):
        return (9, 9) if now < 50 else (0, 0)

    assert run_policy(surge, 300) == []
    made = run_policy(surge, 300, min_workers=7, max_workers=10)
    assert [sum(sizes) for _, *sizes in made] == [9, 10, 9, 8, 7]
    assert run_policy(lambda now: (1.2, 1.5), 100, sizes=(0, 0, 1), max_workers=9) == [(5, 3)]


def test_a_bound_that_is_left_out_is_the_number_at_start_up():
    def totals(demand_at, **bound):
        return [sum(sizes) for _, *sizes in run_policy(demand_at, 400, **bound)]

    assert totals(lambda now: (5, 4) if now < 50 else (0, 0), max_workers=9) == [9, 8]
    assert totals(lambda now: (0, 0) if now < 50 else (9, 9), min_workers=7) == [7, 8]


def test_while_there_is_room_a_side_gives_up_only_what_it_can_spare():
    assert run_policy(lambda now: (9, 9), 100, max_workers=12) == [(5, 4, 6), (11, 6, 6)]
    assert run_policy(lambda now: (9, 2.5), 100, max_workers=12) == [(5, 5, 3), (11, 9, 3)]


def test_after_a_failed_add_it_asks_for_one_worker_and_then_for_more():
    policy = AutoscalePolicy(make_config(mixed=1, slo={}, autoscale={"max_workers": 9}))
    demand = Demand(3, 3)
    assert [policy.decide(counts(mixed=1), demand, now) for now in (0, 5)][-1].num_workers == 5
    policy.on_failed(5)
    *_, one = [policy.decide(counts(mixed=1), demand, now) for now in (6, 35)]
    policy.on_done(one, 35)
    *_, two = [policy.decide(counts(mixed=2), demand, now) for now in (36, 41)]
    assert (one.num_workers, two.num_workers) == (1, 2)


def test_a_change_by_hand_stands_for_the_cooldown():
    policy = AutoscalePolicy(make_config(2, 1, slo={}, autoscale={}))
    has_decided = [bool(policy.decide(counts(1, 2), Demand(1.8, 0.3), now)) for now in (0, 29, 30)]
    assert has_decided == [False, False, True]


def test_unlike_sides_get_a_new_worker_in_place_of_a_role_change():
    assert run_policy(lambda now: (4.5, 1), 30, settings=LOOKUP, max_workers=9) == [(5, 5, 4)]


def test_a_decision_gives_its_reason_and_a_failed_one_waits():
    policy = AutoscalePolicy(make_config(1, 2, slo={}, autoscale={}))
    made = [policy.decide(counts(1, 2), Demand(1.8, 0.3), now) for now in (0, 5)]
    assert str(made[1]).startswith(
        "changing 1 generation worker to context, because context needs 1.8 and has 1"
    )
    policy.on_failed(5)
    has_decided = [bool(policy.decide(counts(1, 2), Demand(1.8, 0.3), now)) for now in (6, 20, 35)]
    assert has_decided == [False, False, True]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"autoscale": {}}, "add slo"),
        ({"slo": {}, "autoscale": {"min_workers": 3}}, "starts with 2 workers"),
        ({"slo": {}, "autoscale": {}, "enable_metrics": False}, "needs enable_metrics"),
        (
            {"slo": {}, "autoscale": {}, "context_servers": {}, "mixed_servers": {}},
            "only mixed workers, or none",
        ),
        ({"slo": {"gap_ms": 0}}, "gap_ms must be from"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        load_config(settings)


@pytest.mark.parametrize("workers", [3, 5])
@pytest.mark.slow
def test_demand_is_what_the_costs_come_to_whatever_the_number_of_workers(workers):
    """A prompt takes 110 ms. Within 85% of the gap, a step has 24 decodes and takes 34 ms."""
    shapes = [RequestShape(100, 70, arrival_s=at / 20) for at in range(600)]
    replay = Replay(PROFILE, split(workers, workers), shapes, slo={"ttft_ms": 5000, "gap_ms": 40})
    replay.clock.run_for(29)
    dispatcher = replay.cluster.dispatcher
    demand = dispatcher.observer.demand.read(dispatcher.workers.values(), 29)
    assert demand == pytest.approx((20 * 0.11 / 0.85, 20 * 69 * 0.034 / 24), rel=0.1)


@pytest.mark.slow
def test_in_simulation_it_follows_a_swing_and_beats_every_fixed_split():
    limits = LatencyLimits(2500, 30)
    shapes = build_swinging_traffic(
        [RequestShape(300, 4), RequestShape(10, 200)], 7.5, phase_s=25, phases=2
    )
    settings = {"slo": vars(limits), "autoscale": {"window_seconds": 2, "cooldown_seconds": 5}}
    rebalanced = simulate_layout(PROFILE, shapes, limits, split(2, 2), settings)
    fixed = [
        simulate_layout(PROFILE, shapes, limits, split(count, 4 - count), {}).num_within_limits
        for count in (1, 2, 3)
    ]
    assert rebalanced.num_within_limits > 1.2 * max(fixed)
    assert 2 <= len(rebalanced.decisions) <= 3


def test_in_simulation_steady_traffic_settles():
    limits = LatencyLimits(1500, 30)
    shapes = with_poisson_arrivals([RequestShape(200, 12)] * 800, 9, seed=0)
    outcome = simulate_layout(
        PROFILE, shapes, limits, split(1, 3), {"slo": vars(limits), "autoscale": {}}
    )
    assert [decision for decision in outcome.decisions if "to context" not in decision] == []
    assert outcome.decisions
