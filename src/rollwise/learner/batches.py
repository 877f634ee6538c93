"""Splitting a step's groups into micro-batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rollwise.model.packing import Tree
from rollwise.records import Group, Sample


@dataclass(frozen=True)
class MicroBatch:
    groups: list[Group]

    @property
    def samples(self) -> list[Sample]:
        return [sample for group in self.groups for sample in group.samples]

    def trees(self) -> list[Tree]:
        return [
            Tree.predicting(group.prompt.token_ids, [s.token_ids for s in group.samples])
            for group in self.groups
        ]

    def per_token(self, field: str, dtype: type) -> np.ndarray:
        """A field of `Sample` for every response token, in the order of the trees' branches."""
        return np.concatenate(
            [
                np.broadcast_to(np.asarray(getattr(sample, field), dtype), len(sample.token_ids))
                for sample in self.samples
            ]
        )


def worth_training(groups: Sequence[Group]) -> list[Group]:
    """The samples that have a gradient; failing that one group, which measures logprob_gap."""
    trainable = [g.with_samples([s for s in g.samples if any(s.loss_mask)]) for g in groups]
    useful = [
        g.with_samples([s for s in g.samples if s.advantage or g.teachers]) for g in trainable
    ]
    return [g for g in useful if g.samples] or [g for g in trainable if g.samples][:1]


def micro_batches(groups: Sequence[Group], budget: int) -> Iterator[MicroBatch]:
    """Batches of at most `budget` packed tokens, each for one set of teachers, and else in order.

    A longer sequence goes alone.
    """
    groups = sorted(groups, key=lambda group: group.teachers)
    batch: list[Group] = []
    used = 0
    for part in (part for group in groups for part in _split(group, budget)):
        if batch and (used + _size(part) > budget or part.teachers != batch[0].teachers):
            yield MicroBatch(batch)
            batch, used = [], 0
        batch.append(part)
        used += _size(part)
    if batch:
        yield MicroBatch(batch)


def _split(group: Group, budget: int) -> Iterator[Group]:
    part = group.with_samples([])
    for sample in group.samples:
        if part.samples and _size(part) + len(sample.token_ids) > budget:
            yield part
            part = group.with_samples([])
        part.samples.append(sample)
    yield part


def _size(group: Group) -> int:
    return len(group.prompt.token_ids) - 1 + sum(len(s.token_ids) for s in group.samples)
