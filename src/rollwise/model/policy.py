"""The model as the learner calls it: trees of tokens in, one loss out."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rollwise.accelerator import Accelerator
from rollwise.model.attention import hidden_states, packed_layout, use_our_attention
from rollwise.model.fit import Fit
from rollwise.model.head import ChunkedHead, Objective
from rollwise.model.layers import install_runners
from rollwise.model.packing import Pack, Tree


class Policy(nn.Module):
    def __init__(self, model: Any, fit: Fit, accelerator: Accelerator) -> None:
        super().__init__()
        self.model, self.fit, self._accelerator = model, fit, accelerator
        self.head = ChunkedHead(model) if fit.chunked_head else None
        if fit.fast:
            use_our_attention(model)
        layers = accelerator if fit.fast else dataclasses.replace(accelerator, compiles=False)
        self._runners = install_runners(model, layers)

    def recompute_activations(self, recompute: bool) -> None:
        for runner in self._runners:
            runner.recompute = recompute

    def forward(self, trees: Sequence[Tree], objective: Objective, chunk_rows: int) -> Tensor:
        """The objective, summed over the logits of every branch token."""
        features = self.features(trees)
        if self.head is None:
            return objective(features, slice(0, len(features)))
        return self.head(features, objective, chunk_rows)

    @torch.no_grad()
    def logprobs(self, tokens: Sequence[int]) -> Tensor:
        """Of `tokens[1:]`, at temperature 1, on the host. For short probes."""
        with torch.compiler.set_stance("force_eager"):
            features = self.features([Tree.predicting(tokens[:1], [tokens[1:]])])
        logits = self.logits(features)
        return logits.float().log_softmax(-1)[range(len(logits)), list(tokens[1:])].cpu()

    def logits(self, features: Tensor) -> Tensor:
        return self.head.logits(features) if self.head else features

    def features(self, trees: Sequence[Tree]) -> Tensor:
        """Each branch token's last hidden state, or its logits if our head does not fit."""
        if not self.fit.fast:
            return torch.cat([self._plain(t.trunk, branch) for t in trees for branch in t.branches])
        pack = Pack.of(trees)
        tokens, positions, rows = (
            torch.as_tensor(array, device=self._accelerator.device)
            for array in (pack.tokens, pack.positions, pack.branch_rows)
        )
        layout = packed_layout(pack, self._accelerator)
        return hidden_states(self.model, tokens, positions, layout).index_select(0, rows)

    def _plain(self, trunk: Sequence[int], branch: Sequence[int]) -> Tensor:
        tokens = torch.tensor([[*trunk, *branch]], device=self._accelerator.device)
        module = self.model if self.head is None else self.model.base_model
        return module(input_ids=tokens, use_cache=False)[0][0, len(trunk) :]


def cast_parameters(model: Any, dtype: torch.dtype) -> dict[str, Tensor]:
    """Put a float32 model's parameters in `dtype`, and return their float32 values by name.

    Buffers such as rotary frequencies, and what the model marks as sensitive, stay in float32.
    """
    sensitive = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    originals = {}
    for name, parameter in model.named_parameters():
        originals[name] = parameter.data
        if not any(part in name for part in sensitive):
            parameter.data = parameter.data.to(dtype)
    return originals
