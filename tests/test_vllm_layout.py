"""Devices, memory, commands and weight names, for hardware that need not be here.

The Ascend cases pin what vllm-ascend 0.23 and torch-npu 2.10 require, going by their source.
They show that we ask for the right things, not that an NPU then computes rightly.
"""

import json
import sys
import types

import pytest
import torch
import transformers
from safetensors.torch import load_file

import rollwise
import tiny
from rollwise import RollwiseError
from rollwise.device import accelerator, variables
from rollwise.device.accelerator import GIB, Accelerator
from rollwise.distributed.placement import place, share_memory
from rollwise.engines.vllm.launch import MemoryShare, check_launchable, engine_launch
from rollwise.engines.vllm.launcher import Launcher
from rollwise.engines.vllm.standalone import rollwise_worker
from rollwise.model.attention import SegmentLayout, packed_layout
from rollwise.model.export import CheckpointNames
from rollwise.model.loading import ModelFiles
from rollwise.model.packing import Pack, Tree

MODEL = types.SimpleNamespace(num_attention_heads=12, num_key_value_heads=4)


@pytest.fixture
def machine(monkeypatch):
    for name in (*variables.VISIBILITY.values(), accelerator.ASCEND_NZ):
        monkeypatch.delenv(name, raising=False)

    def with_devices(kind, count, free_gib=60):
        module = types.SimpleNamespace(
            device_count=lambda: count,
            mem_get_info=lambda: (free_gib * GIB, 80 * GIB),
            **dict.fromkeys(
                ["synchronize", "empty_cache", "set_per_process_memory_fraction"], lambda *_: 0
            ),
        )
        monkeypatch.setattr(Accelerator, "_module", module)
        return Accelerator(types.SimpleNamespace(type=kind, index=0), torch.bfloat16)

    return with_devices


def vllm_config(**engine):
    engine = {"kind": "vllm", "command": [sys.executable]} | engine
    return tiny.config({f"engine.{key}": value for key, value in engine.items()})


def launch_on(device, sleeps=False, **engine):
    config = vllm_config(**engine)
    check_launchable("engine", config.engine.command, config.engine.tp, MODEL)
    files, devices = (
        types.SimpleNamespace(name="m", multimodal=False, trusted=False),
        place(config, device).replicas[-1],
    )
    return engine_launch(config, files, device, devices, MemoryShare(0.5, sleeps), 99)


@pytest.mark.parametrize(
    ("count", "engine", "devices", "shares"),
    [
        (1, {}, "0", True),
        (2, {}, "1", False),
        (4, {"tp": 2, "dp": 2}, "01 23", True),
        (16, {"tp": 4, "dp": 2}, "1234 5678", False),
        (5, {"tp": 2, "args": "--data_parallel_size=2"}, "1234", False),
    ],
)
def test_the_learner_shares_a_device_only_when_it_must(machine, count, engine, devices, shares):
    placement = place(vllm_config(**engine), machine("cuda", count))
    assert placement.replicas == [list(replica) for replica in devices.split()]
    assert placement.shares_device == shares


@pytest.mark.parametrize(
    ("engine", "message"),
    [
        ({"tp": 2, "dp": 3}, "needs 6 devices, and it sees 4: 3 replicas x 2"),
        ({"tp": 3}, "12 attention heads and 4 key-value heads"),
        ({"command": "no-such-vllm serve"}, "cannot find 'no-such-vllm'"),
        ({"args": "--port=80"}, "cannot hold --port"),
        ({"args": "-tp 2"}, "set tp"),
        ({"url": "http://h:1"}, "command is for launching"),
        ({"url": "http://me:key@h", "command": "vllm serve"}, "key belongs in the environment"),
        ({"kind": "embedded"}, 'needs kind = "vllm"'),
    ],
)
def test_an_impossible_layout_is_refused(machine, engine, message):
    with pytest.raises(RollwiseError, match=message):
        launch_on(machine("cuda", 4), **engine)


