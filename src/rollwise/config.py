"""The settings of a run, validated the same way from TOML, flags and Python."""

import difflib
import itertools
import math
import shlex
import tomllib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

import pydantic
from pydantic import BeforeValidator, Field, field_serializer, model_validator
from pydantic.fields import FieldInfo

from rollwise.errors import RollwiseError

Beta = Annotated[float, Field(ge=0, lt=1)]
NameOrPath = Annotated[
    str, BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value)
]
Words = Annotated[
    tuple[str, ...],
    BeforeValidator(lambda value: shlex.split(value) if isinstance(value, str) else value),
]

PARALLEL_FLAGS = ("--data-parallel-size", "-dp", "--pipeline-parallel-size", "-pp")
RESERVED_FLAGS = {
    **dict.fromkeys(["--tensor-parallel-size", "-tp"], "set engine.tp"),
    **dict.fromkeys(
        ["--host", "--port", "--uds", "--api-key"], "the server is on a private socket"
    ),
    **dict.fromkeys(["--logprobs-mode", "--worker-extension-cls"], "Rollwise sets it"),
    "--gpu-memory-utilization": "set engine.memory",
    "--dtype": "set trainer.dtype",
}


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class DataConfig(Section):
    train: Path
    """JSONL file of prompts to train on."""
    eval: Path | None = None
    """JSONL file of held-out prompts."""
    max_prompt_tokens: int = Field(default=1024, ge=1)
    """Longer prompts are dropped and counted."""
    system: str | None = None
    """System message, for prompts that have none."""
    chat: bool = True
    """Send a text prompt as a user message, if the model has a chat template."""
    template_args: dict[str, Any] = {}
    """Variables for the chat template, such as enable_thinking."""


class RolloutConfig(Section):
    prompts: int = Field(default=32, ge=1)
    """Prompts per step."""
    samples: int = Field(default=8, ge=2)
    """Responses per prompt."""
    max_tokens: int = Field(default=1024, ge=1)
    """Longest response."""
    temperature: float = Field(default=1.0, gt=0)
    """Sampling temperature."""
    top_k: int = Field(default=0, ge=0)
    """Sample among the k likeliest tokens; 0 means all."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample among the likeliest tokens that hold this much probability."""
    max_lag: int = Field(default=0, ge=0, le=0)
    """Steps that sampling may run ahead of training. Only 0 is supported."""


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


class EngineConfig(Section):
    kind: Literal["embedded", "vllm"] = "embedded"
    """What generates the rollouts."""
    memory: float | None = Field(default=None, gt=0, lt=1)
    """Share of a device's memory for the engine. Worked out if unset."""
    tp: int = Field(default=1, ge=1)
    """Devices per vLLM server (tensor parallelism)."""
    dp: int = Field(default=1, ge=1)
    """Independent vLLM servers."""
    command: Words = Field(default=("vllm", "serve"), min_length=1)
    """Replaces `vllm serve`, so that vLLM can live in an environment of its own."""
    args: Words = ()
    """Further arguments for vLLM."""
    url: Words = ()
    """Running vLLM servers to use, in place of launching any."""
    sleep: bool | None = None
    """Whether vLLM and the learner take turns on a shared device. If unset, only when needed."""
    sync: Literal["auto", "broadcast", "folder"] = "auto"
    """How weights reach vLLM. auto uses IPC on a shared device and broadcasts to the others."""
    sync_folder: Path | None = None
    """Where weights go when they travel as files. By default the run folder."""
    timeout: float = Field(default=1800.0, gt=0)
    """Seconds that vLLM has to answer a request."""
    start_timeout: float = Field(default=1800.0, gt=0)
    """Seconds that vLLM has to start."""

    def passed_parallelism(self) -> int:
        """By how much `args` multiply a server's devices."""
        words = [part for word in self.args for part in word.split("=", 1)]
        pairs = itertools.pairwise(words)
        return math.prod(int(size) for flag, size in pairs if _flag(flag) in PARALLEL_FLAGS)

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        fields = type(self).model_fields
        changed = {name for name, field in fields.items() if getattr(self, name) != field.default}
        if self.kind == "embedded" and (unused := changed - {"memory"}):
            raise ValueError(f'engine.{min(unused)} needs engine.kind = "vllm"')
        if self.url and (unused := changed & {"memory", "tp", "dp", "command", "args", "sleep"}):
            raise ValueError(f"engine.{min(unused)} is for launching vLLM, and engine.url is set")
        for url in map(urlsplit, self.url):
            if url.scheme not in ("http", "https") or not url.hostname or "@" in url.netloc:
                raise ValueError("engine.url must be http://HOST:PORT; a key goes in VLLM_API_KEY")
        if len(set(self.url)) < len(self.url):
            raise ValueError("engine.url names a server twice")
        for flag in map(_flag, self.args):
            if flag in RESERVED_FLAGS:
                raise ValueError(f"engine.args cannot hold {flag}: {RESERVED_FLAGS[flag]}")
        self.passed_parallelism()  # raises if a size is not a number
        return self


