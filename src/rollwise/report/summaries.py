"""Metrics and log records, computed from groups of samples."""

import itertools
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rollwise.data.columns import MAX_NESTING, is_missing
from rollwise.records import Group, Metrics, Sample

Z = 1.959964  # the standard normal quantile for a 95% confidence interval


def of_groups(groups: Sequence[Group]) -> Metrics:
    """Return the means and counts over the groups' samples."""
    samples = [sample for group in groups for sample in group.samples]
    metrics: Metrics = {
        "reward": _mean([sample.reward for sample in samples]),
        "unscored": sum(sample.reward is None for sample in samples),
        "reward_failures": sum(bool(s.failure) and s.finish != "error" for s in samples),
        "response_tokens": statistics.fmean(sample.own_tokens for sample in samples),
        "truncated": statistics.fmean(map(is_cut_off, samples)),
    }
    if len(parts := sorted({name for sample in samples for name in sample.rewards})) > 1:
        metrics |= {f"reward/{n}": _mean([s.rewards.get(n) for s in samples]) for n in parts}
    if any(sample.counts.get("turns") for sample in samples):
        names = ("turns", "tool_calls", "tool_errors", "tool_s")
        metrics |= {name: statistics.fmean(s.counts[name] for s in samples) for name in names}
        lengths = (len(g.prompt.token_ids) + len(s.token_ids) for g in groups for s in g.samples)
        metrics["episode_tokens"] = sum(lengths)
        metrics["forks"] = statistics.fmean(len(sample.forks) for sample in samples)
        metrics["episode_failures"] = sum(sample.finish == "error" for sample in samples)
    return metrics


def is_cut_off(sample: Sample) -> bool:
    """Return whether a limit ended the response or the episode."""
    return sample.finish not in ("stop", "error")


def of_evaluation(
    sets: Mapping[str, Sequence[Group]], pass_reward: float
) -> tuple[Metrics, list[str]]:
    """Return the metrics, and a line of text for each set. Every prompt weighs the same.

    A sample on which the reward failed does not pass, and in the mean it has the lower of 0 and
    its set's lowest reward. One to which no reward applies stays out of the mean.
    """
    metrics: Metrics = {}
    lines, means = [], []
    for name, groups in sets.items():
        prefix = f"eval/{name}/" if name else "eval/"
        k = len(groups[0].samples)
        samples = [sample for group in groups for sample in group.samples]
        lowest = min([0.0, *(s.reward for s in samples if s.reward is not None)])
        rewards = [[lowest if s.failure else s.reward for s in group.samples] for group in groups]
        passes = [sum(_passes(s, pass_reward) for s in group.samples) for group in groups]
        per_prompt = {"reward": [mean for mean in map(_mean, rewards) if mean is not None]}
        if k > 1:
            powers_of_two = {2**i for i in range(k.bit_length())}
            for tries in sorted(powers_of_two | {k}):
                per_prompt[f"pass@{tries}"] = [pass_at(tries, k, count) for count in passes]
        found = of_groups(groups)
        shown = []
        for figure, values in per_prompt.items():
            if values:
                mean = statistics.fmean(values)
                low, high = interval(values)
                found |= {figure: mean, f"{figure}_low": low, f"{figure}_high": high}
                label = f"avg@{k}" if figure == "reward" and k > 1 else figure
                shown.append(f"{label} {mean:.3f} ({low:.3f} to {high:.3f})")
        metrics |= {prefix + key: value for key, value in found.items()}
        extent = f"on {len(groups):,} prompts{_shortfall(samples)}"
        lines.append(f"{prefix[:-1]}  {'  '.join(shown) or 'unscored'}  {extent}")
        means.append(found["reward"])
    return metrics | {"eval/reward": _mean(means)}, lines


def _passes(sample: Sample, pass_reward: float) -> bool:
    return not sample.failure and sample.reward is not None and sample.reward >= pass_reward


def _shortfall(samples: Sequence[Sample]) -> str:
    """Return a phrase that says how many samples were scored, unless all were."""
    failed = sum(bool(sample.failure) for sample in samples)
    scored = sum(sample.reward is not None and not sample.failure for sample in samples)
    if scored == len(samples):
        return ""
    counts = f", {scored:,} of {len(samples):,} samples scored"
    return f"{counts}, {failed:,} failed" if failed else counts


