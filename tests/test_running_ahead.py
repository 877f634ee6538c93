"""The device starts its next burst before the host has read the last, here in plain torch."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import naive
import tiny
from rollwise.algorithms.distribution import TopKTopP
from rollwise.engines.embedded.cache import GatherLayout
from rollwise.engines.embedded.scheduler import Scheduler
from rollwise.model.support import probe_support
from rollwise.records import Group, Sample, SamplingParams

pytest.importorskip("triton")

from rollwise.engines.embedded import graphs

TOKENS = 135  # three pages


@pytest.fixture
def running_ahead(monkeypatch):
    def layout(batch, *_):
        return SimpleNamespace(attend=lambda *inputs: GatherLayout(batch).attend(*inputs))

    monkeypatch.setattr(graphs, "SplitKvLayout", layout)
    monkeypatch.setattr(graphs, "can_fuse", lambda *_: False)
    monkeypatch.setattr(graphs.GraphDecoder, "_captured", lambda _, step: step)
    monkeypatch.setattr(graphs.GraphDecoder, "burst", 5)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)

    def engine(model, settings, eos_ids, pages):
        made = tiny.engine(model, settings, eos_ids)
        generator, plain = made.generator, made.generator._decoder
        generator.scheduler = Scheduler(pages, max_rows=16)
        parts = (plain._model, plain._sampler, eos_ids, plain._accelerator, plain._routes)
        generator._decoder = graphs.GraphDecoder(
            *parts,
            layers=probe_support(model).attention_layers,
            pages=pages,
            max_rows=16,
            top_k_top_p=TopKTopP(),
        )
        return made

    return engine


@pytest.mark.parametrize(
    ("architecture", "settings", "pages"),
    [
        ("qwen3", {"rollout.stop": ["w50"]}, 99),
        ("qwen3_moe", {"trainer.router_replay": True}, 11),
    ],
)
def test_running_ahead_changes_no_sample(running_ahead, architecture, settings, pages):
    model, lengths, eos_ids = tiny.model(architecture), [1, 3, 9, 70, 65], (tiny.EOS,)
    settings = settings | {"rollout.max_tokens": TOKENS}
    engines = tiny.engine(model, settings, eos_ids), running_ahead(model, settings, eos_ids, pages)
    expected, groups = (tiny.generate(engine, lengths, 3, TOKENS) for engine in engines)

    assert tiny.token_ids(groups) == tiny.token_ids(expected)
    assert naive.gaps(model, groups).max() < 1e-4
    samples, others = ([s for g in found for s in g.samples] for found in (groups, expected))
    assert {sample.finish for sample in samples} == {"stop", "length"}
    for sample, other in zip(samples, others, strict=True):
        assert sample.finish == other.finish and np.array_equal(sample.routes, other.routes)
    scheduler = engines[1].generator.scheduler
    assert len(scheduler.free) == pages and bool(scheduler.preemptions) == (pages < 99)


def test_a_burst_keeps_the_version_that_it_began_with(running_ahead):
    models = [tiny.model(seed=seed) for seed in (0, 1)]
    engine = running_ahead(models[0], {}, (), 99)
    group, dropped = Group(tiny.prompt(9), [Sample(0)]), Sample(1)
    (kept,) = group.samples

    async def run():
        first, second = (
            asyncio.create_task(
                engine.generate(group.prompt.token_ids, [sample], SamplingParams(40))
            )
            for sample in (dropped, kept)
        )
        while not kept.token_ids:
            await asyncio.sleep(0)
        first.cancel()
        await engine.load_weights(dict(models[1].named_parameters()), version=1)
        await second

    asyncio.run(run())
    assert kept.versions == [0] * 15 + [1] * 25  # one burst was read, and two were under way
    assert len(dropped.token_ids) <= 10
    for version, model in enumerate(models):
        own = torch.tensor(kept.versions) == version
        gaps = naive.gaps(model, [group])
        assert gaps[own].max() < 1e-4 < gaps[~own].mean()
