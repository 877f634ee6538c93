"""What joins the learner to vLLM on several devices, shown with made-up devices and versions."""

import asyncio
import contextlib
import json
import os
import re
import shutil
import time
import types
import venv
from pathlib import Path

import pytest
import torch

import rollwise
import tiny
from rollwise import RollwiseError, cli
from rollwise.commands import doctor
from rollwise.config import EngineConfig
from rollwise.device import accelerator, internals, variables
from rollwise.device.accelerator import GIB, Accelerator
from rollwise.distributed import inspection
from rollwise.distributed.cluster.connection import connect
from rollwise.distributed.group import LocalWorkerGroup
from rollwise.distributed.placement import Demand, Layout, shard_size
from rollwise.distributed.vllm import transports
from rollwise.engines.vllm import versions
from rollwise.engines.vllm.client import Client
from rollwise.engines.vllm.launch import Launch
from rollwise.engines.vllm.launcher import Launcher
from rollwise.engines.vllm.servers import Servers
from rollwise.engines.vllm.standalone.rollwise_worker import software
from rollwise.model.loading import ModelFiles
from rollwise.utils.stalls import StallTimer

OLD = {"torch": "2.11.0+cu130", "cuda": "13.0", "nccl": "2.28.9", "torch_npu": ""}
NEW = {"torch": "2.14.1+cu130", "cuda": "13.0", "nccl": "2.30.7", "torch_npu": ""}
OLD_TORCH = {
    "__init__.py": "from torch import version\n__version__, Tensor = '2.11.0+cu130', object\n"
    "device = object\nnn = type('nn', (), {'Module': object})",
    "version.py": "cuda = '13.0'",
    "distributed.py": "def is_nccl_available(): return True",
    "cuda/__init__.py": "",
    "cuda/nccl.py": "def version(): return 2, 28, 9",
    "../vllm.py": "raise SystemExit('vLLM was started')",
}


@pytest.fixture(scope="module")
def other_python(tmp_path_factory):
    """The interpreter of a second environment, which has a stand-in for torch 2.11 and for vLLM."""
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, symlinks=True)
    package = next(folder.glob("lib/*/site-packages")) / "torch"
    for name, text in OLD_TORCH.items():
        (package / name).parent.mkdir(parents=True, exist_ok=True)
        (package / name).write_text(text)
    return str(folder / "bin/python")


@pytest.fixture
def gpus(monkeypatch):
    """Gives runs this many made-up GPUs and torch 2.14, and no way to load a model."""

    def with_gpus(count):
        module = types.SimpleNamespace(
            device_count=lambda: count,
            mem_get_info=lambda: (80 * GIB, 80 * GIB),
            get_device_name=lambda device: "A100" if device == 2 else "H100",
        )
        monkeypatch.setattr(Accelerator, "_module", module)
        monkeypatch.setattr(Accelerator, "driver_version", lambda _: "13.0")
        device = Accelerator(torch.device("cuda", 0), torch.bfloat16)
        monkeypatch.setattr(accelerator, "for_run", lambda _: device)
        monkeypatch.setattr(inspection, "physical_device", lambda _: "GPU-0")
        monkeypatch.setattr(inspection, "software", lambda: NEW)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.delenv("PYTHONPATH", raising=False)
        monkeypatch.delattr(ModelFiles, "load_model")

    return with_gpus


@pytest.mark.parametrize(
    ("count", "sync", "message"),
    [
        (1, "auto", r"(?s)torch 2\.14\.1.*IPC handles.* -m pip install torch==2\.11\.0\+cu130 "),
        (2, "auto", r"(?s)NCCL 2\.30\.7.*NCCL 2\.28\.9.*same NCCL.*pip install torch==2\.11"),
        (1, "broadcast", "cannot reach a vLLM on the learner's own device"),
    ],
)
def test_a_sync_that_cannot_work_is_refused_before_any_model_loads(
    gpus, other_python, run_settings, tmp_path, count, sync, message
):
    (tmp_path / "serve.sh").write_text(f'exec {other_python} -m vllm serve "$@"')
    engine = {"kind": "vllm", "command": f"sh {tmp_path}/serve.sh", "sync": sync}
    gpus(count)
    with pytest.raises(RollwiseError, match=message):
        rollwise.train(tiny.config(run_settings | {f"engine.{k}": v for k, v in engine.items()}))


