"""Turning prompts and observations into token ids, through the chat template."""

import functools
import itertools
import re
import uuid
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2

from rollwise.config import DataConfig
from rollwise.data.messages import SYSTEM_ROLES, one_system_message
from rollwise.data.rows import Row
from rollwise.data.shown import ShownColumns, own_system
from rollwise.data.splice import after_turn, shared_length, stand_in
from rollwise.data.templates import PROBE_ID, Dialect, calling
from rollwise.data.tool_dialect import ToolDialect, exchange, one_call_each, tool_instructions
from rollwise.errors import RollwiseError
from rollwise.records import Messages, Prompt

CHARACTERS_PER_TOKEN = 16  # far more than text has on average
_MARK = f"ROLLWISE-{uuid.uuid4().hex}"  # which no message can hold
_REPLY_ROLES = ("assistant", "tool")
_GREETING = [{"role": "user", "content": "Hello"}]
_TOOL = {
    "type": "function",
    "function": {
        "name": "f",
        "description": "Do nothing.",
        "parameters": {"type": "object", "properties": {}, "required": []},
    },
}


@dataclass(frozen=True)
class Frame:
    """What a conversation is rendered with, besides its messages."""

    system: str | None  # the row's own system message
    default_system: str | None  # the run's, for a conversation that has none
    tools: list[dict[str, Any]]  # OpenAI's schemas
    variables: dict[str, Any]  # the template's other arguments

    @property
    def arguments(self) -> dict[str, Any]:
        """All the keyword arguments of the chat template."""
        return self.variables | {"tools": self.tools} if self.tools else self.variables


