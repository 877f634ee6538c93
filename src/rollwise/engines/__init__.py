"""Engines turn prompts into tokens, and follow the learner's weights."""

from collections.abc import Collection, Sequence
from typing import Protocol

from rollwise.errors import RollwiseError
from rollwise.records import Sample


class Engine(Protocol):
    async def generate(
        self, prompt: Sequence[int], samples: Sequence[Sample], max_tokens: int, temperature: float
    ) -> None:
        """Extend each unfinished sample, in place, to its end or to `max_tokens` in all.

        Samples that have tokens are continued. Cancelling the call leaves them fit to be
        continued. Temperature 0 is greedy. A call may outlive any number of syncs.
        """

    async def sync(self) -> None:
        """Sample from the learner's present weights from now on."""


def require_names(weights: Collection[str], expected: Collection[str]) -> None:
    if unmatched := sorted(set(weights) ^ set(expected)):
        raise RollwiseError(f"weights that only the learner or the engine has: {unmatched}")
