"""Sampling through `/v1/completions`, the one route that every vLLM has.

vLLM ignores a misplaced field and still answers 200, so nothing in a reply is taken on trust.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal

ROUTE = "/v1/completions"
MASKED = -9999.0  # how vLLM writes minus infinity


class BadReplyError(Exception):
    pass


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]
    logprobs: list[float]
    finish: Literal["stop", "length"]


@dataclass(frozen=True)
class Ask:
    prompt: Sequence[int]
    count: int
    seed: int  # of the first completion; the i-th gets seed + i
    max_tokens: int
    temperature: float
    eos_ids: Collection[int]
    top_k: int = 0
    top_p: float = 1.0

    def body(self, model: str) -> dict[str, Any]:
        return {
            "model": model,
            "prompt": list(self.prompt),
            "n": self.count,
            "seed": self.seed,
            "max_tokens": self.max_tokens,
            "stop_token_ids": sorted(self.eos_ids),
            "logprobs": 0,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            # A field left out would be filled in from the checkpoint's generation_config.json.
            "temperature": self.temperature,
            "top_k": self.top_k,
            "top_p": self.top_p,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
        }

    def parse(self, reply: Any, vocabulary: int) -> list[Completion]:
        try:
            choices = sorted(reply["choices"], key=lambda choice: choice["index"])
            if [choice["index"] for choice in choices] != list(range(self.count)):
                raise BadReplyError(f"{len(choices)} choices where {self.count} were asked for")
            return [self._parse_choice(choice, vocabulary) for choice in choices]
        except (KeyError, TypeError) as error:
            raise BadReplyError(f"no token ids or log-probabilities ({error!r})") from None

    def _parse_choice(self, choice: Any, vocabulary: int) -> Completion:
        ids, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
        if not 0 < len(ids) == len(logprobs) <= self.max_tokens:
            raise BadReplyError(f"{len(ids)} tokens with {len(logprobs)} log-probabilities")
        if not all(type(token) is int and 0 <= token < vocabulary for token in ids):
            raise BadReplyError("a token id outside the vocabulary")
        check_logprobs(logprobs)
        if any(token in self.eos_ids for token in ids[:-1]):
            raise BadReplyError("tokens after an EOS token")
        if ids[-1] in self.eos_ids:
            return Completion(ids, logprobs, "stop")
        if len(ids) < self.max_tokens:
            raise BadReplyError(
                f"a response cut short after {len(ids)} tokens, with no EOS token "
                f"(finish_reason {choice['finish_reason']!r})"
            )
        return Completion(ids, logprobs, "length")


def check_logprobs(values: Sequence[Any]) -> None:
    if not all(type(value) in (int, float) and MASKED < value <= 1e-3 for value in values):
        raise BadReplyError("a log-probability that is masked, positive or not a number")
