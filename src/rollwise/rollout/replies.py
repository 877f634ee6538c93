"""Reading a model's turn: its reasoning, its answer and its tool calls."""

import dataclasses
import hashlib
import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from rollwise.data.chat import Chat
from rollwise.rollout.tool_calls import Call, find_calls
from rollwise.utils.reasoning import ResponseDecoder, split, trailing_tag

TAIL_TOKENS = 64  # enough for any opening tag and the space after it, even at a byte a token


@dataclass(frozen=True)
class Reply:
    """One turn of the model, taken apart."""

    text: str  # the whole turn with its reasoning and calls, for `Sample.set_text` and rewards
    content: str  # the answer, without the reasoning and the calls that could be read
    reasoning: str = ""
    tool_calls: tuple[Call, ...] = ()  # a malformed call is here too, with its `error`

    def message(self) -> dict[str, Any]:
        """Return the turn as OpenAI's API would. A malformed call stays in the content."""
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {
                    "name": call.name,
                    "arguments": json.dumps(call.arguments, ensure_ascii=False),
                },
            }
            for call in self.tool_calls
            if not call.error
        ]
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if calls:
            message |= {"content": self.content or None, "tool_calls": calls}
        return message


class ReplyParser:
    """Reads turns in the model's own format. `parser` is the setting `episode.parser`."""

    def __init__(self, chat: Chat, eos_ids: Collection[int], parser: Any = None) -> None:
        self._chat, self._eos_ids = chat, eos_ids
        self._decoder = ResponseDecoder(chat.tokenizer)

    def check(self) -> None:
        """Refuse a model whose calls cannot be read, or that would never see a tool's result.

        Call this at start-up, if the run has tools or an agent.
        """
        result = {"role": "tool", "name": "f", "content": "x"}
        self._chat.observation([result], -1, self._eos_ids)

    def opened(self, context: Sequence[int]) -> str:
        """Return the reasoning tag that the token ids before a turn leave open, if any."""
        return trailing_tag(self._decoder.decode(context[-TAIL_TOKENS:]))

    def parse(
        self,
        token_ids: Sequence[int],
        tools: Sequence[dict[str, Any]] = (),
        opened: str = "",
        *,
        stop: Sequence[str] = (),
        seed: int = 0,
    ) -> Reply:
        """Read the sampled ids of one turn. Without `tools` (OpenAI's schemas) nothing is a call.

        The content ends before the first of the `stop` strings. The calls' ids are made from
        `seed`, so each turn of an episode needs its own.
        """
        # An EOS id need not be one of the tokenizer's special tokens.
        ids = token_ids[:-1] if token_ids and token_ids[-1] in self._eos_ids else token_ids
        text = said = self._decoder.decode(ids)
        for string in stop:
            said = said.partition(string)[0]
        reasoning, content = split(said, opened)
        calls = [
            dataclasses.replace(
                call,
                id="call_" + hashlib.sha256(f"{seed} {place}".encode()).hexdigest()[:24],
                error="" if call.name else "a call is a JSON object with a name and arguments",
            )
            for place, call in enumerate(find_calls(content) if tools else [])
        ]
        if calls and not any(call.error for call in calls):
            content = content[: max(content.find("<tool_call>"), 0)].strip()
        return Reply(text, content, reasoning, tuple(calls))
