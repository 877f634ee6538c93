"""What a user can vary in the loss, each against a plain loop over whole sequences."""

import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributions import Categorical

import naive
import tiny
from rollwise import RollwiseError
from rollwise.algorithms.advantages import Estimator
from rollwise.learner.batch import Batch, Example, Targets
from rollwise.learner.distillation import _readable
from rollwise.learner.memory import MemoryPlan
from rollwise.learner.micro_batches import divide_among_ranks, micro_batches
from rollwise.model.packing import Tree
from rollwise.records import SamplingParams

SHAPES = [(9, [4, 13, 1]), (1, [3, 7]), (17, [12, 2])]
AVERAGES = ["token", "sample", "constant", "sum"]
MAX_TOKENS = tiny.config().rollout.max_tokens


def samples_of(groups):
    return [sample for group in groups for sample in group.samples]


def plain_gradient(groups, average="token", cap=2.0):
    """The policy gradient, with each sample scored under the distribution that drew it."""
    model, total, samples = tiny.model(), 0, samples_of(groups)
    for group in groups:
        for sample in group.samples:
            alone, drawn = [group.with_samples([sample])], sample.sampling
            if drawn and drawn.temperature:
                (values,) = naive.logprobs(
                    model, alone, drawn.temperature, drawn.top_k, drawn.top_p
                )
                weights = (values.detach() - torch.tensor(sample.logprobs)).exp().clamp(max=cap)
            else:
                (values,), weights = naive.logprobs(model, alone), 1.0
            advantages, mask = torch.as_tensor(sample.advantage), torch.tensor(sample.loss_mask)
            divisor = {
                "token": sum(sum(other.loss_mask) for other in samples),
                "sample": len(samples) * sum(sample.loss_mask),
                "constant": len(samples) * MAX_TOKENS,
                "sum": len(samples),
            }
            total -= (advantages * weights * values * mask).sum() / divisor[average]
    return naive.gradient_of(model, total)


def assert_gradient(learner, expected):
    assert naive.relative_error(learner.optimizer.gradients(), expected) < 1e-4


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_each_token_can_have_its_own_advantage(kind):
    groups = tiny.made_up_groups(SHAPES)
    for sample in samples_of(groups)[1:]:  # the first keeps one number for all its tokens
        sample.advantage = kind([math.sin(place) for place in range(len(sample.token_ids))])
    learner = tiny.learner(tiny.model(), {"trainer.micro_batch_tokens": 20})
    learner.backward(groups)
    assert_gradient(learner, plain_gradient(groups))


def discounted(rewards, groups):
    return [
        [
            reward * 0.5 ** np.arange(len(sample.token_ids))
            for reward, sample in zip(of_group, group.samples, strict=True)
        ]
        for of_group, group in zip(rewards, groups, strict=True)
    ]


def test_a_users_function_can_give_each_token_its_advantage(run_settings):
    groups = tiny.made_up_groups([(4, [3, 1])])
    groups[0].samples[0].reward, groups[0].samples[1].reward = 4.0, -1.0
    Estimator(tiny.config({"algorithm.advantage": discounted}))(groups)
    assert [sample.advantage for sample in groups[0].samples] == [[4, 2, 1], [-1]]

    result = tiny.train(run_settings | {"algorithm.advantage": discounted, "steps": 1})
    assert result.metrics[0]["grad_norm"] > 0
    lines = (result.output / "samples.jsonl").read_text().splitlines()
    assert lines and all(json.loads(line) for line in lines)


@pytest.mark.parametrize(
    "bad", [[1.0, 2.0], [1.0], [[1.0, 2.0, 3.0]], [1.0, math.inf, 1.0], math.nan, None, "high"]
)
def test_a_bad_advantage_is_refused(bad):
    groups = tiny.made_up_groups([(4, [3])])
    groups[0].samples[0].advantage = bad
    with pytest.raises(RollwiseError, match="one for each of the sample's 3 tokens"):
        tiny.examples(groups)
    estimator = Estimator(tiny.config({"algorithm.advantage": lambda rewards: [[bad]]}))
    with pytest.raises(RollwiseError, match="advantage"):
        estimator(groups)


