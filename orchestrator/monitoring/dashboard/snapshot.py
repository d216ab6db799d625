"""All that the page shows, as JSON. Only the page reads it, so the two change together."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median
from typing import Any

from baton.config import ClusterConfig
from orchestrator.dispatch.dispatcher import Dispatcher
from orchestrator.monitoring.dashboard.headline import Headline, has_drained
from orchestrator.monitoring.dashboard.model_task import ModelTask
from orchestrator.monitoring.history import MAX_KEPT, History, TransferRecord
from orchestrator.monitoring.recorder import Recorder
from orchestrator.monitoring.status_table import display_state
from orchestrator.monitoring.summary import (
    RequestSummary,
    is_late,
    is_pausing,
    is_stalled,
    summarise,
)

WINDOW_S = 60.0
MAX_ROWS = 16  # of the timeline
MAX_PAIRS = 32  # more lines than that cannot be told apart
_SHOWN_OF_STATUS = ("name", "role", "node", "requests", "restarts", "last_death", "kv_blocks")

Json = dict[str, Any]


class Dashboard:
    """Takes the page's snapshots. It keeps only the headline's state from one to the next."""

    def __init__(
        self, config: ClusterConfig, dispatcher: Dispatcher[Recorder], task: ModelTask
    ) -> None:
        self._has_default_limits = config.slo is None
        self._dispatcher = dispatcher
        self._task = task
        self._headline = Headline(dispatcher, generates=task not in ("embed", "score"))

    def snapshot(self, status: Json, now: float) -> Json:
        """`status` is that of `/v1/cluster`. The page makes rates of the `counters` and of each worker's `busy_s`."""
        dispatcher = self._dispatcher
        history = dispatcher.observer.history
        measures = dispatcher.observer.measures
        slo = history.slo
        counters = measures and {
            "prompt_tokens": measures.prompt_tokens,
            "output_tokens": measures.output_tokens,
            "finished": measures.finished["stop"] + measures.finished["length"],
            "refused": measures.dropped["overloaded"] + measures.dropped["unavailable"],
        }
        ended = [each for each in history.requests if now - each.until <= WINDOW_S]
        held_back = set(dispatcher.held_back())
        num_stalled = sum(
            is_stalled(req_state, slo, now)
            for req_state in dispatcher.req_states()
            if req_state not in held_back
        )
        latency = _latency(ended, _count_missed_in_flight(dispatcher, now), now)
        trouble = _waiting_for_turns(len(held_back)) or _recent_trouble(ended, latency)
        verdict = self._headline.read(num_stalled, trouble, now)
        sides = [
            side._asdict() | {"load": side.load, "is_overloaded": side.is_overloaded}
            for side in verdict.sides
        ]
        return {
            "clock_s": now,
            "model": status["model"],
            "task": self._task,
            "adapters": status["adapters"],
            "draining": status["draining"],
            "drained": has_drained(dispatcher),
            "limits": {
                "ttft_ms": slo.ttft_ms,
                "gap_ms": slo.gap_ms,
                "are_defaults": self._has_default_limits,
            },
            "in_flight": dispatcher.num_running,
            "stalled": num_stalled,
            "counters": counters,
            "bottleneck": verdict._asdict() | {"sides": sides},
            "workers": [_worker(each, dispatcher, now) for each in status["workers"]],
            "transfers": _transfers(history, now),
            "latency": latency,
            "timeline": list(map(_row, _timeline(dispatcher, now))),
        }


def _worker(status: Json, dispatcher: Dispatcher[Recorder], now: float) -> Json:
    """`counts` and `busy_s` are None while the worker is being added, and if there are no metrics."""
    shown = {key: status[key] for key in _SHOWN_OF_STATUS}
    shown |= {
        "state": display_state(status, dispatcher.is_draining),
        "deaths": 0,
        "counts": None,
        "busy_s": None,
    }
    worker = dispatcher.workers.get(status["name"])
    if worker is None:
        return shown
    shown["deaths"] = worker.deaths
    recorder = dispatcher.observer
    if recorder.is_silent(worker, now):
        shown["state"] = "silent"
    if recorder.measures:
        counts = worker.stats.requests
        running = counts.context + counts.generation
        shown["counts"] = {
            "running": running,
            "transfer": counts.transfer,
            "waiting": counts.queued,
        }
        shown["busy_s"] = recorder.measures.workers[worker.name].step_seconds.total
    return shown


