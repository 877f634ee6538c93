"""One real vLLM server, shared by all these tests."""

import asyncio
import urllib.request

import pytest
import torch

import naive
import rollwise
import servers
import tiny
from rollwise import RollwiseError, cli
from rollwise.config import from_dotted
from rollwise.distributed import verification
from rollwise.distributed.vllm import buckets, sender
from rollwise.engines.vllm.replica import Replica
from rollwise.records import Sample, SamplingParams


@pytest.fixture
def driver(url, tiny_model, tmp_path):
    with servers.paired(tiny_model, tmp_path, {"engine.url": url}) as paired:
        yield paired


@pytest.fixture
def folder_driver(url, tiny_model, tmp_path):
    settings = {"engine.url": f"{url}/v1/", "engine.sync": "folder"}
    with servers.paired(tiny_model, tmp_path, settings) as paired:
        yield paired


def test_updates_arrive_by_broadcast_in_several_buckets(url, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 1)  # splits even q, k and v
    with servers.paired(tiny_model, tmp_path, {"engine.url": url}) as driver:
        assert driver.runtime.engine.transport.description.startswith("broadcast")
        driver.assert_follows_three_updates()


def test_updates_arrive_through_a_folder(folder_driver, tmp_path):
    folder_driver.assert_follows_three_updates()
    assert all(path.name.startswith(".rollwise") for path in tmp_path.glob("*/*"))


def test_a_tied_head_follows_its_embedding(driver):
    model = tiny.model()
    model.model.embed_tokens.weight.data *= -1
    driver.become(model)
    assert naive.gaps(model, driver.generate(), **servers.SAMPLING).max() < 1e-4


def test_seeds_decide_the_samples(driver):
    first, again, other = (tiny.token_ids(driver.generate([5], 8, seed)) for seed in (0, 0, 50))
    assert first == again
    assert len({tuple(ids) for ids in first + other}) == 16


def test_greedy_and_continued_samples(driver):
    model, prompt = tiny.model(), tiny.prompt(9).token_ids
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=8)[0, 9:].tolist()
    samples = [Sample(0), Sample(1)]
    samples[1].extend(expected[:3], [0.0] * 3, version=0)
    driver.run(driver.runtime.engine.generate(prompt, samples, SamplingParams(8, temperature=0.0)))
    assert [sample.token_ids for sample in samples] == [expected] * 2


def test_a_worker_that_is_skipped_is_caught(driver, monkeypatch):
    async def pretend(self, method, **_):
        return [{}]

    monkeypatch.setattr(Replica, "call_workers", pretend)
    monkeypatch.setattr(sender.shared, "broadcast", lambda *_: None)
    with pytest.raises(RollwiseError, match="did not take part"):
        driver.sync()
    with pytest.raises(RollwiseError, match="without a completed weight sync"):
        driver.generate()


def test_one_changed_bit_is_caught(driver, monkeypatch):
    def flip_a_bit(group, bucket, original=sender.shared.broadcast):
        bucket[1000] ^= 1
        original(group, bucket)

    monkeypatch.setattr(sender.shared, "broadcast", flip_a_bit)
    with pytest.raises(RollwiseError, match="received other bytes"):
        driver.sync()


def test_a_bucket_of_another_version_is_caught_though_its_checksum_is_right(driver):
    stage = driver.worker.sender.stage
    driver.worker.sender.stage = lambda first, version: stage(first, version - 1)
    with pytest.raises(RollwiseError, match=r"does not hold version 1\. .* loaded \[\[0, 0\]\]"):
        driver.sync()


@pytest.mark.parametrize("name", ["model.norm.weight", "model.layers.1.self_attn.k_proj.weight"])
def test_a_partial_sync_is_caught(driver, name):
    weights = dict(driver.worker.learner.weights())
    del weights[name]
    driver.worker.learner.weights = lambda: weights
    with pytest.raises(RollwiseError, match=name):
        driver.sync()


def test_a_parameter_that_is_never_sent_is_caught_by_the_worker(driver):
    weights = dict(driver.worker.learner.weights())
    del weights["model.norm.weight"]
    driver.worker.sender._export = weights.items
    with pytest.raises(RollwiseError, match=r"worker 0 .*(?s:.*)model\.norm\.weight"):
        driver.sync()