def uneven_groups():
    groups = tiny.made_up_groups([(3, [9, 2]), (9, [50, 50]), (5, [4]), (2, [6, 1])])
    groups[0].samples[0].loss_mask[2:5] = [False] * 3
    groups[2].samples[0].advantage = 0.0  # it is skipped, and still counts
    return groups


@pytest.mark.parametrize("average", AVERAGES)
def test_several_calls_are_one_on_all_their_groups(tiny_model, average):
    groups = uneven_groups()
    with tiny.session(tiny_model, {"algorithm.average": average, "rollout.max_tokens": 24}) as s:
        tiny.sampled_under(s.config, groups)
        for sample in samples_of(groups):
            sample.versions = [-1] * len(sample.versions)  # made-up tokens would fail the gap check
        s.forward_backward(groups[1:2])
        s.zero_grad()
        for part in (groups[:1], groups[1:2], groups[2:3], groups[3:]):
            s.forward_backward(part)
        assert_gradient(tiny.learner_of(s), plain_gradient(groups, average))


@pytest.mark.parametrize("average", AVERAGES)
def test_running_out_of_memory_in_a_later_call_keeps_the_earlier_ones(average):
    learner, groups = tiny.learner(tiny.model(), {"algorithm.average": average}), uneven_groups()
    learner.plan = MemoryPlan(110, 64, False)

    def refuse_large(gradient):  # in the backward pass, when a part of the gradient is there
        if gradient.shape[1] > 70:
            raise torch.OutOfMemoryError

    def watch(_module, _inputs, output):
        output.register_hook(refuse_large)

    learner.policy.model.model.layers[0].mlp.register_forward_hook(watch)
    step, sizes = tiny.new_step(learner.run), []
    for part in (groups[:1], groups[1:3], groups[3:]):
        learner.backward(part, step=step)
        sizes.append(learner.plan.tokens)
    assert sizes == [110, 55, 55]
    assert_gradient(learner, plain_gradient(groups, average))


def test_running_out_of_memory_in_a_users_loss_shrinks_the_micro_batches():
    def hungry(logprobs, old, advantages):
        if len(logprobs) > 30:
            raise torch.OutOfMemoryError
        return -logprobs * advantages

    learner = tiny.learner(tiny.model(), {"algorithm.loss": hungry})
    learner.plan = MemoryPlan(220, 64, False)
    learner.backward(uneven_groups(), step=tiny.new_step(learner.run))
    assert learner.plan.tokens < 220
    assert learner.has_gradient


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_gradient_survives_offloading_between_calls(dtype):
    staying, moving = (tiny.learner(tiny.model(), {"trainer.dtype": dtype}) for _ in range(2))
    groups = uneven_groups()
    for learner in (staying, moving):
        step = tiny.new_step(learner.run)
        for part in (groups[:1], groups[1:]):
            learner.backward(part, step=step)
            if learner is moving:
                learner.optimizer.offload(keep_gradient=learner.has_gradient)
                learner.optimizer.restore()
    actual, expected = moving.optimizer.gradients(), staying.optimizer.gradients()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert naive.relative_error(actual, plain_gradient(groups)) < 0.1


def test_each_sample_is_scored_under_its_own_distribution():
    drawn = [
        SamplingParams(24, temperature=0.6),
        SamplingParams(24, top_k=5),
        SamplingParams(24, top_p=0.7),
        SamplingParams(24, temperature=1.3, top_k=9, top_p=0.8),
        SamplingParams(24, temperature=0.0, top_k=5),
        SamplingParams(24, temperature=0.6),
        SamplingParams(24),
    ]
    groups = tiny.made_up_groups(SHAPES)
    for sample, sampling in zip(samples_of(groups), drawn, strict=True):
        sample.sampling = sampling
    learner = tiny.learner(tiny.model())
    learner.backward(groups)
    assert_gradient(learner, plain_gradient(groups))


