"""What tools and environments can be. This file imports no torch, since workers import it."""

import asyncio
import contextlib
import functools
import sqlite3
import sys
import threading
import time
import tomllib
from typing import Annotated, Literal

import numpy as np
import pydantic
import pytest
import tomli_w

import rollwise
from rollwise.checkpoints.record import settings_of
from rollwise.errors import EpisodeError, RollwiseError
from rollwise.records import Prompt
from rollwise.rollout.host import Host
from rollwise.rollout.instances import Step, ToolResult

both_ways = pytest.mark.parametrize("workers", [None, 0], ids=["processes", "threads"])
SEARCH = {
    "name": "search",
    "description": "Search.",
    "parameters": {
        "type": "object",
        "properties": {
            "query": {"type": "string"},
            "password": {"type": "string", "default": None},
        },
        "required": ["query"],
    },
}


def config(**episode):
    return rollwise.Config(model="unused", episode={"workers": 0} | episode)


@contextlib.asynccontextmanager
async def opened(samples=1, columns=None, **episode):
    prompt = Prompt("Go.", [], columns or {})
    async with Host(config(**episode)) as host, host.open(prompt, samples, seed=7) as episodes:
        yield episodes


def asynchronous(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


def names(episode):
    return [schema["function"]["name"] for schema in episode.tools]


class Point(pydantic.BaseModel):
    x: int


def move(to: Point, unit: Literal["m", "s"] = "m", by: Annotated[int, pydantic.Field(ge=0)] = 1):
    """Move there."""
    return [to.x, unit, by]


class Counter:
    """As TRL's environments are."""

    def __init__(self, stride=1):
        self.stride = stride

    def reset(self, start, **kwargs):
        self.count = start
        return f"{kwargs['prompt']} {kwargs['seed']}"

    def increment(self, times: int) -> int:
        """Count up."""
        self.count += times * self.stride
        return self.count

    @staticmethod
    async def echo(text: str) -> str:
        return text

    @property
    def secret(self):
        return 1

    def _helper(self, untyped):
        pass

    def get_reward(self):
        return np.float32(self.count)


@both_ways
@asynchronous
async def test_an_environments_methods_are_tools_with_state_for_each_episode(workers):
    settings = {"environment": functools.partial(Counter, 2), "tools": [move], "workers": workers}
    async with opened(2, {"start": 10}, **settings) as (first, second):
        assert [await first.reset(), await second.reset()] == ["Go. 7"] * 2
        assert names(first) == ["move", "echo", "increment"]
        assert first.tools[2]["function"] == {
            "name": "increment",
            "description": "Count up.",
            "parameters": {
                "type": "object",
                "properties": {"times": {"type": "integer"}},
                "required": ["times"],
            },
        }
        assert await first.call("increment", {"times": "3"}) == ToolResult("16")
        assert await second.call("increment", {"times": 1}) == ToolResult("12")
        assert await first.call("echo", {"text": "a"}) == ToolResult("a")
        assert await first.call("move", {"to": {"x": 4}}) == ToolResult('[4, "m", 1]')
        assert (await first.call("move", {"to": {"x": 4}, "by": -1})).is_error
        assert (await first.call("get_reward", {})).content.startswith("error: no tool is named")
        assert [await first.get_reward(), await second.get_reward()] == [16.0, 12.0]


class Database:
    def reset(self, answer):
        self.connection = sqlite3.connect(":memory:")
        self.connection.execute("create table t as select ? as x", [answer])

    def query(self, sql: str) -> list:
        return self.connection.execute(sql).fetchall()

    def step(self, action):
        (right,) = self.connection.execute("select x = ? from t", [action]).fetchone()
        observation = [
            {"role": "system", "content": "Wrong."},
            {"role": "user", "content": "x" * 9},
        ]
        return observation, np.float32(right) / 2, np.bool_(right)

    def close(self):
        self.connection.close()


@both_ways
@asynchronous
async def test_one_instance_on_one_thread_is_both_environment_and_tools(workers):
    settings = {"environment": Database, "tools": [Database], "max_result_characters": 7}
    async with opened(1, {"answer": "a"}, workers=workers, **settings) as (episode,):
        assert (await episode.reset(), names(episode)) == (None, ["query"])
        assert await episode.call("query", {"sql": "select x from t"}) == ToolResult('[["a"]]')
        messages = [{"role": "system", "content": "Wrong."}, {"role": "user", "content": "x" * 7}]
        assert await episode.step("b") == Step(messages, 0.0, False)
        last = await episode.step("a")
        assert (last, type(last.reward), last.done is True) == (Step([], 0.5, True), float, True)
    assert episode.close_failure is None


@asynchronous
async def test_an_environment_with_step_has_no_tools_unless_it_is_listed():
    async with opened(1, {"answer": "a"}, environment=Database) as (episode,):
        assert episode.tools == []
    async with opened(1, {"answer": "a"}, environment=lambda: Database()) as (episode,):
        await episode.reset()
        assert (await episode.step("a")).done


def returning(result):
    class Fixed:
        def reset(self):
            return "first", {}

        def step(self, action):
            return result

    return Fixed


def said(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (("a", 1, False, {}), Step(said("a"), 1.0, False)),
        (("a", np.int64(2), False, True, {}), Step([], 2.0, True)),
        (["a", np.array(0.5), False, False, {}], Step(said("a"), 0.5, False)),
        (({"role": "user", "content": "a"}, True, 0), Step(said("a"), 1.0, False)),
        (({"role": "wolf"}, 0, False), Step(said("{'role': 'wolf'}"), 0.0, False)),
        (([], 0, False), Step(said("[]"), 0.0, False)),
        ("abc", None),
        (("a", "1", False), None),
        (("a", float("nan"), False), None),
        (("a", np.ones(2), False), None),
        (([{"role": "user", "content": 3}], 0, False), None),
    ],
)
@asynchronous
async def test_what_a_step_may_return(result, expected):
    async with opened(environment=returning(result)) as (episode,):
        assert await episode.reset() == "first"
        if expected:
            assert await episode.step("") == expected
        else:
            with pytest.raises(RollwiseError, match="returns") as raised:
                await episode.step("")
            assert not isinstance(raised.value, EpisodeError)  # so it stops the run


