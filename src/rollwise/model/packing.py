"""Laying groups out in one row of tokens, with each prompt once and no padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np


@dataclass(frozen=True)
class Tree:
    """Sequences that share their first tokens."""

    trunk: Sequence[int]
    branches: Sequence[Sequence[int]]

    @classmethod
    def predicting(cls, prompt: Sequence[int], responses: Sequence[Sequence[int]]) -> Self:
        """The inputs from which `responses` are predicted: one branch token per response token.

        So every branch opens with the prompt's last token, and the trunk never needs logits.
        """
        return cls(prompt[:-1], [[prompt[-1], *response][:-1] for response in responses])

    @property
    def size(self) -> int:
        return len(self.trunk) + sum(map(len, self.branches))


class Segment(NamedTuple):
    """A trunk or a branch. Its tokens see their trunk, and their own segment causally."""

    start: int
    end: int
    trunk_start: int  # a trunk's own trunk is empty
    trunk_end: int
    readers_end: int  # no token from here on sees this segment


@dataclass(frozen=True)
class Pack:
    tokens: np.ndarray  # [tokens]
    positions: np.ndarray  # [tokens], within each token's own sequence
    branch_rows: np.ndarray  # where the branch tokens are, in order
    segments: list[Segment]  # none is empty

    @classmethod
    def of(cls, trees: Sequence[Tree]) -> Self:
        tokens: list[int] = []
        positions, branch_rows, segments = [], [np.arange(0)], []
        for tree in trees:
            first, fork = len(tokens), len(tokens) + len(tree.trunk)
            segments.append(Segment(first, fork, first, first, first + tree.size))
            tokens += tree.trunk
            positions.append(np.arange(len(tree.trunk)))
            for branch in tree.branches:
                start, end = len(tokens), len(tokens) + len(branch)
                segments.append(Segment(start, end, first, fork, end))
                tokens += branch
                positions.append(np.arange(len(branch)) + len(tree.trunk))
                branch_rows.append(np.arange(start, end))
        return cls(
            np.array(tokens, np.int64),
            np.concatenate(positions),
            np.concatenate(branch_rows),
            [segment for segment in segments if segment.end > segment.start],
        )
