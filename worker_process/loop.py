"""The threads around a WorkerCore."""

import logging
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from baton.messages import Command, Report, WorkerStats
from kv_transfer.link import BlockStore, Link
from model_engine.step_plan import StepRunner
from worker_process.core import WorkerCore

log = logging.getLogger("baton")

HEARTBEAT_S = 0.5
STEP_LIMIT_S = 600.0


class WorkerLoop:
    """One lock guards the core. A step computes outside it, so commands and transfers never wait for a step."""

    def __init__(self, core: WorkerCore, runner: StepRunner, kv: BlockStore, links: dict[str, Link]) -> None:
        self._core, self._runner, self._links = core, runner, links
        self._lock = threading.Lock()
        self._may_have_work = threading.Condition(self._lock)
        self._may_have_news = threading.Condition(self._lock)
        self._reported: WorkerStats | None = None
        self._heartbeats_in_step = 0  # not a clock, which would also count time that the process spent suspended
        self._steps_in_flight = 0
        self._end: BaseException | None = None
        for peer, link in links.items():
            role = core.context if link.sends else core.generation
            role.add_link(peer, link)
            on_done = partial(self._change, role.on_transferred, peer)
            link.start(kv, on_done, on_broken=partial(self._change, role.close_link, peer))
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def submit(self, commands: list[Command]) -> None:
        for command in commands:
            self._change(self._core.handle, command)

    def next_report(self) -> Report:
        """Waits for news, or gives a heartbeat. Raises once the engine has stopped."""
        with self._lock:
            if not self._may_have_news.wait_for(self._has_news, HEARTBEAT_S):
                self._heartbeats_in_step += 1
            if self._end:
                raise self._end
            if self._heartbeats_in_step * HEARTBEAT_S > STEP_LIMIT_S:
                raise TimeoutError(f"a step took over {STEP_LIMIT_S:g} s")
            report = self._core.take_report()
            self._reported = report.stats
            return report

    def stop(self) -> None:
        self._fail(RuntimeError("the worker was stopped"))
        self._thread.join()
        for link in self._links.values():
            link.close()

    def _has_news(self) -> bool:
        return self._end is not None or self._core.has_events or self._core.stats() != self._reported

    def _change(self, change: Callable[..., None], *arguments: Any) -> None:
        with self._lock:
            change(*arguments)
            self._may_have_work.notify()
            self._may_have_news.notify()

    def _fail(self, error: BaseException) -> None:
        with self._lock:
            self._end = error
            self._may_have_work.notify()
            self._may_have_news.notify()

    def _run(self) -> None:
        try:
            while not self._end:
                self._step()
        except Exception as error:
            log.exception("The engine failed")
            self._fail(error)

    def _step(self) -> None:
        with self._lock:
            self._heartbeats_in_step = 0
            self._core.check_deadlines()
            plan = self._core.schedule()
            if self._core.has_events or plan is None:
                self._may_have_news.notify()
            if plan is None and not self._steps_in_flight:
                self._may_have_work.wait(HEARTBEAT_S)
                return
        if plan:
            self._runner.launch(plan)
            self._steps_in_flight += 1
        if plan is None or self._steps_in_flight > self._runner.steps_ahead:
            self._change(self._core.apply, self._runner.collect())
            self._steps_in_flight -= 1
