"""All that comes before loading a model: reading and checking the inputs, and settling defaults.

`train`, `eval`, `doctor` and a user's `Session` all start this way. What can be wrong without a
model is found before torch is even imported.
"""

import contextlib
import math
from pathlib import Path
from typing import Any, Self

from rollwise.config import Config
from rollwise.report.folder import RunFolder
from rollwise.report.terminal import Terminal
from rollwise.rollout.episodes import EpisodeRunner
from rollwise.rollout.inputs import Inputs
from rollwise.rollout.prompts import Prompts
from rollwise.session import defaults
from rollwise.utils import garbage
from rollwise.utils.event_loop import EventLoop, sparing_children
from rollwise.utils.files import folder_for_logs


class Setup:
    """A run's checked inputs. It outlives a session, so that a lost rank needs only a new one."""

    def __init__(
        self, config: Config, *, any_rows: bool = False, folder: RunFolder | None = None
    ) -> None:
        """Set `any_rows` if prompts will come from elsewhere than the config's data.

        A `folder` is locked once the inputs have passed. It gets the servers' logs.
        """
        self.any_rows = any_rows
        with contextlib.ExitStack() as stack:
            self.terminal = stack.enter_context(Terminal())
            self.loop = stack.enter_context(EventLoop())
            graders = contextlib.AsyncExitStack()
            stack.callback(lambda: self.loop.finish(graders.aclose()))
            self.inputs = self.loop.run(Inputs.open(config, graders))
            if folder:
                self.logs = stack.enter_context(folder).path
            else:
                self.logs = stack.enter_context(folder_for_logs(bool(config.cluster.address)))
            if config.uses_ray:
                from rollwise.distributed.cluster.connection import connect

                with sparing_children():
                    stack.enter_context(connect(config))
            with garbage.long_lived():
                from rollwise.algorithms.optimizers import check_optimizer
                from rollwise.algorithms.policy_loss import policy_loss
                from rollwise.model.loading import ModelFiles
                from rollwise.model.lora import lora_for
                from rollwise.model.start import keep_start, kept_start
                from rollwise.session import runtime  # noqa: F401

            policy_loss(config.algorithm, config.active_teachers())  # tries a user's own
            check_optimizer(config.optim)
            name, trusted = config.model, config.trust_remote_code
            if folder:
                name = keep_start(name, folder.path, trusted)
            elif not Path(name).exists():  # a run's config.toml may name a pruned checkpoint
                name = kept_start(name, config.output)
            self.files = ModelFiles.open(name, trusted)
            config = config.model_copy(update={"lora": lora_for(self.files, config.lora)})
            config, self.defaults = defaults.fill_in(config, self.files, self.inputs)
            self.prompts = Prompts(config, self.inputs, self.files, any_rows)
            self.prompts.describe()
            if config.epochs and self.prompts.train:
                steps = math.ceil(config.epochs * len(self.prompts.train) / config.rollout.prompts)
                config = config.model_copy(update={"steps": steps})
            self.config, inputs, prompts = config, self.inputs, self.prompts
            self.runner = EpisodeRunner(
                config, inputs.host, inputs.endpoint, prompts.chat, self.files, prompts.longest
            )
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: Any) -> None:
        self._stack.__exit__(*failure)
