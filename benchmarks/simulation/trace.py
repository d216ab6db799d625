"""The trace of a run, for `--trace`: every message, step and response, one to a line."""

from collections.abc import Callable

from baton import messages
from baton.messages import WorkerCommand, WorkerEvent, WorkerReport
from baton.request import Request
from baton.response import Response
from model_engine.step_plan import StepPlan
from orchestrator.dispatch.request_state import NewRequest
from orchestrator.simulator.cluster import ClusterHooks
from orchestrator.simulator.worker import SimulatedWorker

_SHOWN_FIELDS = (
    "recipient",
    "source",
    "awaited_by",
    "start",
    "sequence_number",
    "accepted",
    "position",
)


def trace(hooks: ClusterHooks, log: Callable[[str], None]) -> None:
    """Adds listeners to the hooks, which pass a line to `log` for each event."""

    def on_submitted(entry: NewRequest | Request, global_id: int) -> None:
        if isinstance(entry, NewRequest):
            log(f"submit {global_id}: {entry.request.type} {entry.tokenized}")
        else:
            log(f"submit {global_id}: {entry.type}")

    def on_response(response: Response) -> None:
        kind = "final response" if response.is_final else "response"
        prefix = f"{kind} {response.global_id}"
        if result := response.result:
            log(f"{prefix}: {result.output_token_ids[0]} {result.finish_reason or ''}")
        else:
            log(f"{prefix}: {response.error}")

    def on_launch(worker: SimulatedWorker, plan: StepPlan) -> None:
        chunks = (
            f"{chunk.start}+{len(chunk.token_ids)} in {chunk.block_tables[0]}"
            for chunk in plan.chunks
        )
        log(f"{worker.name} launches {', '.join(chunks)}")

    def on_report(name: str, report: WorkerReport) -> None:
        if report.events:
            log(f"from {name}: {_format_list(report.events)}")

    def on_published(worker: SimulatedWorker, report: WorkerReport) -> None:
        in_use = report.stats.kv_blocks.in_use
        log(f"{worker.name} writes {_format_list(report.events)}, with {in_use} blocks in use")

    hooks.submitted.add(on_submitted)
    hooks.refused.add(lambda entry, error: log(f"refused: {error}"))
    hooks.cancelled.add(lambda global_id: log(f"cancel {global_id}"))
    hooks.responded.add(on_response)
    hooks.drained.add(lambda name: log(f"drain {name or 'all'}"))
    hooks.resumed.add(lambda name: log(f"resume {name or 'all'}"))
    hooks.commanded.add(lambda name, commands: log(f"to {name}: {_format_list(commands)}"))
    hooks.reported.add(on_report)
    hooks.lost.add(lambda name, cause: log(f"{name} is lost: {cause}"))
    hooks.started.add(lambda worker: log(f"{worker.name} starts"))
    hooks.launched.add(on_launch)
    hooks.crashed.add(lambda worker, error: log(f"{worker.name} crashes"))
    hooks.published.add(on_published)
    hooks.copying.add(lambda end, transfer: log(f"{end.worker.name} copies {transfer}"))
    hooks.copied.add(lambda worker, copy: log(f"{worker.name} has done {copy}"))
    hooks.timed_out.add(lambda end: log(f"{end.worker.name} times out on {end.channel.name}"))


def _format_list(items: list[WorkerCommand] | list[WorkerEvent]) -> str:
    return f"[{', '.join(map(_format_message, items))}]"


def _format_message(message: WorkerCommand | WorkerEvent) -> str:
    if isinstance(message, messages.LinkMessage):
        return f"{type(message).__name__}({' '.join(map(str, message.link))})"
    if isinstance(
        message, messages.ListCachedBlocks | messages.DropLora | messages.SendDebugTensors
    ):
        return type(message).__name__
    fields = [name for name in _SHOWN_FIELDS if hasattr(message, name)]
    details = "".join(f" {name}={getattr(message, name)}" for name in fields)
    return f"{type(message).__name__}({message.key.global_id}.{message.key.attempt}{details})"
