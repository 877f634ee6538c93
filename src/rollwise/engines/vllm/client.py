"""HTTP to one vLLM server. Every call has a deadline, and every failure names its cause."""

import asyncio
import json
import os
from pathlib import Path
from typing import Any, Self

import aiohttp

from rollwise.engines.vllm.process import ServerProcess
from rollwise.errors import RollwiseError

MAX_REPLY_BYTES = 2**29
RETRY_PAUSES = (0.2, 0.5, 1.0)  # too short for a restarted server, with other weights, to answer
POLL_SECONDS = 0.25
KEY_VARIABLE = "VLLM_API_KEY"


class ServerError(RollwiseError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status  # None if no answer came


class Client:
    def __init__(
        self,
        name: str,
        base: str,
        connector: aiohttp.BaseConnector,
        timeout: float,
        process: ServerProcess | None = None,
        key_variable: str = KEY_VARIABLE,
    ) -> None:
        self.name, self.process, self._base, self._timeout = name, process, base, timeout
        self._key_variable = key_variable
        key = self._key = os.environ.get(key_variable, "").strip()
        self._session = aiohttp.ClientSession(
            connector=connector,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=aiohttp.ClientTimeout(total=None),
        )

    # No connection is kept alive: the server closes one that idles for a training step.
    @classmethod
    def to_socket(cls, name: str, socket: Path, timeout: float, process: ServerProcess) -> Self:
        connector = aiohttp.UnixConnector(str(socket), force_close=True, limit=0)
        return cls(name, "http://localhost", connector, timeout, process)

    @classmethod
    def to_url(cls, role: str, url: str, timeout: float, key_variable: str = KEY_VARIABLE) -> Self:
        base, connector = (
            url.rstrip("/").removesuffix("/v1"),
            aiohttp.TCPConnector(force_close=True, limit=0),
        )
        return cls(f"{role} at {base}", base, connector, timeout, key_variable=key_variable)

    async def close(self) -> None:
        await self._session.close()

    async def get(self, route: str) -> Any:
        return await self._repeatable("GET", route, None)

    async def post(self, route: str, body: Any = None) -> Any:
        """A call that is made once, as one that changes the server must be."""
        return await self._call("POST", route, body, None)

    async def ask(self, route: str, body: Any, headers: dict[str, str] | None = None) -> Any:
        """A call that changes nothing, and so is repeated after a lost connection or a 503."""
        return await self._repeatable("POST", route, body, headers)

    async def wait_until_up(self, seconds: float) -> None:
        deadline = asyncio.get_running_loop().time() + seconds
        while asyncio.get_running_loop().time() < deadline:
            try:
                async with asyncio.timeout_at(deadline):
                    return await self._call("GET", "/health", None, None)
            except (ServerError, TimeoutError):
                self.check_alive()
                await asyncio.sleep(POLL_SECONDS)
        raise self.error(f"was not ready after engine.start_timeout ({seconds:g} s)")

    def check_alive(self) -> None:
        if self.process and (status := self.process.exit_status()) is not None:
            raise self.error(f"exited with status {status}")

    def error(self, what: str, status: int | None = None) -> ServerError:
        log = f"\n{self.process.last_words()}" if self.process else ""
        return ServerError(f"{self.name} {what}{log}", status)

    async def _repeatable(
        self, method: str, route: str, body: Any, headers: dict[str, str] | None = None
    ) -> Any:
        for pause in RETRY_PAUSES:
            try:
                return await self._call(method, route, body, headers)
            except ServerError as error:
                if error.status != 503 and not isinstance(error.__cause__, aiohttp.ClientError):
                    raise
            await asyncio.sleep(pause)
            self.check_alive()
        return await self._call(method, route, body, headers)

    async def _call(
        self, method: str, route: str, body: Any, headers: dict[str, str] | None
    ) -> Any:
        content = bytearray()
        try:
            async with (
                asyncio.timeout(self._timeout),
                self._session.request(
                    method, self._base + route, json=body, headers=headers, allow_redirects=False
                ) as reply,
            ):
                async for block in reply.content.iter_any():
                    content += block
                    if len(content) > MAX_REPLY_BYTES:
                        raise self.error(f"sent over {MAX_REPLY_BYTES:,} bytes for {route}", 200)
        except TimeoutError:
            raise self.error(f"did not answer {route} within {self._timeout:g} s") from None
        except aiohttp.ClientError as error:
            raise self.error(f"did not answer {route}: {error}") from error
        excerpt = content[:2000].decode(errors="replace")
        excerpt = (excerpt.replace(self._key, "<key>") if self._key else excerpt)[:500]
        if reply.status != 200:
            hint = f" Set {self._key_variable} to its key." if reply.status == 401 else ""
            raise self.error(f"answered {route} with {reply.status}: {excerpt}{hint}", reply.status)
        try:
            return json.loads(content) if content else None
        except (ValueError, RecursionError):
            raise self.error(
                f"answered {route} with something other than JSON: {excerpt}", 200
            ) from None
