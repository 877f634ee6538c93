"""Turning a step's groups into metrics, log lines and explanations."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, Self

from rollwise.config import Config
from rollwise.records import Group, Metrics
from rollwise.report.folder import EVAL_SAMPLES, RunFolder
from rollwise.report.terminal import Terminal

LOGGED_EVAL_PROMPTS = 128


class Reporter:
    def __init__(
        self, config: Config, folder: RunFolder, terminal: Terminal, tokenizer: Any
    ) -> None:
        self._folder, self._terminal = folder, terminal

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def baseline(self, sets: Mapping[str, Sequence[Group]]) -> None:
        """The evaluation before training, which has a line of its own."""
        self._folder.log_metrics({"step": 0} | self.evaluation(0, sets))

    def evaluation(self, step: int, sets: Mapping[str, Sequence[Group]]) -> Metrics:
        """Show an evaluation, and return its metrics for the step's line."""
        groups = sets[""]
        self._folder.log_samples(step, groups[:LOGGED_EVAL_PROMPTS], EVAL_SAMPLES)
        metrics = {f"eval/{name}": value for name, value in _summary(groups).items()}
        reward = metrics["eval/reward"]
        shown = "none" if reward is None else f"{reward:.3f}"
        self._terminal.notice(f"step {step}  eval/reward {shown} on {len(groups)} prompts")
        return metrics

    def step(self, step: int, groups: Sequence[Group], more: Metrics) -> None:
        flat = [not any(sample.advantage for sample in group.samples) for group in groups]
        metrics = {"step": step, **_summary(groups), "zero_advantage": sum(flat) / len(flat)} | more
        self._folder.log_samples(step, groups[:1])
        self._folder.log_metrics(metrics)
        self._explain(step, metrics)
        self._terminal.step(metrics, groups[0])

    def _explain(self, step: int, metrics: Metrics) -> None:
        if metrics["truncated"] == 1 and metrics["reward"] is not None:
            self._terminal.notice_once(
                "truncated",
                f"warning: every response of step {step} was cut off at rollout.max_tokens, "
                "so the reward sees no finished answer. Raise it.",
            )
        if metrics["zero_advantage"] == 1 and "opd_reverse_kl" not in metrics:
            self._terminal.notice_once(
                "flat",
                f"warning: step {step} has nothing to learn from: within each group, all rewards "
                "are equal. If that lasts, check the reward, or use prompts that the model "
                "sometimes gets right and sometimes wrong.",
            )
        if not math.isfinite(metrics["grad_norm"] or 0):
            self._terminal.notice(f"warning: step {step} was skipped: its gradient is not finite.")


def _summary(groups: Sequence[Group]) -> Metrics:
    samples = [sample for group in groups for sample in group.samples]
    rewards = [sample.reward for sample in samples if sample.reward is not None]
    return {
        "reward": statistics.fmean(rewards) if rewards else None,
        "unscored": len(samples) - len(rewards),
        "response_tokens": statistics.fmean(len(sample.token_ids) for sample in samples),
        "truncated": statistics.fmean(sample.finish == "length" for sample in samples),
    }
