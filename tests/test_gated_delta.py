"""Models with Gated DeltaNet layers on the fast path, against their own code."""

import copy
import dataclasses
import random

import pytest
import torch

import naive
import tiny
from rollwise.device.accelerator import Accelerator
from rollwise.learner.memory import MemoryPlan
from rollwise.learner.mesh import Mesh
from rollwise.learner.sharding import whole
from rollwise.model import gated_delta_torch
from rollwise.model.attention import delta_plan
from rollwise.model.gated_delta import DeltaStates, gated_delta_over_pack
from rollwise.model.packing import Pack, Tree
from rollwise.model.policy import Policy
from rollwise.model.support import AttentionLayer, DeltaLayer, probe_support

CPU = Accelerator(torch.device("cpu"), torch.float32)
FAMILIES = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"]
SHAPES = [(70, [3, 1, 66]), (1, [5, 2]), (2, [9])]


def hybrid(family="qwen3_5_text", **changes):
    """Its states fade slowly, so that one which is lost or leaks shows many tokens later."""
    settings = tiny.ARCHITECTURES["qwen3_next"] | {"linear_value_head_dim": 12}
    if family != "qwen3_next":
        sections = {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
        settings["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, **sections}
    model = tiny.model(family, **settings | changes)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data = torch.linspace(-6, 1, len(parameter))
    return model


def tree(shape, rng):
    """From (tokens, child, child, ...), or from the tokens of a leaf."""
    length, *children = shape if isinstance(shape, tuple) else (shape,)
    tokens = [rng.randrange(tiny.VOCABULARY) for _ in range(length)]
    return Tree(tokens, [tree(child, rng) for child in children], targets=True)


def deep_trees():
    """Some nodes are shorter than the convolution, and some end at or just past a chunk's end."""
    rng = random.Random(0)
    shapes = [(65, (1, (1, 4, (2, 70, 1)), 3), 64), 2, (0, 5, (1, 1, 2))]
    return [tree(shape, rng) for shape in shapes]


def logits_and_gradients(model, logits):
    model.zero_grad()
    torch.manual_seed(0)
    (logits.log_softmax(-1) * torch.randn_like(logits)).sum().backward()
    return logits.detach(), {name: p.grad.clone() for name, p in model.named_parameters()}


def assert_close_by_name(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert naive.relative_error(actual[name], expected[name]) < 1e-4, name


def test_the_probe_describes_each_layer_and_leaves_the_model_as_it_was():
    model, ids = hybrid(), torch.tensor([[5, 6, 7]])
    before = model(input_ids=ids).logits
    support = probe_support(model)
    delta, attention = support.layers
    assert delta == DeltaLayer("model.layers.0.linear_attn", 2, 4, 8, 12, 4, 80)
    assert attention == AttentionLayer("model.layers.1.self_attn", 4, 2, 16, 16, attention.scoring)
    assert support.attention_layers == (attention,)
    assert torch.equal(model(input_ids=ids).logits, before)


@pytest.mark.parametrize("family", FAMILIES)
def test_deep_trees_match_their_sequences(family):
    reference, trees = hybrid(family), deep_trees()
    expected, expected_gradients = logits_and_gradients(
        reference, naive.tree_logits(reference, trees)
    )
    policy = Policy(copy.deepcopy(reference), probe_support(reference), CPU)
    assert policy.support.fast
    actual, gradients = logits_and_gradients(policy.model, policy.logits(policy(trees)))
    assert naive.relative_error(actual, expected) < 1e-4
    assert_close_by_name(gradients, expected_gradients)


@pytest.mark.parametrize("recompute", [False, True])
def test_the_learners_gradients_match(recompute):
    reference, groups = hybrid(), tiny.made_up_groups(SHAPES)
    learner = tiny.learner(copy.deepcopy(reference))
    learner.plan = MemoryPlan(999, 16, recompute)
    learner.policy.recompute_activations(recompute)
    learner.backward(groups, version=0)
    assert_close_by_name(learner.optimizer.gradients(), naive.gradients(reference, groups))


def test_the_gradients_of_adapters_match_the_models_own_code():
    learners = [
        tiny.learner(hybrid(), {"lora.rank": 3, "trainer.fast_path": fast})
        for fast in (True, False)
    ]
    for learner in learners:
        torch.manual_seed(0)
        for name, parameter in learner.policy.model.named_parameters():
            if "lora_B" in name:
                parameter.data.normal_(0, 0.05)
    packed, plain = learners
    groups = tiny.made_up_groups(SHAPES)
    packed.backward(groups, version=0)
    expected = naive.gradients(plain.policy.model, groups)
    assert any("in_proj_qkv" in name for name in expected)
    assert_close_by_name(packed.optimizer.gradients(), expected)


def test_gradients_match_under_fsdp(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    reference, groups = hybrid(), tiny.made_up_groups(SHAPES)
    mesh = Mesh.join(torch.distributed.HashStore(), 0, 1, 1, CPU, 120)
    try:
        settings = {"trainer.activation_checkpointing": True}
        learner = tiny.learner(copy.deepcopy(reference), settings, mesh)
        learner.backward(groups, version=0)
        actual = {name: whole(value) for name, value in learner.optimizer.gradients().items()}
    finally:
        torch.distributed.destroy_process_group()
    assert_close_by_name(actual, naive.gradients(reference, groups))


def test_no_sample_depends_on_one_that_is_packed_before_it():
    model = hybrid()
    policy = Policy(model, probe_support(model), CPU)

    def later_samples(token):
        first = Tree([7] * 5, [Tree([token] * 9), Tree([8] * 9, targets=True)])
        return policy([Tree([token] * 3), first, Tree([token] * 3), Tree([9] * 4, targets=True)])

    assert torch.equal(later_samples(10), later_samples(11))


@pytest.mark.parametrize("leaking", ["state", "convolution"])
def test_the_probe_notices_a_leak_between_samples(monkeypatch, leaking):
    def in_a_row(pack):
        chained = [segment._replace(parent=i - 1) for i, segment in enumerate(pack.segments)]
        return dataclasses.replace(pack, segments=chained)

    def leaky_plan(pack, device):
        right, wrong = (gated_delta_torch.WavePlan(each, device) for each in (pack, in_a_row(pack)))
        plan, convolution = (wrong, right) if leaking == "state" else (right, wrong)
        plan._previous_rows = convolution._previous_rows
        return plan

    monkeypatch.setattr("rollwise.model.attention.WavePlan", leaky_plan)
    assert probe_support(hybrid()).reason == "packing changes its logits"


def test_the_engine_reports_the_models_logprobs():
    reference = hybrid()
    groups = tiny.generate(tiny.engine(reference), [1, 9], samples=2, max_tokens=6)
    assert naive.gaps(reference, groups).max() < 1e-4


def layer_inputs(module, tokens):
    heads = (tokens, module.num_v_heads)
    return torch.randn(tokens, module.conv_dim), -0.05 * torch.rand(heads), torch.rand(heads)


@torch.no_grad()
def test_a_sequence_goes_on_from_the_states_that_were_returned():
    module = hybrid().model.layers[0].linear_attn
    inputs = layer_inputs(module, 80)

    def run(trees, rows, initial=None):
        plan = delta_plan(Pack.of(trees), CPU)
        return gated_delta_over_pack(module, *(t[rows] for t in inputs), plan, True, initial)

    whole, states = run([Tree([0] * 70, [Tree([0] * 2, [Tree([0] * 7), Tree([0])])])], slice(80))
    assert torch.equal(states.conv[3], inputs[0][[70, 71, 79]])
    initial = DeltaStates(*(part[[0, 1]] for part in states))
    rows = [70, 71, 79]
    resumed, finals = run([Tree([0] * 2), Tree([0])], rows, initial)
    torch.testing.assert_close(resumed, whole[rows])
    torch.testing.assert_close(tuple(finals), tuple(part[[1, 3]] for part in states))
