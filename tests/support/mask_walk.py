"""Samples random outputs from a grammar's real token masks, with no model."""

import random
import re

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from baton import GuidedDecoding
from model_engine.structured_outputs.grammar import GrammarCompiler, Vocabulary
from model_engine.structured_outputs.grammar_manager import GrammarManager
from orchestrator.inputs.structured_outputs.grammars import (
    build_guided_grammar,
    translate_grammar_errors,
)

# These tokens cross JSON's punctuation, as those of real vocabularies do.
_WORDS = [
    '","',
    '",',
    '"]',
    '["',
    '"],',
    '":',
    '":"',
    '"}',
    '{"',
    '"},{"',
    "],[",
    "[]",
    ",1",
    "10",
    "re",
    "red",
    "true",
]
_SPACED_WORDS = ['Ġ"', "ĠĠ", 'Ġ{"', 'Ġ["', "Ġ1", '",Ġ"']


def small_vocabulary(extra_words=()):
    pieces = [
        "<end>",
        *sorted(pre_tokenizers.ByteLevel.alphabet()),
        *_WORDS,
        *_SPACED_WORDS,
        *extra_words,
    ]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    return Vocabulary(tokenizer.to_str(), len(pieces), [0])


class MaskWalker:
    """A stand-in for a model, which picks tokens from those that a grammar allows."""

    def __init__(self, vocabulary):
        compiler = GrammarCompiler(vocabulary)
        self._grammar_manager = GrammarManager(compiler)
        self.tokenizer = compiler.tokenizer
        [self.end_id] = vocabulary.end_ids
        self._pieces = [
            self.tokenizer.decode_bytes([token_id]) for token_id in range(vocabulary.size)
        ]
        self._is_closing = np.array(
            [bool(re.fullmatch(rb'["\]}]+', piece)) for piece in self._pieces]
        )
        self._is_closing[self.end_id] = True
        self._is_punctuation = np.array(
            [bool(re.fullmatch(rb'[",:\[\]{} ]+', piece)) for piece in self._pieces]
        )
        self._is_short = np.array([len(piece) == 1 for piece in self._pieces])
        self._is_space = np.array([piece.isspace() for piece in self._pieces])

    def start(self, **form):
        """Compiles one `GuidedDecoding` field. Raises InvalidRequestError, as a server would."""
        grammar = build_guided_grammar(GuidedDecoding(**form), str)
        with translate_grammar_errors(next(iter(form))):
            return self.compile(grammar)

    def compile(self, grammar):
        return self._grammar_manager.compile_grammar(grammar)

    def accepts(self, start, text):
        """Returns whether the masks allow this output, spelled with the longest tokens."""
        cursor = start.copy()
        for token_id in self.tokenizer.greedy_tokenize(text):
            if not cursor.allows(token_id):
                return False
            cursor.consume([token_id])
        return cursor.allows(self.end_id)

    def sample(self, start, seed, max_tokens=600):
        """Samples an output, or returns None if it is cut off.

        It prefers tokens that it has used, and more and more those that close a string or a
        container.
        """
        rng = random.Random(seed)
        cursor = start.copy()
        text = b""
        is_used = np.zeros(len(self._pieces), bool)
        for step in range(max_tokens):
            mask = np.frombuffer(cursor.allowed, np.uint8)
            allowed = np.unpackbits(mask, count=len(is_used), bitorder="little") > 0
            assert allowed.any(), f"no token may follow {text}"
            preferences = [
                (self._is_closing, 0.1 + step / 200),
                (self._is_punctuation, 0.2),
                (~self._is_space, 0.9),
                (is_used, 0.4),
                (self._is_short, 0.5),
            ]
            for preferred, chance in preferences:
                if rng.random() < chance and (allowed & preferred).any():
                    allowed &= preferred
            token_id = int(rng.choice(np.flatnonzero(allowed)))
            if token_id == self.end_id:
                return text.decode()
            is_used[token_id] = True
            text += self._pieces[token_id]
            cursor.consume([token_id])
        return None
