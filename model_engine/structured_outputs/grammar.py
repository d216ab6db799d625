"""Compiles grammars with llguidance. The orchestrator does so to check one, and a worker to follow it."""

import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # a worker whose model has no tokenizer runs without llguidance
    from llguidance import LLMatcher, LLParserLimits

STACK_BYTES = 16 << 20  # llguidance recurses along a grammar's references
# one terminal, for as many rules would each be an item in the parser's rows
CHOICE_START = "start: CHOICE\nCHOICE: "
# Otherwise a grammar's fixed text is tokenised, which fails where it spells an added token or is not normalised.
_OPTIONS = '\n%llguidance {"no_forcing": true}\n'
_STRING_LITERAL = re.compile(r'"(?:[^"\\]|\\.)*"')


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
        self.tokenizer = llguidance.LLTokenizer(
            vocabulary.tokenizer_json, n_vocab=vocabulary.size, eos_token=vocabulary.end_ids
        )

    def compile(self, grammar: str) -> "LLMatcher":
        """A matcher at the grammar's start. Other threads run meanwhile."""
        if grammar.startswith(CHOICE_START):
            self._check_writable(grammar)
        matcher = self._new_matcher(
            self.tokenizer, grammar + _OPTIONS, log_level=0, limits=_limits_for(grammar)
        )
        # the first mask is the costly one, and some errors show only here
        matcher.compute_bitmask()
        if matcher.is_error():
            raise GrammarError(matcher.get_error())
        return matcher

    def _check_writable(self, grammar: str) -> None:
        """Some vocabularies lack rare bytes, and an answer that came to one could not go on."""
        for literal in _STRING_LITERAL.findall(grammar):
            for character in set(json.loads(literal, strict=False)):
                if not self._writable_bytes.issuperset(character.encode()):
                    raise GrammarError(
                        f"the model has no token for the character U+{ord(character):04X}"
                    )

    @cached_property
    def _writable_bytes(self) -> frozenset[int]:
        token_ids = [
            each
            for each in range(self.tokenizer.vocab_size)
            if not self.tokenizer.is_special_token(each)
        ]
        return frozenset(self.tokenizer.decode_bytes(token_ids))


def _limits_for(grammar: str) -> "LLParserLimits":
    """llguidance's own limits suit small grammars, and a wide one would reach them in the middle of an answer."""
    import llguidance

    size = len(grammar)
    return llguidance.LLParserLimits(
        max_items_in_row=20_000 + size,
        step_max_items=500_000 + 100 * size,
        initial_lexer_fuel=1_000_000 + 100 * size,
        step_lexer_fuel=2_000_000 + 100 * size,
        verbose_errors=False,
    )
