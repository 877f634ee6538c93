"""Finding tool calls in what a model wrote, in the formats that chat templates teach."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from rollwise.utils.reasoning import split

_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_FUNCTION = re.compile(r"\s*<function=([^<>]*)>")
_PARAMETER = re.compile(r"<parameter=([^<>]*)>\n?(.*?)\n?(?:</parameter>|\Z)", re.DOTALL)


@dataclass(frozen=True)
class Call:
    """A tool call that the model wrote."""

    name: str | None  # None if the call cannot be read
    arguments: dict[str, Any] = field(default_factory=dict)
    untyped: bool = False  # about to go: `ReplyParser` types the arguments by the tool's schema
    id: str = ""
    error: str = ""  # why the call cannot be read, in words for the model


def find_calls(text: str) -> list[Call]:
    """Return the calls that a turn makes after its reasoning.

    They are tagged JSON (Hermes, Qwen), tagged XML (Qwen3-Coder), or nothing but JSON (Llama).
    """
    text = split(text).final
    if blocks := _TAGGED.findall(text):
        return [_from_xml(block) or _from_json(parse_json(block)) for block in blocks]
    whole = parse_json(text)
    calls = [_from_json(item) for item in (whole if isinstance(whole, list) else [whole])]
    return calls if all(call.name for call in calls) else []


def parse_json(text: str, otherwise: Any = None) -> Any:
    """Return the value that `text` spells in JSON, or `otherwise` if it spells none."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return otherwise


def _from_xml(block: str) -> Call | None:
    function = _FUNCTION.match(block)
    return Call(function[1], dict(_PARAMETER.findall(block)), untyped=True) if function else None


def _from_json(item: Any) -> Call:
    match item:
        case {"name": str(name), "arguments": given} | {"name": str(name), "parameters": given}:
            arguments = parse_json(given) if isinstance(given, str) else given
            if isinstance(arguments, dict):
                return Call(name, arguments)
    return Call(None)
