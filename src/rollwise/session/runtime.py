"""The running parts of a session: workers, engine and teachers, and their turns on the devices."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Self

import torch

from rollwise.checkpoints.reading import Checkpoint
from rollwise.device.accelerator import Accelerator
from rollwise.distributed.embedded import DataParallelEngine
from rollwise.distributed.group import WorkerGroup
from rollwise.distributed.placement import parameter_count
from rollwise.distributed.sites import Site, local_site
from rollwise.distributed.worker import Worker, WorkerSpec
from rollwise.engines import Engine
from rollwise.engines.vllm.engine import VllmEngine
from rollwise.learner.batch import Batch
from rollwise.learner.totals import Totals
from rollwise.model.routing import routes_shape
from rollwise.session import vllm
from rollwise.teachers.pool import TeacherPool
from rollwise.utils.log import log, progress
from rollwise.utils.tasks import uninterrupted

if TYPE_CHECKING:
    from rollwise.session.setup import Setup

# A pretrained model's noise is about 1e-5 in float32 and 0.04 in bfloat16, more with experts.
MAX_LOGPROB_GAP = {torch.float32: 0.01, torch.bfloat16: 0.3}
LearnerPass = Callable[[Worker, Batch, int], Awaitable[Totals | None]]


class Runtime:
    """At any time it is either the learner's turn, or the engine's.

    In the learner's turn its weights may change, so no sync can read them. A colocated vLLM that
    does not fit beside the learner sleeps then, and in its own turn the optimizer is offloaded.
    """

    def __init__(
        self,
        workers: WorkerGroup,
        engine: Engine,
        teachers: TeacherPool,
        accelerator: Accelerator,
        max_logprob_gap: float,
        version: int,
    ) -> None:
        """Use `start`. The engine has the weights of step `version`."""
        self.workers, self.engine, self.teachers = workers, engine, teachers
        self.accelerator, self.max_logprob_gap = accelerator, max_logprob_gap
        self._weights_lock = engine.weights_lock if isinstance(engine, VllmEngine) else None
        self.sleeper = engine if isinstance(engine, VllmEngine) and engine.sleeps else None
        self._learners_turn = False
        self._synced: int | None = version
        self._passes = 0

    @classmethod
    async def start(
        cls,
        setup: "Setup",
        checkpoint: Checkpoint | None,
        trains: bool,
        stack: contextlib.AsyncExitStack,
    ) -> Self:
        """Start everything, with all possible checks before any loading. `stack` stops it again."""
        config, files, prompts = setup.config, setup.files, setup.prompts
        if config.trainer.router_replay:
            routes_shape(files.config)  # refuses a model without experts
        site = await open_site(setup, stack)
        device, uses_vllm = site.accelerator, config.engine.kind == "vllm"
        attached = await vllm.attach_or_check(setup, site) if uses_vllm else None
        longest = max(prompts.longest, prompts.longest_for_teachers) + config.rollout.max_tokens
        teachers = TeacherPool(config, files, longest)
        local = await teachers.open(device, site.launcher, site.placement.teachers)

        ranks = f" x {config.trainer.ranks} ranks" if config.trainer.ranks > 1 else ""
        log.info(f"Loading {config.model}, for {device.dtype_name} on {device.device}{ranks}")
        with progress("Loading the model"):
            workers = await site.start_workers(WorkerSpec(files, local, prompts.longest, trains))
            if checkpoint:
                await workers.all(Worker.load_checkpoint, checkpoint)

        version = checkpoint.step if checkpoint else 0
        max_gap = config.trainer.max_logprob_gap or MAX_LOGPROB_GAP[device.dtype]
        engine: Engine
        if uses_vllm:
            with progress("Starting vLLM"):
                engine = await vllm.start_engine(setup, site, workers, attached, max_gap, version)
        else:
            engine = DataParallelEngine(workers)
            await engine.sync(version)
        with progress("Waiting for the teachers"):
            await teachers.wait_until_up()
        return cls(workers, engine, teachers, device, max_gap, version)

    async def run_pass(self, method: LearnerPass, batches: Sequence[Batch]) -> list[Totals]:
        """Run `Worker.forward_backward` or `Worker.logprobs`, each rank on its own batch."""
        await self.learners_turn()
        self._passes += 1
        # A collective cannot be cancelled from outside, so the ranks are asked to give up.
        call = self.workers.scatter(method, batches, self._passes)
        results = await uninterrupted(call, on_cancel=self.abandon_pass)
        if any(result is None for result in results):
            raise asyncio.CancelledError
        return [result for result in results if result]

    def abandon_pass(self) -> None:
        """Have the pass that is under way give up. A signal handler may call this."""
        self.workers.abandon(self._passes)

    async def optim_step(self, lr: float) -> float:
        """Apply the gradient, and return its norm."""
        await self.learners_turn()
        return (await self.workers.all(Worker.optim_step, lr))[0]

    async def load_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Load the learner's state. The engine gets the weights at its next turn."""
        await self.learners_turn()
        self._synced = None
        await self.workers.all(Worker.load_checkpoint, checkpoint)

    async def learners_turn(self) -> None:
        """Give the devices to the learner, unless it has them."""
        if not self._learners_turn:
            await uninterrupted(self._to_learner())

    async def engines_turn(self, version: int) -> None:
        """Give the devices to the engine, with the learner's weights of step `version`."""
        if self._learners_turn:
            await uninterrupted(self._to_engine())
        if self._synced != version:
            self._synced = None
            await self.engine.sync(version)  # which also wakes vLLM
            self._synced = version

    async def resync(self, version: int) -> None:
        """Send the engine the learner's weights, even if their version has not changed."""
        self._synced = None
        await self.engines_turn(version)

    async def _to_learner(self) -> None:
        if self._weights_lock:
            await self._weights_lock.acquire()
        self._learners_turn = True
        if self.sleeper:
            self._synced = None
            await self.sleeper.sleep()
            await self.workers.all(Worker.restore)

    async def _to_engine(self) -> None:
        if self.sleeper:
            await self.workers.all(Worker.offload)
        self._learners_turn = False
        if self._weights_lock:
            self._weights_lock.release()


async def open_site(setup: "Setup", stack: contextlib.AsyncExitStack) -> Site:
    """Take the run's devices, here or on a Ray cluster. Closing `stack` frees them."""
    if not setup.config.uses_ray:
        return local_site(setup.config, setup.logs, stack)
    from rollwise.distributed.cluster.site import open_cluster

    # Frozen weights take 2 bytes. Trained ones have a gradient and two moments, all in float32.
    state_bytes = parameter_count(setup.files) * (2 if setup.config.lora else 16)
    return await open_cluster(setup.config, state_bytes, setup.logs, stack)
