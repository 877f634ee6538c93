"""The checks of `rollwise doctor` that need no model: devices, versions, layout and memory."""

import contextlib
import os

from rollwise.device.accelerator import GIB
from rollwise.distributed.inspection import DeviceReport
from rollwise.distributed.placement import ALONE_SHARE, OVERHEAD, parameter_count
from rollwise.distributed.vllm import preflight
from rollwise.engines.vllm.launch import check_launchable
from rollwise.engines.vllm.versions import describe, release
from rollwise.errors import RollwiseError
from rollwise.learner.budget import has_own_weights, rank_budget
from rollwise.model.loading import ModelFiles
from rollwise.session import vllm
from rollwise.session.runtime import open_site
from rollwise.session.setup import Setup


class Hardware:
    """The run's devices, with nothing loaded on them. Each check returns lines, or raises."""

    def __init__(self, setup: Setup, stack: contextlib.ExitStack) -> None:
        """Take the devices as the run would. Closing `stack` frees them."""
        resources = contextlib.AsyncExitStack()
        stack.callback(lambda: setup.loop.finish(resources.aclose()))
        self._setup, self._config = setup, setup.config
        self._site = setup.loop.run(open_site(setup, resources))
        self._ranks = self._site.inspect_ranks()

    def devices(self) -> list[str]:
        """Check the order of the devices, and describe them with their driver and allocator."""
        device = self._site.accelerator
        if device.device.type == "cuda" and not self._config.uses_ray:
            models = device.visible_models()
            by_bus = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
            if len(models) > 1 and not by_bus and any(self._site.placement.replicas):
                raise RollwiseError(
                    f"torch and vLLM number different GPUs ({', '.join(sorted(models))}) in "
                    "different orders; export CUDA_DEVICE_ORDER=PCI_BUS_ID"
                )
        return list(dict.fromkeys(_describe_device(rank) for rank in self._ranks))

    def versions(self) -> list[str]:
        """Check that the ranks agree on torch and NCCL, and that they can sync with vLLM."""
        by_version = {describe(rank.software): rank.host for rank in self._ranks}
        if len(by_version) > 1:
            nodes = "; ".join(f"{host} has {version}" for version, host in by_version.items())
            raise RollwiseError(f"all nodes need the same Python environment, but {nodes}")
        lines = [f"learner: {version}" for version in by_version]
        if self._config.engine.kind == "vllm":
            lines += self._setup.loop.run(self._vllm_versions())
        return lines

    def layout(self) -> list[str]:
        """Say where each part of the run goes."""
        return self._site.layout

    def memory(self) -> list[str]:
        """Estimate what each kind of device needs, for the run's longest sequence."""
        setup, config, dtype = self._setup, self._config, self._site.accelerator.dtype
        teachers = {
            name: ModelFiles.open(str(teacher.model), config.trust_remote_code).config
            for name, teacher in config.active_teachers().items()
            if teacher.model and has_own_weights(config, name)
        }
        tokens = setup.prompts.longest + config.rollout.max_tokens
        budget = rank_budget(
            setup.files.config,
            config,
            self._site.shard_size,
            tokens,
            dtype,
            teacher_configs=teachers,
        )
        memory = min(rank.memory for rank in self._ranks)
        parts = ", ".join(f"{name} {size / GIB:.1f}" for name, size in vars(budget).items())
        lines = [f"a rank: {budget.total / GIB:.1f} of {memory / GIB:.0f} GiB ({parts})"]
        if budget.total > memory:
            lines.append("that does not fit; try more trainer.ranks, or lora.rank")
        if self._site.placement.replicas and not self._site.accelerator.is_cpu:
            lines.append(self._vllm_memory(memory))
        return lines

    async def _vllm_versions(self) -> list[str]:
        config, site, engine = self._config, self._site, self._config.engine
        if engine.url:
            servers = await vllm.attach(self._setup, site)
            found = await preflight.check_attached(config, site, servers.replicas)
            return sorted({f"vLLM: {describe(software)}" for software in found})
        check_launchable("engine", engine.command, engine.tp, self._setup.files.config)
        if not (theirs := await preflight.check_launched(config, site)):
            return ["vLLM: not known until it has started"]
        for rank in self._ranks if site.accelerator.device.type == "cuda" else ():
            if rank.driver and release(theirs["cuda"])[:1] > release(rank.driver)[:1]:
                raise RollwiseError(
                    f"vLLM's torch is built for CUDA {theirs['cuda']}, and the driver of "
                    f"{rank.host} runs CUDA {rank.driver}; upgrade the driver, or install a vLLM "
                    "that is built for it"
                )
        return [f"vLLM: {describe(theirs)}"]

    def _vllm_memory(self, memory: int) -> str:
        engine, dtype = self._config.engine, self._site.accelerator.dtype
        weights = parameter_count(self._setup.files) * dtype.itemsize / engine.tp
        cache = max(0.0, (engine.memory or ALONE_SHARE) * memory - weights - OVERHEAD)
        line = f"a vLLM worker: weights {weights / GIB:.1f} GiB, KV cache at most {cache / GIB:.1f}"
        if self._site.placement.shares_device:
            line += "; beside a rank it gets less, and sleeps if both do not fit"
        return line


def _describe_device(rank: DeviceReport) -> str:
    parts = [f"{rank.host}: {rank.model} with {rank.memory / GIB:.0f} GiB"]
    if rank.driver:
        parts.append(f"driver {'for CUDA ' if rank.software['cuda'] else ''}{rank.driver}")
    if rank.allocator:
        parts.append(f"allocator {rank.allocator}")
    return ", ".join(parts)
