"""The HTTP client of one vLLM server. Every call has a timeout, and every error names its cause."""

import asyncio
import json
import os
from typing import Any, Self

from rollwise.engines.vllm.http import AiohttpTransport, HttpTransport, OversizeError
from rollwise.engines.vllm.process import Process
from rollwise.errors import RollwiseError
from rollwise.utils.retries import retry
from rollwise.utils.stalls import StallTimer

# In all, too short for a server to restart, after which it would answer with other weights.
RETRY_PAUSES = (0.2, 0.5, 1.0)
POLL_SECONDS = 0.25  # between health checks while a server starts
WATCH_SECONDS = 2  # between health checks during a control call
HEALTH_SECONDS = 30  # the timeout of a health check
KEY_VARIABLE = "VLLM_API_KEY"


class ServerError(RollwiseError):
    """A failed call to a server, with its HTTP status if there was a reply."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status  # None if no answer came

    @property
    def is_loss(self) -> bool:
        """Return whether the server itself has failed, and not just this request."""
        return self.status is None or self.status >= 500


def _is_unavailable(error: ServerError) -> bool:
    return error.status == 503 or isinstance(error.__cause__, ConnectionError)


class Client:
    """JSON over HTTP to one server. `process` is given if Rollwise launched the server.

    The API key is read from the environment variable `key_variable`, and is redacted from errors.
    """

    def __init__(
        self,
        name: str,
        transport: HttpTransport,
        timeout: float,
        process: Process | None = None,
        key_variable: str = KEY_VARIABLE,
    ) -> None:
        self.name, self.process = name, process
        self._transport, self.timeout = transport, timeout
        self._key_variable, self._key = key_variable, os.environ.get(key_variable, "").strip()
        self._ended = False

    @classmethod
    def to_url(cls, role: str, url: str, timeout: float, key_variable: str = KEY_VARIABLE) -> Self:
        """Return a client of a running server. Errors call it "`role` at `url`"."""
        base = url.rstrip("/").removesuffix("/v1")
        return cls(f"{role} at {base}", AiohttpTransport(base), timeout, key_variable=key_variable)

    async def close(self) -> None:
        """Close the connections, and leave the server running."""
        await self._transport.close()

    async def end_server(self) -> None:
        """Stop the server and close the connections, if Rollwise launched it."""
        if self.process and not self._ended:
            await self.process.stop()
            self._ended = True
            await self.close()

    async def get(self, route: str) -> Any:
        """Send a GET, and retry after a lost connection or a 503."""
        return await self._call_with_retries("GET", route, None)

    async def post(self, route: str, body: Any = None) -> Any:
        """Send a POST once, with no retry, as a call that changes the server requires."""
        return await self._call("POST", route, body, None)

    async def control(self, route: str, body: Any = None) -> Any:
        """Like `post`, but poll the server's health while waiting.

        vLLM never answers a control call that was in flight when its engine died.
        """
        call = asyncio.ensure_future(self.post(route, body))
        try:
            while not (await asyncio.wait([call], timeout=WATCH_SECONDS))[0]:
                try:
                    await asyncio.wait_for(self.get("/health"), HEALTH_SECONDS)
                except TimeoutError:
                    continue  # the server is only busy, so the call's own timeout decides
                except ServerError as error:
                    if error.is_loss and not call.done():
                        raise
            return call.result()
        finally:
            call.cancel()

    async def ask(
        self,
        route: str,
        body: Any,
        headers: dict[str, str] | None = None,
        timer: StallTimer | None = None,
    ) -> Any:
        """Send a POST that changes nothing, and retry after a lost connection or a 503.

        With a `timer`, the timeout counts from the server's last progress.
        """
        return await self._call_with_retries("POST", route, body, headers, timer)

    async def wait_until_up(self, seconds: float) -> None:
        """Poll /health until it succeeds. Raise if the server exits or `seconds` pass first."""
        deadline = asyncio.get_running_loop().time() + seconds
        while asyncio.get_running_loop().time() < deadline:
            try:
                async with asyncio.timeout_at(deadline):
                    await self._call("GET", "/health", None, None)
            except (ServerError, TimeoutError):
                self.check_alive()
                await asyncio.sleep(POLL_SECONDS)
            else:
                if self.process:  # errors logged during a good start explain no later failure
                    self.process.log.skip_to_end()
                return
        raise self.error(f"was not ready after engine.start_timeout ({seconds:g} s)")

    async def fault(self) -> ServerError | None:
        """Return the reason why the server is lost, or None if it is healthy."""
        try:
            self.check_alive()
            await asyncio.wait_for(self._call("GET", "/health", None, None), HEALTH_SECONDS)
        except TimeoutError:
            return self.error("does not answer")
        except ServerError as error:
            return error
        return None

    def check_alive(self) -> None:
        """Raise if Rollwise launched the server and it has exited."""
        if self.process and (status := self.process.exit_status()) is not None:
            raise self.error(f"exited with status {status}")

    def error(self, what: str, status: int | None = None) -> ServerError:
        """Return an error that names the server, says `what` it did, and quotes its log."""
        log = f"\n{self.process.log.last_words()}" if self.process else ""
        message = f"{self.name} {what}{log}"
        return ServerError(message.replace(self._key, "<key>") if self._key else message, status)

    def bad_reply(self, route: str, reply: Any, fault: Exception) -> ServerError:
        """Return the error for a reply that has status 200 but cannot be used.

        A server that is shutting down aborts its requests and still answers 200. That counts as
        503.
        """
        match reply:
            case {"choices": [*choices]}:
                ends = [c.get("finish_reason") for c in choices if isinstance(c, dict)]
            case _:
                ends = []
        return self.error(f"answered {route} with {fault}", 503 if "abort" in ends else 200)

    async def _call_with_retries(
        self,
        method: str,
        route: str,
        body: Any,
        headers: dict[str, str] | None = None,
        timer: StallTimer | None = None,
    ) -> Any:
        return await retry(
            lambda: self._call(method, route, body, headers, timer),
            RETRY_PAUSES,
            catch=ServerError,
            is_transient=_is_unavailable,
            before_pause=lambda _: self.check_alive(),
        )

    async def _call(
        self,
        method: str,
        route: str,
        body: Any,
        headers: dict[str, str] | None,
        timer: StallTimer | None = None,
    ) -> Any:
        key = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        if self._ended:
            raise self.error("has been stopped")
        exchange = self._transport.exchange(method, route, body, key | (headers or {}))
        try:
            async with asyncio.timeout(None if timer else self.timeout):
                status, content = await (timer.wait(exchange) if timer else exchange)
        except TimeoutError:
            since = " of its last progress" if timer else ""
            raise self.error(f"did not answer {route} within {self.timeout:g} s{since}") from None
        except ConnectionError as error:
            raise self.error(f"did not answer {route}: {error}") from error
        except OversizeError as error:
            raise self.error(f"sent {error} for {route}", 200) from None
        excerpt = content[:2000].decode(errors="replace")
        excerpt = (excerpt.replace(self._key, "<key>") if self._key else excerpt)[:500]
        if status != 200:
            hint = f" Set {self._key_variable} to its key." if status == 401 else ""
            raise self.error(f"answered {route} with {status}: {excerpt}{hint}", status)
        try:
            return json.loads(content) if content else None
        except (ValueError, RecursionError):
            raise self.error(
                f"answered {route} with something other than JSON: {excerpt}", 200
            ) from None
