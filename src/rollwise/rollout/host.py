"""Running the user's tools, environments and agents, so that a fault costs only its own episode.

The host deals in plain data. `episode_processes` and `episode_threads` carry its requests to
`instances`, which calls the user's code.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from typing import Any, Self

from rollwise.config import Config
from rollwise.data.rows import Row
from rollwise.data.shown import ShownColumns
from rollwise.errors import EpisodeError, RollwiseError
from rollwise.records import Messages, Prompt
from rollwise.rollout import toolbox
from rollwise.rollout.episode_code import Description
from rollwise.rollout.episode_processes import EpisodeProcess, Processes
from rollwise.rollout.episode_threads import EpisodeThread, Threads
from rollwise.rollout.instances import Request, Response, Step, ToolResult
from rollwise.rollout.toolbox import Schema
from rollwise.utils.log import log
from rollwise.utils.tasks import gather, is_done_within

INTERRUPT_SECONDS = 1.0  # for a call that is interrupted to return, before it is killed


class Host:
    """A run's tools, environment or agent. Entering it loads and checks them."""

    def __init__(self, config: Config) -> None:
        self._config, self._description = config, Description()
        self._workers: Processes | Threads | None = None
        self._open_episodes = self._most_open = 0
        self._turn, self._one_closed = asyncio.Lock(), asyncio.Event()
        self._has_warned = False

    async def __aenter__(self) -> Self:
        if not self._config.episode.is_on:
            return self
        episode = self._config.episode
        self._workers = Threads(episode) if episode.workers == 0 else await Processes.start(episode)
        self._description = described = self._workers.description
        is_scored = described.has_step or described.has_get_reward or self._config.reward
        if self._config.episode.environment and not is_scored:
            await self._workers.close()
            raise RollwiseError(
                "nothing scores the episodes: give episode.environment the method step or "
                "get_reward, or set a reward"
            )
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._workers:
            await self._workers.close()

    @property
    def schemas(self) -> list[Schema]:
        """The schemas of the tools, in OpenAI's form, for rows that list none of their own."""
        return list(self._description.schemas)

    @property
    def has_tools(self) -> bool:
        """Whether the model's turns are read for tool calls."""
        return bool(self._description.schemas or self._description.runs_any_tool)

    @property
    def has_step(self) -> bool:
        """Whether a turn without a tool call goes to `step`. If not, it ends the episode."""
        return self._description.has_step

    def columns_read(self, columns: Iterable[str]) -> set[str]:
        """Return those of the data's columns that the user's code can see."""
        reads = self._description.reads
        return {name for name in columns if reads is None or name in reads}

    def tools_for(self, columns: Mapping[str, Any], where: str = "a row") -> list[Schema]:
        """Return the schemas of the tools that can be called in a row's episodes."""
        if not self.has_tools:
            return []
        listed = ShownColumns(where, dict(columns), self._config.data).frame().tools
        known = set(map(toolbox.name_in, self._description.schemas))
        for name in map(toolbox.name_in, listed):
            if name not in known and not self._description.runs_any_tool:
                raise RollwiseError(
                    f"{where}: nothing runs its tool {name!r}. Add a function of that name to "
                    'episode.tools, or {"handler": function} for all the tools that rows list'
                )
        return listed or self.schemas

    def check(self, rows: Iterable[Row]) -> None:
        """Refuse rows that lack a column that the code needs, or list a tool that nothing runs."""
        for row in rows:
            if lacking := self._description.needs - row.columns.keys():
                raise RollwiseError(
                    f"{row.where}: the episode's code needs the column {min(lacking)!r}; "
                    f"the row has {', '.join(map(str, row.columns))}"
                )
            self.tools_for(row.columns, row.where)

    @contextlib.asynccontextmanager
    async def open(
        self, prompt: Prompt, samples: int, seed: int
    ) -> AsyncIterator[list["HostedEpisode"]]:
        """Open the episodes of one group, and close them when the block ends.

        They are opened together, so they may wait for each other. Close each as soon as it is over,
        which frees its process. `seed` is for the user's code.
        """
        assert self._workers
        self.check([Row("a row", prompt.content, dict(prompt.columns))])
        row = {name: prompt.columns[name] for name in self.columns_read(prompt.columns)}
        row |= {"prompt": prompt.content, "seed": seed}
        tools, timeout = self.tools_for(prompt.columns), self._config.episode.timeout
        episodes: list[HostedEpisode] = []
        try:
            async with self._turn:  # two groups that each had half their places would both wait
                await self._wait_for_room(samples)
                for _ in range(samples):
                    worker = await self._workers.open()
                    episodes.append(HostedEpisode(worker, row, tools, timeout, self._make_room))
                    self._open_episodes += 1
                self._most_open = max(self._most_open, self._open_episodes)
            yield episodes
        finally:
            await gather(episode.close() for episode in episodes)
            failure = next((e.close_failure for e in episodes if e.close_failure), None)
            if failure and not self._has_warned:
                self._has_warned = True
                log.warning(f"An episode was not closed properly: {failure}")
        # The next step will need as many as this one did. An evaluation may have had far more.
        batch = self._config.rollout.prompts * self._config.rollout.samples
        await self._workers.prepare(min(self._most_open, batch) - self._open_episodes)

    async def _wait_for_room(self, samples: int) -> None:
        """Wait until a group fits within `episode.workers`. One that is larger runs alone."""
        assert self._workers
        while self._open_episodes and self._open_episodes + samples > self._workers.most_episodes:
            self._one_closed.clear()
            await self._one_closed.wait()

    def _make_room(self) -> None:
        self._open_episodes -= 1
        self._one_closed.set()


