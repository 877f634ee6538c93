"""What one device does: its share of the learner, an embedded engine or a sender, local teachers.

The session calls these methods through a `WorkerGroup`, in its own process or through Ray. A method
marked `@collective` touches sharded weights, so all ranks must be in it at the same time.
"""

import asyncio
import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError
from torch import Tensor

from rollwise.checkpoints.reading import Checkpoint
from rollwise.config import Config
from rollwise.device.accelerator import Accelerator
from rollwise.distributed.placement import Placement, share_memory
from rollwise.distributed.vllm.sender import Sender
from rollwise.engines import require_names
from rollwise.engines.embedded.engine import EmbeddedEngine, frozen_copy
from rollwise.engines.vllm.launch import MemoryShare
from rollwise.errors import DamagedCheckpointError, RollwiseError
from rollwise.learner.batch import Batch
from rollwise.learner.learner import GaveUpError, Learner
from rollwise.learner.mesh import Mesh
from rollwise.learner.probing import probe_together
from rollwise.learner.saving import Saver
from rollwise.learner.sharding import local, whole
from rollwise.learner.totals import Totals
from rollwise.model.export import CheckpointNames, save_model, with_untrained, write_weights
from rollwise.model.loading import ModelFiles, load_for_training
from rollwise.model.lora import Adapters
from rollwise.model.policy import Policy
from rollwise.model.precision import load_rounded
from rollwise.model.support import ModelSupport
from rollwise.records import Sample, SamplingParams
from rollwise.teachers.local import load_teachers
from rollwise.utils.files import atomic_folder
from rollwise.utils.log import log
from rollwise.utils.tasks import uninterrupted

T = TypeVar("T")
COLLECTIVE: set[str] = set()


def collective(method: T) -> T:
    """Mark a method of `Worker` that must be called on all ranks at once."""
    COLLECTIVE.add(method.__name__)  # type: ignore[attr-defined]
    return method


@dataclass(frozen=True)
class WorkerSpec:
    """What the workers are to load."""

    files: ModelFiles
    teacher_files: Mapping[str, ModelFiles]  # of the local teachers, by their key in the config
    longest_prompt: int
    trains: bool = True  # if not, there is no optimizer state


@contextlib.contextmanager
def _explaining_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise RollwiseError(
            "out of device memory while loading the model. Training all its weights takes about 20 "
            "bytes a parameter, and LoRA about 4; try lora.rank, more trainer.ranks, a smaller "
            f"engine.memory, or a higher max_memory_gib. {str(error).partition('. ')[2]:.200}"
        ) from None


