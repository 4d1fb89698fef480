"""vLLM's HTTP routes. No request waits without a deadline."""

import multiprocessing
import resource
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from typing import Any, TypeVar

import httpx

from rlcli.sampling.vllm.registry import ServerRecord
from rlcli.sampling.vllm.standalone.rlcli_gate import CHANGED_HEADER, LEASE_ROUTE, TOKEN_VARIABLE
from rlcli.system import network
from rlcli.system.errors import RunError, UserError, first_line

HEALTH_SECONDS = 5
MAX_REQUESTS_AT_ONCE = 1024  # As many sequences as vLLM runs on a large GPU.
OPEN_FILES = 65536
REPLICA_HEADER = "X-data-parallel-rank"
MOST_CHECKS_WITHOUT_COUNTERS = 19  # With --disable-log-stats a long reply and a stuck server look the same.

T = TypeVar("T")


class ServerDown(RunError):
    """The server has died or stopped answering."""


class RequestRefused(RunError):
    """The server is alive, but would not do what was asked."""


@dataclass(frozen=True)
class Lease:
    is_exclusive: bool  # False if the server lacks rlcli's middleware.
    weights_changed: bool


@dataclass(frozen=True)
class Completion:
    """A request to /v1/completions."""

    body: dict[str, Any]
    replica: int | None = None  # None leaves it to the server.


class VllmClient:
    def __init__(self, listing: ServerRecord, timeout: float) -> None:
        self.url = network.url(network.reachable(listing.host), listing.port)
        self.timeout = timeout
        self._lease: httpx.Response | None = None
        self._reading = threading.Lock()
        _allow_many_connections()
        authorisation = {"Authorization": f"Bearer {listing.token}"} if listing.token else {}
        self._http = httpx.Client(
            base_url=self.url,
            timeout=timeout,
            # No idle connections: the server closes them during a long update, which would look like its death.
            headers=authorisation | {"Connection": "close"},
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,  # A proxy must not see the token.
        )

    def is_healthy(self) -> bool:
        with suppress(httpx.TransportError):
            return self._http.get("/health", timeout=min(HEALTH_SECONDS, self.timeout)).is_success
        return False

    def get(self, route: str, **parameters: Any) -> Any:
        return self._json(self._send("GET", route, params=parameters))

    def post(self, route: str, body: Any = None, extra_seconds: float = 0, **parameters: Any) -> Any:
        """If the engine dies meanwhile, vLLM stops listening but leaves the request hanging."""
        options = {"json": body, "params": parameters, "timeout": self.timeout + extra_seconds}
        with ThreadPool(1) as thread:
            reply = thread.apply_async(self._send, ("POST", route), options)
            while True:
                with suppress(multiprocessing.TimeoutError):
                    return self._json(reply.get(HEALTH_SECONDS))
                if self._refuses_connections():
                    raise ServerDown(f"vLLM at {self.url} stopped during {route}")

    def _refuses_connections(self) -> bool:
        try:
            self._http.get("/health", timeout=HEALTH_SECONDS)
        except httpx.TransportError as error:
            return isinstance(error, httpx.ConnectError)
        return False

    def take_lease(self) -> Lease:
        """Claim the server until `close`, or until this process dies."""
        self._release()
        try:
            self._lease = response = self._http.send(self._http.build_request("POST", LEASE_ROUTE), stream=True)
        except httpx.TransportError as error:
            raise ServerDown(f"vLLM at {self.url} did not answer ({first_line(error)})") from None
        if response.status_code == httpx.codes.CONFLICT:
            raise UserError(f"Another run is using the vLLM server at {self.url}. Wait, or set another `vllm.port`.")
        self._check_token(response)
        changed = response.headers.get(CHANGED_HEADER)
        return Lease(is_exclusive=changed is not None, weights_changed=changed != "false")

    def complete(self, completions: Sequence[Completion], read: Callable[[Any], T]) -> list[T]:
        """Run completions side by side. They may take any time, so long as the server keeps making tokens.

        A parsed reply is many times the size of what `read` takes from it, so only one exists at a time.
        """

        def send(completion: Completion) -> T:
            headers = {} if completion.replica is None else {REPLICA_HEADER: str(completion.replica)}
            no_read_limit = httpx.Timeout(self.timeout, read=None)
            reply = self._send("POST", "/v1/completions", json=completion.body, headers=headers, timeout=no_read_limit)
            with self._reading:
                return read(self._json(reply))

        # This pool's threads are daemons, so an interrupt does not wait for them.
        with ThreadPool(min(len(completions), MAX_REQUESTS_AT_ONCE)) as pool:
            results = pool.imap(send, completions)
            return [self._next_while_busy(results) for _ in completions]

    def _next_while_busy(self, results: Any) -> Any:
        counters, idle_checks = None, 0
        while True:
            with suppress(multiprocessing.TimeoutError):
                return results.next(self.timeout / 2)
            lines = self._send("GET", "/metrics").text.splitlines()
            before, counters = counters, [line for line in lines if "_tokens_total" in line]
            idle_checks = idle_checks + 1 if counters == before else 0
            if counters and idle_checks:
                raise ServerDown(f"vLLM at {self.url} made no token within `trl.vllm_server_timeout`")
            if idle_checks >= MOST_CHECKS_WITHOUT_COUNTERS:
                raise ServerDown(f"vLLM at {self.url} gave no reply within ten times `trl.vllm_server_timeout`")

    def _send(self, method: str, route: str, **options: Any) -> httpx.Response:
        try:
            response = self._http.request(method, route, **options)
        except httpx.TransportError as error:
            raise ServerDown(f"vLLM at {self.url} did not answer {route} ({first_line(error)})") from None
        self._check_token(response)
        if response.is_server_error and not self.is_healthy():
            raise ServerDown(f"vLLM at {self.url} failed on {route}")
        if not response.is_success:
            raise RequestRefused(
                f"vLLM at {self.url} answered {route} with {response.status_code}: {response.text:.500}"
            )
        return response

    def _check_token(self, response: httpx.Response) -> None:
        if response.status_code == httpx.codes.UNAUTHORIZED:
            raise UserError(f"The server at {self.url} refused our token. Set the same {TOKEN_VARIABLE} on both sides.")

    @staticmethod
    def _json(response: httpx.Response) -> Any:
        with suppress(ValueError):  # Some routes answer with plain text, or with nothing.
            return response.json()
        return None

    def _release(self) -> None:
        if self._lease is not None:
            self._lease.close()

    def close(self) -> None:
        self._release()
        self._http.close()


def _allow_many_connections() -> None:
    """Each request is an open file, and the usual limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < OPEN_FILES:
        resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES if hard < 0 else min(OPEN_FILES, hard), hard))