def handle(name, arguments, answer):
    return f"{name} {arguments['query']} {answer}"


class Session:
    def reset(self):
        self.calls = []

    def __call__(self, name, arguments):
        self.calls.append(name)
        return self.calls


@both_ways
@asynchronous
async def test_a_schemas_calls_are_checked_and_go_to_its_handler(workers):
    other = {"type": "function", "function": SEARCH | {"name": "other"}, "handler": Session}
    tools = [SEARCH | {"handler": handle}, other]
    async with opened(1, {"answer": 4}, tools=tools, workers=workers) as (episode,):
        await episode.reset()
        assert episode.tools[0] == {"type": "function", "function": SEARCH}
        assert await episode.call("search", {"query": "q"}) == ToolResult("search q 4")
        wrong = await episode.call("search", {"query": 1})
        assert wrong == ToolResult("error: query: 1 is not of type 'string'", is_error=True)
        await episode.call("other", {"query": "q"})
        assert await episode.call("other", {"query": "q"}) == ToolResult('["other", "other"]')


def test_a_schema_survives_being_written_to_a_config_file():
    given = config(tools=[{"type": "function", "function": SEARCH, "handler": handle}])
    read = rollwise.Config(**tomllib.loads(tomli_w.dumps(given.resolved())))
    assert read.episode.tools == (SEARCH | {"handler": "test_host:handle"},)
    assert settings_of(read) == settings_of(given)
    assert settings_of(config(tools=[SEARCH | {"name": "x", "handler": handle}])) != settings_of(
        read
    )


@asynchronous
async def test_a_row_lists_its_own_tools():
    tools = [move, {"handler": handle}]
    async with opened(1, {"answer": 4, "tools": [SEARCH]}, tools=tools) as (episode,):
        await episode.reset()
        assert await episode.call("search", {"query": "q"}) == ToolResult("search q 4")
        unlisted = await episode.call("move", {"to": {"x": 1}})
        assert unlisted.content == "error: no tool is named 'move'; there are search"
    for foreign in ({"type": "dict"}, {"$ref": "#/$defs/missing"}):  # left to the handler
        columns = {"answer": 4, "tools": [SEARCH | {"parameters": foreign}]}
        async with opened(1, columns, tools=tools) as (episode,):
            await episode.reset()
            assert await episode.call("search", {"query": 1}) == ToolResult("search 1 4")
    async with opened(1, {"answer": 4}, tools=tools) as (episode,):
        assert names(episode) == ["move"]


def exits() -> None:
    sys.exit(0)


def runs_dry() -> None:
    next(iter([]))


async def exits_in_a_task() -> None:
    async def inner():
        sys.exit(0)

    await asyncio.gather(inner(), asyncio.sleep(0))


async def runs_dry_on_the_loop() -> None:
    next(iter([]))


