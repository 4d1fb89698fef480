"""vLLM's HTTP routes. No request waits without a deadline.

All requests run on the event loop. Only `complete` is awaited there: the other methods block the thread that calls.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import ExitStack, suppress
from http import HTTPStatus
from typing import Any, NamedTuple

import aiohttp
import httpx

from rlcli.sampling.vllm.registry import ServerRecord
from rlcli.sampling.vllm.standalone.rlcli_gate import CHANGED_HEADER, LEASE_ROUTE, TOKEN_VARIABLE
from rlcli.system import network
from rlcli.system.errors import RunError, UserError, first_line
from rlcli.system.event_loop import EventLoop
from rlcli.system.network import allow_many_open_files

HEALTH_SECONDS = 5
MAX_REQUESTS_AT_ONCE = 4096  # Several replicas, each with as many sequences as vLLM runs on a large GPU.
REPLICA_HEADER = "X-data-parallel-rank"
TIMEOUTS_WITHOUT_COUNTERS = 10  # With --disable-log-stats a long reply and a stuck server look the same.

TRANSPORT_ERRORS = aiohttp.ClientError, TimeoutError

Parse = Callable[[bytes], Any]


class Response(NamedTuple):
    status: int
    body: bytes

    @property
    def is_success(self) -> bool:
        return HTTPStatus.OK <= self.status < HTTPStatus.MULTIPLE_CHOICES

    @property
    def text(self) -> str:
        return self.body.decode(errors="replace")


class ServerDown(RunError):
    """The server has died or stopped answering."""


class RequestRefused(RunError):
    """The server is alive, but would not do what was asked."""


class VllmClient:
    def __init__(self, record: ServerRecord, timeout: float, loop: EventLoop) -> None:
        self.url = network.url(network.reachable(record.host), record.port)
        self.timeout = timeout
        self.loop = loop
        self._headers = {"Authorization": f"Bearer {record.token}"} if record.token else {}
        self._lease = ExitStack()
        self._slots = asyncio.Semaphore(min(MAX_REQUESTS_AT_ONCE, allow_many_open_files() // 2))
        self._token_counters: list[str] | None = None
        self._last_look, self._last_progress = -timeout, 0.0

    def is_healthy(self) -> bool:
        return self.loop.run(self._is_healthy())

    def get(self, route: str, **parameters: Any) -> Any:
        return self._call("GET", route, parameters, self.timeout)

    def post(self, route: str, body: Any = None, extra_seconds: float = 0, **parameters: Any) -> Any:
        return self._call("POST", route, parameters, self.timeout + extra_seconds, body)

    def _call(self, method: str, route: str, parameters: dict[str, Any], seconds: float, body: Any = None) -> Any:
        sending = self._send(method, _with_query(route, parameters), seconds, body)
        return _json(self.loop.run(_watched(sending, lambda: self._check_alive(route), HEALTH_SECONDS)))

    async def _check_alive(self, waiting_route: str) -> None:
        """If its engine dies, vLLM stops listening but leaves the request hanging."""
        try:
            await self._request("GET", "/health", HEALTH_SECONDS)
        except aiohttp.ClientConnectorError:
            raise ServerDown(f"vLLM at {self.url} stopped during {waiting_route}") from None
        except TRANSPORT_ERRORS:
            pass  # It is only busy.

    async def complete(
        self,
        body: dict[str, Any],
        replica: int | None = None,
        route: str = "/v1/completions",
        parse: Parse = json.loads,
    ) -> Any:
        """A completion may take any time, so long as the server keeps making tokens."""
        async with self._slots:
            started = self.loop.time()
            sending = self._send("POST", route, None, body, replica)
            response = await _watched(sending, lambda: self._check_progress(started), self.timeout / 4)
        self._last_progress = self.loop.time()
        return parse(response.body)

    async def _check_progress(self, waiting_since: float) -> None:
        """Every waiting request calls this, and they share what one of them has read."""
        if self.loop.time() - self._last_look >= self.timeout / 8:
            self._last_look = self.loop.time()
            lines = (await self._send("GET", "/metrics", self.timeout)).text.splitlines()
            if (counters := [line for line in lines if "_tokens_total" in line]) != self._token_counters:
                self._token_counters, self._last_progress = counters, self.loop.time()
        idle = self.loop.time() - max(self._last_progress, waiting_since)
        if self._token_counters and idle >= self.timeout:
            raise ServerDown(f"vLLM at {self.url} made no token within `trl.vllm_server_timeout`")
        if idle >= TIMEOUTS_WITHOUT_COUNTERS * self.timeout:
            raise ServerDown(f"vLLM at {self.url} gave no reply within ten times `trl.vllm_server_timeout`")

    def take_lease(self) -> bool | None:
        """Claim the server until `close`, or until this process dies.

        Returns whether an earlier run has changed its weights, or None for a server without rlcli's middleware.
        """
        self._lease.close()
        try:
            # This one does not use the event loop, so that the lease lasts when all coroutines are cancelled.
            http = self._lease.enter_context(httpx.Client(headers=self._headers, timeout=self.timeout, trust_env=False))
            response = self._lease.enter_context(http.stream("POST", self.url + LEASE_ROUTE))
        except httpx.TransportError as error:
            raise ServerDown(f"vLLM at {self.url} did not answer ({first_line(error)})") from None
        if response.status_code == HTTPStatus.CONFLICT:
            raise UserError(f"Another run is using the vLLM server at {self.url}. Wait, or set another `vllm.port`.")
        self._check_token(response.status_code)
        return {"true": True, "false": False}.get(response.headers.get(CHANGED_HEADER))

    def close(self) -> None:
        self._lease.close()

    async def _request(
        self, method: str, route: str, seconds: float | None, body: Any = None, replica: int | None = None
    ) -> Response:
        """Every turn of every episode is a request, and aiohttp takes far less time for one than httpx does."""
        headers = self._headers if replica is None else self._headers | {REPLICA_HEADER: str(replica)}
        timeout = aiohttp.ClientTimeout(total=seconds, connect=self.timeout)
        # A connection is never kept: the server closes idle ones during a long update, which would look like its death.
        async with (
            aiohttp.ClientSession(
                headers=headers, timeout=timeout, trust_env=False
            ) as http,  # No proxy sees the token.
            http.request(method, self.url + route, json=body, allow_redirects=False) as response,
        ):
            return Response(response.status, await response.read())

    async def _is_healthy(self) -> bool:
        with suppress(*TRANSPORT_ERRORS):
            return (await self._request("GET", "/health", min(HEALTH_SECONDS, self.timeout))).is_success
        return False

    async def _send(
        self, method: str, route: str, seconds: float | None, body: Any = None, replica: int | None = None
    ) -> Response:
        name = route.partition("?")[0]
        try:
            response = await self._request(method, route, seconds, body, replica)
        except TRANSPORT_ERRORS as error:
            raise ServerDown(f"vLLM at {self.url} did not answer {name} ({first_line(error)})") from None
        self._check_token(response.status)
        if response.status >= HTTPStatus.INTERNAL_SERVER_ERROR and not await self._is_healthy():
            raise ServerDown(f"vLLM at {self.url} failed on {name}")
        if not response.is_success:
            raise RequestRefused(f"vLLM at {self.url} answered {name} with {response.status}: {response.text:.500}")
        return response

    def _check_token(self, status: int) -> None:
        if status == HTTPStatus.UNAUTHORIZED:
            raise UserError(f"The server at {self.url} refused our token. Set the same {TOKEN_VARIABLE} on both sides.")


async def _watched(
    sending: Coroutine[Any, Any, Response], check: Callable[[], Awaitable[None]], interval: float
) -> Response:
    """Wait for a response, and meanwhile run a check that raises if none will come."""
    response = asyncio.create_task(sending)
    try:
        await asyncio.wait([response], timeout=interval)
        while not response.done():
            await check()
            await asyncio.wait([response], timeout=interval)
    finally:
        response.cancel()
    return response.result()


def _with_query(route: str, parameters: dict[str, Any]) -> str:
    return f"{route}?{httpx.QueryParams(parameters)}" if parameters else route


def _json(response: Response) -> Any:
    with suppress(ValueError):  # Some routes answer with plain text, or with nothing.
        return json.loads(response.body)
    return None
