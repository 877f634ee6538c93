"""The loss of one micro-batch, as a function of its logits."""

import numpy as np
import torch
from torch import Tensor

from rollwise.accelerator import Accelerator
from rollwise.algorithms.distribution import Cut, score_tokens
from rollwise.algorithms.losses import clipped_policy_loss
from rollwise.config import RolloutConfig
from rollwise.learner.batches import MicroBatch


class PolicyObjective:
    """Called chunk by chunk; keeps each token's log-probability and entropy as it goes."""

    def __init__(
        self, batch: MicroBatch, denominator: int, rollout: RolloutConfig, accelerator: Accelerator
    ) -> None:
        def column(field: str, dtype: type) -> Tensor:
            return torch.as_tensor(batch.per_token(field, dtype), device=accelerator.device)

        self._tokens = column("token_ids", np.int64)
        self._advantages = column("advantage", np.float32)
        self.sampler_logprobs = column("logprobs", np.float32)
        self.mask = column("loss_mask", np.bool_)
        self.versions = column("versions", np.int64)
        self.logprobs = torch.zeros_like(self.sampler_logprobs)
        self.entropy = torch.zeros_like(self.sampler_logprobs)
        self._denominator, self._accelerator = denominator, accelerator
        self._temperature, self._cut = rollout.temperature, Cut(rollout.top_k, rollout.top_p)

    def __call__(self, logits: Tensor, rows: slice) -> Tensor:
        varying = self._accelerator.varying
        floor = self._cut.floor(logits, self._temperature)
        logprobs, self.entropy[rows] = self._accelerator.compile(score_tokens)(
            varying(logits),
            varying(self._tokens[rows].clone()),
            self._temperature,
            None if floor is None else varying(floor),
        )
        # With one update per batch, the policy before the update is this one.
        old = self.logprobs[rows] = logprobs.detach()
        losses = clipped_policy_loss(
            logprobs, old, self.sampler_logprobs[rows], self._advantages[rows]
        )
        return (losses * self.mask[rows]).sum() / self._denominator
