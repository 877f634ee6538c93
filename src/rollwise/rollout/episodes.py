"""Sampling a group: single responses, or episodes with tools, an environment or an agent."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from rollwise.config import Config
from rollwise.data.chat import Chat
from rollwise.data.rows import Row
from rollwise.engines import Engine
from rollwise.errors import EpisodeError, RollwiseError
from rollwise.records import ENVIRONMENT, Group, Messages, Prompt, Sample, SamplingParams
from rollwise.rollout.conversation import ChatModel, Conversation, as_history, opened_by
from rollwise.rollout.endpoint.agent import AgentEpisode
from rollwise.rollout.endpoint.server import Endpoint
from rollwise.rollout.host import Host, HostedEpisode
from rollwise.rollout.replies import Reply, ReplyParser
from rollwise.rollout.tool_calls import Call
from rollwise.utils.log import log
from rollwise.utils.tasks import gather

if TYPE_CHECKING:
    from rollwise.model.loading import ModelFiles


class EpisodeRunner:
    """Fills in a group's samples. Each episode advances at its own pace."""

    def __init__(
        self,
        config: Config,
        host: Host,
        endpoint: Endpoint | None,
        chat: Chat,
        files: "ModelFiles",
        longest_prompt: int,
    ) -> None:
        """The engine is sized for `longest_prompt` plus `rollout.max_tokens`."""
        self._config, self._host, self._endpoint, self._chat = config, host, endpoint, chat
        self._window = longest_prompt + config.rollout.max_tokens
        self._has_noted_sampling = False
        episode = config.episode
        self._has_template = bool(files.tokenizer.chat_template and config.data.chat)
        if (episode.agent or not episode.keep_reasoning) and not self._has_template:
            setting = "episode.agent" if episode.agent else "episode.keep_reasoning = false"
            raise RollwiseError(f"{setting} needs a model with a chat template, and data.chat on")
        parser = ReplyParser(chat, files.eos_ids, episode.parser)
        self._model = ChatModel(
            chat, parser, files.eos_ids, files.known_ids, episode.keep_reasoning
        )
        # A template that refuses such turns should say so now.
        if host.has_tools or episode.agent:
            parser.check()
        if host.has_step:
            question = [{"role": "user", "content": "x"}]
            history = [*question, {"role": "assistant", "content": "x"}]
            frame = chat.frame(Row("a later turn", question, {}))
            chat.following(history, question, frame, -1, files.eos_ids)

    async def run(self, engine: Engine, group: Group, sampling: SamplingParams) -> None:
        """Sample until all the group's responses or episodes have ended."""
        if not self._config.episode.is_on:
            await self._respond_once(engine, group, sampling)
            return
        samples, seed = group.samples, group.samples[0].seed % 2**31
        unfinished: list[Sample] = []  # cut off before the user's code had its last word

        async def play(sample: Sample, hosted: HostedEpisode) -> None:
            if not sample.failure:
                conversation = Conversation(self._model, engine, group.prompt, sample, sampling)
                front = self._run_agent if self._endpoint else self._take_turns
                with _contained(sample):
                    if not await front(conversation, group.prompt, hosted):
                        unfinished.append(sample)
            await hosted.close()

        async with self._host.open(group.prompt, len(samples), seed) as episodes:
            if self._endpoint:  # the agent decides what the model sees
                group.prompt = dataclasses.replace(group.prompt, text="")
            else:
                await self._reset(group, episodes)
            await gather(map(play, samples, episodes))
        _charge_unfinished(samples, unfinished)

    async def _respond_once(self, engine: Engine, group: Group, sampling: SamplingParams) -> None:
        await engine.generate(group.prompt.token_ids, group.samples, sampling)
        opened = opened_by(group.prompt, self._model.parser)
        for sample in group.samples:
            sample.set_text(self._model.parser.parse(sample.token_ids, (), opened).text, opened)

    async def _run_agent(
        self, conversation: Conversation, prompt: Prompt, hosted: HostedEpisode
    ) -> bool:
        """Run the agent, and return whether it got to its end or gave a reward."""
        assert self._endpoint
        sample, limits = conversation.sample, self._config.episode
        agent = AgentEpisode(
            conversation, self._chat, prompt, limits, self._window, self._note_sampling
        )
        reward = await agent.run(self._endpoint, hosted)
        is_finished = reward is not None or sample.finish == "stop"
        if reward is not None or not is_finished:
            sample.rewards[ENVIRONMENT] = reward or 0.0
        return is_finished

    def _note_sampling(self, overruled: list[str]) -> None:
        if overruled and not self._has_noted_sampling:
            self._has_noted_sampling = True
            log.info(
                f"The agent sets {', '.join(overruled)}, which has no effect: replies are sampled "
                "as the run's rollout and eval settings say."
            )

    async def _take_turns(
        self, conversation: Conversation, prompt: Prompt, hosted: HostedEpisode
    ) -> bool:
        """Let the tools and the environment answer the model. Return whether they finished."""
        sample = conversation.sample
        try:
            is_finished = await self._until_done_or_limit(conversation, prompt, hosted)
        except TimeoutError:
            sample.finish, is_finished = "time", False
        finally:
            sample.counts["tool_s"] = hosted.seconds
        if self._config.episode.environment:
            rewards = list(sample.turn_rewards)
            try:
                if (whole := await hosted.get_reward()) is not None:
                    rewards.append(whole)
            except EpisodeError:
                if sample.finish != "time":  # which may have cost the episode its process
                    raise
            if rewards or self._host.has_step or not is_finished:
                sample.rewards[ENVIRONMENT] = float(sum(rewards))
        return is_finished

    async def _until_done_or_limit(
        self, conversation: Conversation, prompt: Prompt, hosted: HostedEpisode
    ) -> bool:
        sample, max_turns = conversation.sample, self._config.episode.max_turns
        if not self._model.keep_reasoning:
            self._require_messages(prompt, "episode.keep_reasoning = false")
        row = Row("a row", prompt.content, dict(prompt.columns))
        context = conversation.opening(self._chat.frame(row, hosted.tools))
        room = max_tokens = conversation.sampling.max_tokens
        while True:
            ((reply, _),) = await conversation.reply(context, room)
            is_cut_off, is_last = sample.finish == "length", sample.counts["turns"] == max_turns
            if reply.tool_calls and (is_cut_off or is_last):  # nobody would read the results
                sample.finish = "length" if is_cut_off else "turns"
                return False
            answers = await self._answer(reply, sample, hosted)
            if not answers:
                return self._host.has_step or not is_cut_off
            if is_cut_off or is_last:
                sample.finish = "length" if is_cut_off else "turns"
                return not is_cut_off  # many environments are meant to last for max_turns
            if any(answer["role"] == "assistant" for answer in answers):
                self._require_messages(prompt, "an observation with an assistant's message")
            messages = [*context.messages, as_history(reply), *answers]
            context = conversation.context(messages, context.frame)
            room = max_tokens - (len(context.token_ids) - len(prompt.token_ids))
            if room < 1:
                sample.finish = "length"
                return False

    async def _answer(self, reply: Reply, sample: Sample, hosted: HostedEpisode) -> Messages:
        """Return the messages that answer a turn. There are none if the episode is done."""
        if reply.tool_calls:
            return [await _call(call, sample, hosted) for call in reply.tool_calls]
        if not self._host.has_step:
            return []
        step = await hosted.step(reply.content)
        sample.turn_rewards.append(step.reward)
        return step.messages

    def _require_messages(self, prompt: Prompt, cause: str) -> None:
        """Refuse a prompt that cannot be rendered again as the start of a longer conversation."""
        is_finished_text = not self._has_template or self._chat.is_templated(prompt.content)
        if is_finished_text or prompt.messages[-1]["role"] == "assistant":
            raise RollwiseError(
                f"{cause} renders the prompt again, so the prompt must go through the chat "
                "template, and cannot end with a message for the model to continue"
            )

    async def _reset(self, group: Group, episodes: Sequence[HostedEpisode]) -> None:
        """Start the episodes, and add the environment's first observation to the prompt."""
        seen: list[str | Messages | None] = []

        async def reset(sample: Sample, hosted: HostedEpisode) -> None:
            with _contained(sample):
                seen.append(await hosted.reset())

        await gather(map(reset, group.samples, episodes))
        if any(observation != seen[0] for observation in seen):
            raise RollwiseError(
                "an environment's reset must give the same observation for the same row and seed, "
                "since a group's samples are compared with each other"
            )
        if seen and seen[0]:
            group.prompt = self._with_observation(group.prompt, seen[0])

    def _with_observation(self, prompt: Prompt, observation: str | Messages) -> Prompt:
        content: str | Messages
        if isinstance(observation, str):
            content = text = f"{prompt.question}\n\n{self._chat.defused(observation)}"
            if not isinstance(prompt.content, str):
                content = [*prompt.content[:-1], prompt.content[-1] | {"content": text}]
        else:
            added = [m | {"content": self._chat.defused(m["content"])} for m in observation]
            content = prompt.messages + added
        (seen,) = self._chat.render([Row("a first observation", content, dict(prompt.columns))])
        if len(seen.token_ids) > (limit := self._config.data.max_prompt_tokens):
            raise RollwiseError(
                f"with its first observation a prompt has {len(seen.token_ids)} tokens, which is "
                f"more than data.max_prompt_tokens ({limit})"
            )
        return seen


