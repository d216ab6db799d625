"""What a worker's requests share of a grammar, and how grammars take turns."""

import gc
import threading
import weakref
from queue import SimpleQueue

import llguidance
import pytest

from baton.messages import LogitsRules, RequestKey, TokenizedRequest
from model_engine.request import EngineRequest
from model_engine.structured_outputs import grammar_manager
from model_engine.structured_outputs.grammar import (
    CHOICE_START,
    GrammarCompiler,
    GrammarError,
    Vocabulary,
)
from model_engine.structured_outputs.grammar_manager import GrammarCursor, GrammarManager
from tests.support.mask_walk import small_vocabulary


class FakeWorker:
    def __init__(self):
        self.compiler = GrammarCompiler(small_vocabulary())
        self.compiled = []
        self.manager = GrammarManager(self)
        self.tokenizer = self.compiler.tokenizer
        self._wakes = SimpleQueue()
        self.manager.on_ready = lambda: self._wakes.put(None)

    def compile(self, grammar):
        self.compiled.append(grammar)
        return self.compiler.compile(grammar)

    def add(self, regex, output=""):
        grammar = f"start: /{regex}/"
        tokenized = TokenizedRequest([1], max_tokens=99, logits_rules=LogitsRules(grammar=grammar))
        request = EngineRequest(
            RequestKey(0, 0), tokenized, [self.tokenizer.greedy_tokenize(output)]
        )
        request.attach_matcher(self.manager(request, grammar))
        return request

    def mask(self, request):
        while not request.is_grammar_ready:
            self._wakes.get(timeout=60)
        return request.grammar_matcher.allowed(0)


@pytest.fixture
def worker():
    return FakeWorker()


def test_requests_with_one_grammar_share_its_text_and_one_compilation(worker):
    requests = [worker.add("ab+", output) for output in ["", "a", "abb"] * 20]
    assert len(set(map(worker.mask, requests))) == 3
    assert worker.compiled == ["start: /ab+/"]
    assert (
        len({id(request.sequences[0].tokenized.logits_rules.grammar) for request in requests}) == 1
    )


def test_a_grammar_goes_with_its_last_request(worker):
    request = worker.add("a")
    worker.mask(request)
    worker.manager._threads.shutdown()
    start = weakref.ref(request.grammar_matcher._start)
    gc.disable()
    try:
        del request
        assert start() is None
    finally:
        gc.enable()


def test_only_a_few_grammars_are_compiled_for_requests_that_wait(worker):
    requests = [worker.add(f"a{index}") for index in range(100)]
    worker.mask(requests[-1])
    worker.manager._threads.shutdown()
    assert len(worker.compiled) == grammar_manager.MAX_COMPILED_AHEAD + 1


def test_many_requests_with_a_slow_grammar_keep_no_other_grammar_waiting(worker, monkeypatch):
    may_end = threading.Event()
    consume = GrammarCursor.consume
    monkeypatch.setattr(
        GrammarCursor, "consume", lambda *arguments: may_end.wait(120) and consume(*arguments)
    )
    slow = [worker.add("a+", "aaa") for _ in range(8)]
    worker.mask(worker.add("a+"))
    try:
        assert not any(request.is_grammar_ready for request in slow)
        assert any(worker.mask(worker.add("b")))
    finally:
        may_end.set()
    assert len(set(map(worker.mask, slow))) == 1


def test_a_request_does_not_fail_because_others_have_filled_the_shared_lexer(worker, monkeypatch):
    limits = llguidance.LLParserLimits(max_lexer_states=100)
    monkeypatch.setattr(
        "model_engine.structured_outputs.grammar._limits_for", lambda grammar: limits
    )
    requests = [
        worker.add("[ab]*a[ab]{7}", f"{index:08b}".translate({48: "a", 49: "b"}))
        for index in range(100)
    ]
    assert all(any(worker.mask(request)) for request in requests)
    assert len(worker.compiled) > 1


def test_a_choice_that_the_vocabulary_cannot_spell_is_refused():
    whole = small_vocabulary()
    without_tilde = Vocabulary(
        whole.tokenizer_json.replace('"~":', '"aa":'), whole.size, whole.end_ids
    )
    with pytest.raises(GrammarError, match=r"no token for the character U\+007E"):
        GrammarCompiler(without_tilde).compile(CHOICE_START + '"a"|"a~"')
