"""Turning a group's samples into one tree of inputs, in which shared prefixes appear once.

A row of that tree is an input, and is there to predict one token of a sample: it holds the token
before that one. So a context that was sampled from twice ends in two rows, each with its logits.
A row that predicts no sampled token needs no logits, and any equal row can stand in for it.
"""

import bisect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from rollwise.learner.batch import Targets
from rollwise.model.packing import Tree
from rollwise.records import Sample
from rollwise.utils.token_tree import ROOT


def group_tree(prompt_ids: Sequence[int], samples: Sequence[tuple[Sample, Targets]]) -> Tree:
    """Return the tree that scores each sampled token once, in the context of its sampling.

    Each sample comes with the targets of its sampled tokens, and has at least one. With router
    replay, the samples must agree on the experts of the prompt.
    """
    builder = _Builder(prompt_ids, samples[0][0].routes)
    for sample, targets in samples:
        builder.add(sample, targets)
    return builder.tree()


@dataclass(eq=False)
class _Chain:
    """Rows that each follow the one before. Rows are numbered through all chains."""

    first: int  # the number of its first row
    after: int  # the row that its first follows, or ROOT
    tokens: np.ndarray
    routes: np.ndarray | None
    targets: Targets | None = None  # of the rows `scored`
    scored: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # from its first row

    def node(self, start: int, end: int, children: list[Tree]) -> Tree:
        """Return its rows `start:end`, which count from its first, as a node."""
        routes = None if self.routes is None else self.routes[start:end]
        low, high = self.scored.searchsorted((start, end))
        if self.targets is None or low == high:
            return Tree(self.tokens[start:end], children, routes=routes)
        targets = self.targets.part(low, high)
        scored = None if high - low == end - start else self.scored[low:high] - start
        return Tree(self.tokens[start:end], children, targets, routes=routes, scored=scored)


class _Builder:
    """Collects the samples' rows as chains, and then cuts those into nodes."""

    def __init__(self, prompt_ids: Sequence[int], routes: np.ndarray | None) -> None:
        self._prompt = np.array(prompt_ids, np.int64)
        self._chains: list[_Chain] = []
        self._firsts: list[int] = []
        self._rows = 0
        self._branches: dict[tuple[int, int], _Chain] = {}  # by `after` and first token
        self._no_routes = None if routes is None else routes[:0]
        if count := len(prompt_ids) - 1:
            self._append(_Chain(0, ROOT, self._prompt[:-1], _sliced(routes, 0, count)))

    def add(self, sample: Sample, targets: Targets) -> None:
        """Add the rows that the sample needs, and that no earlier rows can stand in for."""
        prompt_length = len(self._prompt)
        tokens = np.concatenate([self._prompt, np.array(sample.token_ids, np.int64)])
        sampled = targets.indices + prompt_length
        # The row that predicts each token. The prompt's are the first rows, and a root has none.
        row_of = np.arange(-1, len(tokens) - 1)
        for start, end, after, _ in sample.tree(self._prompt).runs:
            if start < prompt_length:
                start, after = prompt_length, prompt_length - 1
            elif after == ROOT:
                row_of[start] = ROOT
                start, after = start + 1, start
            end = min(end, sampled[-1] + 1)
            if start >= end:
                continue
            inputs = np.arange(start - 1, end - 1)
            inputs[0] = after
            low, high = sampled.searchsorted((start, end))
            routes = None if sample.routes is None else sample.routes[inputs]
            chain = _Chain(0, row_of[after], tokens[inputs], routes)
            if low < high:
                chain.targets, chain.scored = targets.part(low, high), sampled[low:high] - start
            row_of[start:end] = self._merge(chain)

    def tree(self) -> Tree:
        """Return the tree, without the rows that lead to no sampled token."""
        # For each chain, the subtrees that follow it, by the number of its rows that precede them.
        # They are collected from the last to the first.
        below: dict[_Chain | None, dict[int, list[Tree]]] = defaultdict(lambda: defaultdict(list))
        leaves: dict[Tree, int] = {}

        def ordered(children: list[Tree]) -> list[Tree]:
            # With the main line first, its rows are adjacent in a pack, and read as one range.
            return sorted(children, key=leaves.__getitem__)[::-1]

        for chain in reversed(self._chains):
            followers = below[chain]
            bounds = {0, *followers}
            if len(chain.scored) and chain.scored[-1] >= max(bounds):
                bounds.add(int(chain.scored[-1]) + 1)
            end, *starts = sorted(bounds, reverse=True)
            for start in starts:
                node = chain.node(start, end, ordered(followers[end]))
                leaves[node] = sum(leaves[child] for child in node.children) or 1
                followers[start].append(node)
                end = start
            if followers[0]:
                parent, offset = self._place_after(chain.after)
                below[parent][offset] += followers[0]

        roots = ordered(below[None][0])
        if len(roots) == 1 and len(self._prompt) > 1:
            return roots[0]
        return Tree(self._prompt[:0], roots, routes=self._no_routes)

    def _merge(self, new: _Chain) -> np.ndarray:
        """Find the rows that can stand in for the chain's first, and add the rest. Returns all."""
        rows = np.empty(len(new.tokens), np.int64)
        unscored = new.scored[0] if len(new.scored) else len(rows)
        done, after = 0, new.after
        while done < unscored:
            places = [self._place_after(after), (self._branches.get((after, new.tokens[done])), 0)]
            for chain, offset in places:
                if chain and (count := _equal_rows(chain, offset, new, done, unscored)):
                    rows[done : done + count] = np.arange(count) + chain.first + offset
                    done += count
                    after = rows[done - 1]
                    break
            else:
                break
        if done < len(rows):
            rows[done:] = np.arange(len(rows) - done) + self._rows
            tokens, routes = new.tokens[done:], _sliced(new.routes, done, len(rows))
            self._append(_Chain(self._rows, after, tokens, routes, new.targets, new.scored - done))
        return rows

    def _append(self, chain: _Chain) -> None:
        self._chains.append(chain)
        self._firsts.append(chain.first)
        self._branches.setdefault((chain.after, chain.tokens[0]), chain)
        self._rows += len(chain.tokens)

    def _place_after(self, row: int) -> tuple[_Chain | None, int]:
        """Return the chain that has `row`, and the number of its rows up to and with that one."""
        if row == ROOT:
            return None, 0
        chain = self._chains[bisect.bisect_right(self._firsts, row) - 1]
        return chain, int(row) + 1 - chain.first


def _equal_rows(old: _Chain, offset: int, new: _Chain, start: int, end: int) -> int:
    """Return how many of the rows `start:end` of `new` equal those of `old` from `offset` on."""
    count = min(len(old.tokens) - offset, end - start)
    ours, theirs = slice(start, start + count), slice(offset, offset + count)
    differs = new.tokens[ours] != old.tokens[theirs]
    count = int(differs.argmax()) if differs.any() else count
    if new.routes is None or old.routes is None:
        return count
    experts = np.sort(new.routes[start : start + count])
    differs = (experts != np.sort(old.routes[offset : offset + count])).any((1, 2))
    return int(differs.argmax()) if differs.any() else count


def _sliced(routes: np.ndarray | None, start: int, end: int) -> np.ndarray | None:
    return None if routes is None else routes[start:end]
