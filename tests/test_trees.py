"""The forward pass over trees of any depth, against transformers on one sequence at a time."""

import copy
import dataclasses
import functools

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.device_mesh import init_device_mesh

import naive
import tiny
from rollwise.device.accelerator import Accelerator
from rollwise.errors import RollwiseError
from rollwise.learner.mesh import Mesh
from rollwise.learner.sharding import shard
from rollwise.model.packing import InputEmbeddings, Pack, Tree
from rollwise.model.policy import Policy
from rollwise.model.support import probe_support

CPU = Accelerator(torch.device("cpu"), torch.float32)
HIDDEN = 32
PATHS = pytest.mark.parametrize("fast", [True, False], ids=["packed", "plain"])

# A node's shape is its length, its children's shapes, and letters for what it has: t for targets,
# p for positions with gaps, m for multimodal positions, e for input embeddings.
lengths = st.integers(0, 7)
extras = st.sampled_from(["t", "", "tp", "p", "te", "e", "tpe"])
shapes = st.recursive(
    st.tuples(lengths, st.just([]), extras),
    lambda below: st.tuples(lengths, st.lists(below, min_size=1, max_size=3), extras),
    max_leaves=8,
)
forests = st.lists(shapes, min_size=1, max_size=2)
LEAF = (3, [], "t")
CHAIN = (2, [(0, [(3, [(2, [LEAF, (1, [], "")], "tpe")], "t")], "t")], "")
DEEP = (4, [LEAF, (5, [(2, [], "te"), (3, [LEAF, CHAIN], "tp")], "te"), (0, [LEAF], "")], "tpe")


