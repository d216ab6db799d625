"""A simulated cluster: the real Dispatcher, joined to simulated workers.

It does the jobs of orchestrator.service.service (passing calls, commands and reports) and of the
supervisor (replacing workers), and must be kept in step with them.
"""

from collections import Counter
from functools import partial
from itertools import count

from baton.config import ClusterConfig, Role
from baton.errors import BatonError
from baton.messages import WorkerCommand, WorkerReport
from baton.request import Request
from baton.response import Response
from orchestrator.dispatch.dispatcher import Dispatcher
from orchestrator.dispatch.request_state import NewRequest
from orchestrator.dispatch.routing.worker_record import WorkerRecord, WorkerState
from orchestrator.dispatch.timeline import Arrival
from orchestrator.monitoring.recorder import Recorder
from orchestrator.simulator.clock import Clock, Timer
from orchestrator.simulator.hardware import SimulatedHardware
from orchestrator.simulator.hooks import Hook
from orchestrator.simulator.links import LinkHooks, SimulatedNetwork
from orchestrator.simulator.worker import SimulatedWorker, WorkerHooks
from orchestrator.supervision.resize import needs_drain
from orchestrator.utils.backoff import Backoff

FIRST_GLOBAL_ID = 10**9
# The dispatcher's deadlines are checked when the next is due, but within these two intervals.
CHECK_INTERVAL_S = 0.25
SHORTEST_CHECK_INTERVAL_S = 0.003


class ClusterHooks(WorkerHooks, LinkHooks):
    """All that can be watched in a simulated cluster. It adds what happens at the orchestrator.

    The hook for a call or a report fires before those for the decisions that it leads to.
    """

    def __init__(self) -> None:
        WorkerHooks.__init__(self)
        LinkHooks.__init__(self)
        self.submitted: Hook[[NewRequest | Request, int]] = Hook()  # with its global ID
        self.refused: Hook[[NewRequest | Request, BatonError]] = Hook()
        self.cancelled: Hook[[int]] = Hook()
        self.responded: Hook[[Response]] = Hook()
        self.drained: Hook[[str | None]] = Hook()  # a worker's name, or None for all
        self.resumed: Hook[[str | None]] = Hook()
        self.commanded: Hook[[str, list[WorkerCommand]]] = Hook()
        self.reported: Hook[[str, WorkerReport]] = Hook()
        self.lost: Hook[[str, str]] = Hook()  # a worker's name, and the cause
        # This fires after each call, report or check of the deadlines, and all that it led to.
        self.decided: Hook[[]] = Hook()


