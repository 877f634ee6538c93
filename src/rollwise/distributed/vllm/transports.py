"""How weights reach vLLM's workers, and the proof from each worker that they did.

This only directs: the weights themselves go from our workers straight to vLLM's.
"""

import asyncio
import secrets
import shutil
from collections import Counter
from collections.abc import Awaitable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rollwise.config import EngineConfig
from rollwise.distributed.group import WorkerGroup
from rollwise.distributed.worker import Worker
from rollwise.engines.vllm.engine import LAST_WORDS_SECONDS
from rollwise.engines.vllm.replica import Replica
from rollwise.engines.vllm.standalone.rollwise_worker import software
from rollwise.engines.vllm.versions import check_can_sync
from rollwise.errors import RollwiseError
from rollwise.utils.tasks import gather, uninterrupted

GROUP_SECONDS = 300  # to form the broadcast group, and for each broadcast
RECEIPT_SECONDS = 1  # between looks for a worker's error during a call
Receipts = dict[str, dict[str, Any]]  # by vLLM worker, which is named "replica.index"


def pair_up(our_devices: Sequence[str | None], vllm_devices: Mapping[str, str]) -> dict[str, int]:
    """Return, for each vLLM worker that is colocated with a worker of ours, that one's rank.

    Where several of ours are on one physical device, they share its vLLM workers evenly.
    """
    pairs: dict[str, int] = {}
    load: Counter[int] = Counter()
    for vllm_worker, device in vllm_devices.items():
        colocated = [rank for rank, ours in enumerate(our_devices) if ours == device]
        if colocated:
            least_loaded = min(colocated, key=lambda rank: load[rank])
            pairs[vllm_worker] = least_loaded
            load[least_loaded] += 1
    return pairs


def check_apart(devices: Mapping[str, str | None]) -> None:
    """Raise if two of these processes, which are given by name, are on one device."""
    owners: dict[str | None, str] = {}
    for name, device in devices.items():
        if device in owners:
            raise RollwiseError(
                f"weight sync: {owners[device]} and {name} are on the same device. Give each vLLM "
                'worker a device of its own, and set engine.sync = "auto" if one is the learner\'s'
            )
        owners[device] = name