def test_demonstrations_and_greedy_samples_get_the_cross_entropy(tiny_model):
    rows = [{"prompt": "w10 w11"}, {"prompt": "w12"}]
    with tiny.session(tiny_model, {"rollout.temperature": 0.5, "rollout.top_k": 3}) as session:
        given = session.demonstrations(rows, ["w20 w21 w22", ["w30", "w31 w32"]])
        greedy = session.sample(rows, temperature=0, samples=1)
        for sample in samples_of(greedy):
            sample.advantage = 1.0
        assert session.forward_backward(given + greedy)["logprob_gap"] is None

        model = tiny.model()
        pairs = [(g.prompt.token_ids, s.token_ids) for g in given + greedy for s in g.samples]
        logits = torch.cat([naive.response_logits(model, *pair) for pair in pairs])
        targets = torch.tensor([token for _, response in pairs for token in response])
        loss = torch.nn.functional.cross_entropy(logits, targets)
        assert_gradient(tiny.learner_of(session), naive.gradient_of(model, loss))


@pytest.mark.parametrize("cap", [1.0, 5.0])
def test_the_importance_weight_is_capped_where_the_config_says(cap):
    groups = tiny.made_up_groups(SHAPES)
    learner = tiny.learner(tiny.model(), {"algorithm.max_importance_weight": cap})
    learner.backward(groups)
    assert_gradient(learner, plain_gradient(groups, cap=cap))
    assert naive.relative_error(learner.optimizer.gradients(), plain_gradient(groups)) > 0.05


# A node is (its number of tokens, whether it has targets, its children).
lengths = st.integers(1, 6)
leaves = st.tuples(lengths, st.just(True), st.just([]))


def above(nodes):
    return st.tuples(lengths, st.booleans(), st.lists(nodes, min_size=1, max_size=3))


deep_shapes = st.lists(above(above(leaves | above(leaves))), min_size=1, max_size=2)


def deep_examples(shapes):
    rng, numbers = np.random.default_rng(0), iter(range(10**6))

    def build(length, is_scored, children):
        tokens, token_ids = rng.integers(tiny.VOCABULARY, size=(2, length))
        advantages, weights = rng.normal(size=(2, length)).astype(np.float32)
        yes, unknown = np.ones(length, np.bool_), np.full(length, np.nan, np.float32)
        targets = Targets(
            next(numbers),
            length,
            np.arange(length),
            token_ids,
            yes,
            advantages,
            weights,
            unknown,
            ~yes,
            unknown,
        )
        return Tree(tokens, [build(*child) for child in children], targets if is_scored else None)

    return [Example(build(*shape), SamplingParams(1)) for shape in shapes]


def contexts(trees):
    """For each node that has targets: their number, and all the tokens up to the node's end."""
    return sorted(
        (path[-1].targets.sample, [token for node in path for token in node.tokens])
        for path in naive.paths(trees)
        if path[-1].targets is not None
    )


@given(deep_shapes, st.integers(1, 4), st.integers(1, 40))
def test_every_target_of_a_deep_tree_is_scored_once_in_its_context(shapes, ranks, budget):
    examples = deep_examples(shapes)
    shares = divide_among_ranks(examples, ranks)
    batches = [batch for share in shares for batch in micro_batches(share, budget)]
    whole, parts = [x.tree for x in examples], [tree for batch in batches for tree in batch.trees]
    assert contexts(parts) == contexts(whole)
    for batch in batches:
        nodes = [node for tree in batch.trees for node in tree.nodes()]
        is_one_sequence = sum(not node.children for node in nodes) == 1
        assert sum(tree.size for tree in batch.trees) <= budget or is_one_sequence

    # Splitting must not show a teacher what follows an id that it lacks.
    assert sum(_readable(t, 80).sum() for t in parts) == sum(_readable(t, 80).sum() for t in whole)


@settings(max_examples=5)
@given(deep_shapes, st.integers(1, 3), st.integers(8, 30))
def test_a_deep_tree_has_the_gradient_of_its_sequences(shapes, ranks, budget):
    examples, model = deep_examples([(2, True, shapes)]), tiny.model()
    trees = [example.tree for example in examples]
    targets = [path[-1].targets for path in naive.paths(trees) if path[-1].targets is not None]
    factors = torch.tensor(np.concatenate([t.advantages * t.weights for t in targets]))
    token_ids = np.concatenate([t.token_ids for t in targets])
    loss = -(factors * naive.chosen(naive.tree_logits(model, trees), token_ids)).sum()

    learner = tiny.learner(tiny.model())
    learner.plan = MemoryPlan(budget, 16, False)
    for share in divide_among_ranks(examples, ranks):
        learner.forward_backward(Batch(share, earlier_share=1.0))  # as ranks add theirs
    assert_gradient(learner, naive.gradient_of(model, loss))


