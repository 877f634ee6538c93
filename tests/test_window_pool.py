"""Layers with a sliding window keep only about a window's worth of each sequence."""

import random
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import naive
import tiny
from rollwise.engines.embedded import sizing
from rollwise.engines.embedded.cache import page_bytes
from rollwise.engines.embedded.pages import PAGE
from rollwise.engines.embedded.prefix_scheduler import PrefixScheduler
from rollwise.engines.embedded.requests import Request, Row
from rollwise.engines.embedded.scheduler import Scheduler
from rollwise.engines.embedded.windows import WindowPool
from rollwise.errors import RollwiseError
from rollwise.model.attention import Scoring
from rollwise.model.support import AttentionLayer
from rollwise.records import Sample, SamplingParams
from test_decoding_families import model
from test_prefix_cache import caching, episodes, prefilled
from test_prefix_scheduler import Device, assert_no_twin_is_lost, slots_of_row, take_turn

pytest.importorskip("triton")

from rollwise.engines.embedded import extension_attention, graphs
from test_kernels import DEVICE, EXACT, ON_GPU

LONG = {"rollout.max_tokens": 4000}
MODELS = {
    "gpt-oss": lambda: model("gpt-oss"),
    "gemma 4": lambda: model("gemma 4", sliding_window=70),
    "all layers slide": lambda: tiny.model("mistral", sliding_window=6),
}


def with_pool(engine, pages):
    """Use only the first pages of the engine's window pool. Unwritten ones hold NaNs."""
    scheduler = engine.generator.scheduler
    scheduler.windows = WindowPool(pages, scheduler.windows.window)
    for cache in engine.generator._decoder._window_caches:
        cache[PAGE:].fill_(torch.nan)
    return scheduler


@given(st.integers(0, 2**32), st.sampled_from([1, 10, 64, 100]), st.integers(8, 20))
def test_each_row_has_its_window_and_no_twin_is_lost(seed, window, twins):
    rng, device = random.Random(seed), Device(window=window)
    scheduler = Scheduler(rng.randint(12, 40), 6, WindowPool(twins, window))
    steps, pending = rng.choice([16, 64]), SimpleNamespace(done=lambda: False)
    for _ in range(4):
        prompt = [rng.random()] * rng.randint(1, 300)
        rows = [Row(Sample(0)) for _ in range(min(3, scheduler.rows_per_request(len(prompt), 300)))]
        assert rows
        scheduler.waiting.append(Request(prompt, rows, SamplingParams(300), pending))
    while scheduler.waiting or scheduler.running:
        for request in scheduler.schedule(steps):
            for row in request.rows:
                hashes = device.hashes(request.inputs(row))[1:]
                memories = (device.slots, device.window_slots)
                for memory, slots in zip(memories, slots_of_row(request, row), strict=True):
                    memory.update(zip(slots, hashes, strict=False))
        assert scheduler.running
        assert_no_twin_is_lost(scheduler)
        for request in scheduler.running:
            for row in request.rows:
                drawn = [rng.random()] * min(steps, request.remaining(row))
                device.decode(request, row, drawn)
                row.sample.token_ids += drawn
                if rng.random() < 0.1 or not request.remaining(row):
                    row.sample.finish = "stop"
        scheduler.retire()
    assert scheduler.windows.spare_pages == twins


@pytest.mark.parametrize(
    ("name", "twins"), [("gpt-oss", 8), ("gemma 4", 11), ("all layers slide", 8)]
)
def test_long_responses_in_a_small_pool_are_the_models_own(name, twins):
    made = MODELS[name]()
    engine = tiny.engine(made, LONG, eos_ids=())
    scheduler = with_pool(engine, twins)
    groups = tiny.generate(engine, [1, 190], 2, max_tokens=150)
    assert scheduler.preemptions > 0 or scheduler.windows.window < PAGE
    assert scheduler.windows.spare_pages == twins
    assert naive.gaps(made, groups).max() < 1e-4


