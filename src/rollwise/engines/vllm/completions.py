"""Sampling through `/v1/completions`, the one route that every version of vLLM has.

vLLM ignores a misplaced field and still answers 200, so every part of a reply is checked.
"""

import base64
import dataclasses
import io
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from rollwise.records import Sample, SamplingParams

ROUTE = "/v1/completions"
MASKED = -9999.0  # how vLLM writes minus infinity


class BadReplyError(Exception):
    """A server's reply is not what the request asked for."""


@dataclass(frozen=True)
class Completion:
    """One sampled continuation, with a log-probability for each token."""

    token_ids: list[int]
    logprobs: list[float]
    finish: Literal["stop", "length"]
    routes: np.ndarray | None = None  # experts, [prompt + tokens - 1, layers, k]
    prefill_tokens: int = 0  # of the prompt, not from the cache; a request's first has them all


@dataclass(frozen=True)
class CompletionRequest:
    """One call for `count` continuations of a prompt, and the checks of its reply."""

    prompt: Sequence[int]
    sampling: SamplingParams  # its `max_tokens` counts only the tokens that this call adds
    eos_ids: Collection[int]
    routes_shape: tuple[int, int] | None = None  # (layers, k), if the experts are wanted
    count: int = 1
    seed: int = 0  # of the first completion; the i-th gets seed + i

    @classmethod
    def for_samples(
        cls,
        prompt: Sequence[int],
        samples: Sequence[Sample],
        sampling: SamplingParams,
        eos_ids: Collection[int],
        routes_shape: tuple[int, int] | None,
    ) -> Self:
        """Build the request for samples with the same tokens so far and consecutive seeds."""
        generated = samples[0].token_ids
        return cls(
            prompt=[*prompt, *generated],
            sampling=dataclasses.replace(sampling, max_tokens=sampling.max_tokens - len(generated)),
            eos_ids=eos_ids,
            routes_shape=routes_shape,
            count=len(samples),
            # The random stream starts over with each request, so a continuation needs another seed.
            seed=(samples[0].seed + len(generated) * 2**32) % 2**63,
        )

    def body(self, model: str) -> dict[str, Any]:
        """Return the JSON body for a server that serves `model`."""
        body: dict[str, Any] = {
            "model": model,
            "prompt": list(self.prompt),
            "n": self.count,
            "seed": self.seed,
            "max_tokens": self.sampling.max_tokens,
            "stop_token_ids": sorted(self.eos_ids),
            "logprobs": 0,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            # A field left out would be filled in from the checkpoint's generation_config.json.
            "temperature": self.sampling.temperature,
            "top_k": self.sampling.top_k,
            "top_p": self.sampling.top_p,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
        }
        if self.sampling.stop:
            body["stop"] = list(self.sampling.stop)
            body["skip_special_tokens"] = False
        return body

    def parse(self, reply: Any, vocabulary: int) -> list[Completion]:
        """Return the reply's completions in order, or raise `BadReplyError`."""
        try:
            choices = sorted(reply["choices"], key=lambda choice: choice["index"])
            if [choice["index"] for choice in choices] != list(range(self.count)):
                raise BadReplyError(f"{len(choices)} choices where {self.count} were asked for")
            first, *others = (self._parse_choice(choice, vocabulary) for choice in choices)
            # These are reported only with --enable-prompt-tokens-details.
            details = (reply.get("usage") or {}).get("prompt_tokens_details") or {}
            computed = len(self.prompt) - (details.get("cached_tokens") or 0)
            return [dataclasses.replace(first, prefill_tokens=computed), *others]
        except (KeyError, TypeError, AttributeError) as error:
            raise BadReplyError(f"no token ids or log-probabilities ({error!r})") from None

    def _parse_choice(self, choice: Any, vocabulary: int) -> Completion:
        ids, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
        if not 0 < len(ids) == len(logprobs) <= self.sampling.max_tokens:
            raise BadReplyError(f"{len(ids)} tokens with {len(logprobs)} log-probabilities")
        if not all(type(token) is int and 0 <= token < vocabulary for token in ids):
            raise BadReplyError("a token id outside the vocabulary")
        check_logprobs(logprobs)
        if any(token in self.eos_ids for token in ids[:-1]):
            raise BadReplyError("tokens after an EOS token")
        routes = self._parse_routes(choice, len(self.prompt) + len(ids) - 1)
        if ids[-1] in self.eos_ids or choice.get("stop_reason") in self.sampling.stop:
            return Completion(ids, logprobs, "stop", routes)
        if len(ids) < self.sampling.max_tokens:
            raise BadReplyError(
                f"a response cut short after {len(ids)} tokens, with no EOS token "
                f"(finish_reason {choice.get('finish_reason')!r})"
            )
        return Completion(ids, logprobs, "length", routes)

    def _parse_routes(self, choice: Any, tokens: int) -> np.ndarray | None:
        if not self.routes_shape:
            return None
        if not (encoded := choice.get("routed_experts")):
            raise BadReplyError("no experts; start it with --enable-return-routed-experts")
        try:
            routes = np.load(io.BytesIO(base64.b64decode(encoded)), allow_pickle=False)
        except (ValueError, EOFError, MemoryError) as error:
            raise BadReplyError(f"experts that cannot be read ({error})") from None
        if routes.shape != (tokens, *self.routes_shape) or routes.dtype.kind not in "iu":
            raise BadReplyError(
                f"experts of shape {routes.shape}, not {(tokens, *self.routes_shape)}"
            )
        # Only a dense layer, which is all zeros throughout, names one expert twice.
        repeated = (np.diff(np.sort(routes)) == 0).any(-1)
        if routes.min() < 0 or repeated[:, routes.any((0, 2))].any() or repeated.all():
            raise BadReplyError("tokens whose experts were not recorded")
        return routes


def check_logprobs(values: Sequence[Any]) -> None:
    """Raise `BadReplyError` unless every value is the log-probability of a possible token."""
    if not all(type(value) in (int, float) and MASKED < value <= 1e-3 for value in values):
        raise BadReplyError("a log-probability that is masked, positive or not a number")
