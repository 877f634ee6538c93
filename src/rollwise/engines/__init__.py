"""Engines turn prompts into tokens, and take new weights."""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from torch import Tensor

from rollwise.errors import RollwiseError
from rollwise.records import Sample


class Engine(Protocol):
    async def generate(
        self, prompt: Sequence[int], samples: Sequence[Sample], max_tokens: int, temperature: float
    ) -> None:
        """Extend each unfinished sample, in place, to an EOS token or to `max_tokens` in all.

        Samples that have tokens are continued. Cancelling the call leaves them fit to be
        continued. Temperature 0 is greedy. A call may outlive any number of `load_weights`.
        """

    async def load_weights(self, weights: Mapping[str, Tensor], version: int) -> None:
        """Sample from these weights from now on. Every parameter must be there."""


def require_names(weights: Collection[str], expected: Collection[str]) -> None:
    if unmatched := sorted(set(weights) ^ set(expected)):
        raise RollwiseError(f"weights that only the learner or the engine has: {unmatched}")
