"""All that the page shows, as JSON. Only the page reads it, so the two change together."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from baton.config import ClusterConfig
from orchestrator.dashboard.bottleneck import find_bottleneck
from orchestrator.monitoring.history import MAX_KEPT, History, Transfer
from orchestrator.monitoring.summary import RequestSummary, summarise
from orchestrator.requests.dispatcher import Dispatcher
from orchestrator.requests.workers import State

WINDOW_S = 60.0
MAX_ROWS = 16  # of the timeline
MAX_PAIRS = 32  # more lines than that cannot be told apart

Json = dict[str, Any]


def take_snapshot(config: ClusterConfig, dispatcher: Dispatcher, status: Json, now: float) -> Json:
    """`status` is that of `/v1/cluster`. The page makes rates of the `counters` and of each worker's `busy_s`."""
    history, measures = dispatcher.recorder.history, dispatcher.recorder.measures
    counters = measures and {
        "prompt_tokens": measures.prompt_tokens,
        "output_tokens": measures.output_tokens,
        "refused": measures.dropped["overloaded"] + measures.dropped["unavailable"],
    }
    return {
        "clock_s": now,
        "model": status["model"],
        "adapters": status["adapters"],
        "draining": status["draining"],
        "limits": {"ttft_ms": history.slo.ttft_ms, "gap_ms": history.slo.gap_ms, "are_defaults": config.slo is None},
        "in_flight": dispatcher.num_running,
        "counters": counters,
        "bottleneck": _bottleneck(dispatcher, now),
        "workers": [_worker(each, dispatcher) for each in status["workers"]],
        "transfers": _transfers(history, now),
        "latency": _latency(history, now),
        "timeline": list(map(_row, _timeline(dispatcher, now))),
    }


def _bottleneck(dispatcher: Dispatcher, now: float) -> Json:
    recorder, workers = dispatcher.recorder, dispatcher.workers.values()
    demand = recorder.demand.read(workers, now) if recorder.measures else None
    ready_roles = [each.role for each in workers if each.state is State.READY]
    verdict = find_bottleneck(demand, ready_roles, dispatcher.num_running)
    return verdict._asdict() | {"sides": [side._asdict() | {"load": side.load} for side in verdict.sides]}


def _worker(status: Json, dispatcher: Dispatcher) -> Json:
    shown = {key: status[key] for key in ("name", "role", "state", "node", "restarts", "kv_blocks")}
    if (worker := dispatcher.workers.get(status["name"])) is None:  # it is still being added
        return shown | {"running": 0, "waiting": 0, "busy_s": None}
    counts, measures = worker.stats.requests, dispatcher.recorder.measures
    busy_s = measures.workers[worker.name].step_seconds.total if measures else None
    return shown | {"running": counts.context + counts.generation, "waiting": counts.queued, "busy_s": busy_s}


def _transfers(history: History, now: float) -> Json:
    recent = [each for each in history.transfers if now - each.landed_at <= WINDOW_S]
    by_pair: dict[tuple[str, str], list[Transfer]] = defaultdict(list)
    for each in recent:
        by_pair[each.sender, each.receiver].append(each)
    pairs: list[Json] = [{"from": sender, "to": receiver} | _totals(own) for (sender, receiver), own in by_pair.items()]
    return _totals(recent) | {
        "window_s": now - recent[0].landed_at if len(recent) == MAX_KEPT else WINDOW_S,
        "num_pairs": len(pairs),
        "pairs": sorted(pairs, key=lambda pair: -pair["bytes"])[:MAX_PAIRS],
    }


def _totals(transfers: Sequence[Transfer]) -> Json:
    return {
        "count": len(transfers),
        "bytes": sum(each.num_bytes for each in transfers),
        "mean_ms": _ms(sum(each.delay_s for each in transfers) / len(transfers)) if transfers else None,
    }


def _latency(history: History, now: float) -> Json:
    """A point is the seconds since a request ended, and its figure in milliseconds."""
    recent = [each for each in history.requests if now - each.until <= WINDOW_S]
    judged = [(round(now - each.until, 3), each) for each in recent if each.is_judged]
    return {
        "window_s": now - recent[0].until if len(recent) == MAX_KEPT else WINDOW_S,
        "judged": len(judged),
        "within": sum(not each.misses for _, each in judged),
        "first_tokens": [(age, _ms(each.first_token_s)) for age, each in judged if each.first_token_s is not None],
        "tail_gaps": [(age, _ms(each.tail_gap_s)) for age, each in judged if each.tail_gap_s is not None],
    }


def _timeline(dispatcher: Dispatcher, now: float) -> list[RequestSummary]:
    """Newest first. Of many in flight it takes an even sample, because the newest alone would all be queued."""
    history, flights = dispatcher.recorder.history, dispatcher.flights()
    num_live = min(len(flights), max(MAX_ROWS // 2, MAX_ROWS - len(history.requests)))
    live = [summarise(flights[row * len(flights) // num_live], None, history.slo, now) for row in range(num_live)]
    ended = list(history.requests)[num_live - MAX_ROWS :] if num_live < MAX_ROWS else []
    return sorted(live + ended, key=lambda each: (each.ending is None, each.global_id), reverse=True)


def _row(request: RequestSummary) -> Json:
    return {
        "global_id": str(request.global_id),
        "ending": request.ending,
        "workers": request.workers,
        "prompt_tokens": request.prompt_tokens,
        "output_tokens": request.output_tokens,
        "failovers": request.failovers,
        "spans": [(span.phase, _ms(span.start), _ms(span.end)) for span in request.spans],
        "first_token_ms": _ms(request.first_token_s),
        "tail_gap_ms": _ms(request.tail_gap_s),
        "misses": request.misses,
    }


def _ms(seconds: float | None) -> float | None:
    return None if seconds is None else round(1000 * seconds, 2)
