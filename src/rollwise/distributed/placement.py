"""Dividing devices and memory among the learner, vLLM's replicas and launched teachers."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from rollwise.config import Config, EngineConfig
from rollwise.config.engine import passed_parallelism
from rollwise.device.accelerator import GIB, Accelerator
from rollwise.engines.vllm.launch import MemoryShare
from rollwise.errors import RollwiseError
from rollwise.model.loading import ModelFiles

ALONE_SHARE = 0.85  # for vLLM on its own device; the rest holds the weight sync's bucket
RESIDENT_SHARE = 0.5  # of the memory that the learner leaves free, as for the embedded engine
STATE_SHARE = 0.5  # of a device, at most, for sharded weights, gradients and moments
OVERHEAD = 4 * GIB  # vLLM's activations and CUDA graphs


@dataclass(frozen=True)
class Placement:
    """The devices of each vLLM server, named as in CUDA_VISIBLE_DEVICES or its Ascend twin."""

    replicas: list[list[str]]
    teachers: dict[str, list[str]]
    shares_device: bool  # whether a replica is colocated with the learner

    @classmethod
    def of(cls, demand: "Demand", devices: Sequence[list[str]], colocated: bool) -> Self:
        """Name each server's devices. `devices` lists the replicas' first, then the teachers'."""
        count = len(demand.replicas)
        teachers = dict(zip(demand.teachers, devices[count:], strict=True))
        return cls(list(devices[:count]), teachers, colocated)


@dataclass(frozen=True)
class Demand:
    """The number of devices that each part of a run needs. A rank of the learner needs one."""

    ranks: int
    replicas: list[int]
    teachers: dict[str, int]

    @classmethod
    def of(cls, config: Config) -> Self:
        """Count the devices that `config` asks for. Attached servers need none of ours."""
        engine = config.engine
        replicas = engine.dp if engine.kind == "vllm" and not engine.url else 0
        teachers = {
            name: teacher.tp * passed_parallelism(teacher.args)
            for name, teacher in config.active_teachers().items()
            if teacher.kind == "vllm" and not teacher.url
        }
        per_replica = engine.tp * passed_parallelism(engine.args)
        return cls(config.trainer.ranks, [per_replica] * replicas, teachers)

    @property
    def servers(self) -> list[int]:
        """Return the number of devices of each replica, and then of each teacher."""
        return [*self.replicas, *self.teachers.values()]

    @property
    def server_names(self) -> list[str]:
        """Return the names of the `servers`, as messages and log files have them."""
        replicas = [f"replica {number}" for number in range(len(self.replicas))]
        return [f"vLLM {name}" for name in [*replicas, *self.teachers]]

    @property
    def total(self) -> int:
        """Return the number of devices needed if nothing is colocated."""
        return self.ranks + sum(self.servers)

    def check(self, devices: int, owner: str) -> int:
        """Return the fewest devices that will do, and raise if `devices` is less.

        Ranks can be colocated with the engine's replicas, but never with a teacher.
        """
        needed = max(self.ranks, sum(self.replicas)) + sum(self.teachers.values())
        if needed > devices:
            parts = [f"{self.ranks} for the learner"]
            if self.replicas:
                engine = f"{len(self.replicas)} replicas x {self.replicas[0]} for the engine"
                parts = [f"{engine} (which {parts[0]} can share)"]
            parts += [f"{count} for {name}" for name, count in self.teachers.items()]
            raise RollwiseError(
                f"this run needs {needed} devices, and {owner} {devices}: {' + '.join(parts)}"
            )
        return needed


@dataclass(frozen=True)
class Layout:
    """A plan of which parts of a run get which devices, for one machine or for a cluster.

    Devices are planned in bundles, as in a Ray placement group. There is one bundle for each vLLM
    replica, then one for each teacher. The ranks that have devices to themselves come last, in
    equal bundles that are as large as the nodes allow, so that they are spread over few nodes.
    """

    bundles: list[int]  # the number of devices in each, which are all on one node
    rank_slots: list[tuple[int, int]]  # for each rank: its bundle, and its device's index in that
    colocated: bool  # whether ranks share devices with the replicas

    @classmethod
    def of(cls, demand: Demand, nodes: Sequence[int], owner: str = "the cluster has") -> Self:
        """Plan for nodes with these numbers of devices, colocating only if there are too few.

        `owner` goes before the number of devices in the error for a run that does not fit.
        """
        spare = sum(nodes) - demand.check(sum(nodes), owner)
        if not _fit(demand.servers, nodes):
            raise RollwiseError(
                f"a vLLM server of {max(demand.servers)} devices must fit on one node, and the "
                f"nodes have {', '.join(map(str, nodes))}; lower tp, or use engine.url"
            )

        slots = []
        if spare < min(demand.ranks, sum(demand.replicas)):
            for bundle, size in enumerate(demand.replicas):
                slots += [(bundle, index) for index in range(size)]
            slots = slots[: demand.ranks]
        colocated = bool(slots)

        bundles = demand.servers
        for size in _rank_bundles(demand.ranks - len(slots), demand.servers, nodes):
            slots += [(len(bundles), index) for index in range(size)]
            bundles.append(size)
        return cls(bundles, slots, colocated)


