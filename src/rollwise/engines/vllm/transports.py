"""How weights reach vLLM's workers, and the proof from each worker that they did."""

import asyncio
import contextlib
import json
import secrets
import shutil
import socket
from collections.abc import Awaitable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor

from rollwise.accelerator import Accelerator
from rollwise.engines.vllm import buckets
from rollwise.engines.vllm.replica import Replica
from rollwise.engines.vllm.standalone import rollwise_worker as shared
from rollwise.errors import RollwiseError
from rollwise.tasks import gather, in_thread

Weights = Iterable[tuple[str, Tensor]]


class Transport(Protocol):
    description: str
    checks_content: bool  # whether workers vouch for what they loaded

    async def send(self, weights: Weights, version: int) -> None:
        """Load the weights, under checkpoint names, into every worker of paused servers."""


class WorkerTransport:
    """Through our worker file: by IPC on the learner's device, and by broadcast to the others.

    One staging buffer serves both. It is never offloaded, so its IPC handle stays valid.
    """

    checks_content = True

    def __init__(
        self,
        replicas: Sequence[Replica],
        accelerator: Accelerator,
        capacity: int,
        private: Path,
        timeout: float,
        server_host: str | None = None,
    ) -> None:
        """`server_host` is where attached servers are; ours meet us in the `private` folder."""
        self._replicas, self._device, self._timeout = replicas, accelerator.device, timeout
        self._run, self._calls, self._group = secrets.token_hex(8), 0, None
        self._mapped = str(private / "staging") if accelerator.is_cpu and not server_host else None
        if self._mapped:
            self._staging = shared.open_shared([self._mapped, capacity], self._device)
        else:
            self._staging = torch.zeros(capacity, dtype=torch.uint8, device=self._device)
        self._can_share = bool(self._mapped) or not accelerator.is_cpu
        self._store, self._rendezvous = _open_store(private, server_host)
        self.description = ""

    async def connect(self, allow_ipc: bool) -> None:
        hellos = await self._call("hello", seconds=self._timeout, **self._rendezvous)
        ours = shared.physical_device(self._device)
        beside = [name for name, hello in hellos.items() if hello["device"] == ours]
        handles = {name: self._handle() for name in beside if allow_ipc and self._can_share}
        apart = [name for name in hellos if name not in handles]
        connecting: list[Any] = [self._call("connect", handles=handles, group=apart)]
        if apart:
            connecting.append(in_thread(self._join, len(apart) + 1))
        await gather(connecting)
        routes = {"IPC": len(handles), "broadcast": len(apart)}
        self.description = " and ".join(f"{way} ({n} workers)" for way, n in routes.items() if n)

    async def send(self, weights: Weights, version: int) -> None:
        for bucket in buckets.fill(weights, len(self._staging)):
            staged = self._staging[: bucket.size]
            torch._foreach_copy_(
                [view for _, view in shared.views(staged, bucket.entries)], bucket.tensors
            )
            expected = shared.checksum(staged, bucket.entries)  # also waits for the copy
            request = {"entries": bucket.entries, "bytes": bucket.size, "version": version}
            loading = self._call("load", first=bucket.first, last=bucket.last, **request)
            sending = [in_thread(self._broadcast, staged)] if self._group else []
            receipts, *_ = await gather([loading, *map(_after_last_words, sending)])
            for worker, receipt in receipts.items():
                if receipt["checksum"] != expected:
                    raise self._failure(worker, "received other bytes than were sent")
                if bucket.last and receipt["version"] != version:
                    raise self._failure(
                        worker, f"holds version {receipt['version']}, not {version}"
                    )
                if bucket.last and receipt["missing"]:
                    raise self._failure(worker, f"got no value for {', '.join(receipt['missing'])}")

    def close(self) -> None:
        if self._group:
            self._group.abort()  # or a broadcast to a dead worker would hold up the exit
        self._group = self._store = None

    async def _call(self, action: str, **arguments: Any) -> dict[str, dict[str, Any]]:
        """Have every worker act, and return the receipts by worker."""
        self._calls += 1
        request = {"protocol": shared.PROTOCOL, "run": self._run, "call": self._calls, "do": action}

        async def receipts_of(number: int, replica: Replica) -> dict[str, dict[str, Any]]:
            message = json.dumps(request | arguments | {"replica": number})
            for rank, result in enumerate(await replica.call_workers("rollwise", message=message)):
                if result:
                    raise self._failure(f"{number}.{rank}", f"failed:\n{result['error']}")
            return {
                name: self._receipt(name)
                for name in (f"{number}.{i}" for i in range(replica.workers))
            }

        parts = await gather(receipts_of(*numbered) for numbered in enumerate(self._replicas))
        return {name: receipt for part in parts for name, receipt in part.items()}

    def _receipt(self, worker: str) -> dict[str, Any]:
        receipt = json.loads(self._store.get(worker)) if self._store.check([worker]) else {}
        if receipt.get("call") != self._calls:
            raise self._failure(worker, "did not take part")
        if "error" in receipt:
            raise self._failure(worker, f"failed:\n{receipt['error']}")
        return receipt

    def _failure(self, worker: str, what: str) -> RollwiseError:
        replica, rank = map(int, worker.split("."))
        name = self._replicas[replica].client.name
        return RollwiseError(f"weight sync: worker {rank} of {name} {what}")

    def _handle(self) -> list[Any]:
        return [self._mapped, len(self._staging)] if self._mapped else shared.share(self._staging)

    def _join(self, size: int) -> None:
        address = self._rendezvous["host"]
        with _group_errors():
            self._group = shared.join_group(
                self._store, 0, size, self._device, address, self._timeout
            )

    def _broadcast(self, staged: Tensor) -> None:
        with _group_errors():
            shared.broadcast(self._group, staged)


class FolderTransport:
    """Through files, which vLLM reloads by itself. For servers without our worker file."""

    checks_content = False

    def __init__(self, replicas: Sequence[Replica], parent: Path, capacity: int) -> None:
        self._replicas, self._parent, self._capacity = replicas, parent.resolve(), capacity
        self.description = f"files in {self._parent}"

    async def send(self, weights: Weights, version: int) -> None:
        self._parent.mkdir(parents=True, exist_ok=True)
        # A new name each time, so that no network file system can serve an earlier version.
        folder = self._parent / f"weights-{version}-{secrets.token_hex(4)}"
        folder.mkdir()
        try:
            for number, bucket in enumerate(buckets.fill(weights, self._capacity)):
                pairs = zip(bucket.entries, bucket.tensors, strict=True)
                tensors = {
                    entry[0]: tensor.to("cpu", copy=True).contiguous() for entry, tensor in pairs
                }
                save_file(tensors, folder / f"part-{number:05}.safetensors")
            await gather(
                r.call_workers("reload_weights", weights_path=str(folder)) for r in self._replicas
            )
        finally:
            shutil.rmtree(folder)


async def _after_last_words(work: Awaitable[None]) -> None:
    """Fails late, since the worker's own account of a failure explains more."""
    try:
        await work
    except RollwiseError:
        await asyncio.sleep(2)
        raise


def _open_store(private: Path, server_host: str | None) -> tuple[Any, dict[str, Any]]:
    if not server_host:  # a file, so that no port is opened
        path = str(private / "store")
        return dist.FileStore(path, -1), {"file": path, "host": "127.0.0.1"}
    # Left to itself, a TCP store listens on every interface.
    host = shared.address_towards(server_host)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family)
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    return store, {"host": host, "port": port}


@contextlib.contextmanager
def _group_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RollwiseError(f"weight sync: lost contact with a vLLM worker: {error}") from None
