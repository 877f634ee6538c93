"""Where vLLM's servers go, and the command and environment that start each."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollwise.accelerator import GIB, Accelerator
from rollwise.config import Config, EngineConfig
from rollwise.errors import RollwiseError

STANDALONE = Path(__file__).with_name("standalone")
EXTENSION = "rollwise_worker.Extension"
SERVED_NAME = "rollwise"
ALONE_SHARE = 0.85  # of a device's memory; the rest covers the sync's bucket
RESIDENT_SHARE = 0.5  # of what the learner leaves, as with the embedded engine
OVERHEAD = 4 * GIB  # vLLM's activations and graphs
MIN_ROWS, MAX_ROWS = 64, 1024


@dataclass(frozen=True)
class Launch:
    command: list[str]
    environment: dict[str, str]


@dataclass(frozen=True)
class Placement:
    devices: list[list[str]]  # for each replica, as the visibility variable names them
    shares_device: bool  # with the learner


@dataclass(frozen=True)
class MemoryShare:
    fraction: float | None  # of each device; None leaves it to vLLM
    sleeps: bool


def place(engine: EngineConfig, model_config: Any, accelerator: Accelerator) -> Placement:
    """Check the engine's layout against the model and the devices, before anything is loaded."""
    if not shutil.which(engine.command[0]):
        raise RollwiseError(
            f"cannot find {engine.command[0]!r}. Install vLLM, or point engine.command at one "
            "in another environment"
        )
    heads = getattr(model_config, "num_attention_heads", None) or engine.tp
    kv_heads = getattr(model_config, "num_key_value_heads", None) or heads
    if heads % engine.tp or (kv_heads % engine.tp and engine.tp % kv_heads):
        raise RollwiseError(
            f"engine.tp = {engine.tp} cannot split this model's {heads} attention heads "
            f"and {kv_heads} key-value heads evenly"
        )
    if accelerator.is_cpu:
        return Placement([[] for _ in range(engine.dp)], shares_device=True)
    learner, *others = accelerator.visible_devices()
    each = engine.tp * engine.passed_parallelism()
    if each * engine.dp > 1 + len(others):
        raise RollwiseError(
            f"vLLM needs {engine.dp} replicas x {each} devices = {each * engine.dp}, and "
            f"{1 + len(others)} are visible (it may share one with the learner)"
        )
    shares = each * engine.dp > len(others)
    pool = [learner, *others] if shares else others
    return Placement([pool[i * each : (i + 1) * each] for i in range(engine.dp)], shares)


def share_memory(
    engine: EngineConfig,
    placement: Placement,
    accelerator: Accelerator,
    weight_bytes: int,
    cache_bytes: int,
    movable_bytes: int,
) -> MemoryShare:
    """Both stay resident if vLLM gets a quarter of `cache_bytes`, the most that a step can use.

    Otherwise they take turns, and the learner moves `movable_bytes` to the host for vLLM's.
    """
    if accelerator.is_cpu:
        return MemoryShare(engine.memory, bool(engine.sleep))
    if not placement.shares_device:
        return MemoryShare(engine.memory or ALONE_SHARE, False)
    free, total = accelerator.free_memory(), accelerator.device_memory()
    fixed, cache = weight_bytes / engine.tp + OVERHEAD, cache_bytes / (engine.tp * engine.dp)
    if engine.memory:
        cramped = engine.memory * total > free * ALONE_SHARE
    else:
        cramped = fixed + cache / 4 > free * RESIDENT_SHARE
    sleeps = cramped if engine.sleep is None else engine.sleep
    room = (free + movable_bytes) * ALONE_SHARE if sleeps else free * RESIDENT_SHARE
    return MemoryShare(engine.memory or min(room, fixed + cache) / total, sleeps)


def rows_per_replica(config: Config) -> int:
    rollout = config.rollout
    rows = -(-rollout.prompts // (len(config.engine.url) or config.engine.dp)) * rollout.samples
    return max(min(rows, MAX_ROWS), MIN_ROWS, rollout.samples)


def describe_launch(
    config: Config,
    accelerator: Accelerator,
    devices: list[str],
    memory: MemoryShare,
    context: int,
    socket: Path,
    text_only: bool = False,
) -> Launch:
    """`text_only` leaves out a multimodal model's other towers, which the learner does not have."""
    engine = config.engine
    flags = {
        "--uds": socket,  # in a folder that only this user can enter
        "--served-model-name": SERVED_NAME,
        "--dtype": accelerator.dtype_name,
        "--tensor-parallel-size": engine.tp,
        "--max-model-len": context,
        "--max-num-seqs": rows_per_replica(config),
        "--logprobs-mode": "processed_logprobs",
        "--generation-config": "vllm",
        "--worker-extension-cls": EXTENSION,
    }
    if memory.fraction:
        flags["--gpu-memory-utilization"] = f"{memory.fraction:.4f}"
    switches = ["--skip-tokenizer-init", "--disable-log-stats", "--disable-uvicorn-access-log"]
    switches += ["--enable-sleep-mode"] * (memory.sleeps and not accelerator.is_cpu)
    switches += ["--language-model-only"] * text_only
    ours = [str(word) for pair in flags.items() for word in pair]

    defaults = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
    path = os.pathsep.join(filter(None, [str(STANDALONE), os.environ.get("PYTHONPATH")]))
    needed = {"VLLM_SERVER_DEV_MODE": "1", "PYTHONPATH": path}
    needed |= accelerator.vllm_environment(devices, memory.sleeps)
    command = [*engine.command, config.model, *ours, *switches, *engine.args]
    return Launch(command, defaults | dict(os.environ) | needed)
