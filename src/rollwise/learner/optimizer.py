"""The optimizer, on float32 master weights, whatever precision the model computes in."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from rollwise.algorithms.optimizers import make_optimizer
from rollwise.checkpoints.reading import Checkpoint
from rollwise.config import OptimConfig
from rollwise.device.accelerator import Accelerator
from rollwise.errors import RollwiseError
from rollwise.learner.sharding import local, whole
from rollwise.model.precision import cast_parameters, round_into
from rollwise.utils import user_code

LARGE = 2**23  # numbers; for fewer, calling compiled code takes longer than it saves


class Optimizer:
    """Holds the master weights, their summed gradient, and a torch optimizer over them."""

    def __init__(self, model: Any, config: OptimConfig, accelerator: Accelerator) -> None:
        """Take over the float32 weights that train, and leave the model in the compute precision.

        A sharded model's parameters are the masters themselves: FSDP rounds them as it gathers.
        """
        self._config, self._accelerator = config, accelerator
        self._on_host: dict[Tensor, Tensor] = {}
        self._gradient_on_host: dict[str, Tensor] = {}
        sharded = any(isinstance(parameter, DTensor) for parameter in model.parameters())
        originals = {} if sharded else cast_parameters(model, accelerator.dtype)
        self._masters: dict[str, Tensor] = {}
        self._copies: dict[str, Tensor] = {}  # the parameters that are rounded from masters
        for name, parameter in model.named_parameters():
            if not parameter.requires_grad:
                continue
            master = parameter if parameter.dtype == torch.float32 else originals[name]
            master.grad = torch.zeros_like(master)
            if master is not parameter:
                self._copies[name] = parameter
                add = functools.partial(_add_grad, accelerator, master)
                parameter.register_post_accumulate_grad_hook(add)
            self._masters[name] = master
        self._inner = make_optimizer(config, self._masters, accelerator.has_fused_optimizer)
        # A user's groups may have rates of their own, which then follow the schedule in proportion.
        rates = [group["lr"] for group in self._inner.param_groups]
        self._factors = [rate / config.lr if config.lr else 1 for rate in rates]

    @property
    def has_state(self) -> bool:
        """Whether its memory is allocated. A user's optimizer does that at its first step."""
        return any(self._inner.state.values())

    def step(self, lr: float) -> float:
        """Apply the summed gradient unless it is not finite. Returns its norm before clipping.

        The norm is over all ranks' shards, so they all skip a step or all take it.
        """
        norm = whole(torch.nn.utils.get_total_norm(self.gradients().values()))
        if math.isfinite(norm):
            limit = self._config.max_grad_norm
            torch.nn.utils.clip_grads_with_norm_(self._masters.values(), limit, norm)
            self._step_inner(lr)
            self.refresh_model()
        self.zero_grad()
        return float(norm)

    def masters(self) -> dict[str, Tensor]:
        """Return the float32 weights that train, by their names in the model."""
        return {name: master.detach() for name, master in self._masters.items()}

    def gradients(self) -> dict[str, Any]:
        """Return the summed gradient of each master weight."""
        return {name: master.grad for name, master in self._masters.items()}

    def scale_gradient(self, factor: float) -> None:
        """Multiply the summed gradient."""
        for gradient in self.gradients().values():
            local(gradient).mul_(factor)

    def zero_grad(self) -> None:
        """Set the summed gradient to 0, and keep its memory."""
        self._inner.zero_grad(set_to_none=False)

    def release_gradient(self) -> None:
        """Discard the summed gradient and free its memory, until `allocate_gradient`."""
        for master in self._masters.values():
            master.grad = None

    def allocate_gradient(self) -> None:
        """Give a gradient of 0 to each master weight that has none."""
        for master in self._masters.values():
            if master.grad is None:
                master.grad = torch.zeros_like(master)

    @torch.no_grad()
    def refresh_model(self) -> None:
        """Round the master weights into the model."""
        round_into(self._copies, self._masters)

    def offload(self, keep_gradient: bool = False) -> None:
        """Move all but the model's own weights to the host, until `restore`."""
        for name, master in self._masters.items():
            if keep_gradient and master.grad is not None:
                self._gradient_on_host[name] = local(master.grad).to("cpu", copy=True)
            master.grad = None
        for tensor in self._movable():
            if tensor not in self._on_host:
                pinned = not self._accelerator.is_cpu
                self._on_host[tensor] = torch.empty_like(tensor, device="cpu", pin_memory=pinned)
            tensor.data = self._on_host[tensor].copy_(tensor, non_blocking=True)
        self._accelerator.release_cache()

    def restore(self) -> None:
        """Move back to the device what `offload` has moved."""
        movable = self._movable()
        for tensor in movable:
            tensor.data = tensor.to(self._accelerator.device, non_blocking=True)
        # A user's optimizer may replace its tensors at each step.
        self._on_host = {t: self._on_host[t] for t in movable if t in self._on_host}
        for name, master in self._masters.items():
            master.grad = torch.zeros_like(master)
            if name in self._gradient_on_host:
                local(master.grad).copy_(self._gradient_on_host.pop(name))

    def offloadable_bytes(self) -> int:
        """Return the device memory that `offload` frees."""
        gradients = sum(local(master).nbytes for master in self._masters.values())
        return gradients + sum(local(tensor).nbytes for tensor in self._movable())

    def state(self) -> dict[str, Tensor]:
        """Return what a checkpoint holds, under the model's own names. The tensors are live."""
        state = {f"model.{name}": master for name, master in self.masters().items()}
        for name, table, key in self._entries():
            if isinstance(table[key], Tensor):
                state[name] = table[key]
            else:
                state[name] = torch.tensor(table[key], dtype=torch.float64)
        return state

    def load(self, checkpoint: Checkpoint) -> None:
        """Take the master weights and the optimizer's state from a checkpoint."""
        self._inner.state.clear()
        self._inner = make_optimizer(
            self._config, self._masters, self._accelerator.has_fused_optimizer
        )
        self.zero_grad()
        if not self.has_state and checkpoint.has_optimizer_state():
            # Only a step makes the tensors to load into.
            self._step_inner(lr=0.0)
        state = self.state()
        checkpoint.load_into(state)
        for name, table, key in self._entries():
            if not isinstance(table[key], Tensor):
                number = state[name].item()
                # What starts as the int 0 may have become a fraction since.
                table[key] = type(table[key])(number) if number % 1 == 0 else number
        self.refresh_model()

    def _step_inner(self, lr: float) -> None:
        for group, factor in zip(self._inner.param_groups, self._factors, strict=True):
            group["lr"] = lr * factor
        if self._config.is_adamw:
            self._inner.step()
            return
        with user_code.blamed("optim.optimizer"):
            self._inner.step()
        self.state()  # refuses now what could not be saved later

    def _entries(self) -> Iterator[tuple[str, dict[str, Any], str]]:
        """Yield each value of the optimizer's state: its saved name, its table and its key."""
        for owner in self._inner.state:
            if not isinstance(owner, Tensor):
                raise RollwiseError(
                    f"optim.optimizer keeps state under {owner!r}, and a checkpoint holds only "
                    "that of parameters and of their groups"
                )
        for name, master in self._masters.items():
            table = self._inner.state.get(master, {})
            for key, value in table.items():
                if isinstance(value, Tensor | int | float):
                    yield f"optim.{name}.{key}", table, key
                elif value is not None:
                    raise RollwiseError(
                        f"optim.optimizer keeps a {type(value).__name__} as {key!r}, and a "
                        "checkpoint holds only tensors and numbers"
                    )
        if self._config.is_adamw or not self.has_state:
            return
        # Some optimizers count in their groups. Settings are not saved, so that they can change.
        settings = {"lr", "weight_decay", *self._config.args}
        for number, group in enumerate(self._inner.param_groups):
            for key, value in group.items():
                is_saved = isinstance(value, Tensor) or type(value) in (int, float)
                if is_saved and key not in settings:
                    yield f"optim.group-{number}.{key}", group, key

    def _movable(self) -> list[Tensor]:
        values = (table[key] for _, table, key in self._entries())
        moments = [local(value) for value in values if isinstance(value, Tensor) and value.ndim]
        return [self._masters[name] for name in self._copies] + moments


def _add_grad(accelerator: Accelerator, master: Any, parameter: Any) -> None:
    if master.numel() < LARGE:
        master.grad += parameter.grad
    else:  # torch's own kernel for mixed precisions runs at half the speed of the memory
        accelerator.call(_add, master.grad.view(-1).detach(), parameter.grad.flatten().detach())
    parameter.grad = None


def _add(total: Tensor, part: Tensor) -> None:
    total += part