def pass_at(tries: int, samples: int, passes: int) -> float:
    """Return the unbiased estimate of pass@k for one prompt: 1 - C(n - c, k) / C(n, k).

    Here k is `tries`, n is `samples`, and c is `passes`, the number of samples that passed.
    """
    return 1 - math.comb(samples - passes, tries) / math.comb(samples, tries)


def interval(values: Sequence[float]) -> tuple[float, float]:
    """Return a 95% confidence interval for the mean of `values`, one for each prompt.

    It is Wilson's if all are 0 or 1, and otherwise mean +- Z * std / sqrt(count).
    """
    count, mean = len(values), statistics.fmean(values)
    if set(values) <= {0, 1}:
        pull = Z**2 / count
        half = Z * math.sqrt(mean * (1 - mean) / count + pull / (4 * count))
        centre = mean + pull / 2
        return max(0, (centre - half) / (1 + pull)), (centre + half) / (1 + pull)
    half = Z * statistics.stdev(values) / math.sqrt(count) if count > 1 else math.inf
    if min(values) >= 0 and max(values) <= 1:  # shares, whose mean cannot leave that range
        return max(0, mean - half), min(1, mean + half)
    return mean - half, mean + half


def sample_records(
    groups: Sequence[Group], name: str, tokenizer: Any, divergences: Sequence[Sequence[float]] = ()
) -> Iterator[dict[str, Any]]:
    """Yield a log record for each sample, holding only what JSON can hold.

    `name` is the held-out set's, if it has one. `divergences` has the per-token divergences from
    the teacher for the first group's samples, in their order; any of them may be empty.
    """
    for number, group in enumerate(groups):
        shared = {"group": number, "prompt": _plain(group.prompt.content)}
        if group.prompt.text:
            shared["prompt_text"] = group.prompt.text
        if not is_missing(answer := group.prompt.columns.get("answer")):
            shared["answer"] = _plain(answer)
        for place, sample in enumerate(group.samples):
            record: dict[str, Any] = {
                "response": sample.text,
                "reward": sample.reward,
                "advantage": _mean_advantage(sample),
                "finish": sample.finish,
            }
            if name:
                record["set"] = name
            if sample.messages:
                record["turns"] = sample.messages
            if sample.turn_rewards:
                record["turn_rewards"] = sample.turn_rewards
            if sample.failure:
                record["failure"] = sample.failure
            if len(sample.rewards) > 1:
                record["rewards"] = dict(sorted(sample.rewards.items()))
            record = shared | _plain(record)
            if number == 0 and place < len(divergences) and len(divergences[place]):
                values = map(float, divergences[place])
                record["tokens"] = _pieces(sample.token_ids, tokenizer)
                record["divergences"] = [round(x, 4) if math.isfinite(x) else None for x in values]
            yield record


def _mean_advantage(sample: Sample) -> float | None:
    """Return the advantage, or the mean of per-token ones over the tokens that the model wrote."""
    advantage: Any = sample.advantage
    if hasattr(advantage, "tolist"):  # from NumPy or torch
        advantage = advantage.tolist()
    if not isinstance(advantage, Sequence):
        return advantage
    if len(advantage) == len(sample.loss_mask):
        advantage = list(itertools.compress(advantage, sample.loss_mask))
    return float(sum(advantage)) / len(advantage) if advantage else 0.0


def _plain(value: Any, depth: int = 0) -> Any:
    """Return `value` as JSON data: null for NaN and infinity, and text for unknown types."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if depth > MAX_NESTING:  # a value from Python may hold itself
        return "..."
    if isinstance(value, Mapping):
        return {str(key): _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    return str(value)


def _pieces(ids: list[int], tokenizer: Any) -> list[str]:
    """Return the text that each token adds, by incremental decoding.

    Decoded alone, a token could lose its leading space or be half a character.
    """
    pieces = []
    context = read = 0  # ids[context:read] made the last piece
    for end in range(1, len(ids) + 1):
        before = tokenizer.decode(ids[context:read])
        now = tokenizer.decode(ids[context:end])
        # A character has at most four bytes, so it waits for at most four tokens.
        if now.endswith("\ufffd") and end < min(len(ids), read + 4):
            pieces.append("")
        else:
            pieces.append(now[len(before) :])
            context, read = read, end
    return pieces


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None
