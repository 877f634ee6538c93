"""Attention with sinks, with heads that differ by layer, and with narrow values, when packed."""

import copy

import pytest
import torch

import naive
import tiny
from rollwise.device.accelerator import Accelerator
from rollwise.learner.memory import MemoryPlan
from rollwise.learner.mesh import Mesh
from rollwise.learner.sharding import whole
from rollwise.model.attention import Scoring, SegmentLayout
from rollwise.model.packing import Pack, Tree

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = [pytest.mark.gpu] if DEVICE.type == "cuda" else []
SHAPES = [(11, [4, 20, 1]), (1, [9, 3])]
WINDOWS = {"sliding_window": tiny.WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "gpt_oss": {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2, **WINDOWS},
    "gemma4_text": {
        **WINDOWS,
        "num_hidden_layers": 4,
        "layer_types": 2 * WINDOWS["layer_types"],
        "num_kv_shared_layers": 2,
        "head_dim": 8,
        "global_head_dim": 16,
        "vocab_size_per_layer_input": tiny.VOCABULARY,
        "hidden_size_per_layer_input": 8,
        "final_logit_softcapping": 3.0,
    },
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "first_k_dense_replace": 2,
        "kv_lora_rank": 16,
        "q_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
    },
}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_learner_packs_them_and_the_engine_samples_from_them(family):
    reference, groups = tiny.model(family, **FAMILIES[family]), tiny.made_up_groups(SHAPES)
    learner = tiny.learner(copy.deepcopy(reference))
    assert learner.policy.support.reason == ""
    assert learner.policy.support.paged == (family != "deepseek_v3")
    expected = naive.gradients(reference, groups)
    for recompute in (False, True):
        learner.plan = MemoryPlan(999, 16, recompute)
        learner.policy.recompute_activations(recompute)
        learner.backward(groups, version=0)
        actual = learner.optimizer.gradients()
        for name, gradient in expected.items():
            assert (actual[name] - gradient).norm() <= 1e-4 * gradient.norm(), name
    sampled = tiny.generate(tiny.engine(reference), [1, 9], samples=2, max_tokens=8)
    assert naive.gaps(reference, sampled).max() < 1e-4


def test_keys_that_layers_share_get_their_gradients_under_fsdp(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    reference = tiny.model("gemma4_text", **FAMILIES["gemma4_text"])
    groups, settings = tiny.made_up_groups(SHAPES), {"trainer.activation_checkpointing": True}
    mesh = Mesh.join(torch.distributed.HashStore(), 0, 1, 1, tiny.device(tiny.config()), 120)
    try:
        learner = tiny.learner(copy.deepcopy(reference), settings, mesh)
        learner.backward(groups, version=0)
        actual = {name: whole(value) for name, value in learner.optimizer.gradients().items()}
    finally:
        torch.distributed.destroy_process_group()
    assert naive.relative_error(actual, naive.gradients(reference, groups)) < 1e-4


@pytest.mark.parametrize(
    ("heads", "kv_heads", "key_dim", "value_dim", "window", "dtype"),
    [
        pytest.param(2, 1, 24, 16, 20, torch.float32, marks=ON_GPU),
        pytest.param(64, 8, 64, 64, 128, torch.bfloat16, marks=pytest.mark.gpu),
        pytest.param(16, 16, 192, 128, 0, torch.bfloat16, marks=pytest.mark.gpu),
        pytest.param(4, 1, 256, 256, 128, torch.bfloat16, marks=pytest.mark.gpu),
        pytest.param(8, 1, 512, 512, 0, torch.bfloat16, marks=pytest.mark.gpu),
    ],
)
def test_the_kernels_take_sinks_and_any_width(heads, kv_heads, key_dim, value_dim, window, dtype):
    pytest.importorskip("triton")
    from rollwise.model.tile_attention import TileLayout

    scale = 1 if dtype == torch.float32 else 9  # the interpreter is slow
    trees = [Tree([0] * 20 * scale, [Tree([0] * 3), Tree([0] * 35 * scale)]), Tree([0] * 2)]
    pack, scoring = Pack.of(trees), Scoring(key_dim**-0.5, window)
    torch.manual_seed(0)
    shapes = [(heads, key_dim), (kv_heads, key_dim), (kv_heads, value_dim), (heads, value_dim)]
    *inputs, upstream = (
        torch.randn(len(pack.tokens), *shape).to(DEVICE, dtype) for shape in shapes
    )
    inputs.append((2 + torch.randn(heads)).to(DEVICE, dtype))

    def results(layout, precision):
        *tensors, sinks = leaves = [t.detach().to(precision).requires_grad_() for t in inputs]
        output = layout.attend(None, *tensors, scoring, sinks)
        return output.detach(), *torch.autograd.grad(output, leaves, upstream.to(precision))

    actual = results(TileLayout(pack, Accelerator(DEVICE, dtype)), dtype)
    for pair in zip(actual, results(SegmentLayout(pack), torch.float32), strict=True):
        assert naive.relative_error(*pair) < (1e-5 if dtype == torch.float32 else 1e-2)
