"""The engine's settings, and what may be passed through to vLLM."""

import itertools
import math
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from rollwise.config.base import Section, Url, Words, refuse_secret, split_words

PARALLEL_FLAGS = ("--data-parallel-size", "-dp", "--pipeline-parallel-size", "-pp")
RESERVED_FLAGS = {
    **dict.fromkeys(["--tensor-parallel-size", "-tp"], "set tp"),
    **dict.fromkeys(
        ["--host", "--port", "--uds", "--api-key"], "the server is on a private socket"
    ),
    **dict.fromkeys(["--logprobs-mode", "--worker-extension-cls"], "Rollwise sets it"),
    "--gpu-memory-utilization": "set memory",
    "--dtype": "set trainer.dtype",
    "--trust-remote-code": "set trust_remote_code",
}


def passed_parallelism(args: tuple[str, ...]) -> int:
    """Return the factor by which vLLM's parallelism flags in `args` multiply its devices."""
    pairs = itertools.pairwise(part for word in args for part in word.split("=", 1))
    return math.prod(int(size) for flag, size in pairs if _flag(flag) in PARALLEL_FLAGS)


def _flag(word: str) -> str:
    return word.split("=")[0].replace("_", "-")


def _check_args(args: tuple[str, ...]) -> tuple[str, ...]:
    for flag in map(_flag, args):
        if flag in RESERVED_FLAGS:
            raise ValueError(f"cannot hold {flag}: {RESERVED_FLAGS[flag]}")
    passed_parallelism(args)  # raises if a size is not a number
    return args


def _refuse_secrets(words: tuple[str, ...]) -> tuple[str, ...]:
    for word in words:
        refuse_secret(word.split("=")[0])
    return words


Command = Annotated[Words, AfterValidator(_refuse_secrets)]
VllmArgs = Annotated[Words, AfterValidator(_check_args), AfterValidator(_refuse_secrets)]


class EngineConfig(Section):
    """The inference engine, and how vLLM is launched or attached to."""

    kind: Literal["embedded", "vllm"] = "embedded"
    """The inference engine that generates the rollouts."""
    memory: float | None = Field(default=None, gt=0, lt=1)
    """The engine's share of a device's memory. By default it is chosen automatically."""
    tp: int = Field(default=1, ge=1)
    """The number of devices for each vLLM server (tensor parallelism)."""
    dp: int = Field(default=1, ge=1)
    """The number of independent vLLM servers (data parallelism)."""
    command: Command = Field(default=("vllm", "serve"), min_length=1)
    """The command that starts vLLM, which may be in a Python environment of its own."""
    args: VllmArgs = ()
    """Further arguments for vLLM."""
    url: Annotated[tuple[Url, ...], split_words] = ()
    """The URLs of running vLLM servers to attach to, in place of launching any."""
    sleep: bool | None = None
    """Whether a colocated vLLM sleeps while the learner trains. By default only when needed."""
    sync: Literal["auto", "broadcast", "folder"] = "auto"
    """The weight sync's transport. auto uses IPC to a colocated vLLM, and broadcast to others."""
    sync_folder: Path | None = None
    """The folder for a weight sync through files. By default the run folder."""
    timeout: float = Field(default=1800.0, gt=0)
    """Seconds that vLLM may go without progress."""
    restarts: int = Field(default=3, ge=0)
    """How often a run may restart a launched server that dies or stops answering."""
    start_timeout: float = Field(default=1800.0, gt=0)
    """Seconds that vLLM has to start."""

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        changed = self.changed()
        if self.kind == "embedded" and (unused := changed - {"memory"}):
            raise ValueError(f'{min(unused)} needs kind = "vllm"')
        if self.url and (unused := changed & {"memory", "tp", "dp", "command", "args", "sleep"}):
            raise ValueError(f"{min(unused)} is for launching vLLM, and url is set")
        if len(set(self.url)) < len(self.url):
            raise ValueError("url names a server twice")
        return self
