"""FSDP2, applied to a plain policy from outside."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from rollwise.accelerator import Accelerator
from rollwise.model.layers import decoder_layers
from rollwise.model.policy import Policy


def shard(policy: Policy, mesh: DeviceMesh, accelerator: Accelerator) -> None:
    """Takes a policy on the host, in any precision. Only one layer at a time is whole in float32.

    The root holds the embedding and the head, which keeps them tied and whole for the chunked head.
    """
    precision = MixedPrecisionPolicy(accelerator.dtype, torch.float32, cast_forward_inputs=False)
    for module in [*decoder_layers(policy.model), policy]:
        for parameter in module.parameters():
            if not isinstance(parameter, DTensor):
                dtype = torch.float32 if parameter.requires_grad else parameter.dtype
                parameter.data = parameter.data.to(accelerator.device, dtype).contiguous()
        sharded: Any = fully_shard(
            module, mesh=mesh, mp_policy=precision, reshard_after_forward=True
        )
        # The loss is already divided by the whole step's count.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)


def local(tensor: Tensor) -> Tensor:
    """This rank's part, sharing its memory."""
    with torch.no_grad():
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """If it is sharded, every rank must ask for it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
