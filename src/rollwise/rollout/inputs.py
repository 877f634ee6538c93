"""A run's rows, rewards and tools, which are all checked before torch is even imported."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from rollwise.config import Config, RewardPart
from rollwise.data.rows import Row
from rollwise.data.store import Rows
from rollwise.errors import RollwiseError
from rollwise.rewards.grader import Grader
from rollwise.rollout.endpoint.server import Endpoint
from rollwise.rollout.host import Host
from rollwise.teachers.prompts import check_columns
from rollwise.teachers.routing import route
from rollwise.utils import extras


@dataclass(frozen=True)
class Inputs:
    """The rows, rewards and tools of a run."""

    train: Rows
    held_out: dict[str, Rows]  # by name; a lone set has the name ""
    host: Host
    endpoint: Endpoint | None  # for an agent
    grader: Grader
    eval_grader: Grader

    @classmethod
    async def open(cls, config: Config, stack: contextlib.AsyncExitStack) -> Self:
        """Read and check all rows, and start what runs the user's code. `stack` stops it."""
        extras.require_for(config)
        episode, data = config.episode, config.data
        host = await stack.enter_async_context(Host(config))
        train = Rows(data.train, data)
        held_out = {name: Rows(sources, data) for name, sources in data.eval.items()}
        sets = [rows for rows in (train, *held_out.values()) if rows]
        for name in data.shown_columns or ():
            if sets and not any(rows.has_column(name) for rows in sets):
                raise RollwiseError(f"data.shown_columns names {name!r}, which no row has")
        for row in train.examples:
            route(config, row.columns, row.where)
        check_columns(config, train)
        if episode.is_on:
            host.check(row for rows in sets for row in rows.examples)
        endpoint = None
        if episode.agent:
            server = Endpoint(episode.host, episode.port, Path(config.model).name)
            endpoint = await stack.enter_async_context(server)

        async def grader_for(parts: Sequence[RewardPart], *sets: Rows) -> Grader:
            examples: list[Row] = [row for rows in sets for row in rows.examples]
            return await stack.enter_async_context(Grader(parts, config.grading, examples))

        if not config.eval.reward:
            grader = await grader_for(config.reward, *sets)
            return cls(train, held_out, host, endpoint, grader, grader)
        eval_grader = await grader_for(config.eval.reward, *held_out.values())
        grader = await grader_for(config.reward, train)
        return cls(train, held_out, host, endpoint, grader, eval_grader)
