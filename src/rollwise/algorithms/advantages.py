"""Rewards to advantages."""

import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollwise.config import Config
from rollwise.config.algorithm import ADVANTAGES
from rollwise.errors import RollwiseError
from rollwise.records import Group, Sample
from rollwise.utils import user_code

EPSILON = 1e-6
Rewards = Sequence[float | None]


def group_advantages(rewards: Rewards, normalise: bool = True) -> list[float]:
    """Return `(r - mean(r)) / (std(r) + 1e-6)` over a group, or without `normalise` `r - mean(r)`.

    `std` is the sample standard deviation. An unscored sample gets 0 and stays out of both. The
    sums are exact, so equal rewards give exactly 0, with no residue for the division to blow up.
    """
    scored = [reward for reward in rewards if reward is not None]
    if len(scored) < 2:
        return [0.0] * len(rewards)
    mean = statistics.mean(scored)
    spread = statistics.stdev(scored) + EPSILON if normalise else 1.0
    return [0.0 if reward is None else (reward - mean) / spread for reward in rewards]


def leave_one_out(rewards: Rewards) -> list[float]:
    """Return each reward minus the mean of the others in its group, as RLOO does."""
    count = sum(reward is not None for reward in rewards)
    centred = group_advantages(rewards, normalise=False)
    # r - mean(others) = (r - mean(all)) * n / (n - 1)
    return [advantage * count / max(1, count - 1) for advantage in centred]


def length_penalty(length: int, max_tokens: int, share: float) -> float:
    """Return DAPO's overlong penalty: 0, falling to -1 over the last `share` of `max_tokens`."""
    if not share:
        return 0.0
    return min(0.0, (max_tokens - length) / (share * max_tokens) - 1)


def per_token_advantages(sample: Sample) -> np.ndarray:
    """Return `sample.advantage` as one float32 for each token, or raise if it cannot be that."""
    advantage: Any = sample.advantage
    if hasattr(advantage, "detach"):  # a tensor, on any device
        advantage = advantage.detach().float().cpu()
    try:
        values = np.asarray(advantage, np.float32)
    except (TypeError, ValueError):
        values = np.array(np.nan)
    length = len(sample.token_ids)
    if values.shape not in ((), (length,)) or not np.isfinite(values).all():
        raise RollwiseError(
            f"an advantage is a finite number, or one for each of the sample's {length} tokens; "
            f"this one is {sample.advantage!r:.200}"
        )
    return np.full(length, values)


class Estimator:
    """Sets the advantages of a step's samples, and marks those that the loss ignores."""

    def __init__(self, config: Config) -> None:
        self._algorithm, self._max_tokens = config.algorithm, config.rollout.max_tokens
        self._has_agent = bool(config.episode.agent)
        named = config.algorithm.advantage
        self._own = None if named in ADVANTAGES else user_code.find(named)

    def __call__(self, groups: Sequence[Group]) -> None:
        """Set `advantage` and `ignored` on the samples of all groups that are not left out."""
        groups = [group for group in groups if not all(s.ignored for s in group.samples)]
        rewards = [[self._shaped(sample, group) for sample in group.samples] for group in groups]
        advantages = self._ask_user(rewards, groups) if self._own else self._built_in(rewards)
        samples = [sample for group in groups for sample in group.samples]
        for sample, advantage in zip(samples, advantages, strict=True):
            sample.advantage = advantage
            if self._algorithm.mask_truncated and sample.finish != "stop":
                sample.ignored = True
            if self._own:
                per_token_advantages(sample)  # raises if it does not fit the sample

    def _shaped(self, sample: Sample, group: Group) -> float | None:
        if sample.reward is None:
            return None
        share = self._algorithm.length_penalty
        limit = sample.sampling.max_tokens if sample.sampling else self._max_tokens
        prompt = group.prompt.token_ids
        if self._has_agent:  # the limit is on what the model writes, and replies may overlap
            length = min(sample.own_tokens, limit)
        else:  # it is on each sequence
            length = sample.tree(prompt).longest() - len(prompt)
        return sample.reward + length_penalty(length, limit, share)

    def _built_in(self, rewards: Sequence[Rewards]) -> list[float]:
        match self._algorithm.advantage:
            case "batch":
                return group_advantages([reward for group in rewards for reward in group])
            case "leave_one_out":
                return [x for group in rewards for x in leave_one_out(group)]
            case kind:
                return [x for group in rewards for x in group_advantages(group, kind == "group")]

    def _ask_user(self, rewards: Sequence[Rewards], groups: Sequence[Group]) -> list[Any]:
        assert self._own
        with user_code.blamed("algorithm.advantage"):
            arguments = user_code.accepted(self._own, {"rewards": rewards, "groups": groups})
            result = [list(map(_plain, group)) for group in self._own(**arguments)]
        if list(map(len, result)) != list(map(len, rewards)):
            raise RollwiseError(
                "algorithm.advantage must return a list for each group, with a finite number for "
                f"each sample or for each of its tokens; it returned {result!r:.200}"
            )
        return [advantage for group in result for advantage in group]


def _plain(advantage: Any) -> float | list[float]:
    return [float(x) for x in advantage] if np.ndim(advantage) else float(advantage)
