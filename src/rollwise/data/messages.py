"""Conversations, in OpenAI's layout or ShareGPT's, as the messages that chat templates take."""

import json
import re
from typing import Any

from rollwise.data.columns import is_blank, plain_name, structured
from rollwise.errors import RollwiseError
from rollwise.records import Messages

SYSTEM_ROLES = ("system", "developer")
ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function_response": "tool",
}
_WRITTEN_MESSAGES = re.compile(
    r"""\s*\[\s*\{\s*(["'])(role|content|from|value|tool_calls)\1\s*:""", re.IGNORECASE
)


def to_content(where: str, value: Any) -> str | Messages:
    """Return a prompt column's value as text or as messages."""
    if isinstance(value, str) and not _WRITTEN_MESSAGES.match(value):
        return value
    items = structured(value)
    if isinstance(items, str):
        raise RollwiseError(f"{where}: the prompt opens as a list of messages, but is none")
    if not isinstance(items, list):
        raise RollwiseError(f"{where}: a prompt is text, or a list of messages")
    return [to_message(where, _standard_fields(where, item)) for item in items]


def from_openai(where: str, items: Any) -> Messages:
    """Return the messages of a chat request, checked and in the form that templates take.

    Content becomes text, and a call's arguments become a dict.
    """
    if not isinstance(items, list) or not items:
        raise RollwiseError(f"{where}: a conversation is a list of at least one message")
    return [_request_message(where, item) for item in items]


def reasoning_of(message: dict[str, Any]) -> str:
    """Return a message's reasoning, under whichever of the usual keys it has it."""
    values = (message.get(key) for key in REASONING_KEYS)
    return next((value for value in values if value and isinstance(value, str)), "")


def to_message(where: str, item: Any, separator: str = "") -> dict[str, Any]:
    """Return a checked message, with text content and its role in the standard spelling.

    A template would drop or misplace a role that is spelled another way. `separator` goes between
    the parts of the content.
    """
    fields = _fields(item)
    role, content = fields.get("role"), fields.get("content")
    if content is None and "tool_calls" in fields:
        content = ""
    if isinstance(content, list):  # parts, as in OpenAI's API
        texts = [part.get("text") if isinstance(part, dict) else None for part in content]
        if not all(isinstance(text, str) for text in texts):
            raise RollwiseError(
                f"{where}: each message needs text content. Images, audio and video are not "
                "supported yet"
            )
        content = separator.join(map(str, texts))
    if not (isinstance(role, str) and isinstance(content, str)):
        raise RollwiseError(f"{where}: each message needs a role and text content")
    if (known := plain_name(role)) not in ROLES:
        raise RollwiseError(f"{where}: the role {role!r} is none of {', '.join(ROLES)}")
    return fields | {"role": known, "content": content}


def one_system_message(messages: Messages) -> Messages:
    """Join the system and developer messages into one at the front, as vLLM does."""
    texts = [message["content"] for message in messages if message["role"] in SYSTEM_ROLES]
    others = [message for message in messages if message["role"] not in SYSTEM_ROLES]
    return [{"role": "system", "content": "\n\n".join(texts)}, *others]


def split_reply(messages: Messages) -> tuple[Messages, Messages]:
    """Split off the assistant and tool messages that close a conversation."""
    end = len(messages)
    while end and messages[end - 1]["role"] in ("assistant", "tool"):
        end -= 1
    return messages[:end], messages[end:]


def _request_message(where: str, item: Any) -> dict[str, Any]:
    fields = _standard_fields(where, item)
    if fields.get("role") == "assistant" and fields["content"] is None:
        fields["content"] = ""
    for call in fields.get("tool_calls", ()):
        name, arguments = call["function"].get("name"), call["function"]["arguments"]
        if not (isinstance(name, str) and isinstance(arguments, dict)):
            raise RollwiseError(
                f"{where}: a tool call needs a name, and a JSON object of arguments"
            )
    return to_message(where, fields, separator="\n")  # as vLLM joins parts


def _fields(item: Any) -> dict[str, Any]:
    given = item.items() if isinstance(item, dict) else ()
    return {plain_name(key): value for key, value in given if value is not None}


def _standard_fields(where: str, item: Any) -> dict[str, Any]:
    """Return a message's fields in OpenAI's layout, converting from ShareGPT's."""
    fields = _fields(item)
    if "role" not in fields and "from" in fields:
        speaker, value = plain_name(fields.pop("from")), fields.pop("value", None)
        fields["role"] = SHAREGPT_ROLES.get(speaker, speaker)
        fields["tool_calls" if speaker == "function_call" else "content"] = value
    if plain_name(fields.get("role")) == "tool" and isinstance(fields.get("content"), dict):
        fields["content"] = json.dumps(fields["content"], ensure_ascii=False, default=str)
    if not isinstance(fields.get("content"), str):
        fields["content"] = structured(fields.get("content"))
    # Some templates take any message that has this key for a call.
    if not is_blank(calls := structured(fields.pop("tool_calls", None))):
        calls = calls if isinstance(calls, list) else [calls]
        fields["tool_calls"] = [_tool_call(where, call) for call in calls]
    return fields


def _tool_call(where: str, call: Any) -> dict[str, Any]:
    """Return a tool call with parsed arguments. A template would quote OpenAI's JSON text again."""
    if isinstance(call, dict) and "function" not in call:
        call = {"type": "function", "function": call}
    if not (isinstance(call, dict) and isinstance(call["function"], dict)):
        raise RollwiseError(f"{where}: a tool call needs a name and arguments")
    arguments = structured(call["function"].get("arguments") or {})
    return call | {"function": call["function"] | {"arguments": arguments}}
