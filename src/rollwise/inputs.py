"""A run's prompts and rewards. All that needs no model is checked before torch is imported."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from rollwise.config import Config
from rollwise.data.prompts import PromptSet
from rollwise.data.rows import Row, read_rows
from rollwise.errors import RollwiseError
from rollwise.rewards.function import RewardSpec
from rollwise.rewards.grader import Grader
from rollwise.teachers.routing import route

if TYPE_CHECKING:
    from rollwise.model.loading import ModelFiles


@dataclass(frozen=True)
class Prompts:
    train: PromptSet
    held_out: dict[str, PromptSet]  # by name; a lone set has the name ""

    @property
    def longest(self) -> int:
        return max(prompts.longest for prompts in (self.train, *self.held_out.values()))


@dataclass(frozen=True)
class Inputs:
    grader: Grader | None
    eval_grader: Grader | None
    _rows: dict[Path, list[Row]]

    @classmethod
    async def open(cls, config: Config, stack: contextlib.AsyncExitStack) -> Self:
        rows = {path: read_rows(path) for path in (config.data.train, config.data.eval) if path}
        for row in rows[config.data.train]:
            route(config, row.columns, row.where)

        async def grader_for(reward: RewardSpec | None, *paths: Path | None) -> Grader | None:
            graded = [row for path in paths if path for row in rows[path]]
            if reward is None:
                return None
            return await stack.enter_async_context(Grader(reward, config.grading, graded))

        shared = None if config.eval.reward else config.data.eval
        grader = await grader_for(config.reward, config.data.train, shared)
        return cls(grader, await grader_for(config.eval.reward, config.data.eval) or grader, rows)

    def prompts(
        self, config: Config, model: "ModelFiles", notify: Callable[[str], None]
    ) -> Prompts:
        data = config.data
        sets = {path: self._encode(path, config, model, notify) for path in self._rows}
        return Prompts(sets[data.train], {"": sets[data.eval]} if data.eval else {})

    def _encode(
        self, path: Path, config: Config, model: "ModelFiles", notify: Callable[[str], None]
    ) -> PromptSet:
        rows = self._rows[path]
        prompts = PromptSet(rows, model.tokenizer, config.data)
        prompts.check_ids(model.config.vocab_size)
        if prompts.dropped:
            notify(
                f"Dropped {prompts.dropped:,} of the {len(rows):,} prompts in {path}: they are "
                f"longer than data.max_prompt_tokens ({config.data.max_prompt_tokens})."
            )
        context, max_tokens = model.context_length, config.rollout.max_tokens
        if context and prompts.longest + max_tokens > context:
            raise RollwiseError(
                f"the longest prompt in {path} ({prompts.longest} tokens) plus "
                f"rollout.max_tokens ({max_tokens}) is more than the model's context of {context}; "
                "lower rollout.max_tokens or data.max_prompt_tokens"
            )
        return prompts
