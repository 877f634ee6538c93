"""Experts through a stand-in for Ascend's grouped matmul, written from torch_npu 2.10's manual."""

import sys
from types import SimpleNamespace

import pytest
import torch

import naive
import tiny
from rollwise.device import npu_experts


@pytest.fixture
def group_types(monkeypatch):
    """Puts the stand-in behind the CPU's grouped matmul, and lists the kinds of call."""
    seen = []

    def npu_grouped_matmul(x, weight, *, group_list, split_item, group_type, group_list_type):
        (x,), (weight,) = x, weight
        assert group_list.dtype == torch.int64
        assert split_item in (2, 3)  # which give one tensor
        sizes = group_list.diff(prepend=torch.tensor([0])) if group_list_type == 0 else group_list
        seen.append(group_type)
        if group_type == 0:
            assert x.is_contiguous()
            parts = zip(x.split(sizes.tolist()), weight, strict=True)
            return [torch.cat([a @ b for a, b in parts])]
        assert x.T.is_contiguous()
        assert weight.is_contiguous()
        parts = zip(x.split(sizes.tolist(), 1), weight.split(sizes.tolist()), strict=True)
        return [torch.stack([a @ b for a, b in parts])]

    library = torch.library.Library("aten", "IMPL")
    library.impl("_grouped_mm", npu_experts.grouped_mm, "CPU", allow_override=True)
    stand_in = SimpleNamespace(npu_grouped_matmul=npu_grouped_matmul)
    monkeypatch.setitem(sys.modules, "torch_npu", stand_in)
    yield seen
    library._destroy()


@pytest.mark.filterwarnings("ignore:Warning only once for all operators")
def test_experts_get_the_gradient_of_a_plain_loop(group_types):
    groups = tiny.made_up_groups([(5, [4, 7])])
    plain, grouped = (tiny.model("qwen3_moe", num_experts=16) for _ in range(2))  # some stay idle
    plain.set_experts_implementation("eager")
    grouped.set_experts_implementation("grouped_mm")
    expected = naive.gradients(plain, groups)
    assert not group_types
    assert naive.relative_error(naive.gradients(grouped, groups), expected) < 1e-5
    assert set(group_types) == {0, 2}


def test_the_kernel_is_registered_for_ascends_dispatch_key():
    npu_experts.register_grouped_mm()
    assert torch._C._dispatch_has_kernel_for_dispatch_key("aten::_grouped_mm", "PrivateUse1")
