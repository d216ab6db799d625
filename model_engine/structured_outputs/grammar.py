"""Compiles Lark grammars into llguidance matchers.

The orchestrator compiles a grammar to check it, and a worker compiles it again to enforce it.
"""

import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # a worker whose model has no tokenizer runs without llguidance
    from llguidance import LLMatcher, LLParserLimits

STACK_BYTES = 16 << 20  # for a thread that runs llguidance, which recurses along references
# A list of choices is one terminal. As rules, each would be an item in the parser's rows.
CHOICE_START = "start: CHOICE\nCHOICE: "
# With forcing, llguidance tokenises a grammar's fixed text, which fails where that text spells an
# added token or is not normalised.
_OPTIONS = '\n%llguidance {"no_forcing": true}\n'
_STRING_LITERAL = re.compile(r'"(?:[^"\\]|\\.)*"')


@dataclass(frozen=True)
class Vocabulary:
    """What llguidance needs to know of a model's tokenizer, in a form that can be pickled."""

    tokenizer_json: str = field(repr=False)
    size: int  # at least the model's and the tokenizer's, which may differ
    end_ids: list[int]


class GrammarError(Exception):
    """A grammar is invalid or too complex, or an output cannot continue under it."""


class GrammarCompiler:
    """The grammar compiler for one vocabulary.

    Creating one holds the GIL for a third of a second or more, so do that at start-up.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        import llguidance

        self.vocabulary = vocabulary
        self._new_matcher = llguidance.LLMatcher
        self.tokenizer = llguidance.LLTokenizer(
            vocabulary.tokenizer_json, n_vocab=vocabulary.size, eos_token=vocabulary.end_ids
        )

    def compile(self, grammar: str) -> "LLMatcher":
        """Returns a matcher at the grammar's start. llguidance releases the GIL meanwhile."""
        if grammar.startswith(CHOICE_START):
            self._check_writable(grammar)
        matcher = self._new_matcher(
            self.tokenizer, grammar + _OPTIONS, log_level=0, limits=_limits_for(grammar)
        )
        # The first mask is the costly one, and some errors show only when it is computed.
        matcher.compute_bitmask()
        if matcher.is_error():
            raise GrammarError(matcher.get_error())
        return matcher

    def _check_writable(self, grammar: str) -> None:
        """Refuses a choice that has a character for which the vocabulary has no token.

        Some vocabularies lack rare bytes, and an output that reached one could not continue.
        """
        for literal in _STRING_LITERAL.findall(grammar):
            for character in set(json.loads(literal, strict=False)):
                if not self._writable_bytes.issuperset(character.encode()):
                    raise GrammarError(
                        f"the model has no token for the character U+{ord(character):04X}"
                    )

    @cached_property
    def _writable_bytes(self) -> frozenset[int]:
        token_ids = [
            token_id
            for token_id in range(self.tokenizer.vocab_size)
            if not self.tokenizer.is_special_token(token_id)
        ]
        return frozenset(self.tokenizer.decode_bytes(token_ids))


def _limits_for(grammar: str) -> "LLParserLimits":
    """Returns parser limits that grow with the grammar's size.

    llguidance's defaults suit small grammars. A wide one would reach them in the middle of an
    output.
    """
    import llguidance

    size = len(grammar)
    return llguidance.LLParserLimits(
        max_items_in_row=20_000 + size,
        step_max_items=500_000 + 100 * size,
        initial_lexer_fuel=1_000_000 + 100 * size,
        step_lexer_fuel=2_000_000 + 100 * size,
        verbose_errors=False,
    )
