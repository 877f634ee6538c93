"""Per-token policy losses. All tensors are [tokens].

`old` is the learner before this batch's first update, and clipping acts on the ratio to it.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor


def clipped(logprobs: Tensor, old: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """Return PPO's loss, `-min(r A, clip(r, 1 - low, 1 + high) A)` with `r = p / p_old`."""
    ratio = (logprobs - old).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages)


def cispo(logprobs: Tensor, old: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """Return CISPO's loss, `-stop_grad(clip(r)) A log p`. Every token keeps a gradient."""
    weight = (logprobs - old).detach().exp().clamp(1 - low, 1 + high)
    return -weight * advantages * logprobs


def sequence_anchors(
    logprobs: Tensor, old: Tensor, lengths: Sequence[int], sequences: Sequence[int]
) -> Tensor:
    """Return an `old` that makes each token's ratio the geometric mean of its sequence's ratios.

    With these, `clipped` has the value and the gradient of GSPO. The tokens come in runs of these
    `lengths`, and `sequences` says to which sequence each run belongs.
    """
    runs = (logprobs - old).split(list(lengths))
    runs_of = defaultdict(list)
    for sequence, run in zip(sequences, runs, strict=True):
        runs_of[sequence].append(run)
    means = {sequence: torch.cat(own).mean() for sequence, own in runs_of.items()}
    spread = [means[s].expand(length) for s, length in zip(sequences, lengths, strict=True)]
    return (logprobs - torch.cat(spread)).detach()


def importance_weights(old: Tensor, sampler: Tensor, cap: float) -> Tensor:
    """Return `min(p_old / p_sampler, cap)`, which is truncated importance sampling.

    It corrects for a sampler that differs from the old policy by rounding or by staleness.
    """
    return (old - sampler).detach().exp().clamp(max=cap)
