"""The settings of a run."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
import tomli_w
from pydantic import Field, model_validator

from rollwise.config.algorithm import LOSSES, AlgorithmConfig
from rollwise.config.base import Function, NameOrPath, Section, one_or_more, split_words
from rollwise.config.data import DataConfig
from rollwise.config.engine import EngineConfig
from rollwise.config.keys import describe, refuse_unknown_keys
from rollwise.config.learning import ClusterConfig, LoraConfig, OptimConfig, TrainerConfig
from rollwise.config.rewards import GradingConfig, Reward
from rollwise.config.rollout import EpisodeConfig, EvalConfig, RolloutConfig
from rollwise.config.teachers import ReferenceConfig, TeacherConfig
from rollwise.errors import RollwiseError


class CheckpointConfig(Section):
    """When checkpoints are saved, and which are kept."""

    every: int = Field(default=50, ge=1)
    """Steps between checkpoints. The last step always gets one."""
    minutes: float = Field(default=15.0, gt=0)
    """Also save if the next step would end more than this many minutes after the last save."""
    keep: int = Field(default=2, ge=1)
    """The number of recent checkpoints to keep."""
    best: str | None = None
    """Also keep the step at which this metric is highest, or lowest if it starts with a minus."""


class ReportConfig(Section):
    """Which rollouts are logged, and which trackers get the metrics."""

    trackers: Annotated[tuple[Literal["tensorboard", "wandb"], ...], split_words] = ()
    """The experiment trackers that also get the metrics."""
    project: str = "rollwise"
    """The project at Weights & Biases."""
    samples: Literal["some", "all"] = "some"
    """Log one group a step and the first responses of an evaluation, or every rollout."""


class Config(Section):
    """All the settings of a run. Give each table as a dict; a mistake raises `RollwiseError`."""

    model: NameOrPath
    """A transformers model or a peft adapter (folder or hub name), or a checkpoint."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model or a teacher."""
    reward: Reward = ()
    """A built-in reward, file.py:function, or a weighted list. Optional with a teacher."""
    output: Path = Path("runs/default")
    """The run folder."""
    steps: int = Field(default=100, ge=1)
    """The number of steps. Each samples one batch of rollouts and trains on it."""
    epochs: float | None = Field(default=None, gt=0)
    """The number of passes over the prompts, in place of steps."""
    seed: int = Field(default=0, ge=0)
    """The seed of the prompts' order and of sampling."""
    accept_changes: bool = False
    """Resume although the reward, the data or a setting has changed, and record that."""
    max_memory_gib: float | None = Field(default=None, gt=0)
    """A cap on all the device memory that the run uses, in GiB."""
    callbacks: Annotated[tuple[Function, ...], one_or_more] = ()
    """Functions that are called after each step, and can log, save or stop."""
    data: DataConfig = DataConfig()
    rollout: RolloutConfig = RolloutConfig()
    episode: EpisodeConfig = EpisodeConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    lora: LoraConfig | None = None
    optim: OptimConfig = OptimConfig()
    engine: EngineConfig = EngineConfig()
    trainer: TrainerConfig = TrainerConfig()
    cluster: ClusterConfig = ClusterConfig()
    teacher: TeacherConfig | None = None
    teachers: dict[str, TeacherConfig] = Field(default={})
    """Tables like `teacher`, by name, for data.teacher_column to choose among."""
    reference: ReferenceConfig = ReferenceConfig()
    grading: GradingConfig = GradingConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    report: ReportConfig = ReportConfig()

    def __init__(self, **settings: Any) -> None:
        refuse_unknown_keys(type(self), settings)
        try:
            super().__init__(**settings)
        except pydantic.ValidationError as error:
            raise RollwiseError("\n".join(map(describe, error.errors()))) from None

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.epochs and "steps" in self.model_fields_set:
            raise ValueError("give either steps or epochs")
        if self.eval.changed() and not self.data.eval:
            raise ValueError(f"eval.{min(self.eval.changed())} needs data.eval")
        if self.data.eval and not (self.is_rewarded or self.eval.reward):
            raise ValueError("data.eval needs eval.reward, since there is no reward")
        if self.rollout.max_lag and self.engine.sleep:
            raise ValueError("rollout.max_lag needs vLLM to stay awake, and engine.sleep is on")
        if bool(self.teachers) != bool(self.data.teacher_column):
            raise ValueError("teachers and data.teacher_column go together")
        values = [value for name, t in self.teachers.items() for value in t.matches or [name]]
        if len(set(values)) < len(values):
            raise ValueError("two of teachers take the same value of data.teacher_column")
        return self

    @model_validator(mode="after")
    def _keep_teacher_columns_from_student(self) -> Self:
        # Whatever reads rows is given only `data`. A teacher of weight 0 keeps its column too.
        teachers = (self.teacher, *self.teachers.values(), self.reference)
        columns = [teacher.column for teacher in teachers if teacher and teacher.column]
        object.__setattr__(self, "data", self.data.keeping_from_student(columns))
        return self

    def check_for_training(self) -> None:
        """Raise if something is missing that `rollwise train` needs and other commands do not."""
        algorithm, rollout = self.algorithm, self.rollout
        modes = {t.chosen_mode for key, t in self.active_teachers().items() if key != "reference"}
        only_distils = self.episode.agent and modes and not self.reward  # it may return no reward
        is_rewarded = self.is_rewarded and not only_distils
        compares = is_rewarded and (algorithm.needs_groups or algorithm.resample)
        faults = {
            "data.train is required": not self.data.train,
            "reward is required, unless there is a teacher": not (self.is_rewarded or modes),
            'a teacher with mode = "scores" adds nothing to the loss: '
            "give a reward, or an algorithm.loss of your own that takes teacher_logprobs": (
                "scores" in modes and algorithm.loss in LOSSES and not self.is_rewarded
            ),
            "a reward needs rollout.samples of 2 or more, to compare them, "
            'or algorithm.advantage = "batch"': compares and rollout.samples < 2,
            "algorithm.resample needs a reward": algorithm.resample and not self.is_rewarded,
            "algorithm.minibatches is more than rollout.prompts": (
                algorithm.minibatches > rollout.prompts
            ),
        }
        if fault := next(filter(faults.get, faults), None):
            raise RollwiseError(fault)
        try:
            tomli_w.dumps(self.resolved())
        except (TypeError, ValueError) as error:
            raise RollwiseError(
                f"a reward's args and data.template_args must be plain data, with no None: {error}"
            ) from None

    @property
    def is_rewarded(self) -> bool:
        """Whether samples get a reward, from a reward function, an environment or an agent."""
        return bool(self.reward or self.episode.environment or self.episode.agent)

    @property
    def uses_ray(self) -> bool:
        """Whether the workers run as Ray actors, and not in this process."""
        return self.trainer.ranks > 1 or self.cluster.address is not None

    def active_teachers(self) -> dict[str, TeacherConfig]:
        """Return the teachers and the reference that have a weight, by their key in the config."""
        named = {f"teachers.{name}": teacher for name, teacher in self.teachers.items()}
        source = {} if self.reference.url else {"model": self.reference.model or self.model}
        every = {
            "teacher": self.teacher,
            **named,
            "reference": self.reference.model_copy(update=source),
        }
        return {key: teacher for key, teacher in every.items() if teacher and teacher.weight}

    def resolved(self) -> dict[str, Any]:
        """Return the settings for config.toml as plain data, without unset and one-time ones."""
        unused = {"accept_changes", "steps"} if self.epochs else {"accept_changes"}
        return self.model_dump(mode="json", exclude_none=True, exclude=unused)
