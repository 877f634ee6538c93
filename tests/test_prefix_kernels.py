"""Prefill after a cached prefix on the CUDA path: on the GPU if there is one, else interpreted."""

import copy
from types import SimpleNamespace

import pytest
import torch

import naive
import tiny
from rollwise.device.accelerator import Accelerator
from rollwise.engines.embedded.cache import GatherLayout, slots_of
from rollwise.engines.embedded.extensions import ExtensionLayout
from rollwise.engines.embedded.pages import PAGE
from rollwise.engines.embedded.requests import Extension
from rollwise.engines.embedded.states import step_states
from rollwise.model.attention import Scoring
from rollwise.model.precision import cast_parameters
from test_decoding_families import WIDE as WIDE_WINDOWED
from test_decoding_families import model as windowed
from test_prefix_cache import MODELS, caching, episodes, prefilled, shrink
from test_state_slots import hybrid

pytest.importorskip("triton")

from rollwise.engines.embedded import extension_attention, graphs, probe
from test_kernels import DEVICE, EXACT, ON_GPU, TOLERANCE
from test_state_kernels import WIDE

CHECK = probe.DecodeProbe.check


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "scoring", "dtype"),
    [
        pytest.param(2, 1, 16, Scoring(0.3), torch.float32, marks=ON_GPU),
        pytest.param(2, 2, 24, Scoring(0.5, window=45, softcap=2.0), torch.float32, marks=ON_GPU),
        pytest.param(16, 8, 128, Scoring(0.1), torch.bfloat16, marks=pytest.mark.gpu),
        pytest.param(64, 8, 64, Scoring(0.1, window=128), torch.bfloat16, marks=pytest.mark.gpu),
        pytest.param(8, 2, 256, Scoring(0.1, softcap=3.0), torch.bfloat16, marks=pytest.mark.gpu),
        pytest.param(8, 1, 512, Scoring(0.05), torch.bfloat16, marks=pytest.mark.gpu),
    ],
)
def test_attention_after_a_cached_prefix(heads, kv_heads, dim, scoring, dtype, monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(extension_attention, "PROGRAMS", 16)  # two splits
    torch.manual_seed(0)
    far = 150 if dtype == torch.float32 else 7000
    pages = (torch.randperm(130) + 1).tolist()
    extensions = [
        Extension((0,) * 70, far, pages[:120]),
        Extension((0,) * 35, 0, pages[120:]),
        Extension((0,), 128, pages[:2] + pages[125:]),
    ]
    query = torch.randn(128, heads, dim, device=DEVICE, dtype=dtype)
    size = (2, 131 * PAGE, kv_heads, dim)
    keys, values = torch.full(size, torch.nan, device=DEVICE, dtype=dtype)
    expected = []
    for cache in (keys, values):
        for each in extensions:
            cache[slots_of(each.pages, each.end)] = torch.randn(each.end, *size[2:]).to(cache)
    for each, queries in zip(extensions, query[:106].split([70, 35, 1]), strict=True):
        slots, places = slots_of(each.pages, each.end), torch.arange(each.end, device=DEVICE)
        seen = (keys[slots], values[slots], scoring.visible(places[each.start :, None], places))
        expected.append(naive.attention(queries, *seen, scoring.scale, scoring.softcap))

    module = SimpleNamespace(paged_keys=keys, paged_values=values)
    plan = extension_attention.plan_tiles(extensions, 128)
    tiled = extension_attention.PagedTileLayout(*(torch.tensor(a, device=DEVICE) for a in plan))
    output = tiled.attend(module, query, keys, values, scoring)
    assert not output[106:].any()
    gathered = ExtensionLayout(extensions, Accelerator(torch.device(DEVICE), dtype))
    for found in (output[:106], gathered.attend(module, query[:106], keys, values, scoring)):
        assert naive.relative_error(found, torch.cat(expected)) < TOLERANCE[dtype]


@pytest.mark.usefixtures("kernels_anywhere")
@pytest.mark.parametrize(
    ("name", "fused"),
    [pytest.param(name, True, marks=ON_GPU) for name in MODELS]
    + [pytest.param("qwen3", False, marks=ON_GPU)],
)
def test_turns_in_the_kernels_are_the_models_own(name, fused, monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(graphs, "SMALLEST_BATCH", 1)
        monkeypatch.setattr(graphs, "PREFILL_SIZES", (4, 8))
        monkeypatch.setattr(extension_attention, "PROGRAMS", 1)
        monkeypatch.setattr(extension_attention, "MAX_PER_PASS", 1)
    if not fused:
        monkeypatch.setattr(graphs, "can_fuse", lambda *_: False)
    model = MODELS[name]()
    engine = caching(model, EXACT)
    groups = tiny.generate(engine, [7], samples=1, max_tokens=1)
    monkeypatch.setattr(tiny, "prompt", lambda _: later)
    later = SimpleNamespace(token_ids=[*groups[0].prompt.token_ids, 9, 9, 9])
    groups += tiny.generate(engine, [10], samples=1, max_tokens=1)
    assert prefilled(groups) == [6, 2]
    assert naive.gaps(model, groups).max() < 1e-4


@pytest.mark.usefixtures("kernels_anywhere")
@pytest.mark.parametrize("name", [pytest.param(n, marks=ON_GPU) for n in ("qwen3", "qwen3.5")])
def test_turns_that_end_while_the_device_runs_ahead(name, monkeypatch):
    """Without a GPU, plain torch stands in for the kernels, which are slow to interpret."""
    if DEVICE == "cpu":

        def layout(batch, *_):
            return SimpleNamespace(
                attend=lambda *inputs: GatherLayout(batch).attend(*inputs),
                gated_delta=lambda *inputs: step_states(*inputs, batch),
            )

        monkeypatch.setattr(graphs, "SplitKvLayout", layout)
        monkeypatch.setattr(graphs, "can_fuse", lambda *_: False)
        monkeypatch.setattr("rollwise.model.attention.uses_delta_kernels", lambda _: False)
        for method in ("_extend", "_extension_layout"):
            monkeypatch.setattr(graphs.GraphDecoder, method, getattr(graphs.Decoder, method))
    model = MODELS[name]()
    engine = caching(model, EXACT | {"rollout.stop": ["w5"]}, eos_ids=range(2, 6))
    shrink(engine, pages=14, rows=4)
    groups = episodes(engine, 5, 5)
    samples = [group.samples[0] for group in groups]
    assert {(s.finish, s.token_ids[-1] < 6) for s in samples} == {
        ("stop", True),
        ("stop", False),
        ("length", False),
    }
    assert naive.gaps(model, groups).max() < 1e-4


@pytest.mark.usefixtures("kernels_anywhere")
@pytest.mark.parametrize("name", [pytest.param("qwen3", marks=ON_GPU)])
def test_the_probe_takes_wrong_fused_kernels_out_of_the_prefill_too(name, monkeypatch):
    monkeypatch.setattr(probe.DecodeProbe, "check", CHECK)
    monkeypatch.setattr(probe, "SEQUENCES", 1)
    monkeypatch.setattr(graphs, "SMALLEST_BATCH", 2)
    monkeypatch.setattr(graphs, "PREFILL_SIZES", (8,))
    monkeypatch.setattr(extension_attention, "PROGRAMS", 1)
    monkeypatch.setattr(graphs.FusedLayers, "_mlp", lambda _, __, hidden: hidden[None])
    model = MODELS[name]()
    engine = caching(model, EXACT)
    assert not engine.generator._decoder.fused
    assert naive.gaps(model, tiny.generate(engine, [7], samples=1, max_tokens=1)).max() < 1e-4


WINDOWED_SIZES = {"hidden_size": 256, "intermediate_size": 512, "sliding_window": 100}
QWEN3_SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128}
WIDE_MODELS = {
    "qwen3": lambda: tiny.model(**QWEN3_SIZES),
    "qwen3 with experts": lambda: tiny.model("qwen3_moe", **QWEN3_SIZES, moe_intermediate_size=128),
    "qwen3.5": lambda: hybrid(**WIDE),
    "gpt-oss": lambda: windowed("gpt-oss", **WINDOWED_SIZES | WIDE_WINDOWED["gpt-oss"]),
    "gemma 4": lambda: windowed("gemma 4", **WINDOWED_SIZES | WIDE_WINDOWED["gemma 4"]),
}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "fuses"), [*((name, True) for name in WIDE_MODELS), ("qwen3", False)]
)
def test_on_the_gpu_episodes_are_within_bfloat16_noise(name, fuses, monkeypatch):
    if not fuses:
        monkeypatch.setattr(graphs, "can_fuse", lambda *_: False)
    exact = WIDE_MODELS[name]().cuda()
    rounded = copy.deepcopy(exact)
    cast_parameters(rounded, torch.bfloat16)
    settings = {"trainer.device": "cuda", "trainer.compile": not fuses or name == "qwen3.5"}
    engine = caching(copy.deepcopy(exact), settings, eos_ids=range(2, 6), context=3000)
    assert bool(engine.generator._decoder.fused) == fuses
    groups = episodes(engine, 10, 5, observed=240, max_tokens=70)
    groups += episodes(engine, 1, 2, observed=2500, rewrites=True)
    with torch.no_grad():
        expected, noisy = (  # one at a time, or the longest would pad all to tens of gigabytes
            torch.cat([values for group in groups for values in naive.logprobs(model, [group])])
            for model in (exact, rounded)
        )
        error = torch.cat([naive.gaps(exact, [group]) for group in groups]).mean()
    noise = (noisy - expected).abs().mean().cpu()
    print(f"{name}: sampler error {error:.4f}, noise {noise:.4f}")
    assert error < 1.5 * noise
