"""Runs the steps that a follower gets from its leader. rank_group_runner.py sends them."""

import threading
from concurrent.futures import Future
from dataclasses import replace
from queue import SimpleQueue

from model_engine.step_plan import StepPlan, StepRunner
from worker_process.ranks.table_deltas import TableDecoder, TableDeltas


class FollowerRunner:
    """The two threads that drive a follower's model runner.

    One launches and the other collects, so that a GPU has its next step while it runs the last.
    """

    def __init__(self, runner: StepRunner) -> None:
        self._runner = runner
        self._submitted: SimpleQueue[tuple[StepPlan, TableDeltas, Future[None]]] = SimpleQueue()
        self._table_decoder = TableDecoder()
        self._launched: SimpleQueue[Future[None]] = SimpleQueue()
        for target in (self._launch_steps, self._collect_steps):
            threading.Thread(target=target, name="engine", daemon=True).start()

    def submit(self, plan: StepPlan, table_deltas: TableDeltas) -> Future[None]:
        """Queues a step, whose block tables come apart from its plan. Returns its future."""
        done: Future[None] = Future()
        self._submitted.put((plan, table_deltas, done))
        return done

    def _launch_steps(self) -> None:
        try:
            while True:
                plan, table_deltas, done = self._submitted.get()
                # Decoding in `submit` would grow the tables of steps that are still queued, and
                # tables longer than the leader's could pick another CUDA graph.
                tables_by_chunk = self._table_decoder.decode(table_deltas)
                chunks = [
                    replace(chunk, block_tables=block_tables)
                    for chunk, block_tables in zip(plan.chunks, tables_by_chunk, strict=True)
                ]
                self._runner.launch(replace(plan, chunks=chunks))
                self._launched.put(done)
        except Exception as error:
            done.set_exception(error)

    def _collect_steps(self) -> None:
        try:
            while True:
                done = self._launched.get()
                self._runner.collect()
                done.set_result(None)
        except Exception as error:
            done.set_exception(error)
