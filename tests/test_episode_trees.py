"""Episodes that fork: how they are recorded, and that training on them equals their turns'."""

import asyncio
import copy
import dataclasses
import itertools
import pickle
import types

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import forked
import naive
import tiny
from rollwise import RollwiseError
from rollwise.algorithms.advantages import Estimator
from rollwise.learner.distillation import Teacher
from rollwise.learner.memory import MemoryPlan
from rollwise.learner.micro_batches import micro_batches
from rollwise.learner.splitting import TreeSplitter
from rollwise.model.packing import Pack, Tree
from rollwise.model.precision import cast_parameters
from rollwise.records import Fork, Group, Prompt, Sample, Scores
from rollwise.teachers.pool import TeacherPool
from rollwise.teachers.remote import RemoteTeacher
from test_gated_delta import hybrid

PATHS = pytest.mark.parametrize("fast", [True, False], ids=["packed", "plain"])
MODELS = {"qwen3": tiny.model, "qwen3.5": hybrid}

# Two token ids make equal prefixes likely. A turn keeps some of an earlier sequence, and reads on.
ids = st.lists(st.integers(0, 1), max_size=4)
turns = st.tuples(st.integers(0, 9), st.integers(0, 20), ids, st.integers(1, 3))
scripts = st.lists(turns, min_size=1, max_size=6)
prompts = ids.filter(bool).map(lambda tokens: Prompt("", tokens))


def played(prompt, script, seed=0, with_routes=False):
    episode = forked.Episode(prompt, seed, vocabulary=2)
    sequences = [prompt.token_ids]
    for earlier, kept, read, length in script:
        context = sequences[earlier % len(sequences)][:kept] + read or [0]
        turn = Sample(0)
        turn.extend(episode.text(length), [-1.0] * length, version=0)
        sequences.append(context + turn.token_ids)
        turn.routes = forked.routes_of(sequences[-1]) if with_routes else None
        episode.add(context, turn)
    return episode


def shared_length(first, second):
    pairs = zip(first, second, strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))


def predictions(episode):
    """Each sampled token, after all of its context."""
    return [
        context + turn.token_ids[: count + 1]
        for context, turn in episode.turns
        for count in range(len(turn.token_ids))
    ]


@given(prompts, scripts)
def test_an_episode_keeps_each_turn_in_its_context_and_reads_nothing_twice(prompt, script):
    episode = played(prompt, script)
    sample, ids = episode.sample, prompt.token_ids
    sampled = np.flatnonzero(sample.loss_mask) + len(ids)
    assert [sample.path(ids, index) for index in sampled] == predictions(episode)

    sequences, observed = [ids], 0
    for context, turn in episode.turns:
        observed += len(context) - max(shared_length(context, known) for known in sequences)
        sequences.append(context + turn.token_ids)
    assert sample.loss_mask.count(False) == observed
    assert len(sample.versions) == len(sample.logprobs) == len(sample.token_ids)
    assert sample.path(ids) in sample.sequences(ids)
    assert all(leaf in sequences for leaf in sample.sequences(ids))
    assert sample.tree(ids).longest() == max(map(len, sequences[1:]))


def test_turns_that_extend_the_history_make_no_fork():
    episode = forked.Episode(tiny.prompt(3), seed=0)
    history = list(episode.prompt)
    for _ in range(3):
        history += episode.ask(history, 4) + episode.text(2)
    assert not episode.sample.forks
    assert episode.sample.sequences(episode.prompt) == [history[:-2]]


def test_an_episode_may_begin_with_tokens_that_it_only_reads():
    episode = forked.Episode(tiny.prompt(3), seed=0, version=5)
    episode.ask([1, 2], 3)
    assert episode.sample.forks == [Fork(start=0, after=-1)]
    assert episode.sample.versions == [5] * 5
    assert episode.sample.turn_start() == 2
    episode.ask([1, 2], 1)
    assert episode.sample.turn_start() == 5


