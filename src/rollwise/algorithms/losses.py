"""Per-token policy losses."""

import torch
from torch import Tensor

MAX_IMPORTANCE_WEIGHT = 2.0


def clipped_policy_loss(
    logprobs: Tensor, old: Tensor, sampler: Tensor, advantages: Tensor, clip: float = 0.2
) -> Tensor:
    """PPO's clipped loss for each token; all arguments are [tokens].

    `old` is the learner before this batch's first update, and clipping acts on the ratio to it.
    The sampler may differ from `old` by rounding or lag, which a capped weight corrects.
    """
    ratio = (logprobs - old).exp()
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)
    weight = (old - sampler).detach().exp().clamp(max=MAX_IMPORTANCE_WEIGHT)
    return -weight * gain
