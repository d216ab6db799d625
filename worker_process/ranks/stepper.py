"""Runs a follower's steps."""

import threading
from concurrent.futures import Future
from queue import SimpleQueue

from model_engine.step_plan import StepPlan, StepRunner


class Stepper:
    """One thread launches and another collects, so that a GPU has its next step while it runs the last."""

    def __init__(self, runner: StepRunner) -> None:
        self._runner = runner
        self._submitted: SimpleQueue[tuple[StepPlan, Future[None]]] = SimpleQueue()
        self._launched: SimpleQueue[Future[None]] = SimpleQueue()
        for target in (self._launch, self._collect):
            threading.Thread(target=target, name="engine", daemon=True).start()

    def submit(self, plan: StepPlan) -> Future[None]:
        done: Future[None] = Future()
        self._submitted.put((plan, done))
        return done

    def _launch(self) -> None:
        try:
            while True:
                plan, done = self._submitted.get()
                self._runner.launch(plan)
                self._launched.put(done)
        except Exception as error:
            done.set_exception(error)

    def _collect(self) -> None:
        try:
            while True:
                done = self._launched.get()
                self._runner.collect()
                done.set_result(None)
        except Exception as error:
            done.set_exception(error)
