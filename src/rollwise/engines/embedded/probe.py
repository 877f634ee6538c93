"""The start-up check that the engine's decode step computes what the model's own code computes.

Training would show a wrong step in `logprob_gap`, but evaluation has no other check.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from rollwise.engines.embedded.decoder import Decoder
from rollwise.engines.embedded.requests import Request, Row
from rollwise.engines.embedded.scheduler import Scheduler
from rollwise.errors import RollwiseError
from rollwise.model.layers import in_float32
from rollwise.model.support import TOLERANCE
from rollwise.records import Sample, SamplingParams
from rollwise.utils.log import log

SEQUENCES = 5
PROMPT = 6  # tokens
STEPS = 2  # the second reads what the first has written
NOISE_FACTOR = 4  # how much further from float32 than the model's own code a decode step may be


class DecodeProbe:
    """A few random sequences, with the final hidden states that the model's own code gives them."""

    @torch.no_grad()
    def __init__(self, model: Any) -> None:
        """Run the model, which the engine must not have changed yet."""
        vocabulary = model.get_input_embeddings().weight.shape[0]
        size = (SEQUENCES, PROMPT + STEPS - 1)
        ids = torch.randint(vocabulary, size, generator=torch.Generator().manual_seed(0))
        self._sequences: list[list[int]] = ids.tolist()

        def last_states() -> Tensor:
            output = model.base_model(input_ids=ids.to(model.device), use_cache=False)
            return output.last_hidden_state[:, -STEPS:]

        self._expected = rounded = last_states()
        if rounded.dtype != torch.float32:
            with in_float32(model.base_model):
                self._expected = last_states()
        self._limit = TOLERANCE + NOISE_FACTOR * self._distance(rounded)

    def check(self, decoder: Decoder, new_scheduler: Callable[[], Scheduler]) -> None:
        """Make sure that the decoder is right, if need be by turning its fused kernels off.

        This overwrites some of the cache's pages and state slots, so no request may be running.
        """
        error = self._error(decoder, new_scheduler())
        # These comparisons also catch a NaN.
        if not error <= self._limit and decoder.stop_fusing():
            log.warning(
                f"The engine's fused kernels are off, so generation is slower: {self._gap(error)}."
            )
            error = self._error(decoder, new_scheduler())
        if not error <= self._limit:
            raise RollwiseError(
                f"the embedded engine cannot decode this model: {self._gap(error)}; set "
                "trainer.fast_path = false, or engine.kind = vllm"
            )

    def _error(self, decoder: Decoder, scheduler: Scheduler) -> float:
        """Decode as many of the sequences as fit the cache, and return how far off that is."""
        for sequence in self._sequences:
            nobody_waits = cast(Any, None)
            scheduler.waiting.append(
                Request(sequence[:PROMPT], [Row(Sample(0))], SamplingParams(STEPS), nobody_waits)
            )
        requests = scheduler.schedule(STEPS)
        # Compiled kernels are tuned for the first size that they see, which must not be this one.
        with torch.compiler.set_stance("force_eager"):
            decoder.prefill(requests)
        states = []
        for step in range(STEPS):
            states.append(decoder.next_hidden_states(requests))
            for request, sequence in zip(requests, self._sequences, strict=False):
                request.rows[0].sample.token_ids = sequence[PROMPT : PROMPT + step + 1]
        return self._distance(torch.stack(states, 1))

    def _distance(self, states: Tensor) -> float:
        """Return the relative error of `states`, [sequences, steps, hidden], in the worst step.

        It is the median over the sequences, since rounding can send a token to other experts.
        """
        expected = self._expected[: len(states)]
        errors = (states - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)
        return float(errors.cpu().median(0).values.max())

    def _gap(self, error: float) -> str:
        return (
            f"a decode step differs from the model's own code by a relative {error:.2g}, "
            f"where rounding explains {self._limit:.2g}"
        )
