"""What a chat template does, found out by rendering short conversations with it."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import jinja2

from rollwise.records import Messages

MARK = "ROLLWISE"
PROBE_ID = "123456789"  # a call id that every template takes
_USER, _ASSISTANT = {"role": "user", "content": MARK}, {"role": "assistant", "content": MARK}
ENDED, CONTINUED = [_USER, _ASSISTANT], [_USER, _ASSISTANT, _USER]
_INSTRUCTED = [{"role": "system", "content": MARK}, _USER]
# Gemma 4 and GLM end a turn that has a call with the token that opens the results.
RESULT_OPENERS = ("<|tool_response>", "<|observation|>")
_CALL_ENDS = (*RESULT_OPENERS, "<|call|>", "<|eom_id|>")  # then Harmony's and Llama's
_REASONED = [_USER, _ASSISTANT | {"thinking": MARK, "reasoning_content": MARK}]


@dataclass(frozen=True)
class Dialect:
    """The form that a template needs its messages in, where that is not the usual one."""

    parts: bool = False  # content as a list of parts, as in some processors' templates
    no_system: bool = False  # as in Gemma 2, so the system message opens the first user message
    text_arguments: bool = False  # a call's arguments as JSON text, as in DeepSeek V3

    @classmethod
    def of(cls, tokenizer: Any) -> Self:
        """Find out what a tokenizer's template needs."""

        def marks(dialect: Dialect, messages: Messages) -> int:
            return _render(tokenizer, dialect.adapt(messages)).count(MARK)

        parts = not marks(cls(), [_USER]) and marks(cls(parts=True), [_USER]) > 0
        usual = cls(parts)
        no_system = marks(usual, _INSTRUCTED) < marks(cls(parts, no_system=True), _INSTRUCTED)
        called = [_USER, calling([("f", PROBE_ID)], MARK)]
        text_arguments = marks(usual, called) < marks(cls(parts, text_arguments=True), called)
        return cls(parts, no_system, text_arguments)

    def adapt(self, messages: Messages) -> Messages:
        """Return the messages in this form."""
        if self.no_system and [m["role"] for m in messages[:2]] == ["system", "user"]:
            system, user, *rest = messages
            content = "\n\n".join(filter(None, [system["content"], user["content"]]))
            messages = [user | {"content": content}, *rest]
        if self.text_arguments:
            messages = [_with_text_arguments(message) for message in messages]
        if self.parts:
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        return messages


def turn_end(tokenizer: Any) -> int | None:
    """Return the token that the template ends an assistant's turn with, if it has one."""
    conversations = map(Dialect.of(tokenizer).adapt, [ENDED, CONTINUED, _REASONED])
    ended, continued, reasoned = (_render(tokenizer, c).split(MARK) for c in conversations)
    end = find_turn_end(tokenizer, ended, continued)
    # Stopping at a token that also closes the reasoning would cut off every answer.
    if len(reasoned) > len(ended) and end in _added_tokens(tokenizer, reasoned[-2]):
        return None
    return end


def call_ends(tokenizer: Any) -> list[int]:
    """Return the tokens that end a turn with a tool call, in the families that have their own."""
    added = tokenizer.get_added_vocab() if tokenizer.chat_template else {}
    return [added[token] for token in _CALL_ENDS if token in added]


def calling(calls: Sequence[tuple[str, str]], argument: str) -> dict[str, Any]:
    """Return a turn that makes `calls`, each a name and an id, with `argument` as argument `a`."""
    written = [
        {
            "id": call_id,
            "type": "function",
            "function": {"name": name, "arguments": {"a": argument}},
        }
        for name, call_id in calls
    ]
    return {"role": "assistant", "content": "", "tool_calls": written}


def find_turn_end(tokenizer: Any, ended: list[str], continued: list[str]) -> int | None:
    """Find the turn's end in the renderings of ENDED and CONTINUED, each split at the mark."""
    if len(ended) <= len(ENDED) or len(continued) <= len(CONTINUED):
        return None
    closing = _added_tokens(tokenizer, ended[-1])
    # Phi writes EOS after the last turn only, and Harmony ends that one with a token of its own.
    between_turns = _added_tokens(tokenizer, continued[-2])
    candidates = [token for token in closing if token in between_turns] or closing
    if tokenizer.eos_token_id in candidates:  # Command closes the response first, then the turn
        return tokenizer.eos_token_id
    added = tokenizer.added_tokens_decoder
    special = [token for token in candidates if added[token].special]
    return next(iter(special or candidates), None)


def _added_tokens(tokenizer: Any, text: str) -> list[int]:
    """Return the added tokens that a text opens with, up to its first ordinary word."""
    added = tokenizer.added_tokens_decoder
    ids = {token.content: index for index, token in added.items() if token.content.strip()}
    found = sorted((name for name in ids if name in text), key=len, reverse=True)
    tokens = []
    for piece in re.findall("|".join([*map(re.escape, found), r"\S"]), text):
        if piece not in ids:
            break
        tokens.append(ids[piece])
    return tokens


def _with_text_arguments(message: dict[str, Any]) -> dict[str, Any]:
    calls = []
    for call in message.get("tool_calls", ()):
        arguments = call["function"]["arguments"]
        text = (
            arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        )
        calls.append(call | {"function": call["function"] | {"arguments": text}})
    return message | {"tool_calls": calls} if calls else message


def _render(tokenizer: Any, messages: Messages) -> str:
    """Return the rendered text, or "" if there is no template or it refuses these messages."""
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False)
    except (jinja2.TemplateError, TypeError, ValueError):
        return ""
