"""The parts of a run, built and wired together."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollwise import accelerator, files, resume
from rollwise.config import Config
from rollwise.data.prompts import PromptSet
from rollwise.data.rows import Row
from rollwise.errors import RollwiseError
from rollwise.learner.checkpoints import Checkpoints
from rollwise.model.loading import ModelFiles
from rollwise.pair import Pair
from rollwise.records import Result
from rollwise.report.folder import METRICS, RunFolder
from rollwise.report.reporter import Reporter
from rollwise.report.terminal import Terminal
from rollwise.rewards.grader import Grader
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
    rows: dict[Path, list[Row]],
    graders: tuple[Grader | None, Grader | None],
    folder: RunFolder,
    terminal: Terminal,
    stack: contextlib.AsyncExitStack,
) -> Job:
    """`graders` are those for training and for evaluation."""
    notify = terminal.notice
    device = accelerator.for_run(config)
    model_files = ModelFiles.open(config.model)
    sets = {path: _prompts(path, rows[path], model_files, config, notify) for path in rows}
    prompts, held_out = sets[config.data.train], sets[config.data.eval] if config.data.eval else ()
    longest_prompt = max(prompt_set.longest for prompt_set in sets.values())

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
        *graders,
        notify,
    )
    stack.push_async_callback(rollouts.close)
    reporter = Reporter(folder, terminal)
    return Job(done + 1, rollouts, pair, reporter, folder, checkpoints, model_files, identity)


def _prompts(
    path: Path,
    rows: Sequence[Row],
    model_files: ModelFiles,
    config: Config,
    notify: Callable[[str], None],
) -> PromptSet:
    prompts = PromptSet(rows, model_files.tokenizer, config.data)
    prompts.check_ids(model_files.config.vocab_size)
    if prompts.dropped:
        notify(
            f"Dropped {prompts.dropped:,} of the {len(rows):,} prompts in {path}: they are longer "
            f"than data.max_prompt_tokens ({config.data.max_prompt_tokens})."
        )
    context, max_tokens = model_files.context_length, config.rollout.max_tokens
    if context and prompts.longest + max_tokens > context:
        raise RollwiseError(
            f"the longest prompt in {path} ({prompts.longest} tokens) plus rollout.max_tokens "
            f"({max_tokens}) is more than the model's context of {context}; lower "
            "rollout.max_tokens or data.max_prompt_tokens"
        )
    return prompts
