"""Gemma and gpt-oss in the embedded engine: windows, sinks, and layers that share their keys."""

import asyncio
import copy

import pytest
import torch

import naive
import tiny
from rollwise.engines.embedded.cache import page_bytes
from rollwise.engines.embedded.pages import PAGE
from rollwise.errors import RollwiseError
from rollwise.model.support import probe_support
from test_packed_families import FAMILIES, WINDOWS
from test_state_slots import shrink

pytest.importorskip("triton")

from rollwise.engines.embedded import graphs, matmuls
from test_kernels import DEVICE, EXACT, ON_GPU
from test_state_kernels import assert_within_bfloat16_noise

GEMMA4 = FAMILIES["gemma4_text"] | {"use_double_wide_mlp": True}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
MODELS = {
    "gpt-oss": ("gpt_oss", FAMILIES["gpt_oss"]),
    "gemma 3": ("gemma3_text", WINDOWS | {"head_dim": 16, "query_pre_attn_scalar": 4}),
    "gemma 4": ("gemma4_text", GEMMA4),
    "gemma 4 without per-layer embeddings": (
        "gemma4_text",
        GEMMA4 | {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0},
    ),
    "gemma 4 with experts": (
        "gemma4_text",
        GEMMA4
        | GEMMA4_EXPERTS
        | {"moe_intermediate_size": 16, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
}
WIDE = {
    "gpt-oss": {"head_dim": 64, "num_attention_heads": 16, "hidden_size": 320},
    "gemma 3": {"head_dim": 256, "query_pre_attn_scalar": 256},
    "gemma 4": {"head_dim": 256, "global_head_dim": 512, "hidden_size_per_layer_input": 256},
}


def model(name, **changes):
    family, settings = MODELS[name]
    made = tiny.model(family, **settings | changes)
    for index, layer in enumerate(made.model.layers):
        if family == "gemma4_text":
            layer.layer_scalar.fill_(0.6 + 0.2 * index)
            layer.self_attn.q_norm.weight.data /= layer.self_attn.head_dim**0.5
        if family == "gpt_oss":
            layer.mlp.experts.gate_up_proj_bias.data[:, :4] *= 100  # so that the clamps apply
    return made


@pytest.mark.parametrize("name", MODELS)
def test_samples_are_the_models_own_through_preemption(name):
    made = model(name)
    engine = tiny.engine(made, {"rollout.max_tokens": 68}, eos_ids=())
    scheduler = shrink(engine, pages=13, rows=6)
    groups = tiny.generate(engine, [1, 3, 70, 1], 2, max_tokens=68)
    assert scheduler.preemptions > 0
    assert naive.gaps(made, groups).max() < 1e-4


def test_layers_that_share_keys_have_one_cache():
    layers = probe_support(model("gemma 4")).attention_layers
    assert [layer.keys_from for layer in layers] == [None, None, layers[0].name, layers[1].name]
    assert page_bytes(layers, torch.bfloat16) == PAGE * 2 * 2 * (8 + 16) * 2


def test_a_transformers_that_shares_keys_only_with_a_cache_is_refused():
    made, other = model("gemma 4"), model("gemma 4 without per-layer embeddings")
    right = made.forward
    made.forward = lambda **inputs: (right if inputs["use_cache"] else other)(**inputs)
    with pytest.raises(RollwiseError, match="upgrade transformers"):
        probe_support(made)


@pytest.mark.usefixtures("kernels_anywhere")
@pytest.mark.parametrize(
    ("name", "own_matmuls", "fused"),
    [
        pytest.param("gpt-oss", True, True, marks=ON_GPU),
        pytest.param("gpt-oss", False, True, marks=ON_GPU),
        pytest.param("gemma 3", False, True, marks=ON_GPU),
        pytest.param("gemma 4", True, True, marks=ON_GPU),
        pytest.param("gemma 4 without per-layer embeddings", False, True, marks=ON_GPU),
        pytest.param("gemma 4 with experts", False, False, marks=ON_GPU),
    ],
)
def test_the_kernels_decode_as_the_models_own_code(name, own_matmuls, fused, monkeypatch):
    monkeypatch.setattr(matmuls, "has_shared_memory", lambda *_: own_matmuls)
    if DEVICE == "cpu":
        monkeypatch.setattr(graphs, "SMALLEST_BATCH", 2)
    made = model(name)
    engine = tiny.engine(made, EXACT)
    assert bool(engine.generator._decoder.fused) == fused
    assert naive.gaps(made, tiny.generate(engine, [1, 41], 1, max_tokens=3)).max() < 1e-4


@pytest.mark.usefixtures("kernels_anywhere")
@pytest.mark.parametrize("name", [pytest.param("gpt-oss", marks=ON_GPU)])
def test_new_weights_reach_experts_that_are_laid_out_anew(name, monkeypatch):
    monkeypatch.setattr(matmuls, "has_shared_memory", lambda *_: True)
    monkeypatch.setattr(graphs, "SMALLEST_BATCH", 2)
    made = model(name).to(DEVICE)
    engine = tiny.engine(copy.deepcopy(made), EXACT)
    for layer in made.model.layers:
        layer.mlp.experts.down_proj.data.neg_()
    asyncio.run(engine.load_weights({n: p.data for n, p in made.named_parameters()}, 1))
    assert naive.gaps(made, tiny.generate(engine, [5], 1, max_tokens=2)).max() < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "fuses"), [*((name, True) for name in WIDE), ("gemma 4", False)])
def test_on_the_gpu_the_engine_is_within_bfloat16_noise(name, fuses, monkeypatch):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "sliding_window": 100} | WIDE[name]
    assert_within_bfloat16_noise(model(name, **sizes).cuda(), fuses, monkeypatch)
