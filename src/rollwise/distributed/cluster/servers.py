"""vLLM servers on a Ray cluster. An actor runs each, and relays HTTP to its private socket."""

import asyncio
import contextlib
import functools
import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray

from rollwise.engines.vllm.http import AiohttpTransport, HttpTransport
from rollwise.engines.vllm.launch import Launch
from rollwise.engines.vllm.launcher import Launcher, private_folder, serve_on_socket
from rollwise.engines.vllm.process import STOP_SECONDS, Log, Process
from rollwise.errors import RollwiseError

POLL_SECONDS = 0.25


class Host:
    """The actor that runs a server. It claims the devices that the server's launch names."""

    def __init__(self, launch: Launch, log: Log, home: Path) -> None:
        os.chdir(home)
        self._folder = private_folder()
        self._socket, self._process = serve_on_socket(launch, log, Path(self._folder.name))

    @functools.cached_property
    def _transport(self) -> HttpTransport:
        # aiohttp needs the event loop in which Ray runs the actor's methods.
        return AiohttpTransport.to_socket(self._socket)

    async def ready(self) -> None:
        """Return once Ray has scheduled and constructed the actor."""

    async def exchange(self, *request: Any) -> tuple[int, bytes]:
        """Relay one HTTP request to the server."""
        return await self._transport.exchange(*request)

    async def exit_status(self) -> int:
        """Wait for the server to exit, and return its status."""
        while (status := self._process.exit_status()) is None:
            await asyncio.sleep(POLL_SECONDS)
        return status

    async def stop(self) -> None:
        """Stop the server, and delete its socket."""
        await self._process.stop()
        await self._transport.close()
        self._folder.cleanup()


class HostedServer:
    """The driver's handle of a `Host`: both the server's `HttpTransport` and its `Process`."""

    def __init__(self, host: Any, log: Log) -> None:
        self._host, self.log = host, log
        self._ended = host.exit_status.remote().future()

    async def exchange(
        self, method: str, route: str, body: Any, headers: dict[str, str]
    ) -> tuple[int, bytes]:
        """Send one HTTP request through the actor. Cancelling it here cancels it there."""
        call = self._host.exchange.remote(method, route, body, headers)
        try:
            return await call
        except asyncio.CancelledError:
            ray.cancel(call)
            raise
        except ray.exceptions.RayTaskError as failure:
            raise failure.cause from None
        except ray.exceptions.RayError:
            raise ConnectionError("its node or its actor is lost") from None

    def exit_status(self) -> int | None:
        """Return the exit status, or None while it runs. A lost actor counts as SIGKILL."""
        if not self._ended.done():
            return None
        return 128 + signal.SIGKILL if self._ended.exception() else self._ended.result()

    async def stop(self) -> None:
        """Stop the server, then kill its actor."""
        with contextlib.suppress(ray.exceptions.RayError, TimeoutError):
            await asyncio.wait_for(self._host.stop.remote(), STOP_SECONDS)
        ray.kill(self._host)

    async def close(self) -> None:
        """Do nothing, since the connection belongs to Ray."""


class RayLauncher(Launcher):
    """A launcher that starts each server in a Ray actor, on the devices reserved for it."""

    def __init__(
        self,
        logs: Path,
        stack: contextlib.AsyncExitStack,
        new_host: Callable[[str, Launch, Log, Path], Any],
        timeout: float,
    ) -> None:
        """`new_host(name, launch, log, home)` starts a `Host` on that server's devices."""
        super().__init__(logs, stack)
        self._new_host, self._timeout = new_host, timeout

    async def spawn(self, name: str, launch: Launch, log: Log) -> tuple[HttpTransport, Process]:
        """Start a server in a new actor, and return its transport and its process."""
        host = self._new_host(name, launch, log, Path.cwd())
        try:
            await asyncio.wait_for(host.ready.remote(), self._timeout)
        except TimeoutError:
            raise RollwiseError(f"no node for {name} within cluster.start_timeout") from None
        except ray.exceptions.RayError as error:
            raise RollwiseError(f"cannot start {name}: {getattr(error, 'cause', error)}") from None
        hosted = HostedServer(host, log)
        return hosted, hosted
