"""A cursor for reading the pieces that tool calls are made of. It never moves backwards."""

import codecs
import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

GEMMA_QUOTE = '<|"|>'
CONSTANTS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
_JSON = json.JSONDecoder()
_SPACE = re.compile(r"\s*")
_CONSTANT = re.compile("|".join(CONSTANTS))
_BARE_KEY = re.compile(r"[^:,{}\[\]]+")
_QUOTED = re.compile(r"""'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*\"""", re.DOTALL)
_ESCAPE = re.compile(r"""\\(?:[\\'"abfnrtv]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})""")


class Cursor:
    """A position in a text. Its methods raise ValueError if the text does not go on as expected."""

    def __init__(self, text: str, position: int = 0) -> None:
        self.text, self.position = text, position

    def skip_space(self) -> None:
        """Move past any whitespace."""
        self.match(_SPACE)

    def at_end(self) -> bool:
        """Return whether only whitespace is left."""
        self.skip_space()
        return self.position == len(self.text)

    def at(self, literal: str | tuple[str, ...]) -> bool:
        """Return whether `literal` comes next, after any whitespace."""
        self.skip_space()
        return self.text.startswith(literal, self.position)

    def take(self, literal: str) -> bool:
        """Move past `literal` if it comes next, and return whether it did."""
        found = self.at(literal)
        self.position += len(literal) if found else 0
        return found

    def expect(self, literal: str) -> None:
        """Move past `literal`, which must come next."""
        if not self.take(literal):
            raise ValueError(f"expected {literal}")

    def match(self, pattern: re.Pattern[str]) -> str:
        """Move past what `pattern` matches here and return it, or return "" if it does not."""
        found = pattern.match(self.text, self.position)
        self.position = found.end() if found else self.position
        return found[0] if found else ""

    def word(self, pattern: re.Pattern[str], what: str) -> str:
        """Read a name or key, without the whitespace around it."""
        self.skip_space()
        if not (word := self.match(pattern)):
            raise ValueError(f"expected {what}")
        return word.rstrip()

    def until(self, literal: str) -> str:
        """Return the text before the next `literal`, and move past both."""
        start, end = self.position, self.text.find(literal, self.position)
        if end < 0:
            raise ValueError(f"expected {literal}")
        self.position = end + len(literal)
        return self.text[start:end]

    def items(self, read: Callable[[], T], closing: str) -> list[T]:
        """Read items with commas between them, and the `closing` bracket."""
        items = []
        while not self.take(closing):
            items.append(read())
            if not self.at(closing):
                self.expect(",")
        return items

    def json(self) -> Any:
        """Read a JSON value."""
        self.skip_space()
        try:
            value, self.position = _JSON.raw_decode(self.text, self.position)
        except json.JSONDecodeError as error:
            raise ValueError(f"invalid JSON: {error.msg}") from None
        return value

    def literal(self) -> Any:
        """Read a value as JSON, Python or Gemma 4 spells it. Templates mix these in one call."""
        if self.take("["):
            return self.items(self.literal, "]")
        if self.take("{"):
            return dict(self.items(self._entry, "}"))
        if self.take(GEMMA_QUOTE):
            return self.until(GEMMA_QUOTE)
        if quoted := self.match(_QUOTED):
            return _unescaped(quoted[1:-1])
        if constant := self.match(_CONSTANT):
            return CONSTANTS[constant]
        return self.json()

    def _entry(self) -> tuple[str, Any]:
        is_quoted = self.at((GEMMA_QUOTE, "'", '"'))
        key = self.literal() if is_quoted else self.word(_BARE_KEY, "a key")
        self.expect(":")
        return key, self.literal()


def _unescaped(text: str) -> str:
    text = _ESCAPE.sub(lambda escape: codecs.decode(escape[0], "unicode_escape"), text)
    # JSON escapes an emoji as two surrogates.
    return text.encode("utf-16", "surrogatepass").decode("utf-16")
