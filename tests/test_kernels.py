"""The Triton kernels against plain torch: on the GPU if there is one, else interpreted."""

from types import SimpleNamespace

import pytest
import torch

import naive
import tiny
from rollwise.algorithms.distribution import TopKTopP
from rollwise.device.accelerator import Accelerator
from rollwise.engines.embedded.batch import Batch, describe
from rollwise.engines.embedded.cache import GatherLayout, slots_of
from rollwise.engines.embedded.pages import PAGE
from rollwise.engines.embedded.requests import Request, Row
from rollwise.engines.embedded.scheduler import Scheduler
from rollwise.model.attention import Scoring, SegmentLayout
from rollwise.model.packing import Pack, Tree
from rollwise.model.support import AttentionLayer
from rollwise.records import Sample, SamplingParams

pytest.importorskip("triton")

from rollwise.engines.embedded import matmuls
from rollwise.engines.embedded.experts import mix_experts
from rollwise.engines.embedded.paged_attention import SplitKvLayout, plan_chunks
from rollwise.model.tile_attention import TileLayout

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ON_GPU = [pytest.mark.gpu] if DEVICE == "cuda" else []
CASES = pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "scoring", "dtype"),
    [
        pytest.param(2, 1, 16, Scoring(0.3), torch.float32, marks=ON_GPU),
        pytest.param(6, 2, 24, Scoring(0.5, window=45, softcap=2.0), torch.float32, marks=ON_GPU),
        pytest.param(16, 8, 128, Scoring(0.1), torch.bfloat16, marks=pytest.mark.gpu),
        pytest.param(14, 2, 64, Scoring(0.1, window=100), torch.bfloat16, marks=pytest.mark.gpu),
        pytest.param(4, 1, 256, Scoring(0.1, softcap=3.0), torch.bfloat16, marks=pytest.mark.gpu),
        pytest.param(8, 1, 512, Scoring(0.04), torch.bfloat16, marks=pytest.mark.gpu),
    ],
)
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 1e-2}


def node(length, *children):
    return Tree([0] * length, children)


@CASES
def test_attention_over_a_pack(heads, kv_heads, dim, scoring, dtype):
    trees = [node(135, node(3), node(40)), node(0, node(130), node(1)), node(5)]
    assert_attends_rightly(trees, heads, kv_heads, dim, scoring, dtype)


@CASES
def test_attention_over_a_deep_tree(heads, kv_heads, dim, scoring, dtype):
    """It has merged ranges, empty nodes, a chain, and a leaf below three ranges that lie apart."""
    scale = 1 if dtype == torch.float32 else 9  # the interpreter is slow
    chain = node(2, node(0, node(9 * scale, node(1))))
    fork = node(34 * scale, node(4, node(2), node(0)), node(7, node(1), chain))
    trees = [node(3), node(20 * scale, node(15, node(6), fork))]
    assert max(segment.range_count for segment in Pack.of(trees).segments) == 3
    assert_attends_rightly(trees, heads, kv_heads, dim, scoring, dtype)


def assert_attends_rightly(trees, heads, kv_heads, dim, scoring, dtype):
    pack, visible = Pack.of(trees), naive.visibility(trees, scoring.window)
    count = len(pack.tokens)
    torch.manual_seed(0)
    *inputs, upstream = (
        torch.randn(count, n, dim, device=DEVICE, dtype=dtype, requires_grad=True)
        for n in (heads, kv_heads, kv_heads, heads)
    )
    expected = naive.attention(*inputs, visible.to(DEVICE), scoring.scale, scoring.softcap)
    wanted = (expected.detach(), *torch.autograd.grad(expected, inputs, upstream.double()))
    for layout in (TileLayout(pack, Accelerator(torch.device(DEVICE), dtype)), SegmentLayout(pack)):
        output = layout.attend(None, *inputs, scoring)
        results = (output.detach(), *torch.autograd.grad(output, inputs, upstream))
        for actual, reference in zip(results, wanted, strict=True):
            assert naive.relative_error(actual, reference) < TOLERANCE[dtype]