class HostedEpisode:
    """One episode's tools, environment or agent. Call `reset` first, or else only `run_agent`.

    Each method may raise:

    - `TimeoutError`, if the episode has used up `episode.timeout`;
    - `EpisodeError`, if its process died, or the environment or the agent raised or exited;
    - any other `RollwiseError`, for a mistake in the code, which should stop the run.

    After the first two, this episode is over, and others go on.
    """

    def __init__(
        self,
        worker: EpisodeProcess | EpisodeThread,
        row: dict[str, Any],
        tools: list[Schema],
        timeout: float,
        on_close: Callable[[], None],
    ) -> None:
        self.tools = tools  # the schemas of those that the model may call
        # Spent in `call` and `step`. It is timed where the code runs, so generation is not in it.
        self.seconds = 0.0
        self.close_failure: str | None = None
        self._worker, self._row, self._timeout = worker, row, timeout
        self._pending: asyncio.Future[Response] | None = None  # of a request that was given up
        self._on_close, self._is_closed = on_close, False

    async def reset(self) -> str | Messages | None:
        """Make the episode's instances. Return the first observation, if there is one."""
        return await self._in_time(Request("reset", (self._row, self.tools)))

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        """Run a tool. A bad call, an exception and `sys.exit()` give a result that is an error.

        The result is cut to `episode.max_result_characters`, and has no API keys.
        """
        return await self._charged(Request("call", (name, arguments)))

    async def step(self, action: str) -> Step:
        """Give the environment the model's turn. The observation is cut as a tool's result is."""
        return await self._charged(Request("step", (action,)))

    async def get_reward(self) -> float | None:
        """Return what an environment's `get_reward` gives for the whole episode, or None.

        Call it once the episode is over, also if it reached a limit.
        """
        return await self._in_time(Request("get_reward"))

    async def run_agent(self, arguments: Mapping[str, Any]) -> float | None:
        """Run the agent with `arguments` and the row's columns, and return its reward.

        It has no deadline here, since the agent also waits for the model. Cancel it to stop it.
        """
        response = await self._ask(Request("run_agent", (self._row | dict(arguments),)), None)
        return _result(response)

    async def close(self) -> None:
        """Call the instances' `close`, and end all that the episode started. It never raises."""
        if self._is_closed:
            return
        self._is_closed = True
        try:
            await self._settle()
            if self._worker.is_alive:
                await self._in_time(Request("close"))
        except RollwiseError as error:
            self.close_failure = str(error)
        finally:
            self._worker.end()
            self._on_close()

    async def _charged(self, request: Request) -> Any:
        """Return the result of a request whose time counts towards `episode.timeout`."""
        try:
            response = await self._ask(request, self._timeout - self.seconds)
        except TimeoutError:
            self.seconds = self._timeout
            raise
        self.seconds += response.seconds
        return _result(response)

    async def _in_time(self, request: Request) -> Any:
        """Return the result of a request that has an `episode.timeout` of its own."""
        try:
            return _result(await self._ask(request, self._timeout))
        except TimeoutError:
            raise EpisodeError(
                f"the episode's {request.method} outlasted episode.timeout"
            ) from None

    async def _ask(self, request: Request, seconds: float | None) -> Response:
        await self._settle()
        if not self._worker.is_alive:
            raise EpisodeError("the episode's process has ended")
        await self._worker.wait_until_ready()
        self._pending = pending = self._worker.send(request)
        if not await is_done_within(pending, seconds):
            raise TimeoutError
        self._pending, response = None, pending.result()
        if seconds is not None and response.seconds > seconds:
            raise TimeoutError
        return response

    async def _settle(self) -> None:
        """Stop the request that was given up, if there is one."""
        pending, self._pending = self._pending, None
        if pending and not pending.done():
            self._worker.interrupt()
            if not await is_done_within(pending, INTERRUPT_SECONDS):
                self._worker.abandon()


def _result(response: Response) -> Any:
    if isinstance(response.result, RollwiseError):
        raise response.result
    return response.result
