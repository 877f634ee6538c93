"""Rewards to advantages."""

import statistics
from collections.abc import Sequence

EPSILON = 1e-6


def group_advantages(rewards: Sequence[float | None], normalise: bool = True) -> list[float]:
    """Each reward less its group's mean, over the group's sample standard deviation.

    An unscored sample gets 0 and stays out of both. `statistics` sums exactly, so equal rewards
    give exactly 0, with no rounding residue for the division to blow up.
    """
    scored = [reward for reward in rewards if reward is not None]
    if len(scored) < 2:
        return [0.0] * len(rewards)
    mean = statistics.mean(scored)
    spread = statistics.stdev(scored) + EPSILON if normalise else 1.0
    return [0.0 if reward is None else (reward - mean) / spread for reward in rewards]
