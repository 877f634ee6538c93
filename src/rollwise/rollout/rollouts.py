"""From prompts to groups of finished episodes, and their scores."""

import asyncio
import dataclasses
from collections.abc import Sequence

from rollwise.config import Config
from rollwise.data.order import EVALUATION, sample_seeds
from rollwise.engines import Engine
from rollwise.errors import RollwiseError
from rollwise.records import Group, Prompt, Sample, SamplingParams
from rollwise.rewards.grader import Grader, check_failures
from rollwise.rollout.episodes import EpisodeRunner, check_episodes
from rollwise.rollout.inputs import Inputs
from rollwise.rollout.prompts import Prompts
from rollwise.teachers.pool import TeacherPool
from rollwise.utils.log import Progress, log, progress
from rollwise.utils.tasks import gather

GROUPS_AT_ONCE = 1024


class Rollouts:
    """Samples groups from the engine, and has rewards and remote teachers score them."""

    def __init__(
        self,
        config: Config,
        inputs: Inputs,
        prompts: Prompts,
        runner: EpisodeRunner,
        engine: Engine,
        teachers: TeacherPool,
    ) -> None:
        self._config, self._inputs, self._prompts = config, inputs, prompts
        self._runner, self._engine, self._teachers = runner, engine, teachers

    def new_groups(
        self, prompts: Sequence[Prompt], first: int, samples: int, stream: int = 0
    ) -> list[Group]:
        """Return empty groups. Their seeds follow from their places, which count from `first`."""
        groups = []
        for place, prompt in enumerate(prompts, first):
            seeds = sample_seeds(self._config.seed, place, samples, stream)
            teachers = () if stream == EVALUATION else self._teachers.names_for(prompt.columns)
            groups.append(Group(prompt, [Sample(seed) for seed in seeds], teachers))
        return groups

    async def sample(
        self,
        groups: Sequence[Group],
        sampling: SamplingParams,
        done: Progress,
        grader: Grader | None = None,
        steps_done: int = 0,
    ) -> None:
        """Fill in the groups. With a `grader`, each is scored as it ends, while others generate."""
        # A group that waits for its reward must not keep another from the engine, or the engine
        # would get them one at a time, as the rewards come back.
        at_once = max(GROUPS_AT_ONCE, self._config.rollout.prompts)
        sampling_slots, scoring_slots = asyncio.Semaphore(at_once), asyncio.Semaphore(at_once)

        async def complete(group: Group) -> None:
            async with sampling_slots:
                await self._runner.run(self._engine, group, sampling)
            if grader:
                async with scoring_slots:
                    await self._score(group, grader, steps_done)
            done.advance()

        await gather(map(complete, groups))
        samples = [sample for group in groups for sample in group.samples]
        check_episodes(samples)
        if grader:
            _warn_of_failures([sample for sample in samples if sample.finish != "error"])

    async def score(self, groups: Sequence[Group], steps_done: int) -> None:
        """Get the rewards and the teachers' scores of those samples that lack them."""
        unscored = [s for group in groups for s in group.samples if not s.graded]
        if unscored:
            self._inputs.grader.check_prompts([group.prompt for group in groups])
        await gather(self._score(group, self._inputs.grader, steps_done) for group in groups)
        try:
            _warn_of_failures(unscored)
        except RollwiseError:
            for sample in unscored:  # the next call must try again, and not accept the failures
                sample.graded = not sample.failure
            raise

    async def ask_teachers(self, group: Group) -> None:
        """Give the group's teachers their prompts, and get the scores that remote ones owe."""
        if group.teachers and not group.prompt.teacher_token_ids:
            group.prompt = self._prompts.for_teachers(group.prompt, group.teachers)
        usable = [sample for sample in group.samples if sample.finish != "error"]
        await self._teachers.score(group.with_samples(usable))

    async def held_out(self, steps_done: int) -> dict[str, list[Group]]:
        """Return scored groups for each set of `data.eval`, by its name.

        The seeds are the same at every step, so that a change comes from the model.
        """
        config, count = self._config, self._config.eval.samples
        temperature = config.eval.temperature
        if temperature is None:
            temperature = 0.0 if count == 1 else config.rollout.temperature
        sampling = dataclasses.replace(config.rollout.sampling, temperature=temperature)
        sets = {}
        for name, prompts in self._prompts.held_out.items():
            groups = sets[name] = self.new_groups(list(prompts), 0, count, EVALUATION)
            with progress(f"Evaluating {name}".strip(), len(groups)) as done:
                await self.sample(groups, sampling, done, self._inputs.eval_grader, steps_done)
        return sets

    async def _score(self, group: Group, grader: Grader, steps_done: int) -> None:
        config, train = self._config, self._prompts.train
        work = [self.ask_teachers(group)]
        is_rewarded = config.is_rewarded or grader is not self._inputs.grader
        if is_rewarded and (unscored := [s for s in group.samples if not s.graded]):
            epochs_per_step = config.rollout.prompts / len(train) if train else 0.0
            steps = (steps_done, config.steps)
            work.insert(0, grader.score(group.with_samples(unscored), steps, epochs_per_step))
        await gather(work)


def _warn_of_failures(samples: Sequence[Sample]) -> None:
    if warning := check_failures(samples):
        log.warning(warning)
