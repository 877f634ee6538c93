"""Splitting the text of a turn into reasoning, content and calls, by a format or a function."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from rollwise.data.messages import reasoning_of
from rollwise.rollout.call_formats import HARMONY, Format, json_call, json_calls
from rollwise.rollout.call_syntax import Cursor
from rollwise.rollout.tool_calls import Call, typed
from rollwise.utils.reasoning import ANY_TAG, HARMONY_TOKENS, TAGS, ResponseDecoder, split

Tools = Sequence[dict[str, Any]]
# Broken JSON that opens so was meant as a call. Any other is an answer.
_BARE_CALL = re.compile(
    r'\s*(?:\[\s*)?\{\s*(?:"type":\s*"function",\s*)?'
    r'"name":\s*"[^"]*",\s*"(?:parameters|arguments)"'
)
_HARMONY_TOKEN = re.compile("|".join(map(re.escape, HARMONY_TOKENS)))


class Turn(NamedTuple):
    """The parts of a turn. The text of a malformed call stays in the content."""

    reasoning: str
    content: str
    calls: list[Call]


class Reader(Protocol):
    """A way to read the model's turns."""

    name: str

    def decode(self, token_ids: Sequence[int]) -> str:
        """Return a turn's text, with the special tokens that `read` needs."""

    def read(self, text: str, tools: Tools) -> Turn:
        """Take a turn apart. The text begins with the reasoning tag that was open, if any."""


class FormatReader:
    """Reads one of the built-in formats, in a single pass that ends at a malformed call."""

    def __init__(self, tokenizer: Any, call_format: Format) -> None:
        self.name, self._format = call_format.name, call_format
        self._decoder = ResponseDecoder(tokenizer, call_format.markers)
        self._landmarks = re.compile(f"(?P<call>{call_format.opening})|{ANY_TAG.pattern}")

    def decode(self, token_ids: Sequence[int]) -> str:
        """Return a turn's text, with the tokens that mark reasoning and calls."""
        return self._decoder.decode(token_ids)

    def read(self, text: str, tools: Tools) -> Turn:
        """Take a turn apart. A call in the reasoning is no call, and a tag in a call is no tag."""
        if self._format is HARMONY:
            return self._read_harmony(text, tools)
        if self._format.bare_json and (turn := self._bare(text, tools)):
            return turn
        cursor = Cursor(text)
        answer_start = kept_from = 0
        pieces: list[str] = []  # the text between the calls
        calls: list[Call] = []
        while found := self._landmarks.search(text, cursor.position):
            cursor.position = found.end()
            if found["call"] is None:
                # All that comes before the reasoning last closes is reasoning, as in `split`.
                if closing := TAGS.get(found[0]):
                    end = text.find(closing, found.end())
                    cursor.position = len(text) if end < 0 else end + len(closing)
                answer_start = kept_from = cursor.position
                pieces, calls = [], []
                continue
            calls += self._read_block(cursor, tools)
            if calls and calls[-1].error:
                break
            pieces.append(text[kept_from : found.start()])
            kept_from = cursor.position
        if calls:
            content = "".join([*pieces, text[kept_from:]]).strip()
            return Turn(split(text[:answer_start]).reasoning, content, calls)
        reasoning, final = split(text)
        if self._format.bare_json and (turn := self._bare(final, tools)):
            return turn._replace(reasoning=reasoning)
        return Turn(reasoning, final, [])

    def _read_harmony(self, text: str, tools: Tools) -> Turn:
        """Read a turn whose call is a message of its own, which ends the reasoning and the turn."""
        if not (found := re.search(HARMONY.opening, text)):
            return Turn(*split(text), [])
        reasoning, content = split(text[: found.start()])
        calls = self._read_block(Cursor(text, found.end()), tools)
        if calls[-1].error:
            content += _HARMONY_TOKEN.sub(" ", text[found.start() :])
        return Turn(reasoning, content.strip(), calls)

    def _read_block(self, cursor: Cursor, tools: Tools) -> list[Call]:
        try:
            calls = [typed(call, tools) for call in self._format.read(cursor)]
        except (ValueError, RecursionError) as error:
            return [self._malformed(error)]
        return calls or [self._malformed(ValueError("expected a name"))]

    def _bare(self, text: str, tools: Tools) -> Turn | None:
        """Read an answer that is nothing but JSON. Return None if it is no call."""
        cursor = Cursor(text)
        try:
            calls = [typed(call, tools) for call in json_calls(cursor)]
            if not cursor.at_end():
                raise ValueError("expected nothing after the call")
        except (ValueError, RecursionError) as error:
            # What comes before a closing tag is reasoning, even if no tag opened it.
            was_meant = _BARE_CALL.match(text) and not ANY_TAG.search(text)
            return Turn("", text, [self._malformed(error)]) if was_meant else None
        return Turn("", "", calls)

    def _malformed(self, error: Exception) -> Call:
        return _malformed(error, f". Write {self._format.example}")


class FunctionReader:
    """Reads with a function that returns an OpenAI message, and raises ValueError at a bad call."""

    def __init__(
        self, tokenizer: Any, name: str, function: Callable[[str, Tools], dict[str, Any]]
    ) -> None:
        self.name, self._tokenizer, self._function = name, tokenizer, function

    def decode(self, token_ids: Sequence[int]) -> str:
        """Return a turn's text, with all its special tokens."""
        return self._tokenizer.decode(list(token_ids), clean_up_tokenization_spaces=False)

    def read(self, text: str, tools: Tools) -> Turn:
        """Take a turn apart with the function, and check and type the calls that it finds."""
        try:
            message = self._function(text, tools)
            calls = [typed(_given_call(item), tools) for item in message.get("tool_calls") or ()]
        except (ValueError, RecursionError) as error:
            return Turn(*split(text), [_malformed(error)])
        return Turn(reasoning_of(message), message.get("content") or "", calls)


def _given_call(item: Any) -> Call:
    if isinstance(item, dict) and isinstance(item.get("function"), dict):
        item = item["function"] | {"id": item.get("id")}
    return json_call(item)


def _malformed(error: Exception, advice: str = "") -> Call:
    cause = "it is nested too deeply" if isinstance(error, RecursionError) else f"{error!s:.200}"
    return Call(None, error=f"the call cannot be read: {cause}{advice}")