def _transfers(history: History, now: float) -> Json:
    recent = [each for each in history.transfers if now - each.landed_at <= WINDOW_S]
    by_pair: dict[tuple[str, str], list[TransferRecord]] = defaultdict(list)
    for each in recent:
        by_pair[each.sender, each.receiver].append(each)
    pairs: list[Json] = [
        {"from": sender, "to": receiver} | _totals(own)
        for (sender, receiver), own in by_pair.items()
    ]
    return _totals(recent) | {
        "window_s": now - recent[0].landed_at if len(recent) == MAX_KEPT else WINDOW_S,
        "num_pairs": len(pairs),
        "pairs": sorted(pairs, key=lambda pair: -pair["bytes"])[:MAX_PAIRS],
    }


def _totals(transfers: Sequence[TransferRecord]) -> Json:
    return {
        "count": len(transfers),
        "bytes": sum(each.num_bytes for each in transfers),
        "mean_ms": _ms(sum(each.delay_s for each in transfers) / len(transfers))
        if transfers
        else None,
    }


def _count_missed_in_flight(dispatcher: Dispatcher[Recorder], now: float) -> int:
    """The requests that have missed a limit however they end. In an outage none ends, so these must count."""
    slo = dispatcher.observer.history.slo
    return sum(
        req_state.timeline.has_had_long_gap
        or is_late(req_state.timeline, slo, now)
        or is_pausing(req_state, slo, now)
        for req_state in dispatcher.req_states()
    )


def _latency(ended: Sequence[RequestSummary], num_missed_in_flight: int, now: float) -> Json:
    judged = [each for each in ended if each.is_judged]
    return {
        "window_s": now - ended[0].until if len(ended) == MAX_KEPT else WINDOW_S,
        "judged": len(judged) + num_missed_in_flight,
        "within": sum(not each.misses for each in judged),
        "first_tokens": _chart([(now - each.until, each.first_token_s) for each in judged]),
        "tail_gaps": _chart([(now - each.until, each.tail_gap_s) for each in judged]),
    }


def _chart(ages_and_seconds: Sequence[tuple[float, float | None]]) -> Json:
    """A point is the seconds since a request ended, and its figure in milliseconds."""
    known = [(age_s, seconds) for age_s, seconds in ages_and_seconds if seconds is not None]
    return {
        "points": [(round(age_s, 3), _ms(seconds)) for age_s, seconds in known],
        "median_ms": _ms(median(seconds for _, seconds in known)) if known else None,
    }


def _waiting_for_turns(count: int) -> str:
    if count == 1:
        return "1 prompt of a list waits for its turn."
    return f"{count} prompts of lists wait for their turn." if count else ""


def _recent_trouble(ended: Sequence[RequestSummary], latency: Json) -> str:
    """A sentence on what has gone wrong lately though the workers have room, or an empty string."""
    for miss, words in (("failed", "failed"), ("pause", "paused in mid-answer")):
        count = sum(miss in each.misses for each in ended)
        if count:
            return f"{count} recent {'request' if count == 1 else 'requests'} {words}."
    return (
        "Most recent requests missed a limit." if latency["within"] < latency["judged"] / 2 else ""
    )


def _timeline(dispatcher: Dispatcher[Recorder], now: float) -> list[RequestSummary]:
    """Newest first. Of many in flight it takes an even sample, because the newest alone would all be queued."""
    history = dispatcher.observer.history
    req_states = dispatcher.req_states()
    num_live = min(len(req_states), max(MAX_ROWS // 2, MAX_ROWS - len(history.requests)))
    live = [
        summarise(req_states[row * len(req_states) // num_live], None, history.slo, now)
        for row in range(num_live)
    ]
    ended = list(history.requests)[num_live - MAX_ROWS :] if num_live < MAX_ROWS else []
    return sorted(
        live + ended, key=lambda each: (each.ending is None, each.global_id), reverse=True
    )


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
        "longest_gap_ms": _ms(request.longest_gap_s),
        "misses": request.misses,
    }


def _ms(seconds: float | None) -> float | None:
    return None if seconds is None else round(1000 * seconds, 2)
