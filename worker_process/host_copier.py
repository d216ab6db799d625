"""The thread that copies blocks to and from the host, beside the steps."""

import logging
import threading
from collections.abc import Callable
from queue import SimpleQueue

from model_engine.kv_cache.copies import BlockCopy

log = logging.getLogger("baton")


class HostCopier:
    def __init__(self, copy: Callable[[BlockCopy], object]) -> None:
        self._copy = copy
        self._posted: SimpleQueue[BlockCopy | None] = SimpleQueue()

    def start(self, on_done: Callable[[], None], on_failed: Callable[[Exception], None]) -> None:
        threading.Thread(
            target=self._run, args=(on_done, on_failed), name="copier", daemon=True
        ).start()

    def post(self, copy: BlockCopy) -> None:
        self._posted.put(copy)

    def stop(self) -> None:
        self._posted.put(None)

    def _run(self, on_done: Callable[[], None], on_failed: Callable[[Exception], None]) -> None:
        try:
            while copy := self._posted.get():
                self._copy(copy)
                on_done()
        except Exception as error:
            log.exception("A copy between the pool and the host failed")
            on_failed(error)
