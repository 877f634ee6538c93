"""One episode in which tools or an environment answer the model's turns."""

from rollwise.config import EpisodeConfig
from rollwise.data.rows import Row
from rollwise.errors import EpisodeError, RollwiseError
from rollwise.records import ENVIRONMENT, Messages
from rollwise.rollout.conversation import Conversation, as_history
from rollwise.rollout.host import HostedEpisode
from rollwise.rollout.replies import Reply
from rollwise.rollout.tool_calls import Call


class BuiltInEpisode:
    """Gives a turn's calls to the tools, and any other turn to the environment's `step`."""

    def __init__(
        self,
        conversation: Conversation,
        hosted: HostedEpisode,
        config: EpisodeConfig,
        has_step: bool,
    ) -> None:
        self._conversation, self._sample = conversation, conversation.sample
        self._hosted, self._config, self._has_step = hosted, config, has_step

    async def run(self) -> bool:
        """Play the episode, and set the sample's `finish` and the environment's reward.

        Return False if a limit ended it before the environment had answered its last turn, or
        before the model had finished that turn.
        """
        sample = self._sample
        try:
            is_finished = await self._take_turns()
        finally:
            sample.counts["tool_s"] = self._hosted.seconds
        if self._config.environment:
            rewards = list(sample.turn_rewards)
            try:
                if (whole := await self._hosted.get_reward()) is not None:
                    rewards.append(whole)
            except EpisodeError:
                if sample.finish != "time":  # which may have cost the episode its process
                    raise
            if rewards or not is_finished:
                sample.rewards[ENVIRONMENT] = float(sum(rewards))
        return is_finished

    async def _take_turns(self) -> bool:
        conversation, sample, prompt = self._conversation, self._sample, self._conversation.prompt
        if not self._config.keep_reasoning:
            self._require_messages("episode.keep_reasoning = false")
        row = Row("a row", prompt.content, dict(prompt.columns))
        context = conversation.opening(conversation.model.chat.frame(row, self._hosted.tools))
        room = max_tokens = conversation.sampling.max_tokens
        while room > 0:
            ((reply, _),) = await conversation.reply(context, room)
            is_cut_off = sample.finish == "length"
            is_last = is_cut_off or sample.counts["turns"] == self._config.max_turns
            if reply.tool_calls and is_last:  # nobody would read the results
                sample.finish = "length" if is_cut_off else "turns"
                return False
            try:
                answers = await self._answer(reply)
            except TimeoutError:
                sample.finish = "time"
                return False
            if not answers:
                return self._has_step or not is_cut_off
            if is_last:
                sample.finish = "length" if is_cut_off else "turns"
                return not is_cut_off  # many environments are meant to last for max_turns
            if any(answer["role"] == "assistant" for answer in answers):
                self._require_messages("an observation with an assistant's message")
            messages = [*context.messages, as_history(reply), *answers]
            context = conversation.context(messages, context.frame)
            room = max_tokens - (len(context.token_ids) - len(prompt.token_ids))
        sample.finish = "length"
        return False

    async def _answer(self, reply: Reply) -> Messages:
        """Return the messages that answer a turn. There are none if the episode is done."""
        if reply.tool_calls:
            return [await self._call(call) for call in reply.tool_calls]
        if not self._has_step:
            return []
        step = await self._hosted.step(reply.content)
        self._sample.turn_rewards.append(step.reward)
        return step.messages

    async def _call(self, call: Call) -> dict[str, str]:
        """Run a tool call, and return the message with its result."""
        self._sample.counts["tool_calls"] += 1
        name, content, is_error = call.name or "", f"error: {call.error}", True
        if not call.error:
            result = await self._hosted.call(name, call.arguments)
            content, is_error = result.content, result.is_error
        self._sample.counts["tool_errors"] += is_error
        return {"role": "tool", "name": name, "tool_call_id": call.id, "content": content}

    def _require_messages(self, cause: str) -> None:
        """Refuse a prompt that cannot be rendered again as the start of a longer conversation."""
        model, prompt = self._conversation.model, self._conversation.prompt
        is_finished_text = not model.has_template or model.chat.is_templated(prompt.content)
        if is_finished_text or prompt.messages[-1]["role"] == "assistant":
            raise RollwiseError(
                f"{cause} renders the prompt again, so the prompt must go through the chat "
                "template, and cannot end with a message for the model to continue"
            )