@given(
    prompts,
    st.lists(scripts, min_size=1, max_size=3),
    st.integers(1, 3),
    st.integers(1, 30),
    st.booleans(),
)
def test_every_sampled_token_is_scored_once_in_its_context(prompt, plays, ranks, budget, routed):
    episodes = [played(prompt, script, seed, routed) for seed, script in enumerate(plays)]
    group = Group(prompt, [episode.sample for episode in episodes])
    shares = tiny.new_step(tiny.config(), ranks=ranks).batches_to_train([group])
    found = []
    for batch in (batch for share in shares for batch in micro_batches(share.examples, budget)):
        pack, rows_to = Pack.of(batch.trees), {}
        for number, segment in enumerate(pack.segments):
            rows = pack.sequence_rows(number)
            rows_to |= {row: rows[rows <= row] for row in range(segment.start, segment.end)}
            assert segment.readers_end - 1 in pack.scored_rows  # nothing is computed in vain
        samples = np.repeat([targets.sample for targets in batch.targets], batch.lengths)
        columns = (samples, batch.column("indices"), batch.column("token_ids"))
        for row, sample, index, token in zip(pack.scored_rows, *columns, strict=True):
            sequence = [*pack.tokens[rows_to[row]], token]
            found.append((sample, index, sequence))
            if routed:
                assert np.array_equal(pack.routes[rows_to[row]], forked.routes_of(sequence))
    expected = [
        (n, tokens) for n, episode in enumerate(episodes) for tokens in predictions(episode)
    ]
    assert [(sample, sequence) for sample, _, sequence in sorted(found)] == expected


shapes = st.recursive(
    st.integers(1, 5).map(lambda length: Tree([0] * length)),
    lambda below: st.builds(Tree, ids, st.lists(below, min_size=1, max_size=3)),
    max_leaves=7,
)


@given(shapes, st.integers(1, 25))
def test_no_other_cuts_between_the_leaves_repeat_fewer_tokens(tree, budget):
    paths = [path for path in naive.paths([tree]) if not path[-1].children]
    sizes = []
    for count in range(len(paths)):
        for cuts in itertools.combinations(range(1, len(paths)), count):
            parts = [paths[a:b] for a, b in itertools.pairwise([0, *cuts, len(paths)])]
            tokens = [sum(len(n.tokens) for n in set(itertools.chain(*part))) for part in parts]
            if all(n <= budget or len(part) == 1 for n, part in zip(tokens, parts, strict=True)):
                sizes.append(sum(tokens))
    splitter = TreeSplitter(tree)
    assert sum(part.size for part in splitter.split(budget)) == min(sizes)
    assert tree.size + splitter.repeated(budget) == min(sizes)


def assert_gradient(learner, expected):
    assert naive.relative_error(learner.optimizer.gradients(), expected) < 1e-4


@PATHS
@pytest.mark.parametrize("name", MODELS)
def test_the_gradient_is_that_of_the_turns_one_by_one(name, fast):
    group, episodes = forked.group()
    expected = naive.gradients(MODELS[name](), forked.one_by_one(episodes))
    learner = tiny.learner(MODELS[name](), {"trainer.fast_path": fast})
    assert learner.policy.support.fast == fast
    metrics = learner.backward([group])
    assert_gradient(learner, expected)
    assert metrics["trained_tokens"] == sum(sample.own_tokens for sample in group.samples)
    assert metrics["distinct_tokens"] <= forked.distinct_tokens(episodes)
    assert (metrics["computed_tokens"] == metrics["distinct_tokens"]) == fast

    learner.plan = dataclasses.replace(learner.plan, tokens=30, most_tokens=45, recompute_above=30)
    assert learner.backward([group])["computed_tokens"] > metrics["distinct_tokens"]
    assert_gradient(learner, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_forked_episodes_on_a_gpu_are_within_bfloat16_noise(name):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128}
    if name == "qwen3.5":
        sizes |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256}
    agents = [
        lambda e: forked.dropping_reasoning(e, 12, 70, 9, 31),
        lambda e: forked.summarising(e, 6, 20, 45, system=90, every=3),
        lambda e: forked.delegating(e, 3, 20, 45, system=90),
        forked.asking_twice,
    ]
    group, episodes = forked.group(agents, prompt_length=40)
    exact = MODELS[name](**sizes).cuda()
    rounded = copy.deepcopy(exact)
    cast_parameters(rounded, torch.bfloat16)
    learner = tiny.learner(copy.deepcopy(exact), {"trainer.device": "cuda"})
    expected, noisy = (naive.gradients(m, forked.one_by_one(episodes)) for m in (exact, rounded))
    noise = naive.relative_error(noisy, expected)
    whole = MemoryPlan(8192, 1024, False)
    for plan in (whole, MemoryPlan(512, 1024, False, most_tokens=1024, recompute_above=700)):
        learner.plan = plan
        learner.backward([group])
        error = naive.relative_error(learner.optimizer.gradients(), expected)
        print(f"{name}: gradient error {error:.4f}, noise {noise:.4f}")
        assert error < 1.5 * noise < 0.4


