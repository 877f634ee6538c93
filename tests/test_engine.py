import asyncio
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import naive
import tiny
from rollwise import RollwiseError
from rollwise.algorithms.distribution import TopKTopP
from rollwise.engines.embedded.pages import PAGE
from rollwise.engines.embedded.requests import Request, Row
from rollwise.engines.embedded.sampler import Sampler
from rollwise.engines.embedded.scheduler import Scheduler
from rollwise.records import Sample, SamplingParams

either_path = pytest.mark.parametrize(
    "path", [{}, {"trainer.fast_path": False}], ids=["paged", "plain"]
)


def draw(logits, temperature, top_k_top_p, count):
    sampler = Sampler(tiny.device(tiny.config()))
    seeds = torch.arange(count)
    temperatures = torch.full((count,), temperature)
    return sampler(logits.expand(count, -1), top_k_top_p, temperatures, seeds // 100, seeds % 100)


@pytest.mark.parametrize(
    ("temperature", "top_k_top_p", "expected"),
    [(0.5, TopKTopP(), -0.1429), (1.0, TopKTopP(top_k=2), -0.3133)],
)
def test_the_sampler_reports_the_distribution_it_samples(temperature, top_k_top_p, expected):
    tokens, logprobs = draw(torch.tensor([2.0, 1.0, 0.0]), temperature, top_k_top_p, 4000)
    assert logprobs[tokens == 0][0].item() == pytest.approx(expected, abs=1e-4)
    assert (tokens == 0).float().mean().log().item() == pytest.approx(expected, abs=0.03)


def test_draws_follow_the_distribution_across_blocks():
    places = [0, 5, 1023, 1024, 2048 + 5, 2499]
    chances = torch.tensor([0.3, 0.05, 0.15, 0.1, 0.38, 0.02])
    logits = torch.full((2500,), -torch.inf).index_put([torch.tensor(places)], chances.log())
    tokens, _ = draw(logits, 1.0, TopKTopP(), 10_000)
    counts = torch.bincount(tokens)[places]
    assert counts.sum() == 10_000
    assert ((counts - 10_000 * chances) ** 2 / (10_000 * chances)).sum() < 20.5  # p = 0.001
    agreement = (tokens[1:] == tokens[:-1]).float().mean()  # of neighbouring places
    assert agreement.item() == pytest.approx((chances**2).sum().item(), abs=0.02)
    assert draw(logits, 0.0, TopKTopP(top_p=0.5), 50)[0].tolist() == [2048 + 5] * 50


@either_path
def test_greedy_is_what_transformers_generates(path):
    model = tiny.model()
    (group,) = tiny.generate(tiny.engine(model, path), [9], samples=1, temperature=0.0)
    expected = model.generate(torch.tensor([group.prompt.token_ids]), max_new_tokens=24)
    assert group.samples[0].token_ids == expected[0, 9:].tolist()


@either_path
def test_seeds_decide_the_samples(path):
    engine = tiny.engine(tiny.model(), path)
    first, again, other = (
        tiny.token_ids(tiny.generate(engine, [5], samples=8, seed=seed)) for seed in (0, 0, 50)
    )
    assert first == again
    assert len({tuple(ids) for ids in first + other}) == 16


def test_samples_do_not_depend_on_the_batch_or_the_path():
    together = tiny.generate(tiny.engine(tiny.model()), [5, 70, 1])
    for path in ({}, {"trainer.fast_path": False}):
        alone = tiny.generate(tiny.engine(tiny.model(), path), [5])
        assert tiny.token_ids(alone) == tiny.token_ids(together[:1])


@either_path
def test_every_eos_id_stops_and_the_cap_invents_none(path):
    eos_ids = set(range(8))
    groups = tiny.generate(tiny.engine(tiny.model(), path, eos_ids), [5, 6], 12, max_tokens=10)
    samples = [sample for group in groups for sample in group.samples]
    for sample in samples:
        assert not eos_ids & set(sample.token_ids[:-1])
        assert sample.finish == ("stop" if sample.token_ids[-1] in eos_ids else "length")
        assert sample.finish == "stop" or len(sample.token_ids) == 10
        assert sample.loss_mask == [True] * len(sample.token_ids)
    assert len({s.token_ids[-1] for s in samples if s.finish == "stop"}) > 1
    assert any(sample.finish == "length" for sample in samples)


@either_path
def test_the_checkpoints_sampling_defaults_do_not_leak_in(path):
    opinionated = tiny.model()
    opinionated.generation_config.update(
        do_sample=True, repetition_penalty=1.1, top_k=20, temperature=0.3, num_beams=2
    )
    plain, other = (tiny.generate(tiny.engine(m, path), [9]) for m in (tiny.model(), opinionated))
    assert plain == other


def test_running_out_of_pages_changes_no_sample():
    model, lengths, settings = tiny.model(), [1, 70, 130, 64, 65], {"rollout.max_tokens": 140}
    roomy = tiny.generate(tiny.engine(model, settings, eos_ids=()), lengths, 3, max_tokens=140)
    engine = tiny.engine(model, settings, eos_ids=())
    scheduler = engine.generator.scheduler = Scheduler(pages=10, max_rows=64)
    tight = tiny.generate(engine, lengths, 3, max_tokens=140)
    assert scheduler.preemptions > 0
    assert tiny.token_ids(tight) == tiny.token_ids(roomy)
    assert naive.gaps(model, tight).max() < 1e-4
    assert len(scheduler.free) == 10


def test_a_cache_too_small_for_one_sample_is_refused():
    with pytest.raises(RollwiseError, match=r"raise engine\.memory"):
        tiny.engine(tiny.model(), {"engine.memory": 1e-9})


def test_a_prompt_is_computed_once_for_its_group():
    model, sizes = tiny.model(), []
    model.model.norm.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].shape[1]))
    engine = tiny.engine(model, eos_ids=())
    sizes.clear()
    tiny.generate(engine, [100], samples=8, max_tokens=3)
    assert sizes == [99, 8, 8, 8]


