"""Attention in blocks, against one dense softmax, and the memory that it takes."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import naive
from rollwise.device.accelerator import Accelerator
from rollwise.model import block_attention
from rollwise.model.attention import Scoring, SegmentLayout, packed_layout
from rollwise.model.block_attention import BlockLayout
from rollwise.model.packing import Pack, Tree

CPU = Accelerator(torch.device("cpu"), torch.float32)
FORKED = Tree([0] * 9, [Tree([0] * 13, [Tree([0] * 4), Tree([0])]), Tree([0] * 8)])
TREES = [FORKED, Tree([0] * 2)]


def inputs_for(pack, has_sinks):
    torch.manual_seed(0)
    shapes = [(4, 8), (2, 8), (2, 6)]
    tensors = [torch.randn(len(pack.tokens), *shape) for shape in shapes]
    return [t.requires_grad_() for t in tensors + [torch.randn(4)] * has_sinks]


def dense(query, key, value, sinks=None, *, visible, scoring):
    key, value = key.repeat_interleave(2, 1), value.repeat_interleave(2, 1)
    scores = torch.einsum("qhd,khd->hqk", query, key) * scoring.scale
    if scoring.softcap:
        scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
    weights = scores.exp() * visible
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / total, value)


@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize("softcap", [0.0, 1.5])
@pytest.mark.parametrize("window", [0, 1, 6])
def test_blocks_are_one_dense_softmax(monkeypatch, window, softcap, has_sinks):
    monkeypatch.setattr(block_attention, "FUSED_BLOCK", 4)
    monkeypatch.setattr(block_attention, "UNFUSED_BLOCK", 3)
    pack, scoring = Pack.of(TREES), Scoring(0.4, window, softcap)
    inputs = inputs_for(pack, has_sinks)
    actual = BlockLayout(pack).attend(None, *inputs[:3], scoring, *inputs[3:])
    expected = dense(*inputs, visible=naive.visibility(TREES, window), scoring=scoring)
    upstream = torch.randn_like(expected)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(output, inputs, upstream) for output in (actual, expected))
    )


@pytest.mark.parametrize("has_sinks", [False, True])
def test_memory_is_linear_in_the_length(monkeypatch, has_sinks):
    monkeypatch.setattr("rollwise.model.attention.SHORT_SEQUENCE", 100)
    monkeypatch.setattr(block_attention, "FUSED_BLOCK", 128)

    def kept_and_largest(length):
        pack, kept, sizes = Pack.of([Tree([0] * length)]), [], []

        class Watch(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                result = function(*args, **(kwargs or {}))
                sizes.append(result.nbytes if isinstance(result, torch.Tensor) else 0)
                return result

        inputs = inputs_for(pack, has_sinks)
        with Watch():
            with torch.autograd.graph.saved_tensors_hooks(
                lambda tensor: kept.append(tensor.nbytes) or tensor, lambda tensor: tensor
            ):
                layout = packed_layout(pack, CPU)
                output = layout.attend(None, *inputs[:3], Scoring(0.4), *inputs[3:])
            output.sum().backward()
        return sum(kept), max(sizes)

    for short, long in zip(kept_and_largest(256), kept_and_largest(512), strict=True):
        assert long <= 2 * short


def test_short_sequences_on_a_cpu_are_not_computed_twice():
    assert type(packed_layout(Pack.of(TREES), CPU)) is SegmentLayout
