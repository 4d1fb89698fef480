"""vLLM's HTTP routes. No request waits without a deadline.

All requests run on the event loop. Only `complete` is awaited there: the other methods block the thread that calls.
"""

import asyncio
import ssl
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import ExitStack, suppress
from typing import Any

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


class ServerDown(RunError):
    """The server has died or stopped answering."""


class RequestRefused(RunError):
    """The server is alive, but would not do what was asked."""


class VllmClient:
    def __init__(self, record: ServerRecord, timeout: float, loop: EventLoop) -> None:
        self.url = network.url(network.reachable(record.host), record.port)
        self.timeout = timeout
        self.loop = loop
        self._settings: dict[str, Any] = {
            "base_url": self.url,
            "timeout": timeout,
            "headers": {"Authorization": f"Bearer {record.token}"} if record.token else {},
            "trust_env": False,  # A proxy must not see the token.
            "verify": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),  # Or every new client would load all certificates.
        }
        self._lease = ExitStack()
        self._slots = asyncio.Semaphore(min(MAX_REQUESTS_AT_ONCE, allow_many_open_files() // 2))
        self._token_counters: list[str] | None = None
        self._last_look, self._last_progress = -timeout, 0.0

    def is_healthy(self) -> bool:
        return self.loop.run(self._is_healthy())

    def get(self, route: str, **parameters: Any) -> Any:
        return _json(self.loop.run(self._send("GET", route, params=parameters)))

    def post(self, route: str, body: Any = None, extra_seconds: float = 0, **parameters: Any) -> Any:
        async def check_alive() -> None:
            """If its engine dies, vLLM stops listening but leaves the request hanging."""
            try:
                await self._request("GET", "/health", timeout=HEALTH_SECONDS)
            except httpx.ConnectError:
                raise ServerDown(f"vLLM at {self.url} stopped during {route}") from None
            except httpx.TransportError:
                pass  # It is only busy.

        sending = self._send("POST", route, json=body, params=parameters, timeout=self.timeout + extra_seconds)
        return _json(self.loop.run(_watched(sending, check_alive, HEALTH_SECONDS)))

    async def complete(self, body: dict[str, Any], replica: int | None = None, route: str = "/v1/completions") -> Any:
        """A completion may take any time, so long as the server keeps making tokens."""
        headers = {} if replica is None else {REPLICA_HEADER: str(replica)}
        no_read_limit = httpx.Timeout(self.timeout, read=None)
        async with self._slots:
            started = self.loop.time()
            sending = self._send("POST", route, json=body, headers=headers, timeout=no_read_limit)
            response = await _watched(sending, lambda: self._check_progress(started), self.timeout / 4)
        self._last_progress = self.loop.time()
        return _json(response)

    async def _check_progress(self, waiting_since: float) -> None:
        """Every waiting request calls this, and they share what one of them has read."""
        if self.loop.time() - self._last_look >= self.timeout / 8:
            self._last_look = self.loop.time()
            lines = (await self._send("GET", "/metrics")).text.splitlines()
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
            http = self._lease.enter_context(httpx.Client(**self._settings))
            response = self._lease.enter_context(http.stream("POST", LEASE_ROUTE))
        except httpx.TransportError as error:
            raise ServerDown(f"vLLM at {self.url} did not answer ({first_line(error)})") from None
        if response.status_code == httpx.codes.CONFLICT:
            raise UserError(f"Another run is using the vLLM server at {self.url}. Wait, or set another `vllm.port`.")
        self._check_token(response)
        return {"true": True, "false": False}.get(response.headers.get(CHANGED_HEADER))

    def close(self) -> None:
        self._lease.close()

    async def _request(self, method: str, route: str, **options: Any) -> httpx.Response:
        # A connection is never kept: the server closes idle ones during a long update, which would look like its death.
        async with httpx.AsyncClient(**self._settings) as http:
            return await http.request(method, route, **options)

    async def _is_healthy(self) -> bool:
        with suppress(httpx.TransportError):
            return (await self._request("GET", "/health", timeout=min(HEALTH_SECONDS, self.timeout))).is_success
        return False

    async def _send(self, method: str, route: str, **options: Any) -> httpx.Response:
        try:
            response = await self._request(method, route, **options)
        except httpx.TransportError as error:
            raise ServerDown(f"vLLM at {self.url} did not answer {route} ({first_line(error)})") from None
        self._check_token(response)
        if response.is_server_error and not await self._is_healthy():
            raise ServerDown(f"vLLM at {self.url} failed on {route}")
        if not response.is_success:
            status = response.status_code
            raise RequestRefused(f"vLLM at {self.url} answered {route} with {status}: {response.text:.500}")
        return response

    def _check_token(self, response: httpx.Response) -> None:
        if response.status_code == httpx.codes.UNAUTHORIZED:
            raise UserError(f"The server at {self.url} refused our token. Set the same {TOKEN_VARIABLE} on both sides.")


async def _watched(
    sending: Coroutine[Any, Any, httpx.Response], check: Callable[[], Awaitable[None]], interval: float
) -> httpx.Response:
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


def _json(response: httpx.Response) -> Any:
    with suppress(ValueError):  # Some routes answer with plain text, or with nothing.
        return response.json()
    return None
