"""Dividing the engine's memory between the pages of the KV cache and the state slots."""

from collections.abc import Sequence
from typing import Any

from rollwise.config import RolloutConfig
from rollwise.device.accelerator import GIB, Accelerator
from rollwise.engines.embedded.cache import page_bytes
from rollwise.engines.embedded.prefix_scheduler import STATES_PER_ROW
from rollwise.engines.embedded.scheduler import pages_for
from rollwise.engines.embedded.states import state_bytes
from rollwise.errors import RollwiseError
from rollwise.model.support import AttentionLayer, DeltaLayer

DEFAULT_SHARE = 0.5  # of the memory that is free once the weights and the optimizer are in place
MIN_ROWS, MAX_ROWS = 64, 1024


def cache_size(
    model: Any,
    attention_layers: Sequence[AttentionLayer],
    delta_layers: Sequence[DeltaLayer],
    accelerator: Accelerator,
    rollout: RolloutConfig,
    longest_prompt: int,
    memory: float | None,
    caches_prefixes: bool = False,
) -> tuple[int, int]:
    """Return the pages, and the most rows of a batch, each of which has a state slot.

    They are as many as a full batch can use, or as the engine's share of memory holds. When that is
    short, the state slots take half of it, or what the pages cannot use. With a prefix
    cache, each row may have a prompt of its own, and has further slots for snapshots.
    """
    room = _room(model, accelerator, memory)
    page = page_bytes(attention_layers, accelerator.dtype)
    slot = state_bytes(delta_layers, accelerator.dtype)
    if caches_prefixes:
        slot *= STATES_PER_ROW
    trunk, branch = max(1, pages_for(longest_prompt - 1)), pages_for(rollout.max_tokens)
    least = (trunk + branch) * page + 2 * slot  # one slot is for idle rows
    if room < least:
        held = "KV cache and the recurrent states" if slot else "KV cache"
        raise RollwiseError(
            f"the {held} for one prompt and response {'take' if slot else 'takes'} "
            f"{least / GIB:.2f} GiB, and the engine has {max(room, 0) / GIB:.2f} GiB for it; raise "
            "engine.memory, or lower rollout.max_tokens or data.max_prompt_tokens"
        )

    def useful_pages(rows: int) -> int:
        trunks = rows if caches_prefixes else max(rollout.prompts_in_flight, MIN_ROWS)
        return rows * (branch + 1) + trunks * trunk

    rows = min(max(rollout.prompts_in_flight * rollout.samples, MIN_ROWS), MAX_ROWS)
    if slot:
        for_pages = max((trunk + branch) * page, min(useful_pages(rows) * page, room // 2))
        rows = min(rows, max(1, (room - for_pages) // slot - 1))
    return min(useful_pages(rows), (room - (rows + 1) * slot) // page), rows


def _room(model: Any, accelerator: Accelerator, memory: float | None) -> int:
    """Return the bytes that the engine may take beyond its weights."""
    free = accelerator.free_memory()
    if not memory:
        return int(free * DEFAULT_SHARE)
    weights = sum(parameter.nbytes for parameter in model.parameters())
    return int(min(free, memory * accelerator.device_memory() - weights))
