"""Grows trees of guesses as EAGLE-2 does (Li et al., 2024): the likeliest nodes of each level get children."""

import math
from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from model_engine.kernels.interface import Span
from model_engine.kv_cache.tensors import KvTensors
from model_engine.models.hidden_states import FeatureReader
from model_engine.step_plan import Chunk, DraftTree, Outcome, Path, StepPlan


class Heads(Protocol):
    def advance(
        self, states: Tensor, token_ids: list[int], spans: Sequence[Span], kv: KvTensors
    ) -> Tensor:
        """A state for each token, from the state or the feature of the one before it."""

    def logits(self, states: Tensor, depth: int) -> Tensor: ...


class _Node(NamedTuple):
    log_prob: float
    path: Path
    row: int  # among the states: its parent's until it has advanced, and then its own
    tree_slots: tuple[int, ...] = ()


class _Growth:
    def __init__(self, chunk: Chunk, last_row: int) -> None:
        assert chunk.extras
        assert chunk.extras.tree
        self.chunk = chunk
        self.order = chunk.extras.tree
        self.tips = [_Node(0.0, (), last_row)] if self.order.size else []
        self._nodes: list[_Node] = []

    def branch(
        self, likeliest: dict[int, list[tuple[float, int]]], depth: int, first_row: int
    ) -> list[_Node]:
        """`likeliest` has the log-probs and tokens for each row. Gives the children that must advance."""
        children = [
            _Node(tip.log_prob + log_prob, (*tip.path, token_id), tip.row, tip.tree_slots)
            for tip in self.tips
            for log_prob, token_id in likeliest[tip.row][: self.order.branches]
            if math.isfinite(log_prob)
        ]
        self._nodes += children
        best = _best(children, self.order.branches if depth + 1 < self.order.depth else 0)
        first_place = self.chunk.place + 1 + depth * self.order.branches
        self.tips = [
            node._replace(row=first_row + at, tree_slots=(*node.tree_slots, first_place + at))
            for at, node in enumerate(best)
        ]
        return best

    def tree(self) -> DraftTree:
        return DraftTree([node.path for node in _best(self._nodes, self.order.size)])


class HeadRunner:
    steps_ahead = 0

    def __init__(self, heads: Heads, features: FeatureReader, kv: KvTensors) -> None:
        self._heads = heads
        self._features = features
        self._kv = kv
        self._launched: deque[StepPlan] = deque()

    def launch(self, plan: StepPlan) -> None:
        self._launched.append(plan)

    def collect(self) -> list[Outcome]:
        chunks = self._launched.popleft().chunks
        ends = accumulate(len(chunk.token_ids) for chunk in chunks)
        growths = [_Growth(chunk, end - 1) for chunk, end in zip(chunks, ends, strict=True)]
        features = self._features(
            [(each.chunk.block_tables[0], each.order.feature_places) for each in growths]
        )
        spans = [Span(chunk.start, len(chunk.token_ids), chunk.block_tables[0]) for chunk in chunks]
        states = self._heads.advance(
            features, [each for chunk in chunks for each in chunk.token_ids], spans, self._kv
        )
        depth = 0
        while growing := [growth for growth in growths if growth.tips]:
            states = self._grow(growing, states, depth)
            depth = depth + 1
        if states.is_cuda:
            torch.cuda.current_stream().synchronize()  # since the blocks may be freed next
        return [growth.tree() for growth in growths]

    def _grow(self, growths: list[_Growth], states: Tensor, depth: int) -> Tensor:
        rows = [tip.row for growth in growths for tip in growth.tips]
        log_probs = self._heads.logits(states[rows], depth).log_softmax(-1)
        best = log_probs.topk(
            min(log_probs.shape[1], max(growth.order.branches for growth in growths))
        )
        pairs = (
            list(zip(*each, strict=True))
            for each in zip(best.values.tolist(), best.indices.tolist(), strict=True)
        )
        likeliest = dict(zip(rows, pairs, strict=True))
        children = list[_Node]()
        for growth in growths:
            children += growth.branch(likeliest, depth, len(children))
        spans = [
            Span(
                growth.chunk.place + 1 + depth,
                1,
                growth.chunk.block_tables[0],
                tree_slots=tip.tree_slots,
            )
            for growth in growths
            for tip in growth.tips
        ]
        parents = states[[each.row for each in children]]
        token_ids = [each.path[-1] for each in children]
        return self._heads.advance(parents, token_ids, spans, self._kv) if children else states


def _best(nodes: list[_Node], count: int) -> list[_Node]:
    """No child is likelier than its parent, and of equals the earlier comes first."""
    return sorted(nodes, key=lambda node: -node.log_prob)[:count]