class SimulatedCluster:
    """A dispatcher and its workers. Call it as a client would, and run its clock."""

    def __init__(
        self,
        config: ClusterConfig,
        hardware: SimulatedHardware,
        clock: Clock,
        hooks: ClusterHooks,
        encodes_messages: bool = True,
    ) -> None:
        """Starts the workers, which are ready at once.

        Without `encodes_messages`, both ends of a connection share a message's objects, which is
        quicker.
        """
        self.config = config
        self.clock = clock
        self.hooks = hooks
        self.network = SimulatedNetwork(clock, hardware, hooks)
        self._new_worker = partial(
            SimulatedWorker,
            config=config,
            network=self.network,
            hooks=hooks,
            on_report=self._on_report,
            encodes_messages=encodes_messages,
        )
        self.workers = {name: self._new_worker(name) for name, _, _ in config.workers()}
        # A fault sets how many of each worker's next replacements fail to load.
        self.num_failing_starts: Counter[str] = Counter()
        records = [
            WorkerRecord(name, role, self.workers[name].describe())
            for name, role, _ in config.workers()
        ]
        self.dispatcher = Dispatcher(
            config, records, count(FIRST_GLOBAL_ID), clock, Recorder(config)
        )
        self.pending_roles: dict[str, Role] = {}  # of the workers that drain to change role
        self._hardware = hardware
        self._backoffs = {name: Backoff() for name in self.workers}
        self._ready_at = dict.fromkeys(self.workers, clock.now)
        self._silence_timers: dict[SimulatedWorker, Timer] = {}
        self._workers_check_deadlines = True
        self._next_check: Timer | None = None
        hooks.crashed.add(self._on_crash)

    # Clients and administrators call these.

    def submit(self, entry: NewRequest | Request, worker: int | None = None) -> int | None:
        """Submits a request, and returns its global ID, or None if it is refused."""
        earliest_deadline = self.dispatcher.next_deadline
        try:
            [submitted] = self.dispatcher.submit([entry], worker=worker)
        except BatonError as error:
            self.hooks.refused.fire(entry, error)
            return None
        self.hooks.submitted.fire(entry, submitted.global_id)
        self._act_on_decisions()
        if self._next_check and self.dispatcher.next_deadline < earliest_deadline:
            self.start_checking_deadlines()
        return submitted.global_id

    def submit_paced(self, entries: list[NewRequest]) -> None:
        """Submits one call with a list of prompts.

        The cluster must have capacity for them, and they must have no allotted time.
        """
        all_submitted = self.dispatcher.submit_paced(
            entries, owner=None, arrival=Arrival(self.clock.now, unix_time=0.0)
        )
        for entry, submitted in zip(entries, all_submitted, strict=True):
            self.hooks.submitted.fire(entry, submitted.global_id)
        self._act_on_decisions()

    def cancel(self, global_id: int) -> None:
        self.hooks.cancelled.fire(global_id)
        self.dispatcher.cancel(global_id, owner=None)
        self._act_on_decisions()

    def drain(self, worker_name: str | None) -> None:
        """Drains one worker, or the whole cluster if the name is None."""
        if worker_name is None:
            self.dispatcher.drain_all()
        else:
            self.dispatcher.drain(worker_name)
        self.hooks.drained.fire(worker_name)
        self._act_on_decisions()

    def resume(self, worker_name: str | None) -> None:
        self.hooks.resumed.fire(worker_name)
        self.dispatcher.resume(worker_name)
        self._act_on_decisions()

    def change_role(self, worker_name: str, role: Role) -> None:
        """Changes a worker's role as the scaler does, draining the worker first if need be."""
        if needs_drain(self.dispatcher.workers[worker_name].role, role):
            self.drain(worker_name)
            self.pending_roles[worker_name] = role
        else:
            self.dispatcher.set_role(worker_name, role)
        self._act_on_decisions()

    # These turn the checks of deadlines on and off.

    def start_checking_deadlines(self) -> None:
        """Has the dispatcher check its deadlines now, and regularly from now on."""
        self.clock.cancel(self._next_check)
        self.dispatcher.check_deadlines()
        self._act_on_decisions()
        due_in_s = self.dispatcher.next_deadline - self.clock.now
        wait_s = min(max(due_in_s, SHORTEST_CHECK_INTERVAL_S), CHECK_INTERVAL_S)
        self._next_check = self.clock.poll_after(wait_s, self.start_checking_deadlines)

    def stop_worker_deadlines(self) -> None:
        """Stops all workers, replacements too, from expiring leases and stalled transfers."""
        self._workers_check_deadlines = False
        for worker in self.workers.values():
            worker.checks_deadlines = False

    # These are a worker's faults, and what the supervisor does about them.

    def kill(self, worker: SimulatedWorker) -> None:
        worker.exit()
        self.clock.after(self._hardware.message_s(), self.disconnect, worker, "killed")

    def freeze(self, worker: SimulatedWorker) -> None:
        """Suspends a worker's process. It is disconnected unless it thaws within the timeout."""
        worker.process.is_frozen = True
        self._silence_timers[worker] = self.clock.after(
            self.config.worker_timeout_seconds, self.disconnect, worker, "silent"
        )

    def thaw(self, worker: SimulatedWorker) -> None:
        self.clock.cancel(self._silence_timers.pop(worker))
        worker.process.thaw()

    def disconnect(self, worker: SimulatedWorker, cause: str) -> None:
        """Has the orchestrator give a worker up, and replace it.

        If the process is still running, it runs for a moment longer.
        """
        if not worker.reports.is_closed:
            worker.reports.is_closed = True
            worker.commands.is_closed = True
            lasted_s = self.clock.now - self._ready_at[worker.name]
            self._on_lost(worker.name, cause)
            self.clock.after(self._hardware.connect_s(), self._replace, worker, cause, lasted_s)

    def _on_crash(self, worker: SimulatedWorker, error: Exception) -> None:
        """Disconnects a crashed worker, once the reports that it had already sent have arrived."""
        noticed_at = max(worker.reports.empty_at, self.clock.now) + self._hardware.message_s()
        self.clock.at(noticed_at, self.disconnect, worker, "crashed")

    def _on_lost(self, name: str, cause: str) -> None:
        self.hooks.lost.fire(name, cause)
        self.dispatcher.on_worker_lost(name, cause)
        self._act_on_decisions()

    def _replace(self, worker: SimulatedWorker, cause: str, lasted_s: float) -> None:
        """Ends a worker's process, and starts another after a back-off."""
        worker.exit()
        self._on_lost(worker.name, cause)
        delay_s = self._backoffs[worker.name].delay_after(lasted_s)
        self.clock.after(delay_s, self._start_replacement, worker)

    def _start_replacement(self, old: SimulatedWorker) -> None:
        self.dispatcher.on_worker_starting(old.name)
        self.clock.after(self._hardware.load_s(), self._end_loading, old)

    def _end_loading(self, old: SimulatedWorker) -> None:
        name = old.name
        if self.num_failing_starts[name]:
            self.num_failing_starts[name] -= 1
            self._replace(old, "could not start", lasted_s=0.0)
            return
        worker = self._new_worker(name)
        self.workers[name] = worker
        worker.checks_deadlines = self._workers_check_deadlines
        self._ready_at[name] = self.clock.now
        self.dispatcher.on_worker_replaced(name, worker.describe())
        self._act_on_decisions()

    def _on_report(self, name: str, report: WorkerReport) -> None:
        self.hooks.reported.fire(name, report)
        self.dispatcher.on_report(name, report)
        self._act_on_decisions()

    def _finish_role_changes(self) -> None:
        """Gives each drained worker its new role. One that is ready again keeps its old role."""
        for name, role in list(self.pending_roles.items()):
            worker = self.dispatcher.workers[name]
            if worker.state is WorkerState.READY:
                del self.pending_roles[name]
            elif worker.is_vacant:
                del self.pending_roles[name]
                self.hooks.resumed.fire(name)
                self.dispatcher.set_role(name, role)
                self.dispatcher.resume(name)

    def _act_on_decisions(self) -> None:
        self._send_decisions()
        if self.pending_roles:
            self._finish_role_changes()
            self._send_decisions()

    def _send_decisions(self) -> None:
        commands, responses = self.dispatcher.take_decisions()
        for name, batch in commands.items():
            self.hooks.commanded.fire(name, batch)
            self.workers[name].commands.send(batch)
        for response in responses:
            self.hooks.responded.fire(response)
        self.hooks.decided.fire()
