"""What can be watched in a simulated cluster."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, ParamSpec

from baton.errors import BatonError
from baton.messages import WorkerCommand, WorkerReport
from baton.request import Request
from baton.response import Response
from kv_transfer.transfer_table import Transfer
from model_engine.kv_cache.copies import BlockCopy
from model_engine.step_plan import StepPlan
from orchestrator.dispatch.request_state import NewRequest

if TYPE_CHECKING:
    from orchestrator.simulator.links import SimulatedChannel, SimulatedLinkEnd
    from orchestrator.simulator.worker import SimulatedWorker

Arguments = ParamSpec("Arguments")


class Hook(Generic[Arguments]):
    def __init__(self) -> None:
        self._listeners: list[Callable[Arguments, object]] = []

    def add(self, listener: Callable[Arguments, object]) -> None:
        self._listeners.append(listener)

    def fire(self, *arguments: Arguments.args, **named: Arguments.kwargs) -> None:
        for listener in self._listeners:
            listener(*arguments, **named)


class Hooks:
    """A listener must not call the cluster, other than through the clock."""

    def __init__(self) -> None:
        # At the orchestrator. Calls and reports are told of before the decisions that they lead to.
        self.submitted: Hook[[NewRequest | Request, int]] = Hook()  # with its global ID
        self.refused: Hook[[NewRequest | Request, BatonError]] = Hook()
        self.cancelled: Hook[[int]] = Hook()
        self.responded: Hook[[Response]] = Hook()
        self.drained: Hook[[str | None]] = Hook()  # a worker, or all
        self.resumed: Hook[[str | None]] = Hook()
        self.commanded: Hook[[str, list[WorkerCommand]]] = Hook()
        self.reported: Hook[[str, WorkerReport]] = Hook()
        self.lost: Hook[[str, str]] = Hook()  # with the cause
        # after each call, report or check of the deadlines, and what it led to
        self.decided: Hook[[]] = Hook()
        # At a worker.
        self.started: Hook[[SimulatedWorker]] = Hook()
        self.launched: Hook[[SimulatedWorker, StepPlan]] = Hook()
        self.computing: Hook[[SimulatedWorker, StepPlan]] = Hook()
        self.crashed: Hook[[SimulatedWorker, Exception]] = Hook()
        self.copied: Hook[[SimulatedWorker, BlockCopy]] = Hook()  # to or from the host
        self.published: Hook[[SimulatedWorker, WorkerReport]] = Hook()
        # On a link.
        self.opened: Hook[[SimulatedChannel]] = Hook()
        self.posted: Hook[[SimulatedLinkEnd, Transfer]] = Hook()
        self.copying: Hook[[SimulatedLinkEnd, Transfer]] = Hook()  # out of blocks, or into them
        self.timed_out: Hook[[SimulatedLinkEnd]] = Hook()
