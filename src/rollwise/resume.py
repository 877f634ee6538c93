"""Deciding where a run starts, and whether a checkpoint belongs to it."""

from collections.abc import Callable
from typing import Any

from rollwise.config import Config, flatten
from rollwise.errors import RollwiseError
from rollwise.learner.checkpoints import Checkpoint, Checkpoints
from rollwise.report.folder import RunFolder

# Changing one of these changes what is learned. The rest say how long, where and how fast.
DEFINING = ("model", "reward", "seed", "data", "rollout", "episode", "algorithm", "lora", "optim")
DEFINING_FOR_TEACHERS = ("model", "weight", "chosen_mode", "divergence", "top_k")
MOVABLE = ("data.train", "data.eval", "episode.timeout")  # the prompts are compared by content
PROMPTS = "the training prompts"


def identity(config: Config, prompts_fingerprint: str) -> dict[str, Any]:
    settings = flatten(
        {name: value for name, value in config.resolved().items() if name in DEFINING}
    )
    kept = {key: value for key, value in settings.items() if not key.startswith(MOVABLE)}
    for name, guide in config.guides().items():  # a server may move, so its URL is left out
        kept |= {f"{name}.{key}": getattr(guide, key) for key in DEFINING_FOR_TEACHERS}
    return kept | {PROMPTS: prompts_fingerprint[:16]}


def find_start(
    config: Config,
    run: dict[str, Any],
    folder: RunFolder,
    checkpoints: Checkpoints,
    notify: Callable[[str], None],
) -> Checkpoint | None:
    """The checkpoint to resume from, or None for a new run. Changes nothing on disk."""
    checkpoint = checkpoints.latest(notify)
    if checkpoint is None:
        if folder.model.exists():
            raise RollwiseError(
                f"{folder.path} holds a trained model but no checkpoint to resume from; "
                "choose another output, or delete the folder to start over"
            )
        return None
    # A setting that is newer than the checkpoint was, in effect, at its default.
    was = identity(Config(model=config.model), "") | checkpoint.run
    changes = [
        f"  {key}: was {was.get(key)!r}, now {run.get(key)!r}"
        for key in sorted(was.keys() | run.keys())
        if was.get(key) != run.get(key)
    ]
    if changes:
        advice = "Restore them to resume, or choose another output."
        heading = f"{checkpoint.folder} was trained with other settings:"
        raise RollwiseError("\n".join([heading, *changes, advice]))
    if checkpoint.step > config.steps:
        raise RollwiseError(f"{checkpoint.folder} is already past steps = {config.steps}")
    return checkpoint
