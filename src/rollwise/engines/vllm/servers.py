"""Launching vLLM's servers, or attaching to running ones, and replacing those that are lost."""

import contextlib
from collections.abc import Awaitable, Callable, Sequence
from typing import Self

from rollwise.config import EngineConfig
from rollwise.engines.vllm.client import Client, ServerError
from rollwise.engines.vllm.launch import EXTENSION, Launch
from rollwise.engines.vllm.launcher import Launcher
from rollwise.engines.vllm.replica import Replica
from rollwise.errors import RollwiseError
from rollwise.utils.log import log
from rollwise.utils.retries import retry
from rollwise.utils.tasks import gather

Inspect = Callable[[Client], Awaitable[Replica]]  # checks that a server is what the run needs


def _lost_its_port(error: ServerError) -> bool:
    """vLLM picks a free port and binds it later, so a server that starts beside it can take it."""
    return "address already in use" in str(error).lower()


class Servers:
    """The vLLM servers of a run, each of which is one replica of the model."""

    def __init__(
        self,
        replicas: list[Replica],
        start: Callable[[int], Awaitable[Replica]] | None = None,
        restarts: int = 0,
    ) -> None:
        """Use `attach` or `launch`. `start` launches the replica of a given number again."""
        self.replicas, self._start, self._restarts_left = replicas, start, restarts

    @classmethod
    async def attach(
        cls, config: EngineConfig, inspect: Inspect, stack: contextlib.AsyncExitStack
    ) -> Self:
        """Use the running servers at `config.url`."""
        clients = [Client.to_url("vLLM", url, config.timeout) for url in config.url]
        for client in clients:
            stack.push_async_callback(client.close)
        replicas = await gather(map(inspect, clients))
        lacking = [replica for replica in replicas if not replica.has_extension]
        if lacking and config.sync == "broadcast":
            flag = f"--worker-extension-cls {EXTENSION}"
            raise lacking[0].client.error(f"needs {flag} for broadcasts")
        return cls(replicas)

    @classmethod
    async def launch(
        cls, config: EngineConfig, inspect: Inspect, launcher: Launcher, launches: Sequence[Launch]
    ) -> Self:
        """Start a server for each of `launches`, and wait until all are up."""

        async def start_once(number: int) -> Replica:
            name = f"vLLM replica {number}"
            client = await launcher.start(name, launches[number], config.timeout)
            try:
                await client.wait_until_up(config.start_timeout)
            except ServerError:
                await client.end_server()
                raise
            return await inspect(client)

        async def start(number: int) -> Replica:
            return await retry(lambda: start_once(number), [0], ServerError, _lost_its_port)

        return cls(await gather(map(start, range(len(launches)))), start, config.restarts)

    @property
    def can_restart(self) -> bool:
        """Whether a lost server would be replaced."""
        return self._restarts_left > 0

    async def restart(self, lost: Sequence[Replica], cause: RollwiseError) -> None:
        """Replace these servers, or raise `cause`. The new ones have yet to be synced."""
        if not (self.can_restart and self._start):
            raise cause
        self._restarts_left -= 1
        names = " and ".join(replica.client.name for replica in lost)
        log.warning(f"{cause}\nRestarting {names}.")
        await gather(replica.client.end_server() for replica in lost)
        numbers = [self.replicas.index(replica) for replica in lost]
        for number, replica in zip(numbers, await gather(map(self._start, numbers)), strict=True):
            self.replicas[number] = replica
