"""Real NCCL between processes on one GPU. Run with `pytest -m gpu`, with `vllm` on the path.

NCCL refuses two ranks on one GPU unless it takes them for different machines. So each process gets
its own NCCL_HOSTID, and they talk through loopback sockets. No setting of the device is changed.
"""

import asyncio
import json
import os
import subprocess
import sys

import psutil
import pytest
import torch

import naive
import servers
import tiny
from rollwise import RollwiseError
from rollwise.distributed.vllm import buckets
from rollwise.distributed.vllm.sender import Sender
from rollwise.engines.vllm.launch import STANDALONE
from rollwise.engines.vllm.standalone.rollwise_worker import software
from rollwise.engines.vllm.versions import software_of
from rollwise.learner.sharding import whole

# A signal cannot interrupt NCCL, so the deadline ends the whole process.
pytestmark = [pytest.mark.gpu, pytest.mark.timeout(420, method="thread")]
DEVICE = "cuda"
SIZE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
LEARNER = {"trainer.device": DEVICE, "trainer.compile": False, "rollout.top_k": 0}
VLLM = {
    "engine.memory": 0.05,
    "engine.args": ["--enforce-eager", "--kv-cache-memory-bytes", "300000000"],
    "engine.timeout": 90,
    "engine.start_timeout": 240,
}
ELSEWHERE = {"engine.command": ["env", "NCCL_HOSTID=server", "vllm", "serve"]}
RECEIVER = """
import json, sys, time, torch, rollwise_worker as shared
directions, size, device = json.loads(sys.argv[1]), int(sys.argv[2]), torch.device(sys.argv[3])
group = shared.join_group(shared.join_store(directions), 1, 2, device, "127.0.0.1", 60)
shared.warm_up(group, device)
bucket = torch.empty(size, dtype=torch.uint8, device=device)
shared.broadcast(group, bucket)
print("checksum", shared.checksum(bucket, json.loads(sys.argv[4])), flush=True)
time.sleep(300)
"""


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("NCCL_HOSTID", "learner")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")
    monkeypatch.setenv("NCCL_DEBUG", "WARN")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"), **SIZE)


@pytest.fixture
def two_nodes(loopback):
    """A Ray cluster of two nodes, each of which declares the same GPU."""
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    try:
        for name in ("first", "second"):
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("CUDA_VISIBLE_DEVICES", gpu)
                patch.setenv("NCCL_HOSTID", name)
                sizes = {"num_cpus": 1, "num_gpus": 1, "object_store_memory": 2**28}
                cluster.add_node(include_dashboard=False, **sizes)
        yield {"cluster.address": cluster.address, "trainer.ranks": 2, "cluster.timeout": 180}
    finally:
        cluster.shutdown()


def assert_follows(driver, seed):
    """After a sync, vLLM is within bfloat16's noise of new weights, and far from the old ones."""
    old, new = (tiny.model(seed=each, **SIZE) for each in (seed - 1, seed))
    driver.become(new)
    groups, temperature = driver.generate(), servers.SAMPLING["temperature"]
    gap, stale = (naive.gaps(each, groups, temperature=temperature).mean() for each in (new, old))
    print(f"gap {gap:.4f} to the new weights, {stale:.4f} to the old")
    assert gap < 0.1
    assert gap < stale / 10


def test_a_broadcast_arrives_and_one_to_a_dead_process_only_raises(tmp_path):
    device = torch.empty(0, device=DEVICE).device
    weights = [("w", torch.randn(2**25, device=device))]  # more than any buffer on the way holds
    sender = Sender(lambda: weights, device)
    directions, bucket = sender.open_store(tmp_path), sender.stage(first=True, version=1)
    arguments = [json.dumps(directions), bucket["bytes"], device, json.dumps(bucket["entries"])]
    path = os.pathsep.join(filter(None, [str(STANDALONE), os.environ.get("PYTHONPATH")]))
    receiver = subprocess.Popen(
        [sys.executable, "-c", RECEIVER, *map(str, arguments)],
        env=os.environ | {"NCCL_HOSTID": "receiver", "PYTHONPATH": path},
        stdout=subprocess.PIPE,
        text=True,
    )
    try:
        asyncio.run(sender.join(2, 60))
        asyncio.run(sender.broadcast())
        assert servers.read_until(receiver, "checksum")[-1].split()[1] == bucket["checksum"]
        receiver.kill()
        with pytest.raises(RollwiseError, match="lost contact"):
            asyncio.run(sender.broadcast())
    finally:
        receiver.kill()
        receiver.communicate()
        sender.close()
    assert torch.ones(9, device=device).sum() == 9  # the device could still save a checkpoint


