"""Rounding to bfloat16 must keep small updates, and must change nothing before the first."""

import hashlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import tiny
from rollwise import RollwiseError
from rollwise.learner.learner import Learner
from rollwise.model import precision
from rollwise.model.precision import round_weight

BF16 = torch.bfloat16
SHAPES = st.lists(st.integers(1, 6), min_size=1, max_size=3)


@pytest.fixture(scope="module")
def stored_in_bfloat16(tmp_path_factory):
    folder = tiny.save(tmp_path_factory.mktemp("bfloat16"))
    tiny.model(hidden_size=128, intermediate_size=256).to(BF16).save_pretrained(folder)
    return folder


def share_kept(rounded, exact, start):
    """How much of the change from `start` to `exact` is there after rounding."""
    kept, wanted = (
        torch.cat([(x[name].float() - start[name].float()).flatten() for name in start])
        for x in (rounded, exact)
    )
    return float(kept @ wanted / (wanted @ wanted))


def test_every_bfloat16_stays_as_it_is():
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(BF16).view(256, 256)
    rounded = round_weight("w", every.float(), BF16)
    assert torch.equal(rounded.isnan(), every.isnan())
    assert torch.equal(*(x[~every.isnan()].view(torch.int16) for x in (rounded, every)))
    widest_nan = torch.full((9,), 2**31 - 1, dtype=torch.int32).view(torch.float32)
    assert round_weight("w", widest_nan, BF16).isnan().all()


@given(SHAPES, st.integers(0, 99))
def test_a_weight_goes_to_one_of_its_two_neighbours(shape, seed):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    towards_zero = weight.view(torch.int32) >> 16
    chosen = round_weight(f"w{seed}", weight, BF16).view(torch.int16)
    assert set((chosen - towards_zero).flatten().tolist()) <= {0, 1}


@given(SHAPES, st.integers(0, 6))
def test_slices_and_chunks_are_rounded_as_the_whole(shape, cut):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(cut))
    expected = round_weight("w", weight, BF16)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(precision, "CHUNK", 4)
        parts = [round_weight("w", weight[:cut], BF16), round_weight("w", weight[cut:], BF16, cut)]
    assert torch.equal(torch.cat(parts), expected)


@pytest.mark.parametrize("shape", [(2**20,), (1024, 1024), (8, 256, 512)])
@pytest.mark.parametrize("step", [-1e-6, 1e-6, 3e-5])
def test_a_step_far_below_the_grid_survives_on_average(shape, step):
    start = torch.full(shape, 0.02, dtype=BF16).float()
    moved = round_weight("w", start + step, BF16).float() - start
    assert moved.mean().item() == pytest.approx(step, rel=0.05)


def test_the_dither_is_fixed_and_differs_by_name():
    """A resumed run computes with the same weights only if no release changes it."""

    def noise(seed, place):
        stream = hashlib.shake_128(seed.encode()).digest(2 * place + 2)
        return int.from_bytes(stream[-2:], "little")

    halfway = torch.full((5, 8), 1 + 2**-8)
    for name in "ab":
        dither = [
            [noise(f"{name} rows", i) ^ noise(f"{name} columns", j) for j in range(8)]
            for i in range(5)
        ]
        assert torch.equal(round_weight(name, halfway, BF16) > 1, torch.tensor(dither) >= 2**15)


@pytest.mark.parametrize("more", [{}, {"lora.rank": 8}], ids=["all weights", "lora"])
def test_the_model_at_step_0_is_the_stored_one(run_settings, stored_in_bfloat16, more):
    settings = {"model": stored_in_bfloat16, "trainer.dtype": "bfloat16", "optim.lr": 0, "steps": 1}
    result = tiny.train(run_settings | settings | more)
    saved, stored = (load_file(x / "model.safetensors") for x in (result.model, stored_in_bfloat16))
    torch.testing.assert_close(saved, stored, rtol=0, atol=0)


