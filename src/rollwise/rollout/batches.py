"""The batches of `data.train`, with asynchronous RL and DAPO's dynamic sampling."""

import asyncio
import math

from rollwise.config import Config, RolloutConfig
from rollwise.data.order import prompt_index
from rollwise.data.prompts import PromptSet
from rollwise.records import Group
from rollwise.rewards.grader import Grader
from rollwise.rollout.rollouts import Rollouts
from rollwise.utils.log import Progress


class TrainingBatches:
    """Samples and scores the batches of `data.train`.

    A batch's prompts and seeds follow from its place alone, so a resumed run repeats none.
    """

    def __init__(
        self, config: Config, prompts: PromptSet, rollouts: Rollouts, grader: Grader
    ) -> None:
        self._config, self._prompts = config, prompts
        self._rollouts, self._grader = rollouts, grader
        self._started: dict[int, asyncio.Task[list[Group]]] = {}  # by the place of the first prompt

    async def take(
        self, first: int, rollout: RolloutConfig, steps_done: int, shown: Progress
    ) -> list[Group]:
        """Return the scored batch whose first prompt is the run's `first`.

        Call it once the engine has the weights of step `steps_done`. That is also when the batches
        up to `max_lag` steps ahead may begin, which is what bounds their staleness.
        """
        ahead = max(0, min(rollout.max_lag, self._config.steps - steps_done - 1))
        if rollout != self._config.rollout:
            await self.cancel()
            ahead = 0
        is_ready = first in self._started and self._started[first].done()
        if is_ready and self._config.engine.kind == "embedded":
            ahead = 0  # it would only cache keys that the coming update makes useless
        for later in range(ahead + 1):
            place = first + later * rollout.prompts
            if place not in self._started:
                done = Progress("") if later else shown
                batch = self._batch(place, rollout, steps_done + later, done)
                self._started[place] = asyncio.create_task(batch)
        return await self._started.pop(first)

    async def cancel(self) -> None:
        """Drop the batches that were begun ahead."""
        started, self._started = self._started.values(), {}
        for task in started:
            task.cancel()
        await asyncio.gather(*started, return_exceptions=True)

    async def _batch(
        self, first: int, rollout: RolloutConfig, steps_done: int, done: Progress
    ) -> list[Group]:
        async def draw(count: int, stream: int) -> list[Group]:
            seed, size = self._config.seed, len(self._prompts)
            places = range(first, first + count)
            prompts = self._prompts.take(prompt_index(seed, p, size, stream) for p in places)
            groups = self._rollouts.new_groups(prompts, first, rollout.samples, stream)
            await self._rollouts.sample(groups, rollout.sampling, done, self._grader, steps_done)
            return groups

        wanted, rounds = rollout.prompts, self._config.algorithm.resample
        groups = await draw(wanted, stream=0)
        if not rounds:
            return groups
        for stream in range(1, rounds + 1):
            found = sum(not group.is_flat for group in groups)
            if found < wanted:
                likely_enough = math.ceil((wanted - found) * len(groups) / max(found, 1))
                count = min(wanted, likely_enough)
                done.total = len(groups) + count
                groups += await draw(count, stream)
        groups.sort(key=lambda group: group.is_flat)
        for place, group in enumerate(groups):  # the others still count in the metrics
            for sample in group.samples:
                sample.ignored |= group.is_flat or place >= wanted
        return groups
