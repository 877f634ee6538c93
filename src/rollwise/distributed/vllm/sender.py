"""A worker's end of a weight sync. Every worker stages each bucket, and rank 0 broadcasts it."""

import asyncio
import contextlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rollwise.device import internals
from rollwise.device.accelerator import shareable_memory
from rollwise.distributed import rendezvous
from rollwise.distributed.vllm import buckets
from rollwise.engines.vllm.standalone import rollwise_worker as shared
from rollwise.errors import RollwiseError
from rollwise.utils.tasks import in_thread

Export = Callable[[], Iterable[tuple[str, Tensor]]]


class Sender:
    """Holds the staging buffer for IPC and broadcast. It never moves, so its handles stay valid."""

    def __init__(self, export: Export, device: torch.device) -> None:
        """Allocate the buffer. `export` yields the weights under the names that vLLM loads."""
        self._export, self._device = export, device
        self._mapped: list[Any] | None = None  # the buffer's path and size, if it is a file
        self._descriptors = contextlib.ExitStack()
        self._store: Any = None
        self._group: Any = None
        capacity = buckets.capacity_for(tensor.nbytes for _, tensor in export())
        if device.type == "cpu" and hasattr(os, "memfd_create"):  # a file that no kill leaves
            descriptor = os.memfd_create("rollwise-staging")
            self._descriptors.callback(os.close, descriptor)
            self._mapped = [f"/proc/{os.getpid()}/fd/{descriptor}", capacity]
            self.staging = shared.open_shared(self._mapped, device)
        else:
            with shareable_memory(device.type):
                self.staging = torch.zeros(capacity, dtype=torch.uint8, device=device)

    def shareable_device(self, with_own_servers: bool) -> str | None:
        """Return the physical device on which vLLM can map the buffer, if there is one."""
        # Someone else's server could not open our host memory, from a container of its own.
        if self._device.type == "cpu" and not (self._mapped and with_own_servers):
            return None
        return shared.physical_device(self._device)

    def handle(self) -> list[Any]:
        """Return the IPC handle with which a vLLM worker on this device maps the buffer."""
        return self._mapped or shared.share(self.staging)

    def open_store(self, meeting: Path | str) -> dict[str, Any]:
        """Open a new rendezvous store for vLLM's workers, and return the directions to it."""
        self.disconnect()
        self._store, self._directions = rendezvous.open_store(meeting)
        return self._directions

    def receipts(self, vllm_workers: Iterable[str]) -> dict[str, Any]:
        """Return the last receipt that each vLLM worker left in the store, or {} for none."""
        receipts = {}
        for name in vllm_workers:
            has_written = self._store.check([name])
            receipts[name] = json.loads(self._store.get(name)) if has_written else {}
        return receipts

    async def join(self, size: int, seconds: float) -> None:
        """Form a broadcast group of `size` processes, as its rank 0, within `seconds`."""
        directions, device = self._directions, self._device

        def connect() -> Any:
            store = shared.join_store(directions)  # waiting on ours would hold up `receipts`
            group = shared.join_group(store, 0, size, device, directions["host"], seconds)
            shared.warm_up(group, device)
            return group

        try:
            with _group_errors():
                self._group = await asyncio.wait_for(in_thread(connect), seconds)
        except TimeoutError:
            raise RollwiseError(
                f"weight sync: vLLM's workers did not connect within {seconds:g} s. Between "
                "machines, set NCCL_SOCKET_IFNAME or HCCL_SOCKET_IFNAME on both sides"
            ) from None

    def stage(self, first: bool, version: int) -> dict[str, Any]:
        """Fill the buffer with the first or the next bucket of `version`, and describe that."""
        if first:
            self._buckets = enumerate(buckets.fill(self._export(), len(self.staging)))
        number, bucket = next(self._buckets)
        shared.stamp(self.staging).copy_(torch.tensor([version, number]))
        self._staged = self.staging[: bucket.size]
        views = [view for _, view in shared.views(self._staged, bucket.entries)]
        internals.copy_all(views, bucket.tensors)
        bucket.tensors.clear()
        checksum = shared.checksum(self._staged, bucket.entries)  # also waits for the copy
        return {
            "entries": bucket.entries,
            "bytes": bucket.size,
            "checksum": checksum,
            "first": first,
            "last": bucket.last,
        }

    async def broadcast(self) -> None:
        """Send the staged bucket to the broadcast group."""
        with _group_errors():
            await in_thread(shared.broadcast, self._group, self._staged)

    def disconnect(self) -> None:
        """Abort the broadcast group, and drop the store."""
        if self._group:  # a broadcast to a dead worker would hold up the device
            shared.abort(self._group, self._device)
        self._group = self._store = None

    def close(self) -> None:
        """Disconnect, and close the buffer's file."""
        self.disconnect()
        self._descriptors.close()


@contextlib.contextmanager
def _group_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RollwiseError(f"weight sync: lost contact with a vLLM worker: {error}") from None
