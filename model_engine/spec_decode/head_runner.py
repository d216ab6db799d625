"""Runs Medusa's or EAGLE's heads, and grows trees of draft tokens from them.

The trees are those of EAGLE-2 (Li et al., 2024): the likeliest nodes of each level get children,
and the likeliest nodes overall are kept.
"""

import math
from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from model_engine.kernels.attention_backend import Span
from model_engine.kv_cache.tensors import KvTensors
from model_engine.spec_decode.hidden_state_reader import HiddenStateReader
from model_engine.step_plan import Chunk, DraftPath, DraftTree, Outcome, StepPlan


class DraftHeads(Protocol):
    """What the runner asks of models/medusa.py and models/eagle.py."""

    def advance(
        self, states: Tensor, token_ids: list[int], spans: Sequence[Span], kv: KvTensors
    ) -> Tensor:
        """Returns a state for each token, from the state of the token before it.

        The first call is given the target model's hidden states.
        """

    def logits(self, states: Tensor, depth: int) -> Tensor:
        """Returns the logits for the tree's level `depth`, counted from 0."""


class _TreeNode(NamedTuple):
    """A draft token in a growing tree."""

    log_prob: float  # of its whole path
    path: DraftPath
    row: int  # in the batch of states: its parent's until it has advanced, and then its own
    tree_slots: tuple[int, ...] = ()


class _GrowingTree:
    """One sequence's tree, while it is built level by level."""

    def __init__(self, chunk: Chunk, last_row: int) -> None:
        assert chunk.extras
        assert chunk.extras.tree_request
        self.chunk = chunk
        self.request = chunk.extras.tree_request
        # These nodes get children next.
        self.frontier = [_TreeNode(0.0, (), last_row)] if self.request.size else []
        self._nodes: list[_TreeNode] = []

    def add_level(
        self, top_tokens: dict[int, list[tuple[float, int]]], depth: int, first_row: int
    ) -> list[_TreeNode]:
        """Adds the frontier's children, and returns those that become the next frontier.

        `top_tokens` has each row's best log-probs and tokens. The caller advances the returned
        nodes, whose states must then be in the rows from `first_row` on.
        """
        branches = self.request.branches
        children = [
            _TreeNode(node.log_prob + log_prob, (*node.path, token_id), node.row, node.tree_slots)
            for node in self.frontier
            for log_prob, token_id in top_tokens[node.row][:branches]
            if math.isfinite(log_prob)
        ]
        self._nodes += children
        is_last_level = depth + 1 >= self.request.depth
        best = [] if is_last_level else _pick_likeliest(children, branches)
        first_slot = self.chunk.kv_slot + 1 + depth * branches
        self.frontier = [
            node._replace(row=first_row + index, tree_slots=(*node.tree_slots, first_slot + index))
            for index, node in enumerate(best)
        ]
        return best

    def finish(self) -> DraftTree:
        return DraftTree([node.path for node in _pick_likeliest(self._nodes, self.request.size)])


class HeadRunner:
    """The StepRunner for the heads' draft steps. All of a step's work happens in `collect`."""

    steps_ahead = 0

    def __init__(
        self, heads: DraftHeads, read_hidden_states: HiddenStateReader, kv: KvTensors
    ) -> None:
        self._heads = heads
        self._read_hidden_states = read_hidden_states
        self._kv = kv
        self._launched: deque[StepPlan] = deque()

    def launch(self, plan: StepPlan) -> None:
        self._launched.append(plan)

    def collect(self) -> list[Outcome]:
        chunks = self._launched.popleft().chunks
        ends = accumulate(len(chunk.token_ids) for chunk in chunks)
        trees = [_GrowingTree(chunk, end - 1) for chunk, end in zip(chunks, ends, strict=True)]
        hidden_states = self._read_hidden_states(
            [(tree.chunk.block_tables[0], tree.request.hidden_state_slots) for tree in trees]
        )
        token_ids = [token_id for chunk in chunks for token_id in chunk.token_ids]
        spans = [Span(chunk.start, len(chunk.token_ids), chunk.block_tables[0]) for chunk in chunks]
        states = self._heads.advance(hidden_states, token_ids, spans, self._kv)
        depth = 0
        while growing := [tree for tree in trees if tree.frontier]:
            states = self._grow_level(growing, states, depth)
            depth += 1
        if states.is_cuda:
            torch.cuda.current_stream().synchronize()  # since the blocks may be freed next
        return [tree.finish() for tree in trees]

    def _grow_level(self, trees: list[_GrowingTree], states: Tensor, depth: int) -> Tensor:
        """Adds a level to each tree, and returns the states of the new frontiers."""
        rows = [node.row for tree in trees for node in tree.frontier]
        log_probs = self._heads.logits(states[rows], depth).log_softmax(-1)
        max_branches = max(tree.request.branches for tree in trees)
        top = log_probs.topk(min(log_probs.shape[1], max_branches))
        top_tokens = {
            row: list(zip(values, ids, strict=True))
            for row, values, ids in zip(
                rows, top.values.tolist(), top.indices.tolist(), strict=True
            )
        }
        children: list[_TreeNode] = []
        spans = []
        for tree in trees:
            children += tree.add_level(top_tokens, depth, first_row=len(children))
            position = tree.chunk.kv_slot + 1 + depth
            table = tree.chunk.block_tables[0]
            for node in tree.frontier:
                spans.append(Span(position, 1, table, tree_slots=node.tree_slots))
        if not children:
            return states
        parent_states = states[[child.row for child in children]]
        token_ids = [child.path[-1] for child in children]
        return self._heads.advance(parent_states, token_ids, spans, self._kv)


def _pick_likeliest(nodes: list[_TreeNode], max_nodes: int) -> list[_TreeNode]:
    """Returns the likeliest nodes, the best first.

    A parent always comes before its child: no child is likelier, and the sort is stable.
    """
    return sorted(nodes, key=lambda node: -node.log_prob)[:max_nodes]
