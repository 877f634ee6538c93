"""The formats in which models write tool calls, each with its reader."""

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from rollwise.data.tool_dialect import PYTHON_CALLS
from rollwise.rollout.call_syntax import GEMMA_QUOTE, Cursor
from rollwise.rollout.tool_calls import Call

_NAME = re.compile(r"""[^\s<>\[\]{}(),="']+""")
# A Harmony message is a call if its header names a recipient, before or after the channel.
_HARMONY_HEADER = (
    r"(?:\A|<\|start\|>assistant)(?: ?<\|channel\|>[a-z]{1,20})? {1,3}to=(?:functions\.)?"
)
_HARMONY_HEADER_END = re.compile(r"(?:[ \w]|<\|channel\|>|<\|constrain\|>){0,100}")


@dataclass(frozen=True)
class Format:
    """One way to write calls. `read` gives those of one block, from just after its `opening`."""

    name: str
    opening: str  # a regular expression
    read: Callable[[Cursor], Iterator[Call]]
    example: str  # shown to a model whose call cannot be read
    markers: tuple[str, ...]  # which must survive decoding if they are special tokens
    bare_json: bool = False  # an answer that is nothing but JSON may be a call too


def json_call(item: Any) -> Call:
    """Return the call that a JSON object with a name and arguments stands for."""
    match item:
        case {"name": str(name), "arguments": given} | {"name": str(name), "parameters": given}:
            arguments = _whole_json(given) if isinstance(given, str) else given
            if name and isinstance(arguments, dict):
                return Call(name, arguments, id=str(item.get("id") or ""))
    raise ValueError("a call is a JSON object with a name and arguments")


def json_calls(cursor: Cursor) -> Iterator[Call]:
    """Read a call in JSON, a list of them, or several with semicolons between them."""
    while True:
        value = cursor.json()
        yield from map(json_call, value if isinstance(value, list) and value else [value])
        if not cursor.take(";") or cursor.at_end():
            return


def _whole_json(text: str) -> Any:
    cursor = Cursor(text)
    value = cursor.json()
    return value if cursor.at_end() else None


def _close(cursor: Cursor, tag: str) -> None:
    """Move past a closing tag. A model may end its turn instead, once the call is complete."""
    if not cursor.at_end():
        cursor.expect(tag)


def _hermes(cursor: Cursor) -> Iterator[Call]:
    yield from json_calls(cursor)
    _close(cursor, "</tool_call>")


def _qwen_xml(cursor: Cursor) -> Iterator[Call]:
    cursor.expect("<function=")
    name, arguments = cursor.word(_NAME, "a name"), {}
    cursor.expect(">")
    while cursor.take("<parameter="):
        key = cursor.until(">")
        arguments[key] = cursor.until("</parameter>").removeprefix("\n").removesuffix("\n")
    if not cursor.at("</tool_call>"):
        cursor.expect("</function>")
    _close(cursor, "</tool_call>")
    yield Call(name, arguments, untyped=True)


def _hermes_or_xml(cursor: Cursor) -> Iterator[Call]:
    return _qwen_xml(cursor) if cursor.at("<function=") else _hermes(cursor)


def _glm(cursor: Cursor) -> Iterator[Call]:
    name, arguments = cursor.word(_NAME, "a name"), {}
    while cursor.take("<arg_key>"):
        key = cursor.until("</arg_key>")
        cursor.expect("<arg_value>")
        arguments[key] = cursor.until("</arg_value>")
    cursor.expect("</tool_call>")  # nothing else shows that no argument is missing
    yield Call(name, arguments, untyped=True)


def _gemma(cursor: Cursor) -> Iterator[Call]:
    cursor.expect("call:")
    yield _call(cursor.word(_NAME, "a name"), cursor.literal())
    _close(cursor, "<tool_call|>")


def _harmony(cursor: Cursor) -> Iterator[Call]:
    name = cursor.word(_NAME, "a name")
    cursor.match(_HARMONY_HEADER_END)
    cursor.expect("<|message|>")
    yield _call(name, cursor.json())
    cursor.take("<|end|>")


def _mistral(cursor: Cursor) -> Iterator[Call]:
    if cursor.at(("[", "{")):  # the older models
        yield from json_calls(cursor)
        return
    name = cursor.word(_NAME, "a name")
    call_id = cursor.word(_NAME, "an id") if cursor.take("[CALL_ID]") else ""
    cursor.take("[ARGS]")
    yield _call(name, cursor.json(), call_id)


def _python_call(cursor: Cursor) -> Call:
    def argument() -> tuple[str, Any]:
        key = cursor.word(_NAME, "the name of an argument")
        cursor.expect("=")
        return key, cursor.literal()

    name = cursor.word(_NAME, "a name")
    cursor.expect("(")
    return Call(name, dict(cursor.items(argument, ")")))


def _lfm2(cursor: Cursor) -> Iterator[Call]:
    cursor.expect("[")
    if cursor.at("{"):  # it writes JSON if the system message asks for that
        yield from map(json_call, cursor.items(cursor.json, "]"))
    else:
        yield from cursor.items(functools.partial(_python_call, cursor), "]")
    _close(cursor, PYTHON_CALLS[1])


def _olmo(cursor: Cursor) -> Iterator[Call]:
    yield _python_call(cursor)
    while not (cursor.take("</function_calls>") or cursor.at_end()):
        yield _python_call(cursor)


def _call(name: str, arguments: Any, call_id: str = "") -> Call:
    if not isinstance(arguments, dict):
        raise ValueError("the arguments need their names, in braces")
    return Call(name, arguments, id=call_id)


_TAGS = ("<tool_call>", "</tool_call>")
_HERMES_EXAMPLE = '<tool_call>{"name": NAME, "arguments": {...}}</tool_call>'
HARMONY = Format(
    "Harmony",
    _HARMONY_HEADER,
    _harmony,
    "the arguments as a JSON object, to functions.NAME",
    (),  # the same tokens mark its reasoning
)
LFM2 = Format("LFM2", re.escape(PYTHON_CALLS[0]), _lfm2, "[NAME(KEY=VALUE, ...)]", PYTHON_CALLS)
# For a template that writes no calls, and so shows no format.
FALLBACK = Format("Hermes", _TAGS[0], _hermes_or_xml, _HERMES_EXAMPLE, _TAGS, bare_json=True)
FORMATS = (
    Format("Hermes", _TAGS[0], _hermes, '{"name": NAME, "arguments": {...}}', _TAGS),
    Format(
        "Qwen XML",
        _TAGS[0],
        _qwen_xml,
        "<function=NAME><parameter=KEY>VALUE</parameter></function>",
        _TAGS,
    ),
    Format(
        "GLM",
        _TAGS[0],
        _glm,
        "the name, then the key and value of each argument in their tags",
        (*_TAGS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    ),
    Format(
        "Gemma 4",
        re.escape("<|tool_call>"),
        _gemma,
        "call:NAME{KEY:VALUE,...}",
        ("<|tool_call>", "<tool_call|>", GEMMA_QUOTE),
    ),
    HARMONY,
    Format(
        "Mistral",
        re.escape("[TOOL_CALLS]"),
        _mistral,
        "the name, and the arguments as a JSON object",
        ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    ),
    LFM2,
    Format(
        "OLMo",
        "<function_calls>",
        _olmo,
        "NAME(KEY=VALUE, ...)",
        ("<function_calls>", "</function_calls>"),
    ),
    Format(
        "Llama",
        re.escape("<|python_tag|>"),
        json_calls,
        '{"name": NAME, "parameters": {...}}',
        ("<|python_tag|>",),
        bare_json=True,
    ),
)