def test_vllm_reports_its_versions_without_starting():
    assert asyncio.run(software_of(["vllm", "serve"])) == software()
    assert software()["nccl"]


def test_weights_reach_vllm_by_broadcast(model, tmp_path, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 1)
    with servers.paired(model, tmp_path, LEARNER | VLLM | ELSEWHERE) as driver:
        assert driver.runtime.engine.transport.description == "broadcast (1 workers)"
        assert_follows(driver, seed=1)
        assert_follows(driver, seed=2)


def test_a_worker_killed_during_a_sync_is_replaced_once_and_then_named(
    model, tmp_path, monkeypatch
):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 1)
    settings = LEARNER | VLLM | ELSEWHERE | {"engine.restarts": 1}
    with servers.paired(model, tmp_path, settings) as driver:
        sender, calls, killed = driver.worker.sender, [], []

        async def killing(broadcast=sender.broadcast):
            calls.append(1)
            if len(calls) == 2:
                guardian = psutil.Process(driver.runtime.engine.replicas[0].client.process.pid)
                family = guardian.children(recursive=True)
                killed.append(next(p for p in family if "EngineCore" in " ".join(p.cmdline())))
                killed[-1].kill()
            await broadcast()

        sender.broadcast = killing
        assert_follows(driver, seed=1)
        assert len(killed) == 1
        calls.clear()
        with pytest.raises(RollwiseError, match="vLLM replica 0"):
            driver.sync()


def test_ipc_and_sleep_work_with_expandable_segments(model, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    with servers.paired(model, tmp_path, LEARNER | VLLM | {"engine.sleep": True}) as driver:
        assert driver.runtime.engine.transport.description == "IPC (1 workers)"
        assert_follows(driver, seed=1)
        replica = driver.runtime.engine.replicas[0]
        before = driver.run(replica.describe_workers())[0]["allocations"]
        driver.generate()
        assert driver.run(replica.describe_workers())[0]["allocations"] > before  # its progress


def test_two_ranks_under_ray_give_one_ranks_gradient(model, two_nodes, tmp_path):
    import ray

    def gradients(worker):
        return {name: whole(g).cpu() for name, g in worker.learner.optimizer.gradients().items()}

    settings = LEARNER | {"trainer.dtype": "float32", "trainer.max_logprob_gap": 99}
    settings |= {"engine.kind": "embedded", "engine.timeout": 1800, "engine.memory": 0.02}
    found = []
    for more in ({}, two_nodes):
        with servers.paired(model, tmp_path, settings | more) as driver:
            groups = tiny.made_up_groups([(140, [4, 20, 1, 17]), (1, [20, 7]), (17, [19, 2, 6])])
            driver.session.forward_backward(tiny.sampled_under(driver.session.config, groups))
            if more:
                actors = driver.runtime.workers._actors
                calls = [
                    each.__ray_call__.remote(lambda a: gradients(a._worker)) for each in actors
                ]
                found.append(ray.get(calls, timeout=120)[0])
            else:
                found.append(gradients(driver.worker))
    error = naive.relative_error(found[1], found[0])
    print(f"two ranks against one: {error:.1e}")
    assert error < 1e-3


def test_two_ranks_under_ray_take_turns_with_vllm(model, two_nodes, tmp_path):
    settings = LEARNER | VLLM | two_nodes | {"engine.sleep": True}
    with servers.paired(model, tmp_path, settings) as driver:
        assert driver.runtime.engine.transport.description == "IPC (1 workers)"
        assert_follows(driver, seed=1)
        assert_follows(driver, seed=2)
