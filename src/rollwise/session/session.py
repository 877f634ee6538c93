"""`rollwise.Session`: a model in training, for a loop of your own."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Coroutine, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from rollwise.algorithms.advantages import Estimator
from rollwise.algorithms.schedules import learning_rate
from rollwise.checkpoints import manifests
from rollwise.checkpoints.reading import Checkpoint, open_checkpoint
from rollwise.checkpoints.record import Record, settings_of
from rollwise.config import Config
from rollwise.config.algorithm import LOSSES
from rollwise.distributed.worker import Worker
from rollwise.errors import RollwiseError
from rollwise.learner.batch import Batch
from rollwise.learner.totals import Totals
from rollwise.records import Group, Metrics
from rollwise.report import summaries
from rollwise.session import checks
from rollwise.session.runtime import LearnerPass, Runtime
from rollwise.session.sampler import Position, Sampler
from rollwise.session.setup import Setup
from rollwise.session.step import Step
from rollwise.utils import garbage
from rollwise.utils.event_loop import STOPPING
from rollwise.utils.files import make_way
from rollwise.utils.log import log, progress

T = TypeVar("T")
StrPath = str | os.PathLike[str]
Row = Mapping[str, Any]
MAX_BAD_STEPS = 3


class Session:
    """A learner with its engine, rewards and teachers, ready to be driven step by step.

        with rollwise.Session(config) as session:
            for rows in batches:
                groups = session.sample(rows)
                session.score(groups)
                session.forward_backward(groups)
                metrics = session.optim_step()
            session.export("my-model")

    In a notebook, construct it in one cell and call `close` in another.
    """

    _position: Position
    _in_gradient: list[Group]

    def __init__(
        self, config: Config | Setup, checkpoint: Checkpoint | None = None, *, trains: bool = True
    ) -> None:
        """Load the model and start the engine. `config` needs no `data.train` and no `reward`.

        The other arguments, and a `Setup` in place of `config`, are for Rollwise's own commands.
        """
        if not isinstance(config, Config | Setup):
            raise RollwiseError(f"Session takes a rollwise.Config, not a {type(config).__name__}")
        with contextlib.ExitStack() as stack:
            if isinstance(config, Config):
                stack.enter_context(garbage.collected())
                config = stack.enter_context(Setup(config, any_rows=True))
            setup = config
            self.config, self.tokenizer = setup.config, setup.files.tokenizer
            self._files, self._loop = setup.files, setup.loop
            self._estimator = Estimator(self.config)
            self._warned_of_advantages = False

            parts = contextlib.AsyncExitStack()
            stack.callback(self._close_parts, parts)
            # A server that we attach to must get its true weights back, whatever stops the start.
            with self._loop.stopping_on(STOPPING if self.config.engine.url else ()):
                runtime = self._loop.run(Runtime.start(setup, checkpoint, trains, parts))
            self._parts: tuple[Runtime, Sampler] | None = runtime, Sampler(setup, runtime)
            parts.push_async_callback(self._sampler.cancel_batches)
            self._begin_at(checkpoint)
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: Any) -> None:
        self._stack.__exit__(*failure)

    def close(self) -> None:
        """Stop all processes that the session started, and free its memory."""
        self._stack.close()

    @property
    def step(self) -> int:
        """The number of steps taken. A step ends when the engine is given its new weights."""
        return self._step.version

    @property
    def internal(self) -> "Internal":
        """What only Rollwise's own commands need. It is not public, and may change at any time."""
        return Internal(self)

    def sample(self, rows: Iterable[Row] | None = None, **rollout: Any) -> list[Group]:
        """Return a group of responses for each row. Rows are as in a data file.

        Keywords override `config.rollout`: `samples`, `max_tokens`, `temperature`, `top_k`, `top_p`
        and `stop`. With no rows, it takes the next batch of `data.train`, as `rollwise train` does.
        """
        self._end_step()
        groups, self._position = self._run(
            self._sampler.sample(rows, rollout, self._position, self.step)
        )
        return groups

    def demonstrations(
        self, rows: Iterable[Row], responses: Iterable[str | Sequence[str]]
    ) -> list[Group]:
        """Return groups whose samples are given text: a response, or several, for each row.

        Each has the advantage 1, so that `forward_backward` on them is supervised fine-tuning.
        """
        return self._sampler.demonstrations(rows, responses)

    def score(self, groups: Sequence[Group]) -> None:
        """Run the config's rewards and remote teachers. With rewards, also set the advantages.

        A sample that has been scored before keeps its reward.
        """
        groups = checks.listed(groups)
        self._run(self._sampler.rollouts.score(groups, self.step))
        if self.config.is_rewarded:
            self.compute_advantages(groups)

    def compute_advantages(self, groups: Sequence[Group]) -> None:
        """Set each `sample.advantage` from the samples' rewards, as `config.algorithm` says."""
        groups = checks.listed(groups)
        checks.settle_rewards(groups)
        self._estimator(groups)

    def compute_old_logprobs(self, groups: Sequence[Group]) -> None:
        """Keep the present log-probabilities of groups that a later update of this step will use.

        They are what PPO's ratio divides by. `forward_backward` keeps those of a step's first
        update by itself.
        """
        if self.internal.is_mid_step:
            raise RollwiseError("compute_old_logprobs must come before the step's first update")
        groups = self._trainable(groups)
        results = self._run_pass(Worker.logprobs, self._step.batches_to_score(groups))
        self._step.record_old_logprobs(results)

    def forward_backward(self, groups: Sequence[Group]) -> Metrics:
        """Add the gradient of these groups, and return the step's metrics so far.

        Several calls equal one on all their groups. If a call fails, the gradient is cleared.
        """
        step = self._step
        try:
            groups = self._trainable(groups)
            self._warn_if_no_advantages(groups)
            self._run(self._sampler.ask_teachers(groups))
            results = self._run_pass(Worker.forward_backward, step.batches_to_train(groups))
            self._check_gap(step.record(groups, results))
        except BaseException:
            self.zero_grad()
            raise
        self._in_gradient += groups
        return step.metrics()

    def zero_grad(self) -> None:
        """Discard the gradient of the calls of `forward_backward` since the last update."""
        self._step.drop_gradient()
        self._in_gradient = []

    def optim_step(self, lr: float | None = None, *, sync: bool = True) -> Metrics:
        """Update the weights, give them to the engine, and return the step's metrics.

        `lr` is by default that of `config.optim`'s schedule. For several updates in one step, pass
        `sync=False`, and call `sync_weights` after the last. With `sync`, the metrics also
        have `step`, and figures of the step's samples such as `reward` and `response_tokens`.
        """
        step, runtime = self._step, self.internal.runtime
        if not step.has_gradient:
            raise RollwiseError("optim_step has no gradient to apply; call forward_backward first")
        if lr is None:
            lr = learning_rate(self.config.optim, self.step + 1, self.config.steps)
        if not 0 <= lr < math.inf:
            raise RollwiseError(f"lr must be a finite number, 0 or more, and is {lr}")

        async def update() -> None:
            norm = await runtime.optim_step(lr)
            self._check_norm(norm)
            step.record_update(norm)
            self._trained += self._in_gradient
            self._in_gradient = []
            if not math.isfinite(norm):
                number = self.step + 1
                log.warning(f"an update of step {number} was skipped: its gradient is not finite.")

        self._loop.finish(update())
        metrics = step.metrics() | {"lr": lr, "lag": step.lag}
        if sync:
            metrics = {"step": self.step + 1} | _summary(self._trained) | metrics
            self.sync_weights()
        return metrics

    def sync_weights(self) -> None:
        """End the step, and give the engine the learner's weights if it lacks them."""
        self._end_step()
        self._run(self.internal.runtime.engines_turn(self.step))

    def sample_held_out(self) -> dict[str, list[Group]]:
        """Return scored groups for each set of `data.eval`, by its name."""
        if not self.config.data.eval:
            raise RollwiseError("data.eval is required")
        self.sync_weights()
        return self._run(self._sampler.rollouts.held_out(self.step))

    def evaluate(self) -> Metrics:
        """Score the present weights on `data.eval`, and return the `eval/` metrics."""
        metrics, _ = summaries.of_evaluation(self.sample_held_out(), self.config.eval.pass_reward)
        return metrics

    def export(self, folder: StrPath, *, adapter: bool = False, overwrite: bool = False) -> Path:
        """Write a model that transformers and vLLM load, or with `adapter` only the LoRA adapter.

        A model that is in `folder` already is renamed to `folder.old-N`, unless `overwrite` is set.
        """
        workers = self.internal.runtime.workers
        if adapter and not self.config.lora:
            raise RollwiseError("there is no adapter to export, since lora is not set")
        target = Path(folder).resolve()
        self._make_way(target, ("config.json", "adapter_config.json"), overwrite)
        method = Worker.export_adapter if adapter else Worker.export_model
        with progress("Saving the model"):
            self._loop.finish(workers.all(method, target))
        return Path(folder)

    def save_checkpoint(self, folder: StrPath, *, overwrite: bool = False) -> Path:
        """Write all that `load_checkpoint` needs to go on from this step.

        A checkpoint that is there already is renamed to `folder.old-N`, unless `overwrite` is set.
        """
        self._open_parts()
        self._end_step()
        target = Path(folder).resolve()
        self._make_way(target, (manifests.MANIFEST,), overwrite)
        origin = self._files.origin()
        record = Record(settings_of(self.config), {}, {}, complete=False, origin=origin)
        self.internal.begin_checkpoint(target, record)
        self.internal.wait_for_checkpoint()
        return Path(folder)

    def load_checkpoint(self, folder: StrPath) -> None:
        """Go on from a checkpoint: its weights, its optimizer state, its step and its seeds."""
        runtime, sampler = self._open_parts()
        checkpoint = open_checkpoint(Path(folder).absolute())
        checkpoint.run.require_same_state(settings_of(self.config), str(folder))

        async def load() -> None:
            await sampler.cancel_batches()
            await runtime.load_checkpoint(checkpoint)
            self._begin_at(checkpoint)

        self._loop.finish(load())
        self.sync_weights()

    @property
    def _sampler(self) -> Sampler:
        return self._open_parts()[1]

    def _open_parts(self) -> tuple[Runtime, Sampler]:
        if self._parts is None:
            raise RollwiseError("this session is closed")
        return self._parts

    def _close_parts(self, parts: contextlib.AsyncExitStack) -> None:
        self._parts = None  # the caller may keep the session, but must get its memory back
        self._loop.finish(parts.aclose())

    def _begin_at(self, checkpoint: Checkpoint | None) -> None:
        version = checkpoint.step if checkpoint else 0
        stored = checkpoint.position if checkpoint else {}
        # Format 1 stored no position: every step had taken one batch.
        self._position = Position(**stored or {"data": version * self.config.rollout.prompts})
        self._bad_steps = checkpoint.bad_steps if checkpoint else 0  # in a row
        self._begin_step(version)

    def _begin_step(self, version: int) -> None:
        config = self.config
        self._step = Step(
            config.algorithm, config.rollout.max_tokens, config.trainer.ranks, version
        )
        self._position_after_step = self._position
        self._in_gradient = []
        self._trained: list[Group] = []  # in this step's updates

    def _end_step(self) -> None:
        if not self.internal.is_mid_step:
            return
        if self._step.has_gradient:
            raise RollwiseError(
                "a step cannot end while the gradient of a further update waits; "
                "call optim_step or zero_grad first"
            )
        is_bad = not all(map(math.isfinite, self._step.norms))
        self._bad_steps = self._bad_steps + 1 if is_bad else 0
        self._begin_step(self.step + 1)

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        return self._loop.run(work)

    def _run_pass(self, method: LearnerPass, batches: Sequence[Batch]) -> list[Totals]:
        runtime = self.internal.runtime
        with progress("Training"):
            return self._loop.run(runtime.run_pass(method, batches), runtime.abandon_pass)

    def _trainable(self, groups: Sequence[Group]) -> list[Group]:
        groups = checks.listed(groups)
        if not groups:
            raise RollwiseError("the list of groups is empty, so there is nothing to train on")
        checks.check_tokens(groups, self._files.config.vocab_size, self._files.context_length)
        checks.settle_rewards(groups)
        return groups

    def _warn_if_no_advantages(self, groups: Sequence[Group]) -> None:
        needs_them = self.config.algorithm.loss in LOSSES  # a user's own loss may not
        if needs_them and not self._warned_of_advantages and checks.lack_advantages(groups):
            self._warned_of_advantages = True
            log.warning(
                "these samples' advantages were never set, so they teach nothing. Before "
                "forward_backward, call score with a reward in the config, or set sample.reward "
                "and call compute_advantages, or set sample.advantage."
            )

    def _make_way(self, target: Path, telltales: Sequence[str], overwrite: bool) -> None:
        # Exports copy from the starting model's folder, and checkpoints refer to it.
        if not overwrite and Path(self.config.model).resolve().is_relative_to(target):
            raise RollwiseError(
                f"{target} holds the model that this session started from; choose a new folder"
            )
        if moved := make_way(target, telltales, overwrite):
            log.info(f"What was in {target} is now in {moved}.")

    def _check_gap(self, totals: Totals) -> None:
        gap, limit = totals.metrics().get("logprob_gap"), self.internal.runtime.max_logprob_gap
        if gap is not None and not gap <= limit:
            dtype = self.internal.runtime.accelerator.dtype_name
            raise RollwiseError(
                f"stopped before the update of step {self.step + 1}: sampler and trainer disagree. "
                f"Their log-probabilities differ by {gap:.3g} per token, and rounding in "
                f"{dtype} stays well below {limit:g}. So they hold "
                "different weights or compute different models, and training would follow a wrong "
                "gradient. Try trainer.fast_path = false; if this model is known to be that "
                "noisy, raise trainer.max_logprob_gap"
            )

    def _check_norm(self, norm: float) -> None:
        if not math.isfinite(norm) and self._bad_steps + 1 >= MAX_BAD_STEPS:
            self.zero_grad()
            raise RollwiseError(
                f"the gradient was not finite for {MAX_BAD_STEPS} steps in a row, up to step "
                f"{self.step + 1}; those updates were skipped. Try a lower optim.lr, or "
                "trainer.dtype = float32"
            )


