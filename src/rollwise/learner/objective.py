"""The loss of one micro-batch, as a function of its logits."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rollwise.accelerator import Accelerator
from rollwise.algorithms.distribution import Cut, score_tokens
from rollwise.algorithms.losses import clipped_policy_loss
from rollwise.config import RolloutConfig
from rollwise.learner.batches import MicroBatch
from rollwise.learner.guidance import Guide, Term


@dataclass(frozen=True)
class Tally:
    """Per token. The last two are the learner's, and are filled in chunk by chunk."""

    mask: Tensor
    versions: Tensor
    sampler_logprobs: Tensor
    logprobs: Tensor
    entropy: Tensor


class Objective:
    def __init__(
        self,
        batch: MicroBatch,
        denominator: int,
        rollout: RolloutConfig,
        accelerator: Accelerator,
        guides: Sequence[Guide] = (),
    ) -> None:
        def column(field: str, dtype: type) -> Tensor:
            return torch.as_tensor(batch.per_token(field, dtype), device=accelerator.device)

        self._tokens = column("token_ids", np.int64)
        self._advantages = column("advantage", np.float32)
        mask, sampler = column("loss_mask", np.bool_), column("logprobs", np.float32)
        unfilled = (torch.zeros_like(sampler), torch.zeros_like(sampler))
        self.tally = Tally(mask, column("versions", np.int64), sampler, *unfilled)
        self.terms = [Term(guide, batch, mask, accelerator) for guide in guides]
        self._denominator, self._accelerator = denominator, accelerator
        self._temperature, self._cut = rollout.temperature, Cut(rollout.top_k, rollout.top_p)

    def __call__(self, logits: Tensor, rows: slice) -> Tensor:
        tally, tokens, advantages = self.tally, self._tokens[rows].clone(), self._advantages[rows]
        direct = torch.zeros_like(advantages)
        for term in self.terms:
            if term.joins_advantage:
                advantages = advantages - term(logits, tokens, rows)
            else:
                direct = direct + term(logits, tokens, rows)

        floor = self._cut.floor(logits, self._temperature)
        logprobs, tally.entropy[rows] = self._accelerator.call(
            score_tokens, logits, tokens, self._temperature, floor
        )
        # With one update per batch, the policy before the update is this one.
        old = tally.logprobs[rows] = logprobs.detach()
        losses = clipped_policy_loss(logprobs, old, tally.sampler_logprobs[rows], advantages)
        return ((losses + direct) * tally.mask[rows]).sum() / self._denominator
