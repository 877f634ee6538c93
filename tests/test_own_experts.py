"""A rank loads only its own experts, and the probe before sharding reads few weights."""

import pytest
import torch

import tiny
from rollwise.model.layers import with_borrowed_weights
from rollwise.model.loading import ModelFiles
from rollwise.model.own_experts import load_own_experts
from rollwise.model.support import probe_support

CPU = torch.device("cpu")
OWN = slice(2, 4)


@pytest.mark.parametrize("architecture", ["qwen3_moe", "qwen3_next"])
def test_only_a_ranks_own_experts_are_read(tmp_path, architecture):
    files = ModelFiles.open(str(tiny.save(tmp_path, architecture)))
    whole, partial = files.load_model(CPU, "auto"), files.load_model(CPU, "auto", lambda _: OWN)
    expected = {name: weight.detach().clone() for name, weight in whole.named_parameters()}
    experts = [name for name in expected if ".experts." in name]
    assert experts
    for name in experts:
        expected[name][: OWN.start] = 0
    torch.testing.assert_close(dict(partial.named_parameters()), expected, rtol=0, atol=0)


def test_experts_that_are_rearranged_in_another_way_are_loaded_whole():
    matrices = list(torch.randn(4, 4, 3))

    def load():
        return torch.nn.ParameterList([torch.stack(matrices).transpose(0, 1)])

    assert torch.equal(load_own_experts(load, lambda _: OWN)[0], load()[0])


@pytest.mark.parametrize("architecture", ["gemma2", "qwen3_next"])
def test_a_probe_with_borrowed_weights_finds_the_same_and_changes_nothing(architecture):
    expected = probe_support(tiny.model(architecture))
    model = tiny.model(architecture).bfloat16()
    with torch.no_grad():
        model.model.layers[1].input_layernorm.weight.fill_(torch.nan)  # if read, the probe fails
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with with_borrowed_weights(model, CPU):
        assert probe_support(model) == expected
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, equal_nan=True)
