"""Turning a step's groups into metrics, log lines and explanations."""

import contextlib
import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, Self

from rollwise.algorithms.advantages import per_token_advantages
from rollwise.config import Config
from rollwise.records import Group, Metrics, Sample
from rollwise.report import summaries
from rollwise.report.folder import EVAL_SAMPLES, METRICS, SAMPLES, RunFolder, finite
from rollwise.report.terminal import Terminal
from rollwise.report.trackers import open_trackers
from rollwise.utils.log import log
from rollwise.utils.reasoning import thinks

LOGGED_EVAL_SAMPLES = 128
Sets = Mapping[str, Sequence[Group]]


class Reporter:
    """Writes a run's steps to its folder, its trackers and the terminal."""

    def __init__(
        self, config: Config, folder: RunFolder, terminal: Terminal, tokenizer: Any, done: int
    ) -> None:
        """Open the trackers, which leaving the `with` block closes. `done` steps are logged."""
        self._config, self._folder, self._terminal = config, folder, terminal
        self._tokenizer, self._last_step = tokenizer, done
        self._warned: set[str] = set()
        self.unlogged: Metrics | None = None  # the last step's line, if writing it has failed
        with contextlib.ExitStack() as stack:
            self._trackers = open_trackers(config, done, stack)
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def check_output(self) -> None:
        """Raise if standard output can no longer be written."""
        self._terminal.check()

    def restore(self, unlogged: Metrics | None) -> None:
        """Write the line that a checkpoint kept for the log, unless the log has it."""
        if unlogged and all(line["step"] < self._last_step for line in self._folder.read(METRICS)):
            self._folder.log_metrics(unlogged)

    def has_evaluated(self) -> bool:
        """Return whether the last step's line has an evaluation."""
        return any("eval/reward" in line for line in deque(self._folder.read(METRICS), maxlen=1))

    def add_evaluation(self, sets: Sets) -> Metrics:
        """Add an evaluation to the last step's line, and return it. Step 0 has its own line."""
        metrics = self.evaluation(self._last_step, sets)
        self._folder.amend_metrics({"step": self._last_step} | metrics)
        self._track(self._last_step, metrics)
        return metrics

    def evaluation(self, step: int, sets: Sets) -> Metrics:
        """Show an evaluation, log its samples, and return its metrics for the step's line."""
        some = max(1, LOGGED_EVAL_SAMPLES // self._config.eval.samples)
        for name, groups in sets.items():
            self._log_samples(EVAL_SAMPLES, step, groups, some, name)
        metrics, lines = summaries.of_evaluation(sets, self._config.eval.pass_reward)
        for line in lines:
            log.info(f"step {step}  {line}")
        samples = [s for groups in sets.values() for group in groups for s in group.samples]
        where = f"the evaluation at step {step}"
        self._warn_once(
            "evaluation", cut_off_warning(samples, where, self._config, self._tokenizer)
        )
        return metrics

    def summary(self, step: int, groups: Sequence[Group]) -> Metrics:
        """Return the start of a step's line: the figures about its samples."""
        metrics = {"step": step, **summaries.of_groups(groups)}
        if self._config.algorithm.resample:  # spare groups get no advantages, flat or not
            metrics["groups"] = len(groups)
            flat = [group.is_flat for group in groups]
        else:
            flat = [not any(per_token_advantages(s).any() for s in g.samples) for g in groups]
        return metrics | {"zero_advantage": sum(flat) / len(flat)}

    def step(
        self,
        step: int,
        groups: Sequence[Group],
        metrics: Metrics,
        divergences: Sequence[Sequence[float]],
    ) -> None:
        """Log and show a step. `divergences` are those of the first group's tokens."""
        self._last_step, self.unlogged = step, finite(metrics)
        self._log_samples(SAMPLES, step, groups, some=1, divergences=divergences)
        self._folder.log_metrics(metrics)
        self.unlogged = None
        self._track(step, metrics)
        self._explain(step, groups, metrics)
        self._terminal.step(metrics, groups[0], self._config.steps)

    def _log_samples(
        self,
        file: str,
        step: int,
        groups: Sequence[Group],
        some: int,
        name: str = "",
        divergences: Sequence[Sequence[float]] = (),
    ) -> None:
        logged = groups if self._config.report.samples == "all" else groups[:some]
        records = summaries.sample_records(logged, name, self._tokenizer, divergences)
        self._folder.append(file, ({"step": step} | record for record in records))

    def _track(self, step: int, metrics: Metrics) -> None:
        known = {k: v for k, v in metrics.items() if v is not None and math.isfinite(v)}
        for track in self._trackers:
            track(step, {name: value for name, value in known.items() if name != "step"})

    def _warn_once(self, kind: str, message: str | None) -> None:
        if message and kind not in self._warned:
            self._warned.add(kind)
            log.warning(message)

    def _explain(self, step: int, groups: Sequence[Group], metrics: Metrics) -> None:
        if metrics["reward"] is not None:  # a teacher can do with unfinished responses
            samples = [sample for group in groups for sample in group.samples]
            warning = cut_off_warning(samples, f"step {step}", self._config, self._tokenizer)
            self._warn_once("cut off", warning)
        if metrics["zero_advantage"] == 1 and "opd_reverse_kl" not in metrics:
            cause = "no sample got a score" if metrics["reward"] is None else None
            self._warn_once(
                "flat",
                f"step {step} has nothing to learn from: "
                f"{cause or 'within each group, all rewards are equal'}. If that lasts, check the "
                "reward, or use prompts that the model sometimes gets right and sometimes wrong.",
            )
        if self._config.episode.tools and metrics.get("tool_calls") == metrics.get("tool_errors"):
            self._warn_once(
                "tools",
                f"no tool call of step {step} worked, if there was any. samples.jsonl "
                "shows what the model wrote and was told; an example in the prompt can help.",
            )


def cut_off_warning(
    samples: Sequence[Sample], where: str, config: Config, tokenizer: Any
) -> str | None:
    """Return a warning if over half of `samples` were cut off at a limit."""
    cut_off = sum(map(summaries.is_cut_off, samples))
    if cut_off <= len(samples) / 2:
        return None
    limit = f"rollout.max_tokens ({config.rollout.max_tokens:,})"
    if config.episode.is_on:
        limit += " or an episode's limit"
    advice = "Raise it."
    if config.data.chat and thinks(tokenizer, config.data.template_args):
        advice = (
            "Reasoning that does not end has no answer. Raise the limit, or switch thinking off "
            "if the template allows it: data.template_args = { enable_thinking = false }."
        )
    return (
        f"{cut_off:,} of the {len(samples):,} responses of {where} were cut off at "
        f"{limit}, so the reward sees them unfinished. {advice}"
    )
