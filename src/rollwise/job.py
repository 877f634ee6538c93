"""The parts of a run, built and wired together."""

import contextlib
from dataclasses import dataclass
from typing import Any

from rollwise import accelerator, files, resume
from rollwise.config import Config
from rollwise.inputs import Inputs
from rollwise.learner.checkpoints import Checkpoints
from rollwise.model.loading import ModelFiles
from rollwise.pair import Pair
from rollwise.records import Result
from rollwise.report.folder import METRICS, RunFolder
from rollwise.report.reporter import Reporter
from rollwise.report.terminal import Terminal
from rollwise.rollouts import Rollouts


@dataclass(frozen=True)
class Job:
    first_step: int
    rollouts: Rollouts
    pair: Pair
    reporter: Reporter
    folder: RunFolder
    checkpoints: Checkpoints
    model_files: ModelFiles
    identity: dict[str, Any]

    def save_checkpoint(self, step: int) -> None:
        self.checkpoints.save(step, self.pair.learner.optimizer.state(), self.identity)

    def finish(self) -> Result:
        self.checkpoints.wait()  # so that a folder with a model always has its checkpoint
        with files.atomic_folder(self.folder.model) as partial:
            self.model_files.save(self.pair.learner.policy.model, partial)
        self.rollouts.notify(f"The trained model is in {self.folder.model}")
        return Result(self.folder.path, self.folder.model, list(self.folder.read(METRICS)))


async def build(
    config: Config,
    inputs: Inputs,
    folder: RunFolder,
    terminal: Terminal,
    stack: contextlib.AsyncExitStack,
) -> Job:
    notify = terminal.notice
    device = accelerator.for_run(config)
    model_files = ModelFiles.open(config.model)
    sets = inputs.prompts(config, model_files, notify)
    prompts, held_out, longest_prompt = sets.train, sets.held_out.get("", ()), sets.longest

    checkpoints = Checkpoints(folder.checkpoints, config.checkpoint.keep)
    stack.callback(checkpoints.wait)
    identity = resume.identity(config, prompts.fingerprint())
    checkpoint = resume.find_start(config, identity, folder, checkpoints, notify)

    notify(
        f"Training {config.model} on {len(prompts):,} prompts, "
        f"in {device.dtype_name} on {device.device}"
    )
    pair = Pair(config, model_files, device, longest_prompt, notify, stack)
    await pair.start(folder.path, checkpoint)
    done = checkpoint.step if checkpoint else 0

    checkpoints.set_aside_after(done)
    if folder.rewind(done if checkpoint else -1) and not checkpoint:
        notify("No checkpoint here, so starting at step 1. Earlier logs are in discarded-*.jsonl.")
    folder.write_config(config.resolved())
    rollouts = Rollouts(
        config,
        prompts,
        held_out,
        model_files.tokenizer,
        pair.engine,
        pair.teachers,
        inputs.grader,
        inputs.eval_grader,
        notify,
    )
    stack.push_async_callback(rollouts.close)
    reporter = stack.enter_context(Reporter(config, folder, terminal, model_files.tokenizer))
    return Job(done + 1, rollouts, pair, reporter, folder, checkpoints, model_files, identity)
