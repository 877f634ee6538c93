"""Starting a run. What can be wrong without a model is checked before torch is even imported."""

import contextlib
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from rollwise.config import Config
from rollwise.inputs import Inputs
from rollwise.report.folder import RunFolder
from rollwise.report.terminal import Terminal

if TYPE_CHECKING:
    from rollwise.job import Job


@contextlib.asynccontextmanager
async def start(config: Config) -> AsyncIterator["Job"]:
    async with contextlib.AsyncExitStack() as stack:
        inputs = await Inputs.open(config, stack)
        folder = stack.enter_context(RunFolder(config.output))
        terminal = stack.enter_context(Terminal(config.steps))

        from rollwise.job import build

        yield await build(config, inputs, folder, terminal, stack)
