"""FSDP2 over real gloo groups, against one rank. Ray is not needed for this."""

import asyncio
import dataclasses
import functools
import itertools
import json
import math
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import forked
import naive
import own_optimizers
import tiny
from rollwise.checkpoints.reading import newest_checkpoint
from rollwise.distributed.worker import Worker, WorkerSpec
from rollwise.learner.learner import GaveUpError
from rollwise.learner.mesh import SINGLE_RANK, Mesh
from rollwise.learner.micro_batches import MicroBatch
from rollwise.learner.sharding import local, whole
from rollwise.learner.totals import Totals
from rollwise.model.loading import ModelFiles
from rollwise.trainer.loop import split

SHAPES = [(9, [4, 13, 2]), (3, [3, 7]), (20, [30]), (5, [1, 1])]
FORKED = [forked.EVERY_KIND[3]] * 2  # of two ranks, one gets both episodes' sub-agents
SMALL_BATCHES = {"trainer.micro_batch_tokens": 24, "optim.lr": 1e-3}
NO_ENGINE = {"engine.kind": "vllm"}  # a worker then holds only its learner
PLAIN = {"trainer.fast_path": False}
TEACHER = {"teacher.model": "teacher", "teacher.top_k": 5}
SELF_TAUGHT = {
    "data.teacher_column": "source",
    "teachers.now.student": "current",
    "teachers.now.hint_column": "hint",
    "teachers.then.student": "initial",
}
CASES = {
    "reward": ("qwen3", {}, SHAPES),
    "recomputed": ("llama", {"trainer.activation_checkpointing": True}, SHAPES),
    "five long samples and a short one": ("qwen3", {}, [(2, [22] * 5), (2, [1])]),
    "an empty share": ("qwen3", {}, [(4, [6])]),
    "experts": ("qwen3_moe", {}, SHAPES),
    "gated delta": ("qwen3_next", {}, SHAPES),
    "plain path": ("qwen3_next", PLAIN, SHAPES),
    "exact": ("qwen3", TEACHER, SHAPES),
    "topk": ("qwen3", TEACHER | {"teacher.mode": "topk"}, SHAPES),
    "sampled": ("qwen3", TEACHER | {"teacher.mode": "sampled"}, SHAPES),
    "lora and reference": ("qwen3", {"lora.rank": 3, "reference.weight": 0.5}, SHAPES),
    "experts, a teacher and a reference": ("qwen3_moe", TEACHER | {"reference.weight": 1}, SHAPES),
    "a reference on the plain path": ("llama", PLAIN | {"reference.weight": 1}, SHAPES),
    "its own teachers": ("qwen3", SELF_TAUGHT, SHAPES),
    "its own teachers, with lora": ("qwen3", SELF_TAUGHT | {"lora.rank": 3}, SHAPES),
    "its own teachers, one busy rank": ("qwen3", SELF_TAUGHT | {"lora.rank": 3}, [(4, [6])]),
    "sample average": ("qwen3", {"algorithm.preset": "grpo"}, SHAPES),
    "forked episodes": ("qwen3", TEACHER, FORKED),
}
ERNIE = {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 32}
AVERAGES = ["token", "sample", "constant"]
OPTIMIZERS = ["momentum", "groups", "numbers"]  # torch cannot run its Adafactor on shards
SEVERAL_UPDATES = {"algorithm.preset": "gspo", "algorithm.minibatches": 2, "algorithm.passes": 2}


