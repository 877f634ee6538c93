"""Cutting a tree that is too large for one pass into parts that repeat few of its tokens."""

import bisect
from collections import defaultdict
from dataclasses import replace

from rollwise.model.packing import Tree

_NO_PARENT = -1


class TreeSplitter:
    """Splits one tree between its leaves, which keep their order.

    Each part repeats the ancestors that it needs. Their own tokens are scored only in the first.
    """

    def __init__(self, tree: Tree) -> None:
        self._nodes: list[Tree] = []  # depth first
        self._parents: list[int] = []
        # These have an entry for each leaf, and the first two one more for the end of the tree.
        self._first_nodes = [0]  # the first node that no earlier leaf needs
        self._tokens_before = [0]  # in the nodes before that one
        self._shared: list[int] = []  # the tokens that it has in common with the previous leaf
        self.longest = 0  # the tokens of the longest sequence, below which no budget can be kept

        tokens = 0
        stack = [(tree, _NO_PARENT, 0)]
        while stack:
            node, parent, above = stack.pop()
            index, depth = len(self._nodes), above + len(node.tokens)
            if index == self._first_nodes[-1]:
                self._shared.append(above)
            self._nodes.append(node)
            self._parents.append(parent)
            tokens += len(node.tokens)
            stack += [(child, index, depth) for child in reversed(node.children)]
            if not node.children:
                self._first_nodes.append(index + 1)
                self._tokens_before.append(tokens)
                self.longest = max(self.longest, depth)

    def repeated(self, budget: int) -> int:
        """Return the number of tokens that `split` would add to the tree's own."""
        return sum(self._shared[first] for first, _ in self._cuts(budget))

    def split(self, budget: int) -> list[Tree]:
        """Return parts within the budget. A sequence that is over it makes a part by itself."""
        return [self._part(first, end) for first, end in self._cuts(budget)]

    def _cuts(self, budget: int) -> list[tuple[int, int]]:
        """Return each part's first leaf and end, chosen so that the fewest tokens are repeated."""
        leaves = len(self._shared)
        # For each leaf that might begin a part: the least repetition from there on, and its end.
        least, ends = [0] * (leaves + 1), [0] * leaves
        for first in reversed(range(leaves)):
            limit = self._tokens_before[first] + budget - self._shared[first]
            furthest = max(first + 1, bisect.bisect_right(self._tokens_before, limit) - 1)
            ends[first] = min(range(furthest, first, -1), key=least.__getitem__)
            least[first] = self._shared[first] + least[ends[first]]
        cuts, first = [], 0
        while first < leaves:
            cuts.append((first, ends[first]))
            first = ends[first]
        return cuts

    def _part(self, first: int, end: int) -> Tree:
        """Return the tree of the leaves `first:end`."""
        own = range(self._first_nodes[first], self._first_nodes[end])
        indices = list(reversed(own))
        while (ancestor := self._parents[indices[-1]]) != _NO_PARENT:
            indices.append(ancestor)
        children: dict[int, list[Tree]] = defaultdict(list)  # from the last to the first
        for index in indices:
            node = self._nodes[index]
            if index not in own:
                node = replace(node, children=children[index][::-1], targets=None, scored=None)
            elif node.children:
                node = replace(node, children=children[index][::-1])
            children[self._parents[index]].append(node)
        return children[_NO_PARENT][0]
