"""A program that compiles the grammars on its input, so that one which is too much for llguidance ends nothing else."""

import pickle
import resource
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import llguidance

from model_engine.structured_outputs.grammar import STACK_BYTES, GrammarCompiler, GrammarError


def _serve() -> None:
    with suppress(EOFError, BrokenPipeError):
        compiler = GrammarCompiler(pickle.load(sys.stdin.buffer))
        actions: dict[str, Callable[[str], object]] = {
            "compile": compiler.compile,
            "translate": partial(llguidance.grammar_from, "ebnf"),
        }
        _answer("")
        while True:
            action, grammar, limit_s = pickle.load(sys.stdin.buffer)
            signal.setitimer(signal.ITIMER_PROF, limit_s)  # its signal kills the process
            try:
                outcome = actions[action](grammar)
            except (GrammarError, ValueError) as error:
                outcome = GrammarError(str(error))
            signal.setitimer(signal.ITIMER_PROF, 0)
            _answer(outcome if isinstance(outcome, str | GrammarError) else "")


def _answer(outcome: str | GrammarError) -> None:
    pickle.dump(outcome, sys.stdout.buffer)
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # so that whatever passes here has room to spare in a worker
    threading.stack_size(STACK_BYTES // 4)
    threading.Thread(target=_serve).start()