@CASES
def test_attention_over_the_paged_cache(heads, kv_heads, dim, scoring, dtype):
    shapes = [(300, [0, 63, 64, 270]), (1, [5]), (66, [2] * 11)]
    scheduler = Scheduler(pages=64, max_rows=16)
    scheduler.free.reverse()
    for prompt_length, lengths in shapes:
        rows = [Row(Sample(0, [0] * length)) for length in lengths]
        scheduler.waiting.append(Request([0] * prompt_length, rows, SamplingParams(999), None))
    requests = scheduler.schedule(steps=4)
    host = describe(requests, 18)
    plan = plan_chunks(requests, host, 4, [AttentionLayer("", heads, kv_heads, dim, dim, scoring)])
    batch = Batch._make(torch.as_tensor(array, device=DEVICE) for array in host)

    torch.manual_seed(0)
    query = torch.randn(18, heads, dim, device=DEVICE, dtype=dtype)
    keys, values = torch.full((2, 65 * PAGE, kv_heads, dim), torch.nan, device=DEVICE, dtype=dtype)
    seen = [
        [*slots_of(r.pages, r.trunk_length), *slots_of(row.pages, len(row.sample.token_ids) + 1)]
        for r in requests
        for row in r.rows
    ]
    for cache in (keys, values):
        for slots in ([0], *seen):
            cache[slots] = torch.randn_like(cache[slots])
    module = SimpleNamespace(paged_keys=keys, paged_values=values)

    pieces, counts = (torch.as_tensor(array, device=DEVICE) for array in plan)
    for layout in (SplitKvLayout(batch, pieces, counts), GatherLayout(batch)):
        output = layout.attend(module, query, keys, values, scoring)
        assert output.isfinite().all()  # idle rows too
        for row, slots in enumerate(seen):
            slots = slots[-scoring.window :]
            everything = torch.ones(1, len(slots), dtype=torch.bool, device=DEVICE)
            expected = naive.attention(
                query[row, None],
                keys[slots],
                values[slots],
                everything,
                scoring.scale,
                scoring.softcap,
            )
            assert naive.relative_error(output[row], expected[0]) < TOLERANCE[dtype]


@pytest.mark.parametrize(
    ("dtype", "vocabulary"),
    [
        pytest.param(torch.float32, 300, marks=ON_GPU),
        pytest.param(torch.bfloat16, 9000, marks=ON_GPU),
        pytest.param(torch.bfloat16, 151936, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("top_p", [0.1, 0.95])
def test_top_p_without_a_sort(dtype, vocabulary, top_p):
    torch.manual_seed(0)
    shifts = torch.tensor([0.0, -40.0, 25.0, 0.0, 0.0, 0.0])[:, None]
    temperatures = torch.tensor([1.0, 0.6, 2.0, 1e-6, 1.0, 1.0], device=DEVICE)[:, None]
    logits = (3 * torch.randn(6, vocabulary) + shifts).to(DEVICE, dtype)
    logits[4], logits[5, 3:] = 0, -torch.inf
    thresholds = TopKTopP(top_p=top_p, has_kernels=True).threshold(logits, temperatures)
    assert (
        thresholds.tolist()
        == TopKTopP(top_p=top_p).threshold(logits.double(), temperatures).tolist()
    )


EXPERTS = {"num_experts_per_tok": 2, "intermediate_size": 32}
FAMILY = {
    "llama": {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}},
    "mistral": {"sliding_window": 6, "head_dim": 24},
    "mixtral": EXPERTS | {"num_local_experts": 4},
    "qwen2": {"intermediate_size": 200},  # which splits a product
    "qwen2_moe": EXPERTS | {"num_experts": 4, "moe_intermediate_size": 32},
    "qwen3": {"hidden_size": 80, "attention_bias": True},
    "qwen3_moe": {"mlp_only_layers": [0]},
}
EXACT = {"trainer.device": DEVICE, "trainer.dtype": "float32", "trainer.compile": False}


def decodes_rightly(model):
    """Returns whether it was by the fused kernels."""
    engine = tiny.engine(model, EXACT)
    groups = tiny.generate(engine, [1, 9], samples=2, max_tokens=3)
    assert naive.gaps(model, groups).max() < 1e-4
    return bool(engine.generator._decoder.fused)


@pytest.mark.usefixtures("kernels_anywhere")
@pytest.mark.parametrize(
    ("architecture", "own_products"),
    [pytest.param(name, True, marks=ON_GPU) for name in FAMILY]
    + [pytest.param(name, False, marks=ON_GPU) for name in ("qwen2", "qwen3_moe")],
)
def test_fused_layers_decode_as_the_models_own_code(architecture, own_products, monkeypatch):
    monkeypatch.setattr(matmuls, "has_shared_memory", lambda *_: own_products)
    assert decodes_rightly(tiny.model(architecture, **FAMILY[architecture]))


@pytest.mark.usefixtures("kernels_anywhere")
@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        pytest.param("gemma2", {}, marks=ON_GPU),
        pytest.param("llama", {"mlp_bias": True}, marks=ON_GPU),
        pytest.param("qwen3", {"hidden_act": "gelu"}, marks=ON_GPU),
    ],
)
def test_other_layers_are_left_to_the_models_own_code(architecture, changes):
    assert not decodes_rightly(tiny.model(architecture, **changes))


