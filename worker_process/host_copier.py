"""Offloads KV blocks to the host tier, and onboards them from it, while steps run."""

import logging
import threading
from collections.abc import Callable
from queue import SimpleQueue

from model_engine.kv_cache.copies import BlockCopy

log = logging.getLogger("baton")


class HostCopier:
    """A thread that runs block copies one at a time, in the order that they were posted."""

    def __init__(self, run_copy: Callable[[BlockCopy], object]) -> None:
        self._run_copy = run_copy
        self._posted: SimpleQueue[BlockCopy | None] = SimpleQueue()

    def start(self, on_done: Callable[[], None], on_failed: Callable[[Exception], None]) -> None:
        """Starts the thread. It calls `on_done` after each copy, or `on_failed` once and ends."""
        threading.Thread(
            target=self._run, args=(on_done, on_failed), name="copier", daemon=True
        ).start()

    def post(self, copy: BlockCopy) -> None:
        self._posted.put(copy)

    def stop(self) -> None:
        """Has the thread end after the copies already posted. It does not wait for that."""
        self._posted.put(None)

    def _run(self, on_done: Callable[[], None], on_failed: Callable[[Exception], None]) -> None:
        try:
            while copy := self._posted.get():
                self._run_copy(copy)
                on_done()
        except Exception as error:
            log.exception("A copy between the pool and the host failed")
            on_failed(error)
