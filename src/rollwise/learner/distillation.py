"""The KL term that a teacher, or the reference model, adds to a micro-batch's loss."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from rollwise.algorithms import divergences
from rollwise.config import TeacherConfig
from rollwise.device.accelerator import Accelerator
from rollwise.learner.batch import Example
from rollwise.learner.micro_batches import MicroBatch
from rollwise.learner.totals import Totals
from rollwise.model.packing import Tree
from rollwise.model.policy import Policy

REFERENCE = "reference"


@dataclass(frozen=True)
class Teacher:
    """A teacher or the reference model, as the learner sees it."""

    name: str  # its key in the config
    config: TeacherConfig
    known_ids: int  # ids from here on only pad the student's vocabulary; no teacher can read them
    policy: Policy | None  # None if a server has scored the samples already
    # If `policy` is the student's own, this can switch it to its initial LoRA adapter.
    context: Callable[[], AbstractContextManager[None]] = nullcontext

    @torch.no_grad()
    def features(self, trees: Sequence[Tree]) -> Tensor:
        """Run a local teacher, and return what `policy.logits` turns into logits."""
        assert self.policy
        with self.context():
            return self.policy(trees)

    def join_other_ranks(self) -> None:
        """Take part in a sharded teacher's all-gathers, while only other ranks have work for it."""
        if isinstance(self.policy, FSDPModule):
            self.features(MicroBatch.filler().trees)


@dataclass(frozen=True)
class KlTally:
    """What a KL term leaves behind. Each tensor has one entry per token."""

    teacher: Teacher
    covered: Tensor  # whether the teacher has a say on the token
    divergence: Tensor
    reverse_kl: Tensor

    def add_to(self, totals: Totals) -> None:
        """Count these tokens towards the metrics of their teacher."""
        table, _, own_name = self.teacher.name.partition(".")
        reverse_kl = self.reverse_kl[self.covered]
        if table == REFERENCE:
            totals.average("reference_kl", reverse_kl)
            return
        totals.average("opd_reverse_kl", reverse_kl)
        if own_name:
            totals.average(f"opd_reverse_kl/{own_name}", reverse_kl)
        totals.peak("opd_divergence_max", self.divergence[self.covered].abs())


class KlTerm:
    """One teacher's part of the loss of one micro-batch, computed a chunk of logits at a time."""

    def __init__(
        self, teacher: Teacher, batch: MicroBatch, mask: Tensor, accelerator: Accelerator
    ) -> None:
        """A local teacher runs its forward pass here. `mask` is the loss mask, [tokens]."""
        self.teacher, self._accelerator = teacher, accelerator
        readable = [_readable(example.tree, teacher.known_ids) for example in batch.examples]
        covered = mask & accelerator.upload(np.concatenate(readable))
        divergence, reverse_kl = torch.zeros((2, len(mask)), device=accelerator.device)
        self.tally = KlTally(teacher, covered, divergence, reverse_kl)
        self._features: Tensor | None = None
        self._served: dict[str, Tensor] = {}  # the fields of `Scores`
        if teacher.policy:
            self._features = teacher.features([_as_seen_by(teacher, x) for x in batch.examples])
        else:
            scores = [targets.teacher_scores[teacher.name] for targets in batch.targets]
            for name in ("logprobs", "top_ids", "top_logprobs"):
                joined = np.concatenate([getattr(of_sample, name) for of_sample in scores])
                self._served[name] = accelerator.upload(joined)

    @property
    def joins_advantage(self) -> bool:
        """Whether the term is subtracted from the advantage, and not added to the loss."""
        return self.teacher.config.chosen_mode in ("sampled", "scores")

    @torch.no_grad()
    def teacher_logits(self, rows: slice) -> Tensor | None:
        """Return a local teacher's logits, [rows, vocabulary]. A remote teacher has none."""
        policy, features = self.teacher.policy, self._features
        return policy.logits(features[rows]) if policy and features is not None else None

    def teacher_logprobs(self, theirs: Tensor | None, tokens: Tensor, rows: slice) -> Tensor:
        """Return the teacher's log-probability of each token. `theirs` are its logits."""
        if theirs is None:
            return self._served["logprobs"][rows]
        return self._logprobs_of(theirs, tokens)

    def __call__(
        self, logits: Tensor, theirs: Tensor | None, tokens: Tensor, rows: slice
    ) -> Tensor:
        """Return each row's weighted divergence between the student p and the teacher q.

        In the sampled mode it is `log p(token) - log q(token)`, which estimates the reverse KL and
        has no gradient. The scores mode only measures that, and returns 0.
        """
        config, call = self.teacher.config, self._accelerator.call
        if self.joins_advantage:
            ours = self._logprobs_of(logits.detach(), tokens)
            value = reverse_kl = ours - self.teacher_logprobs(theirs, tokens, rows)
        elif config.chosen_mode == "exact":
            value, reverse_kl = call(divergences.exact, logits, theirs, config.divergence)
        else:
            if theirs is None:
                ids = self._served["top_ids"][rows].clone()
                logprobs = self._served["top_logprobs"][rows].clone()
            else:
                ids = theirs.topk(min(config.top_k, theirs.shape[1])).indices
                logprobs = call(divergences.logprobs_of, theirs, ids)
            value, reverse_kl = call(divergences.top_k, logits, ids, logprobs, config.divergence)
        self.tally.divergence[rows], self.tally.reverse_kl[rows] = value.detach(), reverse_kl
        weight = 0.0 if config.chosen_mode == "scores" else config.weight
        return weight * value * self.tally.covered[rows]

    def _logprobs_of(self, logits: Tensor, tokens: Tensor) -> Tensor:
        ids = tokens.clamp(max=self.teacher.known_ids - 1)[:, None]
        return self._accelerator.call(divergences.logprobs_of, logits, ids)[:, 0]


def _readable(tree: Tree, known_ids: int) -> np.ndarray:
    """Say for each target whether a teacher can score it. It cannot from a padding id on."""
    parts = [np.zeros(0, np.bool_)]
    after_padding: set[Tree] = set()
    for node in tree.nodes():
        # The inputs decide, since a tree that was split repeats its ancestors without targets.
        known_inputs = np.logical_and.accumulate(np.less(node.tokens, known_ids))
        is_after_padding = node in after_padding
        if node.targets is not None:
            known_targets = node.targets.token_ids < known_ids
            parts.append(
                known_inputs[node.scored_indices()] & known_targets & (not is_after_padding)
            )
        if is_after_padding or not known_inputs.all():
            after_padding.update(node.children)
    return np.concatenate(parts)


def _as_seen_by(teacher: Teacher, example: Example) -> Tree:
    """Return the example's tree with the teacher's own prompt, no padding ids and no routes."""
    copies: dict[Tree, Tree] = {}
    for node in reversed(list(example.tree.nodes())):
        tokens = np.minimum(node.tokens, teacher.known_ids - 1).astype(np.int64)
        children = [copies[child] for child in node.children]
        copies[node] = replace(node, tokens=tokens, children=children, routes=None)
    tree = copies[example.tree]
    if prompt := example.teacher_prompts.get(teacher.name):
        children = [replace(c, tokens=np.append(prompt[-1], c.tokens[1:])) for c in tree.children]
        return Tree(prompt[:-1], children)
    return tree