class Rank:
    """One worker, directed as a session would direct it."""

    def __init__(self, home, mesh, architecture="qwen3", settings=None):
        model = {"model": home / architecture}
        self.config = config = tiny.config(SMALL_BATCHES | NO_ENGINE | model | (settings or {}))
        teachers = config.active_teachers().items()
        files = {name: ModelFiles.open(t.model or config.model) for name, t in teachers}
        spec = WorkerSpec(ModelFiles.open(config.model), files, longest_prompt=16)
        self.worker = Worker(config, tiny.device(config), mesh, spec)
        self.learner, self.mesh, self.version = self.worker.learner, mesh, 0

    def groups(self, shapes=SHAPES):
        if shapes == FORKED:
            groups = [forked.group(FORKED, version=self.version)[0]]
        else:
            groups = tiny.made_up_groups(shapes, seed=self.version, version=self.version)
        names = list(self.config.active_teachers())
        for place, group in enumerate(groups):
            group.teachers = (names[place % len(names)],) if names else ()
            hinted = {"teachers.now": group.prompt.token_ids + tiny.prompt(3).token_ids}
            group.prompt = dataclasses.replace(group.prompt, teacher_token_ids=hinted)
        return tiny.sampled_under(self.config, groups)

    def new_step(self):
        return tiny.new_step(self.config, self.version, self.mesh.size)

    def backward(self, groups, step=None):
        return tiny.backward(self.learner, self.config, groups, self.version, self.mesh, step)

    def step(self):
        """Return the norm of the last update's gradient."""
        step, algorithm = self.new_step(), self.config.algorithm
        parts = split(self.groups(), algorithm.minibatches)
        for part in parts[1:]:
            totals = self.learner.logprobs(step.batches_to_score(part)[self.mesh.rank])
            step.record_old_logprobs([Totals.of(self.mesh.gather(totals))])
        for part in parts * algorithm.passes:
            self.backward(part, step)
            step.record_update(self.learner.optim_step(self.config.optim.lr))
        self.version += 1
        return step.norms[-1]

    def save(self, output):
        folder = output / "checkpoints" / f"step-{self.version}"
        asyncio.run(self.worker.save_checkpoint(folder, tiny.manifest(self.version), ()))
        asyncio.run(self.worker.wait_for_checkpoint(block=True))
        self.mesh.gather(None)  # the first rank renames the folder

    def resume(self, output):
        checkpoint = newest_checkpoint(output / "checkpoints")
        asyncio.run(self.worker.load_checkpoint(checkpoint))
        self.version = checkpoint.step

    def export(self, output):
        asyncio.run(self.worker.export_model(output / "model"))


def gathered(tensors):
    return {name: whole(tensor).detach().clone() for name, tensor in tensors.items()}


def gradients(home, mesh, architecture, settings, shapes):
    if "teacher.model" in settings:
        settings = settings | {"teacher.model": home / "teacher"}
    rank = Rank(home, mesh, architecture, settings)
    if rank.config.lora or rank.config.teachers:
        rank.step()  # or the model would be its own reference
    metrics = rank.backward(rank.groups(shapes))
    del metrics["computed_tokens"]  # ranks repeat the prompts that they share
    return gathered(rank.learner.optimizer.gradients()), metrics


def second_gspo_gradient_of_episodes(home, mesh):
    """Also whether this rank has only whole episodes."""
    clips = {"algorithm.clip_low": 0.9, "algorithm.clip_high": 9.0, "optim.lr": 1e-2}
    rank = Rank(home, mesh, settings={"algorithm.preset": "gspo"} | clips)
    groups, step = rank.groups(FORKED), rank.new_step()
    share = MicroBatch(step.batches_to_score(groups)[mesh.rank].examples)
    rank.backward(groups, step)
    step.record_update(rank.learner.optim_step(rank.config.optim.lr))
    rank.backward(groups, step)
    return gathered(rank.learner.optimizer.gradients()), share.has_whole_samples


def gradients_of_one_call_and_of_three(home, mesh, average):
    rank = Rank(home, mesh, settings={"algorithm.average": average})
    groups, optimizer = rank.groups(), rank.learner.optimizer
    rank.backward(groups)
    at_once = gathered(optimizer.gradients())
    step = rank.new_step()
    for part in (groups[:2], groups[2:3], groups[3:]):  # the second leaves a rank idle
        rank.backward(part, step)
        asyncio.run(rank.worker.offload())
        asyncio.run(rank.worker.restore())
    return at_once, gathered(optimizer.gradients())


