"""The bookkeeping of one training step: from groups to the learner's batches, and back to metrics.

A step is one or more updates, after which the engine gets the new weights. An update is one or more
calls of `forward_backward`, over all of which its loss is normalised.
"""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from rollwise.algorithms.advantages import per_token_advantages
from rollwise.config import AlgorithmConfig
from rollwise.config.algorithm import LOSSES
from rollwise.learner.batch import Batch, Example, Targets
from rollwise.learner.group_tree import group_tree
from rollwise.learner.micro_batches import divide_among_ranks
from rollwise.learner.totals import TokenValues, Totals
from rollwise.records import Group, Metrics, Sample, SamplingParams

_PLAIN = SamplingParams(max_tokens=1)  # given and greedy text is scored at temperature 1


class Step:
    """All that is known about the step that follows the weights of step `version`."""

    def __init__(
        self, algorithm: AlgorithmConfig, max_tokens: int, ranks: int, version: int
    ) -> None:
        """`max_tokens` is the constant by which Dr. GRPO divides."""
        self._algorithm, self._max_tokens, self._ranks = algorithm, max_tokens, ranks
        self.version = version
        self.norms: list[float] = []  # of the gradient of each update so far
        self._count = 0  # tokens or responses in the gradient, whichever the loss averages over
        self._calls: list[tuple[list[Sample], Totals]] = []  # that are in the gradient
        self._first_pass: list[tuple[list[Sample], Totals]] = []  # applied, over unseen samples
        self._applied: list[Totals] = []
        # Holding the samples keeps their ids from being used again.
        self._numbers: dict[int, tuple[int, Sample]] = {}
        self._old_logprobs: dict[int, np.ndarray] = {}  # NaN for a token that was not scored
        self._distinct_tokens = 0  # in the trees of the last batches
        self._prefilled: dict[int, Sample] = {}  # by id; those that are ignored count too

    @property
    def has_gradient(self) -> bool:
        """Whether `forward_backward` has been called since the last update."""
        return bool(self._calls)

    @property
    def lag(self) -> int:
        """How many steps old the oldest sampled token that was trained on is."""
        sampled = [sample for _, sample in self._numbers.values() if sample.sampling]
        versions = [min(sample.versions) for sample in sampled if sample.versions]
        return max(0, self.version - min(versions, default=self.version))

    def batches_to_train(self, groups: Sequence[Group]) -> list[Batch]:
        """Return each rank's batch. Pass the results to `record`, or call `drop_gradient`."""
        groups = _without_ignored(groups)
        samples = _samples_of(groups)
        for sample in samples:
            self._number(sample)
        by_token = self._algorithm.average == "token"
        added = sum(sample.own_tokens for sample in samples) if by_token else len(samples)
        count = self._count + added
        batches = self._batches(groups, count)
        earlier_share = self._count / count if self._count else 0.0
        self._count = count
        return [replace(batch, earlier_share=earlier_share) for batch in batches]

    def batches_to_score(self, groups: Sequence[Group]) -> list[Batch]:
        """Return each rank's batch for a pass with no gradient. See `record_old_logprobs`."""
        return self._batches(_without_ignored(groups), count=1)

    def record(self, groups: Sequence[Group], results: Sequence[Totals]) -> Totals:
        """Note the ranks' results of one `forward_backward`, and return their sum."""
        totals = Totals.of(results)
        totals.tokens["distinct_tokens"] = self._distinct_tokens
        self._prefilled |= {id(sample): sample for sample in _samples_of(groups)}
        self._calls.append((_samples_of(_without_ignored(groups)), totals))
        if not self.norms:
            self.record_old_logprobs([totals])
        return totals

    def record_old_logprobs(self, results: Sequence[Totals]) -> None:
        """Keep log-probabilities from before the first update, for the ratios of later ones."""
        self._old_logprobs |= self._by_sample(Totals.of(results).old_logprobs, missing=np.nan)

    def record_update(self, norm: float) -> None:
        """Note that the gradient, which had this norm, has been applied."""
        self.norms.append(norm)
        self._first_pass += self._unseen_calls()
        self._applied += [totals for _, totals in self._calls]
        self.drop_gradient()

    def drop_gradient(self) -> None:
        """Start the next update afresh. The learner clears its gradient at the next batch."""
        self._count, self._calls = 0, []

    def metrics(self) -> Metrics:
        """Return the learner's metrics so far. A sample counts only in the first pass over it."""
        calls = self._first_pass + self._unseen_calls()
        totals = Totals.of(totals for _, totals in calls)
        samples = [sample for of_call, _ in calls for sample in of_call]
        metrics: Metrics = {"logprob_gap": None, "logprob_gap_max": None} | totals.metrics()
        metrics.pop("clipped", None)

        # A token that was skipped counts with its -log p, whose expectation is the entropy.
        sampled = [sample for sample in samples if _has_sampler(sample)]
        surprise = -sum(sum(itertools.compress(s.logprobs, s.loss_mask)) for s in sampled)
        tokens = sum(sample.own_tokens for sample in samples)
        metrics["entropy"] = (surprise + totals.sums.get("entropy", 0)) / tokens if tokens else None
        metrics["trained_tokens"] = totals.counts.get("entropy", 0)
        prefilled = (sample.counts.get("prefill_tokens", 0) for sample in self._prefilled.values())
        metrics["prefill_tokens"] = int(sum(prefilled))
        if len(self.norms) > 1:
            metrics["clipped"] = Totals.of(self._applied).metrics().get("clipped")
        if self.norms:
            metrics["grad_norm"] = statistics.fmean(self.norms)
        return metrics

    def divergences(self, group: Group) -> list[list[float]]:
        """Return, for each of the group's samples, each token's divergence from its teacher."""
        parts = Totals.of(totals for _, totals in self._first_pass).divergences
        known = self._by_sample(parts, missing=0.0)
        numbers = map(self._number, group.samples)
        return [known[number].tolist() if number in known else [] for number in numbers]

    def _by_sample(self, parts: Sequence[TokenValues], missing: float) -> dict[int, np.ndarray]:
        """Return, by the numbers of the samples in `parts`, a value for each of their tokens."""
        lengths = {number: len(sample.token_ids) for number, sample in self._numbers.values()}
        found: dict[int, np.ndarray] = {}
        for number, indices, values in parts:
            if number not in found:
                found[number] = np.full(lengths[number], missing, np.float32)
            found[number][indices] = values
        return found

    def _unseen_calls(self) -> list[tuple[list[Sample], Totals]]:
        seen = {id(sample) for samples, _ in self._first_pass for sample in samples}
        return [call for call in self._calls if not seen.issuperset(map(id, call[0]))]

    def _batches(self, groups: Sequence[Group], count: int) -> list[Batch]:
        examples = [
            self._example(part, count)
            for group in self._worth_training(groups)
            for part in _sharing_a_prompt_pass(group)
        ]
        self._distinct_tokens = sum(example.tree.size for example in examples)
        return [Batch(share) for share in divide_among_ranks(examples, self._ranks)]

    def _worth_training(self, groups: Sequence[Group]) -> list[Group]:
        """Keep the samples that have a gradient. Failing that, one group measures logprob_gap."""
        all_count = bool(self._algorithm.entropy_bonus) or self._algorithm.loss not in LOSSES
        trainable, useful = [], []
        for group in groups:
            samples = [sample for sample in group.samples if any(sample.loss_mask)]
            if samples:
                trainable.append(group.with_samples(samples))
            if not (all_count or group.teachers):
                samples = [sample for sample in samples if per_token_advantages(sample).any()]
            if samples:
                useful.append(group.with_samples(samples))
        return useful or trainable[:1]

    def _example(self, group: Group, count: int) -> Example:
        prompt, samples = group.prompt, group.samples
        tree = group_tree(prompt.token_ids, [(s, self._targets(s, count)) for s in samples])
        forked = [len(prompt.token_ids) + len(s.token_ids) for s in samples if s.forks]
        sampling, teacher_prompts = _scored_under(samples[0]), prompt.teacher_token_ids
        return Example(tree, sampling, group.teachers, teacher_prompts, max(forked, default=0))

    def _targets(self, sample: Sample, count: int) -> Targets:
        """Return the targets of the tokens that the sample's loss mask covers."""
        number, own = self._number(sample), np.flatnonzero(sample.loss_mask)
        old = sampler_logprobs = np.full(len(own), np.nan, np.float32)
        if self.norms and number in self._old_logprobs:
            old = self._old_logprobs[number][own]
        on_policy = np.equal(sample.versions, self.version)[own] & _has_sampler(sample)
        if self.norms:  # only log-probabilities that were kept are comparable to the sampler's
            on_policy &= ~np.isnan(old)
        if _has_sampler(sample):
            sampler_logprobs = np.array(sample.logprobs, np.float32)[own]
        return Targets(
            number,
            sample_tokens=len(own),
            indices=own,
            token_ids=np.array(sample.token_ids, np.int64)[own],
            loss_mask=np.ones(len(own), np.bool_),
            advantages=per_token_advantages(sample)[own],
            weights=np.full(len(own), self._weight(len(own), count), np.float32),
            sampler_logprobs=sampler_logprobs,
            on_policy=on_policy,
            old_logprobs=old,
            teacher_scores={name: scores.at(own) for name, scores in sample.scores.items()},
        )

    def _weight(self, own_tokens: int, count: int) -> float:
        """Return the share of the update's loss that each of a sample's `own_tokens` has."""
        match self._algorithm.average:
            case "sample":  # GRPO: a mean over each response, then over the responses
                divisor = count * own_tokens
            case "constant":  # Dr. GRPO
                divisor = count * self._max_tokens
            case _:  # `count` is of tokens for DAPO's mean, and of responses for RLOO's sum
                divisor = count
        return 1 / max(1, divisor)

    def _number(self, sample: Sample) -> int:
        number, _ = self._numbers.setdefault(id(sample), (len(self._numbers), sample))
        return number


def _samples_of(groups: Sequence[Group]) -> list[Sample]:
    return [sample for group in groups for sample in group.samples]


def _without_ignored(groups: Sequence[Group]) -> list[Group]:
    return [group.with_samples([s for s in group.samples if not s.ignored]) for group in groups]


def _has_sampler(sample: Sample) -> bool:
    """Say whether the sample was drawn at random, so that its log-probabilities mean something."""
    return sample.sampling is not None and sample.sampling.temperature > 0


def _scored_under(sample: Sample) -> SamplingParams:
    return sample.sampling if sample.sampling and _has_sampler(sample) else _PLAIN


def _sharing_a_prompt_pass(group: Group) -> Iterator[Group]:
    """Split a group where its samples differ in their distribution or in their prompt's experts."""
    fork = len(group.prompt.token_ids) - 1

    def key(sample: Sample) -> tuple[SamplingParams, bytes | None]:
        experts = None if sample.routes is None else np.sort(sample.routes[:fork]).tobytes()
        return _scored_under(sample), experts

    for _, samples in itertools.groupby(group.samples, key):
        yield group.with_samples(list(samples))
