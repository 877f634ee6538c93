"""What the learner is given: trees of tokens, with arrays that say how to score each token."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from rollwise.model.packing import Tree
from rollwise.records import SamplingParams, Scores


@dataclass(frozen=True, eq=False)
class Targets:
    """The `targets` of a tree's node. Each array has one entry for each token that it scores."""

    sample: int  # identifies these tokens in the learner's results, with `indices`
    sample_tokens: int  # the number of that sample's scored tokens, in all nodes together
    indices: np.ndarray  # into the sample's `token_ids`, ascending
    token_ids: np.ndarray  # the token that each input is trained to predict
    loss_mask: np.ndarray  # False in a batch that only keeps a rank in step
    advantages: np.ndarray
    weights: np.ndarray  # each token's share of the update's loss
    sampler_logprobs: np.ndarray  # NaN if the text was given, or sampled greedily
    on_policy: np.ndarray  # whether the old policy's own weights sampled the token
    old_logprobs: np.ndarray  # NaN while the old policy is still the present one
    teacher_scores: Mapping[str, Scores] = field(default_factory=dict)  # of remote teachers

    def __post_init__(self) -> None:
        for value in vars(self).values():
            if isinstance(value, np.ndarray):
                value.setflags(write=False)

    def part(self, start: int, end: int) -> Self:
        """Return the targets of its tokens `start:end`."""
        if end - start == len(self.indices):
            return self
        chosen = slice(start, end)
        arrays: dict[str, Any] = {
            name: value[chosen]
            for name, value in vars(self).items()
            if isinstance(value, np.ndarray)
        }
        scores = {name: scores.at(chosen) for name, scores in self.teacher_scores.items()}
        return replace(self, **arrays, teacher_scores=scores)


@dataclass(frozen=True, eq=False)
class Example:
    """A prompt with its responses, as one tree of any depth.

    If all its sequences begin with the prompt, the root holds all of that but its last token, with
    which each of its children begins.
    """

    tree: Tree
    sampling: SamplingParams  # the distribution under which the tokens are scored
    teachers: tuple[str, ...] = ()  # the reference model included
    teacher_prompts: Mapping[str, list[int]] = field(default_factory=dict)  # where they differ
    forked_tokens: int = 0  # the size of its largest episode that has forks, if there is one

    @property
    def kind(self) -> tuple[object, ...]:
        """Examples of one kind can share a micro-batch."""
        sampling, has_routes = self.sampling, self.tree.routes is not None
        return self.teachers, sampling.temperature, sampling.top_k, sampling.top_p, has_routes


@dataclass(frozen=True)
class Batch:
    """One rank's share of a call of `forward_backward`. It holds no text and no columns."""

    examples: tuple[Example, ...]
    # The gradient so far is multiplied by this first, as the count that normalises it has grown.
    # It is 0 for the first batch of an update.
    earlier_share: float = 0.0