def after_steps(home, mesh, count, settings=None, output=None, resume=None):
    rank = Rank(home, mesh, "qwen3", settings)
    if resume:
        rank.resume(home / resume)
    for _ in range(count):
        rank.step()
        rank.learner.optimizer.offload()
        if output:
            rank.save(home / output)
        rank.learner.optimizer.restore()
    if output:
        rank.export(home / output)
    return gathered(rank.learner.optimizer.state())


def unbroken_and_resumed(home, mesh, optimizer):
    settings, output = own_optimizers.SETTINGS[optimizer], home / f"{optimizer}-{mesh.size}"
    unbroken, resumed = (Rank(home, mesh, "qwen3", settings) for _ in range(2))
    unbroken.step()
    unbroken.save(output)
    resumed.resume(output)
    for rank in (unbroken, resumed):
        rank.step()
    return [gathered(rank.learner.optimizer.state()) for rank in (unbroken, resumed)]


def with_a_nan_on_the_last_rank(home, mesh):
    rank = Rank(home, mesh)
    rank.step()
    before = gathered(rank.learner.optimizer.state())

    def spoil(_module, _inputs, output):
        return output * math.nan

    if mesh.rank == mesh.size - 1:
        rank.learner.policy.model.model.norm.register_forward_hook(spoil)
    norm = rank.step()
    return mesh.gather(norm), before, gathered(rank.learner.optimizer.state())


def largest_share_in_float32(home, mesh):
    """The most float32 memory that is alive at once while loading, syncing and saving."""
    alive, peak = torch.utils.weak.WeakIdKeyDictionary(), 0

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            nonlocal peak
            result = function(*args, **(kwargs or {}))
            if type(result) is torch.Tensor and result.dtype == torch.float32 and result.is_cpu:
                alive[result.untyped_storage()] = None
                peak = max(peak, sum(storage.nbytes() for storage in alive))
            return result

    with Watch():
        rank = Rank(home, mesh, "deep", {"trainer.dtype": "bfloat16"})
        rank.export(home / f"deep-{mesh.size}")
    model = 4 * sum(parameter.numel() for parameter in rank.learner.policy.parameters())
    own = sum(local(tensor).nbytes for tensor in rank.learner.optimizer.state().values())
    return (peak - own * 4 / 3) / model, own / 3 / model  # gradients are a fourth copy


def rounded_after_a_nudge(home, mesh, settings):
    """The weights for the engine, and the log-probabilities that the learner computes."""
    rank = Rank(home, mesh, settings={"trainer.dtype": "bfloat16"} | settings)
    for name, master in rank.learner.optimizer.state().items():
        if name.startswith("model."):
            local(master).add_(1e-3)
    rank.learner.optimizer.refresh_model()
    return gathered(rank.learner.weights()), rank.learner.policy.logprobs(range(7, 30))


def with_float32_routers(home, mesh):
    """The routers' weights as a forward pass in bfloat16 sees them, and their gradients."""
    rank = Rank(home, mesh, "float32 routers", {"trainer.dtype": "bfloat16", "reference.weight": 1})
    router, seen = rank.learner.policy.model.model.layers[1].mlp.gate, []
    router.register_forward_pre_hook(lambda module, _: seen.append(module.weight.detach().clone()))
    rank.backward(rank.groups())
    return seen[-1], whole(rank.learner.optimizer.gradients()["model.layers.1.mlp.gate.weight"])


def gradient_after_giving_up(home, mesh):
    rank, calls = Rank(home, mesh), itertools.count()
    batch = rank.new_step().batches_to_train(rank.groups([(2, [22] * 8)]))[mesh.rank]
    with pytest.raises(GaveUpError):
        rank.learner.forward_backward(batch, should_stop=lambda: next(calls) == 1)
    rank.backward(rank.groups())
    return gathered(rank.learner.optimizer.gradients())


def share_of_the_references_layers(home, mesh):
    rank = Rank(home, mesh, settings={"reference.weight": 1})
    rank.step()
    weights = list(rank.learner.teachers["reference"].policy.model.model.layers.parameters())
    return sum(local(weight).numel() for weight in weights) / sum(w.numel() for w in weights)


