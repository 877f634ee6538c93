"""The loss of one micro-batch, as a function of its logits."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rollwise.algorithms import losses
from rollwise.algorithms.distribution import TopKTopP, score_tokens
from rollwise.algorithms.policy_loss import PolicyLoss
from rollwise.config import AlgorithmConfig
from rollwise.device.accelerator import Accelerator
from rollwise.learner.distillation import REFERENCE, KlTally, KlTerm, Teacher
from rollwise.learner.micro_batches import FILLER, MicroBatch
from rollwise.learner.totals import TokenValues, Totals


@dataclass(frozen=True)
class Tally:
    """What a micro-batch leaves on the device for the metrics. Tensors have one entry per token."""

    batch: MicroBatch
    mask: Tensor
    on_policy: Tensor
    sampler_logprobs: Tensor
    # These are filled a chunk at a time.
    old_logprobs: Tensor
    log_ratios: Tensor
    entropy: Tensor
    kl: list[KlTally]

    def add_to(self, totals: Totals, algorithm: AlgorithmConfig) -> None:
        """Count these tokens towards the metrics. This waits for the device."""
        gaps = (self.old_logprobs - self.sampler_logprobs).abs()[self.on_policy]
        totals.average("logprob_gap", gaps)
        totals.peak("logprob_gap_max", gaps)
        # The sampler's -log p is taken off here, and added back for all tokens, skipped ones too.
        totals.average("entropy", (self.entropy + self.sampler_logprobs.nan_to_num())[self.mask])
        change = self.log_ratios[self.mask].expm1()
        totals.average("clipped", (change < -algorithm.clip_low) | (change > algorithm.clip_high))
        totals.old_logprobs += self.by_sample(self.old_logprobs)
        for tally in self.kl:
            tally.add_to(totals)
            if tally.teacher.name != REFERENCE:
                totals.divergences += self.by_sample(tally.divergence * tally.covered)

    def by_sample(self, values: Tensor) -> list[TokenValues]:
        """Copy one value per token to the host, and say which samples' tokens they are."""
        parts = zip(self.batch.targets, values.cpu().split(self.batch.lengths), strict=True)
        return [
            TokenValues(targets.sample, targets.indices, part.numpy())
            for targets, part in parts
            if targets.sample != FILLER
        ]


