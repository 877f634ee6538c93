"""Requests that are in flight together, each with sampling parameters of its own."""

import asyncio
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import naive
import tiny
from rollwise import RollwiseError
from rollwise.engines.embedded.requests import Request, Row
from rollwise.engines.embedded.scheduler import Scheduler
from rollwise.engines.vllm.client import ServerError
from rollwise.engines.vllm.completions import CompletionRequest
from rollwise.engines.vllm.replica import Replica
from rollwise.records import Group, Sample, SamplingParams

MIXED = [
    SamplingParams(9),
    SamplingParams(20, temperature=0.5, top_k=5),
    SamplingParams(70, temperature=1.3),  # longer than the config's 24, and than a page
    SamplingParams(12, top_p=0.7),
    SamplingParams(7, temperature=2.0, top_k=5),
    SamplingParams(18, temperature=0.8, top_k=9, top_p=0.8),
]
EXACT = {"trainer.dtype": "float32", "trainer.compile": False}
ON_GPU = [pytest.mark.gpu] if torch.cuda.is_available() else []
either_path = pytest.mark.parametrize(
    "path", [{}, {"trainer.fast_path": False}], ids=["paged", "plain"]
)


def generate_together(engine, samplings):
    groups = [Group(tiny.prompt(5), [Sample(0), Sample(1)]) for _ in samplings]

    async def run():
        calls = [
            engine.generate(group.prompt.token_ids, group.samples, sampling)
            for group, sampling in zip(groups, samplings, strict=True)
        ]
        await asyncio.gather(*calls)

    asyncio.run(run())
    return groups


def assert_each_has_its_own_distribution(model, engine, samplings, tolerance=1e-4):
    for group, sampling in zip(generate_together(engine, samplings), samplings, strict=True):
        for sample in group.samples:
            assert sample.sampling == sampling
            assert len(sample.token_ids) == sampling.max_tokens
        settings = {name: getattr(sampling, name) for name in ("temperature", "top_k", "top_p")}
        assert naive.gaps(model, [group], **settings).max() < tolerance


@either_path
def test_each_request_is_sampled_from_its_own_distribution(path):
    model = tiny.model()
    engine = tiny.engine(model, path | {"rollout.top_k": 3}, eos_ids=())
    assert_each_has_its_own_distribution(model, engine, MIXED)


@either_path
def test_a_stop_string_ends_only_the_request_that_names_it(path):
    engine = tiny.engine(tiny.model(), path, eos_ids=())
    whole = tiny.token_ids(generate_together(engine, [SamplingParams(12)]))[0]
    stop = tiny.tokenizer().decode(whole[3:6])
    stopped, other = generate_together(
        engine, [SamplingParams(12, stop=(stop,)), SamplingParams(12)]
    )
    assert stopped.samples[0].token_ids == whole[:6]
    assert other.samples[0].token_ids == whole


def test_a_request_too_long_for_the_cache_is_refused():
    with pytest.raises(RollwiseError, match="do not fit the KV cache"):
        generate_together(tiny.engine(tiny.model()), [SamplingParams(10**7)])


def test_a_sample_is_continued_only_from_the_same_distribution():
    engine = tiny.engine(tiny.model(), eos_ids=())
    (group,) = generate_together(engine, [SamplingParams(3)])
    prompt, sample = group.prompt.token_ids, group.samples[0]
    sample.finish = None
    with pytest.raises(RollwiseError, match="cannot be continued"):
        asyncio.run(engine.generate(prompt, [sample], SamplingParams(6, temperature=0.5)))
    asyncio.run(engine.generate(prompt, [sample], SamplingParams(6)))
    assert len(sample.token_ids) == sample.sampling.max_tokens == 6


@pytest.mark.parametrize("graph_sets", [pytest.param(2, marks=ON_GPU)])
def test_the_cuda_path_keeps_a_bounded_number_of_graph_sets(graph_sets, request, monkeypatch):
    pytest.importorskip("triton")
    request.getfixturevalue("kernels_anywhere")
    monkeypatch.setattr("rollwise.engines.embedded.graphs.MAX_GRAPH_SETS", graph_sets)
    model = tiny.model(num_hidden_layers=1)
    engine = tiny.engine(model, EXACT | {"trainer.device": "cuda" if ON_GPU else "cpu"}, ())
    samplings = [SamplingParams(2, top_p=0.7), SamplingParams(2, top_k=5), SamplingParams(2)]
    assert_each_has_its_own_distribution(model, engine, samplings)
    kept = engine.generator._decoder._graph_sets
    assert [(key.top_k, key.top_p) for key in kept] == [(5, 1.0), (0, 1.0)]


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_graphs_that_are_captured_later_leave_the_earlier_ones_right(compiled):
    model = tiny.model()
    settings = EXACT | {"trainer.device": "cuda", "trainer.compile": compiled}
    engine = tiny.engine(model, settings, eos_ids=())
    beyond_the_bound = [*MIXED, SamplingParams(40, top_k=2)]
    for samplings in (MIXED, MIXED[::-1], beyond_the_bound, MIXED):
        assert_each_has_its_own_distribution(model, engine, samplings, tolerance=1e-3)


def waiting_request(top_k):
    pending = SimpleNamespace(done=lambda: False)
    return Request([0, 0], [Row(Sample(0))], SamplingParams(3, top_k=top_k), pending)


def test_waiting_requests_with_the_same_top_k_run_as_one_batch():
    scheduler = Scheduler(pages=99, max_rows=16)
    requests = [waiting_request(top_k) for top_k in (0, 5, 0, 5, 0)]
    scheduler.waiting.extend(requests)
    assert scheduler.schedule(steps=1) == requests[::2]


@given(st.lists(st.sampled_from([0, 0, 0, 5, 9]), min_size=1, max_size=12), st.booleans())
def test_no_request_starves_while_others_keep_arriving(top_ks, weights_keep_changing):
    scheduler = Scheduler(pages=99, max_rows=4)
    requests = [waiting_request(top_k) for top_k in top_ks]
    scheduler.waiting.extend(requests)
    for _ in range(60):
        scheduler.waiting.extend([waiting_request(top_ks[0]), waiting_request(top_ks[0])])
        while weights_keep_changing and scheduler.running:
            scheduler.preempt()
        scheduler.schedule(steps=1)
        assert len({request.top_k_top_p for request in scheduler.running}) == 1
        for request in scheduler.running:
            sample = request.rows[0].sample
            sample.token_ids.append(0)
            sample.finish = "length" if len(sample.token_ids) == 3 else None
        scheduler.retire()
    assert not any(request.rows for request in requests)


def test_vllm_is_sent_the_parameters_of_the_call():
    sampling = SamplingParams(10, temperature=0.5, top_k=7, top_p=0.9, stop=("x",))
    request = CompletionRequest.for_samples([5], [Sample(0, [6, 7])], sampling, {2}, None)
    expected = {"max_tokens": 8, "temperature": 0.5, "top_k": 7, "top_p": 0.9, "stop": ["x"]}
    assert expected.items() <= request.body("model").items()


def test_stop_strings_are_refused_for_a_vllm_without_a_tokenizer():
    async def get(_):
        return {"vllm_config": {"model_config": {"skip_tokenizer_init": True}}}

    client = SimpleNamespace(get=get, process=None, error=ServerError, timeout=60)
    replica = Replica(client, "model", vocabulary=9, workers=1, copies=1, has_extension=True)
    request = CompletionRequest([5], SamplingParams(3, stop=("x",)), {2})
    with pytest.raises(RollwiseError, match="without --skip-tokenizer-init"):
        asyncio.run(replica.complete(request))
