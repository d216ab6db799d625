"""Test-compiles each grammar in a subprocess, before any worker sees it.

A short grammar can take llguidance minutes and gigabytes, or overflow its stack, and only a process
can be killed for that. The subprocess is model_engine/structured_outputs/checker_process.py.
"""

import os
import pickle
import signal
import subprocess
import sys
from contextlib import suppress
from functools import lru_cache, partial

from baton.errors import UnavailableError
from model_engine.structured_outputs.grammar import GrammarError, Vocabulary

MAX_COMPILE_S = 2.0  # of CPU time
_MAX_CACHED_TRANSLATIONS = 64


class GrammarChecker:
    """A pool of subprocesses that compile grammars under a limit on CPU time. Thread-safe.

    A thread that finds no idle process starts another, which is kept for reuse.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._idle: list[subprocess.Popen[bytes]] = []
        self._is_closed = False
        # This translates a grammar from GBNF into Lark, and accepts Lark too.
        self.to_lark = lru_cache(_MAX_CACHED_TRANSLATIONS)(partial(self._run_action, "translate"))

    def compile(self, grammar: str) -> None:
        """Raises GrammarError if the grammar is invalid, or too complex to compile."""
        self._run_action("compile", grammar)

    def _run_action(self, action: str, grammar: str) -> str:
        """Runs "compile" or "translate" in a subprocess, whose death becomes an error."""
        process = self._take_process()
        try:
            outcome = _call_process(process, (action, grammar, MAX_COMPILE_S))
        except (EOFError, OSError):
            _stop_process(process)
            if process.returncode == -signal.SIGPROF:
                raise GrammarError(f"it is too complex to compile in {MAX_COMPILE_S:g} s") from None
            if process.returncode == -signal.SIGKILL:
                raise UnavailableError(
                    "the process that checks grammars was killed; send the request again"
                ) from None
            raise GrammarError("its rules or references are chained too deeply") from None
        self._idle.append(process)
        if self._is_closed:
            self.close()
        if isinstance(outcome, GrammarError):
            raise outcome
        return outcome

    def close(self) -> None:
        """Stops the idle processes. A busy one is stopped when it has finished."""
        self._is_closed = True
        while process := self._pop_idle():
            _stop_process(process)

    def _pop_idle(self) -> "subprocess.Popen[bytes] | None":
        with suppress(IndexError):
            return self._idle.pop()
        return None

    def _take_process(self) -> "subprocess.Popen[bytes]":
        """Takes an idle process that is still alive, or starts one and sends it the vocabulary."""
        while process := self._pop_idle():
            if process.poll() is None:
                return process
            _stop_process(process)
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "model_engine.structured_outputs.checker_process"],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            process_group=0,  # so that a terminal's Ctrl-C does not reach it
        )
        try:
            _call_process(process, self._vocabulary)
        except (EOFError, OSError):
            _stop_process(process)
            raise UnavailableError(
                "the process that checks grammars cannot start; the log has the cause"
            ) from None
        return process


def _call_process(process: "subprocess.Popen[bytes]", message: object) -> str | GrammarError:
    """Sends a message to a checker process, and waits for its reply."""
    assert process.stdin
    assert process.stdout
    pickle.dump(message, process.stdin)
    process.stdin.flush()
    return pickle.load(process.stdout)


def _stop_process(process: "subprocess.Popen[bytes]") -> None:
    """Closes a process's pipes, which makes it exit, and waits for that."""
    with suppress(OSError), process:
        pass
    process.wait()
