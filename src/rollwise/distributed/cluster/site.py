"""Reserving a run's devices on a Ray cluster, and starting its workers there."""

import asyncio
import contextlib
import dataclasses
import os
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rollwise.config import Config
from rollwise.device import accelerator, variables
from rollwise.device.accelerator import RAY_RESOURCES
from rollwise.distributed.cluster.servers import Host, RayLauncher
from rollwise.distributed.cluster.workers import RayWorkerGroup, WorkerActor
from rollwise.distributed.placement import Demand, Layout, Placement, describe_layout, shard_size
from rollwise.distributed.sites import Site
from rollwise.engines.vllm.launch import Launch
from rollwise.errors import RollwiseError
from rollwise.utils.log import log

CALLS_AT_ONCE = 100_000  # no limit in effect: requests queue in the engine, not in Ray


@dataclass(frozen=True)
class BundleInfo:
    """Where Ray has put one bundle of the placement group."""

    bundle: int
    node: str
    host: str
    cores: int
    devices: list[str]  # in ascending order
    python_path: str  # the node's own PYTHONPATH
    unseen: list[Path]  # the paths, of those asked about, that its node does not have


class Reservation:
    """A Ray placement group that holds all of a run's devices."""

    def __init__(self, bundles: list[int], kind: str) -> None:
        self._bundles, self._resource = bundles, RAY_RESOURCES[kind]
        self.group = ray.util.placement_group([{self._resource: n} for n in bundles], "PACK")

    def options(self, bundle: int, claims: bool) -> dict[str, Any]:
        """Return Ray's options for a process in `bundle`.

        With `claims`, the process takes all of the bundle's devices. Otherwise it takes none as far
        as Ray knows, which lets a worker be colocated with a vLLM server.
        """
        claimed = {self._resource: self._bundles[bundle]} if claims else {}
        return {
            "num_cpus": claimed.pop("CPU", 0),
            "num_gpus": claimed.pop("GPU", 0),
            "resources": claimed,
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self.group, bundle),
        }

    def actor(
        self, kind: type, bundle: int, claims: bool, environment: dict[str, str], *arguments: Any
    ) -> Any:
        """Start an actor of the class `kind` in `bundle`. It imports what the driver imports."""
        path = os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path)
        options = self.options(bundle, claims) | {
            "max_concurrency": CALLS_AT_ONCE,
            "runtime_env": {"env_vars": {"PYTHONPATH": path} | environment},
        }
        return ray.remote(kind).options(**options).remote(*arguments)

    async def survey(self, paths: list[Path]) -> list[BundleInfo]:
        """Find each bundle's node and devices, and which of `paths` that node cannot see."""
        resource = self._resource

        def look(bundle: int) -> dict[str, Any]:  # a closure, so that its worker imports no torch
            context = ray.get_runtime_context()
            return {
                "bundle": bundle,
                "node": context.get_node_id(),
                "host": ray.util.get_node_ip_address(),
                "cores": os.cpu_count() or 1,
                "devices": context.get_accelerator_ids().get(resource, []),
                "python_path": os.environ.get("PYTHONPATH", ""),
                "unseen": [path for path in paths if not path.exists()],
            }

        looks = (
            ray.remote(look).options(**self.options(bundle, True)).remote(bundle)
            for bundle in range(len(self._bundles))
        )
        return [
            BundleInfo(**found | {"devices": variables.ascending(found["devices"])})
            for found in await asyncio.gather(*looks)
        ]


