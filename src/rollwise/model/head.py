"""The output head, applied in chunks so that the logits of a whole batch never exist."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

# The summed loss of some rows' logits; the slice says which rows they are.
Objective = Callable[[Tensor, slice], Tensor]


class ChunkedHead(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        config = model.config.get_text_config()
        self.projection = model.get_output_embeddings()
        multiplier = getattr(config, "logit_scale", None) or 1.0
        self._scale = multiplier / (getattr(config, "logits_scaling", None) or 1.0)
        self._softcap = getattr(config, "final_logit_softcapping", None)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._shape(self.projection(hidden))

    def forward(self, hidden: Tensor, objective: Objective, chunk_rows: int) -> Tensor:
        """The objective, summed over the rows of `hidden`, which is [rows, hidden]."""

        def shaped(products: Tensor, rows: slice) -> Tensor:
            return objective(self._shape(products), rows)

        # Even chunks, because a last one of a single row would be compiled anew.
        count = -(-len(hidden) // chunk_rows)
        chunks = [
            slice(len(hidden) * i // count, len(hidden) * (i + 1) // count) for i in range(count)
        ]
        if not torch.is_grad_enabled():
            return torch.stack([shaped(self.projection(hidden[r]), r) for r in chunks]).sum()
        return _OnePass.apply(hidden, self.projection.weight, self.projection.bias, shaped, chunks)

    def _shape(self, logits: Tensor) -> Tensor:
        if self._scale != 1:
            logits = logits * self._scale
        return (logits / self._softcap).tanh() * self._softcap if self._softcap else logits


class _OnePass(torch.autograd.Function):
    """Takes each chunk's gradient while its logits exist: three matrix products, not four."""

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
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if g is None else g.mul_(upstream) for g in gradients), None, None
