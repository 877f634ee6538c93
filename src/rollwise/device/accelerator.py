"""A device, with what differs between CUDA, NPU and CPU."""

import asyncio
import contextlib
import ctypes
import dataclasses
import functools
import importlib
import importlib.util
import os
import platform
import threading
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self, TypeVar, cast

import numpy as np
import psutil
import torch

from rollwise.config import Config
from rollwise.device import internals, npu_experts, variables
from rollwise.errors import RollwiseError

GIB = 2**30
RECOMPILES = 64
POLL_SECONDS = 0.001
RAY_RESOURCES = {"cuda": "GPU", "npu": "NPU", "cpu": "CPU"}
ASCEND_NZ = "VLLM_ASCEND_ENABLE_NZ"
Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Accelerator:
    """A device and a compute precision, with everything that differs between kinds of device."""

    device: torch.device
    dtype: torch.dtype  # the compute precision; master weights are always float32
    compiles: bool = False
    off_limits: int = 0  # bytes that are free, but over the run's memory cap
    fraction_before_cap: float | None = None  # torch's memory fraction, for `lift_cap` to restore

    @property
    def is_cpu(self) -> bool:
        """Return whether the device is a CPU."""
        return self.device.type == "cpu"

    @property
    def has_kernels(self) -> bool:
        """Return whether Triton kernels and CUDA graphs run on this device."""
        return self.device.type == "cuda"

    @property
    def has_fused_optimizer(self) -> bool:
        """Return whether torch has a fused AdamW for this device."""
        return self.device.type in ("cpu", "cuda")

    @property
    def packs_weights(self) -> bool:
        """Return whether oneDNN's packed weights speed up matmuls with few rows, as on x86."""
        on_x86 = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
        if not (self.is_cpu and on_x86):
            return False
        return self.dtype == torch.float32 or internals.onednn_supports_bfloat16()

    @property
    def efficient_tokens(self) -> int:
        """Return the batch size in tokens past which a forward pass gains no throughput."""
        return 2048 if self.is_cpu else 32768

    @property
    def dtype_name(self) -> str:
        """Return the compute precision as vLLM spells it, such as "bfloat16"."""
        return str(self.dtype).removeprefix("torch.")

    @property
    def collectives(self) -> str:
        """Return the name of the torch.distributed backend for this device."""
        return {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}[self.device.type]

    def visible_devices(self) -> list[str]:
        """Return the visible devices, this one first, as a child process has to name them."""
        listed = os.environ.get(variables.VISIBILITY[self.device.type])
        count = self._module.device_count()
        names = [name.strip() for name in listed.split(",")] if listed else map(str, range(count))
        devices = list(names)[:count]
        return [devices.pop(self.device.index), *devices]

    @property
    def sleep_level(self) -> int:
        """Return the level at which vLLM sleeps. Level 2 drops the weights, and 1 keeps a copy.

        vllm-ascend keeps tables among its weights, such as the experts of each rank, that neither
        waking nor a sync would restore.
        """
        return 1 if self.device.type == "npu" else 2

    def vllm_environment(self, devices: list[str]) -> dict[str, str]:
        """Return the environment variables that vLLM needs to run on `devices`.

        Raise if the user has set one that conflicts.
        """
        if self.is_cpu:
            return {}
        visibility = variables.VISIBILITY[self.device.type]
        if self.device.type == "cuda":
            return {visibility: ",".join(devices)}
        if os.environ.get(ASCEND_NZ, "0") != "0":
            raise RollwiseError(f"weights cannot be synced in the NZ layout; unset {ASCEND_NZ}")
        return {visibility: ",".join(variables.ascending(devices)), ASCEND_NZ: "0"}

    def model_name(self) -> str:
        """Return the name of the device's model, such as "NVIDIA H200"."""
        return "CPU" if self.is_cpu else self._module.get_device_name(self.device)

    def visible_models(self) -> set[str]:
        """Return the names of the models of all visible GPUs or NPUs."""
        return {self._module.get_device_name(i) for i in range(self._module.device_count())}

    def driver_version(self) -> str:
        """Return the version of Ascend's driver, or the newest CUDA that NVIDIA's runs, or ""."""
        if self.device.type == "npu":
            return importlib.import_module("torch_npu.npu.utils").get_cann_version("DRIVER")
        if self.is_cpu or not torch.version.cuda:
            return ""
        version = ctypes.c_int()
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
        return f"{version.value // 1000}.{version.value % 1000 // 10}"

    def device_memory(self) -> int:
        """Return the device's total memory in bytes."""
        return psutil.virtual_memory().total if self.is_cpu else self._module.mem_get_info()[1]

    def release_cache(self) -> None:
        """Empty torch's caching allocator, so that other processes can use the memory."""
        if not self.is_cpu:
            self._module.synchronize()
            self._module.empty_cache()

    def free_memory(self) -> int:
        """Return the bytes that the run can still allocate, within its cap."""
        self.release_cache()
        free = psutil.virtual_memory().available if self.is_cpu else self._module.mem_get_info()[0]
        return free - self.off_limits

    def capped(self, cap: int) -> Self:
        """Limit the run to `cap` bytes, and return an accelerator that knows of the limit.

        The cap counts from the memory that is free now, so it covers a colocated vLLM too.
        """
        before = None
        if not self.is_cpu:
            # Some versions of torch_npu lack this getter.
            before = getattr(self._module, "get_per_process_memory_fraction", lambda: 1.0)()
            self._module.set_per_process_memory_fraction(min(1.0, cap / self.device_memory()))
        off_limits = max(0, self.free_memory() - cap)
        return dataclasses.replace(self, off_limits=off_limits, fraction_before_cap=before)

    def lift_cap(self) -> None:
        """Give the process back the memory limit that it had before `capped`."""
        if self.fraction_before_cap is not None:
            self._module.set_per_process_memory_fraction(self.fraction_before_cap)

    def upload(self, array: np.ndarray) -> torch.Tensor:
        """Copy an array to the device through pinned memory, without waiting for queued kernels."""
        tensor = torch.as_tensor(array)
        return tensor if self.is_cpu else tensor.pin_memory().to(self.device, non_blocking=True)

    def download(self, tensors: list[torch.Tensor]) -> Callable[[], Awaitable[list[torch.Tensor]]]:
        """Start copying tensors to the host, and return an async function that waits for them.

        On CUDA, it does not wait for kernels that are queued after this call.
        """
        copied = None
        if self.device.type == "cuda":
            tensors = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
            copied = torch.cuda.current_stream().record_event()

        async def arrival() -> list[torch.Tensor]:
            await asyncio.sleep(0)  # let other tasks run
            while copied and not copied.query():
                await asyncio.sleep(POLL_SECONDS)
            return [tensor.cpu() for tensor in tensors]

        return arrival

    def compile(self, function: Function) -> Function:
        """Return `function`, compiled where that pays. Mark dynamic sizes with `varying`."""
        if not self.compiles:
            return function
        from rollwise.device.compiling import compiled

        # One function is compiled for every kind of layer, and for training, prefill and decoding.
        # The limit is per thread, so it is set on every call.
        internals.allow_recompiles(RECOMPILES)
        return cast(Function, compiled(function))

    def call(self, function: Callable[..., Result], *arguments: object) -> Result:
        """Call `function`, compiled, with every tensor's first dimension marked dynamic."""
        for argument in arguments:
            if isinstance(argument, torch.Tensor):
                self.varying(argument)
        return self.compile(function)(*arguments)

    def varying(self, tensor: torch.Tensor, dim: int = 0) -> torch.Tensor:
        """Mark a dimension as dynamic, so that one compilation serves every size of it."""
        if self.compiles:
            internals.mark_dynamic(tensor, dim)
        return tensor

    @property
    def _module(self) -> Any:
        return torch.get_device_module(self.device)


