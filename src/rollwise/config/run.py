"""The settings of a run."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, model_validator

from rollwise.config.base import NameOrPath, Section
from rollwise.config.data import DataConfig
from rollwise.config.engine import EngineConfig
from rollwise.config.keys import describe, refuse_unknown_keys
from rollwise.config.rewards import GradingConfig, Reward
from rollwise.config.teachers import ReferenceConfig, TeacherConfig
from rollwise.errors import RollwiseError

Beta = Annotated[float, Field(ge=0, lt=1)]


class RolloutConfig(Section):
    prompts: int = Field(default=32, ge=1)
    """Prompts per step."""
    samples: int = Field(default=8, ge=1)
    """Responses per prompt."""
    max_tokens: int = Field(default=1024, ge=1)
    """Longest response."""
    temperature: float = Field(default=1.0, gt=0)
    """Sampling temperature."""
    top_k: int = Field(default=0, ge=0)
    """Sample among the k likeliest tokens; 0 means all."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample among the likeliest tokens that hold this much probability."""
    max_lag: int = Field(default=0, ge=0)
    """Steps that sampling may run ahead of training; 0 is strictly on-policy."""

    @property
    def prompts_in_flight(self) -> int:
        return self.prompts * (1 + self.max_lag)


class OptimConfig(Section):
    lr: float = Field(default=1e-6, ge=0)
    """AdamW's learning rate."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate decays towards 0 over the run."""
    warmup_steps: int = Field(default=0, ge=0)
    """Steps over which the rate first rises."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's decay rates."""
    weight_decay: float = Field(default=0.0, ge=0)
    """AdamW's weight decay."""
    max_grad_norm: float = Field(default=1.0, gt=0)
    """Gradients are clipped to this norm."""


class TrainerConfig(Section):
    ranks: int = Field(default=1, ge=1, le=1)
    """Learner processes. Only 1 is supported."""
    device: Literal["auto", "cpu", "cuda", "npu"] = "auto"
    """Where the run computes."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Compute precision: by default bfloat16 on accelerators and float32 on a CPU."""
    fast_path: bool = True
    """Pack samples and share prompts, if the model fits that."""
    compile: bool = True
    """Compile the layers, on CUDA."""
    micro_batch_tokens: int | None = Field(default=None, ge=1)
    """Tokens per backward pass. Worked out from free memory if unset."""
    activation_checkpointing: bool | None = None
    """Recompute activations in the backward pass. If unset, only when memory needs it."""
    max_logprob_gap: float | None = Field(default=None, gt=0)
    """Stop when logprob_gap passes this. Worked out from the precision if unset."""


class EvalConfig(Section):
    every: int = Field(default=0, ge=0)
    """Steps between evaluations; 0 means only before and after training."""
    reward: Reward | None = None
    """Scores the held-out responses. By default the reward."""


class CheckpointConfig(Section):
    every: int = Field(default=50, ge=1)
    """Steps between checkpoints. The last step always gets one."""
    keep: int = Field(default=2, ge=1)
    """Checkpoints to keep."""


class Config(Section):
    model: NameOrPath
    """Hub name or folder of a causal language model."""
    reward: Reward | None = None
    """A built-in (math), file.py:function or module:function. Optional with a teacher."""
    output: Path = Path("runs/default")
    """The run folder."""
    steps: int = Field(default=100, ge=1)
    """Optimizer steps."""
    seed: int = Field(default=0, ge=0)
    """Decides the order of prompts and the samples."""
    max_memory_gib: float | None = Field(default=None, gt=0)
    """Cap on all the device memory that the run uses."""
    data: DataConfig
    rollout: RolloutConfig = RolloutConfig()
    optim: OptimConfig = OptimConfig()
    engine: EngineConfig = EngineConfig()
    trainer: TrainerConfig = TrainerConfig()
    teacher: TeacherConfig | None = None
    teachers: dict[str, TeacherConfig] = Field(default={})
    """Tables like `teacher`, by name, for data.teacher_column to choose among."""
    reference: ReferenceConfig = ReferenceConfig()
    grading: GradingConfig = GradingConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()

    def __init__(self, **settings: Any) -> None:
        refuse_unknown_keys(type(self), settings)
        try:
            super().__init__(**settings)
        except pydantic.ValidationError as error:
            raise RollwiseError("\n".join(map(describe, error.errors()))) from None

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        taught = any(
            teacher.weight for teacher in (self.teacher, *self.teachers.values()) if teacher
        )
        if self.reward is None and not taught:
            raise ValueError("reward is required, unless there is a teacher")
        if self.reward is not None and self.rollout.samples < 2:
            raise ValueError("a reward needs rollout.samples of 2 or more, to compare them")
        if (self.eval.every or self.eval.reward) and not self.data.eval:
            raise ValueError(f"eval.{min(self.eval.changed())} needs data.eval")
        if self.data.eval and self.reward is None and self.eval.reward is None:
            raise ValueError("data.eval needs eval.reward, since there is no reward")
        if self.rollout.max_lag and self.engine.sleep:
            raise ValueError("rollout.max_lag needs vLLM to stay awake, and engine.sleep is on")
        if bool(self.teachers) != bool(self.data.teacher_column):
            raise ValueError("teachers and data.teacher_column go together")
        values = [value for name, t in self.teachers.items() for value in t.matches or [name]]
        if len(set(values)) < len(values):
            raise ValueError("two of teachers take the same value of data.teacher_column")
        return self

    def guides(self) -> dict[str, TeacherConfig]:
        """The teachers and the reference that have a weight, by their key in the config."""
        named = {f"teachers.{name}": teacher for name, teacher in self.teachers.items()}
        source = {} if self.reference.url else {"model": self.reference.model or self.model}
        every = {
            "teacher": self.teacher,
            **named,
            "reference": self.reference.model_copy(update=source),
        }
        return {key: guide for key, guide in every.items() if guide and guide.weight}

    def resolved(self) -> dict[str, Any]:
        """Every setting that has a value, as plain data."""
        return self.model_dump(mode="json", exclude_none=True)