@pytest.mark.parametrize(
    ("count", "driver", "allocator", "expected"),
    [
        (2, "13.0", "", r"(?s)vLLM: torch 2.11.*\[0\]\n +vLLM replica 0: \S+ \[1\].*of 80 GiB.*KV"),
        (2, "12.8", "", "FAILED   versions    vLLM's torch is built for CUDA 13.0"),
        (3, "13.0", "", "FAILED   devices .*CUDA_DEVICE_ORDER=PCI_BUS_ID"),
        (1, "13.0", "backend:cudaMallocAsync", "FAILED   versions .*cudaMallocAsync"),
    ],
)
def test_doctor_looks_at_the_hardware_before_any_model_loads(
    gpus, other_python, tiny_model, monkeypatch, capsys, count, driver, allocator, expected
):
    gpus(count)
    monkeypatch.setattr(doctor, "WITH_MODEL", ())
    monkeypatch.setattr(inspection, "software", lambda: OLD)
    monkeypatch.setattr(Accelerator, "driver_version", lambda _: driver)
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", allocator)
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    words = ["--model", str(tiny_model), "--rollout.max_tokens", "9", "--engine.kind", "vllm"]
    status = cli.main(["doctor", *words, "--engine.command", f"{other_python} -m vllm"])
    assert re.search(expected, capsys.readouterr().out)
    assert status == ("FAILED" in expected)


def test_versions_that_can_sync_are_let_through():
    older = OLD | {"torch": "2.10.0", "nccl": "2.27.5"}
    for ours, theirs in [(OLD, NEW), (OLD, older), (NEW, NEW | {"torch": "2.14.0"})]:
        versions.check_can_sync("cuda", ours, theirs, ipc=True, broadcast=False)
    versions.check_can_sync("cuda", NEW, OLD, ipc=False, broadcast=False)  # files
    assert asyncio.run(versions.software_of(["true"])) is None


class StandInRank:
    """Rank 0 on GPU "a", with a dictionary as its store."""

    def __init__(self):
        self.receipts = {}

    async def open_sender(self, servers_are_ours):
        return "a"

    async def open_store(self, meeting):
        return {}

    async def ipc_handle(self):
        return []

    async def join_broadcast_group(self, size, seconds):
        pass

    async def read_receipts(self, names):
        return {name: self.receipts.get(name, {}) for name in names}


def connect_to(devices, theirs=None, fails=False, **engine):
    """Connect to one server with workers on `devices`. With `fails`, its last one cannot join."""
    rank = StandInRank()

    async def call_extension(request):
        for index, device in enumerate(devices):
            answer = {"device": device, "software": theirs or software()}
            rank.receipts[f"0.{index}"] = answer | {"call": request["call"]}
        if fails and request["do"] == "connect":
            rank.receipts[f"0.{index}"]["error"] = "no route to the learner"
            await asyncio.sleep(60)  # its siblings wait for it

    client = types.SimpleNamespace(name="vLLM")
    replica = types.SimpleNamespace(
        workers=len(devices), client=client, call_extension=call_extension
    )
    config = EngineConfig(kind="vllm", **engine)
    transport = transports.WorkerTransport(LocalWorkerGroup(rank), config, "host", "cuda")
    asyncio.run(asyncio.wait_for(transport.connect([replica]), 30))
    return transport.description


@pytest.mark.parametrize(
    ("devices", "options", "message"),
    [
        ("ab", {"sync": "broadcast"}, "rank 0 and worker 0 of vLLM are on the same device"),
        ("bb", {"url": "http://h:1"}, "worker 0 of vLLM and worker 1 of vLLM are on the same"),
        ("aa", {}, "worker 0 of vLLM and worker 1 of vLLM are on the same"),
        ("b", {"theirs": OLD | {"nccl": "2.1.0"}}, "same NCCL"),
        ("bc", {"fails": True}, "worker 1 of vLLM failed:\nno route to the learner"),
    ],
)
def test_workers_that_cannot_form_a_group_are_named(monkeypatch, devices, options, message):
    monkeypatch.setattr(transports, "RECEIPT_SECONDS", 0.01)
    assert connect_to("ab") == "IPC (1 workers) and broadcast (1 workers)"
    with pytest.raises(RollwiseError, match=message):
        connect_to(devices, **options)


def test_ranks_leave_nccls_interface_alone_for_attached_servers(monkeypatch):
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    assert variables.for_rank("cuda", "3", True, attaches=False)["NCCL_SOCKET_IFNAME"][:2] == "lo"
    assert "NCCL_SOCKET_IFNAME" not in variables.for_rank("cuda", "3", True, attaches=True)


@pytest.mark.parametrize(
    ("variable", "others"),
    [(None, []), ("PYTORCH_ALLOC_CONF", ["max_split_size_mb:64"]), ("PYTORCH_CUDA_ALLOC_CONF", [])],
)
def test_segments_stop_growing_only_for_the_staging_buffer(monkeypatch, variable, others):
    calls = []
    monkeypatch.setattr(internals, "set_expandable_segments", lambda *call: calls.append(call))
    for name in variables.ALLOCATOR["cuda"]:
        monkeypatch.delenv(name, raising=False)
    if variable:
        monkeypatch.setenv(variable, ", ".join([*others, "expandable_segments:True"]))
    with accelerator.shareable_memory("cuda"):
        assert calls == [(False, *others)]
    assert calls[1:] == [(True, *others)]


