"""The environment variables that ranks and servers need, on CUDA and on Ascend."""

import os
import platform
from collections.abc import Iterable, Mapping, MutableMapping

from rollwise.errors import RollwiseError

VISIBILITY = {"cuda": "CUDA_VISIBLE_DEVICES", "npu": "ASCEND_RT_VISIBLE_DEVICES"}
# In the order in which torch looks for them.
ALLOCATOR = {
    "cuda": ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"),
    "npu": ("PYTORCH_NPU_ALLOC_CONF", "PYTORCH_ALLOC_CONF"),
}
EXPANDABLE = "expandable_segments:True"
HCCL_PORTS = ("HCCL_HOST_SOCKET_PORT_RANGE", "HCCL_NPU_SOCKET_PORT_RANGE")


def ascending(devices: Iterable[str]) -> list[str]:
    """Sort the names of devices, as numbers if they are. CANN accepts no other order."""
    return sorted(devices, key=lambda name: (len(name), name))


def check_npu_order() -> None:
    """Raise if the user has listed NPUs in an order in which CANN would find none."""
    name = VISIBILITY["npu"]
    listed = os.environ.get(name, "").replace(" ", "").split(",")
    if listed != ascending(listed):
        raise RollwiseError(
            f"NPUs must be listed in ascending order; export {name}={','.join(ascending(listed))}"
        )


def allocator_settings(kind: str) -> str | None:
    """Return the user's settings of torch's allocator for this kind of device, if there are any."""
    return next((os.environ[name] for name in ALLOCATOR.get(kind, ()) if name in os.environ), None)


def prepare_hccl(environment: MutableMapping[str, str]) -> None:
    """Let a process with this environment share its NPU, and form groups of its own choice."""
    for name in HCCL_PORTS:  # HCCL's default ports are fixed, so a second process could not bind
        environment.setdefault(name, "auto")
    # torch_npu would build the weight sync's group from the whole cluster's table.
    environment.pop("RANK_TABLE_FILE", None)


def without_expandable_segments(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the changes to `environment` that turn off expandable segments, for sleep mode."""
    names = {name for names in ALLOCATOR.values() for name in names} & environment.keys()
    off = "expandable_segments:False"
    return {name: environment[name].replace(" ", "").replace(EXPANDABLE, off) for name in names}


def for_rank(kind: str, device: str, one_machine: bool, attaches: bool) -> dict[str, str]:
    """Return the environment that gives a Ray actor `device`, even if it has not claimed it.

    On one machine, it also keeps collectives on the loopback interface. NCCL is left alone if the
    run `attaches` to servers, since those dial the address of the interface that rank 0 has chosen.
    """
    variables = {"OMP_WAIT_POLICY": os.environ.get("OMP_WAIT_POLICY", "PASSIVE")}
    if one_machine:
        loopback = "lo0" if platform.system() == "Darwin" else "lo"
        variables["GLOO_SOCKET_IFNAME"] = os.environ.get("GLOO_SOCKET_IFNAME", loopback)
        if interface := os.environ.get("NCCL_SOCKET_IFNAME", None if attaches else loopback):
            variables["NCCL_SOCKET_IFNAME"] = interface
    if visibility := VISIBILITY.get(kind):
        variables |= {visibility: device, f"RAY_EXPERIMENTAL_NOSET_{visibility}": "1"}
    return variables
