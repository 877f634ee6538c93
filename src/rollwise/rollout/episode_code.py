"""The user's tools, environment and agent, loaded and checked once for all episodes."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from rollwise.config import EpisodeConfig
from rollwise.errors import RollwiseError
from rollwise.rollout import toolbox
from rollwise.rollout.toolbox import Factory, Schema, SchemaTool, TypedTool
from rollwise.utils import user_code

# Rollwise gives these by name. Any other name is one of the row's columns.
SUPPLIED = frozenset({"prompt", "seed"})
SUPPLIED_TO_AGENTS = frozenset({"base_url", "api_key"})


@dataclass(frozen=True)
class Description:
    """What the training process needs to know about the user's code."""

    schemas: tuple[Schema, ...] = ()
    runs_any_tool: bool = False  # whether a handler takes the tools that rows list
    has_step: bool = False
    has_get_reward: bool = False
    needs: frozenset[str] = frozenset()  # the columns that it cannot do without
    reads: frozenset[str] | None = frozenset()  # the columns that it can see; None for all


class EpisodeCode:
    """The functions and classes that `episode.tools`, `environment` and `agent` name."""

    def __init__(self, config: EpisodeConfig) -> None:
        self.max_result_characters = config.max_result_characters
        self.agent = user_code.find(config.agent) if config.agent else None
        self.environment = user_code.find(config.environment) if config.environment else None
        self.factories: list[Factory] = [self.environment] if self.environment else []
        self.tools: dict[str, TypedTool | SchemaTool] = {}
        self.row_handler: Callable[..., Any] | None = None  # runs the tools that only rows list

        kind = user_code.class_made_by(self.environment) if self.environment else None
        if kind and not hasattr(kind, "reset"):
            raise RollwiseError(
                "episode.environment needs the methods reset and step, or reset and its tools"
            )
        self._has_step = bool(self.environment) and (kind is None or hasattr(kind, "step"))
        entries = [e if isinstance(e, dict) else user_code.find(e) for e in config.tools]
        if self.environment and not self._has_step and self.environment not in entries:
            entries.append(self.environment)  # as in TRL, its methods are the tools
        for entry in entries:
            for tool in self._tools_of(entry):
                self._add(tool)
        if self.environment and not (self._has_step or self.tools or self.row_handler):
            raise RollwiseError("episode.environment needs the method step, or methods for tools")
        if self.agent:
            _check_agent(self.agent)

    def describe(self) -> Description:
        """Return the tools' schemas, and the columns that the code reads."""
        needs: set[str] = set()
        reads: set[str] = set()
        reads_all = any(user_code.class_made_by(factory) is None for factory in self.factories)
        for parameter in self._parameters_for_columns():
            if parameter.kind is parameter.VAR_KEYWORD:
                reads_all = True
            elif parameter.kind is not parameter.VAR_POSITIONAL:
                reads.add(parameter.name)
                if parameter.default is parameter.empty:
                    needs.add(parameter.name)
        kind = user_code.class_made_by(self.environment) if self.environment else None
        return Description(
            schemas=tuple(tool.schema for tool in self.tools.values() if tool.schema),
            runs_any_tool=self.row_handler is not None,
            has_step=self._has_step,
            has_get_reward=hasattr(kind, "get_reward"),
            needs=frozenset(needs - SUPPLIED - (SUPPLIED_TO_AGENTS if self.agent else set())),
            reads=None if reads_all else frozenset(reads),
        )

    def _tools_of(self, entry: Any) -> list[TypedTool] | list[SchemaTool]:
        if isinstance(entry, dict):
            tool = toolbox.schema_tool(entry)
            if kind := user_code.class_made_by(tool.handler):
                self._add_factory(tool.handler, kind)
            return [tool]
        if (kind := user_code.class_made_by(entry)) is None:
            return [toolbox.function_tool(entry)]
        self._add_factory(entry, kind)
        is_environment = entry == self.environment
        tools = toolbox.method_tools(kind, entry, has_step=is_environment and self._has_step)
        if not (tools or is_environment):
            raise RollwiseError(f"the class {kind.__name__} in episode.tools has no public method")
        return tools

    def _add_factory(self, factory: Factory, kind: type) -> None:
        if factory in self.factories:
            return
        if hasattr(kind, "get_reward"):
            raise RollwiseError(
                f"only an environment's get_reward is called, so give {kind.__name__} as "
                "episode.environment"
            )
        self.factories.append(factory)

    def _add(self, tool: TypedTool | SchemaTool) -> None:
        if tool.schema:
            if (name := toolbox.name_in(tool.schema)) in self.tools:
                raise RollwiseError(f"two of episode.tools have the same name, {name}")
            self.tools[name] = tool
        elif isinstance(tool, SchemaTool):
            if self.row_handler:
                raise RollwiseError("only one handler in episode.tools may lack a schema")
            self.row_handler = tool.handler

    def _parameters_for_columns(self) -> Iterator[inspect.Parameter]:
        """Yield the parameters of `reset`, the handlers and the agent that are given by name."""
        if self.agent:
            yield from inspect.signature(self.agent).parameters.values()
        for factory in self.factories:
            kind = user_code.class_made_by(factory)
            if kind and hasattr(kind, "reset"):
                yield from user_code.method_signature(kind, "reset").parameters.values()
        handlers = [tool.handler for tool in self.tools.values() if isinstance(tool, SchemaTool)]
        for handler in filter(None, [*handlers, self.row_handler]):
            if handler not in self.factories:
                yield from list(inspect.signature(handler).parameters.values())[2:]


def _check_agent(agent: Callable[..., Any]) -> None:
    offered = dict.fromkeys(SUPPLIED_TO_AGENTS)
    if lacking := SUPPLIED_TO_AGENTS - user_code.accepted(agent, offered).keys():
        raise RollwiseError(
            f"episode.agent needs the parameter {max(lacking)}, with which it reaches the model"
        )