class Worker:
    """One rank, with everything on its device."""

    @_explaining_memory()
    def __init__(
        self, config: Config, accelerator: Accelerator, mesh: Mesh, spec: WorkerSpec
    ) -> None:
        """Load the models. All ranks do this at the same time."""
        self._config, self._accelerator, self._mesh = config, accelerator, mesh
        self._files = files = spec.files
        self._saver = Saver(mesh)
        self._abandoned_call: int | None = None
        self.micro_batches = 0  # begun so far, which shows that a long pass is not a hang

        model = self._load_model(spec.trains)
        support = self._probe(model)
        # These need the model as it is now: whole, and without adapters.
        self._to_checkpoint_names = CheckpointNames(model, files)
        self._parameter_names = [name for name, _ in model.named_parameters()]
        sampler = frozen_copy(model, accelerator) if config.engine.kind == "embedded" else None

        adapters = Adapters(model, config.lora, config.seed, files.adapter) if config.lora else None
        policy = Policy(model, support, accelerator, config.trainer.router_replay)
        teachers = load_teachers(
            config, files, spec.teacher_files, policy, adapters, accelerator, mesh
        )
        self.learner = Learner(
            policy,
            adapters,
            teachers,
            accelerator,
            mesh,
            algorithm=config.algorithm,
            optim=config.optim,
            trainer=config.trainer,
            longest=spec.longest_prompt + config.rollout.max_tokens,
            uses_top_k=bool(config.rollout.top_k),
        )
        # The engine comes last, since its KV cache is sized by the memory that is left.
        self.engine = sampler and EmbeddedEngine(
            sampler,
            support,
            files.tokenizer,
            files.eos_ids,
            accelerator,
            config.rollout,
            longest_prompt=spec.longest_prompt,
            memory=config.engine.memory,
            replays_routes=config.trainer.router_replay,
            caches_prefixes=config.episode.is_on,
        )
        self._device_turn = self.engine.device_turn if self.engine else asyncio.Lock()
        self._stack = contextlib.ExitStack()

    async def close(self) -> None:
        """Stop the engine, and wait for a checkpoint that is being written."""
        if self.engine:
            await self.engine.close()
        self._stack.close()
        self._saver.wait()

    async def takes_fast_path(self) -> bool:
        """Return whether the model's samples are packed, with each prompt computed once."""
        return self.learner.policy.support.fast

    # Training

    @collective
    async def forward_backward(self, batch: Batch, call: int) -> Totals | None:
        """Add this rank's gradient. Returns None if `abandon` was called with the same `call`."""
        return await self._unless_abandoned(self.learner.forward_backward, batch, call)

    @collective
    async def logprobs(self, batch: Batch, call: int) -> Totals | None:
        """Score this rank's tokens with no gradient. It can be abandoned in the same way."""
        return await self._unless_abandoned(self.learner.logprobs, batch, call)

    def abandon(self, call: int) -> None:
        """Have that call give up before its next micro-batch. A signal handler may call this."""
        self._abandoned_call = call

    @collective
    async def optim_step(self, lr: float) -> float:
        """Apply the gradient, and return its norm."""
        return await self._compute(functools.partial(self.learner.optim_step, lr))

    async def offload(self) -> None:
        """Move the optimizer to the host, to make room for a colocated vLLM."""
        self.learner.optimizer.offload(keep_gradient=self.learner.has_gradient)

    async def restore(self) -> None:
        """Undo `offload`."""
        self.learner.optimizer.restore()

    # Saving

    @collective
    async def save_checkpoint(
        self, folder: Path, manifest: dict[str, Any], then_remove: Sequence[Path]
    ) -> None:
        """Start writing a checkpoint in the background. `then_remove` go once it is whole."""
        self._saver.save(folder, self.learner.optimizer.state(), manifest, then_remove)

    async def wait_for_checkpoint(self, block: bool) -> None:
        """Raise if the last checkpoint could not be written. With `block`, wait for it first."""
        if block:
            self._saver.wait()
        self._saver.check()

    @collective
    async def load_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Take the weights and the optimizer's state from a checkpoint, unless it is damaged."""
        mesh = self._mesh
        for damage in mesh.gather(checkpoint.damage_in_share(mesh.rank, mesh.size)):
            if damage:
                raise DamagedCheckpointError(damage, checkpoint.folder)
        self.learner.optimizer.load(self._files.under_own_names(checkpoint))

    @collective
    async def export_model(self, target: Path) -> None:
        """Write a model that transformers and vLLM load."""
        if self._mesh.rank:
            return self._help_to_gather()
        model, dtype = self.learner.policy.model, self._accelerator.dtype
        with atomic_folder(target) as folder:
            save_model(self._files, model, self._exported(), dtype, folder)
        return None

    @collective
    async def export_adapter(self, target: Path) -> None:
        """Write the LoRA adapter, for peft."""
        adapters = self.learner.adapters
        assert adapters
        masters = self.learner.optimizer.masters()
        tensors = {name: whole(master).cpu() for name, master in masters.items()}
        if self._mesh.rank == 0:
            with atomic_folder(target) as folder:
                adapters.save(tensors, folder, self._files.is_wrapped)

    # The embedded engine

    async def generate(
        self, prompt: Sequence[int], samples: Sequence[Sample], sampling: SamplingParams
    ) -> Sequence[Sample]:
        """Extend the samples, and return them."""
        assert self.engine
        await self.engine.generate(prompt, samples, sampling)
        return samples

    @collective
    async def sync_embedded_engine(self, version: int) -> None:
        """Copy the learner's weights into this rank's engine."""
        assert self.engine
        await self.engine.load_weights(self.learner.weights(), version)

    # The weight sync to vLLM

    async def vllm_memory(self, placement: Placement, cache_bytes: int) -> MemoryShare:
        """Return what a vLLM on this rank's device may take. `cache_bytes` is all it could use."""
        weights, movable = self.learner.weights().nbytes, self.learner.optimizer.offloadable_bytes()
        engine = self._config.engine
        return share_memory(engine, placement, self._accelerator, weights, cache_bytes, movable)

    @functools.cached_property
    def sender(self) -> Sender:
        """The staging buffer, which is made only if weights travel by IPC or broadcast."""
        sender = Sender(self._for_vllm, self._accelerator.device)
        self._stack.callback(sender.close)
        return sender

    @collective
    async def open_sender(self, servers_are_ours: bool) -> str | None:
        """Allocate the staging buffer. Returns the physical device on which it can be shared."""
        return self.sender.shareable_device(servers_are_ours)

    async def open_store(self, meeting: Path | str) -> dict[str, Any]:
        """Open the store at which vLLM's workers meet this rank, and return directions to it."""
        return self.sender.open_store(meeting)

    async def ipc_handle(self) -> list[Any]:
        """Return the handle with which a vLLM worker on this device maps the staging buffer."""
        return self.sender.handle()

    async def join_broadcast_group(self, size: int, seconds: float) -> None:
        """Form a process group with the vLLM workers on other devices."""
        await self.sender.join(size, seconds)

    async def leave_broadcast_group(self) -> None:
        """Abort that group, so that a dead vLLM worker cannot hold up this device."""
        self.sender.disconnect()

    @collective
    async def stage_bucket(self, first: bool, version: int) -> dict[str, Any]:
        """Gather the first or the next bucket of weights into the buffer, and describe it."""
        return self.sender.stage(first, version)

    async def broadcast_bucket(self) -> None:
        """Send the staged bucket to the broadcast group."""
        await self.sender.broadcast()

    async def release_cache(self) -> None:
        """Give back the device memory that a sync has left in torch's cache."""
        self._accelerator.release_cache()

    async def read_receipts(self, vllm_workers: Iterable[str]) -> dict[str, Any]:
        """Return what each of these vLLM workers has left in the store."""
        return self.sender.receipts(vllm_workers)

    @collective
    async def write_weights(self, folder: Path) -> None:
        """Write only the weights, for a vLLM that reloads them from files."""
        if self._mesh.rank:
            return self._help_to_gather()
        try:
            return write_weights(self._for_vllm(), folder)
        except (OSError, SafetensorError) as error:
            raise RollwiseError(f"cannot write the weights to {folder}: {error}") from None

    # Verifying the sync

    @collective
    async def score_probe(self, tokens: Sequence[int]) -> Tensor:
        """Return the learner's log-probabilities of `tokens[1:]`."""
        return self.learner.policy.logprobs(tokens)

    @collective
    async def plant_change(self, in_tables: bool, undo: bool) -> None:
        """Change the weights a lot, in a way that can be undone exactly and needs no copy.

        The embedding and the head are mirrored if `in_tables`. Otherwise all other matrices halve.
        """
        model = self.learner.policy.model
        tables = (model.get_input_embeddings().weight, model.get_output_embeddings().weight)
        with torch.no_grad():
            for parameter in model.parameters():
                shard, is_table = local(parameter), any(parameter is table for table in tables)
                if is_table and in_tables:
                    shard.copy_(shard.flip(-1))
                elif not is_table and not in_tables and shard.ndim > 1:
                    shard.mul_(2.0 if undo else 0.5)

    def _load_model(self, trains: bool) -> Any:
        device, dtype = self._accelerator.device, self._accelerator.dtype
        sharded = self._mesh.device_mesh is not None
        # The embedded engine starts from a copy of the whole model.
        rows = self._mesh.own_rows if sharded and self._config.engine.kind != "embedded" else None
        if trains:
            return load_for_training(self._files, self._config.lora, device, dtype, sharded, rows)
        return load_rounded(self._files, torch.device("cpu") if sharded else device, dtype, rows)

    def _probe(self, model: Any) -> ModelSupport:
        """Find out whether the fast path suits the model."""
        trainer = self._config.trainer
        support = probe_together(
            model, self._mesh, self._accelerator, trainer.fast_path, trainer.router_replay
        )
        if not support.fast:
            log.info(f"This model takes the plain, slower path: {support.reason}.")
        return support

    async def _unless_abandoned(
        self, method: Callable[[Batch, Callable[[], bool]], Totals], batch: Batch, call: int
    ) -> Totals | None:
        def should_stop() -> bool:
            self.micro_batches += 1
            return self._abandoned_call == call

        with contextlib.suppress(GaveUpError):
            return await self._compute(functools.partial(method, batch, should_stop))
        return None

    async def _compute(self, work: Callable[[], T]) -> T:
        """Run the learner, while the embedded engine waits."""
        async with self._device_turn:
            if not (self._config.rollout.max_lag or self._config.uses_ray):
                return work()
            # Later steps' requests, rewards and deadlines need the event loop meanwhile.
            return await uninterrupted(asyncio.to_thread(work))

    def _exported(self) -> Iterator[tuple[str, Tensor]]:
        weights = self.learner.weights()
        # vLLM notices a missing parameter, but not a missing part of a fused one.
        require_names(weights, self._parameter_names)
        return self._to_checkpoint_names(weights)

    def _for_vllm(self) -> Iterator[tuple[str, Tensor]]:
        if not self._files.is_wrapped:
            return self._exported()
        # An attached server may hold the towers, and vLLM refuses a reload without them.
        model, towers = self.learner.policy.model, bool(self._config.engine.url)
        return with_untrained(self._files, model, self._exported(), towers)

    def _help_to_gather(self) -> None:
        """Take part in the all-gathers of weights that only the first rank writes."""
        deque(self._exported(), maxlen=0)
