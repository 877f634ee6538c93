"""Finding where a template's own tokens take over from those that the model sampled."""

from collections.abc import Collection
from typing import Any

from rollwise.data.templates import RESULT_OPENERS, calling
from rollwise.data.tool_dialect import ToolDialect
from rollwise.records import Messages
from rollwise.utils.token_tree import common_prefix


def stand_in(
    turn: dict[str, Any], messages: Messages, dialect: ToolDialect, mark: str
) -> dict[str, Any]:
    """Return a short turn in place of the model's, with its calls' names and ids and a mark."""
    names = {str(c.get("id")): c["function"]["name"] for c in turn.get("tool_calls") or ()}
    for message in messages:
        if message["role"] == "tool":  # it may answer a malformed call
            names.setdefault(str(message.get("tool_call_id")), message.get("name") or "unknown")
    calls = [(name, call_id) for call_id, name in names.items()]
    if not (calls and dialect.writes_calls):
        return {"role": "assistant", "content": mark}
    return calling(calls[:1] if dialect.one_call else calls, mark)


def after_turn(
    tokenizer: Any,
    ended: list[int],
    continued: list[int],
    closing: list[int],
    last: int,
    eos_ids: Collection[int],
) -> list[int]:
    """Return the part of `continued` that is to follow a turn whose last sampled token is `last`.

    `ended` and `continued` are what the template writes after the mark in that turn's stand-in,
    without and with the new messages. After a mark in a call, both begin with the rest of the call.
    `closing` is what `ended` would be for a turn without calls.
    """
    end = next((place for place, token in enumerate(ended) if token in eos_ids), None)
    if end is not None and last in eos_ids and end < len(continued):
        # The model has closed its turn itself, though perhaps with another token.
        written = continued[end]
        if written == last or _replaces(tokenizer, last, ended[end], continued[end:]):
            return continued[end + 1 :]
        return continued[end:]
    start = len(ended) - common_prefix(ended[::-1], closing[::-1])
    start = start if end is None else min(start, end)
    while start and not tokenizer.decode(ended[start - 1 : start]).strip():
        start -= 1  # the space after a call is the template's
    rest = continued[start:]
    # GLM ends a turn by opening the next, and a stop string may be a token of the template.
    is_written = rest[:1] == [last] and (last in eos_ids or _is_added(tokenizer, last))
    return rest[1:] if is_written else rest


def _replaces(tokenizer: Any, sampled: int, final: int, following: list[int]) -> bool:
    """Return whether the first of the `following` ids only closes a turn, as `sampled` has.

    `final` is the token that would close the turn if it were the conversation's last.
    """
    written = following[0]
    if any(tokenizer.decode([token]) in RESULT_OPENERS for token in (sampled, written)):
        return False
    # Harmony and OLMo close earlier turns with the token that closes the new messages too.
    return written == final or (written in following[1:] and _is_added(tokenizer, written))


def _is_added(tokenizer: Any, token: int) -> bool:
    return token in tokenizer.added_tokens_decoder
