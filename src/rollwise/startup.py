"""Starting a run. What can be wrong without a model is checked before torch is even imported."""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import TYPE_CHECKING

from rollwise.config import Config
from rollwise.data.rows import read_rows
from rollwise.report.folder import RunFolder
from rollwise.report.terminal import Terminal
from rollwise.rewards.function import RewardSpec
from rollwise.rewards.grader import Grader
from rollwise.teachers.routing import route

if TYPE_CHECKING:
    from rollwise.job import Job


@contextlib.asynccontextmanager
async def start(config: Config) -> AsyncIterator["Job"]:
    rows = {path: read_rows(path) for path in (config.data.train, config.data.eval) if path}
    for row in rows[config.data.train]:
        route(config, row.columns, row.where)
    async with contextlib.AsyncExitStack() as stack:

        async def grader_for(reward: RewardSpec | None, *paths: Path | None) -> Grader | None:
            graded = [row for path in paths if path for row in rows[path]]
            if reward is None:
                return None
            return await stack.enter_async_context(Grader(reward, config.grading, graded))

        shared = None if config.eval.reward else config.data.eval
        grader = await grader_for(config.reward, config.data.train, shared)
        eval_grader = await grader_for(config.eval.reward, config.data.eval) or grader
        folder = stack.enter_context(RunFolder(config.output))
        terminal = stack.enter_context(Terminal(config.steps))

        from rollwise.job import build

        yield await build(config, rows, (grader, eval_grader), folder, terminal, stack)
