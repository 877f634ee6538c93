"""One episode's turns: messages go in, replies come out, and its `Sample` records the tree.

Messages that go on from one of the model's replies get the token ids that were really sampled,
plus the template's ids for what is new. Any others are rendered afresh, and fork from the longest
prefix of ids that the episode already has.
"""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rollwise.data.chat import Chat, Frame
from rollwise.data.messages import REASONING_KEYS, from_openai, reasoning_of
from rollwise.engines import Engine
from rollwise.records import Messages, Prompt, Sample, SamplingParams
from rollwise.rollout.replies import Reply, ReplyParser
from rollwise.utils.reasoning import unclosed_tag

_MARK = "ROLLWISE-REASONING-{}."
_MARKS = re.compile(r"ROLLWISE-REASONING-(\d{1,9})\.")


@dataclass(frozen=True)
class ChatModel:
    """How the model's conversations are written and read. All episodes share it."""

    chat: Chat
    parser: ReplyParser
    eos_ids: Collection[int]
    known_ids: int  # a tokenizer can have more ids than its model
    keep_reasoning: bool
    has_template: bool = True  # if not, turns are only lines of text


@dataclass(frozen=True)
class Context:
    """Messages, with the token ids that the model reads for them."""

    messages: Messages
    frame: Frame
    token_ids: list[int]
    opened: str  # the reasoning tag that these leave open, if any
    key: bytes  # equal for contexts that the model would be served alike


class Conversation:
    """Turns messages into contexts, samples replies, and records both in the episode's sample.

    Calls of `reply` may overlap. One that is cancelled leaves nothing in the sample.
    """

    def __init__(
        self,
        model: ChatModel,
        engine: Engine,
        prompt: Prompt,
        sample: Sample,
        sampling: SamplingParams,
    ) -> None:
        self.model, self._engine, self.prompt = model, engine, prompt
        self.sample, self.sampling = sample, sampling
        sample.sampling = sampling
        # By the key of a context and its reply: the index of the reply's last token in the tree.
        self._endings: dict[bytes, int] = {}
        self._times_asked: Counter[bytes] = Counter()
        self._transcript = _Transcript(sample.messages, prompt.messages)

    def opening(self, frame: Frame) -> Context:
        """Return the row's prompt as a context, with the ids that the whole group shares."""
        messages, opened = self.prompt.messages, opened_by(self.prompt, self.model.parser)
        key = self._keys(messages, frame)[-1]
        return Context(messages, frame, self.prompt.token_ids, opened, key)

    def context(self, messages: Messages, frame: Frame) -> Context:
        """Return the context of messages that are as `from_openai` returns them."""
        model, keys = self.model, self._keys(messages, frame)
        replies = [place for place, m in enumerate(messages) if m["role"] == "assistant"]
        known = replies[-1] + 1 if replies else 0
        if 0 < known < len(messages) and keys[known] in self._endings:
            ids = self.sample.path(self.prompt.token_ids, self._endings[keys[known]])
            history, new = messages[:known], messages[known:]
            added = model.chat.following(history, new, frame, ids[-1], model.eos_ids)
        else:
            ids, added = [], model.chat.conversation(messages, frame)
        ids += [min(token, model.known_ids - 1) for token in added]
        return Context(messages, frame, ids, model.parser.opened(ids), keys[-1])

    async def reply(
        self, context: Context, max_tokens: int, stop: Sequence[str] = (), count: int = 1
    ) -> list[tuple[Reply, Sample]]:
        """Sample and record `count` replies. Each is returned with the tokens of its turn.

        The `stop` strings are in addition to the run's. A reply omits them, and its ids keep them.
        """
        # The seed does not depend on the order in which different requests arrive.
        self._times_asked[context.key] += 1
        digest = _digest(context.key, [self.sample.seed, self._times_asked[context.key]])
        first_seed = int.from_bytes(digest[:8]) >> 2
        turns = [Sample(first_seed + number) for number in range(count)]
        sampling = replace(self.sampling, max_tokens=max_tokens, stop=(*self.sampling.stop, *stop))
        await self._engine.generate(context.token_ids, turns, sampling)
        return [(self._record(context, turn, stop), turn) for turn in turns]

    def _record(self, context: Context, turn: Sample, stop: Sequence[str]) -> Reply:
        sample, prompt_ids = self.sample, self.prompt.token_ids
        reply = self.model.parser.parse(
            turn.token_ids, context.frame.tools, context.opened, stop=stop, seed=turn.seed
        )
        sample.add_turn(prompt_ids, context.token_ids, turn)
        sample.set_text(reply.text, context.opened)
        sample.counts["turns"] += 1

        message = as_history(reply)
        # Some agents put the stop string back, as smolagents does.
        with_stop = (message["content"] + string for string in stop if string in reply.text)
        echoes = [message, *(message | {"content": content} for content in with_stop)]
        for echo in echoes:
            reasoning = "" if self.model.keep_reasoning else reply.reasoning
            key = _digest(context.key, _essence(echo, reasoning))
            self._endings[key] = len(prompt_ids) + len(sample.token_ids) - 1
        self._transcript.add(context.messages, reply, echoes)
        return reply

    def _keys(self, messages: Messages, frame: Frame) -> list[bytes]:
        """Return a key for each prefix of the messages, beginning with the empty one.

        Reasoning counts only where the template shows it. A reply is filed with its reasoning, so
        once the client or the template drops that, the ids that hold it are no longer found.
        """
        shown = set() if self.model.keep_reasoning else self._reasoning_shown(messages, frame)
        essences = (
            _essence(message, reasoning_of(message) if place in shown else "")
            for place, message in enumerate(messages)
        )
        return _chain(_digest(b"", frame.tools), essences)

    def _reasoning_shown(self, messages: Messages, frame: Frame) -> set[int]:
        """Return the places of the messages whose reasoning the template writes out."""
        if not any(map(reasoning_of, messages)):
            return set()
        marked = [
            message | {name: _MARK.format(place) for name in REASONING_KEYS if message.get(name)}
            for place, message in enumerate(messages)
        ]
        return set(map(int, _MARKS.findall(self.model.chat.conversation_text(marked, frame))))


