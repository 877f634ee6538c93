"""Dividing the engine's memory between the pages of the KV cache and the state slots."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rollwise.config import RolloutConfig
from rollwise.device.accelerator import GIB, Accelerator
from rollwise.engines.embedded.cache import page_bytes
from rollwise.engines.embedded.pages import pages_for
from rollwise.engines.embedded.prefix_scheduler import STATES_PER_ROW
from rollwise.engines.embedded.states import state_bytes
from rollwise.engines.embedded.windows import pages_per_window
from rollwise.errors import RollwiseError
from rollwise.model.support import AttentionLayer, DeltaLayer

DEFAULT_SHARE = 0.5  # of the memory that is free once the weights and the optimizer are in place
MIN_ROWS, MAX_ROWS = 64, 1024
WINDOWS_PER_ROW = 3  # with a prefix cache: at the ends of its turn and its prompt, and a spare one
# When memory is short, the window pool has this share of the pages that a single pool would have.
WINDOW_SHARE = 0.8


class CacheSize(NamedTuple):
    """How large the engine's cache is."""

    pages: int
    rows: int  # the most in a batch; each has a state slot
    window_pages: int = 0  # of the window pool; 0 if there is none
    window: int = 0  # the tokens that it keeps of a sequence


def cache_size(
    model: Any,
    attention_layers: Sequence[AttentionLayer],
    delta_layers: Sequence[DeltaLayer],
    accelerator: Accelerator,
    rollout: RolloutConfig,
    longest_prompt: int,
    memory: float | None,
    caches_prefixes: bool = False,
) -> CacheSize:
    """Return as many pages and rows as a full batch can use, or as the engine's memory holds.

    When that is short, the state slots take half of it, or what the pages cannot use. With a prefix
    cache, each row may have a prompt of its own, and has further slots for snapshots. Layers with a
    sliding window get a pool of their own if that at least halves their pages.
    """
    room = _room(model, accelerator, memory)
    page = page_bytes(attention_layers, accelerator.dtype)
    slot = state_bytes(delta_layers, accelerator.dtype)
    if caches_prefixes:
        slot *= STATES_PER_ROW
    trunk, branch = max(1, pages_for(longest_prompt - 1)), pages_for(rollout.max_tokens)
    rows = min(max(rollout.prompts_in_flight * rollout.samples, MIN_ROWS), MAX_ROWS)

    def useful_pages(rows: int, most: int = trunk + branch + 1) -> int:
        """Return the pages of a full batch, if a trunk or a row holds no more than `most`."""
        trunks = rows if caches_prefixes else max(rollout.prompts_in_flight, MIN_ROWS)
        return rows * min(branch + 1, most) + trunks * min(trunk, most)

    if not slot and (sliding := _sliding_layers(attention_layers)):
        window = max(layer.scoring.window for layer in sliding)
        span, twin = pages_per_window(window), page_bytes(sliding, accelerator.dtype)
        least_twins, useful_twins = min(trunk, span) + min(branch, span), useful_pages(rows, span)
        if caches_prefixes:  # a prefill needs twins for all its new tokens
            least_twins = trunk + branch
            useful_twins = least_twins + rows * WINDOWS_PER_ROW * span
        if 2 * useful_twins <= useful_pages(rows):
            full = page - twin
            _require(room, (trunk + branch) * full + least_twins * twin, "KV cache")
            left_over = (room - useful_pages(rows) * full) // twin
            share = max(least_twins, int(WINDOW_SHARE * room / page), left_over)
            twins = min(useful_twins, share, (room - (trunk + branch) * full) // twin)
            pages = (room - twins * twin) // full if full else useful_pages(rows)
            return CacheSize(min(useful_pages(rows), pages), rows, twins, window)

    held = "KV cache and the recurrent states" if slot else "KV cache"
    _require(room, (trunk + branch) * page + 2 * slot, held)  # one slot is for idle rows
    if slot:
        for_pages = max((trunk + branch) * page, min(useful_pages(rows) * page, room // 2))
        rows = min(rows, max(1, (room - for_pages) // slot - 1))
    return CacheSize(min(useful_pages(rows), (room - (rows + 1) * slot) // page), rows)


def _sliding_layers(layers: Sequence[AttentionLayer]) -> list[AttentionLayer]:
    """Return the layers with a window. If one shares its keys with a full layer, return none."""
    windows = {layer.name: layer.scoring.window for layer in layers}
    if any(layer.keys_from and windows[layer.keys_from] != windows[layer.name] for layer in layers):
        return []
    return [layer for layer in layers if layer.scoring.window]


def _require(room: int, least: int, held: str) -> None:
    if room < least:
        raise RollwiseError(
            f"one prompt and response take {least / GIB:.2f} GiB for the {held} "
            f"of the engine, which has {max(room, 0) / GIB:.2f} GiB for that; raise "
            "engine.memory, or lower rollout.max_tokens or data.max_prompt_tokens"
        )


def _room(model: Any, accelerator: Accelerator, memory: float | None) -> int:
    """Return the bytes that the engine may take beyond its weights."""
    free = accelerator.free_memory()
    if not memory:
        return int(free * DEFAULT_SHARE)
    weights = sum(parameter.nbytes for parameter in model.parameters())
    return int(min(free, memory * accelerator.device_memory() - weights))
