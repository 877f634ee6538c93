"""One optimizer step from one batch of groups."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rollwise.accelerator import Accelerator
from rollwise.config import Config
from rollwise.errors import RollwiseError
from rollwise.learner.batches import micro_batches, worth_training
from rollwise.learner.guidance import Guide, summarise
from rollwise.learner.memory import MemoryPlan, plan_memory
from rollwise.learner.objective import Objective
from rollwise.learner.optimizer import Optimizer, learning_rate
from rollwise.model.fit import Fit
from rollwise.model.policy import Policy
from rollwise.records import Group, Metrics

# A pretrained model's noise is about 1e-5 in float32 and 0.04 in bfloat16, more with experts.
MAX_LOGPROB_GAP = {torch.float32: 0.01, torch.bfloat16: 0.3}
MAX_BAD_STEPS = 3


class Learner:
    def __init__(
        self, model: Any, fit: Fit, config: Config, accelerator: Accelerator, longest: int
    ) -> None:
        """Takes over a float32 model. `longest` is the longest prompt plus response."""
        self._config, self._accelerator, self._longest = config, accelerator, longest
        self.optimizer = Optimizer(model, config.optim, accelerator)
        self.policy = Policy(model, fit, accelerator)
        self.plan: MemoryPlan | None = None  # made at first use, once the engine has its share
        self.max_logprob_gap = config.trainer.max_logprob_gap or MAX_LOGPROB_GAP[accelerator.dtype]
        self.between_batches: Callable[[], None] = lambda: None  # may raise, to end a long step
        self.guides: Mapping[str, Guide] = {}  # by the names in `Group.teachers`
        self._bad_steps = 0

    def weights(self) -> dict[str, Tensor]:
        """The current weights in the compute precision, with tied ones named once."""
        return {name: p.detach() for name, p in self.policy.model.named_parameters()}

    def train(self, groups: Sequence[Group], step: int) -> Metrics:
        """Take step number `step`, whose samples are of the weights of step - 1, less the lag."""
        oldest = min((v for g in groups for s in g.samples for v in s.versions[:1]), default=step)
        lag = max(0, step - 1 - oldest)
        if lag > self._config.rollout.max_lag:
            raise RollwiseError(
                f"step {step} got samples from the weights of step {oldest}: a sync was skipped"
            )
        metrics = self.backward(groups, version=step - 1)
        self._check_gap(metrics["logprob_gap"], step)
        lr = learning_rate(self._config.optim, step, self._config.steps)
        norm = self.optimizer.step(lr)
        self._bad_steps = 0 if math.isfinite(norm) else self._bad_steps + 1
        if self._bad_steps == MAX_BAD_STEPS:
            raise RollwiseError(
                f"the gradient was not finite for {MAX_BAD_STEPS} steps in a row, up to step "
                f"{step}; none was applied. Try a lower optim.lr, or trainer.dtype = float32"
            )
        return metrics | {"grad_norm": norm, "lr": lr, "lag": lag}

    def backward(self, groups: Sequence[Group], version: int) -> Metrics:
        """Sum the whole batch's gradient into the optimizer."""
        rollout = self._config.rollout
        wide = rollout.top_k > 0 or rollout.top_p < 1 or bool(self.guides)
        self.plan = self.plan or plan_memory(
            self.policy, self._accelerator, self._config.trainer, self._longest, wide
        )
        while self.plan:
            try:
                return self._accumulate(groups, version, self.plan)
            except torch.OutOfMemoryError:
                self.optimizer.zero_grad()
                self.policy.zero_grad(set_to_none=False)
                self.plan = self.plan.smaller(self._longest)
        raise RollwiseError(
            "out of device memory even one sequence at a time, with activation checkpointing; "
            "lower engine.memory, rollout.max_tokens or data.max_prompt_tokens"
        )

    def _accumulate(self, groups: Sequence[Group], version: int, plan: MemoryPlan) -> Metrics:
        samples = [sample for group in groups for sample in group.samples]
        denominator = sum(sum(sample.loss_mask) for sample in samples)
        self.policy.recompute_activations(plan.recompute)
        tallies, divergences = [], []
        for batch in micro_batches(worth_training(groups), plan.tokens):
            guides = [self.guides[name] for name in batch.groups[0].teachers]
            objective = Objective(
                batch, denominator, self._config.rollout, self._accelerator, guides
            )
            self.policy(batch.trees(), objective, plan.chunk_rows).backward()
            tallies.append(objective.tally)
            divergences += [term.tally for term in objective.terms]
            self.between_batches()
        if not tallies:
            return {"entropy": None, "logprob_gap": None, "logprob_gap_max": None}

        def joined(field: str) -> Tensor:
            return torch.cat([getattr(tally, field) for tally in tallies])

        mask, sampler = joined("mask"), joined("sampler_logprobs")
        gaps = (joined("logprobs") - sampler).abs()[mask & (joined("versions") == version)]
        # A token that was skipped counts with its surprise, whose expectation is the entropy.
        surprise = -sum(sum(itertools.compress(s.logprobs, s.loss_mask)) for s in samples)
        entropy = surprise + float((joined("entropy") + sampler)[mask].sum())
        return {
            "entropy": entropy / denominator,
            "logprob_gap": float(gaps.mean()) if len(gaps) else None,
            "logprob_gap_max": float(gaps.max()) if len(gaps) else None,
            "trained_tokens": int(mask.sum()),
        } | summarise(divergences)

    def _check_gap(self, gap: float | None, step: int) -> None:
        limit = self.max_logprob_gap
        if gap is not None and not gap <= limit:
            raise RollwiseError(
                f"stopped before the update of step {step}: sampler and trainer disagree. Their "
                f"log-probabilities differ by {gap:.3g} per token, and rounding in "
                f"{self._accelerator.dtype_name} stays well below {limit:g}. So they hold "
                "different weights or compute different models, and training would follow a wrong "
                "gradient. Try trainer.fast_path = false; if this model is known to be that "
                "noisy, raise trainer.max_logprob_gap"
            )
