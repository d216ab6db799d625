"""The dispatcher's record of the tokens that a request has generated so far.

With the tokenised request, it is all that a worker needs to continue, so both the hand-over and
every failover are built from it. It also recognises a token that is reported a second time.
Text is the job of orchestrator.outputs.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from baton.messages import BeamScores, BeamStep, Generate, RequestKey, Token, TokenizedRequest

TokenEvent = TypeVar("TokenEvent", Token, BeamStep)


class DecodingHistory(ABC, Generic[TokenEvent]):
    """One request's generated tokens. There is a subclass for each way of decoding."""

    def __init__(self, tokenized: TokenizedRequest) -> None:
        # True once every sequence has its first token. Those tokens all come in one report.
        self.has_begun = False
        self.is_finished = False
        self.finished_sequences: set[int] = set()  # by index; these need no more tokens
        # True if a stop string has ended a sequence, which a worker cannot see for itself.
        self.has_hit_stop_string = False
        self._tokenized = tokenized

    @abstractmethod
    def add(self, event: TokenEvent) -> bool:
        """Records the event, or returns False if it is a duplicate or its sequence has ended."""

    @abstractmethod
    def build_generate(self, key: RequestKey, source: str | None) -> Generate:
        """Builds the command that has a worker continue from these tokens.

        The worker pulls the prompt's KV from the worker `source`, or computes it if that is None.
        """

    @abstractmethod
    def count_tokens(self) -> int:
        """Returns the number of output tokens, as the request's usage reports it."""

    def stop_sequence(self, sequence_index: int) -> None:
        """Ends a sequence whose latest token has completed a stop string."""
        self.has_hit_stop_string = True
        self._finish_sequence(sequence_index)

    def _finish_sequence(self, sequence_index: int) -> None:
        self.finished_sequences.add(sequence_index)
        self.is_finished = len(self.finished_sequences) == self._tokenized.num_sequences


class SamplingHistory(DecodingHistory[Token]):
    """The token IDs of one or more sequences that are sampled independently."""

    def __init__(self, tokenized: TokenizedRequest) -> None:
        super().__init__(tokenized)
        self._token_ids: list[list[int]] = [[] for _ in range(tokenized.num_sequences)]
        self._num_begun = 0

    def add(self, event: Token) -> bool:
        index = event.sequence_index
        token_ids = self._token_ids[index]
        if index in self.finished_sequences or event.position != len(token_ids):
            return False
        token_ids.append(event.token_id)
        if event.position == 0:
            self._num_begun += 1
            self.has_begun = self._num_begun == len(self._token_ids)
        if event.finish_reason:
            self._finish_sequence(index)
        return True

    def build_generate(self, key: RequestKey, source: str | None) -> Generate:
        outputs = [token_ids.copy() for token_ids in self._token_ids]
        finished = tuple(sorted(self.finished_sequences))
        return Generate(key, self._tokenized, outputs, source, finished_sequences=finished)

    def count_tokens(self) -> int:
        return sum(map(len, self._token_ids))


@dataclass(frozen=True, slots=True)
class BeamPath:
    """One beam, as a linked list from its latest token backwards, so beams share their prefixes."""

    parent: "BeamPath | None"
    token: Token
    score: float

    def tokens(self) -> list[Token]:
        """Returns the beam's tokens, first to last."""
        tokens = [self.token]
        path = self
        while path.parent:
            path = path.parent
            tokens.append(path.token)
        return tokens[::-1]


class BeamHistory(DecodingHistory[BeamStep]):
    """The live beams of a beam search, and the best of those that have finished."""

    def __init__(self, tokenized: TokenizedRequest, num_returned: int) -> None:
        super().__init__(tokenized)
        self.num_returned = num_returned  # the number of beams that the client gets
        self.num_steps = 0
        self._live_beams: list[BeamPath] = []
        self._finished_beams: list[BeamPath] = []  # best first

    def add(self, event: BeamStep) -> bool:
        if event.position != self.num_steps:
            return False
        paths = [
            BeamPath(self._live_beams[parent] if self._live_beams else None, token, score)
            for parent, score, token in event.extensions
        ]
        live = [path for path in paths if not path.token.finish_reason]
        finished = [path for path in paths if path.token.finish_reason]
        self._live_beams = [] if event.is_last else live
        ranked = _best_first(self._finished_beams + finished)
        self._finished_beams = ranked[: self._tokenized.num_sequences]
        self.num_steps += 1
        self.has_begun = True
        self.is_finished = event.is_last
        return True

    def build_generate(self, key: RequestKey, source: str | None) -> Generate:
        if not self.has_begun:
            return Generate(key, self._tokenized, [[]], source)
        outputs = [[token.token_id for token in path.tokens()] for path in self._live_beams]
        scores = BeamScores(
            live=[path.score for path in self._live_beams],
            finished=[path.score for path in self._finished_beams],
        )
        return Generate(key, self._tokenized, outputs, source, beam_scores=scores)

    def count_tokens(self) -> int:
        return sum(path.token.position + 1 for path in self.best_beams())

    def best_beams(self) -> list[BeamPath]:
        """Returns the beams for the client, best first. A live one is scored as if it ended now."""
        assert self._tokenized.beam_settings
        penalty = self._tokenized.beam_settings.length_penalty
        live = [
            replace(path, score=path.score / self.num_steps**penalty) for path in self._live_beams
        ]
        return _best_first(self._finished_beams + live)[: self.num_returned]


class PoolingHistory(DecodingHistory[Token]):
    """The history of an encoder-only request, whose one token only says that it is complete."""

    def add(self, event: Token) -> bool:
        self.has_begun = True
        self.is_finished = True
        return True

    def build_generate(self, key: RequestKey, source: str | None) -> Generate:
        raise AssertionError("a pooling request ends with its context phase")

    def count_tokens(self) -> int:
        return 0


def _best_first(paths: list[BeamPath]) -> list[BeamPath]:
    return sorted(paths, key=lambda path: -path.score)
