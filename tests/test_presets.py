"""Each preset against its paper's formula, written out for one group with plain loops."""

import copy
import statistics

import numpy as np
import pytest
import torch

import naive
import tiny
from rollwise import RollwiseError
from rollwise.algorithms.advantages import Estimator, length_penalty
from rollwise.config.algorithm import PRESETS
from rollwise.learner.micro_batches import MicroBatch
from rollwise.learner.totals import TokenValues, Totals
from rollwise.records import Group, Prompt, Sample

REWARDS, MAX_TOKENS = [1.0, 0.0, 0.25, 1.0], 10
# Each token's ratio of the present policy to the old one, on both sides of every clip.
RATIOS = [[1.0, 1.25], [0.7, 1.1, 6.0], [1.0002], [1.5, 0.9, 0.95, 0.75, 1, 1, 1, 1, 1]]
MEAN, SPREAD, G = statistics.mean(REWARDS), statistics.stdev(REWARDS), len(REWARDS)
NORMALISED = [(reward - MEAN) / SPREAD for reward in REWARDS]
TOKENS = sum(map(len, RATIOS))


def ppo(ratio, advantage, low=0.2, high=0.2):
    return torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)


def grpo(ratios, logprobs):
    """DeepSeekMath, without its KL term. Over one group, REINFORCE++ is the same."""
    return sum(ppo(r, a).mean() for r, a in zip(ratios, NORMALISED, strict=True)) / G


def dr_grpo(ratios, logprobs):
    return (
        sum(ppo(r, x - MEAN).sum() for r, x in zip(ratios, REWARDS, strict=True)) / G / MAX_TOKENS
    )


def dapo(ratios, logprobs):
    shaped = [*REWARDS[:3], REWARDS[3] + ((10 - 2) - 9) / 2]  # 9 tokens, with a cache of 2
    advantages = [(x - statistics.mean(shaped)) / statistics.stdev(shaped) for x in shaped]
    return sum(ppo(r, a, high=0.28).sum() for r, a in zip(ratios, advantages, strict=True)) / TOKENS


def rloo(ratios, logprobs):
    baselines = [(sum(REWARDS) - reward) / (G - 1) for reward in REWARDS]
    return sum((x - b) * p.sum() for x, b, p in zip(REWARDS, baselines, logprobs, strict=True)) / G


def gspo(ratios, logprobs):
    whole = [r.prod() ** (1 / len(r)) for r in ratios]
    return sum(ppo(s, a, 3e-4, 4e-4) for s, a in zip(whole, NORMALISED, strict=True)) / G


def cispo(ratios, logprobs):
    terms = zip(ratios, NORMALISED, logprobs, strict=True)
    return sum((r.detach().clamp(max=5) * a * p).sum() for r, a, p in terms) / TOKENS


PAPERS = {f.__name__: f for f in (grpo, dr_grpo, dapo, rloo, gspo, cispo)} | {"reinforce++": grpo}


def scored(rewards, lengths=None, **fields):
    lengths = lengths or [1] * len(rewards)
    samples = [Sample(0, reward=reward, finish="stop", **fields) for reward in rewards]
    for sample, length in zip(samples, lengths, strict=True):
        sample.extend([0] * length, [0.0] * length, 0)
    return Group(Prompt("", [1, 2]), samples)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_is_its_papers_objective(preset):
    settings = {"algorithm.preset": preset, "rollout.max_tokens": MAX_TOKENS}
    lengths = list(map(len, RATIOS))
    logits = torch.randn(TOKENS, 5, generator=torch.Generator().manual_seed(0), requires_grad=True)
    logprobs = logits.log_softmax(-1)[:, 0]
    changes = torch.tensor([ratio for ratios in RATIOS for ratio in ratios]).log()
    old = logprobs.detach() - changes * (preset != "rloo")  # which is for one update only
    expected = -PAPERS[preset]((logprobs - old).exp().split(lengths), logprobs.split(lengths))

    group = scored(REWARDS, lengths)
    old_logprobs = [values.numpy() for values in old.split(lengths)]
    for sample, values in zip(group.samples, old_logprobs, strict=True):
        sample.logprobs = values.tolist()
    run = tiny.config(settings)
    Estimator(run)([group])
    step = tiny.new_step(run)  # which is past its first update
    step.batches_to_score(tiny.sampled_under(run, [group]))
    parts = [TokenValues(n, np.arange(len(x)), x) for n, x in enumerate(old_logprobs)]
    step.record_old_logprobs([Totals(old_logprobs=parts)])
    step.record_update(norm=1.0)
    (batch,) = step.batches_to_train([group])
    objective = tiny.objective(MicroBatch(batch.examples), settings)
    chunks = [slice(0, 4), slice(4, TOKENS)]
    for rows in chunks if objective.needs_preview else ():
        objective.preview(logits[rows].detach(), rows)
    loss = sum(objective(logits[rows], rows) for rows in chunks)

    if preset != "rloo":  # whose paper gives a gradient, and no loss
        assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
    gradients = [torch.autograd.grad(value, logits)[0] for value in (loss, expected)]
    assert gradients[1].norm() > 0
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-6)