@pytest.mark.parametrize(
    ("free", "engine", "gib", "sleeps"),
    [
        (70, {}, 26, False),  # all that it can use
        (30, {}, 15, False),
        (12, {}, 26, True),
        (12, {"sleep": False}, 6, False),
        (30, {"memory": 0.5}, 40, True),
    ],
)
def test_both_stay_resident_when_they_fit(machine, free, engine, gib, sleeps):
    device, config = machine("cuda", 1, free), vllm_config(**engine)
    sizes = {"weight_bytes": 2 * GIB, "cache_bytes": 20 * GIB, "movable_bytes": 40 * GIB}
    share = share_memory(config.engine, place(config, device), device, **sizes)
    assert (share.fraction * 80, share.sleeps) == (pytest.approx(gib), sleeps)


def test_a_memory_cap_counts_what_vllm_takes(machine):
    device = machine("cuda", 1, free_gib=70).capped(24 * GIB)
    assert device.free_memory() == 24 * GIB
    machine("cuda", 1, free_gib=60)  # another process has taken 10
    assert device.free_memory() == 14 * GIB


def test_launched_teachers_get_devices_of_their_own(machine):
    teacher = {"teacher.model": "t", "teacher.kind": "vllm", "teacher.tp": 2}
    config = tiny.config(teacher | {"engine.kind": "vllm", "engine.dp": 2, "reference.weight": 1})
    placement = place(config, machine("cuda", 4))
    assert (placement.replicas, placement.teachers) == ([["0"], ["1"]], {"teacher": ["2", "3"]})
    with pytest.raises(
        RollwiseError, match=r"needs 4 devices, and it sees 3: 2 replicas x 1 .* \+ 2 for teacher"
    ):
        place(config, machine("cuda", 3))


def test_too_many_devices_fail_before_any_launch_or_load(machine, run_settings, monkeypatch):
    monkeypatch.setattr(accelerator, "for_run", lambda _: machine("cuda", 1))
    monkeypatch.delattr(Launcher, "start")
    monkeypatch.delattr(ModelFiles, "load_model")
    teacher = {"teacher.model": run_settings["model"], "teacher.kind": "vllm"}
    with pytest.raises(RollwiseError, match=r"1 for the learner \+ 1 for teacher"):
        rollwise.train(tiny.config(run_settings | teacher))


def test_a_launch_is_safe_and_passes_arguments_on(machine, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-c, GPU-a,GPU-b")
    launch = launch_on(machine("cuda", 3), tp=2, args="--seed 3 --x 'a b; c'")
    assert launch.command[-4:] == ["--seed", "3", "--x", "a b; c"]
    unsafe = {"--host", "--port", "--trust-remote-code", "--allowed-local-media-path"}
    assert not unsafe & set(launch.command)
    assert launch.environment["CUDA_VISIBLE_DEVICES"] == "GPU-a,GPU-b"
    assert not {"VLLM_ALLOW_INSECURE_SERIALIZATION", accelerator.ASCEND_NZ} & set(
        launch.environment
    )


def test_an_ascend_launch(machine, monkeypatch):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "8,9,10,11")
    launch = launch_on(machine("npu", 4), sleeps=True, tp=2, dp=2)
    assert launch.environment["ASCEND_RT_VISIBLE_DEVICES"] == "10,11"
    assert launch.environment["VLLM_ASCEND_ENABLE_NZ"] == "0"
    assert "CUDA_VISIBLE_DEVICES" not in launch.environment
    assert "--enable-sleep-mode" in launch.command


def test_a_conflicting_ascend_setting_is_refused_not_overridden(machine, monkeypatch):
    monkeypatch.setenv("VLLM_ASCEND_ENABLE_NZ", "1")
    with pytest.raises(RollwiseError, match="VLLM_ASCEND_ENABLE_NZ"):
        launch_on(machine("npu", 1), sleeps=True)


def test_an_npu_learner_needs_no_triton(machine):
    assert isinstance(packed_layout(Pack.of([Tree([1, 2])]), machine("npu", 1)), SegmentLayout)