class Objective:
    """Computes, for a chunk of rows of logits, the sum over its tokens of

        weight * (min(p_old / p_sampler, cap) * policy_loss + KL terms - bonus * entropy)

    The capped ratio is truncated importance sampling. A KL term in the sampled mode is subtracted
    from the advantage instead.
    """

    def __init__(
        self,
        batch: MicroBatch,
        algorithm: AlgorithmConfig,
        loss: PolicyLoss,
        accelerator: Accelerator,
        teachers: Mapping[str, Teacher],
        sequence_log_ratios: Mapping[int, float] | None = None,
    ) -> None:
        """Those of the batch's teachers that are in `teachers` add their KL terms.

        GSPO needs `sequence_log_ratios`, each sample's mean log-ratio, if the batch has only a
        part of some sample.
        """

        def column(name: str) -> Tensor:
            return accelerator.upload(batch.column(name))

        self._algorithm, self._loss, self._accelerator = algorithm, loss, accelerator
        self._tokens, self._advantages = column("token_ids"), column("advantages")
        mask, sampler = column("loss_mask"), column("sampler_logprobs")
        self._weights = column("weights") * mask
        sampling = batch.examples[0].sampling
        self._temperature = sampling.temperature
        self._top_k_top_p = TopKTopP(sampling.top_k, sampling.top_p, accelerator.has_kernels)
        terms = {}
        for name, teacher in teachers.items():  # in the same order on every rank
            if name in batch.teachers:
                terms[name] = KlTerm(teacher, batch, mask, accelerator)
            else:
                teacher.join_other_ranks()
        self._terms = [terms[name] for name in batch.teachers if name in terms]

        # GSPO's ratio is over a whole sequence, so it is known only once all chunks are scored.
        self.needs_preview = has_sequence_ratios(batch, algorithm) and not sequence_log_ratios
        self._sequence_log_ratios: Tensor | None = None
        if sequence_log_ratios:
            means = [sequence_log_ratios[targets.sample] for targets in batch.targets]
            spread = np.repeat(np.array(means, np.float32), batch.lengths)
            self._sequence_log_ratios = accelerator.upload(spread)
        self.tally = Tally(
            batch,
            mask,
            on_policy=column("on_policy"),
            sampler_logprobs=sampler,
            old_logprobs=column("old_logprobs"),
            log_ratios=torch.zeros_like(sampler),
            entropy=torch.zeros_like(sampler),
            kl=[term.tally for term in self._terms],
        )
        self.logprobs = torch.zeros_like(sampler)  # filled by `preview`
        self._anchors = self.tally.old_logprobs  # what the ratio divides by

    def preview(self, logits: Tensor, rows: slice) -> Tensor:
        """Only fill in `logprobs` for these rows, and return a loss of 0."""
        self.logprobs[rows], _ = self._score(logits, rows)
        old = self._old_logprobs(self.logprobs[rows], rows)
        if self.needs_preview and rows.stop == len(self.logprobs):
            batch = self.tally.batch
            samples = [targets.sample for targets in batch.targets]
            self._anchors = losses.sequence_anchors(
                self.logprobs, self.tally.old_logprobs, batch.lengths, samples
            )
        return old.new_zeros(())

    def __call__(self, logits: Tensor, rows: slice) -> Tensor:
        """Return the weighted sum of the losses of these rows. `logits` is [rows, vocabulary]."""
        algorithm, tally = self._algorithm, self.tally
        tokens, advantages = self._tokens[rows].clone(), self._advantages[rows]
        penalties = torch.zeros_like(advantages)
        extras = {"token_ids": tokens}
        for term in self._terms:
            theirs = term.teacher_logits(rows)
            if term.joins_advantage:
                advantages = advantages - term(logits, theirs, tokens, rows)
            else:
                penalties = penalties + term(logits, theirs, tokens, rows)
            role = REFERENCE if term.teacher.name == REFERENCE else "teacher"
            if f"{role}_logprobs" in self._loss.extras:
                extras[f"{role}_logprobs"] = term.teacher_logprobs(theirs, tokens, rows)
            del theirs  # or two teachers' logits would be alive at once

        logprobs, entropy = self._score(logits, rows)
        if algorithm.entropy_bonus:
            penalties = penalties - algorithm.entropy_bonus * entropy
        old = self._old_logprobs(logprobs.detach(), rows)
        sampler = _known_or(tally.sampler_logprobs[rows], old)
        anchors = self._anchors[rows]
        if self._sequence_log_ratios is not None:
            anchors = logprobs.detach() - self._sequence_log_ratios[rows]
        tally.entropy[rows] = entropy.detach()
        tally.log_ratios[rows] = logprobs.detach() - anchors

        extras |= {"entropy": entropy, "sampler_logprobs": sampler}
        # Rows that have no teacher get the old policy's log-probabilities in its place.
        keywords = {name: extras.get(name, old) for name in self._loss.extras}
        policy_losses = self._loss.function(logprobs, anchors, advantages, **keywords)
        correction = losses.importance_weights(old, sampler, algorithm.max_importance_weight)
        return ((correction * policy_losses + penalties) * self._weights[rows]).sum()

    def _old_logprobs(self, present: Tensor, rows: slice) -> Tensor:
        """Before a step's first update, the old policy is this one and needs no pass of its own."""
        old = self.tally.old_logprobs[rows] = _known_or(self.tally.old_logprobs[rows], present)
        return old

    def _score(self, logits: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        threshold = self._top_k_top_p.threshold(logits, self._temperature)
        tokens = self._tokens[rows].clone()
        entropy_gradient = bool(self._algorithm.entropy_bonus) or "entropy" in self._loss.extras
        return self._accelerator.call(
            score_tokens, logits, tokens, self._temperature, threshold, entropy_gradient
        )


def has_sequence_ratios(batch: MicroBatch, algorithm: AlgorithmConfig) -> bool:
    """Return whether the loss is GSPO's, with ratios that need not be 1."""
    return algorithm.loss == "sequence_clip" and not np.isnan(batch.column("old_logprobs")).all()


def _known_or(values: Tensor, otherwise: Tensor) -> Tensor:
    return torch.where(values.isnan(), otherwise, values)
