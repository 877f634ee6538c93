"""The interface of an inference engine, which samples responses from the learner's weights."""

from collections.abc import Collection, Sequence
from typing import Protocol

from rollwise.errors import RollwiseError
from rollwise.records import Sample, SamplingParams, unfinished

# An episode's next prompt may lack this many of the last one's tokens, such as an opened `<think>`.
GENERATION_PROMPT = 8


class Engine(Protocol):
    """What the rollout code needs from the embedded engine or from vLLM."""

    async def generate(
        self, prompt: Sequence[int], samples: Sequence[Sample], sampling: SamplingParams
    ) -> None:
        """Extend each unfinished sample in place, to its end or to `sampling.max_tokens` in all.

        Samples that already have tokens are continued, and each records `sampling`. After a
        cancelled call they can still be continued. Calls that are in flight together may have
        different sampling parameters, and a call may outlive any number of weight syncs.
        """

    async def sync(self, version: int) -> None:
        """Load the learner's current weights, and sample from them from now on."""


def samples_to_extend(samples: Sequence[Sample], sampling: SamplingParams) -> list[Sample]:
    """Return the samples that may still grow, with `sampling` recorded on each.

    The learner scores a whole sample under one distribution, so a sample cannot be continued with
    another temperature, top-k or top-p. Its length limit and stop strings may change.
    """
    growing = unfinished(samples, sampling.max_tokens)
    wanted = _distribution(sampling)
    for sample in growing:
        if sample.token_ids and sample.sampling and _distribution(sample.sampling) != wanted:
            raise RollwiseError(
                f"a sample that was begun with {_distribution(sample.sampling)} "
                f"cannot be continued with {wanted}"
            )
    for sample in growing:
        sample.sampling = sampling
    return growing


def _distribution(sampling: SamplingParams) -> dict[str, float]:
    return {"temperature": sampling.temperature, "top_k": sampling.top_k, "top_p": sampling.top_p}


def require_names(weights: Collection[str], expected: Collection[str]) -> None:
    """Raise an error unless the learner's weights have exactly the expected names."""
    if unmatched := sorted(set(weights) ^ set(expected)):
        raise RollwiseError(f"weights that only the learner or the engine has: {unmatched}")