def advantages(settings, *groups):
    Estimator(tiny.config(settings))(groups)
    return [sample.advantage for group in groups for sample in group.samples]


def test_a_batch_baseline_works_with_one_sample_a_prompt():
    groups = (scored([reward]) for reward in (1, 0, None, 0, 0))
    found = advantages({"algorithm.preset": "reinforce++"}, *groups)
    assert found == pytest.approx([1.5, -0.5, 0, -0.5, -0.5], abs=1e-5)
    with pytest.raises(RollwiseError, match=r"rollout\.samples of 2 or more"):
        tiny.train({"model": "m", "reward": "math", "data.train": "t", "rollout.samples": 1})


def test_leaving_one_out_does_not_blow_up_or_count_the_unscored():
    rloo = {"algorithm.preset": "rloo"}
    assert advantages(rloo, scored([0.35] * 7 + [0])) == pytest.approx([0.05] * 7 + [-0.35])
    assert advantages(rloo, scored([1, None, 0])) == [1, 0, -1]


def test_the_length_penalty():
    assert [length_penalty(n, 100, 0.2) for n in (10, 80, 90, 100)] == [0, 0, -0.5, -1]


def test_settings_override_their_preset():
    algorithm = tiny.config({"algorithm.preset": "dapo", "algorithm.resample": 0}).algorithm
    assert (algorithm.clip_high, algorithm.resample) == (0.28, 0)


@pytest.mark.parametrize("preset", ["grpo", "gspo", "cispo"])
def test_several_updates_are_those_of_a_plain_loop(tiny_model, preset):
    settings = {"algorithm.preset": preset, "optim.lr": 3e-3, "trainer.micro_batch_tokens": 20}
    reference, groups = tiny.model(), tiny.generate(tiny.engine(tiny.model()), [5, 9, 3, 4], 3, 9)
    for place, sample in enumerate(s for group in groups for s in group.samples):
        sample.advantage = (-1.0) ** place
    with tiny.session(tiny_model, settings) as session:
        session.compute_old_logprobs(groups[2:])
        for part in [groups[:2], groups[2:]] * 2:
            session.forward_backward(part)
            metrics = session.optim_step(sync=False)
        trained = dict(tiny.learner_of(session).weights())
    assert metrics["logprob_gap_max"] < 1e-4
    assert 0 < metrics["clipped"] < 1

    adamw = torch.optim.AdamW(reference.parameters(), 3e-3, weight_decay=0)
    for part in [groups[:2], groups[2:]] * 2:
        samples, total = [sample for group in part for sample in group.samples], 0
        for sample, now in zip(samples, naive.logprobs(reference, part), strict=True):
            ratios, a = (now - torch.tensor(sample.logprobs)).exp(), sample.advantage
            if preset == "cispo":
                tokens = sum(len(s.token_ids) for s in samples)
                total += (ratios.detach().clamp(max=5) * a * now).sum() / tokens
            elif preset == "gspo":
                total += ppo(ratios.log().mean().exp(), a, 3e-4, 4e-4) / len(samples)
            else:
                total += ppo(ratios, a).mean() / len(samples)
        adamw.zero_grad()
        (-total).backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        adamw.step()
    start = dict(tiny.model().named_parameters())
    moves = [
        {name: weight.detach() - start[name].detach() for name, weight in weights}
        for weights in (trained.items(), reference.named_parameters())
    ]
    assert naive.relative_error(*moves) < 1e-2