@pytest.mark.parametrize("rows", [pytest.param(n, marks=ON_GPU) for n in (3, 40, 70)])
def test_products_of_awkward_sizes_split_or_gated(rows, monkeypatch):
    monkeypatch.setattr(matmuls, "_suits_our_matmul", lambda *_: True)
    torch.manual_seed(0)
    x, weight = torch.randn(rows, 300, device=DEVICE), torch.randn(140, 300, device=DEVICE) / 17
    expected, parts = x.double() @ weight.double().T, matmuls.matmul(x, weight)
    assert len(parts) > 1
    assert naive.relative_error(parts.sum(0), expected) < 1e-5
    gated = torch.nn.functional.silu(expected[:, :70]) * expected[:, 70:]
    assert naive.relative_error(matmuls.gated_matmul(x, weight, "silu"), gated) < 1e-5


@pytest.mark.parametrize(
    ("rows", "experts", "k", "width", "normalises", "dtype"),
    [
        pytest.param(3, 5, 2, 80, False, torch.float32, marks=ON_GPU),
        pytest.param(90, 3, 3, 40, True, torch.float32, marks=ON_GPU),  # two rounds of visits
        pytest.param(8, 128, 8, 2048, True, torch.bfloat16, marks=pytest.mark.gpu),
        pytest.param(256, 16, 4, 1024, False, torch.bfloat16, marks=pytest.mark.gpu),
    ],
)
def test_experts_mix_as_in_the_models_own_code(rows, experts, k, width, normalises, dtype):
    size = {"hidden_size": width, "moe_intermediate_size": 72, "num_hidden_layers": 1}
    routing = {"num_experts": experts, "num_experts_per_tok": k, "norm_topk_prob": normalises}
    block = tiny.model("qwen3_moe", **size, **routing).model.layers[0].mlp.to(DEVICE, dtype)
    hidden = torch.randn(rows, width, device=DEVICE, dtype=dtype)
    logits = torch.rand(rows, experts, device=DEVICE).argsort() / 16  # exact, and without ties
    slots = torch.arange(rows, device=DEVICE) - 1  # the first two rows are idle
    counts = torch.zeros(experts, dtype=torch.int32, device=DEVICE)
    with torch.no_grad():
        parts, chosen = mix_experts(block, hidden, torch.stack([logits / 2] * 2), slots, counts)
        shares, best = logits.softmax(-1).topk(k)
        shares /= shares.sum(-1, keepdim=True) if normalises else 1
        expected = block.experts.float()(hidden.float(), best, shares)
    assert chosen.tolist() == best.tolist()
    assert counts.sum() == (rows - 2) * k and not parts[:, :2].any()
    assert naive.relative_error(parts.float().sum(0)[2:], expected[2:]) < TOLERANCE[dtype]


@pytest.mark.usefixtures("kernels_anywhere")
@pytest.mark.parametrize("architecture", [pytest.param("qwen3_moe", marks=ON_GPU)])
def test_fused_experts_are_noted_for_replay(architecture, monkeypatch):
    monkeypatch.setattr(matmuls, "has_shared_memory", lambda *_: True)
    model = tiny.model(architecture, **FAMILY[architecture])
    engine = tiny.engine(model, EXACT | {"trainer.router_replay": True})
    (group,) = tiny.generate(engine, [5], samples=2, max_tokens=3)
    for sample in group.samples:
        with naive.experts_used(model) as used:
            model(torch.tensor([group.prompt.token_ids + sample.token_ids[:-1]], device=DEVICE))
        assert sample.routes[:, 1].tolist() == used[1][0].tolist()
