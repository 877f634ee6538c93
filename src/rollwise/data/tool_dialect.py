"""Handing a chat template the calls, results and reasoning of a conversation in OpenAI's layout."""

import hashlib
import itertools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from rollwise.data.messages import REASONING_KEYS, reasoning_of
from rollwise.data.templates import MARK, PROBE_ID, calling
from rollwise.records import Messages

# For a model whose template knows no tools.
TOOL_INSTRUCTIONS = """You can call these functions:
{}
To call one, write <tool_call>{{"name": NAME, "arguments": {{...}}}}</tool_call>"""
PYTHON_CALLS = ("<|tool_call_start|>", "<|tool_call_end|>")  # around LFM2's calls
SHORT_ID = re.compile("[A-Za-z0-9]{9}")  # the only ids that Mistral's templates take
_USER, _ANSWER = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello"}


@dataclass(frozen=True)
class ToolDialect:
    """What a template can do with tools and reasoning, and what must be done for it."""

    shows_tools: bool = False  # if not, they go in the system message and results in user messages
    writes_calls: bool = False  # if not, calls are written into the assistant's content
    python_calls: bool = False  # written there as LFM2 does, and not as Hermes does
    one_call: bool = False  # at most one call in a message, as in Llama and gpt-oss
    short_ids: bool = False
    one_text: bool = False  # content or reasoning beside a call but not both, as in gpt-oss
    needs_call: bool = False  # a result is dropped or refused unless a call comes before it
    drops_later_system: bool = False

    @classmethod
    def of(cls, tokenizer: Any, render: Callable[..., str], shows_tools: bool) -> Self:
        """Find out what a template needs. `render` returns "" for messages that it refuses."""

        def marks(*messages: dict[str, Any]) -> int:
            return render([_USER, *messages]).count(MARK)

        call = calling([("f", PROBE_ID)], MARK)
        writes_calls = shows_tools and marks(call) > 0
        has_python_tokens = PYTHON_CALLS[0] in tokenizer.get_added_vocab()
        two_calls = calling([("f", PROBE_ID), ("g", "987654321")], MARK)
        _, result = exchange(PROBE_ID, MARK)
        later_system = render([_USER, {"role": "system", "content": MARK}])
        return cls(
            shows_tools,
            writes_calls,
            python_calls=shows_tools and has_python_tokens,
            one_call=writes_calls and marks(two_calls) <= marks(call),
            short_ids=marks(*exchange("call_1", MARK)) < marks(*exchange(PROBE_ID, MARK)),
            one_text=writes_calls and not marks(call | {"content": "a", "thinking": "b"}),
            needs_call=not marks(_ANSWER, result, _ANSWER, _USER),
            drops_later_system=bool(later_system) and MARK not in later_system,
        )

    def adapt(self, messages: Messages) -> Messages:
        """Return the messages in the form that the template needs."""
        messages = [self._with_reasoning(message) for message in messages]
        if self.writes_calls and self.needs_call:
            messages = _unasked_results_as_user(messages)
        if self.short_ids:
            messages = [_with_short_ids(message) for message in messages]
        if not self.writes_calls:
            messages = [self._with_calls_as_text(message) for message in messages]
        return messages if self.shows_tools else _results_as_user(messages)

    def _with_reasoning(self, message: dict[str, Any]) -> dict[str, Any]:
        """Put a message's reasoning under each of the keys that templates read."""
        if not (reasoning := reasoning_of(message)):
            return {key: value for key, value in message.items() if key not in REASONING_KEYS}
        if self.one_text and "tool_calls" in message and message["content"]:
            reasoning = f"{reasoning}\n{message['content']}"
            message = message | {"content": ""}
        return message | dict.fromkeys(REASONING_KEYS, reasoning)

    def _with_calls_as_text(self, message: dict[str, Any]) -> dict[str, Any]:
        if "tool_calls" not in message:
            return message
        functions = [call["function"] for call in message["tool_calls"]]
        if self.python_calls:
            text = f"[{', '.join(map(_python_call, functions))}]".join(PYTHON_CALLS)
        else:
            text = "\n".join(map(_hermes_call, functions))
        others = {key: value for key, value in message.items() if key != "tool_calls"}
        return others | {"content": "\n".join(filter(None, [message["content"], text]))}


