"""What surrounds the training loop: logs, callbacks, checkpoints, and saving when it is stopped."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

from rollwise.checkpoints import manifests
from rollwise.checkpoints.record import Record
from rollwise.errors import RollwiseError
from rollwise.records import Group, Metrics, Result
from rollwise.report.folder import METRICS, RunFolder
from rollwise.report.reporter import Reporter, Sets
from rollwise.session.session import Session
from rollwise.trainer.best import BestStep
from rollwise.trainer.callbacks import Callbacks, StepEnd
from rollwise.trainer.schedule import CheckpointSchedule, is_due
from rollwise.utils.event_loop import STOPPING, EventLoop
from rollwise.utils.log import log


class Run:
    """A session together with its run folder."""

    def __init__(
        self,
        session: Session,
        folder: RunFolder,
        reporter: Reporter,
        record: Record,
        callbacks: Callbacks,
    ) -> None:
        self._session, self._config, self._folder = session, session.config, folder
        self._reporter, self._record, self._callbacks = reporter, record, callbacks
        self._schedule = CheckpointSchedule(self._config)
        self._best = BestStep(self._config.checkpoint.best, folder)
        self._started_at = self._saved_step = session.step
        self._stopped = False

    def goes_on(self) -> bool:
        """Return whether a step is left. Raises if a checkpoint or the output cannot be written."""
        if self._stopped or self._session.step >= self._config.steps:
            return False
        self._session.internal.wait_for_checkpoint(block=False)
        self._reporter.check_output()
        return True

    def evaluates(self, step: int) -> bool:
        """Return whether `data.eval` is scored after this step. Step 0 is before training."""
        config = self._config
        is_time = step == 0 or is_due(step, config.eval.every, config.steps)
        return bool(config.data.eval) and is_time

    def lacks_evaluation(self) -> bool:
        """Return whether the last step should have an evaluation, and has none."""
        return self.evaluates(self._session.step) and not self._reporter.has_evaluated()

    def log_missing_evaluation(self, sets: Sets) -> None:
        """Add an evaluation to the line of the last step."""
        metrics = self._reporter.add_evaluation(sets)
        self._best.offer(self._session.step, metrics)

    def log_evaluation(self, sets: Sets) -> Metrics:
        """Show an evaluation, and return its metrics for the line of the step that is ending."""
        return self._reporter.evaluation(self._session.step, sets)

    def check_staleness(self, groups: Sequence[Group]) -> None:
        """Raise if a sample is older than `rollout.max_lag` allows, before it is trained on."""
        done = self._session.step
        samples = [sample for group in groups for sample in group.samples]
        oldest = min((min(sample.versions) for sample in samples if sample.versions), default=done)
        if done - oldest > self._config.rollout.max_lag:
            raise RollwiseError(
                f"step {done + 1} got samples from the weights of step {oldest}: a sync was skipped"
            )

    @contextlib.contextmanager
    def ending_step(
        self, groups: Sequence[Group], metrics: Metrics, seconds: Metrics
    ) -> Iterator[None]:
        """The updates are made, so the step is logged and can be saved, whatever the block does.

        The block may still add to `metrics` and `seconds`.
        """
        step = self._session.step + 1
        divergences = self._session.internal.divergences(groups[0])
        end = StepEnd(step, self._reporter.summary(step, groups), groups, self._session)
        try:
            try:
                yield
            finally:
                end.metrics |= metrics | seconds
            self._callbacks(end)
            self._session.internal.settle_position()  # what they sampled belongs to this step
        finally:
            self._reporter.step(step, groups, end.metrics, divergences)
        self._stopped = end.wants_stop
        is_best = self._best.offer(step, end.metrics)
        if self._schedule.wants_checkpoint(step) or end.wants_checkpoint or is_best:
            self._save_checkpoint()

    def finish(self) -> Result:
        """Save the model, and return what the run leaves."""
        session, folder = self._session, self._folder
        session.internal.wait_for_checkpoint()  # so that a model always has its checkpoint
        adapter = None
        if self._config.lora:
            adapter = session.export(folder.adapter, adapter=True, overwrite=True)
        session.export(folder.model, overwrite=True)
        if self._started_at >= self._config.steps:
            log.info(
                f"Nothing was trained: this run already has its {self._config.steps:,} steps. "
                "Raise steps to go on, or choose another output."
            )
        if self._stopped:
            log.info(f"A callback stopped the run after step {session.step}.")
        best = self._best.announce()
        log.info(f"The trained model is in {folder.model}")
        return Result(folder.path, folder.model, list(folder.read(METRICS)), adapter, best)

    @contextlib.contextmanager
    def saving_on_any_ending(self, loop: EventLoop) -> Iterator[None]:
        """After a signal or a failure, save the steps that were done.

        Half a step could not be resumed, so a signal waits for the step's remaining updates.
        """
        with loop.stopping_on(STOPPING, unless=lambda: self._session.internal.is_mid_step):
            try:
                yield
            except BaseException as ending:
                if not loop.is_giving_up:
                    self._rescue(ending)
                    # A signal may be what closed the output, or what made a callback fail.
                    loop.raise_any_signal()
                raise

    def _rescue(self, ending: BaseException) -> None:
        before = self._saved_step
        if self._session.internal.is_mid_step:
            if self._session.step > before:
                log.warning(
                    f"the steps after step {before} are not saved: "
                    "the weights already hold a part of the next one."
                )
            return
        try:
            self._save_checkpoint()
            self._session.internal.wait_for_checkpoint()
        except Exception as error:  # it must not hide why the run ends
            if isinstance(ending, KeyboardInterrupt | SystemExit):
                raise
            log.warning(f"the last steps are not saved: {error}")
        else:
            if self._saved_step > before:
                log.info(f"Saved step {self._saved_step}.")

    def _save_checkpoint(self) -> None:
        """Save the last whole step. Older checkpoints go once it is written, but not the best."""
        step, session = self._session.step, self._session
        if step <= self._saved_step:
            return
        session.internal.wait_for_checkpoint()
        existing = manifests.existing(self._folder.checkpoints)
        surplus = existing[: max(0, len(existing) + 1 - self._config.checkpoint.keep)]
        then_remove = [path for old, path in surplus if old != self._best.step]
        record = dataclasses.replace(self._record, unlogged=self._reporter.unlogged)
        session.internal.begin_checkpoint(
            self._folder.checkpoints / f"step-{step}", record, then_remove
        )
        self._saved_step = step
