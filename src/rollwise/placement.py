"""Dividing devices and memory among the learner, vLLM's replicas and launched teachers."""

import shutil
from dataclasses import dataclass
from typing import Any

from rollwise.accelerator import GIB, Accelerator
from rollwise.config import Config, EngineConfig
from rollwise.config.engine import passed_parallelism
from rollwise.errors import RollwiseError

ALONE_SHARE = 0.85  # of a device's memory; the rest covers the sync's bucket
RESIDENT_SHARE = 0.5  # of what the learner leaves, as with the embedded engine
OVERHEAD = 4 * GIB  # vLLM's activations and graphs


@dataclass(frozen=True)
class Placement:
    """Devices are named as the visibility variable names them."""

    replicas: list[list[str]]
    teachers: dict[str, list[str]]
    shares_device: bool  # whether the first replica is on the learner's device


@dataclass(frozen=True)
class MemoryShare:
    fraction: float | None  # of each device; None leaves it to vLLM
    sleeps: bool


def place(config: Config, accelerator: Accelerator) -> Placement:
    """The engine shares the learner's device if it has to. A launched teacher never does."""
    engine = config.engine
    replicas = engine.dp if engine.kind == "vllm" and not engine.url else 0
    each = engine.tp * passed_parallelism(engine.args)
    teachers = {
        name: teacher.tp * passed_parallelism(teacher.args)
        for name, teacher in config.guides().items()
        if teacher.kind == "vllm" and not teacher.url
    }
    if accelerator.is_cpu:
        return Placement([[] for _ in range(replicas)], {name: [] for name in teachers}, True)
    devices = accelerator.visible_devices()
    needed = max(1, replicas * each) + sum(teachers.values())
    if needed > len(devices):
        first = f"{replicas} replicas x {each} for the engine, with the learner on one of them"
        parts = [first if replicas else "1 for the learner"]
        parts += [f"{count} for {name}" for name, count in teachers.items()]
        raise RollwiseError(
            f"this run needs {needed} devices, and {len(devices)} are visible: {' + '.join(parts)}"
        )
    for_teachers = {name: [devices.pop() for _ in range(n)][::-1] for name, n in teachers.items()}
    shares = replicas * each == len(devices)
    pool = devices if shares else devices[1:]
    return Placement(
        [pool[i * each : (i + 1) * each] for i in range(replicas)], for_teachers, shares
    )


def check_launchable(section: str, command: tuple[str, ...], tp: int, model_config: Any) -> None:
    if not shutil.which(command[0]):
        raise RollwiseError(
            f"cannot find {command[0]!r}. Install vLLM, or point {section}.command at one "
            "in another environment"
        )
    heads = getattr(model_config, "num_attention_heads", None) or tp
    kv_heads = getattr(model_config, "num_key_value_heads", None) or heads
    if heads % tp or (kv_heads % tp and tp % kv_heads):
        raise RollwiseError(
            f"{section}.tp = {tp} cannot split this model's {heads} attention heads "
            f"and {kv_heads} key-value heads evenly"
        )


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
