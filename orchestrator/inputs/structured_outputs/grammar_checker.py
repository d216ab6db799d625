"""Tries each grammar in a process of its own, before any worker sees it.

A short grammar can take llguidance minutes and gigabytes, or overflow its stack. Only a process can be ended for that.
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
_KEPT_TRANSLATIONS = 64


class GrammarChecker:
    """Raises GrammarError. Any thread may call it; one that finds no idle process starts another, which is kept."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._idle: list[subprocess.Popen[bytes]] = []
        self._is_closed = False
        # from GBNF, or Lark itself
        self.lark_of = lru_cache(_KEPT_TRANSLATIONS)(partial(self._try, "translate"))

    def compile(self, grammar: str) -> None:
        self._try("compile", grammar)

    def _try(self, action: str, grammar: str) -> str:
        process = self._take_process()
        try:
            outcome = _ask(process, (action, grammar, MAX_COMPILE_S))
        except (EOFError, OSError):
            _end(process)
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
        self._is_closed = True
        while process := self._pop_idle():
            _end(process)

    def _pop_idle(self) -> "subprocess.Popen[bytes] | None":
        with suppress(IndexError):
            return self._idle.pop()
        return None

    def _take_process(self) -> "subprocess.Popen[bytes]":
        while process := self._pop_idle():
            if process.poll() is None:
                return process
            _end(process)
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "model_engine.structured_outputs.grammar_check"],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            process_group=0,  # which a terminal's Ctrl-C does not reach
        )
        try:
            _ask(process, self._vocabulary)
        except (EOFError, OSError):
            _end(process)
            raise UnavailableError(
                "the process that checks grammars cannot start; the log has the cause"
            ) from None
        return process


def _ask(process: "subprocess.Popen[bytes]", question: object) -> str | GrammarError:
    assert process.stdin
    assert process.stdout
    pickle.dump(question, process.stdin)
    process.stdin.flush()
    return pickle.load(process.stdout)


def _end(process: "subprocess.Popen[bytes]") -> None:
    """It exits once its input is closed."""
    with suppress(OSError), process:
        pass
    process.wait()
