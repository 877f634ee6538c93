"""Engines turn prompts into tokens, and take new weights."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from torch import Tensor

from rollwise.records import Sample


class Engine(Protocol):
    async def generate(
        self, prompt: Sequence[int], samples: Sequence[Sample], max_tokens: int, temperature: float
    ) -> None:
        """Extend each unfinished sample, in place, to an EOS token or to `max_tokens` in all.

        Samples that have tokens are continued. Cancelling the call keeps what was sampled so
        far. Temperature 0 is greedy. A call may outlive any number of `load_weights`.
        """

    async def load_weights(self, weights: Mapping[str, Tensor], version: int) -> None:
        """Sample from these weights from now on. Every parameter must be there."""

    async def close(self) -> None: ...
