"""The tools that a model may call: their JSON schemas, and the checking of a call's arguments."""

import functools
import inspect
import json
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jsonschema
import pydantic
import referencing.exceptions

from rollwise.errors import RollwiseError
from rollwise.utils import user_code

Schema = dict[str, Any]  # {"type": "function", "function": {"name": ..., "parameters": ...}}
Factory = Callable[[], Any]  # makes one episode's instance of a class

NOT_TOOLS = ("reset", "close", "get_reward")  # Rollwise calls these methods, and the model cannot


@dataclass(frozen=True)
class TypedTool:
    """A function, or a method of a class, whose schema comes from its type hints."""

    schema: Schema
    adapter: pydantic.TypeAdapter[Any]  # checks a call's arguments, and converts them to the types
    function: Callable[..., Any]
    owner: Factory | None = None  # a method is called on the episode's instance of its class


@dataclass(frozen=True)
class SchemaTool:
    """A JSON schema, whose calls go to `handler(name, arguments)`."""

    schema: Schema | None  # None if the handler is for the schemas that rows list
    handler: Callable[..., Any]  # a function, or a class whose instances are callable


def function_tool(function: Callable[..., Any]) -> TypedTool:
    """Describe a function by its name, its docstring and the types of its parameters."""
    name, signature = getattr(function, "__name__", ""), inspect.signature(function)
    return TypedTool(*_describe(name, function, signature), function)


def method_tools(kind: type, owner: Factory, has_step: bool) -> list[TypedTool]:
    """Describe each public method of a class. With `has_step`, `step` is the environment's."""
    tools = []
    for name, method in inspect.getmembers(kind, inspect.isroutine):
        if name.startswith("_") or name in NOT_TOOLS or (has_step and name == "step"):
            continue
        if callable(method):  # a cached property is not
            signature = user_code.method_signature(kind, name)
            tools.append(TypedTool(*_describe(name, method, signature), method, owner))
    return tools


def schema_tool(entry: Mapping[str, Any]) -> SchemaTool:
    """Read a table of `episode.tools`: a handler, with or without the fields of a schema."""
    handler = user_code.find(entry["handler"])
    if not _takes_name_and_arguments(handler):
        raise RollwiseError(
            "a handler in episode.tools is called as handler(name, arguments). "
            "If it is a class, that is its method __call__"
        )
    given = {key: value for key, value in entry.items() if key != "handler"}
    if not given:
        return SchemaTool(None, handler)
    schema = {"type": "function", "function": given}
    if not isinstance(given.get("name"), str):
        raise RollwiseError("a JSON schema in episode.tools needs a name")
    try:
        _validator(schema)
    except jsonschema.SchemaError as error:
        raise RollwiseError(
            f"the parameters of the tool {given['name']} are not a JSON schema: "
            f"{error.message:.200}"
        ) from None
    return SchemaTool(schema, handler)


def check_arguments(schema: Schema, arguments: Mapping[str, Any]) -> None:
    """Raise an error for the model if the arguments of its call do not fit the JSON schema."""
    try:
        error = jsonschema.exceptions.best_match(_validator(schema).iter_errors(arguments))
    except (jsonschema.SchemaError, referencing.exceptions.Unresolvable):
        return  # many data sets have a notation of their own, which only the handler knows
    if error:
        place = ".".join(map(str, error.absolute_path))
        raise RollwiseError(f"{place}: {error.message}" if place else error.message)


def name_in(schema: Schema) -> str:
    """Return the name of the tool that a schema describes."""
    return schema["function"]["name"]


def result_text(result: Any) -> str:
    """Return what a tool returned as text. Anything but text is written as JSON."""
    return result if isinstance(result, str) else json.dumps(result, default=str)


def error_text(error: BaseException) -> str:
    """Return what the model is told about a call that failed."""
    if isinstance(error, pydantic.ValidationError):
        faults = (f"{'.'.join(map(str, f['loc']))}: {f['msg']}" for f in error.errors())
        return f"error: {'; '.join(faults)}"
    if isinstance(error, RollwiseError):
        return f"error: {error}"
    if isinstance(error, Exception):
        return f"error: {type(error).__name__}: {error}"
    return f"error: the call raised {error!r}"


def _validator(schema: Schema) -> Any:
    return _validator_of(json.dumps(schema["function"].get("parameters", {})))


@functools.lru_cache(maxsize=1024)  # checking a schema takes far longer than checking a call
def _validator_of(text: str) -> Any:
    parameters = json.loads(text)
    jsonschema.Draft202012Validator.check_schema(parameters)
    # With an empty registry, a `$ref` in a row's schema is never fetched from the network.
    return jsonschema.Draft202012Validator(parameters, registry=referencing.Registry())


def _takes_name_and_arguments(handler: Callable[..., Any]) -> bool:
    kind = user_code.class_made_by(handler)
    if kind and "__call__" not in dir(kind):
        return False
    signature = user_code.method_signature(kind, "__call__") if kind else inspect.signature(handler)
    try:
        signature.bind_partial("name", "arguments")
    except TypeError:
        return False
    return True


def _describe(
    name: str, function: Callable[..., Any], signature: inspect.Signature
) -> tuple[Schema, pydantic.TypeAdapter[Any]]:
    """Return a function's schema, and an adapter that gives `(args, kwargs)` for a call."""

    def collect(*args: Any, **kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return args, kwargs

    with user_code.blamed(f"reading the types of the tool {name}"):
        types = typing.get_type_hints(function, include_extras=True)
        if untyped := signature.parameters.keys() - types.keys():
            raise RollwiseError(f"the tool {name} needs a type for its parameter {min(untyped)}")
        # One adapter thus serves a method of every episode's instance.
        collect.__signature__, collect.__annotations__ = signature, types  # type: ignore[attr-defined]
        adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(typing.cast(Any, collect))
        schema = adapter.json_schema()
    if not name.isidentifier() or schema.get("type") != "object":
        raise RollwiseError(f"the tool {name} needs a name, and arguments that are passed by name")
    for described in schema["properties"].values():
        described.pop("title", None)
    kept = {
        key: schema[key] for key in ("type", "properties", "required", "$defs") if key in schema
    }
    about = {"name": name, "description": inspect.getdoc(function) or "", "parameters": kept}
    return {"type": "function", "function": about}, adapter
