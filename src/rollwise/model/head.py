"""The LM head, applied in chunks so that the logits of a whole batch never exist at once."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from rollwise.device.accelerator import Accelerator

# It takes logits, [rows, vocabulary], and the slice of their rows, and returns their summed loss.
Objective = Callable[[Tensor, slice], Tensor]


class ChunkedHead(nn.Module):
    """A model's LM head, with its logit scale and soft cap, fused with the loss chunk by chunk."""

    def __init__(self, model: Any, accelerator: Accelerator | None = None) -> None:
        """With an `accelerator`, the soft cap is compiled, and so rounds only once."""
        super().__init__()
        self._accelerator = accelerator
        config = model.config.get_text_config()
        self.projection = model.get_output_embeddings()
        multiplier = getattr(config, "logit_scale", None) or 1.0
        self._scale = multiplier / (getattr(config, "logits_scaling", None) or 1.0)
        self._softcap = getattr(config, "final_logit_softcapping", None)

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the logits, [rows, vocabulary], of `hidden`, which is [rows, hidden]."""
        return self._shape(self.projection(hidden))

    def forward(self, hidden: Tensor, objective: Objective, chunk_rows: int) -> Tensor:
        """Return the objective, summed over the rows of `hidden`, which is [rows, hidden].

        The logits of at most `chunk_rows` rows exist at a time.
        """

        def shaped(products: Tensor, rows: slice) -> Tensor:
            return objective(self._shape(products), rows)

        # The chunks are of even size, because a last one of a single row would be compiled anew.
        count = math.ceil(len(hidden) / chunk_rows)
        chunks = [
            slice(len(hidden) * i // count, len(hidden) * (i + 1) // count) for i in range(count)
        ]
        if not torch.is_grad_enabled():
            return torch.stack([shaped(self.projection(hidden[r]), r) for r in chunks]).sum()
        return _OnePass.apply(hidden, self.projection.weight, self.projection.bias, shaped, chunks)

    def _shape(self, logits: Tensor) -> Tensor:
        if self._scale != 1:
            logits = logits * self._scale
        if not self._softcap:
            return logits
        if self._accelerator is None:
            return _soft_cap(logits, self._softcap)
        return self._accelerator.call(_soft_cap, logits, self._softcap)


def _soft_cap(logits: Tensor, cap: float) -> Tensor:
    return (logits / cap).tanh() * cap


class _OnePass(torch.autograd.Function):
    """The head and the loss, with each chunk's gradient taken during the forward pass.

    That costs three matmuls per chunk. Recomputing the logits in the backward pass would cost four.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        objective: Objective,
        chunks: list[slice],
    ) -> Tensor:
        total = hidden.new_zeros((), dtype=torch.float32)
        grad_hidden = torch.empty_like(hidden)
        grad_weight, grad_bias = (
            torch.zeros_like(p, dtype=torch.float32) if p is not None and p.requires_grad else None
            for p in (weight, bias)
        )
        for rows in chunks:
            products = linear(hidden[rows], weight, bias).requires_grad_()
            with torch.enable_grad():
                loss = objective(products, rows)
            (grad,) = torch.autograd.grad(loss, products)
            total += loss
            torch.mm(grad, weight, out=grad_hidden[rows])
            if grad_weight is not None and grad.dtype == grad_weight.dtype:
                grad_weight.addmm_(grad.T, hidden[rows])
            elif grad_weight is not None:
                grad_weight += grad.T @ hidden[rows]
            if grad_bias is not None:
                grad_bias += grad.sum(0, dtype=torch.float32)
            del products, loss, grad  # or two chunks would be alive at once
        ctx.gradients = grad_hidden, grad_weight, grad_bias
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        scaled = [None if grad is None else grad.mul_(upstream) for grad in ctx.gradients]
        ctx.gradients = None
        return *scaled, None, None  # the objective and the chunks have no gradient
