"""Per-token policy losses. All tensors are [tokens].

`old` is the learner before this batch's first update, and clipping acts on the ratio to it.
"""

import torch
from torch import Tensor

MAX_IMPORTANCE_WEIGHT = 2.0


def clipped(logprobs: Tensor, old: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """PPO's loss: no gradient once the ratio has moved far enough in the right direction."""
    ratio = (logprobs - old).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages)


def cispo(logprobs: Tensor, old: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """The ratio is a clipped weight, so every token keeps a gradient."""
    weight = (logprobs - old).detach().exp().clamp(1 - low, 1 + high)
    return -weight * advantages * logprobs


def sequence_anchors(logprobs: Tensor, old: Tensor, mask: Tensor, lengths: list[int]) -> Tensor:
    """What to take for `old`, so that each token's ratio is the geometric mean of its sequence's.

    With these, `clipped` has the value and the gradient of GSPO.
    """
    pairs = zip(((logprobs - old) * mask).split(lengths), mask.split(lengths), strict=True)
    means = [(shift.sum() / kept.sum().clamp(min=1)).expand_as(shift) for shift, kept in pairs]
    return (logprobs - torch.cat(means)).detach()


def importance_weights(old: Tensor, sampler: Tensor) -> Tensor:
    """Corrects for a sampler that differs from `old` by rounding or lag."""
    return (old - sampler).detach().exp().clamp(max=MAX_IMPORTANCE_WEIGHT)
