"""Per-token figures, added up over micro-batches, updates and ranks."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from rollwise.records import Metrics


class TokenValues(NamedTuple):
    """A value for each of some of a sample's tokens. `Targets` has the first two fields."""

    sample: int
    indices: np.ndarray
    values: np.ndarray


@dataclass
class Totals:
    """What the learner reports about some tokens."""

    sums: dict[str, float] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    peaks: dict[str, float] = field(default_factory=dict)
    tokens: Counter[str] = field(default_factory=Counter)  # metrics that are added up
    old_logprobs: list[TokenValues] = field(default_factory=list)
    divergences: list[TokenValues] = field(default_factory=list)

    @classmethod
    def of(cls, parts: Iterable[Self]) -> Self:
        """Return the totals over all of `parts`."""
        totals = cls()
        for part in parts:
            for name, count in part.counts.items():
                totals._add(name, part.sums[name], count)
            for name, peak in part.peaks.items():
                totals._raise(name, peak)
            totals.tokens.update(part.tokens)
            totals.old_logprobs += part.old_logprobs
            totals.divergences += part.divergences
        return totals

    def average(self, name: str, values: Tensor) -> None:
        """Count `values` towards the mean that is called `name`."""
        self._add(name, float(values.sum()), len(values))

    def peak(self, name: str, values: Tensor) -> None:
        """Count `values` towards the maximum that is called `name`."""
        if len(values):
            self._raise(name, float(values.max()))

    def metrics(self) -> Metrics:
        """Return the means, the maxima and the numbers of tokens."""
        means = {name: self.sums[name] / count for name, count in self.counts.items() if count}
        return {**means, **self.peaks, **self.tokens}

    def _add(self, name: str, total: float, count: int) -> None:
        self.sums[name] = self.sums.get(name, 0.0) + total
        self.counts[name] = self.counts.get(name, 0) + count

    def _raise(self, name: str, peak: float) -> None:
        self.peaks[name] = max(peak, self.peaks.get(name, -math.inf))
