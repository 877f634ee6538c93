"""Episodes in the embedded engine: each turn prefills its new tokens alone, and is still exact."""

import asyncio
import dataclasses
import itertools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import naive
import tiny
from rollwise.engines.embedded import decoder
from rollwise.engines.embedded.prefix_scheduler import PrefixScheduler
from rollwise.errors import RollwiseError
from rollwise.records import Group, Prompt, Sample
from test_decoding_families import model as windowed
from test_state_slots import hybrid, poisoned

MODELS = {
    "qwen3": tiny.model,
    "qwen3.5": hybrid,
    "gpt-oss": lambda: windowed("gpt-oss"),
    "gemma 4": lambda: windowed("gemma 4"),
}
OPENING = [5, 6, 7]  # ends each prompt, as an opened <think> does


def caching(model, settings=None, eos_ids=range(2, 12), context=600):
    """Whatever reads a slot that nothing has written gets a NaN."""
    settings = {"rollout.max_tokens": context} | (settings or {})
    engine = tiny.engine(model, settings, eos_ids, longest_prompt=40, caches_prefixes=True)
    runner = engine.generator._decoder
    for cache in runner._caches + runner._window_caches:
        cache[64:].fill_(torch.nan)
    return poisoned(engine) if engine.generator.states else engine


def shrink(engine, pages, rows):
    generator = engine.generator
    generator.scheduler = PrefixScheduler(
        pages, rows, generator.scheduler.windows, bool(generator.states)
    )
    return generator.scheduler


async def episode(engine, seed, turns, observed=20, max_tokens=12, rewrites=False):
    """Return a group for each turn. With `rewrites`, only a reply's last token is kept."""
    sampling = dataclasses.replace(engine.default_sampling, max_tokens=max_tokens)
    history, groups = tiny.prompt(30).token_ids, []
    for turn in range(turns):
        sample = Sample(1000 * seed + turn)
        groups.append(Group(Prompt("", history + OPENING), [sample]))
        await engine.generate(history + OPENING, [sample], sampling)
        history += sample.token_ids[-1:] if rewrites else OPENING + sample.token_ids
        history += tiny.prompt(observed, sample.seed).token_ids
    return groups


def episodes(engine, count, *args, **options):
    async def run():
        return await asyncio.gather(*(episode(engine, i, *args, **options) for i in range(count)))

    return [group for groups in asyncio.run(run()) for group in groups]


def prefilled(groups):
    return [group.samples[0].counts["prefill_tokens"] for group in groups]


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5"])
@pytest.mark.parametrize("history", ["kept", "rewritten", "cut at stop strings"])
def test_80_turns_prefill_little_more_than_their_distinct_tokens(name, history):
    model, computed = MODELS[name](), []
    stop = [f"w{digit}" for digit in range(1, 10)] if "stop" in history else []
    model.model.norm.register_forward_pre_hook(lambda _, args: computed.append(args[0].shape[1]))
    engine = caching(model, {"rollout.stop": stop, "rollout.prompts": 1}, context=3200)
    computed.clear()
    groups = episodes(engine, 1, 80, observed=30, max_tokens=3, rewrites=history == "rewritten")

    whole = Sample(0)
    for group in groups:
        whole.add_turn([], group.prompt.token_ids, group.samples[0])
    assert whole.counts["prefill_tokens"] == sum(computed) - whole.own_tokens
    assert whole.counts["prefill_tokens"] <= 1.2 * len(whole.token_ids)
    assert naive.gaps(model, [*groups[:3], groups[20]]).max() < 1e-4


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("rewrites", [False, True])
def test_eviction_and_preemption_change_no_sample(name, rewrites, monkeypatch):
    model, shape = MODELS[name](), (4, 4, 35, 10)
    uncached = tiny.engine(model, {"rollout.max_tokens": 300}, range(2, 4))
    expected = episodes(uncached, *shape, rewrites=rewrites)
    monkeypatch.setattr(decoder, "EXTENSION_TOKENS", 50)
    engine = caching(model, eos_ids=range(2, 4))
    scheduler = shrink(engine, pages=8, rows=4)
    has_room, calls = scheduler.has_room, itertools.count(1)
    scheduler.has_room = lambda steps: has_room(steps) and next(calls) % 9 > 0
    groups = episodes(engine, *shape, rewrites=rewrites)
    assert scheduler.preemptions > 0 and scheduler.spare_pages == 8
    assert tiny.token_ids(groups) == tiny.token_ids(expected)
    assert naive.gaps(model, groups).max() < 1e-4
    assert sum(prefilled(groups)) < sum(prefilled(expected))


