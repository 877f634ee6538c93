"""One vLLM server: checking its settings, sampling and scoring, pausing and sleeping."""

import asyncio
import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from rollwise.engines.vllm import completions
from rollwise.engines.vllm.client import Client, ServerError
from rollwise.engines.vllm.completions import BadReplyError, Completion, CompletionRequest
from rollwise.engines.vllm.launch import EXTENSION
from rollwise.engines.vllm.scoring import COMPLETIONS
from rollwise.engines.vllm.standalone.rollwise_worker import PROTOCOL
from rollwise.errors import RollwiseError
from rollwise.records import SamplingParams
from rollwise.utils.stalls import StallTimer
from rollwise.utils.tasks import gather


@dataclass(eq=False)
class Replica:
    """A running vLLM server, with what it has reported about itself."""

    client: Client
    model: str  # the name that it serves
    vocabulary: int
    workers: int
    copies: int  # of the model: more than one under vLLM's own data parallelism
    has_extension: bool
    asleep: bool = False
    _has_tokenizer: bool = field(default=False, init=False)  # checked at the first stop string
    _tokenizer_check: asyncio.Lock = field(default_factory=asyncio.Lock, init=False)

    def __post_init__(self) -> None:
        # A request may queue for a long time in a server that is working well.
        self._timer = StallTimer(self.client.timeout, self._activity)

    @classmethod
    async def inspect(cls, client: Client, vocabulary: int, context: int, dtype: str) -> Self:
        """Ask a server about itself. If it lacks a flag that the run needs, name it in an error."""
        try:
            served = (await client.get("/v1/models"))["data"][0]
            model, max_model_len = served["id"], served["max_model_len"]
            workers = (await client.get("/get_world_size"))["world_size"]
            per_copy = (await client.get("/get_world_size?include_dp=false"))["world_size"]
            has_extension = bool(client.process) or await _inspect_config(client, dtype)
        except ServerError as error:
            if error.status != 404:
                raise
            raise client.error(
                "has no control routes; start it with VLLM_SERVER_DEV_MODE=1"
            ) from None
        except (LookupError, TypeError):
            raise client.error("does not describe itself as vLLM does") from None
        if max_model_len < context:
            raise client.error(
                f"has room for {max_model_len} tokens; start it with --max-model-len {context}"
            )
        return cls(client, model, vocabulary, workers, workers // per_copy, has_extension)

    async def check_sampling(
        self, eos_ids: Collection[int], routes_shape: tuple[int, int] | None
    ) -> None:
        """Check that the server reports log-probabilities after temperature and top-p.

        A tiny top-p keeps one token, whose probability is 1 unless the server reports raw values.
        """
        sampling = SamplingParams(max_tokens=1, temperature=2.0, top_p=1e-6)
        request = CompletionRequest([0, 1], sampling, eos_ids, routes_shape)
        if (await self.complete(request))[0].logprobs[0] < -1e-4:
            raise self.client.error(
                "reports log-probabilities from before temperature and top-p; "
                "start it with --logprobs-mode processed_logprobs"
            )

    async def complete(self, request: CompletionRequest) -> list[Completion]:
        """Send a request, and return its checked completions."""
        if request.sampling.stop:
            await self._require_tokenizer()
        reply = await self.client.ask(
            completions.ROUTE, request.body(self.model), timer=self._timer
        )
        try:
            return request.parse(reply, self.vocabulary)
        except BadReplyError as error:
            raise self.client.bad_reply(completions.ROUTE, reply, error) from None

    async def score(self, tokens: Sequence[int]) -> list[list[float]]:
        """Return the log-probabilities of `tokens[1:]` from each data-parallel copy."""
        body = COMPLETIONS.body(self.model, tokens, 0)
        headers = [{"X-data-parallel-rank": str(i)} for i in range(self.copies)]
        replies = await gather(self.client.ask(completions.ROUTE, body, each) for each in headers)
        try:
            return [COMPLETIONS.parse(reply, tokens, 1, 0).logprobs.tolist() for reply in replies]
        except BadReplyError as error:
            raise self.client.bad_reply(completions.ROUTE, replies[0], error) from None

    async def call_workers(self, method: str, **kwargs: str) -> list[Any]:
        """Call a method on all workers, and return the results of the first data-parallel copy.

        vLLM does not pass on the results of the other copies.
        """
        reply = await self.client.control("/collective_rpc", {"method": method, "kwargs": kwargs})
        results = reply.get("results") if isinstance(reply, dict) else None
        if not isinstance(results, list) or len(results) != self.workers // self.copies:
            raise self.client.error(f"did not answer for each of its workers: {reply!r:.200}", 200)
        return results

    async def call_extension(self, request: dict[str, Any]) -> list[dict[str, Any]]:
        """Send a request to our extension in all workers. Returns the first copy's answers."""
        message = json.dumps(request | {"protocol": PROTOCOL})
        answers = await self.call_workers("rollwise", message=message)
        for index, answer in enumerate(answers):
            if "error" in answer:
                raise RollwiseError(
                    f"weight sync: worker {index} of {self.client.name} failed:\n{answer['error']}"
                )
        return answers

    async def describe_workers(self) -> list[dict[str, Any]]:
        """Return the "device", "software" and "allocations" of each of the first copy's workers."""
        return await self.call_extension({"do": "describe"})

    async def pause(self) -> None:
        """Pause generation, keeping the requests that are in flight."""
        await self.client.control("/pause?mode=keep&clear_cache=false")

    async def resume(self) -> None:
        """Resume generation after `pause`."""
        await self.client.control("/resume")

    async def clear_cache(self) -> None:
        """Reset the prefix cache, so that running requests are recomputed with the new weights."""
        reply = await self.client.control("/reset_prefix_cache?reset_running_requests=true")
        if reply and not reply.get("success"):  # 0.23 answers with no body
            raise self.client.error(
                "could not clear its prefix cache, which holds old weights' work", 200
            )

    async def sleep(self, level: int) -> None:
        """Free the device memory of the weights and the KV cache, at one of vLLM's levels."""
        self.asleep = True
        await self.client.control(f"/sleep?level={level}")

    async def wake(self, part: str) -> None:
        """Allocate `part` again after `sleep`: first "weights", then "kv_cache"."""
        await self.client.control(f"/wake_up?tags={part}")
        self.asleep = part != "kv_cache"

    async def _activity(self) -> list[int]:
        """Return counts that grow while the server generates. A stuck one does not answer."""
        workers = await self.describe_workers() if self.has_extension else []
        return [worker["allocations"] for worker in workers]

    async def _require_tokenizer(self) -> None:
        """Fail if the server has no tokenizer. vLLM 0.23 would silently ignore stop strings."""
        async with self._tokenizer_check:
            if not self._has_tokenizer:
                config = await _server_config(self.client)
                self._has_tokenizer = not config["model_config"]["skip_tokenizer_init"]
        if not self._has_tokenizer:
            remedy = "start it without --skip-tokenizer-init"
            if self.client.process:
                remedy = "set rollout.stop in the config, so that it is started with one"
            raise self.client.error(f"has no tokenizer, which stop strings need; {remedy}", 400)


async def _server_config(client: Client) -> Any:
    return (await client.get("/server_info?config_format=json"))["vllm_config"]


async def _inspect_config(client: Client, dtype: str) -> bool:
    """Check the server's dtype, and return whether it has our worker extension.

    Calling the extension to find out would break a server that does not have it.
    """
    config = await _server_config(client)
    if (theirs := config["model_config"]["dtype"].removeprefix("torch.")) != dtype:
        raise client.error(f"computes in {theirs}; start it with --dtype {dtype}")
    if "mxfp4" in (config["model_config"].get("quantization") or ""):
        raise client.error(
            "holds MXFP4 weights, and cannot take the trained ones; start it on a dequantized "
            "copy, which `rollwise export MODEL --output FOLDER` writes"
        )
    return config["parallel_config"]["worker_extension_cls"] == EXTENSION