class WorkerTransport:
    """Sends through our vLLM worker extension: by IPC where colocated, and else by broadcast."""

    checks_content = True

    def __init__(
        self, workers: WorkerGroup, config: EngineConfig, meeting: Path | str, kind: str
    ) -> None:
        """`meeting` is where the rendezvous store goes: a private folder, or a host.

        `kind` is the kind of device.
        """
        self._workers, self._config, self._meeting, self._kind = workers, config, meeting, kind
        self.description = ""
        self._run = secrets.token_hex(8)  # by which vLLM notices that another run has taken over
        self._calls = 0  # a receipt names its call, so that an old one cannot pass
        self._replicas: Sequence[Replica] = ()
        self._broadcasts = False

    async def connect(self, replicas: Sequence[Replica]) -> None:
        """Give colocated vLLM workers an IPC handle, and form a broadcast group with the others."""
        self._replicas = replicas
        workers, seconds = self._workers, min(self._config.timeout, GROUP_SECONDS)
        our_devices = await workers.all(Worker.open_sender, servers_are_ours=not self._config.url)
        directions = await workers.one(0, Worker.open_store, self._meeting)
        hellos = await self._call("hello", seconds=seconds, **directions)
        vllm_devices = {name: hello["device"] for name, hello in hellos.items()}

        handles = {}
        if self._config.sync == "auto":
            for name, rank in pair_up(our_devices, vllm_devices).items():
                handles[name] = await workers.one(rank, Worker.ipc_handle)
        group = [name for name in vllm_devices if name not in handles]
        self._broadcasts = bool(group)
        for name, hello in hellos.items():
            check_can_sync(
                self._kind, software(), hello["software"], name in handles, name in group
            )
        if self._kind != "cpu":
            # NCCL refuses two members on one device. Launched servers never share one either.
            members = {self._full_name(name): vllm_devices[name] for name in group}
            check_apart({"the learner's rank 0": our_devices[0]} | members)
            if not self._config.url:
                check_apart({self._full_name(name): each for name, each in vllm_devices.items()})

        connecting: list[Awaitable[Any]] = [self._call("connect", handles=handles, group=group)]
        if group:
            connecting.append(workers.one(0, Worker.join_broadcast_group, len(group) + 1, seconds))
        await gather(connecting)
        counts = {"IPC": len(handles), "broadcast": len(group)}
        routes = [f"{route} ({count} workers)" for route, count in counts.items() if count]
        self.description = " and ".join(routes)

    async def send(self, version: int) -> None:
        """Send the weights a bucket at a time, and check every vLLM worker's receipt for each."""
        number, is_done = 0, False
        while not is_done:
            # A broadcast that is left half done would keep the device from saving a checkpoint.
            is_done = await uninterrupted(self._send_bucket(number, version))
            number += 1

    async def release_memory(self) -> None:
        """Have both sides give back the device memory that a sync has left in torch's cache."""
        await gather([self._workers.all(Worker.release_cache), self._call("release")])

    async def _send_bucket(self, number: int, version: int) -> bool:
        """Send the bucket of this number, and return whether it was the last."""
        bucket = (await self._workers.all(Worker.stage_bucket, number == 0, version))[0]
        work: list[Awaitable[Any]] = [self._call("load", **bucket)]
        if self._broadcasts:
            work.append(self._broadcast())
        try:
            receipts = (await gather(work))[0]
        except RollwiseError:
            await self._workers.one(0, Worker.leave_broadcast_group)
            raise
        # vLLM's workers are not told the version: they read it from the bytes that they load.
        stamps = [[version, each] for each in range(number + 1)]
        for name, receipt in receipts.items():
            if bucket["last"] and receipt["stamps"] != stamps:
                raise self._failure(
                    name,
                    f"does not hold version {version}. As [version, bucket], it has loaded "
                    f"{receipt['stamps']}, and {number + 1} buckets were sent",
                )
            if receipt["checksum"] != bucket["checksum"]:
                raise self._failure(name, "received other bytes than were sent")
            if bucket["last"] and receipt["missing"]:
                raise self._failure(name, f"got no value for {', '.join(receipt['missing'])}")
        return bucket["last"]

    async def _broadcast(self) -> None:
        try:
            await self._workers.one(0, Worker.broadcast_bucket)
        except RollwiseError:
            await asyncio.sleep(LAST_WORDS_SECONDS)  # the vLLM worker's own error explains more
            raise

    async def _call(self, action: str, **arguments: Any) -> Receipts:
        """Have every vLLM worker act, and return their receipts."""
        self._calls += 1
        request = {"run": self._run, "call": self._calls, "do": action}
        calls = [self._call_replica(n, request | arguments) for n in range(len(self._replicas))]
        receipts: Receipts = {}
        for of_replica in await gather(calls):
            receipts |= of_replica
        return receipts

    async def _call_replica(self, number: int, request: dict[str, Any]) -> Receipts:
        replica = self._replicas[number]
        names = [f"{number}.{index}" for index in range(replica.workers)]
        call = asyncio.ensure_future(replica.call_extension(request | {"replica": number}))
        try:
            # If one worker fails before a broadcast, the others wait in it, and no answer comes.
            while not (await asyncio.wait([call], timeout=RECEIPT_SECONDS))[0]:
                await self._read_receipts(names, request["call"])
            call.result()
        finally:
            call.cancel()
        receipts = await self._read_receipts(names, request["call"])
        if absent := [name for name in names if name not in receipts]:
            raise self._failure(absent[0], "did not take part")
        return receipts

    async def _read_receipts(self, names: Sequence[str], call: int) -> Receipts:
        """Return the receipts that have come for this call, and raise if one holds an error."""
        latest = await self._workers.one(0, Worker.read_receipts, names)
        receipts = {name: each for name, each in latest.items() if each.get("call") == call}
        for name, receipt in receipts.items():
            if "error" in receipt:
                raise self._failure(name, f"failed:\n{receipt['error']}")
        return receipts

    def _full_name(self, vllm_worker: str) -> str:
        replica, index = map(int, vllm_worker.split("."))
        return f"worker {index} of {self._replicas[replica].client.name}"

    def _failure(self, vllm_worker: str, what: str) -> RollwiseError:
        return RollwiseError(f"weight sync: {self._full_name(vllm_worker)} {what}")


class FolderTransport:
    """Sends through files that vLLM reloads, for servers without our worker extension."""

    checks_content = False

    def __init__(self, workers: WorkerGroup, parent: Path) -> None:
        self._workers, self._parent = workers, parent.resolve()
        self.description = f"files in {self._parent}"
        self._replicas: Sequence[Replica] = ()

    async def connect(self, replicas: Sequence[Replica]) -> None:
        """Note the servers. Files need no connection."""
        self._replicas = replicas

    async def send(self, version: int) -> None:
        """Write the weights, have every server reload them, and remove them again."""
        # A new name each time, so that no network file system can serve an earlier version.
        folder = self._parent / f"weights-{version}-{secrets.token_hex(4)}.partial"
        folder.mkdir(parents=True)
        try:
            await uninterrupted(self._workers.all(Worker.write_weights, folder))
            await gather(
                replica.call_workers("reload_weights", weights_path=str(folder))
                for replica in self._replicas
            )
        finally:
            shutil.rmtree(folder)

    async def release_memory(self) -> None:
        """Have the learner give back the device memory that a sync has left in torch's cache."""
        await self._workers.all(Worker.release_cache)
