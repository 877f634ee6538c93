"""The command and the environment that start a vLLM server."""

import math
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollwise.config import Config, TeacherConfig
from rollwise.device.accelerator import Accelerator
from rollwise.errors import RollwiseError
from rollwise.model.loading import ModelFiles

STANDALONE = Path(__file__).with_name("standalone")
EXTENSION = "rollwise_worker.Extension"
SLEEP_FLAG = "--enable-sleep-mode"
MIN_SEQUENCES, MAX_SEQUENCES = 64, 1024  # the bounds of vLLM's batch size
TEACHER_BATCH_TOKENS = 4096  # small, since vLLM reserves no memory for the logits of prompts


@dataclass(frozen=True)
class Launch:
    """The command line of a server, and the environment variables that it needs."""

    command: list[str]
    environment: dict[str, str]  # added to the environment of the node that runs it


@dataclass(frozen=True)
class MemoryShare:
    """How much device memory vLLM gets, and whether it uses sleep mode."""

    fraction: float | None  # --gpu-memory-utilization; None leaves vLLM's default
    sleeps: bool


def check_launchable(section: str, command: tuple[str, ...], tp: int, model_config: Any) -> None:
    """Raise if `command` is not installed, or if `tp` does not divide the attention heads.

    The engine cannot be launched on quantized files either, though a teacher can.
    `section` is the config's section that the error tells the user to change.
    """
    if not shutil.which(command[0]):
        raise RollwiseError(
            f"cannot find {command[0]!r}. Install vLLM, or point {section}.command at one "
            "in another environment"
        )
    if section == "engine" and getattr(model_config, "quantization_config", None):
        raise RollwiseError(
            "this model's files are quantized, so a vLLM that is launched on them could not take "
            "the trained weights. Write a dequantized copy with `rollwise export MODEL --output "
            "FOLDER`, and train that"
        )
    heads = getattr(model_config, "num_attention_heads", None) or tp
    kv_heads = getattr(model_config, "num_key_value_heads", None) or heads
    if heads % tp or (kv_heads % tp and tp % kv_heads):
        raise RollwiseError(
            f"{section}.tp = {tp} cannot split this model's {heads} attention heads "
            f"and {kv_heads} key-value heads evenly"
        )


def engine_launch(
    config: Config,
    files: ModelFiles,
    accelerator: Accelerator,
    devices: list[str],
    memory: MemoryShare,
    context: int,
    may_stop_at_text: bool = False,
) -> Launch:
    """Return the launch of one rollout replica on `devices`, for sequences of `context` tokens.

    `may_stop_at_text` says that requests may have stop strings, even if `rollout.stop` has none.
    """
    engine, rollout = config.engine, config.rollout
    in_flight = math.ceil(rollout.prompts_in_flight / engine.dp) * rollout.samples
    sequences = max(min(in_flight, MAX_SEQUENCES), MIN_SEQUENCES)
    flags = {
        "--tensor-parallel-size": engine.tp,
        "--max-model-len": context,
        "--max-num-seqs": max(sequences, rollout.samples, config.eval.samples),
        "--gpu-memory-utilization": memory.fraction and round(memory.fraction, 4),
        "--logprobs-mode": "processed_logprobs",
        "--worker-extension-cls": EXTENSION,
        SLEEP_FLAG: memory.sleeps and not accelerator.is_cpu,
        "--enable-return-routed-experts": config.trainer.router_replay,
        "--enable-prompt-tokens-details": config.episode.is_on,  # for `prefill_tokens`
        # Stop strings need the tokenizer. With it, vLLM detokenizes every token of every request.
        "--skip-tokenizer-init": not (rollout.stop or may_stop_at_text),
    }
    environment = {"VLLM_SERVER_DEV_MODE": "1"}
    environment |= accelerator.vllm_environment(devices)
    return _launch(engine.command, files, accelerator, flags, engine.args, environment)


def teacher_launch(
    teacher: TeacherConfig,
    command: Sequence[str],
    files: ModelFiles,
    accelerator: Accelerator,
    devices: list[str],
    context: int,
) -> Launch:
    """Return the launch of a teacher's server on `devices`, for sequences of `context` tokens."""
    flags = {
        "--tensor-parallel-size": teacher.tp,
        "--max-model-len": context,
        "--max-logprobs": teacher.top_k,
        "--max-num-batched-tokens": TEACHER_BATCH_TOKENS,
        "--gpu-memory-utilization": not accelerator.is_cpu and teacher.memory,
    }
    environment = accelerator.vllm_environment(devices)
    return _launch(command, files, accelerator, flags, teacher.args, environment)


def _launch(
    command: Sequence[str],
    files: ModelFiles,
    accelerator: Accelerator,
    flags: Mapping[str, object],
    passed_on: Sequence[str],
    needed: dict[str, str],
) -> Launch:
    """Build the command line. A flag set to True takes no value, and a falsy one is left out."""
    common = {
        "--served-model-name": "rollwise",
        "--dtype": accelerator.dtype_name,
        "--generation-config": "vllm",
        "--language-model-only": files.multimodal,  # the learner trains only the language model
        "--skip-tokenizer-init": True,
        "--trust-remote-code": files.trusted,
        "--disable-log-stats": True,
        "--disable-uvicorn-access-log": True,
    }
    words = [*command, files.name]
    for flag, value in {**common, **flags}.items():
        if value is True:
            words.append(flag)
        elif value:
            words += [flag, str(value)]
    return Launch([*words, *passed_on], needed)
