"""A worker process that runs reward functions."""

import asyncio
import os
from collections.abc import Mapping
from typing import NamedTuple

from rollwise.config import RewardPart
from rollwise.rewards.function import RewardFunction, Signature
from rollwise.utils.snapshot import Snapshot
from rollwise.utils.tasks import gather
from rollwise.utils.watchdog import kill_tree
from rollwise.utils.workers import Connection


class Loaded(NamedTuple):
    """What a worker reports once it has loaded the reward functions."""

    signatures: dict[str, Signature]
    snapshot: Snapshot  # the user's files, as it read them


def serve() -> None:
    """Be a worker: load the rewards, then answer calls until the socket closes."""
    connection = Connection.from_stdin()
    functions, snapshot = connection.load(_load)
    signatures = {name: function.signature for name, function in functions.items()}
    connection.send(Loaded(signatures, snapshot))
    loop = asyncio.new_event_loop()
    while calls := connection.receive():
        scores = (functions[name].score(call, seconds) for name, call, seconds in calls)
        connection.send(loop.run_until_complete(gather(scores)))
    kill_tree(os.getpid())


def _load(parts: Mapping[str, RewardPart]) -> dict[str, RewardFunction]:
    return {name: RewardFunction(part) for name, part in parts.items()}
