"""One episode's own instances of the user's classes, and the calls that are made to them.

This runs wherever the user's code does: in the episode's process, or in its thread.
"""

import inspect
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from rollwise.config.redaction import hide_environment_keys
from rollwise.data.messages import from_openai
from rollwise.errors import EpisodeError, RollwiseError
from rollwise.records import Messages
from rollwise.rollout import toolbox
from rollwise.rollout.episode_code import EpisodeCode
from rollwise.rollout.toolbox import Factory, Schema, TypedTool
from rollwise.utils import user_code


@dataclass(frozen=True)
class ToolResult:
    """What the model is shown for a tool call."""

    content: str
    is_error: bool = False


@dataclass(frozen=True)
class Step:
    """An environment's answer to one turn."""

    messages: Messages  # the observation; none if the episode is done
    reward: float
    done: bool


class Request(NamedTuple):
    """A method of `Instances` to call, with its arguments."""

    method: str
    arguments: tuple[Any, ...] = ()


class Response(NamedTuple):
    """What a request returned or raised, and how long the user's code took over it."""

    result: Any
    seconds: float


class Instances:
    """One episode's tools, environment or agent. Call all its methods from one thread."""

    def __init__(self, code: EpisodeCode, wait: Callable[[Awaitable[Any]], Any]) -> None:
        """`wait` runs what an async function returns to its end, and returns the result."""
        self._code, self._wait = code, wait
        self._instances: list[Any] = []  # in the order of `code.factories`
        self._row: Mapping[str, Any] = {}
        self._schemas: dict[str, Schema] = {}

    def respond(self, request: Request) -> Response:
        """Carry out a request. Whatever the user's code raises comes back as an error."""
        began = time.monotonic()
        try:
            result = getattr(self, request.method)(*request.arguments)
        except _MistakeError as error:
            result = RollwiseError(str(error))
        except BaseException as error:
            result = EpisodeError(f"{self._culprit()} failed:\n{user_code.traceback_of(error)}")
        return Response(result, time.monotonic() - began)

    def reset(self, row: Mapping[str, Any], schemas: list[Schema]) -> str | Messages | None:
        """Make and reset the instances. Return the environment's first observation, if any."""
        self._row, self._schemas = row, {toolbox.name_in(schema): schema for schema in schemas}
        observation = None
        for factory in self._code.factories:
            instance = self._run(factory)
            self._instances.append(instance)
            is_environment = factory is self._code.environment
            if is_environment and not user_code.class_made_by(factory):
                _check_made_environment(instance)
            if hasattr(instance, "reset"):
                result = self._run(instance.reset, **user_code.accepted(instance.reset, row))
                if is_environment:  # Gymnasium adds `info`
                    observation = result[0] if isinstance(result, tuple) else result
        return None if observation is None else _observation(observation)

    def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        """Run a tool. The model is shown an error too, to learn from it."""
        try:
            text, is_error = toolbox.result_text(self._call(name, arguments)), False
        except KeyboardInterrupt:
            raise  # the episode is over
        except BaseException as error:
            text, is_error = toolbox.error_text(error), True
        return ToolResult(self._cut(hide_environment_keys(text)), is_error)

    def step(self, action: str) -> Step:
        """Give the environment the model's turn."""
        match result := self._run(self._instances[0].step, action):
            case (observation, reward, done) | (observation, reward, done, _):
                pass
            case (observation, reward, terminated, truncated, _):  # Gymnasium's
                done = terminated or truncated
            case _:
                raise _MistakeError("an environment's step", "(observation, reward, done)", result)
        if not _is_number(reward):
            raise _MistakeError("an environment's step", "(observation, reward, done)", result)
        if done:
            return Step([], float(reward), True)
        seen = _observation(observation)
        messages = [{"role": "user", "content": seen}] if isinstance(seen, str) else seen
        messages = [m | {"content": self._cut(m["content"])} for m in messages]
        return Step(messages, float(reward), False)

    def get_reward(self) -> float | None:
        """Return the environment's reward for the whole episode, if it gives one."""
        environment = self._instances[0] if self._code.environment else None
        get_reward = getattr(environment, "get_reward", lambda: None)
        return _reward("an environment's get_reward", self._run(get_reward))

    def run_agent(self, arguments: Mapping[str, Any]) -> float | None:
        """Run the agent to its end, and return its reward, if it gives one."""
        assert self._code.agent
        named = user_code.accepted(self._code.agent, arguments)
        return _reward("episode.agent", self._run(self._code.agent, **named))

    def close(self) -> None:
        """Call each instance's `close`, if it has one, even if another's fails."""
        if self._instances:
            instance = self._instances.pop()
            try:
                self._run(getattr(instance, "close", lambda: None))
            finally:
                self.close()

    def _call(self, name: str, arguments: dict[str, Any]) -> Any:
        if name not in self._schemas:
            raise RollwiseError(f"no tool is named {name!r}; there are {', '.join(self._schemas)}")
        tool = self._code.tools.get(name)
        if isinstance(tool, TypedTool):
            function = getattr(self._instance(tool.owner), name) if tool.owner else tool.function
            args, kwargs = tool.adapter.validate_python(arguments)
            return self._run(function, *args, **kwargs)
        toolbox.check_arguments(self._schemas[name], arguments)
        handler = tool.handler if tool else self._code.row_handler
        assert handler  # the host refuses a row with a tool that nothing runs
        if handler in self._code.factories:
            return self._run(self._instance(handler), name, arguments)
        by_position = list(inspect.signature(handler).parameters)[:2]
        row = {key: value for key, value in self._row.items() if key not in by_position}
        return self._run(handler, name, arguments, **user_code.accepted(handler, row))

    def _instance(self, factory: Factory) -> Any:
        return self._instances[self._code.factories.index(factory)]

    def _run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        return self._wait(result) if inspect.isawaitable(result) else result

    def _cut(self, text: str) -> str:
        return text[: self._code.max_result_characters]

    def _culprit(self) -> str:
        if self._code.agent:
            return "episode.agent"
        return "episode.environment" if self._code.environment else "episode.tools"


class _MistakeError(Exception):
    """The user's code returned the wrong kind of thing. It would in any episode, so runs stop."""

    def __init__(self, what: str, expected: str, result: Any) -> None:
        super().__init__(
            f"{what} returns {expected}, not {hide_environment_keys(repr(result)):.200}"
        )


def _check_made_environment(instance: Any) -> None:
    if not (hasattr(instance, "reset") and hasattr(instance, "step")):
        what = "episode.environment is a class, a functools.partial of one, or a function that"
        raise _MistakeError(what, "an object with the methods reset and step", instance)


def _observation(value: Any) -> str | Messages:
    """Return one message or a list of them as messages, and anything else as text."""
    items = value if isinstance(value, list) else [value]
    if not (items and all(isinstance(item, dict) and "role" in item for item in items)):
        return hide_environment_keys(str(value))
    if not any("content" in item for item in items):  # such as a game's state, with a player's role
        return hide_environment_keys(str(value))
    try:
        messages = from_openai("an observation", items)
    except RollwiseError as error:
        raise _MistakeError(f"{error}. An environment", "text or messages", value) from None
    return [m | {"content": hide_environment_keys(m["content"])} for m in messages]


def _reward(what: str, value: Any) -> float | None:
    if value is not None and not _is_number(value):
        raise _MistakeError(what, "a finite number or None", value)
    return None if value is None else float(value)


def _is_number(value: Any) -> bool:
    """Return whether it is one finite number, be it Python's, NumPy's or torch's."""
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False