def with_everything(
    logprobs,
    old,
    advantages,
    token_ids,
    entropy,
    sampler_logprobs,
    teacher_logprobs,
    *,
    reference_logprobs=None,
):
    factor = advantages + token_ids % 3 + sampler_logprobs - old
    factor = factor + teacher_logprobs - 2 * reference_logprobs
    return -factor * logprobs - 5 * entropy**2


def test_a_users_loss_gets_the_inputs_that_it_names():
    groups = tiny.taught(tiny.made_up_groups(SHAPES), "teacher", "reference")
    groups[1].samples[0].advantage = 0.0  # which this loss does not make useless
    model, teacher, reference = (tiny.model(seed=seed) for seed in (0, 7, 8))
    teachers = {
        "teacher": tiny.guide(tiny.model(seed=7), {"mode": "scores"}),
        "reference": tiny.guide(tiny.model(seed=8), {"mode": "scores"}, "reference"),
    }
    run = {"algorithm.loss": with_everything, "rollout.temperature": 0.8}
    learner = tiny.learner(tiny.model(), run, teachers=teachers)
    learner.plan = MemoryPlan(25, 7, False)
    learner.backward(groups)

    losses = []
    for group in groups:
        for sample in group.samples:
            pair, ids = (group.prompt.token_ids, sample.token_ids), sample.token_ids
            logits = naive.response_logits(model, *pair) / 0.8
            values, sampler = naive.chosen(logits, ids), torch.tensor(sample.logprobs)
            theirs, initial = (
                naive.chosen(naive.response_logits(other, *pair), ids).detach()
                for other in (teacher, reference)
            )
            inputs = (torch.tensor(ids), Categorical(logits=logits).entropy(), sampler, theirs)
            loss = with_everything(
                values, values.detach(), sample.advantage, *inputs, reference_logprobs=initial
            )
            losses.append((values.detach() - sampler).exp().clamp(max=2) * loss)
    assert_gradient(learner, naive.gradient_of(model, torch.cat(losses).mean()))


def test_a_teacher_that_only_scores_adds_no_loss():
    groups = tiny.taught(tiny.made_up_groups(SHAPES))
    teachers = {"teacher": tiny.guide(tiny.model(seed=7), {"mode": "scores"})}
    learner = tiny.learner(tiny.model(), teachers=teachers)
    _, reverse_kl = naive.distillation(tiny.model(), tiny.model(seed=7), groups, "sampled")
    assert learner.backward(groups)["opd_reverse_kl"] == pytest.approx(reverse_kl, rel=1e-4)
    assert_gradient(learner, plain_gradient(groups))


@pytest.mark.parametrize(
    "loss",
    [
        lambda entropy, token_ids, sampler_logprobs: -sampler_logprobs * entropy,
        lambda logprobs, old, advantages, entropy=0.01: -advantages * logprobs * entropy * 100,
        lambda logprobs, old, advantages, **others: -advantages * logprobs * (1 + len(others)),
    ],
    ids=["three arguments of any names", "a default of its own", "any keywords"],
)
def test_a_loss_that_asks_for_nothing_more_gets_nothing_more(loss):
    groups, learner = (
        tiny.made_up_groups(SHAPES),
        tiny.learner(tiny.model(), {"algorithm.loss": loss}),
    )
    learner.backward(groups)
    assert_gradient(learner, plain_gradient(groups))


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda a, b, c, teacher_logprobs: a, "the run has no teacher"),
        (lambda a, b, c, reference_logprobs: a, r"reference\.weight is 0"),
        (lambda a, b, c, logits: a, r"(?s)algorithm\.loss failed.*logits"),
    ],
)
def test_a_loss_that_asks_for_what_the_run_lacks_is_refused(tiny_model, loss, message):
    with pytest.raises(RollwiseError, match=message):
        tiny.session(tiny_model, {"algorithm.loss": loss})
