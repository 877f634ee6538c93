"""The states of Gated DeltaNet layers, in one slot for each row, and their update in plain torch.

A slot holds, for each layer, the recurrent state and the convolution's last inputs. Those form a
ring, in which the token at position p has the entry p % conv_width. So a decode step never writes
an entry that it reads, and heads that share a key can be updated in place at the same time.

A large batch spends most of its time moving states, so the CUDA kernel writes one back only at the
end of each period of positions. Until then, the token at position p leaves its update in the entry
p % WRITE_PERIOD of the slot's pending updates. An entry of zeros changes nothing.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import silu

from rollwise.device.accelerator import Accelerator
from rollwise.engines.embedded.batch import Batch
from rollwise.engines.embedded.pages import SCRATCH_STATE
from rollwise.model.gated_delta import NORM_EPSILON, DeltaStates
from rollwise.model.support import DeltaLayer

WRITE_PERIOD = 4  # a power of two


def state_bytes(layers: Sequence[DeltaLayer], dtype: torch.dtype) -> int:
    """Return the size of one state slot, over all layers."""
    recurrent = sum(layer.value_heads * layer.key_dim * layer.value_dim for layer in layers)
    recurrent += sum(math.prod(_pending_size(layer)) for layer in layers)
    conv = sum(layer.conv_width * layer.conv_channels for layer in layers)
    return recurrent * torch.float32.itemsize + conv * dtype.itemsize


def _pending_size(layer: DeltaLayer) -> tuple[int, int, int]:
    """An update is a key, the value that it writes, and a log decay."""
    return layer.value_heads, WRITE_PERIOD - 1, layer.key_dim + layer.value_dim + 1


class StateCache:
    """The state slots of a model with Gated DeltaNet layers.

    Each such module gets `recurrent_states`, [slots, value_heads, key_dim, value_dim] in float32,
    its `pending_updates`, and `conv_inputs`, [slots, conv_width, conv_channels].
    """

    def __init__(
        self, model: Any, layers: Sequence[DeltaLayer], slots: int, accelerator: Accelerator
    ) -> None:
        self._accelerator = accelerator
        self._tensors: list[Tensor] = []
        for layer in layers:
            module = model.get_submodule(layer.name)
            matrices = (slots + 1, layer.value_heads, layer.key_dim, layer.value_dim)
            module.recurrent_states = self._allocate(matrices, torch.float32)
            pending = (slots + 1, *_pending_size(layer))
            module.pending_updates = self._allocate(pending, torch.float32)
            rings = (slots + 1, layer.conv_width, layer.conv_channels)
            module.conv_inputs = self._allocate(rings, accelerator.dtype)
        self.clear([SCRATCH_STATE])

    def clear(self, slots: Sequence[int]) -> None:
        """Give the slots the state of a sequence without tokens."""
        if slots:
            index = self._accelerator.upload(np.array(slots, np.int64))
            for tensor in self._tensors:
                tensor.index_fill_(0, index, 0)

    def save(self, slot: int) -> list[Tensor]:
        """Return a copy of the slot's state, after all steps that have been launched so far."""
        return [tensor[slot].clone() for tensor in self._tensors]

    def restore(self, slot: int, saved: Sequence[Tensor]) -> None:
        """Put a saved state into any slot, for a row with the tokens that it was saved after."""
        for tensor, state in zip(self._tensors, saved, strict=True):
            tensor[slot] = state

    def _allocate(self, size: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        # It is left uninitialised, so that a CPU commits only the slots that get used.
        self._tensors.append(torch.empty(size, dtype=dtype, device=self._accelerator.device))
        return self._accelerator.varying(self._tensors[-1])


def load_states(module: Any, slots: Tensor, lengths: Tensor) -> DeltaStates:
    """Return the states in `slots`, whose sequences have these `lengths`. Empty ones get zeros."""
    conv = module.conv_inputs[slots[:, None], _ring_entries(module, lengths)]
    begun = (lengths > 0)[:, None, None]
    recurrent = _with_pending_updates(module, slots, lengths)
    return DeltaStates(recurrent.where(begun[..., None], 0), conv.where(begun, 0))


def _with_pending_updates(module: Any, slots: Tensor, lengths: Tensor) -> Tensor:
    """Return the recurrent states in `slots`, as they are after their sequences' last tokens."""
    state = module.recurrent_states[slots]
    for entry in range(WRITE_PERIOD - 1):
        is_pending = (entry < lengths % WRITE_PERIOD)[:, None, None]
        update = module.pending_updates[slots, :, entry].where(is_pending, 0)
        key, value, log_decay = update.split([*state.shape[2:], 1], -1)
        state = state * log_decay.exp()[..., None] + key[..., None] * value[:, :, None]
    return state


def store_states(
    module: Any, states: DeltaStates, segments: Tensor, slots: Tensor, lengths: Tensor
) -> None:
    """Copy the states of a pack's `segments` to `slots`, whose sequences have these `lengths`."""
    conv = states.conv[segments].to(module.conv_inputs.dtype)
    module.conv_inputs[slots[:, None], _ring_entries(module, lengths)] = conv
    module.recurrent_states[slots] = states.recurrent[segments]
    module.pending_updates.index_fill_(0, slots, 0)


def _ring_entries(module: Any, lengths: Tensor) -> Tensor:
    """Return where the convolution's last inputs lie, oldest first, [sequences, conv_width - 1]."""
    width = module.conv_inputs.shape[1]
    return (lengths[:, None] + torch.arange(1 - width, 0, device=lengths.device)) % width


def step_states(
    module: Any, mixed_qkv: Tensor, log_decay: Tensor, beta: Tensor, batch: Batch[Tensor]
) -> Tensor:
    """Advance each row's state by one token. Return the output, [rows, value_heads, value_dim]."""
    slots = batch.state_slots.where(batch.remaining > 0, SCRATCH_STATE)
    newest = batch.trunk_lengths + batch.lengths - 1
    width = module.conv_inputs.shape[1]
    module.conv_inputs[slots, newest % width] = mixed_qkv.to(module.conv_inputs.dtype)
    positions = newest[:, None] + torch.arange(1 - width, 1, device=slots.device)
    window = module.conv_inputs[slots[:, None], positions % width].float()
    convolved = silu((window * module.conv1d.weight[:, 0].T).sum(1))

    # Each of these becomes [rows, value_heads, 1, width].
    query, key, value = convolved.split([module.key_dim, module.key_dim, module.value_dim], -1)
    query = _unit_heads(module, query) * module.head_k_dim**-0.5
    key = _unit_heads(module, key)
    value = value.unflatten(1, (module.num_v_heads, 1, -1))

    state = module.recurrent_states.index_select(0, slots)
    state *= log_decay.exp()[..., None, None]
    state.addcmul_(key.mT, beta[..., None, None] * (value - key @ state))
    module.recurrent_states.index_copy_(0, slots, state)
    return (query @ state).squeeze(2).to(mixed_qkv.dtype)


def _unit_heads(module: Any, flat: Tensor) -> Tensor:
    """Scale each key head to length 1, and repeat it for the value heads that share it."""
    heads = flat.unflatten(1, (module.num_k_heads, 1, -1))
    heads = heads * (heads.square().sum(-1, keepdim=True) + NORM_EPSILON).rsqrt()
    return heads.repeat_interleave(module.num_v_heads // module.num_k_heads, 1)