def work(home, mesh):
    results = {name: gradients(home, mesh, *case) for name, case in CASES.items()}
    results["bfloat16"] = gradients(home, mesh, "qwen3", {"trainer.dtype": "bfloat16"}, SHAPES)
    results["rounded"] = [rounded_after_a_nudge(home, mesh, x) for x in ({}, {"lora.rank": 1})]
    results["several updates"] = after_steps(home, mesh, 2, SEVERAL_UPDATES)
    results["gspo episodes"] = second_gspo_gradient_of_episodes(home, mesh)
    results["saved"] = after_steps(home, mesh, 2, output=f"by-{mesh.size}")
    results["resumed"] = after_steps(home, mesh, 1, resume="by-1")
    for average in AVERAGES:
        results["calls", average] = gradients_of_one_call_and_of_three(home, mesh, average)
    for optimizer in OPTIMIZERS:
        results["optimizer", optimizer] = unbroken_and_resumed(home, mesh, optimizer)
    results["routers"] = with_float32_routers(home, mesh)
    results["gave up"] = gradient_after_giving_up(home, mesh)
    results["reference"] = share_of_the_references_layers(home, mesh)
    results["nan"] = with_a_nan_on_the_last_rank(home, mesh)
    results["memory"] = largest_share_in_float32(home, mesh)
    return results


def as_rank(number, size, shard_size, home):
    torch.set_num_threads(1)
    store = torch.distributed.FileStore(str(home / f"store-{size}"), -1)
    results = work(
        home, Mesh.join(store, number, size, shard_size, tiny.device(tiny.config()), 120)
    )
    if number == 0:
        torch.save(results, home / f"results-{size}")
    torch.distributed.destroy_process_group()


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("sharding")
    for architecture in {architecture for architecture, *_ in CASES.values()}:
        tiny.save(home / architecture, architecture, vocab_size=97)  # which no rank count divides
    tiny.save(home / "teacher", seed=7)
    tiny.save(home / "float32 routers", "ernie4_5_moe", **ERNIE)
    tiny.save(home / "deep", num_hidden_layers=16)
    tiny.model(num_hidden_layers=16).bfloat16().save_pretrained(home / "deep")
    return home


@pytest.fixture(scope="module")
def one(home):
    return work(home, SINGLE_RANK)


@pytest.fixture(
    scope="module",
    params=[(2, 2), pytest.param((4, 2), marks=pytest.mark.slow)],
    ids=["2 ranks", "2 x 2 ranks"],
)
def many(request, home, one):
    size, shard_size = request.param
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.multiprocessing.spawn(as_rank, (size, shard_size, home), size)
    return torch.load(home / f"results-{size}") | {"size": size}