class Internal:
    """The part of a session that is for Rollwise's own commands."""

    def __init__(self, session: Session) -> None:
        self._session = session

    @property
    def runtime(self) -> Runtime:
        """The workers, the engine and the teachers."""
        return self._session._open_parts()[0]

    @property
    def is_mid_step(self) -> bool:
        """Whether the learner has made an update that the engine has not been given."""
        return bool(self._session._step.norms)

    def divergences(self, group: Group) -> list[list[float]]:
        """Return each token's divergence from its teacher, for a group of the step under way."""
        return self._session._step.divergences(group)

    def settle_position(self) -> None:
        """Count what was sampled since the last step ended as part of it, for its checkpoint."""
        self._session._position_after_step = self._session._position

    def begin_checkpoint(
        self, folder: Path, record: Record, then_remove: Sequence[Path] = ()
    ) -> None:
        """Copy the state of the last whole step to the host, and write it in the background."""
        assert not self.is_mid_step
        manifest = {
            "format": manifests.FORMAT,
            "step": self._session.step,
            "run": dataclasses.asdict(record),
            "bad_steps": self._session._bad_steps,
            "position": dataclasses.asdict(self._session._position_after_step),
            "dtype": self.runtime.accelerator.dtype_name,
        }
        self.wait_for_checkpoint()  # so that all ranks begin this one, or none
        older = [path.absolute() for path in then_remove]
        workers = self.runtime.workers
        self._session._loop.finish(
            workers.all(Worker.save_checkpoint, folder.absolute(), manifest, older)
        )

    def wait_for_checkpoint(self, block: bool = True) -> None:
        """Raise if the last `begin_checkpoint` has failed. With `block`, wait for it first."""
        self._session._loop.finish(self.runtime.workers.all(Worker.wait_for_checkpoint, block))


def _summary(groups: Sequence[Group]) -> Metrics:
    """Return the figures of these groups' samples. One that was trained on twice counts once."""
    singles = {id(s): group.with_samples([s]) for group in groups for s in group.samples}
    return summaries.of_groups(list(singles.values())) if singles else {}
