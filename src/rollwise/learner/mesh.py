"""The ranks that train one model, as each of them sees the others."""

import math
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from rollwise.device.accelerator import Accelerator

T = TypeVar("T")


@dataclass(frozen=True)
class Mesh:
    """This rank's place among the data-parallel ranks, and their process groups."""

    rank: int = 0
    size: int = 1
    device_mesh: DeviceMesh | None = None  # None: one process, and nothing is sharded
    # Two gloo groups: notes never wait for the device, and saves run in a thread of their own.
    notes: Any = None
    saves: Any = None

    @classmethod
    def join(
        cls, store: Any, rank: int, size: int, shard_size: int, device: Accelerator, seconds: float
    ) -> Self:
        """Form the process groups with the other ranks, which meet at `store`.

        Each `shard_size` ranks in a row share one copy of the model. With several copies, this is
        hybrid sharding (HSDP).
        """
        timeout, kind = timedelta(seconds=seconds), device.device.type
        dist.init_process_group(
            device.collectives, store=store, rank=rank, world_size=size, timeout=timeout
        )
        if shard_size == size:
            device_mesh = init_device_mesh(kind, (size,))
        else:
            # `init_device_mesh` would give these groups torch's default timeout.
            ranks = torch.arange(size).view(-1, shard_size)
            groups = [
                dist.new_subgroups_by_enumeration(members.tolist(), timeout)[0]
                for members in (ranks.T, ranks)
            ]
            names = ("replicate", "shard")
            device_mesh = DeviceMesh.from_group(groups, kind, ranks, mesh_dim_names=names)
        notes = dist.new_group(backend="gloo", timeout=timeout)
        saves = dist.new_group(backend="gloo", timeout=timeout)
        return cls(rank, size, device_mesh, notes, saves)

    @property
    def has_copies(self) -> bool:
        """Whether there are several sharded copies of the model, whose gradients are summed."""
        return self.device_mesh is not None and self.device_mesh.ndim > 1

    def own_rows(self, count: int) -> slice:
        """Return which of a parameter's `count` rows FSDP gives to this rank."""
        shard_size = self.device_mesh.shape[-1] if self.device_mesh else 1
        length, place = math.ceil(count / shard_size), self.rank % shard_size
        return slice(place * length, (place + 1) * length)

    def gather(self, value: T, group: Any = None) -> list[T]:
        """Return every rank's `value`, in order. All ranks must call this."""
        values = [value] * self.size
        if self.device_mesh:
            dist.all_gather_object(values, value, group or self.notes)
        return values


SINGLE_RANK = Mesh()
