"""Dividing examples among ranks, and into micro-batches that fit in memory."""

import bisect
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from rollwise.learner.batch import Example, Targets
from rollwise.learner.splitting import TreeSplitter
from rollwise.model.packing import Tree
from rollwise.records import SamplingParams

FILLER = -1  # the `Targets.sample` of a batch that has no gradient
BUDGET_GROWTH = 1.25


class Allowance(NamedTuple):
    """Lets the parts of a forked tree grow past their budget, so that they repeat less."""

    tokens: int  # the size up to which they may grow
    repeated: float  # they stop growing once they repeat no more than this share of the tree


@dataclass(frozen=True)
class MicroBatch:
    """Examples of one kind, which go through the model in one pass."""

    examples: Sequence[Example]

    @classmethod
    def filler(cls) -> Self:
        """Return a batch with no gradient, which keeps a rank in step with busier ranks."""
        token, no, zero = np.zeros(1, np.int64), np.zeros(1, np.bool_), np.zeros(1, np.float32)
        targets = Targets(
            sample=FILLER,
            sample_tokens=1,
            indices=token,
            token_ids=token,
            loss_mask=no,
            advantages=zero,
            weights=zero,
            sampler_logprobs=zero,
            on_policy=no,
            old_logprobs=np.full(1, np.nan, np.float32),
        )
        return cls([Example(Tree(token, targets=targets), SamplingParams(max_tokens=1))])

    @property
    def trees(self) -> list[Tree]:
        """The inputs of the forward pass."""
        return [example.tree for example in self.examples]

    @property
    def size(self) -> int:
        """The number of tokens that go through the model, without any padding."""
        return sum(tree.size for tree in self.trees)

    @functools.cached_property
    def targets(self) -> list[Targets]:
        """The targets of all nodes, in the order of the logits."""
        nodes = (node for tree in self.trees for node in tree.nodes())
        return [node.targets for node in nodes if node.targets is not None]

    @property
    def lengths(self) -> list[int]:
        """The number of tokens of each of `targets`."""
        return [len(targets.token_ids) for targets in self.targets]

    @property
    def has_whole_samples(self) -> bool:
        """Whether it scores every sampled token of its samples, and shares none with another."""
        present: Counter[int] = Counter()
        for targets in self.targets:
            present[targets.sample] += len(targets.indices)
        return all(present[targets.sample] == targets.sample_tokens for targets in self.targets)

    @property
    def teachers(self) -> tuple[str, ...]:
        """The names of the teachers of all its examples."""
        return self.examples[0].teachers

    def column(self, name: str) -> np.ndarray:
        """Return one array of `Targets`, joined over all nodes."""
        return np.concatenate([getattr(targets, name) for targets in self.targets])


def divide_among_ranks(examples: Sequence[Example], ranks: int) -> list[tuple[Example, ...]]:
    """Balance the ranks by tokens: the largest example goes to the rank that has the fewest."""
    fair_share = math.ceil(sum(example.tree.size for example in examples) / ranks)
    # An episode is not cut up for the sake of balance, since its parts would repeat its history.
    parts = [part for x in examples for part in _split(x, max(fair_share, x.forked_tokens))]
    loads = [0] * ranks
    shares: list[list[int]] = [[] for _ in range(ranks)]
    for index in _largest_first(parts):
        rank = loads.index(min(loads))
        loads[rank] += parts[index].tree.size
        shares[rank].append(index)
    return [tuple(parts[index] for index in sorted(share)) for share in shares]


def micro_batches(
    examples: Sequence[Example], budget: int, allowances: Sequence[Allowance] = ()
) -> list[MicroBatch]:
    """Pack examples into micro-batches of at most `budget` tokens.

    A micro-batch has a fixed cost, so this is best-fit decreasing: the largest example goes first,
    each into the fullest batch that has room. A sequence that is over the budget goes alone.

    Each part of a forked episode repeats its history. Where that would add much, the parts grow
    past the budget as each of `allowances` in turn lets them, and go alone too.
    """
    parts = [part for example in examples for part in _split(example, budget, allowances)]
    # For each kind, the batches as (room left, indices of parts), sorted by room.
    by_kind: dict[object, list[tuple[int, list[int]]]] = defaultdict(list)
    for index in _largest_first(parts):
        size, batches = parts[index].tree.size, by_kind[parts[index].kind]
        fullest = bisect.bisect_left(batches, (size, []))
        room, members = batches.pop(fullest) if fullest < len(batches) else (budget, [])
        bisect.insort(batches, (room - size, [*members, index]))
    return [
        MicroBatch([parts[index] for index in sorted(members)])
        for batches in by_kind.values()
        for _, members in batches
    ]


def _largest_first(examples: Sequence[Example]) -> list[int]:
    return sorted(range(len(examples)), key=lambda index: -examples[index].tree.size)


def _split(example: Example, budget: int, allowances: Sequence[Allowance] = ()) -> list[Example]:
    size = example.tree.size
    if size <= budget:
        return [example]
    splitter = TreeSplitter(example.tree)
    for most, repeated in allowances if example.forked_tokens else ():
        budget = max(budget, splitter.longest)  # which has to fit in any case
        while budget < most and splitter.repeated(budget) > repeated * size:
            budget = min(most, math.ceil(budget * BUDGET_GROWTH))
    return [replace(example, tree=tree) for tree in splitter.split(budget)]
