"""One rank's part of training: gradients from batches, and updates from gradients."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from rollwise.algorithms.policy_loss import policy_loss
from rollwise.config import AlgorithmConfig, OptimConfig, TrainerConfig
from rollwise.device.accelerator import Accelerator
from rollwise.errors import RankLostError, RollwiseError
from rollwise.learner.batch import Batch
from rollwise.learner.distillation import Teacher
from rollwise.learner.memory import MemoryPlan, plan_memory
from rollwise.learner.mesh import Mesh
from rollwise.learner.micro_batches import MicroBatch
from rollwise.learner.objective import Objective, has_sequence_ratios
from rollwise.learner.optimizer import Optimizer
from rollwise.learner.sharding import shard
from rollwise.learner.totals import TokenValues, Totals
from rollwise.learner.weights import Weights
from rollwise.model.lora import Adapters
from rollwise.model.policy import Policy

T = TypeVar("T")
ShouldStop = Callable[[], bool]
Rounds = Iterator[tuple[MicroBatch, bool]]  # each micro-batch, and whether it is the last


class GaveUpError(Exception):
    """Every rank has stopped between two micro-batches, as was asked."""


def _never() -> bool:
    return False


class Learner:
    """Trains a policy. With several ranks, all must call each method together."""

    def __init__(
        self,
        policy: Policy,
        adapters: Adapters | None,
        teachers: Mapping[str, Teacher],
        accelerator: Accelerator,
        mesh: Mesh,
        *,
        algorithm: AlgorithmConfig,
        optim: OptimConfig,
        trainer: TrainerConfig,
        longest: int,
        uses_top_k: bool = False,
    ) -> None:
        """Shard `policy` and take it over.

        `longest`, the longest prompt plus response, and `uses_top_k` only go into the memory plan.
        """
        self.policy, self.adapters, self.teachers = policy, adapters, teachers
        self._accelerator, self._mesh = accelerator, mesh
        self._algorithm, self._trainer = algorithm, trainer
        self._longest, self._uses_top_k = longest, uses_top_k
        self._loss = policy_loss(algorithm, teachers)
        if mesh.device_mesh:
            shard(policy, mesh, accelerator)
        self.optimizer = Optimizer(policy.model, optim, accelerator)
        self.plan: MemoryPlan | None = None  # made at first use, once the engine has its memory
        self._in_gradient: list[Batch] = []  # since the last update

    def weights(self) -> Weights:
        """Return the present weights, as an engine or a saved model needs them."""
        return Weights(self.policy.model, self._accelerator.dtype, self.adapters)

    @property
    def has_gradient(self) -> bool:
        """Whether a gradient is waiting for its update."""
        return bool(self._in_gradient)

    def forward_backward(self, batch: Batch, should_stop: ShouldStop = _never) -> Totals:
        """Add the batch's gradient. Raises `GaveUpError` if `should_stop` says so on any rank."""
        if self.has_gradient and not batch.earlier_share:
            self._drop_gradient()
            self._in_gradient = []
        self._in_gradient.append(batch)

        def compute(plan: MemoryPlan, is_retry: bool) -> Totals:
            if is_retry:  # a part of this batch is in the gradient, and cannot be taken out again
                self._drop_gradient()
                for earlier in self._in_gradient[:-1]:
                    self._backward(earlier, plan, should_stop)
            return self._backward(batch, plan, should_stop)

        return self._within_memory(compute, self._in_gradient)

    def logprobs(self, batch: Batch, should_stop: ShouldStop = _never) -> Totals:
        """Return the present log-probabilities of the batch's tokens, as `old_logprobs`."""

        def compute(plan: MemoryPlan, _: bool) -> Totals:
            micro_batches = plan.micro_batches(batch.examples)
            return Totals(old_logprobs=self._logprobs(micro_batches, plan, should_stop))

        return self._within_memory(compute, [batch])

    def optim_step(self, lr: float) -> float:
        """Apply the gradient and clear it. Returns its norm before clipping."""
        self._in_gradient = []
        had_state = self.optimizer.has_state
        norm = self.optimizer.step(lr)
        if self.optimizer.has_state and not had_state:
            self.plan = None  # it was made while that memory was still free
        return norm

    def _backward(self, batch: Batch, plan: MemoryPlan, should_stop: ShouldStop) -> Totals:
        if batch.earlier_share:
            self.optimizer.scale_gradient(batch.earlier_share)
        micro_batches = plan.micro_batches(batch.examples)
        log_ratios = self._sequence_log_ratios(micro_batches, plan, should_stop)
        tallies = []
        rounds = self._in_step(micro_batches, should_stop)
        if self._mesh.has_copies and not batch.earlier_share:
            rounds = self._summing_copies_once(rounds)
        for micro_batch, _ in rounds:
            self.policy.recompute_activations(plan.recomputes(micro_batch))
            known = log_ratios if self._lacks_ratios(micro_batch) else None
            objective = self._objective(micro_batch, self._teachers_in_use(micro_batch), known)
            preview = objective.preview if objective.needs_preview else None
            self.policy(micro_batch.trees, objective, plan.chunk_rows, preview).backward()
            tallies.append(objective.tally)
            del objective  # it holds the teachers' hidden states
        totals = Totals(tokens=Counter(computed_tokens=sum(each.size for each in micro_batches)))
        for tally in tallies:  # only now, since reading a figure waits for the device
            tally.add_to(totals, self._algorithm)
        return totals

    @torch.no_grad()
    def _logprobs(
        self, micro_batches: Sequence[MicroBatch], plan: MemoryPlan, should_stop: ShouldStop
    ) -> list[TokenValues]:
        scored = []
        for micro_batch, _ in self._in_step(micro_batches, should_stop):
            objective = self._objective(micro_batch, teachers={})
            self.policy(micro_batch.trees, objective.preview, plan.chunk_rows)
            scored.append((objective.tally, objective.logprobs))
        return [part for tally, logprobs in scored for part in tally.by_sample(logprobs)]

    def _lacks_ratios(self, batch: MicroBatch) -> bool:
        """Say whether GSPO's ratio of one of its episodes depends on other micro-batches too."""
        return has_sequence_ratios(batch, self._algorithm) and not batch.has_whole_samples

    def _sequence_log_ratios(
        self, micro_batches: Sequence[MicroBatch], plan: MemoryPlan, should_stop: ShouldStop
    ) -> dict[int, float]:
        """Return the mean log-ratio of each sample in the micro-batches that lack their ratios.

        That takes a pass with no gradient, and other ranks may have the rest of an episode.
        """
        if self._algorithm.loss != "sequence_clip":
            return {}
        lacking = [each for each in micro_batches if self._lacks_ratios(each)]
        all_targets = [targets for each in lacking for targets in each.targets]
        parts = self._logprobs(lacking, plan, should_stop)
        own = [
            (part.sample, float(np.nansum(part.values - targets.old_logprobs)), len(part.values))
            for targets, part in zip(all_targets, parts, strict=True)
        ]
        sums: dict[int, float] = defaultdict(float)
        counts: Counter[int] = Counter()
        for sample, total, count in itertools.chain.from_iterable(self._mesh.gather(own)):
            sums[sample] += total
            counts[sample] += count
        return {sample: total / counts[sample] for sample, total in sums.items()}

    def _objective(
        self,
        batch: MicroBatch,
        teachers: Mapping[str, Teacher],
        log_ratios: Mapping[int, float] | None = None,
    ) -> Objective:
        algorithm, accelerator = self._algorithm, self._accelerator
        return Objective(batch, algorithm, self._loss, accelerator, teachers, log_ratios)

    def _teachers_in_use(self, batch: MicroBatch) -> dict[str, Teacher]:
        """Return the teachers that any rank needs for its present micro-batch."""
        if not self.teachers:
            return {}
        needed = set(itertools.chain.from_iterable(self._mesh.gather(batch.teachers)))
        return {name: teacher for name, teacher in self.teachers.items() if name in needed}

    def _in_step(self, own: Sequence[MicroBatch], should_stop: ShouldStop) -> Rounds:
        """Yield as many micro-batches on every rank, since each is a round of collectives."""
        count = max(self._mesh.gather(len(own)))
        fillers = (MicroBatch.filler() for _ in range(count - len(own)))
        for number, micro_batch in enumerate(itertools.chain(own, fillers), 1):
            if any(self._mesh.gather(should_stop())):
                raise GaveUpError
            yield micro_batch, number == count

    def _summing_copies_once(self, rounds: Rounds) -> Rounds:
        """Put off the all-reduce between the model's copies until the last micro-batch.

        FSDP meanwhile sums in a buffer as large as the gradient, and takes that gradient's memory
        for it. So the gradient must be 0 at the start.
        """
        sharded: Any = self.policy
        self.optimizer.release_gradient()
        try:
            for micro_batch, is_last in rounds:
                sharded.set_requires_all_reduce(is_last)
                yield micro_batch, is_last
        except GaveUpError:
            # Only an all-reduce empties FSDP's buffer, which would else join the next gradient.
            sharded.set_requires_all_reduce(True)
            yield MicroBatch.filler(), True
            self.optimizer.allocate_gradient()
            raise
        self.optimizer.allocate_gradient()

    def _within_memory(
        self, compute: Callable[[MemoryPlan, bool], T], batches: Sequence[Batch]
    ) -> T:
        """Call `compute` with ever smaller plans until it fits. It is told if it is a retry."""
        if self.plan is None:
            wide = self._uses_top_k or bool(self.teachers)
            self.plan = plan_memory(
                self.policy, self._accelerator, self._trainer, self._longest, wide
            )
        is_retry = False
        while True:
            try:
                return compute(self.plan, is_retry)
            except torch.OutOfMemoryError:
                has_forks = any(x.forked_tokens for batch in batches for x in batch.examples)
                smaller = self.plan.smaller(self._longest, has_forks)
            if not smaller:
                raise RollwiseError(
                    "out of device memory even one sequence at a time, with activation "
                    "checkpointing; lower engine.memory, rollout.max_tokens or "
                    "data.max_prompt_tokens"
                )
            if self._mesh.device_mesh:  # the other ranks are in the middle of a collective
                raise RankLostError("a rank ran out of device memory", smaller.as_settings())
            self.plan, is_retry = smaller, True

    def _drop_gradient(self) -> None:
        self.optimizer.zero_grad()
        self.policy.zero_grad(set_to_none=False)