def _rank_bundles(ranks: int, servers: list[int], nodes: Sequence[int]) -> list[int]:
    """Divide `ranks` into the fewest equal bundles that fit beside the servers."""
    for size in range(ranks, 1, -1):
        bundles = [size] * (ranks // size)
        if ranks % size == 0 and _fit(servers + bundles, nodes):
            return bundles
    return [1] * ranks


def _fit(bundles: Sequence[int], nodes: Sequence[int]) -> bool:
    """Pack as Ray does: each bundle, largest first, goes on the first node that has room."""
    free = sorted(nodes, reverse=True)
    for size in sorted(bundles, reverse=True):
        node = next((node for node, room in enumerate(free) if room >= size), None)
        if node is None:
            return False
        free[node] -= size
    return True


def place(config: Config, accelerator: Accelerator) -> Placement:
    """Name the devices of a one-rank run's `Layout` on this machine.

    The learner has the first visible device. The replicas take the next ones, or start from the
    learner's if they are colocated with it. The teachers take the last ones.
    """
    demand = Demand.of(config)
    if accelerator.is_cpu:
        return Placement.of(demand, [[] for _ in demand.servers], colocated=True)
    devices = accelerator.visible_devices()
    layout = Layout.of(demand, [len(devices)], "it sees")

    replicas, start = [], 0 if layout.colocated else 1
    for size in demand.replicas:
        replicas.append(devices[start : start + size])
        start += size
    teachers, end = {}, len(devices)
    for name, size in demand.teachers.items():
        teachers[name] = devices[end - size : end]
        end -= size
    return Placement(replicas, teachers, layout.colocated)


def parameter_count(files: ModelFiles) -> int:
    """Return the number of values in the model's files."""
    return sum(math.prod(shape) for shape in files.stored.shapes.values())


def shard_size(nodes: Sequence[str], state_bytes: int, device_bytes: int) -> int:
    """Return how many ranks shard one copy of the model, given the node of each rank.

    If every node has the same number of ranks, and more than one, a copy goes on the fewest nodes
    on which its `state_bytes` leave half of each device free (HSDP). Otherwise one copy is sharded
    over all the ranks.
    """
    sizes = set(Counter(nodes).values())
    if len(sizes) > 1 or sizes == {1}:
        return len(nodes)
    per_node = sizes.pop()
    for size in range(per_node, len(nodes), per_node):
        if len(nodes) % size == 0 and state_bytes / size <= device_bytes * STATE_SHARE:
            return size
    return len(nodes)


def describe_layout(
    ranks: Sequence[tuple[str, str]], shard: int, servers: Mapping[str, tuple[str, list[str]]]
) -> list[str]:
    """Return a line for the learner, and one for each server.

    `ranks` has each rank's host and device, and `servers` has each server's host and devices.
    """

    def where(host: str, devices: Sequence[str]) -> str:
        return f"{host} [{','.join(devices)}]" if any(devices) else host

    by_host: dict[str, list[str]] = defaultdict(list)
    for host, device in ranks:
        by_host[host].append(device)
    learner = "learner: " + ", ".join(where(*place) for place in by_host.items())
    if len(ranks) > 1:
        learner += f"; {len(ranks)} ranks, of which {shard} shard a copy of the model"
    return [learner, *(f"{name}: {where(*place)}" for name, place in servers.items())]


def share_memory(
    engine: EngineConfig,
    placement: Placement,
    accelerator: Accelerator,
    weight_bytes: int,
    cache_bytes: int,
    movable_bytes: int,
) -> MemoryShare:
    """Decide vLLM's share of device memory, and whether it uses sleep mode.

    A colocated vLLM stays resident if half of the free memory holds its weights, `OVERHEAD`, and a
    quarter of `cache_bytes`, the largest KV cache that a step can use. Otherwise it sleeps during
    training, and the learner offloads `movable_bytes` to the host during generation.
    """
    if accelerator.is_cpu:
        return MemoryShare(engine.memory, bool(engine.sleep))
    if not placement.shares_device:
        return MemoryShare(engine.memory or ALONE_SHARE, False)
    free, total = accelerator.free_memory(), accelerator.device_memory()
    fixed = weight_bytes / engine.tp + OVERHEAD
    cache = cache_bytes / (engine.tp * engine.dp)
    if engine.memory:
        cramped = engine.memory * total > free * ALONE_SHARE
    else:
        cramped = fixed + cache / 4 > free * RESIDENT_SHARE
    sleeps = cramped if engine.sleep is None else engine.sleep
    room = (free + movable_bytes) * ALONE_SHARE if sleeps else free * RESIDENT_SHARE
    return MemoryShare(engine.memory or min(room, fixed + cache) / total, sleeps)