def test_the_saved_model_has_the_update_and_the_checkpoint_no_dither(
    run_settings, stored_in_bfloat16
):
    settings = {"model": stored_in_bfloat16, "trainer.dtype": "bfloat16", "optim.lr": 1e-5}
    result = tiny.train(run_settings | settings | {"steps": 1})
    saved, start = (load_file(x / "model.safetensors") for x in (result.model, stored_in_bfloat16))
    (file,) = (result.output / "checkpoints/step-1").glob("*.safetensors")
    masters = {name.removeprefix("model."): tensor for name, tensor in load_file(file).items()}
    assert max((masters[name] - start[name]).abs().max() for name in start) < 1.02e-5
    assert share_kept({name: masters[name].to(BF16) for name in start}, masters, start) < 0.2
    assert share_kept(saved, masters, start) == pytest.approx(1, abs=0.15)


def test_the_merged_model_has_all_of_a_young_adapter():
    model = tiny.model(hidden_size=128, intermediate_size=256).to(BF16)
    learner = tiny.learner(model, {"trainer.dtype": "bfloat16", "lora.rank": 8, "lora.alpha": 8})
    start, exact = dict(learner.weights()), {}
    for name, layer in model.named_modules():
        if hasattr(layer, "lora_B"):
            down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight.data
            change = up.normal_(0, 2e-4).float() @ down.detach().float()
            exact[f"{name}.weight"] = start[f"{name}.weight"] + change
    start = {name: start[name] for name in exact}
    assert share_kept({name: x.to(BF16) for name, x in exact.items()}, exact, start) < 0.4
    assert share_kept(learner.weights(), exact, start) == pytest.approx(1, abs=0.1)


@torch.no_grad()
def test_the_learners_own_forward_pass_has_all_of_a_young_adapter():
    model = tiny.model(hidden_size=128, intermediate_size=256).to(BF16)
    tiny.learner(model, {"trainer.dtype": "bfloat16", "lora.rank": 8, "lora.alpha": 8})
    layer, x = model.model.layers[0].mlp.up_proj, torch.randn(1, 512, 128).to(BF16)
    start = layer(x)
    down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight.normal_(0, 2e-4)
    exact = start + x.float() @ (up.float() @ down.float()).T
    by_peft = type(layer).forward(layer, x)
    assert share_kept({"y": by_peft}, {"y": exact}, {"y": start}) < 0.4
    assert share_kept({"y": layer(x)}, {"y": exact}, {"y": start}) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("more", [{}, {"lora.rank": 8}], ids=["all weights", "lora"])
def test_a_model_stored_in_float32_is_its_own_reference(run_settings, tmp_path, more):
    copy = {"reference.weight": 1, "reference.model": tiny.save(tmp_path / "copy")}
    (line,) = tiny.train(
        run_settings | copy | {"trainer.dtype": "bfloat16", "steps": 1} | more
    ).metrics
    assert line["reference_kl"] == 0


def test_running_out_of_memory_while_loading_is_explained(run_settings, monkeypatch):
    def too_large(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    monkeypatch.setattr(Learner, "__init__", too_large)
    with pytest.raises(RollwiseError, match=r"while loading the model.*lora.rank.*2.00 GiB"):
        tiny.train(run_settings)


@given(st.lists(SHAPES | st.just([]), min_size=1, max_size=4), st.sampled_from([2, 40, 2**26]))
def test_rounding_many_weights_together_gives_the_same_bits(shapes, chunk):
    torch.manual_seed(0)
    weights = {f"w{i}": torch.randn(shape) for i, shape in enumerate(3 * shapes)}
    weights["w0"].view(-1)[0] = torch.nan
    targets = {name: torch.zeros_like(weight, dtype=BF16) for name, weight in weights.items()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(precision, "CHUNK", chunk)
        precision.round_into(targets, weights)
    for name, weight in weights.items():
        expected = round_weight(name, weight, BF16)
        torch.testing.assert_close(targets[name], expected, rtol=0, atol=0, equal_nan=True)
