"""Everything that the dashboard shows, as JSON. Only the page reads it, so both change together."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median
from typing import TYPE_CHECKING, Any, Literal

from baton.config import ClusterConfig
from orchestrator.dispatch.dispatcher import Dispatcher
from orchestrator.monitoring.dashboard.headline import HeadlineWriter, has_drained
from orchestrator.monitoring.history import MAX_HISTORY, History, TransferRecord
from orchestrator.monitoring.recorder import Recorder
from orchestrator.monitoring.status_table import display_state
from orchestrator.monitoring.summary import (
    RequestSummary,
    is_in_long_gap,
    is_stalled,
    missed_ttft,
    summarize_request,
)

if TYPE_CHECKING:
    from orchestrator.inputs.input_processor import InputProcessor

WINDOW_S = 60.0  # how far back the latency and transfer panels look
MAX_TIMELINE_ROWS = 16
MAX_PAIRS = 32  # pairs of workers in the transfer panel; more lines cannot be told apart
_STATUS_KEYS = ("name", "role", "node", "requests", "restarts", "last_death", "kv_blocks")

Json = dict[str, Any]
ModelTask = Literal["generate", "embed", "score", "transcribe"]


def model_task(input_processor: "InputProcessor") -> ModelTask:
    """Returns what the served model is for, which decides the panels that the page shows."""
    if input_processor.pooling_processor:
        return "score" if input_processor.pooling_processor.scores_by_default else "embed"
    return "transcribe" if input_processor.limits.kind == "speech_to_text" else "generate"


class Dashboard:
    """Takes the page's snapshots. It keeps only the headline's state from one to the next."""

    def __init__(
        self, config: ClusterConfig, dispatcher: Dispatcher[Recorder], task: ModelTask
    ) -> None:
        self._has_default_limits = config.slo is None
        self._dispatcher = dispatcher
        self._task = task
        self._headline = HeadlineWriter(dispatcher, generates=task not in ("embed", "score"))

    def snapshot(self, status: Json, now: float) -> Json:
        """Returns the page's data. `status` is the JSON of `/v1/cluster`.

        The page itself turns the `counters` and each worker's `busy_s` into rates.
        """
        dispatcher = self._dispatcher
        history = dispatcher.observer.history
        metrics = dispatcher.observer.metrics
        slo = history.slo
        counters = metrics and {
            "prompt_tokens": metrics.prompt_tokens,
            "output_tokens": metrics.output_tokens,
            "finished": metrics.finished["stop"] + metrics.finished["length"],
            "refused": metrics.dropped["overloaded"] + metrics.dropped["unavailable"],
        }
        ended = [request for request in history.requests if now - request.as_of <= WINDOW_S]
        held_back = set(dispatcher.held_back())
        num_stalled = sum(
            is_stalled(req_state, slo, now)
            for req_state in dispatcher.req_states()
            if req_state not in held_back
        )
        latency = _latency_json(ended, _count_missed_in_flight(dispatcher, now), now)
        trouble = _describe_held_back(len(held_back)) or _describe_recent_trouble(ended, latency)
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
            "workers": [_worker_json(worker, dispatcher, now) for worker in status["workers"]],
            "transfers": _transfers_json(history, now),
            "latency": latency,
            "timeline": list(map(_timeline_row_json, _select_timeline_requests(dispatcher, now))),
        }


def _worker_json(status: Json, dispatcher: Dispatcher[Recorder], now: float) -> Json:
    """Returns a worker's card.

    `counts` and `busy_s` are None while the worker is being added, and if metrics are off.
    """
    card = {key: status[key] for key in _STATUS_KEYS}
    card |= {
        "state": display_state(status, dispatcher.is_draining),
        "deaths": 0,
        "counts": None,
        "busy_s": None,
    }
    worker = dispatcher.workers.get(status["name"])
    if worker is None:
        return card
    card["deaths"] = worker.deaths
    recorder = dispatcher.observer
    if recorder.is_silent(worker, now):
        card["state"] = "silent"
    if recorder.metrics:
        counts = worker.stats.requests
        running = counts.context + counts.generation
        card["counts"] = {
            "running": running,
            "transfer": counts.transfer,
            "waiting": counts.queued,
        }
        card["busy_s"] = recorder.metrics.workers[worker.name].step_seconds.total
    return card


def _transfers_json(history: History, now: float) -> Json:
    """Returns the recent KV transfers, in total and for the pairs of workers that moved most."""
    recent = [transfer for transfer in history.transfers if now - transfer.received_at <= WINDOW_S]
    by_pair: dict[tuple[str, str], list[TransferRecord]] = defaultdict(list)
    for transfer in recent:
        by_pair[transfer.sender, transfer.receiver].append(transfer)
    pairs: list[Json] = [
        {"from": sender, "to": receiver} | _transfer_totals(transfers)
        for (sender, receiver), transfers in by_pair.items()
    ]
    return _transfer_totals(recent) | {
        "window_s": now - recent[0].received_at if len(recent) == MAX_HISTORY else WINDOW_S,
        "num_pairs": len(pairs),
        "pairs": sorted(pairs, key=lambda pair: -pair["bytes"])[:MAX_PAIRS],
    }


def _transfer_totals(transfers: Sequence[TransferRecord]) -> Json:
    total_delay_s = sum(transfer.delay_s for transfer in transfers)
    return {
        "count": len(transfers),
        "bytes": sum(transfer.num_bytes for transfer in transfers),
        "mean_ms": _ms(total_delay_s / len(transfers)) if transfers else None,
    }


def _count_missed_in_flight(dispatcher: Dispatcher[Recorder], now: float) -> int:
    """Counts the requests in flight that have missed the SLO already, however they end.

    In an outage no request ends, so these must count.
    """
    slo = dispatcher.observer.history.slo
    return sum(
        req_state.timeline.has_had_long_gap
        or missed_ttft(req_state.timeline, slo, now)
        or is_in_long_gap(req_state, slo, now)
        for req_state in dispatcher.req_states()
    )


def _latency_json(ended: Sequence[RequestSummary], num_missed_in_flight: int, now: float) -> Json:
    """Returns how many recent requests met the SLO, with charts of their TTFT and p95 gap."""
    counted = [request for request in ended if request.counts_for_slo]
    return {
        "window_s": now - ended[0].as_of if len(ended) == MAX_HISTORY else WINDOW_S,
        "judged": len(counted) + num_missed_in_flight,
        "within": sum(not request.misses for request in counted),
        "first_tokens": _chart_json(
            [(now - request.as_of, request.first_token_s) for request in counted]
        ),
        "tail_gaps": _chart_json(
            [(now - request.as_of, request.tail_gap_s) for request in counted]
        ),
    }


def _chart_json(ages_and_seconds: Sequence[tuple[float, float | None]]) -> Json:
    """Returns a chart whose points are (seconds since a request ended, its latency in ms)."""
    known = [(age_s, seconds) for age_s, seconds in ages_and_seconds if seconds is not None]
    return {
        "points": [(round(age_s, 3), _ms(seconds)) for age_s, seconds in known],
        "median_ms": _ms(median(seconds for _, seconds in known)) if known else None,
    }


def _describe_held_back(count: int) -> str:
    if count == 1:
        return "1 prompt of a list waits for its turn."
    return f"{count} prompts of lists wait for their turn." if count else ""


def _describe_recent_trouble(ended: Sequence[RequestSummary], latency: Json) -> str:
    """Returns a sentence on recent failures or missed limits, or an empty string."""
    for miss, words in (("failed", "failed"), ("pause", "paused in mid-answer")):
        count = sum(miss in request.misses for request in ended)
        if count:
            return f"{count} recent {'request' if count == 1 else 'requests'} {words}."
    if latency["within"] < latency["judged"] / 2:
        return "Most recent requests missed a limit."
    return ""


def _select_timeline_requests(dispatcher: Dispatcher[Recorder], now: float) -> list[RequestSummary]:
    """Returns the timeline's requests: those in flight and then ended ones, each newest first.

    Of many in flight it takes an even sample, because the newest alone would all be queued.
    """
    history = dispatcher.observer.history
    req_states = dispatcher.req_states()
    max_live = max(MAX_TIMELINE_ROWS // 2, MAX_TIMELINE_ROWS - len(history.requests))
    num_live = min(len(req_states), max_live)
    sampled = [req_states[row * len(req_states) // num_live] for row in range(num_live)]
    live = [
        summarize_request(req_state, ending=None, slo=history.slo, now=now) for req_state in sampled
    ]
    max_ended = MAX_TIMELINE_ROWS - num_live
    ended = list(history.requests)[-max_ended:] if max_ended else []
    return sorted(
        live + ended, key=lambda request: (request.ending is None, request.global_id), reverse=True
    )


def _timeline_row_json(request: RequestSummary) -> Json:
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
