"""Turning an episode's messages into token ids, through the chat template."""

import functools
import itertools
import re
from collections.abc import Collection
from typing import Any

from rollwise.data.messages import SYSTEM_ROLES, one_system_message
from rollwise.data.rendering import GREETING, PROBE_TOOL, UNIQUE_MARK, Frame, PromptRenderer
from rollwise.data.rows import Row
from rollwise.data.splice import after_turn, stand_in
from rollwise.data.templates import PROBE_ID, calling
from rollwise.data.tool_dialect import ToolDialect, exchange, one_call_each
from rollwise.errors import RollwiseError
from rollwise.records import Messages
from rollwise.utils.token_tree import common_prefix

_REPLY_ROLES = ("assistant", "tool")


class Chat(PromptRenderer):
    """Renders prompts, whole conversations, and the messages between two of the model's turns."""

    def conversation(self, messages: Messages, frame: Frame) -> list[int]:
        """Return the token ids of a whole conversation, up to where the model's next turn begins.

        The messages are as `rollwise.data.messages.from_openai` returns them.
        """
        (ids,) = self._encode([self.conversation_text(messages, frame)])
        return ids if ids[: len(self._bos)] == self._bos else self._bos + ids

    def conversation_text(self, messages: Messages, frame: Frame) -> str:
        """Return the text that `conversation` encodes."""
        # The opening is the user's own text, like a prompt. All that follows comes from outside.
        opening = list(itertools.takewhile(lambda m: m["role"] not in _REPLY_ROLES, messages))
        turns = opening + [self._defused_message(m) for m in messages[len(opening) :]]
        if any(m["role"] == "developer" for m in turns) and not self._knows_developer:
            turns = one_system_message(turns)
        if self._tool_dialect.one_call:
            turns = one_call_each(turns)
        return self._adapted_text(turns, frame)

    def following(
        self,
        history: Messages,
        messages: Messages,
        frame: Frame,
        after: int,
        eos_ids: Collection[int],
    ) -> list[int]:
        """Return the token ids between two of the model's turns, which hold the new `messages`.

        `history` ends with the earlier turn, and `after` is the last token that was sampled in it.
        Only the first and last message of the history are read, so its length costs nothing.
        The new messages are not the assistant's. Each tool result has a `tool_call_id`, and also
        a `name` if it answers a malformed call.
        """
        messages = [self._defused_message(message) for message in messages]
        if not self._frames_turns:
            texts = [m["content"] for m in self._tool_dialect.adapt(messages)]
            return self._encode(["".join(f"\n{text}" for text in texts) + "\n"])[0]
        turn = stand_in(history[-1] if history else {}, messages, self._tool_dialect, UNIQUE_MARK)
        # Some templates repeat the system message later on, or take switches from it.
        system = [m for m in history[:1] if m["role"] in SYSTEM_ROLES]
        before = [*system, *GREETING, turn]
        ended = self._after_mark(before, frame, prompts=False)
        continued = self._after_mark([*before, *messages], frame)
        closing = self._closing if "tool_calls" in turn else ended
        return after_turn(self.tokenizer, ended, continued, closing, after, eos_ids)

    def written_call(self, name: str, argument: str) -> tuple[list[int], list[int]] | None:
        """Return the ids before a turn that calls `name(a=argument)`, and the ids of that turn.

        Return None if the template writes no calls.
        """
        if not (self._frames_turns and self._tool_dialect.writes_calls):
            return None
        frame, asked = self._probe_frame(), [{"role": "user", "content": UNIQUE_MARK}]
        prompt = self._after_mark(asked, frame)
        called = [*asked, calling([(name, PROBE_ID)], argument)]
        whole = self._after_mark(called, frame, prompts=False)
        shared = common_prefix(prompt, whole)
        return whole[:shared], whole[shared:]

    def shows_results(self) -> bool:
        """Return whether the result of a call reaches the model."""
        if not self._frames_turns:
            return True
        turns = [*GREETING, *exchange(PROBE_ID, UNIQUE_MARK)]
        return UNIQUE_MARK in self._adapted_text(turns, self._probe_frame())

    @property
    def writes_python_calls(self) -> bool:
        """Whether the model calls tools as LFM2 does, going by its vocabulary."""
        return self._frames_turns and self._tool_dialect.python_calls

    def defused(self, text: str) -> str:
        """Put a zero-width space into each control token, so that a tool's result stays text."""
        text = text.encode(errors="replace").decode()
        return self._controls.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text)

    def _defused_message(self, message: dict[str, Any]) -> dict[str, Any]:
        if message["role"] == "assistant":
            return message
        keys = [key for key in ("content", "name") if isinstance(message.get(key), str)]
        return message | {key: self.defused(message[key]) for key in keys}

    def _adapted_text(self, messages: Messages, frame: Frame, prompts: bool = True) -> str:
        """Render messages in OpenAI's layout. `prompts` says whether the next turn is opened."""
        where = "a conversation"
        if not self._knows_developer:
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        has_later_system = any(message["role"] in SYSTEM_ROLES for message in messages[1:])
        if has_later_system and self._tool_dialect.drops_later_system:
            raise RollwiseError(
                f"{where}: the model's chat template drops a system message that is not the first "
                "message. Move its text into a user message"
            )
        turns = self._messages(Row(where, self._tool_dialect.adapt(messages), {}), frame)
        assert not isinstance(turns, str)
        text = self._apply(where, turns, frame.arguments, prompts)
        return text.encode(errors="replace").decode()  # JSON can carry half a surrogate pair

    def _after_mark(self, messages: Messages, frame: Frame, prompts: bool = True) -> list[int]:
        """Return the ids of what the template writes after the last mark in the messages."""
        _, found, text = self._adapted_text(messages, frame, prompts).rpartition(UNIQUE_MARK)
        if not found:
            raise RollwiseError("the chat template drops the model's earlier turns")
        return self._encode([text])[0]

    @functools.cached_property
    def _closing(self) -> list[int]:
        """The ids that the template writes after the content of the model's last turn."""
        turns = [*GREETING, {"role": "assistant", "content": UNIQUE_MARK}]
        return self._after_mark(turns, self._probe_frame(), prompts=False)

    def _probe_frame(self) -> Frame:
        variables = self._config.template_args | {"continue_final_message": False}
        return Frame(None, None, self._tools or [PROBE_TOOL], variables)

    @functools.cached_property
    def _tool_dialect(self) -> ToolDialect:
        def render(messages: Messages) -> str:
            try:
                return self._apply("", messages, self._probe_frame().arguments, prompts=False)
            except RollwiseError:
                return ""

        return ToolDialect.of(self.tokenizer, render, self._knows_tools)

    @functools.cached_property
    def _template(self) -> str:
        return str(self._config.template_args.get("chat_template") or self.tokenizer.chat_template)

    @functools.cached_property
    def _knows_developer(self) -> bool:
        """Whether the template names the developer role, which is how vLLM tells."""
        return bool(re.search("""["']developer["']""", self._template))

    @functools.cached_property
    def _controls(self) -> re.Pattern[str]:
        added = (token.content for token in self.tokenizer.added_tokens_decoder.values())
        used = [text for text in added if text in self._template and len(text.strip()) > 1]
        return re.compile("|".join(map(re.escape, [*self._markers, *used, "</tool_response>"])))
