"""A tool call, and the types that its tool's JSON schema gives its arguments."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rollwise.data.columns import is_too_deep
from rollwise.rollout.call_syntax import Cursor

_JSON_TYPES: dict[type, set[str]] = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}


@dataclass(frozen=True)
class Call:
    """A tool call that the model wrote."""

    name: str | None  # None if the call cannot be read
    arguments: dict[str, Any] = field(default_factory=dict)
    id: str = ""
    error: str = ""  # why the call cannot be read, in words for the model
    untyped: bool = False  # every argument is still text, whatever it stands for


def typed(call: Call, tools: Sequence[dict[str, Any]]) -> Call:
    """Return the call with typed arguments. Raise ValueError if JSON cannot hold them."""
    functions = (_part(tool, "function") for tool in tools)
    function = next((f for f in functions if f.get("name") == call.name), {})
    parameters = _part(function, "parameters")
    arguments = dict(call.arguments)
    for key, value in call.arguments.items():
        if isinstance(value, str):
            allowed = _allowed_types(_part(parameters, "properties").get(key), parameters)
            arguments[key] = _converted(value, allowed, call.untyped)
    if is_too_deep(arguments):
        raise ValueError("the arguments are nested too deeply")
    try:
        json.dumps([call.name, arguments], ensure_ascii=False, allow_nan=False).encode()
    except (TypeError, ValueError):
        raise ValueError("an argument is not valid in JSON") from None
    return replace(call, arguments=arguments, untyped=False)


def _converted(text: str, allowed: set[str], untyped: bool) -> Any:
    """Return the value that `text` spells if the schema takes its type, and otherwise the text."""
    if not untyped and (not allowed or "string" in allowed):
        return text  # the model has quoted it, and nothing speaks against that
    cursor = Cursor(text)
    try:
        value = cursor.literal()
    except (ValueError, RecursionError):
        return text
    if not cursor.at_end() or isinstance(value, str):
        return text
    return value if not allowed or allowed & _JSON_TYPES[type(value)] else text


def _allowed_types(schema: Any, root: dict[str, Any]) -> set[str]:
    """Return the JSON types that a schema names, through its unions and references."""
    allowed: set[str] = set()
    waiting, seen = [schema], set()
    while waiting:
        schema = waiting.pop()
        if not isinstance(schema, dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        allowed.update(name for name in _listed(schema, "type") if isinstance(name, str))
        if schema.get("nullable"):
            allowed.add("null")
        for value in [*_listed(schema, "enum"), *([schema["const"]] if "const" in schema else [])]:
            allowed |= _JSON_TYPES.get(type(value), set())
        for key in ("anyOf", "oneOf", "allOf"):
            waiting += _listed(schema, key)
        if isinstance(reference := schema.get("$ref"), str):
            target = root
            for key in reference.split("/")[1:]:
                target = _part(target, key)
            waiting.append(target)
    return allowed


def _part(schema: dict[str, Any], key: str) -> dict[str, Any]:
    """Return an object inside a schema. An agent may have sent anything in its place."""
    part = schema.get(key)
    return part if isinstance(part, dict) else {}


def _listed(schema: dict[str, Any], key: str) -> list[Any]:
    value = schema.get(key, [])
    return value if isinstance(value, list) else [value]