def for_run(config: Config) -> Accelerator:
    """Choose the run's device and precision, and prepare this process to compute on it."""
    kind, dtype = config.trainer.device, config.trainer.dtype
    present = ["cuda"] if torch.cuda.is_available() else []
    if kind in ("auto", "npu") and not present and importlib.util.find_spec("torch_npu"):
        variables.check_npu_order()
        importlib.import_module("torch_npu")
        present = ["npu"] if torch.get_device_module("npu").is_available() else []
    present.append("cpu")
    if kind not in ("auto", *present):
        raise RollwiseError(f"trainer.device is {kind}, but torch finds only {', '.join(present)}")
    device = torch.device(present[0] if kind == "auto" else kind)
    if dtype == "auto":
        old_gpu = device.type == "cuda" and not torch.cuda.is_bf16_supported(False)
        dtype = "float32" if device.type == "cpu" or old_gpu else "bfloat16"
    if device.type == "cpu":
        _keep_freed_memory()
        if "OMP_WAIT_POLICY" not in os.environ:  # torch was imported before Rollwise could set it
            _shorten_spinning()
    else:
        device = torch.device(device.type, torch.get_device_module(device).current_device())
    if device.type == "npu":
        variables.prepare_hccl(os.environ)
        npu_experts.register_grouped_mm()
    if device.type == "cuda" and variables.allocator_settings("cuda") is None:
        # Without them, batches of varying size fragment memory more and more.
        internals.set_expandable_segments(True)
    compiles = config.trainer.compile and device.type == "cuda"
    found = Accelerator(device, getattr(torch, dtype), compiles)
    return found.capped(int(config.max_memory_gib * GIB)) if config.max_memory_gib else found


