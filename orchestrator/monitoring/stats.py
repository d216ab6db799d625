"""The JSON of `Monitor.stats`: the workers' latest steps, and the requests in flight."""

from dataclasses import asdict
from typing import Any

from orchestrator.dispatch.request_state import RequestStage, RequestState
from orchestrator.dispatch.timeline import TimelinePhase
from orchestrator.monitoring.metrics import IterationRecord


def iteration_json(
    worker_name: str, record: IterationRecord, unix_offset_s: float
) -> dict[str, Any]:
    """Returns one step's stats. `unix_offset_s` is Unix time less the monotonic clock."""
    step = record.step
    stats = record.stats
    return {
        "worker": worker_name,
        "iteration": stats.steps,
        "time": record.ended_at + unix_offset_s,
        "latency_ms": 1000 * step.seconds,
        "new_requests": record.num_admitted,
        "queue_wait_ms": 1000 * record.longest_wait_s,
        "requests": asdict(stats.requests),
        "batch_size": step.num_sequences,
        "batch_tokens": step.num_tokens,
        "context_tokens": record.context_tokens,
        "max_batch_size": step.max_batch_size,
        "max_num_tokens": step.max_num_tokens,
        "kv_blocks": asdict(stats.kv_blocks),
        "host_blocks": asdict(stats.host_blocks),
        "kv_hit_rate": record.hit_rate,
        "host_memory_bytes": stats.memory.host_bytes,
        "gpu_memory_bytes": stats.memory.gpu_bytes,
    }


def request_json(req_state: RequestState, now: float) -> dict[str, Any]:
    timeline = req_state.timeline
    start = timeline.transfer_start
    end = timeline.transfer_end
    return {
        "global_id": req_state.key.global_id,
        "stage": _describe_stage(req_state),
        "age_ms": timeline.ms_until(now),
        "context_worker": req_state.context.name if req_state.context else "",
        "generation_worker": req_state.generation.name if req_state.generation else "",
        "prompt_tokens": req_state.prompt.length,
        "prefill_position": timeline.prefill_position,
        "output_tokens": req_state.history.count_tokens(),
        "paused": timeline.is_preempted,
        "transfer_ms": None if start is None or end is None else 1000 * (end - start),
        "failovers": len(timeline.failovers),
    }


def _describe_stage(req_state: RequestState) -> str:
    """Returns the `stage` that users see, which is not the dispatcher's RequestStage."""
    stage = req_state.stage
    timeline = req_state.timeline
    if stage is RequestStage.BETWEEN_PHASES:
        return "between_phases"
    if stage is RequestStage.UNASSIGNED or not timeline.is_scheduled:
        return "queued"
    if stage is RequestStage.CONTEXT or timeline.prefill_position < req_state.prompt.length:
        return "context"
    # A request decodes with no transfer if its generation worker had the prompt cached.
    if timeline.generation_phase is TimelinePhase.DECODE:
        return "generation"
    if req_state.context_may_hold_kv or stage is RequestStage.AWAITING_LINK:
        return "transfer"
    return "generation"
