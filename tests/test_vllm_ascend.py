"""Ascend, with stand-ins that do what the vendors' source does. None of this has met an NPU.

Each test names its source: vllm-ascend 0.23, torch_npu 2.10, vLLM 0.23 or verl.
"""

import asyncio
import json
import os
import sys
import types

import pytest
import torch

import tiny
from rollwise import RollwiseError
from rollwise.device import accelerator
from rollwise.device.accelerator import Accelerator
from rollwise.distributed.inspection import DeviceReport
from rollwise.distributed.placement import Placement
from rollwise.distributed.vllm import preflight
from rollwise.engines.vllm import versions
from rollwise.engines.vllm.engine import VllmEngine
from rollwise.engines.vllm.launch import SLEEP_FLAG, Launch
from rollwise.engines.vllm.process import Log, ServerProcess
from rollwise.engines.vllm.replica import Replica
from rollwise.engines.vllm.servers import Servers
from rollwise.engines.vllm.standalone import rollwise_worker

NPU = types.SimpleNamespace(type="npu", index=0)
PINNED = {"torch": "2.10.0+cpu", "cuda": "", "nccl": "", "torch_npu": "2.10.0.post4"}
PORTS = ("HCCL_HOST_SOCKET_PORT_RANGE", "HCCL_NPU_SOCKET_PORT_RANGE")


def servers_environment(folder, *flags):
    """The environment that a launched server really gets."""
    script = "import json, os; print(json.dumps(dict(os.environ)))"
    log = Log(folder / "log")
    process = ServerProcess(Launch([sys.executable, "-c", script, *flags], {}), log, folder / "no")

    async def wait():
        while process.exit_status() is None:
            await asyncio.sleep(0.05)

    asyncio.run(wait())
    return json.loads(log.path.read_text())


def test_a_server_can_share_its_chip_and_sleep(tmp_path, monkeypatch):
    """verl's constants_ppo.py has the ports. `CaMemAllocator` asserts on the allocator's text."""
    monkeypatch.setenv(PORTS[0], "60000-60050")
    monkeypatch.delenv(PORTS[1], raising=False)
    monkeypatch.setenv("RANK_TABLE_FILE", "/cluster/ranks.json")
    monkeypatch.setenv("PYTORCH_NPU_ALLOC_CONF", "page_size:1g,expandable_segments:True")
    environment = servers_environment(tmp_path, SLEEP_FLAG)
    assert [environment[name] for name in PORTS] == ["60000-60050", "auto"]
    assert "RANK_TABLE_FILE" not in environment
    assert environment["PYTORCH_NPU_ALLOC_CONF"] == "page_size:1g,expandable_segments:False"


def test_a_learner_can_share_its_chip(monkeypatch):
    """ProcessGroupHCCL builds a group without global ranks from RANK_TABLE_FILE, if that is set."""
    npu = types.SimpleNamespace(is_available=lambda: True, current_device=lambda: 0)
    environment = {"RANK_TABLE_FILE": "/cluster/ranks.json"}
    config = tiny.config({"trainer.device": "npu"})
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", environment)
        patch.setattr(torch.cuda, "is_available", lambda: False)
        patch.setattr("importlib.util.find_spec", lambda name: True)
        patch.setitem(sys.modules, "torch_npu", npu)
        patch.setattr(torch, "get_device_module", lambda _: npu)
        patch.setattr(torch, "device", lambda *_: NPU)
        accelerator.for_run(config)
    assert environment == dict.fromkeys(PORTS, "auto")


def test_a_server_gets_its_chips_in_ascending_order():
    """CANN finds no device in any other list, and Ray builds its list from a set of strings."""
    environment = Accelerator(NPU, torch.bfloat16).vllm_environment(["10", "8", "11", "9"])
    assert environment["ASCEND_RT_VISIBLE_DEVICES"] == "8,9,10,11"


def test_a_list_of_chips_in_another_order_is_named_and_does_not_mean_the_cpu(monkeypatch):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "10,9")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: True)
    with pytest.raises(RollwiseError, match="export ASCEND_RT_VISIBLE_DEVICES=9,10"):
        accelerator.for_run(tiny.config({"trainer.device": "auto"}))