def test_the_entropy_bonus_has_a_gradient_even_without_advantages():
    reference, groups = tiny.model(), tiny.made_up_groups([(4, [5])])
    (sample,) = groups[0].samples
    sample.advantage = 0.0
    learner = tiny.learner(copy.deepcopy(reference), {"algorithm.entropy_bonus": 0.5})
    learner.backward(groups, version=0)
    logits = reference(torch.tensor([groups[0].prompt.token_ids + sample.token_ids])).logits[
        0, 3:-1
    ]
    (-0.5 * torch.distributions.Categorical(logits=logits).entropy().mean()).backward()
    expected = {name: parameter.grad for name, parameter in reference.named_parameters()}
    assert naive.relative_error(learner.optimizer.gradients(), expected) < 1e-4


def test_a_masked_truncated_sample_stays_in_the_baseline_and_out_of_the_loss():
    (group,) = tiny.made_up_groups([(4, [5, 9, 2])])
    for sample, reward in zip(group.samples, (1, 0, 1), strict=True):
        sample.reward, sample.finish = reward, "stop" if reward else "length"
    assert advantages({"algorithm.mask_truncated": True}, group)[0] > 0
    learner = tiny.learner(tiny.model())
    assert learner.backward([group], version=0)["trained_tokens"] == 7
    expected = naive.gradients(tiny.model(), [group.with_samples(group.samples[::2])])
    assert naive.relative_error(learner.optimizer.gradients(), expected) < 1e-4


def test_dynamic_sampling_fills_the_batch_with_groups_that_differ(run_settings, monkeypatch):
    def reward(response, prompt):
        return tiny.low_words(response) * (len(prompt.split()) % 2)

    trained = []

    def spy(groups, step):
        trained.append([g for g in groups if not g.samples[0].ignored])

    tiny.before_each_update(monkeypatch, spy)
    metrics = tiny.train(run_settings | {"reward": reward, "algorithm.preset": "dapo"}).metrics
    assert [len(groups) for groups in trained] == [4, 4, 4]
    assert not any(group.is_flat for groups in trained for group in groups)
    assert max(line["groups"] for line in metrics) > 4
    assert max(line["zero_advantage"] for line in metrics) > 0


def test_a_users_own_advantage_and_loss_are_used(run_settings):
    def ranks(rewards):
        return [np.argsort(np.argsort(group)) - 1.5 for group in rewards]

    def backwards(logprobs, old, advantages):
        return logprobs * advantages

    own = {"algorithm.advantage": ranks, "algorithm.loss": backwards, "steps": 8}
    result = tiny.train(run_settings | own)
    assert result.metrics[-1]["reward"] < result.metrics[0]["reward"] / 2
    assert '"advantage": -1.5' in (result.output / "samples.jsonl").read_text()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algorithm.loss": "ppo"}, "loss is clip, sequence_clip, cispo or"),
        ({"algorithm.loss": lambda a, b, c: a.sum()}, "one differentiable loss for each token"),
        ({"algorithm.loss": lambda a, b, c: 1 / 0}, "(?s)algorithm.loss failed.*ZeroDivision"),
        ({"algorithm.advantage": lambda rewards: [[0]]}, "a list for each group"),
        ({"algorithm.minibatches": 5}, "more than rollout.prompts"),
        ({"epochs": 2}, "either steps or epochs"),
    ],
)
def test_a_bad_algorithm_is_refused(run_settings, settings, message):
    with pytest.raises(RollwiseError, match=message):
        tiny.train(run_settings | settings)


def test_epochs_decide_the_steps_and_can_be_raised(run_settings):
    del run_settings["steps"]
    assert len(tiny.train(run_settings | {"epochs": 0.5}).metrics) == 2
    assert len(tiny.train(run_settings | {"epochs": 2}).metrics) == 6