class Chat:
    """A tokenizer with its chat template, the run's system message and an episode's `tools`."""

    def __init__(
        self,
        tokenizer: Any,
        config: DataConfig,
        tools: Sequence[dict[str, Any]] = (),
        use_template: bool = True,
    ) -> None:
        self.tokenizer = tokenizer
        self._config = config
        self._tools = list(tools)
        self._has_template = use_template and bool(tokenizer.chat_template)
        self._frames_turns = self._has_template and config.chat
        self._template = str(config.template_args.get("chat_template") or tokenizer.chat_template)
        as_given = config.legacy_prompts or "chat_template" in config.template_args
        self._dialect = Dialect() if as_given else Dialect.of(tokenizer)
        # Templates may or may not write the BOS token, so it is added here, and only if missing.
        bos = tokenizer.bos_token_id
        self._bos = [bos] if bos is not None and tokenizer("a").input_ids[:1] == [bos] else []
        added = tokenizer.added_tokens_decoder.values()
        self._markers = tuple(token.content for token in added if token.special)

    def prompts(self, rows: Sequence[Row]) -> list[list[int]]:
        """Return the token ids of each row's prompt."""
        return [prompt.token_ids for prompt in self.render(rows)]

    def render(self, rows: Sequence[Row]) -> list[Prompt]:
        """Return each row's prompt, with the text and the token ids that the model is given."""
        texts = [self._render(row) for row in rows]
        prompts = []
        for row, text, ids in zip(rows, texts, self._encode(texts), strict=True):
            if not ids:
                raise RollwiseError(f"{row.where}: the prompt has no tokens")
            if self._bos and ids[:1] != self._bos:
                text, ids = self.tokenizer.bos_token + text, self._bos + ids
            prompts.append(Prompt(row.content, ids, row.columns, text))
        return prompts

    def is_templated(self, content: str | Messages) -> bool:
        """Return whether a prompt is text that opens with a special token, as a template's does."""
        return isinstance(content, str) and content.startswith(self._markers)

    def is_far_over(self, row: Row, limit: int) -> bool:
        """Return whether a prompt's opening alone is well over `limit` tokens.

        Encoding all of a huge prompt, only to drop it, would take gigabytes.
        """
        text, size = self._render(row), CHARACTERS_PER_TOKEN * max(limit, 1024)
        while size < len(text):
            # Twice the limit, since a cut word may have more tokens than the whole one.
            if len(self._encode([text[:size]])[0]) > 2 * max(limit, 1024):
                return True
            size *= 2
        return False

    def check_nothing_dropped(self, row: Row) -> None:
        """Refuse a row if the template would skip one of its messages, as some do to a role."""
        if self._config.legacy_prompts:
            return
        frame = self.frame(row)
        messages = self._messages(row, frame)
        if isinstance(messages, str):
            return
        marks = [f"{_MARK}-{place}." for place in range(len(messages))]
        marked = [m | {"content": mark} for m, mark in zip(messages, marks, strict=True)]
        # Templates rewrite the assistant's earlier turns by design, so those stay as they are.
        for place, message in enumerate(messages):
            if message["role"] == "assistant" or not message["content"]:
                marked[place], marks[place] = message, ""
        text = self._apply(row.where, marked, frame.arguments)
        for message, mark in zip(messages, marks, strict=True):
            if mark not in text:
                raise RollwiseError(
                    f"{row.where}: the model's chat template drops this prompt's "
                    f"{message['role']} message. Move its text into a user message"
                )

    def frame(self, row: Row, tools: Sequence[dict[str, Any]] | None = None) -> Frame:
        """Return what a row's prompt is rendered with. `tools` replace the row's and the run's."""
        shown = ShownColumns(row.where, row.columns, self._config)
        system, listed, variables = shown.frame()
        has_others = self._tools or self._config.template_args.get("tools")
        if tools is None and listed and has_others and self._config.shown_columns is None:
            raise shown.ambiguity("tools", "and the run's settings both give tools")
        offered = (listed or self._tools) if tools is None else list(tools)
        return Frame(system, self._config.system, offered, self._config.template_args | variables)

    def agent_frame(self, row: Row, tools: Sequence[dict[str, Any]]) -> Frame:
        """Return the frame of an agent's request, which brings its own system message and tools."""
        variables = self.frame(row, tools).variables
        return Frame(None, None, list(tools), variables)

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
        turn = stand_in(history[-1] if history else {}, messages, self._tool_dialect, _MARK)
        # Some templates repeat the system message later on, or take switches from it.
        system = [m for m in history[:1] if m["role"] in SYSTEM_ROLES]
        before = [*system, *_GREETING, turn]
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
        frame, asked = self._probe_frame(), [{"role": "user", "content": _MARK}]
        prompt = self._after_mark(asked, frame)
        called = [*asked, calling([(name, PROBE_ID)], argument)]
        whole = self._after_mark(called, frame, prompts=False)
        shared = shared_length(prompt, whole)
        return whole[:shared], whole[shared:]

    def shows_results(self) -> bool:
        """Return whether the result of a call reaches the model."""
        if not self._frames_turns:
            return True
        turns = [*_GREETING, *exchange(PROBE_ID, _MARK)]
        return _MARK in self._adapted_text(turns, self._probe_frame())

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
        _, found, text = self._adapted_text(messages, frame, prompts).rpartition(_MARK)
        if not found:
            raise RollwiseError("the chat template drops the model's earlier turns")
        return self._encode([text])[0]

    @functools.cached_property
    def _closing(self) -> list[int]:
        """The ids that the template writes after the content of the model's last turn."""
        turns = [*_GREETING, {"role": "assistant", "content": _MARK}]
        return self._after_mark(turns, self._probe_frame(), prompts=False)

    def _probe_frame(self) -> Frame:
        variables = self._config.template_args | {"continue_final_message": False}
        return Frame(None, None, self._tools or [_TOOL], variables)

    @functools.cached_property
    def _tool_dialect(self) -> ToolDialect:
        def render(messages: Messages) -> str:
            try:
                return self._apply("", messages, self._probe_frame().arguments, prompts=False)
            except RollwiseError:
                return ""

        return ToolDialect.of(self.tokenizer, render, self._knows_tools)

    @functools.cached_property
    def _knows_developer(self) -> bool:
        """Whether the template names the developer role, which is how vLLM tells."""
        return bool(re.search("""["']developer["']""", self._template))

    @functools.cached_property
    def _controls(self) -> re.Pattern[str]:
        added = (token.content for token in self.tokenizer.added_tokens_decoder.values())
        used = [text for text in added if text in self._template and len(text.strip()) > 1]
        return re.compile("|".join(map(re.escape, [*self._markers, *used, "</tool_response>"])))

    def _encode(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer(texts, add_special_tokens=False, verbose=False).input_ids

    def _render(self, row: Row) -> str:
        frame = self.frame(row)
        messages = self._messages(row, frame)
        if isinstance(messages, str):
            return messages
        return self._apply(row.where, messages, frame.arguments)

    def _messages(self, row: Row, frame: Frame) -> str | Messages:
        """Return the messages for the template, or the finished text if none is applied."""
        messages, tools, row_system = row.content, frame.tools, frame.system
        instructions = self._instructions(tools)
        system = row_system or frame.default_system
        if isinstance(messages, str):
            # Text that opens with a special token has been through a template already.
            if not self._frames_turns or messages.startswith(self._markers):
                if not self._config.legacy_prompts and not messages.startswith(self._markers):
                    instructions = tool_instructions(tools)
                return "\n\n".join(filter(None, [system, instructions, messages]))
            messages = [{"role": "user", "content": messages}]
        if not self._has_template:
            raise RollwiseError(
                f"{row.where}: the prompt is a list of messages, but the model has no chat template"
            )
        if (own := own_system(messages)) is not None:
            system = own if row_system in (None, own) else f"{row_system}\n\n{own}"
            messages = messages[1:]
        if system is not None or instructions:
            content = "\n\n".join(filter(None, [system, instructions]))
            messages = [{"role": "system", "content": content}, *messages]
        return messages

    def _instructions(self, tools: list[dict[str, Any]]) -> str:
        return tool_instructions(tools) if tools and not self._knows_tools else ""

    @functools.cached_property
    def _knows_tools(self) -> bool:
        """Whether the template renders tools, found by rendering a prompt with and without."""
        if not self._has_template:
            return False
        arguments = self._config.template_args
        bare = self._apply("a prompt", _GREETING, arguments)
        with_tools = arguments | {"tools": self._tools or [_TOOL]}
        return bool(bare) and bare != self._apply("a prompt with tools", _GREETING, with_tools)

    def _apply(
        self, where: str, messages: Messages, arguments: dict[str, Any], prompts: bool = True
    ) -> str:
        arguments = dict(arguments)
        wanted = arguments.pop("continue_final_message", False)
        continues = bool(wanted and prompts and messages and messages[-1]["role"] == "assistant")
        try:
            return self.tokenizer.apply_chat_template(
                self._dialect.adapt(messages),
                tokenize=False,
                add_generation_prompt=prompts and not continues,
                continue_final_message=continues,
                **arguments,
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise RollwiseError(f"{where}: the chat template refused it: {error!s:.500}") from None