class FusedMoE(torch.nn.Module):
    """One worker's layer under expert parallelism. It owns expert 0 of 2."""

    def __init__(self):
        super().__init__()
        # `process_weights_after_loading` leaves bare, transposed parameters.
        self.w2_weight = torch.nn.Parameter(torch.zeros(1, 3, 2), requires_grad=False)

    def weight_loader(self, param, weight, expert_id):
        if expert_id:
            return False
        param.data[expert_id] = weight
        return True

    def load_weights(self, weights):
        """As Qwen3MoeModel's does, this looks up the parameters anew for each call."""
        parameters, loaded = dict(self.named_parameters()), set()
        for name, weight in weights:
            param = parameters["w2_weight"]
            if param.weight_loader(param, weight, expert_id=int(name)):
                loaded.add("w2_weight")
        return loaded

    def start_layerwise_reload(self):
        """As vLLM's does, this puts the kernel's parameter back once the own experts are in."""
        kernel = self.w2_weight

        def online_process_loader(param, weight, expert_id):
            if is_own := self.weight_loader(param, weight, expert_id):
                kernel.data.copy_(param.data.transpose(1, 2))
                self.w2_weight = kernel
            return is_own

        self.w2_weight = torch.nn.Parameter(torch.zeros(1, 2, 3), requires_grad=False)
        self.w2_weight.weight_loader = online_process_loader

    def wake_up(self):
        """As NPUWorker's does."""
        self.w2_weight = torch.nn.Parameter(self.w2_weight.transpose(1, 2), requires_grad=False)


def test_experts_load_across_buckets_also_after_waking_and_reconnecting(monkeypatch):
    model, weight = FusedMoE(), torch.arange(6.0).view(2, 3)
    reload = types.SimpleNamespace(initialize_layerwise_reload=FusedMoE.start_layerwise_reload)
    monkeypatch.setattr(rollwise_worker, "_reload_module", lambda: reload)
    monkeypatch.setattr(rollwise_worker, "join_store", lambda _: None)
    parallel = types.SimpleNamespace(data_parallel_index=0, world_size=1)
    config = types.SimpleNamespace(parallel_config=parallel, model_config=None)
    worker = types.SimpleNamespace(vllm_config=config, get_model=lambda: model, rank=0)
    hello, session = {"run": "r", "seconds": 9, "replica": 0, "host": ""}, None
    for factor in (1, 2):
        session = rollwise_worker._Session(worker, hello, session)
        session._device = NPU
        session._begin_reload()
        assert model.load_weights([("0", factor * weight)]) == {"w2_weight"}
        assert model.load_weights([("1", -weight)]) == set()
        assert torch.equal(model.w2_weight[0], factor * weight.T)
        model.wake_up()


@pytest.mark.parametrize(("kind", "keeps_table"), [("npu", True), ("cuda", False)])
def test_sleep_keeps_the_table_of_experts_and_caches_are_freed_before_waking(kind, keeps_table):
    """NPUWorker.sleep keeps its pool of weights, and `expert_ids_per_ep_rank`, only at level 1."""
    events = []

    async def note(event=None):
        events.append(event)

    client = types.SimpleNamespace(control=note, timeout=9)
    transport = types.SimpleNamespace(
        connect=lambda _: note(), send=note, release_memory=lambda: note("release")
    )
    level = Accelerator(types.SimpleNamespace(type=kind), torch.bfloat16).sleep_level
    servers = Servers([Replica(client, "m", 9, 1, 1, True)])
    engine = VllmEngine(servers, transport, {2}, sleep_level=level)
    asyncio.run(engine.sleep())
    asyncio.run(engine.sync(7))
    assert (events[0] == "/sleep?level=1") == keeps_table
    order = ["/wake_up?tags=weights", 7, "release", "/wake_up?tags=kv_cache"]
    assert [event for event in events if event in order] == order


