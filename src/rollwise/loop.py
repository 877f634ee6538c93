"""The training loop."""

import contextlib
import time
from collections.abc import Iterator

from rollwise.algorithms.advantages import group_advantages
from rollwise.config import Config
from rollwise.records import Group, Metrics, Result
from rollwise.startup import start


async def run(config: Config) -> Result:
    async with start(config) as job:
        rollouts, pair, reporter = job.rollouts, job.pair, job.reporter

        if config.data.eval and job.first_step == 1:
            reporter.baseline(await rollouts.for_evaluation())

        for step in range(job.first_step, config.steps + 1):
            metrics: Metrics = {}
            with _timed(metrics, "step_s"):
                with _timed(metrics, "rollout_s"):
                    groups = await rollouts.for_step(step)
                with _timed(metrics, "train_s"):
                    _assign_advantages(groups)
                    metrics |= await pair.train(groups, step)
                with _timed(metrics, "sync_s"):
                    await pair.sync(version=step)

            if config.data.eval and _is_due(step, config.eval.every, config.steps):
                metrics |= reporter.evaluation(step, await rollouts.for_evaluation())
            reporter.step(step, groups, metrics)
            if _is_due(step, config.checkpoint.every, config.steps):
                job.save_checkpoint(step)
            job.checkpoints.check()

        return job.finish()


def _assign_advantages(groups: list[Group]) -> None:
    for group in groups:
        advantages = group_advantages([sample.reward for sample in group.samples])
        for sample, advantage in zip(group.samples, advantages, strict=True):
            sample.advantage = advantage


def _is_due(step: int, every: int, last: int) -> bool:
    return step == last or (every > 0 and step % every == 0)


@contextlib.contextmanager
def _timed(metrics: Metrics, name: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    metrics[name] = round(time.perf_counter() - began, 4)
