"""The whole cluster's load, as if it were one vLLM server, which is how a gateway sees it."""

from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.dispatch.dispatcher import Dispatcher
from orchestrator.dispatch.request_state import RequestStage, RequestState
from orchestrator.dispatch.routing.worker_record import WorkerRecord, WorkerState
from orchestrator.dispatch.timeline import TimelinePhase


class ClusterLoad(NamedTuple):
    """The values of vLLM's load gauges. A *side* is the context or the generation workers."""

    running: int
    waiting: int
    running_adapters: list[str]
    waiting_adapters: list[str]
    kv_usage: float  # of the fuller side, since a request needs blocks on both
    block_size: int
    num_blocks: int  # on the workers that run prefill, whose prefix caches a prompt can hit


def measure_load(dispatcher: Dispatcher) -> ClusterLoad:
    """Returns the cluster's load, counting each request once.

    The workers' own counts have some requests twice, and lack those that no worker can take.
    """
    running: list[RequestState] = []
    waiting: list[RequestState] = []
    for req_state in dispatcher.req_states():
        if req_state.stage is RequestStage.BETWEEN_PHASES:
            continue
        if _is_waiting(req_state):
            waiting.append(req_state)
        else:
            running.append(req_state)
    workers = list(dispatcher.workers.values())
    ready = [worker for worker in workers if worker.state is WorkerState.READY]
    # While one side has no worker, the other does both phases.
    context_side = [worker for worker in ready if worker.role.runs_prefill] or ready
    generation_side = [worker for worker in ready if worker.role.runs_decode] or ready
    block_size = min(worker.info.tokens_per_block for worker in context_side or workers)
    pool_tokens = sum(
        worker.stats.kv_blocks.total * worker.info.tokens_per_block for worker in context_side
    )
    return ClusterLoad(
        running=len(running),
        waiting=len(waiting),
        running_adapters=_adapter_names(running),
        waiting_adapters=_adapter_names(waiting),
        kv_usage=max(_kv_usage(context_side), _kv_usage(generation_side)),
        block_size=block_size,
        num_blocks=pool_tokens // block_size,
    )


def _is_waiting(req_state: RequestState) -> bool:
    timeline = req_state.timeline
    if not timeline.is_scheduled or timeline.is_preempted:
        return True
    return (
        req_state.stage is not RequestStage.CONTEXT
        and timeline.generation_phase is TimelinePhase.QUEUE
    )


def _adapter_names(req_states: Sequence[RequestState]) -> list[str]:
    adapters = (req_state.request.adapter for req_state in req_states)
    return sorted({adapter for adapter in adapters if isinstance(adapter, str)})


def _kv_usage(workers: Sequence[WorkerRecord]) -> float:
    """Returns the share of these workers' KV capacity that is in use.

    With no worker it is 1, because 0 would attract a gateway's traffic to a cluster that is down.
    """
    if not workers:
        return 1.0
    in_use = sum(worker.stats.kv_blocks.in_use * worker.info.tokens_per_block for worker in workers)
    total = sum(worker.stats.kv_blocks.total * worker.info.tokens_per_block for worker in workers)
    return in_use / (total or 1)