@pytest.mark.parametrize(("name", "again"), [("qwen3", 0), ("qwen3.5", 7)])
def test_equal_prompts_that_arrive_together_share_one_prefill(name, again):
    model = MODELS[name]()
    groups = tiny.generate(caching(model), [150, 1, 65], samples=3, max_tokens=4)
    counts = [[sample.counts["prefill_tokens"] for sample in group.samples] for group in groups]
    assert counts == [[149, again, again], [0, 0, 0], [64, again, again]]
    assert naive.gaps(model, groups).max() < 1e-4


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5"])
def test_new_weights_empty_the_cache_even_under_a_running_request(name):
    old, new = (
        hybrid(seed=seed) if name == "qwen3.5" else tiny.model(seed=seed) for seed in (0, 1)
    )
    engine, running = caching(old, eos_ids=()), Group(tiny.prompt(90), [Sample(0)])
    (sample,) = running.samples
    tiny.generate(engine, [70], samples=1, max_tokens=2)

    async def run():
        sampling = dataclasses.replace(engine.default_sampling, max_tokens=9)
        task = asyncio.create_task(engine.generate(running.prompt.token_ids, [sample], sampling))
        while len(sample.token_ids) < 3:
            await asyncio.sleep(0)
        await engine.load_weights(dict(new.named_parameters()), version=0)  # as a rollback does
        await task
        later = Group(Prompt("", running.prompt.token_ids + sample.token_ids + [9]), [Sample(1)])
        await engine.generate(later.prompt.token_ids, later.samples, sampling)
        return later

    later = asyncio.run(run())
    again = tiny.generate(engine, [70], samples=1, max_tokens=2)
    assert prefilled([later, *again]) == [1, 69]
    assert naive.gaps(new, [later, *again]).max() < 1e-4
    assert naive.gaps(new, [running])[-4:].max() < 1e-4


def test_a_failed_prefill_leaves_nothing_in_the_cache():
    model, good = tiny.model(), tiny.prompt(70)
    engine = caching(model)
    with pytest.raises(IndexError):
        sampling = dataclasses.replace(engine.default_sampling, max_tokens=2)
        asyncio.run(engine.generate([*good.token_ids, 10**6, 9], [Sample(0)], sampling))
    assert naive.gaps(model, tiny.generate(engine, [70], samples=1, max_tokens=2)).max() < 1e-4


def test_cached_tokens_bring_their_routes():
    model, settings = tiny.model("qwen3_moe"), {"trainer.router_replay": True}
    engines = caching(model, settings), tiny.engine(model, settings, range(2, 12))
    groups, expected = (episodes(engine, 2, 4, rewrites=True) for engine in engines)
    for group, other in zip(groups, expected, strict=True):
        assert np.array_equal(group.samples[0].routes, other.samples[0].routes)
    assert sum(prefilled(groups)) < sum(prefilled(expected)) / 2


def test_each_row_has_room_for_a_whole_context_and_no_more_is_taken():
    engine = caching(tiny.model(), {"rollout.prompts": 10, "rollout.samples": 8}, context=640)
    assert engine.generator.scheduler.capacity >= 80 * 11
    shrink(engine, pages=3, rows=1)
    with pytest.raises(RollwiseError, match="do not fit the KV cache"):
        tiny.generate(engine, [190], samples=1, max_tokens=4)


@pytest.mark.slow
def test_the_agent_benchmark_runs_and_logs_its_prefill(tmp_path):
    script = Path(__file__).parents[1] / "benchmarks/agent.py"
    command = [sys.executable, script, "agent-smoke", tmp_path, "--steps", "2"]
    result = json.loads(subprocess.check_output(command))
    assert result["turns"] == 6 and result["logprob_gap"] < 1e-4
    assert 5 * 20 <= result["prefill_tokens"] < result["episode_tokens"]
