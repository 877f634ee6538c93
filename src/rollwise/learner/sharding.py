"""FSDP2, applied to a plain policy from outside."""

import functools
import math
from collections import UserDict
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from rollwise.device import internals
from rollwise.device.accelerator import Accelerator
from rollwise.learner.mesh import Mesh
from rollwise.model.layers import decoder_layers
from rollwise.model.policy import Policy
from rollwise.model.precision import compute_dtypes, round_weight


def shard(policy: Policy, mesh: Mesh, accelerator: Accelerator) -> None:
    """Shard each decoder layer of `policy`, and then the rest, over the ranks of `mesh`.

    The policy may be on the host, in any precision. A rank reads only its own rows of each weight.
    The root holds the embedding and the head, which keeps them tied and whole for the chunked head.
    """
    for module in [*decoder_layers(policy.model), policy]:
        _shard_module(module, mesh, accelerator)
    _set_gathered_precisions(policy, accelerator.dtype)


def shard_frozen(policy: Policy, mesh: Mesh, accelerator: Accelerator) -> None:
    """Shard the decoder layers of a teacher that is on the host, and in the compute precision.

    The rest stays whole on the device, since its head is used outside its forward pass.
    """
    for layer in decoder_layers(policy.model):
        _shard_module(layer, mesh, accelerator)
    rest = {parameter for parameter in policy.parameters() if not isinstance(parameter, DTensor)}
    for parameter in rest:
        parameter.data = parameter.data.to(accelerator.device)
    fully_shard(policy, mesh=mesh.device_mesh, ignored_params=rest)
    _set_gathered_precisions(policy, accelerator.dtype)


def round_shard(name: str, parameter: Tensor, dtype: torch.dtype) -> Tensor:
    """Round a parameter to `dtype`. The result does not depend on how it is sharded."""
    if not isinstance(parameter, DTensor):
        return round_weight(name, parameter, dtype)
    mesh = parameter.device_mesh
    first = mesh.get_local_rank(mesh.ndim - 1) * _shard_length(parameter)
    rounded = round_weight(name, local(parameter), dtype, first)
    return DTensor.from_local(
        rounded, mesh, parameter.placements, shape=parameter.shape, stride=parameter.stride()
    )


def local(tensor: Tensor) -> Tensor:
    """Return this rank's shard of `tensor`, which shares its memory."""
    with torch.no_grad():
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """Return all of `tensor`. If it is sharded, this is an all-gather that every rank joins."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _shard_module(module: nn.Module, mesh: Mesh, accelerator: Accelerator) -> None:
    """Make one group for FSDP of those of the module's parameters that are not sharded yet."""
    for parameter in module.parameters():
        if not isinstance(parameter, DTensor):
            dtype = torch.float32 if parameter.requires_grad else parameter.dtype
            rows = mesh.own_rows(len(parameter))
            # FSDP keeps only these rows, so the others need no values.
            on_device = torch.empty(parameter.shape, dtype=dtype, device=accelerator.device)
            on_device[rows] = parameter.data[rows].to(accelerator.device)
            parameter.data = on_device
    precision = MixedPrecisionPolicy(accelerator.dtype, torch.float32, cast_forward_inputs=False)
    sharded: Any = fully_shard(
        module, mesh=mesh.device_mesh, mp_policy=precision, reshard_after_forward=True
    )
    # The loss is already divided by the whole step's count.
    sharded.set_gradient_divide_factor(1.0)
    sharded.set_force_sum_reduction_for_comms(True)
    module.register_forward_pre_hook(_keep_shared_keys, prepend=True, with_kwargs=True)


def _keep_shared_keys(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Hide from FSDP the dict in which Gemma 4's layers pass their keys on, in transformers 5.5.

    FSDP rebuilds a plain dict among a layer's arguments, so later layers would find it empty.
    """
    if type(shared := kwargs.get("shared_kv_states")) is not dict:
        return args, kwargs
    hidden: UserDict[Any, Any] = UserDict()
    hidden.data = shared
    return args, kwargs | {"shared_kv_states": hidden}


def _set_gathered_precisions(policy: Policy, dtype: torch.dtype) -> None:
    """Have each parameter gathered with the values that it would have on a single rank."""
    for name, precision in compute_dtypes(policy.model, dtype).items():
        parameter = policy.model.get_parameter(name)
        if isinstance(parameter, DTensor) and parameter.dtype != dtype:
            _round_when_gathered(name, parameter, precision)
            if precision != dtype and parameter.requires_grad:
                _round_gradient(policy, name, dtype)


def _round_gradient(policy: Policy, name: str, dtype: torch.dtype) -> None:
    """Give a float32 parameter a gradient in `dtype`, as FSDP needs one precision in a group."""
    owner_name, _, own_name = name.rpartition(".")
    owner = policy.model.get_submodule(owner_name)
    layers = (layer for layer in decoder_layers(policy.model) if owner in layer.modules())

    def set_precision(*_: Any) -> None:
        getattr(owner, own_name).grad_dtype = dtype  # FSDP's own hook has just gathered it

    next(layers, policy).register_forward_pre_hook(set_precision)


def _shard_length(parameter: Any) -> int:
    """FSDP cuts the first dimension into pieces of this length. The last ones may be shorter."""
    return math.ceil(len(parameter) / parameter.device_mesh.shape[-1])


def _round_when_gathered(name: str, parameter: Any, dtype: torch.dtype) -> None:
    """Replace FSDP's cast, which rounds to nearest, through its all-gather extensions."""
    # `to_local` may give a view, on which FSDP would not look.
    shard = internals.stored_shard(parameter)
    shard.fsdp_pre_all_gather = functools.partial(_before_all_gather, name, parameter, dtype)
    shard.fsdp_post_all_gather = _after_all_gather


def _before_all_gather(
    name: str, parameter: Tensor, dtype: torch.dtype, mesh: DeviceMesh
) -> tuple[tuple[Tensor], None]:
    rounded = local(round_shard(name, parameter.detach(), dtype))
    if missing := _shard_length(parameter) - len(rounded):  # all ranks must send as much
        rounded = torch.cat([rounded, rounded.new_zeros(missing, *parameter.shape[1:])])
    return (rounded,), None


def _after_all_gather(
    gathered: tuple[Tensor], metadata: None, dtype: torch.dtype, *, out: Tensor | None = None
) -> tuple[Tensor, tuple[()]]:
    """The gathered buffer is the parameter itself, so there is nothing to copy into `out`."""
    return gathered[0], ()
