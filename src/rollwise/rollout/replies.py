"""Reading a model's turn: its reasoning, its answer and its tool calls."""

import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rollwise.data.chat import Chat
from rollwise.data.tool_dialect import SHORT_ID
from rollwise.errors import RollwiseError
from rollwise.rollout.call_formats import FALLBACK, FORMATS, LFM2
from rollwise.rollout.call_readers import FormatReader, FunctionReader, Reader, Tools
from rollwise.rollout.tool_calls import Call
from rollwise.utils import user_code
from rollwise.utils.log import log
from rollwise.utils.reasoning import ResponseDecoder, split, trailing_tag

_PROBE = Call("look_up", {"a": "two words"})  # the call that a template writes to show its format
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
        self._own: Reader | None = None
        if parser is not None:
            function = functools.partial(_call_users_parser, user_code.find(parser))
            self._own = FunctionReader(chat.tokenizer, "episode.parser", function)

    @property
    def format(self) -> str:
        """The name of the format in which calls are read."""
        return self._reader.name

    def check(self) -> None:
        """Refuse a model whose calls cannot be read, or that would never see a tool's result.

        Call this at start-up, if the run has tools or an agent.
        """
        log.debug(f"Tool calls are read in the format: {self.format}")
        if not self._chat.shows_results():
            raise RollwiseError(
                "the model's chat template drops the result of a tool call, so the model would "
                "never see it. Set data.template_args.chat_template to one that shows it"
            )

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
        """Read the sampled ids of one turn. Calls are looked for if there are `tools` (schemas).

        The content ends before the first of the `stop` strings. The calls' ids are made from
        `seed`, so each turn of an episode needs its own.
        """
        # An EOS id need not be one of the tokenizer's special tokens.
        ids = token_ids[:-1] if token_ids and token_ids[-1] in self._eos_ids else token_ids
        if not (tools or self._own):
            text = self._decoder.decode(ids)
            reasoning, content = split(_before(stop, text), opened)
            return Reply(text, content, reasoning)
        text = self._reader.decode(ids)
        # A stop string may be a call's closing tag, so the calls are read from the whole text.
        turn = self._reader.read(opened + text, tools)
        if not turn.calls and (said := _before(stop, text)) != text:
            turn = self._reader.read(opened + said, tools)
        calls = [_with_id(call, f"{seed} {place}") for place, call in enumerate(turn.calls)]
        return Reply(text, _before(stop, turn.content), turn.reasoning, tuple(calls))

    @functools.cached_property
    def _reader(self) -> Reader:
        """The user's parser, or else the first reader that reads the template's own call back."""
        if self._own:
            return self._own
        tokenizer = self._chat.tokenizer
        written = self._chat.written_call(_PROBE.name or "", _PROBE.arguments["a"])
        if written is None:
            return FormatReader(tokenizer, LFM2 if self._chat.writes_python_calls else FALLBACK)
        before, turn = written
        ids = list(itertools.takewhile(lambda token: token not in self._eos_ids, turn))
        for reader in self._candidates():
            calls = reader.read(self.opened(before) + reader.decode(ids), []).calls
            if [dataclasses.replace(call, id="") for call in calls] == [_PROBE]:
                return reader
        raise RollwiseError(
            "the model's chat template writes a tool call in a format that Rollwise cannot read: "
            f"{tokenizer.decode(ids)!r:.300}. Set episode.parser to a function that reads it"
        )

    def _candidates(self) -> Iterator[Reader]:
        tokenizer = self._chat.tokenizer
        # Ours come first: they read alike on every release of transformers.
        for call_format in FORMATS:
            yield FormatReader(tokenizer, call_format)
        if getattr(tokenizer, "response_template", None):
            function = functools.partial(_parse_response, tokenizer)
            yield FunctionReader(tokenizer, "response_template", function)


def _parse_response(tokenizer: Any, text: str, tools: Tools) -> dict[str, Any]:
    try:
        return tokenizer.parse_response(text, prefix="")
    except (KeyError, TypeError) as error:  # as when a call lacks a field
        raise ValueError("a part of it is missing") from error


def _call_users_parser(function: Callable[..., Any], text: str, tools: Tools) -> dict[str, Any]:
    with user_code.blamed("episode.parser", ValueError):
        message = function(text, **user_code.accepted(function, {"tools": list(tools)}))
    if not (
        isinstance(message, dict)
        and isinstance(message.get("content"), str | None)
        and isinstance(message.get("tool_calls"), list | None)
    ):
        raise RollwiseError(
            "episode.parser returns a dict with text as content and a list as tool_calls, "
            f"not {message!r:.200}"
        )
    return message


def _before(stop: Sequence[str], text: str) -> str:
    places = [text.find(string) for string in stop if string]
    return text[: min((place for place in places if place >= 0), default=len(text))]


def _with_id(call: Call, seed: str) -> Call:
    """Give a call a unique id. It ends in the model's own, which Mistral's template writes back."""
    own = call.id if SHORT_ID.fullmatch(call.id) else ""
    digest = hashlib.sha256(seed.encode()).hexdigest()
    return dataclasses.replace(call, id=f"call_{digest[: 24 - len(own)]}{own}")
