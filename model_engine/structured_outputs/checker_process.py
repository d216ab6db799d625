"""The subprocess in which the orchestrator's `GrammarChecker` test-compiles grammars.

A grammar that is too much for llguidance then kills only this process. It reads pickles from stdin:
a `Vocabulary`, and then any number of (action, grammar, CPU seconds). It replies to each on stdout,
with a string or a GrammarError.
"""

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
        _reply("")  # ready
        while True:
            action, grammar, limit_s = pickle.load(sys.stdin.buffer)
            signal.setitimer(signal.ITIMER_PROF, limit_s)  # its signal kills the process
            try:
                outcome = actions[action](grammar)
            except (GrammarError, ValueError) as error:
                outcome = GrammarError(str(error))
            signal.setitimer(signal.ITIMER_PROF, 0)
            _reply(outcome if isinstance(outcome, str | GrammarError) else "")


def _reply(outcome: str | GrammarError) -> None:
    pickle.dump(outcome, sys.stdout.buffer)
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # The stack is smaller than a worker's, so that a grammar that passes here is safe there.
    threading.stack_size(STACK_BYTES // 4)
    threading.Thread(target=_serve).start()