close = functools.partial(torch.testing.assert_close, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("case", CASES)
def test_ranks_give_the_gradient_and_the_metrics_of_one(one, many, case):
    (expected, their_metrics), (actual, metrics) = one[case], many[case]
    print(f"relative error {naive.relative_error(actual, expected):.1e}")
    assert naive.relative_error(actual, expected) < 1e-4
    assert metrics == pytest.approx(their_metrics, rel=1e-4, abs=1e-6)


def test_an_episode_on_several_ranks_has_one_gspo_ratio(one, many):
    (expected, _), (actual, has_whole_episodes) = one["gspo episodes"], many["gspo episodes"]
    assert not has_whole_episodes
    assert naive.relative_error(actual, expected) < 1e-3


def test_in_bfloat16_sharding_adds_no_noise(one, many):
    exact = one["reward"][0]
    alone, sharded = (naive.relative_error(r["bfloat16"][0], exact) for r in (one, many))
    assert 1e-3 < sharded < 1.2 * alone


def test_weights_are_rounded_alike_on_any_number_of_ranks(one, many):
    torch.testing.assert_close(many["rounded"], one["rounded"], rtol=0, atol=0)


def test_a_router_that_the_model_keeps_in_float32_is_not_rounded(one, many):
    (expected, their_gradient), (actual, gradient) = one["routers"], many["routers"]
    assert actual.dtype == torch.float32
    assert torch.equal(actual, expected)
    assert (gradient - their_gradient).norm() < 0.1 * their_gradient.norm()


def test_a_pass_that_was_given_up_leaves_nothing_in_the_next_gradient(one, many):
    assert naive.relative_error(many["gave up"], one["reward"][0]) < 1e-4


def test_the_reference_is_sharded(many):
    assert many["reference"] == 0.5


def test_several_updates_agree(one, many):
    close(many["several updates"], one["several updates"])


@pytest.mark.parametrize("average", AVERAGES)
def test_several_calls_are_one_on_all_their_groups(one, many, average):
    expected, _ = one["calls", average]
    for actual in many["calls", average]:
        assert naive.relative_error(actual, expected) < 1e-4


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_users_optimizer_is_that_of_one_rank_and_resumes_exactly(one, many, optimizer):
    unbroken, resumed = many["optimizer", optimizer]
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    close(unbroken, one["optimizer", optimizer][0])


def test_a_checkpoint_resumes_on_another_number_of_ranks(home, one, many):
    unbroken = after_steps(home, SINGLE_RANK, 3)
    close(many["resumed"], unbroken)
    output = f"by-{many['size']}"
    close(after_steps(home, SINGLE_RANK, 1, resume=output), unbroken)
    torch.testing.assert_close(
        after_steps(home, SINGLE_RANK, 0, resume=output), many["saved"], rtol=0, atol=0
    )
    folder = Path(home, output, "checkpoints/step-2")
    listed = json.loads((folder / "manifest.json").read_text())["crc32"]
    assert len(listed) > 1
    assert set(listed) == {path.name for path in folder.glob("*.safetensors")}


def test_the_ranks_export_one_whole_model(home, many):
    model = transformers.AutoModelForCausalLM.from_pretrained(home / f"by-{many['size']}/model")
    assert all(torch.equal(p, many["saved"][f"model.{n}"]) for n, p in model.named_parameters())


def test_a_nan_on_one_rank_is_skipped_by_all(many):
    norms, before, after = many["nan"]
    assert all(map(math.isnan, norms))
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_no_rank_holds_the_whole_float32_model(many):
    beyond_its_shard, its_shard = many["memory"]
    assert its_shard < 0.51
    assert beyond_its_shard < 0.25


@given(
    st.lists(
        st.tuples(st.integers(1, 20), st.lists(st.integers(1, 40), min_size=1, max_size=5)),
        max_size=6,
    ),
    st.integers(1, 5),
)
def test_shares_cover_each_sample_once_and_are_balanced(shapes, ranks):
    groups = tiny.made_up_groups(shapes)
    batches = tiny.new_step(tiny.config(), ranks=ranks).batches_to_train(groups)
    shares = [[example.tree for example in batch.examples] for batch in batches]
    numbers = [leaf.targets.sample for share in shares for tree in share for leaf in tree.children]
    assert sorted(numbers) == list(range(sum(len(group.samples) for group in groups)))
    sizes = [[tree.size for tree in share] for share in shares]
    heaviest = max(sizes, key=sum)
    assert sum(heaviest) - min(map(sum, sizes)) <= min(heaviest, default=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "more"),
    [
        ("qwen3", {"trainer.activation_checkpointing": True, "algorithm.entropy_bonus": 0.1}),
        ("qwen3", {"lora.rank": 3, "reference.weight": 0.5}),
        ("qwen3_moe", {"trainer.router_replay": True}),
    ],
)
def test_compiled_layers_change_nothing_under_fsdp(home, monkeypatch, architecture, more):
    """Only CUDA compiles by itself. This shows the same tracing, with the CPU's code generator."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    expected, _ = gradients(home, SINGLE_RANK, architecture, more, SHAPES)
    device = dataclasses.replace(tiny.device(tiny.config()), compiles=True)
    monkeypatch.setattr(tiny, "device", lambda _: device)
    mesh = Mesh.join(torch.distributed.HashStore(), 0, 1, 1, device, 120)
    try:
        actual, _ = gradients(home, mesh, architecture, more, SHAPES)
    finally:
        torch.distributed.destroy_process_group()
    assert naive.relative_error(actual, expected) < 1e-3