@pytest.mark.parametrize("name", ["gpt-oss", "gemma 4"])
@pytest.mark.parametrize("rewrites", [False, True])
def test_episodes_go_on_from_their_last_window(name, rewrites):
    made = MODELS[name]()
    engine = caching(made, context=4000)
    with_pool(engine, 14)
    groups = episodes(engine, 3, 6, observed=90, max_tokens=4, rewrites=rewrites)
    assert max(prefilled(groups)) < 100
    assert naive.gaps(made, groups).max() < 1e-4


def test_an_episode_that_has_lost_its_window_is_computed_again_only_once():
    scheduler = PrefixScheduler(99, 1, WindowPool(8, window=200))
    first, second = [0] * 400, [1] * 480
    assert [take_turn(scheduler, each) for each in (first, second, first, first)] == [
        399,
        479,
        402,
        0,
    ]


@pytest.mark.usefixtures("kernels_anywhere")
@pytest.mark.parametrize("caches_prefixes", [pytest.param(c, marks=ON_GPU) for c in (False, True)])
def test_the_kernels_read_and_write_the_window_pool(caches_prefixes, monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(graphs, "SMALLEST_BATCH", 1)
        monkeypatch.setattr(graphs, "PREFILL_SIZES", (70,))
        monkeypatch.setattr(extension_attention, "PROGRAMS", 1)
        monkeypatch.setattr(extension_attention, "MAX_PER_PASS", 1)
    made = tiny.model("mistral", sliding_window=6, num_hidden_layers=1)
    engine = tiny.engine(made, EXACT | LONG, (), caches_prefixes=caches_prefixes)
    with_pool(engine, 6).windows.free.reverse()  # so that no page is its own twin
    groups = tiny.generate(engine, [71], 1, max_tokens=2)
    assert naive.gaps(made, groups).max() < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gpt-oss", "gemma 4"])
def test_on_the_gpu_windows_slide_while_the_device_runs_ahead(name):
    made = MODELS[name]()
    engine = tiny.engine(made, EXACT | LONG, eos_ids=())
    with_pool(engine, 30)
    assert naive.gaps(made, tiny.generate(engine, [1, 70, 190], 3, 500)).max() < 1e-4
    engine = caching(made, EXACT, context=4000)
    with_pool(engine, 20)
    assert naive.gaps(made, episodes(engine, 4, 6, observed=90, max_tokens=30)).max() < 1e-4


GEMMA3_4B = [
    AttentionLayer(str(i), 8, 4, 256, 256, Scoring(1.0, window=0 if i % 6 == 5 else 1024))
    for i in range(34)
]


def sized(room, max_tokens, caches_prefixes=False):
    device = SimpleNamespace(dtype=torch.bfloat16, free_memory=lambda: 2 * room)
    rollout = tiny.config({"rollout.prompts": 8, "rollout.samples": 8}).rollout
    rollout = rollout.model_copy(update={"max_tokens": max_tokens})
    size = sizing.cache_size(None, GEMMA3_4B, (), device, rollout, 200, None, caches_prefixes)
    twin = page_bytes([each for each in GEMMA3_4B if each.scoring.window], torch.bfloat16)
    full = page_bytes(GEMMA3_4B, torch.bfloat16) - twin
    return size, size.pages * full + (size.window_pages or size.pages) * twin


def test_long_responses_need_far_less_memory_and_short_ones_no_pool():
    size, used = sized(2**50, 32768)
    assert used < size.pages * page_bytes(GEMMA3_4B, torch.bfloat16) / 5
    assert not sized(2**50, 1024)[0].window_pages


@given(st.integers(0, 2**36), st.sampled_from([1024, 8192, 32768]), st.booleans())
def test_both_pools_fit_the_memory_and_hold_a_sample_or_are_refused(room, max_tokens, caches):
    try:
        size, used = sized(room, max_tokens, caches)
    except RollwiseError:
        assert room < (4 + max_tokens // PAGE) * page_bytes(GEMMA3_4B, torch.bfloat16)
        return
    assert used <= room
    pool = WindowPool(size.window_pages, size.window) if size.window_pages else None
    scheduler = (PrefixScheduler if caches else Scheduler)(size.pages, size.rows, pool)
    assert scheduler.rows_per_request(200, max_tokens) >= 1