@pytest.mark.parametrize(
    ("ranks", "servers", "bundles"),
    [(8, [4], [8]), (8, [2, 2, 2], [8]), (4, [2, 2, 2], [4]), (12, [4], [4] * 3), (16, [], [8, 8])],
)
def test_ranks_are_reserved_in_bundles_as_large_as_the_nodes_allow(ranks, servers, bundles):
    assert Layout.of(Demand(ranks, servers, {}), [8, 8]).bundles == servers + bundles


@pytest.mark.parametrize(("billions", "size"), [(8, 8), (32.8, 16), (70, 48)])
def test_a_large_model_is_sharded_over_several_nodes(billions, size):
    nodes = [node for node in "abcdef" for _ in range(8)]
    assert shard_size(nodes, 16e9 * billions, 64 * GIB) == size


def test_on_ray_each_server_gets_its_own_devices_and_packages(other_python, tmp_path, monkeypatch):
    """Ray is told not to narrow what a process sees, as the guides for Ascend have users do."""
    from ray.cluster_utils import Cluster

    from rollwise.distributed.cluster import site, workers
    from rollwise.engines.vllm.process import Log

    async def take_devices(group, *_):
        return torch.bfloat16, [types.SimpleNamespace(memory=80 * GIB)]

    monkeypatch.setattr(workers.RayWorkerGroup, "take_devices", take_devices)
    monkeypatch.setattr(workers.RayWorkerGroup, "form_mesh", lambda *_: asyncio.sleep(0))
    monkeypatch.setattr(site, "WorkerActor", type("Idle", (), {"activity": lambda _: 0}))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,8,9,10,11,12")
    monkeypatch.setenv("RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES", "1")
    monkeypatch.setenv("PYTHONPATH", "/opt/cann/python")
    script = (
        "import json, os, torch\n"
        "print(json.dumps(dict(os.environ, torch=torch.__version__)), flush=True)"
    )

    async def launch(config):
        async with contextlib.AsyncExitStack() as stack:
            opened = await site.open_cluster(config, 1, tmp_path, stack)
            devices = opened.placement.replicas[0]
            launch = Launch(
                [other_python, "-c", script], opened.accelerator.vllm_environment(devices)
            )
            _, process = await opened.launcher.spawn(
                "vLLM replica 0", launch, Log(tmp_path / "log")
            )
            while process.exit_status() is None:
                await asyncio.sleep(0.1)
            await process.stop()
            return opened

    cluster = Cluster()
    try:
        cluster.add_node(num_cpus=1, num_gpus=6, include_dashboard=False, object_store_memory=2**27)
        settings = {"engine.kind": "vllm", "engine.tp": 4, "trainer.ranks": 2}
        settings |= {"cluster.address": cluster.address, "trainer.device": "cuda"}
        with connect(tiny.config(settings)):
            opened = asyncio.run(launch(tiny.config(settings)))
    finally:
        cluster.shutdown()
    seen = json.loads((tmp_path / "log").read_text())
    assert seen["torch"] == OLD["torch"]
    assert seen["PYTHONPATH"].split(os.pathsep)[1:] == ["/opt/cann/python"]
    devices = seen["CUDA_VISIBLE_DEVICES"].split(",")
    assert devices == sorted(set(devices), key=int)
    assert len(devices) == 4
    others = [name for name in map(str, range(7, 13)) if name not in devices]
    assert f"[{','.join(others)}]; 2 ranks, of which 2 shard" in opened.layout[0]


@pytest.mark.parametrize(("error", "starts"), [("Address already in use", 2), ("No memory", 1)])
def test_a_server_that_loses_its_port_is_started_once_more(tmp_path, error, starts):
    command = [shutil.which("sh"), "-c", f"echo 'OSError: {error}'; exit 1"]

    async def start():
        async with contextlib.AsyncExitStack() as stack:
            launcher = Launcher(tmp_path, stack)
            await Servers.launch(EngineConfig(), None, launcher, [Launch(command, {})])

    with pytest.raises(RollwiseError, match=error):
        asyncio.run(start())
    assert Path(tmp_path, "vllm-replica-0.log").read_text().count(error) == starts


def ask_slowly(durations, activity):
    """Send requests that take these seconds to a server whose timeout is 1 s."""

    async def exchange(method, route, body, headers):
        await asyncio.sleep(body)
        return 200, b"1"

    async def ask():
        client = Client("vLLM", types.SimpleNamespace(exchange=exchange), timeout=1)
        timer = StallTimer(client.timeout, activity)
        return await asyncio.gather(*(client.ask("/x", each, timer=timer) for each in durations))

    return asyncio.run(ask())


def test_a_timeout_counts_from_the_last_progress():
    def still():
        return asyncio.sleep(0, 7)

    assert ask_slowly([0.3, 0.6, 0.9, 1.2, 1.5], still) == [1] * 5  # a queue
    assert ask_slowly([1.5], lambda: asyncio.sleep(0, time.monotonic())) == [1]  # a long response
    for activity in (still, lambda: asyncio.sleep(60)):
        with pytest.raises(RollwiseError, match="within 1 s of its last progress"):
            ask_slowly([60], activity)
