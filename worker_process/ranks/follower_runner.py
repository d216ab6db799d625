"""Runs a follower's steps."""

import threading
from concurrent.futures import Future
from dataclasses import replace
from queue import SimpleQueue

from model_engine.step_plan import StepPlan, StepRunner
from worker_process.ranks.table_deltas import TableDecoder, TableDeltas


class FollowerRunner:
    """One thread launches and another collects, so that a GPU has its next step while it runs the last."""

    def __init__(self, runner: StepRunner) -> None:
        self._runner = runner
        self._submitted: SimpleQueue[tuple[StepPlan, TableDeltas, Future[None]]] = SimpleQueue()
        self._tables = TableDecoder()
        self._launched: SimpleQueue[Future[None]] = SimpleQueue()
        for target in (self._launch, self._collect):
            threading.Thread(target=target, name="engine", daemon=True).start()

    def submit(self, plan: StepPlan, tables: TableDeltas) -> Future[None]:
        done: Future[None] = Future()
        self._submitted.put((plan, tables, done))
        return done

    def _launch(self) -> None:
        try:
            while True:
                plan, tables, done = self._submitted.get()
                # Decoded here and not in `submit`: tables longer than the leader's could pick another CUDA graph.
                chunks = zip(plan.chunks, self._tables.decode(tables), strict=True)
                self._runner.launch(
                    replace(
                        plan, chunks=[replace(chunk, block_tables=own) for chunk, own in chunks]
                    )
                )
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
