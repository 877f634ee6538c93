"""The HTTP server: keys, the size limit, retries, and clients that disconnect."""

import asyncio
import contextlib
import hashlib
import secrets
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, Self

from aiohttp import web
from aiohttp.typedefs import Handler

from rollwise.config.redaction import PLACEHOLDER, hide_environment_keys
from rollwise.errors import RollwiseError
from rollwise.rollout.endpoint.protocol import ApiError, ChatRequest, events
from rollwise.utils.log import log
from rollwise.utils.text import printable

MAX_REQUEST_BYTES = 16 * 2**20
BACKLOG = 4096  # all agents may connect while the engine keeps the event loop busy
LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}

Body = dict[str, Any]
Complete = Callable[[ChatRequest], Coroutine[Any, Any, Body]]


class _Client:
    """The holder of one key, with the answers that it has been given or is waiting for."""

    def __init__(self, complete: Complete) -> None:
        self._complete = complete
        self._latest: dict[bytes, asyncio.Task[Body]] = {}  # by the hash of their request
        self._running: set[asyncio.Task[Body]] = set()
        self._is_closed = False

    async def answer(self, request: ChatRequest, digest: bytes, may_be_retry: bool) -> Body:
        """Return a new answer, or to a retry the one that its first try got."""
        if may_be_retry and (earlier := self._latest.get(digest)):
            await asyncio.wait([earlier])
            if not earlier.cancelled() and not earlier.exception():
                return earlier.result()
        if self._is_closed:
            raise _bad_key()
        task = self._latest[digest] = asyncio.create_task(self._complete(request))
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()  # the client has disconnected, and a reply that nobody reads is no turn
        if task.cancelled():
            raise _bad_key()
        return task.result()

    async def close(self) -> None:
        """Cancel the requests that are still open."""
        self._is_closed = True
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)


class Endpoint:
    """Serves /v1/chat/completions and /v1/models while it is entered, for all episodes."""

    def __init__(self, host: str, port: int, model: str) -> None:
        """`model` is the name that /v1/models lists. A request may give any name."""
        self._host, self._port = host, port
        self._model = {"id": model, "object": "model", "created": 0, "owned_by": "rollwise"}
        self._clients: dict[str, _Client] = {}  # by key
        self._logged: set[tuple[int, str | None]] = set()  # the statuses and codes of refusals
        app = web.Application(client_max_size=MAX_REQUEST_BYTES, middlewares=[self._report_errors])
        app.router.add_post("/v1/chat/completions", self._chat)
        app.router.add_get("/v1/models", self._models)
        self._runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=1
        )
        self.base_url = ""

    async def __aenter__(self) -> Self:
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, self._host, self._port, backlog=BACKLOG).start()
        except (OSError, UnicodeError) as error:
            await self._runner.cleanup()
            raise RollwiseError(
                f"the agent's endpoint cannot listen on episode.host {self._host!r} and "
                f"episode.port {self._port}: {error}"
            ) from None
        host, port = self._runner.addresses[0][:2]
        host = LOOPBACK_FOR.get(host, host)
        self.base_url = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._runner.cleanup()

    @contextlib.asynccontextmanager
    async def serving(self, complete: Complete) -> AsyncIterator[str]:
        """Yield a new key, whose requests go to `complete` until the block ends."""
        key = f"sk-rollwise-{secrets.token_hex(24)}"
        self._clients[key] = _Client(complete)
        try:
            yield key
        finally:
            await self._clients.pop(key).close()

    async def _models(self, http: web.Request) -> web.Response:
        self._authorize(http)
        return web.json_response({"object": "list", "data": [self._model]})

    async def _chat(self, http: web.Request) -> web.Response:
        key, client = self._authorize(http)
        body = await http.read()
        # What an agent's tools print may quote a key, which the model and the logs must not get.
        text = hide_environment_keys(body.decode(errors="replace").replace(key, PLACEHOLDER))
        request = ChatRequest.read(text)
        idempotency_key = http.headers.get("Idempotency-Key")
        may_be_retry = (
            bool(idempotency_key) or http.headers.get("X-Stainless-Retry-Count", "0") != "0"
        )
        digest = hashlib.sha256(ascii(idempotency_key).encode() + body).digest()
        answer = await client.answer(request, digest, may_be_retry)
        if request.stream:
            stream = "".join(events(request, answer))
            return web.Response(text=stream, content_type="text/event-stream")
        return web.json_response(answer)

    @web.middleware
    async def _report_errors(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Send an error in OpenAI's form. Agents may hide it, so each kind is also logged once."""
        try:
            return await handler(request)
        except ApiError as error:
            failure = error
        except web.HTTPRequestEntityTooLarge:
            message = f"a request may have at most {MAX_REQUEST_BYTES // 2**20} MiB"
            failure = ApiError(message, 413, "request_too_large")
        except web.HTTPClientError as error:
            message = "Rollwise serves only POST /v1/chat/completions and GET /v1/models"
            failure = ApiError(message, error.status)
        kind = (failure.status, failure.code)
        # A 401 or a 500 is expected when an episode or the run ends with requests under way.
        if kind not in self._logged and failure.status not in (401, 500):
            self._logged.add(kind)
            log.warning(f"The endpoint refused a request: {printable(str(failure)):.500}")
        return web.json_response(failure.body(), status=failure.status)

    def _authorize(self, http: web.Request) -> tuple[str, _Client]:
        key = http.headers.get("Authorization", "").rpartition(" ")[2]
        if key not in self._clients:
            raise _bad_key()
        return key, self._clients[key]


def _bad_key() -> ApiError:
    message = "this is not the API key of a running episode; pass on the agent's api_key"
    return ApiError(message, 401, "invalid_api_key")