def test_an_hccl_group_blocks_in_wait_and_is_really_aborted(monkeypatch):
    """ProcessGroupHCCL.hpp names the variable, and Init.cpp binds `abort_hccl_comm(reason)`."""

    class ProcessGroupHCCL:
        Options = types.SimpleNamespace

        def __init__(self, *_):
            self.blocks, self.is_open = os.environ.get("TORCH_HCCL_BLOCKING_WAIT") == "1", True

        def abort(self):
            """torch's Backend.abort, which does nothing."""

        def abort_hccl_comm(self, reason):
            self.is_open = False

    module = types.SimpleNamespace(ProcessGroupHCCL=ProcessGroupHCCL)
    monkeypatch.setitem(sys.modules, "torch_npu._C._distributed_c10d", module)
    before = dict(os.environ)
    group = rollwise_worker.join_group(torch.distributed.HashStore(), 0, 2, NPU, "", 9)
    assert group.blocks
    assert dict(os.environ) == before  # later groups keep their watchdog
    rollwise_worker.abort(group, NPU)
    assert not group.is_open


def test_npus_are_matched_by_chip_not_by_index(monkeypatch):
    """The chip is found as in `npu_generate_uuid`, and the UUID as in `get_device_uuid`."""

    def chip(visible, index, **properties):
        npu = types.SimpleNamespace(
            get_device_properties=lambda _: types.SimpleNamespace(**properties)
        )
        monkeypatch.setattr(torch, "get_device_module", lambda _: npu)
        monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", visible)
        return rollwise_worker.physical_device(types.SimpleNamespace(type="npu", index=index))

    assert chip("", 5) == chip("4,5", 1) == chip("5", 0) != chip("4,5", 0)
    assert chip("", 0, uuid="a") != chip("", 0, uuid="b")  # in two containers


@pytest.mark.parametrize(
    ("driver", "colocated", "works"),
    [
        ("25.2.0", True, False),
        ("24.1.rc3", True, False),
        ("25.2.0", False, True),
        ("25.3.rc1.2", True, True),
        ("25.5.t3.b001", True, True),
    ],
)
def test_ipc_needs_a_recent_driver(monkeypatch, driver, colocated, works):
    """The limit and the forms are from verl's `check_ipc_version_support`."""
    utils = types.SimpleNamespace(get_cann_version={"DRIVER": driver}.get)
    monkeypatch.setitem(sys.modules, "torch_npu.npu.utils", utils)
    monkeypatch.setattr(versions, "software_of", lambda _: asyncio.sleep(0, PINNED))
    device = Accelerator(NPU, torch.bfloat16)
    report = DeviceReport("h", "chip", "910B", 1, device.driver_version(), None, PINNED)
    site = types.SimpleNamespace(
        accelerator=device, placement=Placement([], {}, colocated), inspect_ranks=lambda: [report]
    )
    check = preflight.check_launched(tiny.config({"engine.kind": "vllm"}), site)
    if works:
        assert asyncio.run(check) == PINNED
    else:
        with pytest.raises(RollwiseError, match=r"25\.3\.RC1 or later"):
            asyncio.run(check)


def test_the_staging_buffer_is_no_expandable_segment(monkeypatch):
    """torch_npu's `_set_allocator_settings` takes only this one option."""
    calls = []
    memory = types.SimpleNamespace(_set_allocator_settings=calls.append)
    monkeypatch.setitem(sys.modules, "torch_npu.npu.memory", memory)
    monkeypatch.setenv("PYTORCH_NPU_ALLOC_CONF", "page_size:1g,expandable_segments:True")
    with accelerator.shareable_memory("npu"):
        calls.append("allocate")
    assert calls == ["expandable_segments:False", "allocate", "expandable_segments:True"]


def test_the_checksum_holds_even_if_sums_saturate(monkeypatch):
    class OnNpu(torch.Tensor):
        device = NPU

        def sum(self, dim):
            exact = self.as_subclass(torch.Tensor).numpy().astype(object).sum(dim)
            return torch.tensor([max(-(2**63), min(total, 2**63 - 1)) for total in exact])

    monkeypatch.setattr(rollwise_worker, "NPU_CHECKSUM_ROWS", 2)
    bucket = torch.full((3 * 8192,), 100, dtype=torch.uint8)
    before = rollwise_worker.checksum(bucket.as_subclass(OnNpu), [])
    bucket[9000] ^= 1
    assert rollwise_worker.checksum(bucket.as_subclass(OnNpu), []) != before
