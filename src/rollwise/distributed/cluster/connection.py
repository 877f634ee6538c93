"""Starting a private Ray instance, or connecting to a running cluster."""

import contextlib
import logging
import os
import secrets
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from urllib.parse import urlsplit

import psutil

from rollwise.config import Config
from rollwise.distributed.placement import Demand
from rollwise.errors import RollwiseError
from rollwise.utils.watchdog import Watchdog, is_running, kill_tree

# Ray reads these on import. Despite its name, the first makes Ray bind to loopback on Linux too.
PRIVATE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "token"}


@contextlib.contextmanager
def connect(config: Config) -> Iterator[None]:
    """Stay connected to Ray for the block. If the program has called `ray.init`, use that."""
    address = config.cluster.address or "local"
    imported = sys.modules.get("ray")
    if imported and imported.is_initialized():
        yield
        return
    if address == "local" and not PRIVATE.items() <= os.environ.items():
        if imported:
            raise RollwiseError(
                "ray was imported too early for Rollwise to keep it private; import it later, or "
                "call ray.init() yourself"
            )
        os.environ.update(PRIVATE | {"RAY_AUTH_TOKEN": secrets.token_hex(32)})
    elif address not in ("local", "auto"):
        _check_reachable(address)
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_worker_niceness", "0")  # or busy rewards would starve vLLM
    import ray

    # Without accelerators, each process claims a CPU as its device.
    cpus = max(os.cpu_count() or 1, Demand.of(config).total)
    own = {"num_cpus": cpus, "include_dashboard": False} if address == "local" else {}
    on_sigterm = signal.getsignal(signal.SIGTERM)
    earlier = set(psutil.Process().children(recursive=True))
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **own)
    except Exception as error:
        raise RollwiseError(f"cannot reach Ray at {address}: {error}") from None
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_sigterm)  # ray.init has replaced our handler
    started = set(psutil.Process().children(recursive=True)) - earlier
    # If this process is killed, Ray's agents would spend a minute trying to report that.
    watchdog = Watchdog(process.pid for process in started)
    try:
        yield
    finally:
        ray.shutdown()
        for process in filter(is_running, started):
            kill_tree(process.pid)
        watchdog.cancel()


def _check_reachable(address: str) -> None:
    """Fail at once if nothing listens at `address`. Ray would keep trying for many minutes."""
    try:
        target = urlsplit(f"//{address}")
        if not (target.hostname and target.port):
            raise ValueError("it is not of the form HOST:PORT; run on a node of the cluster")
        socket.create_connection((target.hostname, target.port), timeout=10).close()
    except (OSError, ValueError) as error:
        raise RollwiseError(f"cannot reach Ray at {address}: {error}") from None
