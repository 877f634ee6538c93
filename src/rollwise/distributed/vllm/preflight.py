"""Refusing a weight sync that cannot work, before any model loads."""

from collections.abc import Sequence

from rollwise.config import Config
from rollwise.device.variables import ALLOCATOR
from rollwise.distributed.inspection import DeviceReport
from rollwise.distributed.placement import Demand
from rollwise.distributed.sites import Site
from rollwise.engines.vllm import versions
from rollwise.engines.vllm.replica import Replica
from rollwise.engines.vllm.standalone.rollwise_worker import Software
from rollwise.errors import RollwiseError

ASCEND_IPC_DRIVER = (25, 3)


async def check_launched(config: Config, site: Site) -> Software | None:
    """Check the sync to the servers that the run will launch. Returns their versions, if known."""
    demand, sync, colocated = Demand.of(config), config.engine.sync, site.placement.shares_device
    ipc = sync == "auto" and colocated
    broadcast = sync != "folder" and not (ipc and sum(demand.replicas) <= demand.ranks)
    first_rank_shares = colocated and demand.ranks <= sum(demand.replicas)
    if sync == "broadcast" and first_rank_shares and not site.accelerator.is_cpu:
        raise RollwiseError(
            'engine.sync = "broadcast" cannot reach a vLLM on the learner\'s own device; set it '
            'to "auto", which uses IPC there'
        )
    theirs = await versions.software_of(config.engine.command)
    for rank in site.inspect_ranks():
        _check_routes(site.accelerator.device.type, rank, theirs, ipc, broadcast)
    return theirs


async def check_attached(config: Config, site: Site, replicas: Sequence[Replica]) -> list[Software]:
    """Check the sync to running servers. Returns their workers' versions, unless files are used."""
    if config.engine.sync == "folder" or not all(replica.has_extension for replica in replicas):
        return []
    ranks = site.inspect_ranks()
    ours = {rank.identity: rank for rank in ranks} if config.engine.sync == "auto" else {}
    workers = [worker for replica in replicas for worker in await replica.describe_workers()]
    for worker in workers:
        ipc = worker["device"] in ours
        sender = ours.get(worker["device"], ranks[0])
        _check_routes(site.accelerator.device.type, sender, worker["software"], ipc, not ipc)
    return [worker["software"] for worker in workers]


def _check_routes(
    kind: str, rank: DeviceReport, theirs: Software | None, ipc: bool, broadcast: bool
) -> None:
    if kind == "npu" and ipc and rank.driver and versions.release(rank.driver) < ASCEND_IPC_DRIVER:
        raise RollwiseError(
            f"{rank.host} has Ascend driver {rank.driver}, and a vLLM on the learner's NPU needs "
            "25.3.RC1 or later for IPC; upgrade the driver, or give vLLM NPUs of its own"
        )
    if ipc and "cudaMallocAsync" in (rank.allocator or ""):
        raise RollwiseError(
            "a vLLM on the learner's GPU gets its weights by IPC, which torch's allocator cannot "
            f"do with backend:cudaMallocAsync; remove that from {' or '.join(ALLOCATOR['cuda'])}"
        )
    if theirs:
        versions.check_can_sync(kind, rank.software, theirs, ipc, broadcast)
