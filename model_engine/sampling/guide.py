"""Follows requests' grammars. Compiling one can take a second, so it happens beside the engine's thread."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING

from model_engine.request import EngineRequest
from model_engine.sampling.grammar import GrammarCompiler, GrammarError

if TYPE_CHECKING:
    from llguidance import LLMatcher

_MAX_CAUSE_CHARS = 200


class GrammarGuide:
    """What is allowed depends on the output alone. The matchers only save going through all of it again."""

    def __init__(self) -> None:
        self.is_ready = False
        self._start: LLMatcher | None = None
        self._error = ""
        self._matchers: dict[int, tuple[LLMatcher, list[int]]] = {}  # by sequence, with what each has consumed

    def prepare(self, compiler: GrammarCompiler, grammar: str, outputs: dict[int, list[int]]) -> None:
        try:
            self._start = compiler.compile(grammar)
        except GrammarError as error:
            self._error = str(error)
        for index, output in outputs.items():
            with suppress(GrammarError):  # the draw meets it again
                self.allowed_after(index, output)

    def allowed_after(self, sequence_index: int, output: list[int]) -> bytes:
        if self._start is None:
            raise GrammarError(self._error[:_MAX_CAUSE_CHARS])
        matcher, consumed = self._matchers.get(sequence_index, (None, []))
        if matcher is None or output[: len(consumed)] != consumed:
            matcher, consumed = self._start.deep_copy(), []
        self._matchers[sequence_index] = matcher, output
        matcher.consume_tokens(output[len(consumed) :])
        allowed = matcher.compute_bitmask()
        if matcher.is_error():
            raise GrammarError(matcher.get_error()[:_MAX_CAUSE_CHARS])
        return allowed


class Guides:
    def __init__(self, compiler: GrammarCompiler) -> None:
        self.on_ready: Callable[[], None] = lambda: None  # called on another thread
        self._compiler = compiler
        self._threads = ThreadPoolExecutor(2, "grammars")

    def __call__(self, request: EngineRequest, grammar: str) -> GrammarGuide:
        guide, length = GrammarGuide(), len(request.task.prompt)
        outputs = {sequence.index: sequence.token_ids[length:] for sequence in request.all_sequences}

        def prepare() -> None:
            try:
                if not request.ended:
                    guide.prepare(self._compiler, grammar, outputs)
            finally:
                guide.is_ready = True
                self.on_ready()

        self._threads.submit(prepare)
        return guide
