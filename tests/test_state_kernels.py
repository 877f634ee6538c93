"""Decoding Gated DeltaNet in Triton kernels: on the GPU if there is one, else interpreted."""

import copy
from types import SimpleNamespace

import pytest
import torch

import naive
import tiny
from rollwise.engines.embedded import cache, probe
from rollwise.engines.embedded.batch import Batch
from rollwise.engines.embedded.states import WRITE_PERIOD, load_states, step_states
from rollwise.model.precision import cast_parameters
from test_state_slots import DENSE, EXPERTS, hybrid, poisoned, shrink

pytest.importorskip("triton")

from rollwise.engines.embedded import delta_step, fused, graphs, matmuls

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
EXACT = {"trainer.device": DEVICE, "trainer.dtype": "float32", "trainer.compile": False}
pytestmark = [pytest.mark.usefixtures("kernels_anywhere")]
if DEVICE == "cuda":
    pytestmark.append(pytest.mark.gpu)
CHECK = probe.DecodeProbe.check


@pytest.fixture(autouse=True)
def less_to_interpret(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(probe, "SEQUENCES", 1)
        monkeypatch.setattr(graphs, "SMALLEST_BATCH", 2)


@pytest.mark.parametrize(
    ("key_heads", "heads", "key_dim", "value_dim", "dtype"),
    [
        (1, 2, 6, 12, torch.float32),
        pytest.param(16, 32, 128, 128, torch.bfloat16, marks=pytest.mark.gpu),
    ],
)
def test_a_step_changes_the_running_rows_slots_alone(key_heads, heads, key_dim, value_dim, dtype):
    torch.manual_seed(0)
    channels = 2 * key_heads * key_dim + heads * value_dim
    with torch.device(DEVICE):
        ours = SimpleNamespace(
            num_k_heads=key_heads,
            num_v_heads=heads,
            head_k_dim=key_dim,
            key_dim=key_heads * key_dim,
            value_dim=heads * value_dim,
            conv1d=SimpleNamespace(weight=torch.randn(channels, 1, 4, dtype=dtype)),
            conv_inputs=torch.randn(6, 4, channels, dtype=dtype),
            recurrent_states=torch.randn(6, heads, key_dim, value_dim),
            pending_updates=torch.zeros(6, heads, WRITE_PERIOD - 1, key_dim + value_dim + 1),
        )
        inputs = torch.randn(4, channels, dtype=dtype), -torch.rand(4, heads)
        inputs += (torch.rand(4, heads, dtype=dtype),)
        batch = Batch._make([None] * len(Batch._fields))._replace(
            state_slots=torch.tensor([5, 2, 1, 0]),
            remaining=torch.tensor([3, 0, 1, 0]),  # the second row has ended within the burst
            lengths=torch.tensor([2, 0, 7, 0]),
            trunk_lengths=torch.tensor([9, 9, 0, 0]),
        )
    before, theirs = copy.deepcopy(ours), copy.deepcopy(ours)
    tolerance = 1e-5 if dtype == torch.float32 else 5e-3
    for _ in range(WRITE_PERIOD + 2):  # with and without a write of the whole state
        output = delta_step.delta_step(ours, *inputs, batch)
        expected = step_states(theirs, *inputs, batch)
        assert naive.relative_error(output[::2], expected[::2]) < tolerance
        assert not output[1::2].any()
        running = batch.state_slots[::2], (batch.trunk_lengths + batch.lengths)[::2]
        for pair in zip(load_states(ours, *running), load_states(theirs, *running), strict=True):
            assert naive.relative_error(*pair) < 1e-5
        batch.lengths[::2] += 1
        inputs = tuple(tensor.roll(1, 0) for tensor in inputs)
    for name in ("conv_inputs", "recurrent_states", "pending_updates"):
        assert torch.equal(getattr(ours, name)[[0, 2, 3, 4]], getattr(before, name)[[0, 2, 3, 4]])


@pytest.mark.parametrize(
    ("family", "own_products"), [(DENSE, False), (EXPERTS, True), ("qwen3_next", False)]
)
def test_decoding_is_the_models_own(family, own_products, monkeypatch):
    monkeypatch.setattr(matmuls, "has_shared_memory", lambda *_: own_products)
    model = hybrid(family)
    engine = poisoned(tiny.engine(model, EXACT))
    assert bool(engine.generator._decoder.fused) == (family != "qwen3_next")
    assert naive.gaps(model, tiny.generate(engine, [1, 9], 1, max_tokens=3)).max() < 1e-4


def test_wrong_fused_kernels_give_way_to_the_models_own_code(monkeypatch):
    warnings, model = [], hybrid()
    monkeypatch.setattr(probe.DecodeProbe, "check", CHECK)
    monkeypatch.setattr(probe.log, "warning", warnings.append)
    monkeypatch.setattr(fused, "_gated_delta", lambda _, hidden, __: fused._Branch(hidden[None]))
    engine = tiny.engine(model, EXACT)
    assert not engine.generator._decoder.fused
    assert len(warnings) == 1 and "fused kernels are off" in warnings[0]
    assert naive.gaps(model, tiny.generate(engine, [5], 2, max_tokens=2)).max() < 1e-4


def test_rows_that_end_within_a_burst_corrupt_no_other(monkeypatch):
    """Without a GPU, plain torch stands in for the kernels, which are slow to interpret."""
    if DEVICE == "cpu":

        def layout(batch, *_):
            return SimpleNamespace(
                attend=lambda *inputs: cache.GatherLayout(batch).attend(*inputs),
                gated_delta=lambda *inputs: step_states(*inputs, batch),
            )

        monkeypatch.setattr(graphs, "SplitKvLayout", layout)
        monkeypatch.setattr(graphs, "can_fuse", lambda *_: False)
    monkeypatch.setattr(graphs.GraphDecoder, "burst", 5)
    model, eos_ids = hybrid(), range(2, 8)
    engine = poisoned(tiny.engine(model, EXACT | {"rollout.stop": ["w5"]}, eos_ids))
    shrink(engine, pages=30, rows=7)
    groups = tiny.generate(engine, [1, 3, 9, 1, 5], 3, max_tokens=24)
    assert len({len(ids) for ids in tiny.token_ids(groups)}) > 4
    assert naive.gaps(model, groups).max() < 1e-4


WIDE = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
    "num_attention_heads": 8,
    "head_dim": 256,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "fuses"), [(DENSE, True), (DENSE, False), (EXPERTS, True)])
def test_on_the_gpu_the_engine_is_within_bfloat16_noise(family, fuses, monkeypatch):
    assert_within_bfloat16_noise(hybrid(family, **WIDE).cuda(), fuses, monkeypatch)


def assert_within_bfloat16_noise(exact, fuses, monkeypatch):
    if not fuses:
        monkeypatch.setattr(graphs, "can_fuse", lambda *_: False)
    rounded = copy.deepcopy(exact)
    cast_parameters(rounded, torch.bfloat16)
    settings = {"trainer.device": "cuda", "trainer.compile": not fuses, "rollout.max_tokens": 150}
    engine = tiny.engine(copy.deepcopy(exact), settings)
    if engine.generator.states:
        poisoned(engine)
    assert bool(engine.generator._decoder.fused) == fuses
    groups = tiny.generate(engine, [1, 9, 140, 200] * 5, samples=5, max_tokens=150)
    with torch.no_grad():
        expected, noisy = (torch.cat(naive.logprobs(model, groups)) for model in (exact, rounded))
    error, noise = naive.gaps(exact, groups).mean(), (noisy - expected).abs().mean().cpu()
    print(f"{exact.config.model_type}: sampler error {error:.4f}, noise {noise:.4f}")
    assert error < 1.5 * noise
