"""Compiles grammars with llguidance. The orchestrator does so to check one, and a worker to follow it."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # a worker whose model has no tokenizer runs without llguidance
    from llguidance import LLMatcher

STACK_BYTES = 16 << 20  # llguidance recurses along a grammar's references
# Otherwise a grammar's fixed text is tokenised, which fails where it spells an added token or is not normalised.
_OPTIONS = '\n%llguidance {"no_forcing": true}\n'


@dataclass(frozen=True)
class Vocabulary:
    tokenizer_json: str = field(repr=False)
    size: int  # at least the model's and the tokenizer's, which may differ
    end_ids: list[int]


class GrammarError(Exception):
    """The grammar is wrong, or too complex."""


class GrammarCompiler:
    def __init__(self, vocabulary: Vocabulary) -> None:
        """This holds the GIL for a third of a second or more, so it belongs in start-up."""
        import llguidance

        self.vocabulary = vocabulary
        self._new_matcher = llguidance.LLMatcher
        self._limits = llguidance.LLParserLimits(verbose_errors=False)
        self.tokenizer = llguidance.LLTokenizer(
            vocabulary.tokenizer_json, n_vocab=vocabulary.size, eos_token=vocabulary.end_ids
        )

    def compile(self, grammar: str) -> "LLMatcher":
        """A matcher at the grammar's start. Other threads run meanwhile."""
        matcher = self._new_matcher(self.tokenizer, grammar + _OPTIONS, log_level=0, limits=self._limits)
        matcher.compute_bitmask()  # the first mask is the costly one, and some errors show only here
        if matcher.is_error():
            raise GrammarError(matcher.get_error())
        return matcher