@pytest.mark.parametrize(("fast", "tokens"), [(True, 999), (True, 20), (False, 60)])
def test_gspo_has_one_ratio_and_one_mean_for_a_whole_episode(fast, tokens):
    group, episodes = forked.group()
    clip = {"algorithm.clip_low": 0.2, "algorithm.clip_high": 0.2, "optim.lr": 3e-3}
    sizes = {"trainer.fast_path": fast, "trainer.micro_batch_tokens": tokens}
    learner = tiny.learner(tiny.model(), {"algorithm.preset": "gspo"} | clip | sizes)
    step, model = tiny.new_step(learner.run), tiny.model()
    old = [forked.logprobs(model, episode).detach() for episode in episodes]
    for sample, values in zip(group.samples, old, strict=True):
        logprobs = np.zeros(len(sample.token_ids))
        logprobs[sample.loss_mask] = values
        sample.logprobs = logprobs.tolist()
    assert learner.backward([group], step=step)["logprob_gap_max"] < 1e-4
    step.record_update(learner.optim_step(learner.run.optim.lr))
    learner.backward([group], step=step)

    model.load_state_dict(learner.policy.model.state_dict())
    new = [forked.logprobs(model, episode) for episode in episodes]
    ratios = torch.stack([(a - b).mean() for a, b in zip(new, old, strict=True)]).exp()
    assert 0 < ((ratios - 1).abs() > 0.2).sum() < len(episodes)
    advantages = torch.tensor([sample.advantage for sample in group.samples])
    loss = -torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages).mean()
    assert_gradient(learner, naive.gradient_of(model, loss))


def test_a_users_loss_gets_only_sampled_tokens_with_their_own_advantages():
    group, episodes = forked.group()
    for sample in group.samples:
        sample.advantage = [float(token) for token in sample.token_ids]
    seen = []

    def loss(logprobs, old_logprobs, advantages, token_ids):
        seen.extend(zip(token_ids.tolist(), advantages.tolist(), strict=True))
        return -advantages * logprobs

    learner = tiny.learner(tiny.model(), {"algorithm.loss": loss, "trainer.micro_batch_tokens": 30})
    seen.clear()
    learner.backward([group])
    sampled = [sequence[-1] for episode in episodes for sequence in predictions(episode)]
    assert sorted(seen) == sorted(zip(sampled, sampled, strict=True))


@PATHS
@pytest.mark.parametrize("name", ["teacher", "reference"])
def test_a_local_teacher_reads_each_turn_in_its_context(name, fast):
    group, episodes = forked.group()
    teachers = {name: tiny.guide(tiny.model(seed=7), {"mode": "exact"}, name)}
    settings = {"trainer.fast_path": fast, "trainer.micro_batch_tokens": 40}
    learner = tiny.learner(tiny.model(), settings, teachers=teachers)
    metrics = learner.backward(tiny.taught([group], name))
    turns = forked.one_by_one(episodes)
    expected, kl = naive.distillation(tiny.model(), tiny.model(seed=7), turns, "exact")
    assert_gradient(learner, expected)
    assert metrics.get("reference_kl", metrics.get("opd_reverse_kl")) == pytest.approx(kl, rel=1e-4)


class ServedHere(RemoteTeacher):
    """A remote teacher whose requests a model answers on the spot."""

    def __init__(self, model, config):
        super().__init__(None, None, config, tiny.VOCABULARY)
        self.served, self.requests = model, []

    @torch.no_grad()
    async def _ask(self, tokens, first):
        self.requests.append(tokens)
        logits = naive.response_logits(self.served, tokens[:first], tokens[first:]).detach()
        top = logits.log_softmax(-1).topk(self._k)
        chosen = naive.chosen(logits, tokens[first:])
        return Scores(chosen.numpy(), top.indices.numpy(), top.values.numpy())


