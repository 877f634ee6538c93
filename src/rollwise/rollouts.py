"""Prompts to scored groups. Each group is scored as it finishes, while the rest generate."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from rollwise.config import Config
from rollwise.data.order import prompt_index, sample_seeds
from rollwise.engines import Engine
from rollwise.errors import RollwiseError
from rollwise.records import Group, Prompt, Sample
from rollwise.rewards.grader import Grader
from rollwise.tasks import gather
from rollwise.teachers.panel import Panel


@dataclass(frozen=True)
class Rollouts:
    config: Config
    prompts: Sequence[Prompt]
    held_out: Sequence[Prompt]
    tokenizer: Any
    engine: Engine
    teachers: Panel
    grader: Grader | None
    eval_grader: Grader | None
    notify: Callable[[str], None]
    _started: dict[int, asyncio.Task[list[Group]]] = field(default_factory=dict)

    async def for_step(self, step: int) -> list[Group]:
        """Call it once the engine has the weights of the step before.

        That is also when the batch `max_lag` steps ahead begins, which is what bounds the lag.
        A batch's prompts follow from its step alone, so a resumed run skips and repeats none.
        """
        last = min(step + self.config.rollout.max_lag, self.config.steps)
        for ahead in range(step + len(self._started), last + 1):
            self._started[ahead] = asyncio.create_task(self._roll_out(ahead))
        return await self._started.pop(step)

    async def close(self) -> None:
        for task in self._started.values():
            task.cancel()
        await asyncio.gather(*self._started.values(), return_exceptions=True)

    async def _roll_out(self, step: int) -> list[Group]:
        rollout, seed = self.config.rollout, self.config.seed
        groups = [
            Group(
                self.prompts[prompt_index(seed, place, len(self.prompts))],
                [Sample(sample_seed) for sample_seed in sample_seeds(seed, place, rollout.samples)],
            )
            for place in range((step - 1) * rollout.prompts, step * rollout.prompts)
        ]
        for group in groups:
            group.teachers = self.teachers.names_for(group.prompt.columns)
        return await self._complete(groups, rollout.temperature, self.grader)

    async def for_evaluation(self) -> dict[str, list[Group]]:
        """One greedy response to each held-out prompt."""
        groups = [Group(prompt, [Sample(0)]) for prompt in self.held_out]
        return {"": await self._complete(groups, 0.0, self.eval_grader)}

    async def _complete(
        self, groups: list[Group], temperature: float, grader: Grader | None
    ) -> list[Group]:
        failures = await gather(self._complete_one(group, temperature, grader) for group in groups)
        if errors := [error for of_group in failures for error in of_group]:
            samples = sum(len(group.samples) for group in groups)
            message = f"the reward failed on {len(errors)} of {samples} samples. The first time:"
            if len(errors) > samples / 2:
                raise RollwiseError(f"{message}\n{errors[0]}")
            self.notify(f"warning: {message}\n{errors[0]}")
        return groups

    async def _complete_one(
        self, group: Group, temperature: float, grader: Grader | None
    ) -> list[str]:
        """Returns the errors of the reward."""
        max_tokens = self.config.rollout.max_tokens
        await self.engine.generate(group.prompt.token_ids, group.samples, max_tokens, temperature)
        for sample in group.samples:
            # An EOS id need not be one of the tokenizer's special tokens.
            ids = sample.token_ids[:-1] if sample.finish == "stop" else sample.token_ids
            sample.text = self.tokenizer.decode(
                ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
        scorers = [scorer for scorer in (grader, self.teachers) if scorer]
        outcomes = await gather(scorer.score(group) for scorer in scorers)
        return [error for errors in outcomes for error in errors or ()]
