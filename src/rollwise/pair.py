"""A learner with its engine and teachers: starting them, syncing weights, sharing a device."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from rollwise import proof
from rollwise.accelerator import Accelerator
from rollwise.config import Config
from rollwise.engines import Engine
from rollwise.engines.embedded.engine import EmbeddedEngine
from rollwise.engines.vllm.engine import VllmEngine
from rollwise.engines.vllm.launcher import Launcher
from rollwise.engines.vllm.servers import Servers
from rollwise.errors import RollwiseError
from rollwise.learner.checkpoints import Checkpoint
from rollwise.learner.learner import Learner
from rollwise.model.fit import check_fit
from rollwise.model.loading import ModelFiles
from rollwise.placement import Placement, check_launchable, place, share_memory
from rollwise.records import Group, Metrics
from rollwise.tasks import gather
from rollwise.teachers.panel import Panel


class Pair:
    learner: Learner
    engine: Engine
    teachers: Panel

    def __init__(
        self,
        config: Config,
        files: ModelFiles,
        accelerator: Accelerator,
        longest_prompt: int,
        notify: Callable[[str], None],
        stack: contextlib.AsyncExitStack,
    ) -> None:
        self._config, self._files, self._accelerator = config, files, accelerator
        self._longest_prompt, self._notify, self._stack = longest_prompt, notify, stack
        self._longest = longest_prompt + config.rollout.max_tokens
        self._sleeper: VllmEngine | None = None
        self._watch: proof.ProbeWatch | None = None

    @property
    def takes_turns(self) -> bool:
        return self._sleeper is not None

    async def start(self, logs: Path, checkpoint: Checkpoint | None = None) -> None:
        """All that can be checked comes before any loading. Leaves the engine in sync."""
        config, files, device = self._config, self._files, self._accelerator
        placement, launcher = place(config, device), Launcher(logs, self._stack)
        context = max(self._longest, proof.PROBE_TOKENS + 1)
        servers = Servers(config, files, device, context, launcher)
        if placement.replicas:
            check_launchable("engine", config.engine.command, config.engine.tp, files.config)
        elif config.engine.url:
            await servers.attach()
        self.teachers = Panel(config, files, device, self._longest, self._notify)
        await self.teachers.open(placement, launcher)

        self._load_learner(checkpoint)
        self.learner.guides = self.teachers.load_guides()
        version = checkpoint.step if checkpoint else 0
        if config.engine.kind == "vllm":
            await self._start_vllm(servers, placement, version)
        else:
            model, fit = self.learner.policy.model, self.learner.policy.fit
            engine = self.engine = EmbeddedEngine(
                model, fit, files.eos_ids, config, device, self._longest_prompt
            )
            self._stack.push_async_callback(engine.close)
            await self.sync(version)
        await self.teachers.wait_until_up()

    async def sync(self, version: int) -> None:
        await self.engine.load_weights(self.learner.weights(), version)
        if self._watch:
            await self._watch.check()

    async def train(self, groups: list[Group], step: int) -> Metrics:
        async with self.learners_turn():
            if not self._config.rollout.max_lag:
                return self.learner.train(groups, step)
            # Later steps' requests, rewards and deadlines need the event loop meanwhile.
            work = asyncio.ensure_future(asyncio.to_thread(self.learner.train, groups, step))
            try:
                return await asyncio.shield(work)
            finally:
                await asyncio.wait([work])  # a thread cannot be cancelled

    @contextlib.asynccontextmanager
    async def learners_turn(self) -> AsyncIterator[None]:
        """Each side leaves the device before the other returns; `sync` is what wakes vLLM."""
        if self._sleeper:
            await self._sleeper.sleep()
            self.learner.optimizer.restore()
        embedded = isinstance(self.engine, EmbeddedEngine) and self.engine.device_turn
        async with embedded or contextlib.nullcontext():
            yield
        if self._sleeper:
            self.learner.optimizer.offload()

    def _load_learner(self, checkpoint: Checkpoint | None) -> None:
        model = self._files.load_model(self._accelerator.device)
        fit = check_fit(model, self._config.trainer.fast_path)
        if not fit.fast:
            self._notify(f"This model takes the plain, slower path: {fit.obstacle}.")
        self.learner = Learner(model, fit, self._config, self._accelerator, self._longest)
        if checkpoint:
            self._notify(f"Resuming from {checkpoint.folder}")
            checkpoint.load_into(self.learner.optimizer.state())
            self.learner.optimizer.refresh_model()

    async def _start_vllm(self, servers: Servers, placement: Placement, version: int) -> None:
        sleeps = bool(placement.replicas) and await self._launch(servers, placement)
        engine = self.engine = await servers.connect(self.learner.policy.model)
        self._sleeper = engine if sleeps else None
        self.learner.between_batches = engine.check_alive
        await proof.prove_sync(engine, self.learner, version)
        await gather(replica.check_logprobs_mode() for replica in engine.replicas)
        if not engine.transport.checks_content:
            self._watch = proof.ProbeWatch(engine, self.learner)
            await self._watch.check()
        self._notify(f"vLLM is ready. Weights travel by {engine.transport.description}.")

    async def _launch(self, servers: Servers, placement: Placement) -> bool:
        """Returns whether vLLM sleeps while the learner works."""
        rollout, optimizer = self._config.rollout, self.learner.optimizer
        per_group = self._longest_prompt + rollout.samples * rollout.max_tokens
        tokens = rollout.prompts_in_flight * per_group
        memory = share_memory(
            self._config.engine,
            placement,
            self._accelerator,
            weight_bytes=sum(weight.nbytes for weight in self.learner.weights().values()),
            cache_bytes=tokens * self._files.cache_bytes_per_token(self._accelerator.dtype),
            movable_bytes=optimizer.offloadable_bytes(),
        )
        if memory.sleeps and rollout.max_lag:
            raise RollwiseError(
                "rollout.max_lag needs vLLM to stay awake, and it does not fit beside the learner; "
                "give it a device of its own, or set engine.sleep = false to try anyway"
            )
        if memory.sleeps:
            self._notify("vLLM and the learner will take turns on the device that they share.")
            optimizer.offload()
        self._notify("Starting vLLM, which can take minutes. It logs to vllm-replica-N.log.")
        await servers.launch(placement, memory)
        return memory.sleeps
