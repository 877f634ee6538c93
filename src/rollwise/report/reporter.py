"""Turning a step's groups into metrics, log lines and explanations."""

import contextlib
import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, Self

from rollwise.config import Config
from rollwise.records import Group, Metrics
from rollwise.report import summaries
from rollwise.report.folder import EVAL_SAMPLES, METRICS, SAMPLES, RunFolder
from rollwise.report.terminal import Terminal
from rollwise.report.trackers import open_trackers

LOGGED_EVAL_SAMPLES = 128
Sets = Mapping[str, Sequence[Group]]


class Reporter:
    def __init__(
        self, config: Config, folder: RunFolder, terminal: Terminal, tokenizer: Any, done: int
    ) -> None:
        self._config, self._folder, self._terminal = config, folder, terminal
        self._tokenizer, self._stack = tokenizer, contextlib.ExitStack()
        self.last_step = done

    def __enter__(self) -> Self:
        self._trackers = open_trackers(self._config, self.last_step, self._stack)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def has_evaluated(self) -> bool:
        """Whether the last step's line has an evaluation."""
        return any("eval/reward" in line for line in deque(self._folder.read(METRICS), maxlen=1))

    def add_evaluation(self, sets: Sets) -> None:
        """To the last step's line. That before training has a line of its own."""
        metrics = self.evaluation(self.last_step, sets)
        self._folder.amend_metrics({"step": self.last_step} | metrics)
        self._track(self.last_step, metrics)

    def evaluation(self, step: int, sets: Sets) -> Metrics:
        """Show an evaluation, and return its metrics for the step's line."""
        shown = max(1, LOGGED_EVAL_SAMPLES // self._config.eval.samples)
        for name, groups in sets.items():
            self._log_samples(EVAL_SAMPLES, step, groups[:shown], name)
        metrics, lines = summaries.of_evaluation(sets, self._config.eval.pass_reward)
        for line in lines:
            self._terminal.notice(f"step {step}  {line}")
        return metrics

    def step(self, step: int, groups: Sequence[Group], more: Metrics) -> None:
        flat = [not any(sample.advantage for sample in group.samples) for group in groups]
        metrics = {"step": step, **summaries.of_groups(groups)}
        if self._config.algorithm.resample:  # spare groups get no advantages, flat or not
            flat, metrics["groups"] = [group.is_flat for group in groups], len(groups)
        metrics |= {"zero_advantage": sum(flat) / len(flat)} | more
        self._log_samples(SAMPLES, step, groups[:1])
        self._folder.log_metrics(metrics)
        self.last_step = step
        self._track(step, metrics)
        self._explain(step, metrics)
        self._terminal.step(metrics, groups[0], self._config.steps)

    def _log_samples(self, log: str, step: int, groups: Sequence[Group], name: str = "") -> None:
        records = summaries.sample_records(groups, name, self._tokenizer)
        self._folder.append(log, ({"step": step} | record for record in records))

    def _track(self, step: int, metrics: Metrics) -> None:
        known = {k: v for k, v in metrics.items() if v is not None and math.isfinite(v)}
        for log in self._trackers:
            log(step, {name: value for name, value in known.items() if name != "step"})

    def _explain(self, step: int, metrics: Metrics) -> None:
        once = self._terminal.notice_once
        if metrics["truncated"] == 1 and metrics["reward"] is not None:
            limits = "rollout.max_tokens" + " or an episode's limit" * self._config.episode.is_on
            once(
                "truncated",
                f"warning: every response of step {step} was cut off at {limits}, "
                "so the reward sees no finished answer. Raise it.",
            )
        if metrics["zero_advantage"] == 1 and "opd_reverse_kl" not in metrics:
            cause = "no sample got a score" if metrics["reward"] is None else None
            once(
                "flat",
                f"warning: step {step} has nothing to learn from: "
                f"{cause or 'within each group, all rewards are equal'}. If that lasts, check the "
                "reward, or use prompts that the model sometimes gets right and sometimes wrong.",
            )
        if self._config.episode.tools and metrics.get("tool_calls") == metrics.get("tool_errors"):
            once(
                "tools",
                f"warning: no tool call of step {step} worked, if there was any. samples.jsonl "
                "shows what the model wrote and was told; an example in the prompt can help.",
            )
        if not math.isfinite(metrics["grad_norm"] or 0):
            self._terminal.notice(
                f"warning: an update of step {step} was skipped: its gradient is not finite."
            )