def _flag(word: str) -> str:
    return word.split("=")[0].replace("_", "-")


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


class GradingConfig(Section):
    workers: int | None = Field(default=None, ge=0)
    """Reward processes; 0 calls the reward in this process. By default half the cores, up to 8."""
    timeout: float = Field(default=60.0, gt=0)
    """Seconds after which a reward call is killed and its samples are left unscored."""


class EvalConfig(Section):
    every: int = Field(default=0, ge=0)
    """Steps between evaluations; 0 means only before and after training."""


class CheckpointConfig(Section):
    every: int = Field(default=50, ge=1)
    """Steps between checkpoints. The last step always gets one."""
    keep: int = Field(default=2, ge=1)
    """Checkpoints to keep."""


class Config(Section):
    model: NameOrPath
    """Hub name or folder of a causal language model."""
    reward: str | Callable[..., Any]
    """A built-in (math), file.py:function or module:function."""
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
    grading: GradingConfig = GradingConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()

    def __init__(self, **settings: Any) -> None:
        _refuse_unknown_keys(settings)
        try:
            super().__init__(**settings)
        except pydantic.ValidationError as error:
            raise RollwiseError("\n".join(map(_describe, error.errors()))) from None

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.eval.every and not self.data.eval:
            raise ValueError("eval.every needs data.eval")
        return self

    @field_serializer("reward", when_used="json")
    def _name_reward(self, reward: str | Callable[..., Any]) -> str:
        if isinstance(reward, str):
            return reward
        named = reward if hasattr(reward, "__qualname__") else type(reward)
        return f"{named.__module__}:{named.__qualname__}"

    def resolved(self) -> dict[str, Any]:
        """Every setting that has a value, as plain data."""
        return self.model_dump(mode="json", exclude_none=True)


def settings(section: type[Section] = Config, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every setting, under its dotted key."""
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from settings(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested tables as dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        if isinstance(value, Mapping) and value:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def from_dotted(flat: Mapping[str, Any]) -> Config:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *tables, name = key.split(".")
        table = nested
        for part in tables:
            table = table.setdefault(part, {})
            if not isinstance(table, dict):
                raise RollwiseError(f"{key}: {part} is given both as a value and as a table")
        table[name] = value
    return Config(**nested)


def read_toml(path: Path) -> dict[str, Any]:
    """The file's settings, under dotted keys."""
    try:
        return flatten(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError) as error:
        raise RollwiseError(f"cannot read the config {path}: {error}") from None


def _refuse_unknown_keys(given: Mapping[str, Any]) -> None:
    known = [key for key, _ in settings()]
    for key in flatten(given):
        if any(f"{key}.".startswith(f"{name}.") or name.startswith(f"{key}.") for name in known):
            continue
        misplaced = [name for name in known if name.split(".")[-1] == key.split(".")[-1].lower()]
        nearest = difflib.get_close_matches(key.lower(), misplaced or known, n=1, cutoff=0)[0]
        raise RollwiseError(f"unknown setting {key!r}; did you mean {nearest!r}?")


def _describe(error: Mapping[str, Any]) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "missing":
        return f"{'data.train' if key == 'data' else key} is required"
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    return f"{key}: {error['msg']} (got {error['input']!r})"
