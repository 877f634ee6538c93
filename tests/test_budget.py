"""The memory budget, against what one rank of a fake process group allocates."""

import contextlib
import gc

import pytest
import torch
import transformers
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

import tiny
from rollwise.device.accelerator import GIB
from rollwise.learner.budget import rank_budget
from rollwise.learner.learner import Learner
from rollwise.learner.mesh import Mesh
from rollwise.learner.probing import probe_together
from rollwise.model.policy import Policy

QWEN3_32B = {
    "vocab_size": 151936,
    "hidden_size": 5120,
    "intermediate_size": 25600,
    "num_hidden_layers": 64,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
SMALL = {  # in much the same proportions
    "vocab_size": 4096,
    "hidden_size": 128,
    "intermediate_size": 640,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 16,
}


class FirstOfFakeRanks(Mesh):
    def gather(self, value, group=None):
        return [value] * self.size


@contextlib.contextmanager
def fake_ranks(size, shard_size, device):
    """Its collectives move no data, so the values are wrong and the memory is right."""
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    try:
        shape = (size,) if size == shard_size else (size // shard_size, shard_size)
        names = ("replicate", "shard")[-len(shape) :]
        kind = device.device.type
        ranks = torch.distributed.init_device_mesh(kind, shape, mesh_dim_names=names)
        yield FirstOfFakeRanks(0, size, ranks)
    finally:
        torch.distributed.destroy_process_group()


def model_without_files(config, device):
    """All its matrices are views of one random tensor, so that any size fits."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    largest = max(parameter.numel() for parameter in model.parameters())
    noise = torch.randn(largest, dtype=torch.bfloat16, device=device).mul_(0.01)
    for module in model.modules():
        for name, empty in list(module.named_parameters(recurse=False)):
            values = noise[: empty.numel()].view(empty.shape)
            values = values if empty.ndim > 1 else torch.ones_like(values)
            setattr(module, name, torch.nn.Parameter(values))
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    return model.eval()


class CpuPeak(TorchDispatchMode):
    """What `max_memory_allocated` is on a GPU."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = torch.utils.weak.WeakIdKeyDictionary(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # a DTensor then calls this with its shard
        result = function(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and result.is_cpu:
            self.alive[result.untyped_storage()] = None
            if result.nbytes > 2**15:  # summing after every small one would be slow
                self.peak = max(self.peak, sum(storage.nbytes() for storage in self.alive))
        return result


def planned_and_measured(shape, settings, shard_size, longest, reset_peak, read_peak):
    """Take a step of two full micro-batches. Return the budget for that, and the peak."""
    run = tiny.config({"engine.kind": "vllm", "trainer.dtype": "bfloat16"} | settings)
    device, config = tiny.device(run), transformers.Qwen3Config(**shape)
    with contextlib.ExitStack() as stack:
        stack.callback(device.lift_cap)
        mesh = stack.enter_context(fake_ranks(run.trainer.ranks, shard_size, device))
        model = model_without_files(config, device.device)
        support = probe_together(model, mesh, device, fast_path=True)
        assert support.fast, support.reason
        sections = {name: getattr(run, name) for name in ("algorithm", "optim", "trainer")}
        policy = Policy(model, support, device)
        learner = Learner(policy, None, {}, device, mesh, **sections, longest=longest)

        def step(samples):
            groups = tiny.made_up_groups([(1, [longest])] * samples)
            learner.forward_backward(
                tiny.new_step(run).batches_to_train(tiny.sampled_under(run, groups))[0]
            )
            learner.optim_step(0.0)

        step(1)  # which makes the plan, and compiles
        plan = learner.plan
        assert plan.recompute
        reset_peak()
        step(2 * (plan.tokens // longest))
        tokens = plan.tokens // longest * longest
        budget = rank_budget(config, run, shard_size, tokens, chunk_rows=plan.chunk_rows)
        print(f"{plan}\n{budget}\nplanned {budget.total:,}, measured {read_peak():,}")
        return budget, read_peak()


@pytest.mark.parametrize(
    ("ranks", "shard_size", "tokens"), [(4, 4, 16), (4, 2, 16), (4, 4, 256)], ids=str
)
def test_the_budget_is_within_a_tenth_of_the_peak(monkeypatch, ranks, shard_size, tokens):
    monkeypatch.setattr("rollwise.learner.memory.HEAD_SHARE", 1e-9)  # the fewest rows of logits
    settings = {
        "trainer.ranks": ranks,
        "trainer.micro_batch_tokens": tokens,
        "trainer.activation_checkpointing": True,
    }
    with CpuPeak() as watch:
        budget, measured = planned_and_measured(
            SMALL,
            settings,
            shard_size,
            longest=min(tokens, 64),
            reset_peak=lambda: setattr(watch, "peak", 0),
            read_peak=lambda: watch.peak,
        )
    assert budget.total - budget.engine == pytest.approx(measured, rel=0.1)


@pytest.mark.gpu
@pytest.mark.timeout(420)
def test_one_rank_of_16_at_32b_fits_80_gb_as_planned():
    gc.collect()
    before = torch.cuda.memory_allocated()
    settings = {"trainer.ranks": 16, "trainer.device": "cuda", "max_memory_gib": 80e9 / GIB}
    budget, measured = planned_and_measured(
        QWEN3_32B,
        settings,
        shard_size=16,
        longest=4096,
        reset_peak=torch.cuda.reset_peak_memory_stats,
        read_peak=lambda: torch.cuda.max_memory_allocated() - before,
    )
    gc.collect()  # later tests plan from the memory that is free
    assert budget.total - budget.engine == pytest.approx(measured, rel=0.1)  # there is no vLLM
    assert max(budget.total, measured + budget.engine) < 80e9


def test_a_reference_is_sharded_and_costs_nothing_with_lora():
    def budget(settings):
        run = tiny.config({"trainer.ranks": 16, "engine.kind": "vllm"} | settings)
        return rank_budget(transformers.Qwen3Config(**QWEN3_32B), run, 16, 8192)

    plain, with_reference = budget({}), budget({"reference.weight": 0.1})
    assert plain.state == pytest.approx(32.76e9, rel=1e-3)
    assert with_reference.teachers == pytest.approx(2 * (1.556e9 + 31.2e9 / 16), rel=1e-3)
    lora = budget({"reference.weight": 0.1, "lora.rank": 8})
    assert lora.teachers == 0
    assert lora.state == pytest.approx((2 * 32.76e9 + 16 * 67.1e6) / 16, rel=1e-3)
