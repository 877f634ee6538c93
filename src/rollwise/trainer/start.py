"""Starting or resuming a run, and starting it again when it loses a rank."""

from pathlib import Path

from rollwise.checkpoints import manifests
from rollwise.checkpoints.record import Fingerprint, Record, settings_of
from rollwise.config import Config
from rollwise.errors import DamagedCheckpointError, RankLostError
from rollwise.records import Result
from rollwise.report.folder import RunFolder
from rollwise.report.reporter import Reporter
from rollwise.session import defaults
from rollwise.session.setup import Setup
from rollwise.trainer import fingerprints
from rollwise.trainer.callbacks import Callbacks
from rollwise.trainer.loop import train_loop
from rollwise.utils.log import log


def train(config: Config) -> Result:
    """Run, or resume, the training that `config` describes."""
    config.check_for_training()
    folder = RunFolder(config.output)
    # One of the stored defaults decides how the rows are read.
    config = defaults.with_defaults(config, manifests.stored_defaults(folder.checkpoints))
    code = fingerprints.of_code(config)  # now, since its files may be edited while it runs
    callbacks = Callbacks(config.callbacks)
    with Setup(config, folder=folder) as setup:
        restarts_left = config.trainer.restarts
        damaged: dict[Path, str] = {}
        while True:
            try:
                return _train_from_last_checkpoint(setup, folder, code, callbacks, damaged)
            except DamagedCheckpointError as error:
                if error.folder is None:
                    raise
                damaged[error.folder] = str(error)
            except RankLostError as error:
                if not restarts_left:
                    raise
                restarts_left -= 1
                changes = "".join(f", with {key} = {value}" for key, value in error.trainer.items())
                log.warning(f"{error}\nRestarting from the last checkpoint{changes}.")
                trainer = setup.config.trainer.model_copy(update=error.trainer)
                setup.config = setup.config.model_copy(update={"trainer": trainer})


def _train_from_last_checkpoint(
    setup: Setup,
    folder: RunFolder,
    code: dict[str, Fingerprint],
    callbacks: Callbacks,
    damaged: dict[Path, str],
) -> Result:
    # These import torch, which waits until the inputs have been checked.
    from rollwise.checkpoints.reading import Checkpoints
    from rollwise.session.session import Session
    from rollwise.trainer import resume
    from rollwise.trainer.run import Run

    config, files = setup.config, setup.files
    checkpoints = Checkpoints(folder.checkpoints, config.trainer.ranks, damaged)
    hashes = code | fingerprints.of_inputs(config, setup.inputs, files)
    record = Record(settings_of(config), hashes, setup.defaults, origin=files.origin())
    checkpoint, record = resume.find_start(config, record, folder, checkpoints)
    done = checkpoint.step if checkpoint else 0
    if done < config.steps:
        log.info(
            f"Training for {config.steps:,} steps on {len(setup.prompts.train or ()):,} prompts"
        )
    if checkpoint:
        log.info(f"Resuming from {checkpoint.folder}")

    reporter = Reporter(config, folder, setup.terminal, files.tokenizer, done)
    with reporter, Session(setup, checkpoint) as session:
        # Only a run that has started changes its folder.
        checkpoints.set_aside_after(done)
        damaged.clear()  # new checkpoints will take their names
        if folder.rewind(done if checkpoint else -1) and not checkpoint:
            log.info(
                "No checkpoint here, so starting at step 1. Earlier logs are in discarded-*.jsonl."
            )
        reporter.restore(checkpoint.run.unlogged if checkpoint else None)
        folder.write_config(config.resolved())
        folder.write_changes(record.changes)

        run = Run(session, folder, reporter, record, callbacks)
        with run.saving_on_any_ending(setup.loop):
            train_loop(session, run)
            return run.finish()