def test_an_npu_ipc_handle_survives_json(monkeypatch):
    """torch_npu's `_share_npu_` gives what `_new_shared_npu` takes, with the device first."""
    handle, opened = (3, b"\x00\xff", 64, 0, b"/counter", 1, None, False), []
    storage = types.SimpleNamespace(_share_npu_=lambda: handle)
    npu = types.SimpleNamespace(type="npu", index=0)
    sent = rollwise_worker.share(types.SimpleNamespace(device=npu, untyped_storage=lambda: storage))
    monkeypatch.setattr(torch.UntypedStorage, "_new_shared_npu", lambda *a: opened.extend(a), False)
    monkeypatch.setattr(torch, "empty", lambda *_, **__: types.SimpleNamespace(set_=id))
    rollwise_worker.open_shared(json.loads(json.dumps(sent)), npu)
    assert opened == [0, *handle[1:]]


def test_both_ends_of_an_hccl_group_agree_on_its_id(monkeypatch):
    def group(store, rank, size, options):
        return rank, size, options.group_id, options.global_ranks_in_group, options._timeout.seconds

    group.Options = types.SimpleNamespace
    module = types.SimpleNamespace(ProcessGroupHCCL=group)
    monkeypatch.setitem(sys.modules, "torch_npu._C._distributed_c10d", module)
    store, npu = torch.distributed.HashStore(), types.SimpleNamespace(type="npu")
    first, second = (rollwise_worker.join_group(store, rank, 2, npu, "", 9) for rank in (0, 1))
    assert (first, second) == ((0, 2, first[2], [], 9), (1, 2, first[2], [], 9))


def test_expert_weights_that_waking_swapped_on_ascend_are_put_back():
    model = torch.nn.ModuleDict({"experts": torch.nn.Module()})
    original = model.experts.w13_weight = torch.nn.Parameter(torch.zeros(2, 3, 4))
    before = dict(model.named_parameters())
    model.experts.w13_weight = torch.nn.Parameter(original.transpose(1, 2))
    rollwise_worker.restore_parameters(model, before)
    assert model.experts.w13_weight is original


@pytest.mark.parametrize("reported", ["experts.w2", "experts.routed_experts.w2"])
def test_experts_count_as_loaded_under_either_name_that_vllm_reports(reported):
    inner = torch.nn.ParameterDict({"w13": torch.zeros(1), "w2": torch.zeros(1)})
    model = torch.nn.ModuleDict({"experts": torch.nn.ModuleDict({"routed_experts": inner})})
    session = types.SimpleNamespace(_model=model, _loaded={reported})
    assert rollwise_worker._Session._missing(session) == ["experts.routed_experts.w13"]


@pytest.mark.parametrize("architecture", ["qwen3", "llama", "qwen3_moe", "mixtral", "gpt_neox"])
def test_weights_travel_under_the_names_of_their_checkpoint(tmp_path, architecture):
    tiny.model(architecture).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    rename, on_disk = CheckpointNames(model), load_file(tmp_path / "model.safetensors")
    for factor in (1, 2):  # the second time takes what it remembers from the first
        sent = dict(rename({name: factor * p for name, p in model.named_parameters()}))
        expected = {name: factor * tensor for name, tensor in on_disk.items()}
        torch.testing.assert_close(sent, expected, rtol=0, atol=0)
    if architecture == "qwen3_moe":
        assert "model.layers.1.mlp.experts.3.up_proj.weight" in sent


def test_an_offloaded_learner_trains_as_before():
    settings = {"trainer.dtype": "bfloat16", "trainer.max_logprob_gap": 99, "optim.lr": 1e-2}
    staying, moving = (tiny.learner(tiny.model(), settings) for _ in range(2))
    for step in (1, 2, 3):
        groups = tiny.made_up_groups([(5, [4, 6])], seed=step, version=step - 1)
        staying.train(groups, step)
        moving.train(groups, step)
        moving.optimizer.offload()
        torch.testing.assert_close(
            moving.optimizer.state(), staying.optimizer.state(), rtol=0, atol=0
        )
        moving.optimizer.restore()