def grown(shape, rng):
    length, below, has = shape
    tokens = rng.integers(tiny.VOCABULARY, size=length)
    tokens.flags.writeable = False
    fields = {}
    if "t" in has:
        fields["targets"] = rng.integers(tiny.VOCABULARY, size=length)
    if "p" in has:
        fields["positions"] = rng.integers(40, size=length)
    if "m" in has:
        fields["positions"] = rng.integers(40, size=(3, length))
    if "e" in has:
        rows = rng.permutation(length)[: (length + 1) // 2]
        values = torch.tensor(rng.normal(size=(len(rows), HIDDEN)), dtype=torch.float32)
        fields["embeddings"] = InputEmbeddings(rows, values.requires_grad_())
    return Tree(tokens, [grown(child, rng) for child in below], **fields)


def forest(*tree_shapes):
    rng = np.random.default_rng(0)
    return [grown(shape, rng) for shape in tree_shapes]


def policy_of(model, fast, **options):
    support = probe_support(model, fast)
    assert support.fast == fast
    return Policy(copy.deepcopy(model), support, CPU, **options)


@functools.cache
def model_and_policy(architecture, fast):
    model = tiny.model(architecture)
    return model, policy_of(model, fast)


def gradients(loss, model, nodes):
    """Of the weights, and of the input embeddings; zeros for whatever the loss does not use."""
    weights = list(model.parameters())
    values = [node.embeddings.values for node in nodes if node.embeddings]
    for tensor in weights + values:
        tensor.grad = None
    loss.backward()
    found = [torch.zeros_like(t) if t.grad is None else t.grad for t in weights + values]
    return [g.full_tensor() if hasattr(g, "full_tensor") else g for g in found]


def assert_as_transformers(model, policy, trees):
    nodes = [path[-1] for path in naive.paths(trees)]
    targets = torch.tensor(np.concatenate([n.targets for n in nodes if n.targets is not None]))
    weights = torch.linspace(-1, 2, len(targets))
    expected = naive.tree_logits(model, trees).log_softmax(-1).gather(1, targets[:, None])[:, 0]
    actual = torch.full_like(expected, torch.nan)

    def objective(logits, rows):
        logprobs = logits.log_softmax(-1).gather(1, targets[rows, None])[:, 0]
        actual[rows] = logprobs.detach()
        return logprobs @ weights[rows]

    found = gradients(policy(trees, objective, 5), policy.model, nodes)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    for one, wanted in zip(found, gradients(expected @ weights, model, nodes), strict=True):
        assert (one - wanted).norm() <= 1e-3 * wanted.norm() + 1e-5


@given(forests)
def test_segments_describe_what_each_token_sees(tree_shapes):
    trees = forest(*tree_shapes)
    pack, visible = Pack.of(trees), naive.visibility(trees).numpy()
    nodes = [path[-1] for path in naive.paths(trees)]
    assert [node for tree in trees for node in tree.nodes()] == nodes
    assert pack.tokens.tolist() == [token for node in nodes for token in node.tokens]
    assert len(pack.tokens) == sum(tree.size for tree in trees)
    assert pack.places.tolist() == (visible.sum(1) - 1).tolist()
    for segment in pack.segments:
        seen, link = list(range(segment.start, segment.end)), segment
        for count in range(segment.range_count):
            assert count == 0 or link.range_end < seen[0]  # adjacent ranges are merged
            seen = [*range(link.range_start, link.range_end), *seen]
            link = pack.segments[link.range_head]
        assert seen == np.flatnonzero(visible[segment.end - 1]).tolist()
        readers = np.flatnonzero(visible[:, segment.start])
        assert readers.tolist() == list(range(segment.start, segment.readers_end))


@PATHS
@pytest.mark.parametrize("architecture", ["qwen3", "gemma2"])  # gemma2 has a window and soft caps
@settings(max_examples=15)
@given(forests)
def test_any_tree_gives_the_logprobs_and_gradients_of_its_sequences(
    architecture, fast, tree_shapes
):
    assert_as_transformers(*model_and_policy(architecture, fast), forest(*tree_shapes, LEAF))


@pytest.mark.parametrize(
    ("architecture", "fast"), [("gemma2", True), ("gemma2", False), ("qwen3_next", False)]
)
def test_a_deep_tree_with_gaps_and_embeddings(architecture, fast):
    assert_as_transformers(*model_and_policy(architecture, fast), forest(DEEP, CHAIN))


def test_the_kernels_window_goes_by_place_and_not_by_position(kernels_anywhere):
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("the kernels are not interpreted")
    model = tiny.model("gemma2", num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    trees = forest((5, [LEAF, (3, [(1, [], ""), (4, [], "tp")], "pe")], "tp"))
    assert_as_transformers(model, policy_of(model, True), trees)


@PATHS
def test_multimodal_positions(fast):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    model = tiny.model(
        "qwen3_5_text", head_dim=32, layer_types=["full_attention"] * 2, rope_parameters=rope
    )
    # Without its linear attention, this family can be packed.
    model._is_stateful, model._supports_attention_backend = False, True
    trees = forest((3, [(4, [LEAF, (2, [], "tp")], "me"), LEAF], "t"))
    assert_as_transformers(model, policy_of(model, fast), trees)
    with pytest.raises(RollwiseError, match="multimodal rotary"):
        model_and_policy("qwen3", fast)[1](trees)


def test_a_model_without_position_ids_refuses_explicit_positions():
    with pytest.raises(RollwiseError, match="takes no position ids"):
        policy_of(tiny.model("bloom"), False)(forest((3, [], "tp")))


@PATHS
def test_nodes_without_targets_get_no_logits(fast):
    _, policy = model_and_policy("qwen3", fast)
    assert policy([Tree([4, 5], [Tree([6]), Tree([], targets=[])])]).shape == (0, HIDDEN)


def test_every_path_replays_the_routes_of_the_nodes():
    model, rng = tiny.model("qwen3_moe"), np.random.default_rng(0)

    def routed(node):
        routes = rng.random((len(node.tokens), 2, 4)).argsort()[..., :2]
        return dataclasses.replace(node, children=list(map(routed, node.children)), routes=routes)

    def gradient(fast, recompute, replays=True):
        policy = policy_of(model, fast, replays_routes=replays)
        policy.recompute_activations(recompute)
        loss = policy(trees, lambda logits, _: logits.log_softmax(-1)[:, 9].sum(), 99)
        return torch.cat([part.flatten() for part in gradients(loss, policy.model, [])])

    trees = list(map(routed, forest(DEEP)))
    expected = gradient(fast=True, recompute=False)
    assert naive.relative_error(gradient(True, False, replays=False), expected) > 0.01
    for fast, recompute in [(True, True), (False, False), (False, True)]:
        assert naive.relative_error(gradient(fast, recompute), expected) < 1e-4


def test_a_chain_thousands_deep_costs_one_range():
    tree = Tree([5], targets=[6])
    for _ in range(4999):
        tree = Tree([5], [tree])
    pack = Pack.of([tree])
    assert tree.size == 5000
    assert [segment.range_count for segment in pack.segments] == [0, 1]
    assert pack.positions.tolist() == list(range(5000))
    assert pack.scored_rows.tolist() == [4999]


def test_a_sharded_policy_takes_deep_trees_and_embeddings(tmp_path):
    model = tiny.model("gemma2")
    policy, (tree,) = policy_of(model, True), forest(DEEP)
    for _ in range(600):
        tree = Tree([], [tree])
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        shard(policy, Mesh(device_mesh=init_device_mesh("cpu", (1,))), CPU)
        assert_as_transformers(model, policy, [tree])
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"positions": np.arange(3)}, "positions of shape"),
        ({"positions": np.zeros((2, 2), int)}, "positions of shape"),
        ({"routes": np.zeros((3, 1, 1), int)}, "3 routes"),
        ({"routes": np.zeros((2, 1, 1), int), "children": [Tree([1])]}, "some have none"),
        ({"embeddings": InputEmbeddings([0], torch.zeros(2, 4))}, "values of shape"),
        ({"embeddings": InputEmbeddings([2], torch.zeros(1, 4))}, "from 0 to 1"),
        ({"embeddings": InputEmbeddings([1, 1], torch.zeros(2, 4))}, "distinct"),
        ({"embeddings": InputEmbeddings([True, False], torch.zeros(2, 4))}, "integers"),
    ],
)
def test_a_malformed_tree_is_refused(fields, message):
    with pytest.raises(RollwiseError, match=message):
        Pack.of([Tree([4, 5], **fields)])
