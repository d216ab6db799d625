"""A run's events, one to a line."""

from collections.abc import Callable

from baton import messages
from baton.messages import WorkerCommand, WorkerEvent, WorkerReport
from baton.request import Request
from baton.response import Response
from model_engine.step_plan import StepPlan
from orchestrator.dispatch.request_state import NewRequest
from orchestrator.simulator.cluster import ClusterHooks
from orchestrator.simulator.worker import SimulatedWorker


def trace(hooks: ClusterHooks, log: Callable[[str], None]) -> None:
    def on_submitted(entry: NewRequest | Request, global_id: int) -> None:
        log(
            f"submit {global_id}: "
            + (
                f"{entry.request.type} {entry.tokenized}"
                if isinstance(entry, NewRequest)
                else entry.type
            )
        )

    def on_response(response: Response) -> None:
        result = response.result
        outcome = (
            f"{result.output_token_ids[0]} {result.finish_reason or ''}"
            if result
            else response.error
        )
        log(
            f"{'final response' if response.is_final else 'response'} {response.global_id}: {outcome}"
        )

    def on_launch(worker: SimulatedWorker, plan: StepPlan) -> None:
        chunks = (
            f"{each.start}+{len(each.token_ids)} in {each.block_tables[0]}" for each in plan.chunks
        )
        log(f"{worker.name} launches {', '.join(chunks)}")

    def on_report(name: str, report: WorkerReport) -> None:
        if report.events:
            log(f"from {name}: {_listed(report.events)}")

    def on_news(worker: SimulatedWorker, report: WorkerReport) -> None:
        log(
            f"{worker.name} writes {_listed(report.events)}, with {report.stats.kv_blocks.in_use} blocks in use"
        )

    hooks.submitted.add(on_submitted)
    hooks.refused.add(lambda entry, error: log(f"refused: {error}"))
    hooks.cancelled.add(lambda global_id: log(f"cancel {global_id}"))
    hooks.responded.add(on_response)
    hooks.drained.add(lambda name: log(f"drain {name or 'all'}"))
    hooks.resumed.add(lambda name: log(f"resume {name or 'all'}"))
    hooks.commanded.add(lambda name, commands: log(f"to {name}: {_listed(commands)}"))
    hooks.reported.add(on_report)
    hooks.lost.add(lambda name, cause: log(f"{name} is lost: {cause}"))
    hooks.started.add(lambda worker: log(f"{worker.name} starts"))
    hooks.launched.add(on_launch)
    hooks.crashed.add(lambda worker, error: log(f"{worker.name} crashes"))
    hooks.published.add(on_news)
    hooks.copying.add(lambda end, transfer: log(f"{end.worker.name} copies {transfer}"))
    hooks.copied.add(lambda worker, copy: log(f"{worker.name} has done {copy}"))
    hooks.timed_out.add(lambda end: log(f"{end.worker.name} times out on {end.channel.name}"))


def _listed(items: list[WorkerCommand] | list[WorkerEvent]) -> str:
    return f"[{', '.join(map(_brief, items))}]"


def _brief(item: WorkerCommand | WorkerEvent) -> str:
    if isinstance(item, messages.LinkMessage):
        return f"{type(item).__name__}({' '.join(map(str, item.link))})"
    if isinstance(item, messages.ListCachedBlocks | messages.DropLora | messages.SendDebugTensors):
        return type(item).__name__
    shown = (
        "recipient",
        "source",
        "awaited_by",
        "start",
        "sequence_number",
        "accepted",
        "position",
    )
    details = "".join(f" {name}={getattr(item, name)}" for name in shown if hasattr(item, name))
    return f"{type(item).__name__}({item.key.global_id}.{item.key.attempt}{details})"
