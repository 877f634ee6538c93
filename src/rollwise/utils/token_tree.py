"""The shape of an episode whose tokens form a tree, and are stored in one flat list."""

import bisect
import itertools
import operator
from collections.abc import Sequence
from numbers import Integral
from typing import NamedTuple

ROOT = -1  # the index that a token follows if nothing comes before it


class Fork(NamedTuple):
    """Says that a sample's `token_ids[start]` does not follow the token that is stored before it.

    It follows the token at the index `after` of `prompt.token_ids + token_ids`. With -1 it follows
    nothing, and begins a new context.
    """

    start: int
    after: int


class Run(NamedTuple):
    """The tokens `start:end`, each of which follows the one before it."""

    start: int
    end: int
    after: int  # the index that the first one follows
    place: int  # the number of tokens that come before the first one in its sequence


class TokenTree:
    """Says which token follows which. Indices count through `prompt.token_ids + token_ids`.

    It takes time and memory for each fork, and none for each token.
    """

    def __init__(self, prompt_length: int, length: int, forks: Sequence[Fork]) -> None:
        """`length` is the number of the sample's tokens, without the prompt's."""
        self._prompt_length = prompt_length
        self._starts = [0, *(prompt_length + start for start, _ in forks)]
        ends = [*self._starts[1:], prompt_length + length]
        afters = [ROOT, *(after for _, after in forks)]
        self.runs: list[Run] = []
        for start, end, after in zip(self._starts, ends, afters, strict=True):
            self.runs.append(Run(start, end, after, self.length_to(after)))

    def run_of(self, index: int) -> int:
        """Return the number of the run that has the token `index`."""
        return bisect.bisect_right(self._starts, index) - 1

    def length_to(self, index: int) -> int:
        """Return the length of the sequence that ends with the token `index`."""
        if index == ROOT:
            return 0
        run = self.runs[self.run_of(index)]
        return run.place + index + 1 - run.start

    def path(self, index: int) -> list[range]:
        """Return the indices of the sequence that ends with the token `index`, as ranges."""
        ranges = []
        while index != ROOT:
            run = self.runs[self.run_of(index)]
            ranges.append(range(run.start, index + 1))
            index = run.after
        return ranges[::-1]

    def leaves(self) -> list[int]:
        """Return the indices of those of the sample's tokens that no token follows, ascending."""
        followed = {run.after for run in self.runs}
        ends = (run.end - 1 for run in self.runs if run.end > self._prompt_length)
        return [index for index in ends if index not in followed]

    def longest(self) -> int:
        """Return the length of the longest sequence, which is what must fit in the context."""
        return max(map(self.length_to, self.leaves()), default=self._prompt_length)

    def match(self, tokens: list[int], context: list[int]) -> int:
        """Return the index at which the longest prefix of `context` that the tree has ends.

        `tokens` are the tree's ids. Of equally long matches, the latest is chosen.
        """
        best, longest = ROOT, 0
        matched_ends: list[int] = []  # for each run, where it stops agreeing with the context
        for run in self.runs:
            count = 0
            if run.after == ROOT or run.after < matched_ends[self.run_of(run.after)]:
                ahead = context[run.place : run.place + run.end - run.start]
                count = common_prefix(tokens[run.start : run.start + len(ahead)], ahead)
            matched_ends.append(run.start + count)
            if count and run.place + count >= longest:
                best, longest = run.start + count - 1, run.place + count
        return best


def fault_of_forks(forks: Sequence[Fork], prompt_length: int, loss_mask: Sequence[bool]) -> str:
    """Return what is wrong with a sample's forks, which a user may have made, if anything."""
    previous = -1
    for fork in forks:
        if not isinstance(fork, Fork) or not all(isinstance(x, Integral) for x in fork):
            return f"must hold only Fork objects of whole numbers, and has {fork!r:.100}"
        if not previous < fork.start < len(loss_mask):
            return f"must start at ascending indices of token_ids, and {fork} does not"
        if not ROOT <= fork.after < prompt_length + fork.start:
            return f"must each follow an earlier token or -1, and {fork} does not"
        if fork.after == ROOT and loss_mask[fork.start]:
            return f"has {fork}, whose first token follows nothing and so cannot be trained on"
        previous = fork.start
    return ""


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    """Return the number of ids with which both sequences begin."""
    if first == second:  # the usual case, which is much quicker to find out this way
        return len(first)
    differences = itertools.compress(itertools.count(), map(operator.ne, first, second))
    return next(differences, min(len(first), len(second)))
