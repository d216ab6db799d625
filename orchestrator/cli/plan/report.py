"""A plan as text, and its winner as a cluster YAML."""

import math
from dataclasses import asdict

import yaml

from baton.config import MAX_INSTANCES, ClusterConfig
from orchestrator.cli.plan.estimate import WITHIN_LIMITS
from orchestrator.cli.plan.goodput import GoodputResult, RateTrial
from orchestrator.cli.plan.planner import ORCHESTRATOR_TOKENS_PER_S, Plan
from orchestrator.cli.plan.profile import Profile
from orchestrator.utils.tables import aligned

_CLEAR_GAIN = 1.07  # as fine as the search for a rate goes


def basis_of(profile: Profile) -> str:
    if profile.is_measured:
        return f"Simulated from a profile of {profile.hardware}"
    return f"Simulated from the data sheet of the {profile.hardware}: estimates, not measurements"


def unit_of(profile: Profile) -> str:
    return "core" if profile.device == "cpu" else "GPU"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def plan_text(plan: Plan) -> str:
    search = plan.search
    traffic = search.traffic
    limits = search.limits
    rate = search.offered_rate
    header = ["LAYOUT", "GOODPUT", f"A {unit_of(search.profile).upper()}", "FIRST TOKEN", "GAP"]
    lines = [
        f"{basis_of(search.profile)}.",
        f"Requests have {traffic.mean_input:,.0f} tokens in and {traffic.mean_output:,.0f} out on average. "
        f"Of {len(plan.considered):,} layouts, {len(plan.results)} were simulated.",
        f"Goodput is the most requests/s at which {WITHIN_LIMITS:.0%} have a first token within "
        f"{limits.ttft_ms:g} ms and a p95 gap within {limits.gap_ms:g} ms.",
        f"The times are medians at {f'the offered {number(rate)} requests/s' if rate else 'that rate'}.",
        "",
        *aligned([[*header, "WITHIN LIMITS"], *(_row(plan, each) for each in plan.results)]),
        "",
        verdict(plan),
        *_warnings(plan),
    ]
    return "\n".join(lines)


def verdict(plan: Plan) -> str:
    split = plan.best(is_split=True)
    mixed = plan.best(is_split=False)
    if not any(each.layout.is_split for each in plan.considered):
        return "There are too few devices for a split."
    if split is None or mixed is None:
        summary, lacking = ("helps", "mixed") if split else ("does not help", "split")
        return f"The split {summary}: no {lacking} layout meets the limits."
    gain = split.goodput / mixed.goodput
    summary = (
        "helps" if gain > _CLEAR_GAIN else "does not help" if gain <= 1 else "does not clearly help"
    )
    return (
        f"The split {summary}: its best goodput is {gain:.2f} times that of the best mixed layout."
    )


def winner_yaml(plan: Plan, model: str) -> str:
    search = plan.search
    layout = plan.results[0].layout
    settings = (
        {"model": model} | layout.settings(search.profile.device) | {"slo": asdict(search.limits)}
    )
    places = 2 * sum(side.workers for side in layout.sides) * layout.max_batch_size
    for key, needed in {
        "max_queue_size": places,
        "max_queue_tokens": round(places * search.traffic.mean_input),
    }.items():
        if needed > getattr(ClusterConfig, key):
            settings[key] = needed
    comment = f"# Chosen by `baton plan`, which simulated a goodput of {number(plan.results[0].goodput)} requests/s.\n"
    return comment + yaml.safe_dump(settings, sort_keys=False)


def _row(plan: Plan, result: GoodputResult) -> list[str]:
    trial = result.offered if plan.search.offered_rate else result.best
    rates = [number(result.goodput), number(result.goodput / plan.devices)]
    missing = ["-", "-", "saturated" if plan.search.offered_rate else "-"]
    return [
        result.layout.describe(plan.search.profile.device),
        *rates,
        *(_latencies(trial) if trial else missing),
    ]


def _latencies(trial: RateTrial) -> list[str]:
    return [
        f"{number(trial.ttft_ms)} ms",
        f"{number(trial.gap_ms)} ms",
        f"{trial.within_limits:.0%}",
    ]


def _warnings(plan: Plan) -> list[str]:
    goodput = plan.results[0].goodput
    offered = plan.search.offered_rate
    lines = []
    if offered and offered > goodput:
        needed = f"{math.ceil(plan.devices * offered / goodput):,} {unit_of(plan.search.profile)}s"
        lines.append(
            f"No layout carries the offered {number(offered)} requests/s. That takes about {needed}."
        )
    if plan.devices > MAX_INSTANCES:
        lines.append(
            f"A side has at most {MAX_INSTANCES:,} workers, so smaller clusters may do better with narrower ones."
        )
    if goodput > plan.orchestrator_rate:
        clusters = math.ceil(goodput / plan.orchestrator_rate)
        lines.append(
            f"One orchestrator streams about {ORCHESTRATOR_TOKENS_PER_S:,} tokens/s, which here is "
            f"{number(plan.orchestrator_rate)} requests/s. The whole goodput takes {clusters} clusters behind a proxy."
        )
    return lines
