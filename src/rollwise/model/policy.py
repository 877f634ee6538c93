"""The model as the learner calls it: trees of tokens go in, and one loss comes out."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollwise.device.accelerator import Accelerator
from rollwise.errors import RollwiseError
from rollwise.model.attention import hidden_states, packed_layout, use_our_attention
from rollwise.model.gated_delta_probe import probe_delta_kernels
from rollwise.model.head import ChunkedHead, Objective
from rollwise.model.layers import install_runners
from rollwise.model.packing import Pack, Tree
from rollwise.model.padded import PaddedForward, replacing_embeddings
from rollwise.model.routing import Routers
from rollwise.model.support import ModelSupport


class Policy(nn.Module):
    """A transformers model with packing, a chunked head and router replay around it.

    Under FSDP, its weights are gathered only during a call of this module itself.
    """

    def __init__(
        self,
        model: Any,
        support: ModelSupport,
        accelerator: Accelerator,
        replays_routes: bool = False,
    ) -> None:
        super().__init__()
        self.model = model
        self.support = support
        self._accelerator = accelerator
        self.head = ChunkedHead(model, accelerator) if support.chunked_head else None
        self.routers = Routers(model) if replays_routes else None
        if support.fast:
            use_our_attention(model)
            probe_delta_kernels(model, accelerator)
        else:
            self._padded = PaddedForward(
                model, support.padding, accelerator, self.routers, gives_logits=self.head is None
            )
        layers = accelerator if support.fast else dataclasses.replace(accelerator, compiles=False)
        self._runners = install_runners(model, layers)

    def recompute_activations(self, recompute: bool) -> None:
        """Turn activation checkpointing on or off for every decoder layer."""
        for runner in self._runners:
            runner.recompute = recompute

    def __call__(self, trees: Iterable[Tree], *args: Any, **kwargs: Any) -> Tensor:
        """Run `forward`, and hide the trees from FSDP's hooks inside an iterator.

        FSDP searches a module's arguments for tensors. It would refuse a deep tree, and would
        take the gradient of some input embeddings for the end of the backward pass.
        """
        return super().__call__(iter(trees), *args, **kwargs)

    def forward(
        self,
        trees: Iterable[Tree],
        objective: Objective | None = None,
        chunk_rows: int = 0,
        preview: Objective | None = None,
    ) -> Tensor:
        """Return the objective, summed over the tokens of the nodes that have targets.

        Those tokens are numbered in the order of `Tree.nodes()`. The objective gets their logits
        `chunk_rows` at a time, after `preview` has seen them all without gradients. Without an
        objective, return their features, which `logits` turns into logits.
        """
        pack = Pack.of(list(trees))
        if pack.positions.ndim == 2 and not _has_multimodal_rotary(self.model):
            raise RollwiseError("positions of shape [3, tokens] need multimodal rotary embeddings")
        features = self._packed_features(pack) if self.support.fast else self._padded(pack)
        if preview:
            with torch.no_grad():
                self._over_logits(features, preview, chunk_rows)
        return self._over_logits(features, objective, chunk_rows) if objective else features

    @torch.no_grad()
    def logprobs(self, tokens: Sequence[int]) -> Tensor:
        """Return the log-probabilities of `tokens[1:]`, at temperature 1, on the CPU.

        This holds all the logits at once, so it is meant for short probes.
        """
        found = torch.zeros(len(tokens) - 1)

        def note(logits: Tensor, _: slice) -> Tensor:
            logprobs = logits.float().log_softmax(-1)
            return found.copy_(logprobs[range(len(found)), list(tokens[1:])])

        with torch.compiler.set_stance("force_eager"):
            self([Tree.predicting(tokens[:1], [tokens[1:]])], note, len(tokens))
        return found

    def logits(self, features: Tensor) -> Tensor:
        """Return the logits, [rows, vocabulary], of some features that `forward` returned."""
        return self.head.logits(features) if self.head else features

    def _over_logits(self, features: Tensor, objective: Objective, chunk_rows: int) -> Tensor:
        if self.head is None:
            return objective(features, slice(0, len(features)))
        return self.head(features, objective, chunk_rows)

    def _packed_features(self, pack: Pack) -> Tensor:
        """Return the scored tokens' last hidden states, from one pass over the whole pack."""
        arrays = (pack.tokens, pack.positions, pack.scored_rows)
        tokens, positions, rows = map(self._accelerator.upload, arrays)
        layout = packed_layout(pack, self._accelerator, bool(self.support.delta_layers))
        self._replay(pack.routes)
        with replacing_embeddings(self.model, pack.embeddings, self._accelerator):
            return hidden_states(self.model, tokens, positions, layout).index_select(0, rows)

    def _replay(self, routes: np.ndarray | None) -> None:
        if self.routers:
            self.routers.force(routes, self._accelerator.device)


def _has_multimodal_rotary(model: Any) -> bool:
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    return "mrope_section" in rope or any(hasattr(m, "mrope_section") for m in model.modules())