def exchange(call_id: str, result: str) -> Messages:
    """Return a turn with one call, and the message with that call's result."""
    answer = {"role": "tool", "tool_call_id": call_id, "name": "f", "content": result}
    return [calling([("f", call_id)], "b"), answer]


def tool_instructions(tools: list[dict[str, Any]]) -> str:
    """Return the text that tells a model of its tools, where the template does not."""
    listed = "\n".join(json.dumps(tool["function"]) for tool in tools)
    return TOOL_INSTRUCTIONS.format(listed) if tools else ""


def one_call_each(messages: Messages) -> Messages:
    """Split each message with several calls into one for each call, followed by its result."""
    turns: Messages = []
    for message, results in _with_results(messages):
        calls = message.get("tool_calls", [])
        if len(calls) < 2:
            turns += [message, *results]
            continue
        by_id: dict[str, Messages] = {}
        for result in results:
            by_id.setdefault(str(result.get("tool_call_id")), []).append(result)
        for call in calls:
            turns += [message | {"tool_calls": [call]}, *by_id.pop(str(call.get("id")), [])]
            message = {"role": "assistant", "content": ""}
        turns += itertools.chain.from_iterable(by_id.values())
    return turns


def _with_results(messages: Messages) -> list[tuple[dict[str, Any], Messages]]:
    """Return each message together with the tool results that come directly after it."""
    grouped: list[tuple[dict[str, Any], Messages]] = []
    for message in messages:
        if message["role"] == "tool" and grouped:
            grouped[-1][1].append(message)
        else:
            grouped.append((message, []))
    return grouped


def _unasked_results_as_user(messages: Messages) -> Messages:
    """Turn results that follow no call into a user message. A malformed call leaves such."""
    turns: Messages = []
    for message, results in _with_results(messages):
        turns += [message, *(results if "tool_calls" in message else _results_as_user(results))]
    return turns


def _results_as_user(messages: Messages) -> Messages:
    """Turn tool results into user messages. Neighbours join, as roles may have to alternate."""
    turns: list[tuple[dict[str, Any], list[str]]] = []
    previous = ""
    for message in messages:
        role, text = message["role"], message["content"]
        if role == "tool":
            message, text = {"role": "user"}, f"<tool_response>{text}</tool_response>"
        if previous == "tool" and role in ("tool", "user"):
            turns[-1][1].append(text)
        else:
            turns.append((message, [text]))
        previous = role
    return [message | {"content": "\n".join(texts)} for message, texts in turns]


def _with_short_ids(message: dict[str, Any]) -> dict[str, Any]:
    if message["role"] == "tool":
        return message | {"tool_call_id": _short_id(message.get("tool_call_id", ""))}
    calls = [call | {"id": _short_id(call.get("id", ""))} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


def _short_id(given: Any) -> str:
    """Return an id's last nine characters, as vLLM does, or else nine that stand for it."""
    tail = str(given)[-9:]
    return (
        tail if SHORT_ID.fullmatch(tail) else hashlib.sha256(f"{given!a}".encode()).hexdigest()[:9]
    )


def _hermes_call(function: dict[str, Any]) -> str:
    call = {"name": function["name"], "arguments": function["arguments"]}
    return f"<tool_call>{json.dumps(call, ensure_ascii=False)}</tool_call>"


def _python_call(function: dict[str, Any]) -> str:
    arguments = ", ".join(f"{key}={value!r}" for key, value in function["arguments"].items())
    return f"{function['name']}({arguments})"
