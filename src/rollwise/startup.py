"""Starting a run. What can be wrong without a model is checked before torch is even imported."""

import contextlib
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from rollwise.config import Config
from rollwise.data.rows import read_rows
from rollwise.report.folder import RunFolder
from rollwise.report.terminal import Terminal
from rollwise.rewards.grader import Grader

if TYPE_CHECKING:
    from rollwise.job import Job


@contextlib.asynccontextmanager
async def start(config: Config) -> AsyncIterator["Job"]:
    rows = {path: read_rows(path) for path in (config.data.train, config.data.eval) if path}
    async with contextlib.AsyncExitStack() as stack:
        every_row = [row for file_rows in rows.values() for row in file_rows]
        grader = await stack.enter_async_context(Grader(config.reward, config.grading, every_row))
        folder = stack.enter_context(RunFolder(config.output))
        terminal = stack.enter_context(Terminal(config.steps))

        from rollwise.job import build

        yield await build(config, rows, grader, folder, terminal, stack)