def test_an_unknown_name_is_caught_by_the_worker(driver):
    weights = {**driver.worker.learner.weights(), "model.surplus.weight": torch.ones(4)}
    driver.worker.sender._export = weights.items
    with pytest.raises(RollwiseError, match="surplus"):
        driver.sync()


def test_a_folder_sync_that_does_nothing_is_caught_after_a_tiny_step(folder_driver, monkeypatch):
    def nudge():
        for weight in folder_driver.worker.learner.weights().values():
            weight += 1e-6 * torch.randn_like(weight).sign()

    nudge()
    folder_driver.sync()
    folder_driver.sync()  # nothing has changed, and that is no fault
    monkeypatch.setattr(Replica, "call_workers", lambda *_, **__: asyncio.sleep(0))
    nudge()
    with pytest.raises(RollwiseError, match="still has its previous weights"):
        folder_driver.sync()


async def check_at_start(driver):
    runtime = driver.runtime
    verifier = verification.SyncVerifier(runtime.workers, tiny.VOCABULARY, runtime.max_logprob_gap)
    await verifier.prepare()
    await verifier.check_at_start(runtime.engine, driver.version)


@pytest.mark.parametrize(("stale", "part"), [("embed", "embedding"), ("layers", "layers")])
def test_the_start_up_proof_catches_a_route_that_drops_changes(driver, stale, part):
    learner = driver.worker.learner
    kept = {name: weight.clone() for name, weight in learner.weights().items() if stale in name}
    honest = learner.weights
    learner.weights = lambda: {**honest(), **kept}
    with pytest.raises(RollwiseError, match=f"planted change to the {part}"):
        driver.run(check_at_start(driver))
    torch.testing.assert_close(
        dict(honest()), dict(tiny.model().named_parameters()), rtol=0, atol=0
    )


def test_a_start_that_fails_leaves_the_server_with_the_true_weights(driver, monkeypatch):
    async def lost(_):
        raise RollwiseError("no answer")

    monkeypatch.setattr(driver.runtime.engine, "score", lost)
    with pytest.raises(RollwiseError, match=r"^no answer$"):
        driver.run(check_at_start(driver))
    assert naive.gaps(tiny.model(), driver.generate(), **servers.SAMPLING).max() < 1e-4


def test_a_run_that_takes_over_the_server_is_noticed(driver, url, tiny_model, tmp_path):
    with servers.paired(tiny_model, tmp_path, {"engine.url": url}):
        pass
    with pytest.raises(RollwiseError, match="another run has taken it over"):
        driver.sync()


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"trainer.dtype": "bfloat16"}, "--dtype bfloat16"),
        ({"rollout.max_tokens": 400}, "--max-model-len 700"),
    ],
)
def test_a_missing_flag_is_named(url, tiny_model, tmp_path, settings, advice):
    with (
        pytest.raises(RollwiseError, match=advice),
        servers.paired(tiny_model, tmp_path, {"engine.url": url} | settings),
    ):
        pass


def test_a_run_learns_and_resumes_on_a_server_left_paused(url, run_settings):
    settings = run_settings | {"engine.kind": "vllm", "engine.url": url}
    rollwise.train(from_dotted(settings))
    urllib.request.urlopen(f"{url}/pause?mode=keep", data=b"").close()
    metrics = rollwise.train(from_dotted(settings | {"steps": 12})).metrics
    assert max(line["logprob_gap_max"] for line in metrics) < 1e-4
    assert metrics[-1]["reward"] > metrics[0]["reward"] + 0.3


def test_doctor(url, tiny_model, capsys):
    words = ["doctor", "--model", str(tiny_model), "--rollout.max_tokens", "16"]
    attached = [*words, "--engine.kind", "vllm", "--engine.url", url]

    def verdicts():
        lines = capsys.readouterr().out.splitlines()
        return [line[:9].strip() for line in lines if line[7:9] == "  " and line[0] != " "]

    assert cli.main(attached) == 1  # prompts of the default length do not fit the server
    assert verdicts() == ["ok", "FAILED"] + ["not run"] * 8
    for healthy in (words, [*attached, "--data.max_prompt_tokens", "99"]):
        assert cli.main(healthy) == 0
        assert verdicts() == ["ok"] * 8 + ["skipped"] * 2
