"""All of the CUDA path that a CPU can run: compiled layers, interpreted kernels, padded batches."""

import dataclasses

import pytest
import torch
from torch._dynamo.utils import counters

import tiny
from rollwise import accelerator
from rollwise.accelerator import Accelerator
from rollwise.report.reporter import Reporter

pytest.importorskip("triton")

from rollwise.engines.embedded import paged_attention
from rollwise.engines.embedded.graphs import GraphDecoder

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="the kernels are not interpreted"),
]


@pytest.mark.parametrize(
    "more",
    [{}, {"rollout.top_p": 0.9, "lora.rank": 2, "algorithm.minibatches": 2}],
    ids=["defaults", "top-p, lora, minibatches"],
)
def test_a_run_agrees_with_the_portable_path_and_compiles_only_at_first(
    run_settings, tmp_path, monkeypatch, more
):
    settings = run_settings | more | {"steps": 6, "optim.lr": 1e-4}
    expected = tiny.train(settings | {"output": tmp_path / "portable"}).metrics

    compiled, report, for_run = [], Reporter.step, accelerator.for_run

    def counting(*args):
        compiled.append(counters["stats"]["unique_graphs"])
        report(*args)

    monkeypatch.setattr(Reporter, "step", counting)
    monkeypatch.setattr(
        accelerator, "for_run", lambda config: dataclasses.replace(for_run(config), compiles=True)
    )
    monkeypatch.setattr(Accelerator, "has_kernels", True)
    monkeypatch.setattr(Accelerator, "packs_weights", False)
    monkeypatch.setattr(paged_attention, "PROGRAMS", 4)  # the interpreter takes long over each
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    monkeypatch.setattr(GraphDecoder, "_captured", lambda _, step: step() and step)
    torch._dynamo.reset()
    counters.clear()
    actual = tiny.train(settings).metrics

    for name in ("reward", "response_tokens", "grad_norm", "entropy"):
        assert [m[name] for m in actual] == pytest.approx([m[name] for m in expected], rel=1e-3)
    assert max(line["logprob_gap"] for line in actual) < 1e-4
    assert 0 < compiled[0] == compiled[-1]
    assert not counters["graph_break"]
