"""Tails as prefix trees, so that tokens which answer choices share are run once."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor

from kv_lm_eval.engine.kernels import Layout
from kv_lm_eval.engine.requests import Tokens, common_prefix
from kv_lm_eval.engine.routing import RoutedModel

_MAX_NODES = 384  # attention within a tree is quadratic; only a single tail may be longer


@dataclass
class Tree:
    """Nodes in depth-first order."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)  # one past each node's last descendant
    paths: dict[int, list[int]] = field(default_factory=dict)  # request -> the nodes of its tail

    def __len__(self) -> int:
        return len(self.tokens)


def grow_trees(tails: Mapping[int, Tokens], first_position: int, branching: bool = True) -> Iterator[Tree]:
    """A recurrent layer can follow only a tree without branches."""
    tree, path, previous = Tree(), list[int](), Tokens()
    for request, tail in sorted(tails.items(), key=lambda item: item[1]):
        shared = common_prefix(previous, tail)
        full = shared < len(tail) and len(tree) + len(tail) - shared > _MAX_NODES
        if tree.paths and (full or (shared < len(previous) and not branching)):
            yield tree
            tree, shared = Tree(), 0
        path = [*path[:shared], *range(len(tree), len(tree) + len(tail) - shared)]
        tree.tokens += tail[shared:]
        tree.positions += range(first_position + shared, first_position + len(tail))
        tree.ends += [0] * (len(tail) - shared)
        for node in path:
            tree.ends[node] = len(tree)
        tree.paths[request], previous = path, tail
    if tree.paths:
        yield tree


def pack_trees(model: RoutedModel, rows: Sequence[tuple[int, Tree]]) -> tuple[Tensor, Layout]:
    """The tokens and layout of a pass over (fork, tree) rows."""
    counts = [len(tree) for _, tree in rows]
    firsts = list(accumulate(counts[:-1], initial=0))
    tokens = model.tensor([token for _, tree in rows for token in tree.tokens])
    positions = [position for _, tree in rows for position in tree.positions]
    ends = [first + end for first, (_, tree) in zip(firsts, rows, strict=True) for end in tree.ends]
    return tokens, Layout(
        forks=[fork for fork, _ in rows],
        counts=counts,
        first_slots=firsts,
        slots=torch.arange(len(tokens), device=model.device),
        positions=model.tensor(positions, torch.int32),
        ends=model.tensor(ends, torch.int32),
    )
