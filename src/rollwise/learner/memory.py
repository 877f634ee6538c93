"""Working out micro-batch and chunk sizes from the memory that is free."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.multiprocessing.reductions import StorageWeakRef

from rollwise.config import TrainerConfig
from rollwise.device.accelerator import Accelerator
from rollwise.learner.batch import Example
from rollwise.learner.budget import ModelSizes, PassBytes
from rollwise.learner.micro_batches import Allowance, MicroBatch, micro_batches
from rollwise.model.packing import Tree
from rollwise.model.padded import batches_of_similar_lengths
from rollwise.model.padding_probe import PaddingSupport
from rollwise.model.policy import Policy

USABLE = 0.8  # of free memory; the rest covers the backward pass and fragmentation
HEAD_SHARE = 0.2
MIN_CHUNK_ROWS = 16
# Micro-batches this small wait for the host, so their number sets the time: round them finely.
HOST_BOUND_TOKENS = range(2048, 8192, 512)
# A micro-batch of forked episodes may grow to this. The attention kernels' offsets have 32 bits.
MOST_TOKENS = 2**16
# It grows while more than this share of a tree is repeated. Checkpointing costs a third more.
REPEATED, REPEATED_BEFORE_RECOMPUTING = 0.1, 0.25


@dataclass(frozen=True)
class MemoryPlan:
    """The sizes at which the learner expects its passes to fit in memory."""

    tokens: int  # per micro-batch
    chunk_rows: int  # of logits at a time
    recompute: bool  # activation checkpointing
    padding: PaddingSupport | None = None  # set if sequences are padded, and not packed
    # A micro-batch of forked episodes may outgrow `tokens`, so that it repeats less of them.
    most_tokens: int = 0
    recompute_above: float = math.inf  # tokens, past which it fits only with checkpointing

    def micro_batches(self, examples: Sequence[Example]) -> list[MicroBatch]:
        """Divide examples into micro-batches within `tokens`, in which any padding counts.

        A padded micro-batch has whole sequences of similar lengths, each with its own prompt.
        """
        if not self.padding:
            free = Allowance(int(min(self.most_tokens, self.recompute_above)), REPEATED)
            costly = Allowance(self.most_tokens, REPEATED_BEFORE_RECOMPUTING)
            return micro_batches(examples, self.tokens, [free, costly])
        by_kind: dict[object, list[Example]] = defaultdict(list)
        for alone in micro_batches(examples, 1):
            by_kind[alone.examples[0].kind] += alone.examples
        found = []
        for sequences in by_kind.values():
            lengths = [sequence.tree.size for sequence in sequences]
            copies = [self.padding.rotary.count(length) for length in lengths]
            for batch in batches_of_similar_lengths(lengths, self.tokens, copies):
                found.append(MicroBatch([sequences[index] for index in batch]))
        return found

    def recomputes(self, batch: MicroBatch) -> bool:
        """Return whether this micro-batch needs activation checkpointing."""
        return self.recompute or batch.size > self.recompute_above

    def smaller(self, longest: int, has_forks: bool = False) -> Self | None:
        """Return the plan to try after running out of memory, or None if there is none."""
        if has_forks and self.most_tokens > self.tokens:
            above = max(self.tokens, self.recompute_above / 2)
            return dataclasses.replace(
                self, most_tokens=self.most_tokens // 2, recompute_above=above
            )
        rows = max(MIN_CHUNK_ROWS, self.chunk_rows // 2)
        if self.tokens > longest:
            tokens, most = self.tokens // 2, self.most_tokens // 2
            return dataclasses.replace(self, tokens=tokens, most_tokens=most, chunk_rows=rows)
        smaller = dataclasses.replace(self, chunk_rows=rows, recompute=True)
        return None if smaller == self else smaller

    def as_settings(self) -> dict[str, object]:
        """Return the `trainer` settings that hold a restarted run to this plan."""
        return {"micro_batch_tokens": self.tokens, "activation_checkpointing": self.recompute}


def plan_memory(
    policy: Policy, accelerator: Accelerator, config: TrainerConfig, longest: int, wide: bool
) -> MemoryPlan:
    """Return the largest micro-batch and chunk of logits that fit in the free memory.

    `longest` is the longest sequence possible. `wide` is whether the loss needs several tensors
    the size of the logits, as top-k or a teacher does.
    """
    support = policy.support
    embedding = policy.model.get_input_embeddings().weight
    vocabulary, hidden = embedding.shape
    layers = policy.model.config.get_text_config().num_hidden_layers
    per_token = _activation_bytes(policy, accelerator.efficient_tokens // 4, longest, accelerator)
    room = max(0.0, accelerator.free_memory() * USABLE - _pass_bytes(policy, accelerator))

    per_logit = 6 if accelerator.compiles and not wide else 48  # bytes
    most_logits = 2**24 if accelerator.is_cpu else 2**30
    rows = int(min(most_logits, room * HEAD_SHARE / per_logit) // vocabulary)
    room *= 1 - HEAD_SHARE
    unchunked_logits = 0 if support.chunked_head else per_logit * vocabulary  # bytes per token

    recompute = config.activation_checkpointing
    if recompute is None:
        least = config.micro_batch_tokens or _small_batch(policy, accelerator)
        most = longest * support.padding.rotary.count(longest)  # it runs once per rotary stage
        recompute = (per_token + unchunked_logits) * max(most, least) > room
    # With checkpointing: each layer's input, and one layer's activations with their gradients.
    recomputed = layers * hidden * accelerator.dtype.itemsize + 2 * per_token / layers
    fitting = room / ((recomputed if recompute else per_token) + unchunked_logits)
    sizes = [_round(fitting), *(size for size in HOST_BOUND_TOKENS if size <= fitting)]
    tokens = config.micro_batch_tokens or min(accelerator.efficient_tokens, max(sizes))
    plan = MemoryPlan(
        tokens if _batches_sequences(policy) else 1,
        max(MIN_CHUNK_ROWS, _round(rows)),
        recompute,
        None if support.fast else support.padding,
    )
    if config.micro_batch_tokens or not support.fast:
        return plan
    if config.activation_checkpointing is False:
        return dataclasses.replace(plan, most_tokens=min(MOST_TOKENS, max(sizes)))
    most_tokens = min(MOST_TOKENS, _round(room / (recomputed + unchunked_logits)))
    return dataclasses.replace(plan, most_tokens=most_tokens, recompute_above=max(longest, *sizes))


def _pass_bytes(policy: Policy, accelerator: Accelerator) -> int:
    """Return the memory that a pass of any size takes for whole weights and their gradients."""
    embedding = policy.model.get_input_embeddings().weight
    if not isinstance(policy, FSDPModule):
        return 10 * embedding.numel() if embedding.requires_grad else 0
    sizes = ModelSizes.of(policy.model)
    return PassBytes.of(sizes, accelerator.dtype, embedding.requires_grad, sharded=True).most


def _batches_sequences(policy: Policy) -> bool:
    return policy.support.fast or policy.support.padding.training


def _small_batch(policy: Policy, accelerator: Accelerator) -> int:
    """Return the size below which smaller micro-batches cost more than recomputing does."""
    if accelerator.is_cpu:
        return 1024
    return 4096 if _batches_sequences(policy) else 0


def _activation_bytes(policy: Policy, tokens: int, longest: int, accelerator: Accelerator) -> float:
    """Run a forward pass, and return the bytes per token that it keeps for the backward pass."""
    tokens = 16 if accelerator.is_cpu else tokens
    length = min(tokens, longest)
    sequences = tokens // length if policy.support.fast else 1
    tree = Tree.predicting([0], [[0] * length] * sequences)
    sizes: dict[StorageWeakRef, int] = {}

    def note(tensor: Tensor) -> None:
        sizes[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()

    # Nothing is kept, since it may not fit. So what is still alive afterwards is a weight.
    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
        policy([tree])
    return sum(size for storage, size in sizes.items() if storage.expired()) / tree.size


def _round(size: float) -> int:
    """Round down to 2^n or 1.5 x 2^n, so that nearly the same free memory gives the same plan."""
    power = 1 << max(0, int(size).bit_length() - 1)
    return power + power // 2 if size >= 1.5 * power else power