def elsewhere(kind: str, dtype: torch.dtype) -> Accelerator:
    """Describe the devices of other processes, without initialising one in this process."""
    if kind == "npu":
        importlib.import_module("torch_npu")  # which registers the device type with torch
    return Accelerator(torch.device(kind), dtype)


@contextlib.contextmanager
def shareable_memory(kind: str) -> Iterator[None]:
    """Within the block, allocate device memory that another process can open by IPC.

    To open an expandable segment takes a system call that containers deny.
    """
    settings = variables.allocator_settings(kind)
    if settings is None:
        settings = variables.EXPANDABLE if kind == "cuda" else ""  # as `for_run` has set it
    options = settings.replace(" ", "").split(",")
    if variables.EXPANDABLE not in options:
        yield
        return
    options.remove(variables.EXPANDABLE)
    _set_expandable_segments(kind, False, options)
    try:
        yield
    finally:
        _set_expandable_segments(kind, True, options)


def _set_expandable_segments(kind: str, enabled: bool, others: list[str]) -> None:
    if kind == "npu":  # whose function takes no other option
        memory = importlib.import_module("torch_npu.npu.memory")
        memory._set_allocator_settings(f"expandable_segments:{enabled}")
    else:
        internals.set_expandable_segments(enabled, *others)


@functools.cache
def _shorten_spinning() -> None:
    """Keep idle OpenMP threads from spinning on cores that other processes need.

    GNU OpenMP's wait policy cannot be changed once it is loaded. But its idle threads hardly spin
    while it has more threads than the process has cores, so this parks a few spare ones.
    """
    threads = torch.get_num_threads()
    if platform.system() != "Linux" or not torch.backends.openmp.is_available() or threads == 1:
        return
    team_size = max(2, len(os.sched_getaffinity(0)) - threads + 2)

    def keep_idle_team() -> None:
        no_work = ctypes.CDLL(None).getpid
        ctypes.CDLL(internals.native_library()).GOMP_parallel(no_work, None, team_size, 0)
        threading.Event().wait()  # a team lasts as long as the thread that made it

    threading.Thread(target=keep_idle_team, daemon=True).start()


def _keep_freed_memory() -> None:
    """Stop glibc from returning large blocks to the kernel, to be faulted in again each step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # mallopt's parameter numbers
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)
