"""Turning a row's prompt into token ids, through the chat template."""

import functools
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jinja2

from rollwise.config import DataConfig
from rollwise.data.rows import Row
from rollwise.data.shown import ShownColumns, own_system
from rollwise.data.templates import Dialect
from rollwise.data.tool_dialect import tool_instructions
from rollwise.errors import RollwiseError
from rollwise.records import Messages, Prompt

CHARACTERS_PER_TOKEN = 16  # far more than text has on average
UNIQUE_MARK = f"ROLLWISE-{uuid.uuid4().hex}"  # which no message can hold
GREETING = [{"role": "user", "content": "Hello"}]
PROBE_TOOL = {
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


class PromptRenderer:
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
        marks = [f"{UNIQUE_MARK}-{place}." for place in range(len(messages))]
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
        bare = self._apply("a prompt", GREETING, arguments)
        with_tools = arguments | {"tools": self._tools or [PROBE_TOOL]}
        return bool(bare) and bare != self._apply("a prompt with tools", GREETING, with_tools)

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
