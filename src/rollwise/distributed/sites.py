"""Where a run's processes live: in and beside this one, or on a Ray cluster."""

import contextlib
import socket
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from rollwise.config import Config
from rollwise.device import accelerator
from rollwise.distributed.group import LocalWorkerGroup, WorkerGroup
from rollwise.distributed.inspection import DeviceReport
from rollwise.distributed.placement import Demand, Placement, describe_layout, place
from rollwise.distributed.worker import Worker, WorkerSpec
from rollwise.engines.vllm.launcher import Launcher
from rollwise.learner.mesh import SINGLE_RANK


@dataclass(frozen=True)
class Site:
    """A run's devices, and the means to start workers and vLLM servers on them."""

    accelerator: accelerator.Accelerator  # the kind of device that all parts compute on
    start_workers: Callable[[WorkerSpec], Awaitable[WorkerGroup]]
    launcher: Launcher
    placement: Placement
    inspect_ranks: Callable[[], list[DeviceReport]]
    layout: list[str]  # where each part runs, for people to read
    shard_size: int = 1
    host: str | None = None  # the first rank's, if the run spans machines


def local_site(config: Config, logs: Path, stack: contextlib.AsyncExitStack) -> Site:
    """Take this machine's devices, for one rank in this process. Closing `stack` frees them."""
    device = accelerator.for_run(config)
    stack.callback(device.lift_cap)

    async def start_workers(spec: WorkerSpec) -> WorkerGroup:
        worker = Worker(config, device, SINGLE_RANK, spec)
        stack.push_async_callback(worker.close)
        return LocalWorkerGroup(worker)

    placement, host = place(config, device), socket.gethostname()
    devices = [*placement.replicas, *placement.teachers.values()]
    names = Demand.of(config).server_names
    servers = {name: (host, own) for name, own in zip(names, devices, strict=True)}
    learner = "" if device.is_cpu else device.visible_devices()[0]
    return Site(
        device,
        start_workers,
        Launcher(logs, stack),
        placement,
        inspect_ranks=lambda: [DeviceReport.of(device)],
        layout=describe_layout([(host, learner)], 1, servers),
    )