def remote_pool(mode):
    run = tiny.config({"teacher.url": "http://unused", "teacher.mode": mode, "teacher.top_k": 5})
    pool = TeacherPool(run, types.SimpleNamespace(known_ids=tiny.VOCABULARY), longest=64)
    pool._remote["teacher"] = served = ServedHere(tiny.model(seed=7), run.teacher)
    return pool, served, Teacher("teacher", run.teacher, tiny.VOCABULARY, None)


@pytest.mark.parametrize("mode", ["sampled", "topk"])
def test_a_remote_teacher_gets_one_request_for_each_leaf(mode):
    group, episodes = forked.group()
    pool, served, teacher = remote_pool(mode)
    asyncio.run(pool.score(tiny.taught([group])[0]))
    leaves = [leaf for s in group.samples for leaf in s.sequences(group.prompt.token_ids)]
    assert sorted(served.requests) == sorted(leaves)

    settings = {"trainer.micro_batch_tokens": 40}
    learner = tiny.learner(tiny.model(), settings, teachers={"teacher": teacher})
    learner.backward([group])
    turns = forked.one_by_one(episodes)
    assert_gradient(learner, naive.distillation(tiny.model(), served.served, turns, mode)[0])


def with_hint(group):
    hinted = {"teacher": tiny.prompt(11, seed=3).token_ids}
    return Group(dataclasses.replace(group.prompt, teacher_token_ids=hinted), group.samples)


@pytest.mark.parametrize("is_remote", [False, True], ids=["local", "remote"])
def test_a_teachers_own_prompt_begins_every_sequence(is_remote):
    group, episodes = forked.group(forked.KEEPING_THE_PROMPT)
    (group,) = tiny.taught([with_hint(group)])
    pool, _, teacher = remote_pool("sampled")
    asyncio.run(pool.score(group))
    teacher = teacher if is_remote else tiny.guide(tiny.model(seed=7), {"mode": "sampled"})
    settings = {"trainer.micro_batch_tokens": 30}
    learner = tiny.learner(tiny.model(), settings, teachers={"teacher": teacher})
    step = tiny.new_step(learner.run)
    learner.backward([group], step=step)
    step.record_update(1.0)

    hint, length = group.prompt.teacher_token_ids["teacher"], len(group.prompt.token_ids)
    for episode, found in zip(episodes, step.divergences(group), strict=True):
        ours = forked.logprobs(tiny.model(), episode)
        episode.turns = [(hint + context[length:], turn) for context, turn in episode.turns]
        expected = np.zeros(len(found))
        expected[episode.sample.loss_mask] = (
            ours - forked.logprobs(tiny.model(seed=7), episode)
        ).detach()
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_teachers_own_prompt_is_refused_where_the_rows_prompt_is_not_read():
    (group,) = tiny.taught([with_hint(forked.group()[0])])
    pool, served, _ = remote_pool("sampled")
    with pytest.raises(RollwiseError, match="does not begin with the row's prompt"):
        asyncio.run(pool.score(group))
    assert not served.requests


@PATHS
def test_each_turn_replays_the_experts_that_sampled_it(fast):
    model = tiny.model("qwen3_moe")
    settings = {"trainer.router_replay": True, "trainer.fast_path": fast}
    engine = tiny.engine(model, settings, eos_ids=())
    sampling = dataclasses.replace(engine.default_sampling, max_tokens=4)

    def ask(episode, context, _):
        turn = Sample(episode.rng.randrange(10**6))
        asyncio.run(engine.generate(list(context), [turn], sampling))
        episode.add(context, turn)
        return turn.token_ids

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(forked.Episode, "ask", ask)
        group, episodes = forked.group(forked.EVERY_KIND[1:5])
    tiny.perturb_routers(model)
    learner = tiny.learner(copy.deepcopy(model), settings | {"trainer.micro_batch_tokens": 50})
    learner.backward([group])
    assert_gradient(learner, naive.gradients_with_experts(model, forked.one_by_one(episodes)))


REALISTIC = {
    "dropped reasoning": lambda e: forked.dropping_reasoning(e, 40, 50, 3, 24),
    "summaries": lambda e: forked.summarising(e, 40, 6, 24, system=150, every=8),
    "sub-agents": lambda e: forked.delegating(e, 12, 6, 24, system=150),
}