async def open_cluster(
    config: Config, state_bytes: int, logs: Path, stack: contextlib.AsyncExitStack
) -> Site:
    """Reserve the run's devices and start its workers. Closing `stack` releases them.

    `state_bytes` is the size of the weights, gradients and moments that the ranks will shard.
    """
    kind, nodes = _devices(config.trainer.device)
    demand = Demand.of(config)
    layout = Layout.of(demand, nodes)
    reservation = Reservation(layout.bundles, kind)
    stack.callback(ray.util.remove_placement_group, reservation.group)  # which ends its actors
    spots = await _await_bundles(reservation, logs, config.cluster.start_timeout)
    one_machine = {spot.host for spot in spots} == {ray.util.get_node_ip_address()}

    servers = dict(zip(demand.server_names, spots, strict=False))
    # Sort by node, since consecutive ranks shard one copy of the model.
    seats = sorted(((spots[b], place) for b, place in layout.rank_slots), key=lambda s: s[0].node)
    ranks = [(spot, spot.devices[place] if spot.devices else "") for spot, place in seats]

    def threads(spot: BundleInfo, peers: Iterable[BundleInfo]) -> dict[str, str]:
        """Share the node's cores among the `peers` on it. Ray would give each process one."""
        share = max(1, spot.cores // sum(peer.host == spot.host for peer in peers))
        return {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(share))}

    def new_host(name: str, launch: Launch, *arguments: Any) -> Any:
        spot = servers[name]
        # The actor's own PYTHONPATH has the learner's packages, which would hide the server's.
        environment = {"PYTHONPATH": spot.python_path} | threads(spot, spots) | launch.environment
        launch = dataclasses.replace(launch, environment=environment)
        return reservation.actor(Host, spot.bundle, True, {}, launch, *arguments)

    launcher = RayLauncher(logs, stack, new_host, config.cluster.start_timeout)
    actors = []
    for spot, device in ranks:
        environment = variables.for_rank(kind, device, one_machine, bool(config.engine.url))
        environment |= threads(spot, (peer for peer, _ in ranks))
        actors.append(reservation.actor(WorkerActor, spot.bundle, False, environment))
    workers = RayWorkerGroup(actors, config.cluster.timeout)
    host = None if one_machine else ranks[0][0].host
    dtype, reports = await workers.take_devices(_for_workers(config, kind), Path.cwd())
    size = config.trainer.shard_size or shard_size(
        [spot.node for spot, _ in ranks], state_bytes, min(report.memory for report in reports)
    )
    await workers.form_mesh(host or launcher.private, size)

    lines = describe_layout(
        [(spot.host, device) for spot, device in ranks],
        size,
        {name: (spot.host, spot.devices) for name, spot in servers.items()},
    )
    log.info("\n  ".join(["Ray has placed the run:", *lines]))
    return Site(
        accelerator.elsewhere(kind, dtype),
        workers.load,
        launcher,
        Placement.of(demand, [spot.devices for spot in servers.values()], layout.colocated),
        inspect_ranks=lambda: reports,
        layout=lines,
        shard_size=size,
        host=host,
    )


def _devices(wanted: str) -> tuple[str, list[int]]:
    """Return the kind of device to use, and how many of them each node has."""
    resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    counts = {
        kind: [int(node[name]) for node in resources if node.get(name)]
        for kind, name in RAY_RESOURCES.items()
    }
    kind = wanted
    if wanted == "auto":
        kind = next((kind for kind in counts if counts[kind]), "cpu")
    return kind, counts[kind]


async def _await_bundles(reservation: Reservation, logs: Path, seconds: float) -> list[BundleInfo]:
    """Wait for the placement group, and check that all its nodes share our file system."""
    with tempfile.NamedTemporaryFile(dir=logs.resolve(), prefix=".seen-") as marker:
        try:
            async with asyncio.timeout(seconds):
                await reservation.group.ready()
                spots = await reservation.survey([Path(marker.name), Path.cwd()])
        except TimeoutError:
            raise RollwiseError(
                f"the devices were not free within cluster.start_timeout ({seconds:g} s); "
                "`ray status` shows what holds them"
            ) from None
    if blind := next((spot for spot in spots if spot.unseen), None):
        raise RollwiseError(
            f"the node {blind.host} does not see {blind.unseen[0]}. The run folder and the working "
            "directory must be on a file system that all nodes share"
        )
    return spots


def _for_workers(config: Config, kind: str) -> Config:
    """Return the config for workers, without the data and the user's functions.

    Those are used only in the driver, and may not be picklable.
    """
    kept = {
        name: Config.model_fields[name].default
        for name in ("data", "reward", "eval", "episode", "callbacks")
    }
    trainer = config.trainer.model_copy(update={"device": kind})
    algorithm = config.algorithm.model_copy(update={"advantage": "group"})
    return config.model_copy(update=kept | {"trainer": trainer, "algorithm": algorithm})
