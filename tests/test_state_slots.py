"""The embedded engine on models with Gated DeltaNet layers, and its start-up probe."""

import asyncio
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import naive
import tiny
from rollwise.device.accelerator import Accelerator
from rollwise.engines.embedded import cache, sizing
from rollwise.engines.embedded.requests import Request, Row
from rollwise.engines.embedded.scheduler import Scheduler
from rollwise.engines.embedded.states import state_bytes, step_states
from rollwise.errors import RollwiseError
from rollwise.model.attention import Scoring
from rollwise.model.support import AttentionLayer, DeltaLayer
from rollwise.records import Group, Sample, SamplingParams

DENSE, EXPERTS = "qwen3_5_text", "qwen3_5_moe_text"


def hybrid(family=DENSE, **changes):
    """Its states fade slowly, so that one which is lost or leaks shows many tokens later."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
    settings = tiny.ARCHITECTURES["qwen3_next"] | {"linear_value_head_dim": 12, "head_dim": 32}
    if family != "qwen3_next":
        settings["rope_parameters"] = rope | {"mrope_section": [2, 1, 1]}
    model = tiny.model(family, **settings | changes)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data = torch.linspace(-6, 1, len(parameter))
    return model


def poisoned(engine):
    """Whatever reads a slot that it has not written gets a NaN."""
    states = engine.generator.states
    for slot in engine.generator.scheduler.free_states:
        states.restore(slot, [part.fill_(torch.nan) for part in states.save(slot)])
    return engine


def shrink(engine, pages, rows):
    engine.generator.scheduler = Scheduler(pages, rows, engine.generator.scheduler.windows)
    return engine.generator.scheduler


@pytest.mark.parametrize("family", [DENSE, EXPERTS, "qwen3_next"])
def test_samples_are_the_models_own(family):
    model, lengths = hybrid(family), [1, 2, 3, 70]
    groups = tiny.generate(poisoned(tiny.engine(model)), lengths, 3, max_tokens=12)
    assert naive.gaps(model, groups).max() < 1e-4
    plain = tiny.engine(model, {"trainer.fast_path": False})
    assert tiny.token_ids(groups) == tiny.token_ids(tiny.generate(plain, lengths, 3, max_tokens=12))


def test_a_state_that_leaks_between_rows_shows():
    model = hybrid()
    engine = tiny.engine(model)
    engine.generator.scheduler.free_states[-2:] = [1, 1]
    assert naive.gaps(model, tiny.generate(engine, [9], 2, max_tokens=6)).max() > 1e-2


def test_a_prompt_is_computed_once_for_its_group():
    model, sizes = hybrid(), []
    model.model.norm.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].shape[1]))
    engine = tiny.engine(model, eos_ids=())
    sizes.clear()
    tiny.generate(engine, [100], samples=8, max_tokens=3)
    assert sizes == [99, 8, 8, 8]


def test_preemption_and_reused_slots_change_no_sample(monkeypatch):
    model, lengths, settings = hybrid(), [1, 3, 70, 1], {"rollout.max_tokens": 68}
    roomy = tiny.generate(tiny.engine(model, settings, eos_ids=()), lengths, 2, max_tokens=68)
    monkeypatch.setattr(Accelerator, "efficient_tokens", 100)  # several packs in one prefill
    engine = poisoned(tiny.engine(model, settings, eos_ids=()))
    scheduler = shrink(engine, pages=13, rows=6)
    tight = tiny.generate(engine, lengths, 2, max_tokens=68)
    assert scheduler.preemptions > 0
    assert tiny.token_ids(tight) == tiny.token_ids(roomy)
    assert naive.gaps(model, tight).max() < 1e-4
    assert sorted(scheduler.free_states) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("prompt_length", [1, 2, 9])
def test_samples_of_uneven_lengths_can_be_continued(prompt_length):
    model = hybrid()
    engine = poisoned(tiny.engine(model, eos_ids=()))
    (whole,) = tiny.generate(engine, [prompt_length], samples=4, max_tokens=10)
    samples = [Sample(sample.seed) for sample in whole.samples]
    for sample, done, length in zip(samples, whole.samples, (1, 0, 7, 0), strict=True):
        sample.extend(done.token_ids[:length], done.logprobs[:length], 0)
    asyncio.run(poisoned(engine).generate(whole.prompt.token_ids, samples, SamplingParams(10)))
    assert [s.token_ids for s in samples] == tiny.token_ids([whole])
    assert naive.gaps(model, [Group(whole.prompt, samples)]).max() < 1e-4


def test_new_weights_compute_a_running_rows_state_again():
    old, new = hybrid(), hybrid(seed=1)
    engine, group = tiny.engine(old, eos_ids=()), Group(tiny.prompt(9), [Sample(0)])
    (sample,) = group.samples

    async def run():
        task = asyncio.create_task(
            engine.generate(group.prompt.token_ids, group.samples, SamplingParams(12))
        )
        while len(sample.token_ids) < 4:
            await asyncio.sleep(0)
        await engine.load_weights(dict(new.named_parameters()), version=1)
        await task

    asyncio.run(run())
    first = sample.versions.index(1)
    assert naive.gaps(old, [group])[:first].max() < 1e-4
    assert naive.gaps(new, [group])[first:].max() < 1e-4


def test_a_saved_state_continues_in_another_slot():
    generator = tiny.engine(hybrid()).generator
    decoder, states, row = generator._decoder, generator.states, Row(Sample(0, [5, 6]))
    generator.add(Request(tiny.prompt(9).token_ids, [row], SamplingParams(9), None))
    requests = generator.scheduler.schedule(1)
    decoder.prefill(requests)
    saved = states.save(row.state_slot)
    first = decoder.next_hidden_states(requests)
    assert not torch.allclose(decoder.next_hidden_states(requests), first)
    row.state_slot = 7
    states.restore(7, saved)
    assert torch.equal(decoder.next_hidden_states(requests), first)


QWEN35_08B = (
    [AttentionLayer("", 8, 2, 256, 256, Scoring(1.0))] * 6,
    [DeltaLayer("", 16, 16, 128, 128, 4, 6144)] * 18,
)


def sized(room, settings):
    device = SimpleNamespace(dtype=torch.bfloat16, free_memory=lambda: 2 * room)
    return sizing.cache_size(None, *QWEN35_08B, device, tiny.config(settings).rollout, 200, None)


@given(st.integers(0, 2**34), st.sampled_from([16, 1024, 32768]))
def test_slots_and_pages_fit_the_engines_memory_or_are_refused(room, max_tokens):
    page = cache.page_bytes(QWEN35_08B[0], torch.bfloat16)
    slot = state_bytes(QWEN35_08B[1], torch.bfloat16)
    settings = {"rollout.prompts": 32, "rollout.samples": 8, "rollout.max_tokens": max_tokens}
    if room < 2 * slot + (4 + -(-max_tokens // 64)) * page:
        with pytest.raises(RollwiseError, match=r"recurrent states .* raise engine\.memory"):
            sized(room, settings)
        return
    pages, rows, _, _ = sized(room, settings)
    assert pages * page + (rows + 1) * slot <= room
    assert Scheduler(pages, rows).rows_per_request(200, max_tokens) >= 1
    assert rows == 256 or (rows + 2) * slot > room / 2 or rows * slot + 516 * page > room / 2


def test_a_wrong_decode_step_is_refused_at_the_start(monkeypatch):
    def forgetful(module, *inputs):
        kept = module.recurrent_states.clone()
        output = step_states(module, *inputs)
        module.recurrent_states.copy_(kept)
        return output

    monkeypatch.setattr(cache, "step_states", forgetful)
    for dtype in ("float32", "bfloat16"):
        with pytest.raises(RollwiseError, match=r"cannot decode .* trainer\.fast_path"):
            tiny.engine(hybrid(), {"trainer.dtype": dtype})


@pytest.mark.parametrize("family", [DENSE, EXPERTS])
def test_the_probe_allows_for_bfloat16_and_the_smallest_cache(family, monkeypatch):
    model = hybrid(family)
    monkeypatch.setattr("rollwise.engines.embedded.paged.cache_size", lambda *_: (2, 1, 0, 0))
    groups = tiny.generate(tiny.engine(model, {"trainer.dtype": "bfloat16"}), [9], 2, max_tokens=4)
    assert naive.gaps(model, groups).median() < 0.1