async def awaits_a_cancelled_task() -> None:
    task = asyncio.create_task(asyncio.sleep(9))
    task.cancel()
    await task


def runs_a_loop() -> str:
    return asyncio.run(asyncio.sleep(0, "ran"))


@both_ways
@asynchronous
async def test_a_tool_that_exits_or_stops_iterating_fails_only_its_call(workers):
    expected = {
        exits: "SystemExit(0)",
        runs_dry: "StopIteration",
        exits_in_a_task: "SystemExit(0)",
        runs_dry_on_the_loop: "StopIteration",
        awaits_a_cancelled_task: "CancelledError",
    }
    async with opened(tools=[*expected, runs_a_loop], workers=workers, timeout=60) as (episode,):
        await episode.reset()
        for tool, named in expected.items():
            result = await episode.call(tool.__name__, {})
            assert result.is_error
            assert named in result.content
        assert await episode.call("runs_a_loop", {}) == ToolResult("ran")


async def naps(seconds: float) -> None:
    await asyncio.sleep(seconds)


@both_ways
@asynchronous
async def test_only_the_tools_own_time_is_charged(workers):
    async with opened(tools=[naps], workers=workers, timeout=1.0) as (episode,):
        await episode.reset()
        call = asyncio.create_task(episode.call("naps", {"seconds": 0.01}))
        await asyncio.sleep(0)
        time.sleep(1.2)  # as the plain path does while it generates
        assert await call == ToolResult("null")
        assert 0.01 <= episode.seconds < 1
        with pytest.raises(TimeoutError):
            await episode.call("naps", {"seconds": 60})


@both_ways
@asynchronous
async def test_the_model_is_never_shown_a_key(workers, monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", key := "made-up-key-0123456789")

    class Shell:
        def reset(self):
            return said(key)

        def cat(self, fail: bool) -> dict:
            if fail:
                raise ConnectionError(key)
            return {"text": key}

        def step(self, action):
            return {"": (key, 0, False)}[action]

    async with opened(environment=Shell, tools=[Shell], workers=workers) as (episode,):
        assert await episode.reset() == said("<SEARCH_API_KEY>")
        for fail in (False, True):
            assert "<SEARCH_API_KEY>" in (await episode.call("cat", {"fail": fail})).content
        assert (await episode.step("")).messages == said("<SEARCH_API_KEY>")
        with pytest.raises(EpisodeError, match="KeyError: '<SEARCH_API_KEY>'"):
            await episode.step(key)


@both_ways
@asynchronous
async def test_an_agent_gets_the_columns_that_it_names(workers):
    async def solve(base_url, api_key, answer):
        return np.float64(len(base_url + api_key + answer))

    columns = {"answer": "abc", "unread": threading.Lock()}
    async with opened(1, columns, agent=solve, workers=workers) as (episode,):
        assert await episode.run_agent({"base_url": "u", "api_key": "k"}) == 5.0


class Unscored:
    def reset(self):
        pass

    def look(self) -> None:
        pass


@pytest.mark.parametrize(
    ("episode", "columns", "message"),
    [
        ({"tools": [Counter]}, {}, "give Counter as episode.environment"),
        ({"tools": [Session]}, {}, "has no public method"),
        ({"tools": [move, move]}, {}, "the same name, move"),
        ({"tools": [SEARCH]}, {}, "needs a handler"),
        ({"tools": [SEARCH | {"handler": exits}]}, {}, r"handler\(name, arguments\)"),
        ({"tools": [SEARCH | {"handler": Database}]}, {}, "__call__"),
        ({"tools": [{"description": "?", "handler": handle}]}, {}, "needs a name"),
        ({"tools": [SEARCH | {"parameters": {"type": 3}, "handler": handle}]}, {}, "not a JSON"),
        ({"tools": [{"handler": handle}] * 2}, {}, "only one handler"),
        ({"tools": [move]}, {"tools": [SEARCH]}, "nothing runs its tool 'search'"),
        ({"environment": Database}, {"other": 1}, "needs the column 'answer'"),
        ({"environment": Session}, {}, "needs the method step"),
        ({"environment": Unscored}, {}, "nothing scores"),
        ({"environment": lambda: Counter()}, {}, "an object with the methods reset and step"),
        ({"agent": lambda base_url: 1}, {}, "needs the parameter api_key"),
    ],
)
@asynchronous
async def test_a_mistake_is_named(episode, columns, message):
    with pytest.raises((RollwiseError, pydantic.ValidationError), match=message):
        async with opened(1, columns, **episode) as (opened_episode,):
            await opened_episode.reset()
