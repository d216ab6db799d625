"""A program that compiles the grammars on its input, so that one which is too much for llguidance ends nothing else."""

import pickle
import resource
import signal
import sys
import threading
from contextlib import suppress

from model_engine.sampling.grammar import STACK_BYTES, GrammarCompiler, GrammarError


def _serve() -> None:
    with suppress(EOFError, BrokenPipeError):
        compiler = GrammarCompiler(pickle.load(sys.stdin.buffer))
        _answer(None)
        while True:
            _answer(_fault_of(compiler, *pickle.load(sys.stdin.buffer)))


def _fault_of(compiler: GrammarCompiler, grammar: str, limit_s: float) -> str | None:
    signal.setitimer(signal.ITIMER_PROF, limit_s)  # its signal kills the process
    try:
        compiler.compile(grammar)
    except GrammarError as error:
        return str(error)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return None


def _answer(fault: str | None) -> None:
    pickle.dump(fault, sys.stdout.buffer)
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(STACK_BYTES // 4)  # so that whatever passes here has room to spare in a worker
    threading.Thread(target=_serve).start()
