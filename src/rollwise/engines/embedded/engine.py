"""The embedded engine's entry point, which serves requests in a task and loads weights."""

import asyncio
import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rollwise.config import RolloutConfig
from rollwise.device import internals
from rollwise.device.accelerator import Accelerator
from rollwise.engines import require_names, samples_to_extend
from rollwise.engines.embedded.endings import Endings
from rollwise.engines.embedded.paged import PagedGenerator
from rollwise.engines.embedded.plain import PlainGenerator
from rollwise.engines.embedded.requests import Request, Row
from rollwise.engines.embedded.sampler import Sampler
from rollwise.errors import RollwiseError
from rollwise.model.precision import compute_dtypes
from rollwise.model.support import ModelSupport
from rollwise.records import Sample, SamplingParams
from rollwise.utils.tasks import gather

WEIGHTS_AT_ONCE = 16  # few, since gathered or LoRA-merged weights take extra memory


class EmbeddedEngine:
    """An inference engine in the learner's process, with its own copy of the model.

    It runs on the caller's event loop, so its weights change only between decode steps.
    """

    def __init__(
        self,
        model: Any,
        support: ModelSupport,
        tokenizer: Any,
        eos_ids: Collection[int],
        accelerator: Accelerator,
        rollout: RolloutConfig,
        *,
        longest_prompt: int,
        memory: float | None,
        replays_routes: bool,
        caches_prefixes: bool = False,
    ) -> None:
        """Take over `model`, which must be a `frozen_copy`.

        `rollout` and `longest_prompt` only size the batch and the KV cache, and say which top-k
        and top-p to prepare for: each request brings its own sampling parameters. `memory` is the
        share of device memory for the weights and the cache. With `replays_routes`, samples record
        the experts of each token. With `caches_prefixes`, which episodes need, a request starts
        from what earlier ones have computed. The tokenizer is used only to find stop strings.
        """
        sampler = Sampler(accelerator)
        endings = Endings(eos_ids, tokenizer)
        self.generator: PagedGenerator | PlainGenerator
        if support.paged:
            self.generator = PagedGenerator(
                model,
                support.attention_layers,
                support.delta_layers,
                sampler,
                endings,
                accelerator,
                rollout,
                longest_prompt=longest_prompt,
                memory=memory,
                replays_routes=replays_routes,
                caches_prefixes=caches_prefixes,
            )
        else:
            self.generator = PlainGenerator(
                model,
                support.padding,
                sampler,
                endings,
                accelerator,
                memory=memory,
                replays_routes=replays_routes,
            )
        self._parameters: dict[str, Tensor] = dict(model.named_parameters())
        self._version = 0
        self.device_turn = asyncio.Lock()  # the engine pauses while another task holds it
        self._open: set[Request] = set()
        self._server: asyncio.Task[None] | None = None

    async def generate(
        self, prompt: Sequence[int], samples: Sequence[Sample], sampling: SamplingParams
    ) -> None:
        """Extend each unfinished sample in place; see `Engine.generate`.

        `sampling.max_tokens` may exceed the config's, as long as one sample fits the KV cache.
        """
        max_tokens = sampling.max_tokens
        rows_per_request = self.generator.rows_per_request(len(prompt), max_tokens)
        if rows_per_request < 1:
            raise RollwiseError(
                f"{len(prompt)} + {max_tokens} tokens do not fit the KV cache, which is sized "
                "for rollout.max_tokens and the longest prompt, within engine.memory"
            )
        rows = [Row(sample) for sample in samples_to_extend(samples, sampling)]
        loop = asyncio.get_running_loop()
        requests = [
            Request(prompt, rows[i : i + rows_per_request], sampling, loop.create_future())
            for i in range(0, len(rows), rows_per_request)
        ]
        for request in requests:
            self._open.add(request)
            self.generator.add(request)
        if not self._server or self._server.done():
            self._server = asyncio.create_task(self._serve())
        await gather(request.done for request in requests)

    async def load_weights(self, weights: Mapping[str, Tensor], version: int) -> None:
        """Copy in new weights. The tokens that they sample are marked with `version`."""
        require_names(weights, self._parameters)
        names = list(weights)
        for start in range(0, len(names), WEIGHTS_AT_ONCE):
            some = names[start : start + WEIGHTS_AT_ONCE]
            internals.copy_all([self._parameters[n] for n in some], [weights[n] for n in some])
        if isinstance(self.generator, PagedGenerator):
            self.generator.projections.refresh()
        self.generator.drop_cache()
        self._version = version

    async def close(self) -> None:
        """Stop serving, and cancel the open requests."""
        if self._server:
            self._server.cancel()
            await asyncio.wait([self._server])
        for request in self._open:
            request.done.cancel()

    async def _serve(self) -> None:
        try:
            while self._open:
                async with self.device_turn:
                    finished = await self.generator.advance(self._version)
                for request in finished:
                    self._open.remove(request)
                    if not request.done.done():
                        request.done.set_result(None)
        except Exception as error:
            self.generator.drop_cache()  # it may list tokens whose prefill has failed
            for request in self._open:
                if not request.done.done():
                    request.done.set_exception(error)


def frozen_copy(model: Any, accelerator: Accelerator) -> Any:
    """Return a copy of the model without gradients, on the device and in the compute precision."""
    dtypes, device = compute_dtypes(model, accelerator.dtype), accelerator.device
    # Filling deepcopy's memo keeps it from copying the parameters itself, with their gradients.
    copies = {
        id(parameter): torch.nn.Parameter(parameter.data.to(device, dtypes[name], copy=True), False)
        for name, parameter in model.named_parameters()
    }
    return copy.deepcopy(model, copies).to(device)