class _Transcript:
    """Lists an episode's messages for rewards and people. A history is not listed again."""

    def __init__(self, listed: Messages, prompt: Messages) -> None:
        self._listed = listed
        keys = _chain(b"", map(_essence, prompt))
        self._known = set(keys)  # of the histories that are listed, or are part of the prompt
        self._latest = {keys[-1]}  # those of the history that the list ends with

    def add(self, messages: Messages, reply: Reply, echoes: Messages) -> None:
        """List the messages that are new, and the reply, which may come back as any of `echoes`."""
        keys = _chain(b"", map(_essence, messages))
        known = max(place for place, key in enumerate(keys) if key in self._known)
        turn: dict[str, Any] = {"role": "assistant", "content": reply.text}
        if calls := echoes[0].get("tool_calls"):
            turn["tool_calls"] = calls
        first, *others = [*messages[known:], turn]
        if self._listed and keys[known] not in self._latest:
            first = first | {"new_branch": True}
        self._listed += [first, *others]
        self._latest = {_digest(keys[-1], _essence(echo)) for echo in echoes}
        self._known.update(keys, self._latest)


def as_history(reply: Reply) -> dict[str, Any]:
    """Return a reply as the message that stands for it in later contexts."""
    return from_openai("a reply", [reply.message()])[0]


def opened_by(prompt: Prompt, parser: ReplyParser) -> str:
    """Return the reasoning tag that a row's prompt leaves open, if any."""
    tag, last = parser.opened(prompt.token_ids), prompt.messages[-1]
    if last["role"] == "assistant":  # the model continues it
        return tag or unclosed_tag(last["content"])
    return tag


def _essence(message: dict[str, Any], reasoning: str = "") -> list[Any]:
    """Return what a message says, without what clients add, drop or write in their own way."""
    if message["role"] != "assistant":
        return [message["role"], message.get("name"), message["content"]]
    functions = [call.get("function", call) for call in message.get("tool_calls", ())]
    calls = [[function.get("name"), function.get("arguments")] for function in functions]
    return ["assistant", reasoning.strip(), message["content"].strip(), calls]


def _chain(first: bytes, values: Iterable[Any]) -> list[bytes]:
    keys = [first]
    for value in values:
        keys.append(_digest(keys[-1], value))
    return keys


def _digest(before: bytes, value: Any) -> bytes:
    return hashlib.sha256(before + json.dumps(value, sort_keys=True, default=str).encode()).digest()
