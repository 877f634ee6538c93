"""Making the torch optimizer that `optim` describes: AdamW, or one of the user's choice."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from rollwise.config import OptimConfig
from rollwise.errors import RollwiseError
from rollwise.utils import user_code

UNFUSED_GROUP = 32  # tensors


def make_optimizer(
    config: OptimConfig, weights: Mapping[str, Tensor], fused: bool = False
) -> torch.optim.Optimizer:
    """Return an optimizer over `weights`. `fused` says whether the device has a fused AdamW."""
    if config.is_adamw or not weights:
        return _adamw(config, list(weights.values()), fused)
    factory = user_code.find(config.optimizer)
    takes_names = next(iter(inspect.signature(factory).parameters), "") == "named_parameters"
    given = list(weights.items() if takes_names else weights.values())
    with user_code.blamed("optim.optimizer"):
        optimizer = factory(given, **_keywords(config, factory))
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise RollwiseError("optim.optimizer must return a torch.optim.Optimizer")
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise RollwiseError("optim.optimizer needs a closure, and Rollwise gives it one gradient")
    held = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
    if left_out := [name for name, weight in weights.items() if id(weight) not in held]:
        raise RollwiseError(
            f"optim.optimizer leaves out {left_out[0]}; to freeze it, give its group a rate of 0"
        )
    return optimizer


def check_optimizer(config: OptimConfig) -> None:
    """Refuse a user's optimizer that cannot be built, as far as that shows without the model."""
    if config.is_adamw:
        return
    factory = user_code.find(config.optimizer)
    try:
        inspect.signature(factory).bind([], **_keywords(config, factory))
    except TypeError as error:
        raise RollwiseError(f"optim.optimizer does not take these settings: {error}") from None
    # Others may look for the model's own names, or need its device.
    if inspect.isclass(factory) and factory.__module__.startswith("torch.optim"):
        make_optimizer(config, {"weight": torch.zeros(2, 2, requires_grad=True)})


def _keywords(config: OptimConfig, factory: Callable[..., Any]) -> dict[str, Any]:
    """A setting that was changed is always passed, so that the call fails if it is not taken."""
    keywords: dict[str, Any] = {"lr": config.lr}
    if "betas" in config.changed():
        keywords["betas"] = config.betas
    takes_decay = "weight_decay" in inspect.signature(factory).parameters
    if takes_decay or "weight_decay" in config.changed():
        keywords["weight_decay"] = config.weight_decay
    return keywords | config.args


def _adamw(config: OptimConfig, weights: list[Tensor], fused: bool) -> torch.optim.Optimizer:
    groups = [weights]
    if weights and not fused:  # such a step makes a temporary copy of a whole group
        groups = [weights[i : i + UNFUSED_GROUP] for i in range(0, len(weights), UNFUSED_GROUP)]
    adamw = torch.optim.AdamW(
        [{"params": group} for group in groups],
        lr=config.lr,
        betas=config.betas,
        weight_decay=config.weight_decay,
        fused=fused or None,
    )
    # Allocated now, so that memory is planned around it and a checkpoint can load into it.
    for weight in weights:
        moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
        count = torch.zeros((), device=weight.device if fused else "cpu")
        adamw.state[weight] = moments | {"step": count}
    return adamw
