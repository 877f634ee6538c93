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
from rollwise.rollout.conversation import ChatModel, Conversation, opened_by
from rollwise.rollout.endpoint.agent import AgentEpisode
from rollwise.rollout.endpoint.server import Endpoint
from rollwise.rollout.host import Host, HostedEpisode
from rollwise.rollout.replies import ReplyParser
from rollwise.rollout.turns import BuiltInEpisode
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
        has_template = bool(files.tokenizer.chat_template and config.data.chat)
        if (episode.agent or not episode.keep_reasoning) and not has_template:
            setting = "episode.agent" if episode.agent else "episode.keep_reasoning = false"
            raise RollwiseError(f"{setting} needs a model with a chat template, and data.chat on")
        parser = ReplyParser(chat, files.eos_ids, episode.parser)
        self._model = ChatModel(
            chat, parser, files.eos_ids, files.known_ids, episode.keep_reasoning, has_template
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
                with _contained(sample):
                    if not await self._play(conversation, hosted):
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

    async def _play(self, conversation: Conversation, hosted: HostedEpisode) -> bool:
        """Run one episode, and return whether the user's code had its last word on it."""
        config = self._config.episode
        if not self._endpoint:
            return await BuiltInEpisode(conversation, hosted, config, self._host.has_step).run()
        agent = AgentEpisode(conversation, config, self._window, self._note_sampling)
        return await agent.run(self._endpoint, hosted)

    def _note_sampling(self, overruled: list[str]) -> None:
        if overruled and not self._has_noted_sampling:
            self._has_noted_sampling = True
            log.info(
                f"The agent sets {', '.join(overruled)}, which has no effect: replies are sampled "
                "as the run's rollout and eval settings say."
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


def _charge_unfinished(samples: Sequence[Sample], unfinished: Sequence[Sample]) -> None:
    """Keep being cut off from beating an answer, where rewards can be negative.

    An unfinished episode keeps what it has won, and loses as much as the worst in its group.
    """
    lowest = min([0.0, *(sample.rewards.get(ENVIRONMENT) or 0.0 for sample in samples)])
    for sample in unfinished:
        if (earned := sample.rewards.get(ENVIRONMENT)) is not None:
            sample.rewards[ENVIRONMENT] = max(earned, 0.0) + lowest