def check_episodes(samples: Sequence[Sample]) -> None:
    """Warn if some episodes have failed, and raise the first failure if all have."""
    if failures := [sample.failure for sample in samples if sample.finish == "error"]:
        message = f"{len(failures)} of {len(samples)} episodes failed"
        if len(failures) == len(samples):
            raise RollwiseError(f"{message}. The first time, {failures[0]}")
        log.warning(f"{message}, and are not trained on. The first time, {failures[0]}")


@contextlib.contextmanager
def _contained(sample: Sample) -> Iterator[None]:
    """Leave an episode whose code fails out of training. Nobody knows what it was worth."""
    try:
        yield
    except EpisodeError as error:
        sample.finish, sample.failure = "error", str(error)
        sample.graded = sample.ignored = True


async def _call(call: Call, sample: Sample, hosted: HostedEpisode) -> dict[str, str]:
    """Run a tool call, and return the message with its result."""
    sample.counts["tool_calls"] += 1
    content, is_error = f"error: {call.error}", True
    if call.name and not call.error:
        result = await hosted.call(call.name, call.arguments)
        content, is_error = result.content, result.is_error
    sample.counts["tool_errors"] += is_error
    return {"role": "tool", "name": call.name or "", "tool_call_id": call.id, "content": content}


def _charge_unfinished(samples: Sequence[Sample], unfinished: Sequence[Sample]) -> None:
    """Keep being cut off from beating an answer, where rewards can be negative.

    An unfinished episode keeps what it has won, and loses as much as the worst in its group.
    """
    lowest = min([0.0, *(sample.rewards.get(ENVIRONMENT) or 0.0 for sample in samples)])
    for sample in unfinished:
        if (earned := sample.rewards.get(ENVIRONMENT)) is not None:
            sample.rewards[ENVIRONMENT] = max(earned, 0.0) + lowest