@either_path
def test_samples_of_uneven_lengths_can_be_continued(path):
    engine = tiny.engine(tiny.model(), path, eos_ids=())
    (whole,) = tiny.generate(engine, [9], samples=3)
    samples = [Sample(sample.seed) for sample in whole.samples]
    for sample, done, length in zip(samples, whole.samples, (0, 5, 11), strict=True):
        sample.extend(done.token_ids[:length], done.logprobs[:length], 0)
    asyncio.run(engine.generate(whole.prompt.token_ids, samples, SamplingParams(24)))
    assert [s.token_ids for s in samples] == tiny.token_ids([whole])


def test_a_request_outlives_new_weights_and_can_be_cancelled():
    model = tiny.model()
    engine, kept, dropped = tiny.engine(model, eos_ids=()), Sample(0), Sample(1)

    async def run():
        tasks = [
            asyncio.create_task(engine.generate([9, 9], [s], SamplingParams(24)))
            for s in (kept, dropped)
        ]
        while len(kept.token_ids) < 5:
            await asyncio.sleep(0)
        tasks[1].cancel()
        await engine.load_weights(dict(model.named_parameters()), version=1)
        await tasks[0]

    asyncio.run(run())
    assert kept.versions == [0] * 6 + [1] * 18  # the sixth step was under way
    assert dropped.finish is None
    assert 5 <= len(dropped.token_ids) < 10
    assert len(engine.generator.scheduler.free) == engine.generator.scheduler.capacity


@either_path
@pytest.mark.parametrize("architecture", ["qwen2", "qwen3_moe"])
def test_new_weights_reach_every_projection_and_the_tied_head(architecture, path):
    engine = tiny.engine(tiny.model(architecture), path)
    for version in (1, 2):
        model = tiny.model(architecture, seed=version)
        asyncio.run(engine.load_weights(dict(model.named_parameters()), version))
        groups = tiny.generate(engine, [70], max_tokens=5)
        assert naive.gaps(model, groups).max() < 1e-4
        assert set(groups[0].samples[0].versions) == {version}


def test_a_missing_weight_is_an_error():
    weights = dict(tiny.model().named_parameters())
    del weights["model.norm.weight"]
    with pytest.raises(RollwiseError, match=r"model\.norm\.weight"):
        asyncio.run(tiny.engine(tiny.model()).load_weights(weights, 1))


def test_a_failure_in_the_model_reaches_the_caller():
    engine = tiny.engine(tiny.model())

    with pytest.raises(IndexError):
        asyncio.run(engine.generate([9, 10**6], [Sample(0)], SamplingParams(5)))


@given(
    st.lists(
        st.tuples(st.integers(1, 200), st.lists(st.integers(1, 200), min_size=1, max_size=6)),
        min_size=1,
        max_size=8,
    ),
    st.integers(8, 40),
    st.integers(1, 12),
    st.sampled_from([7, 16, 100]),
)
def test_the_scheduler_finishes_everything_and_never_shares_a_page(groups, pages, max_rows, steps):
    scheduler, targets = Scheduler(pages, max_rows), {}
    for prompt_length, lengths in groups:
        lengths = lengths[: scheduler.rows_per_request(prompt_length, 200)]
        rows = [Row(Sample(0)) for _ in lengths]
        targets |= dict(zip(rows, lengths, strict=True))
        pending = SimpleNamespace(done=lambda: False)
        scheduler.waiting.append(Request([0] * prompt_length, rows, SamplingParams(200), pending))

    while scheduler.waiting or scheduler.running:
        scheduler.schedule(steps)
        rows = [row for request in scheduler.running for row in request.rows]
        assert 0 < len(rows) <= max_rows
        held = [page for owner in (*scheduler.running, *rows) for page in owner.pages]
        assert sorted(held + scheduler.free) == list(range(1, pages + 1))
        assert all(len(r.pages) * PAGE >= r.trunk_length for r in scheduler.running)
        for row in rows:
            row.sample.token_ids += [0] * min(steps, targets[row] - len(row.sample.token_ids))
            assert len(row.pages) * PAGE >= len(row.sample.token_ids)
            row.sample.finish = "stop" if len(row.sample.token_ids) == targets[row] else None
        scheduler.retire()
    assert all(row.sample.finish for row in targets)
    assert len(scheduler.free) == pages
