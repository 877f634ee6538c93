"""One episode of a user's agent: its requests, its limits and its time."""

import asyncio
import time
from collections.abc import Callable
from typing import Any, Literal

from rollwise.config import EpisodeConfig
from rollwise.config.redaction import PLACEHOLDER
from rollwise.data.messages import from_openai
from rollwise.data.rows import Row
from rollwise.errors import EpisodeError, RollwiseError
from rollwise.records import ENVIRONMENT
from rollwise.rollout.conversation import Context, Conversation
from rollwise.rollout.endpoint.protocol import ApiError, ChatRequest, Choice, completion
from rollwise.rollout.endpoint.server import Endpoint
from rollwise.rollout.host import HostedEpisode

TICK_SECONDS = 0.05
MOST_CHARACTERS_PER_TOKEN = 64  # longer text is refused before it is tokenized


class AgentEpisode:
    """Runs the agent once, and answers its requests from one `Conversation`."""

    def __init__(
        self,
        conversation: Conversation,
        config: EpisodeConfig,
        window: int,
        on_overruled: Callable[[list[str]], None],
    ) -> None:
        """`window` is the most tokens of a request and its reply.

        `on_overruled` is given the names of the sampling parameters that a request sets in vain.
        """
        self._conversation, self._sample = conversation, conversation.sample
        prompt = conversation.prompt
        self._row = Row("a row", prompt.content, dict(prompt.columns))
        self._config, self._window, self._on_overruled = config, window, on_overruled
        self._turns = self._sampled_tokens = 0
        self._waiting = 0  # requests for which the engine is generating
        self._limit: Literal["length", "turns", "time"] | None = None  # met by the latest request
        self._fault: Exception | None = None  # the engine's, for which the agent is not to blame

    async def run(self, endpoint: Endpoint, hosted: HostedEpisode) -> bool:
        """Run the agent, and set the sample's `finish` and the agent's reward.

        Return False if it met a limit and gave no reward, whether or not it then raised. Any other
        failure is raised as an `EpisodeError`.
        """
        reward = failure = None
        async with endpoint.serving(self._complete) as key:
            arguments = {"base_url": endpoint.base_url, "api_key": key}
            agent = asyncio.create_task(hosted.run_agent(arguments))
            try:
                await self._wait_for(agent)
            finally:
                agent.cancel()
                await asyncio.gather(agent, return_exceptions=True)
        if self._fault:
            raise self._fault
        if agent.cancelled():
            self._limit = "time"
        else:
            try:
                reward = agent.result()
            except EpisodeError as error:
                failure = str(error).replace(key, PLACEHOLDER)
        has_turns = bool(self._sample.token_ids)
        if failure and not (has_turns and self._limit):
            raise EpisodeError(failure)
        if not has_turns:
            ending = "outlasted episode.timeout" if agent.cancelled() else "returned"
            raise EpisodeError(
                f"episode.agent {ending} without a reply from the model. "
                "Does its client get base_url and api_key, and are its requests refused?"
            )
        self._sample.finish = self._limit or "stop"
        if reward is not None or self._limit:
            self._sample.rewards[ENVIRONMENT] = reward or 0.0
        return reward is not None or not self._limit

    async def _wait_for(self, agent: asyncio.Task[Any]) -> None:
        """Wait until the agent ends, the engine fails, or the agent has used up its time.

        It is not charged while it waits for the model. Nor is it while generation, training or a
        reward blocks the event loop, since its request may then be waiting unseen.
        """
        counts, timeout = self._sample.counts, self._config.timeout
        while not (agent.done() or self._fault) and counts["tool_s"] < timeout:
            began, was_waiting = time.monotonic(), self._waiting
            await asyncio.wait([agent], timeout=TICK_SECONDS)
            if not (was_waiting or self._waiting):
                counts["tool_s"] += min(time.monotonic() - began, 2 * TICK_SECONDS)

    async def _complete(self, request: ChatRequest) -> dict[str, Any]:
        conversation, count = self._conversation, request.n or 1
        budget = conversation.sampling.max_tokens
        if self._turns + count > self._config.max_turns:
            self._limit = "turns"
            message = f"the episode has used up episode.max_turns ({self._config.max_turns})"
            raise ApiError(message, code="max_turns_exceeded")
        if self._sampled_tokens >= budget:
            self._limit = "length"
            message = f"the episode has used up rollout.max_tokens ({budget})"
            raise ApiError(message, code="max_tokens_exceeded")
        context = self._context(request)
        self._limit = None  # an agent may recover from a full context
        self._on_overruled(request.overruled(conversation.sampling))

        room = min(self._window - len(context.token_ids), budget - self._sampled_tokens)
        max_tokens = min(room, request.max_completion_tokens or request.max_tokens or room)
        self._turns += count  # also if the client gives up, or it could do so for ever
        self._waiting += 1
        try:
            replies = await conversation.reply(context, max_tokens, request.stop_strings, count)
        except Exception as error:
            self._fault = error
            raise ApiError("the run is stopping", 500) from None
        finally:
            self._waiting -= 1

        choices = [
            Choice(reply.message(), turn.finish == "length", len(turn.token_ids))
            for reply, turn in replies
        ]
        self._sampled_tokens += sum(choice.tokens for choice in choices)
        self._sample.counts["tool_calls"] += sum(len(reply.tool_calls) for reply, _ in replies)
        self._sample.counts["tool_errors"] += sum(
            bool(call.error) for reply, _ in replies for call in reply.tool_calls
        )
        if max_tokens == room and any(choice.is_cut_off for choice in choices):
            self._limit = "length"
        return completion(request, choices, len(context.token_ids))

    def _context(self, request: ChatRequest) -> Context:
        frame = self._conversation.model.chat.agent_frame(self._row, request.offered_tools)
        for name, value in (request.chat_template_kwargs or {}).items():
            if frame.variables.get(name) != value:
                raise ApiError(
                    f"the run decides the template's arguments; set {name!r} in data.template_args",
                    code="unsupported_parameter",
                    param="chat_template_kwargs",
                )
        try:
            messages = from_openai("messages", request.messages)
            size = len(str(frame.tools)) + sum(
                len(message["content"]) + len(str(message.get("tool_calls", "")))
                for message in messages
            )
            if size > MOST_CHARACTERS_PER_TOKEN * self._window:
                raise self._full("far more")
            context = self._conversation.context(messages, frame)
        except RollwiseError as error:
            raise ApiError(str(error), param="messages") from None
        if len(context.token_ids) >= self._window:
            raise self._full(str(len(context.token_ids)))
        return context

    def _full(self, tokens: str) -> ApiError:
        self._limit = "length"
        # Some clients go by OpenAI's wording, and not by the code.
        message = (
            f"This model's maximum context length is {self._window} tokens. However, your messages "
            f"resulted in {tokens} tokens. The limit is data.max_prompt_tokens plus "
            "rollout.max_tokens, within the model's own context."
        )
        return ApiError(message, code="context_length_exceeded", param="messages")