@pytest.mark.parametrize("ranks", [1, 8])
@pytest.mark.parametrize("name", REALISTIC)
def test_training_computes_little_more_than_the_distinct_tokens(name, ranks):
    group, episodes = forked.group([REALISTIC[name]] * 8, prompt_length=20)
    plan = MemoryPlan(256, 16, False, most_tokens=4096)
    shares = tiny.new_step(tiny.config(), ranks=ranks).batches_to_train([group])
    sizes = [batch.size for share in shares for batch in plan.micro_batches(share.examples)]
    print(sum(sizes) / forked.distinct_tokens(episodes))
    assert max(sizes) <= plan.most_tokens
    assert sum(sizes) <= 1.3 * forked.distinct_tokens(episodes)


def test_a_micro_batch_that_has_grown_shrinks_first_when_memory_runs_out():
    group, episodes = forked.group()
    learner = tiny.learner(tiny.model())
    learner.plan = MemoryPlan(20, 16, False, most_tokens=400)

    def limited(_, inputs):
        if inputs[0].numel() > 35:
            raise torch.OutOfMemoryError

    learner.policy.model.get_input_embeddings().register_forward_pre_hook(limited)
    learner.backward([group])
    assert learner.plan.tokens == 20
    assert learner.plan.most_tokens <= 35
    assert_gradient(learner, naive.gradients(tiny.model(), forked.one_by_one(episodes)))


def test_an_episode_of_very_many_turns_is_split_and_sent_to_a_rank():
    group, _ = forked.group([lambda e: forked.dropping_reasoning(e, 600, 2, 1, 1)])
    (example,) = pickle.loads(pickle.dumps(tiny.examples([group])))
    batches = micro_batches([example], example.tree.size - 100)
    assert sum(sum(batch.lengths) for batch in batches) == group.samples[0].own_tokens


def test_the_overlong_penalty_goes_by_the_longest_sequence():
    group, _ = forked.group(
        [lambda e: forked.dropping_reasoning(e, 4, 8, 1, 1), forked.reading_first]
    )
    assert len(group.samples[0].token_ids) > tiny.config().rollout.max_tokens
    for sample in group.samples:
        sample.reward = 1.0
    Estimator(tiny.config({"algorithm.length_penalty": 0.2}))([group])
    assert [sample.advantage for sample in group.samples] == [0, 0]


def test_an_agent_gets_no_overlong_penalty_for_what_it_only_reads():
    group, _ = forked.group([lambda e: e.ask(e.text(99), 4), lambda e: e.ask([1], 24)])
    for sample in group.samples:
        sample.reward = 1.0
    settings = {"algorithm.length_penalty": 0.2, "algorithm.advantage": "centred"}
    Estimator(tiny.config(settings | {"episode.agent": "unused.py:solve"}))([group])
    assert [sample.advantage for sample in group.samples] == [0.5, -0.5]


def test_prefilled_tokens_are_counted_once_and_for_ignored_samples_too():
    group, _ = forked.group(forked.KEEPING_THE_PROMPT)
    for sample in group.samples:
        sample.counts["prefill_tokens"] = 21
    group.samples[0].ignored = True
    learner = tiny.learner(tiny.model())
    step = tiny.new_step(learner.run)
    assert [learner.backward([group], step=step)["prefill_tokens"] for _ in range(2)] == [42, 42]


def test_a_session_limits_each_sequence_and_refuses_bad_forks(tmp_path):
    with tiny.session(tiny.save(tmp_path, max_position_embeddings=80)) as session:
        group, _ = forked.group([lambda e: forked.dropping_reasoning(e, 6, 20, 1, 1)])
        assert session.forward_backward([group])["trained_tokens"] > 80
        (sample,) = group.samples
        bad = [
            [Fork(3, 10)],
            [Fork(3, -2)],
            [Fork(4, 1), Fork(4, 2)],
            [Fork(999, 1)],
            [Fork(0, -1)],
        ]
        for sample.forks in [*bad, [3], [Fork(1.5, 0)]]:
            with pytest.raises(RollwiseError, match=r"samples\[0\].forks"):
                session.forward_backward([group])
        sample.forks = []
        with pytest.raises(RollwiseError, match="longer than the model's context"):
            session.forward_backward([group])
