"""A session on an OpenEnv server. It lasts as long as its WebSocket, and each request gets one response."""

import json
from contextlib import ExitStack, suppress
from time import monotonic, sleep
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import httpx
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.sync.client import ClientConnection, connect

from rlcli.system.errors import UserError, first_line
from rlcli.system.secrets import hide_in_text

RETRY_SECONDS = 0.2
CLOSING_SECONDS = 2
SCHEMA_SECONDS = 5
WEBSOCKET_SCHEMES = {"http": "ws", "https": "wss", "ws": "ws", "wss": "wss"}
HTTP_SCHEMES = {"ws": "http", "wss": "https"}


class Response(NamedTuple):
    data: dict[str, Any]
    error_code: str | None


class _NotNow(Exception):
    """The server gave no session, but may give one in a moment."""


class Connection:
    def __init__(self, url: str, headers: dict[str, str], connect_timeout: float) -> None:
        self.server = f"the OpenEnv server at {hide_in_text(url)}"
        parts = urlsplit(url)
        if parts.scheme not in WEBSOCKET_SCHEMES or not parts.hostname:
            raise UserError(f"`url` is `{hide_in_text(url)}`. Give an http, https, ws or wss URL.")
        scheme = WEBSOCKET_SCHEMES[parts.scheme]
        root = parts.path.rstrip("/").removesuffix("/ws")
        self._url = parts._replace(scheme=scheme, path=f"{root}/ws").geturl()
        self._schema_url = parts._replace(scheme=HTTP_SCHEMES[scheme], path=f"{root}/schema").geturl()
        self._headers = headers
        self._connect_timeout = connect_timeout
        self._socket: ClientConnection | None = None
        self._closing = ExitStack()

    def reset(self, arguments: dict[str, Any]) -> Response:
        """Open a session and start its episode."""
        deadline = monotonic() + self._connect_timeout
        while True:
            self.close()
            try:
                return self._try_reset(arguments)
            except _NotNow as refusal:
                if monotonic() >= deadline:
                    raise UserError(str(refusal)) from None
            sleep(RETRY_SECONDS)

    def request(self, kind: str, data: dict[str, Any]) -> Response:
        assert self._socket, "`reset` comes first"
        with suppress(ConnectionClosed):  # A server that has hung up may have said why, which can still be read.
            self._socket.send(json.dumps({"type": kind, "data": data}))
        message = json.loads(self._socket.recv())
        if message["type"] == "error":
            return Response(message["data"], message["data"].get("code", "ERROR"))
        return Response(message["data"], None)

    def action_fields(self) -> list[str]:
        """For error messages. Empty if the server does not say."""
        with suppress(httpx.HTTPError, ValueError, LookupError, TypeError):
            schema = httpx.get(self._schema_url, headers=self._headers, timeout=SCHEMA_SECONDS).json()
            return [name for name in schema["action"]["properties"] if name != "metadata"]
        return []

    def close(self) -> None:
        if self._socket:
            # The server hangs up once it has freed the session, so the next episode finds room.
            with suppress(ConnectionClosed, TimeoutError):
                self._socket.send(json.dumps({"type": "close"}))
                self._socket.recv(CLOSING_SECONDS)
        self._socket = None
        self._closing.close()

    def _try_reset(self, arguments: dict[str, Any]) -> Response:
        self._connect()
        response = self.request("reset", arguments)
        if response.error_code == "CAPACITY_REACHED":
            raise _NotNow(
                f"{self.server} is full: {response.data.get('message')} Each episode needs a session. Raise "
                "`max_concurrent_envs` on the server, or lower `rollout.max_concurrent_episodes` in rlcli."
            )
        return response

    def _connect(self) -> None:
        try:
            # Without pings, as a server that is busy with a slow step does not answer them.
            opening = connect(
                self._url,
                additional_headers=self._headers,
                ping_interval=None,
                close_timeout=CLOSING_SECONDS,
                max_size=None,
            )
            self._socket = self._closing.enter_context(opening)
        except (OSError, WebSocketException) as error:
            cause = f"cannot connect to {self.server}: {hide_in_text(first_line(error))}."
            if isinstance(error, InvalidStatus) and error.response.status_code in (401, 403, 404):
                raise UserError(f"{cause} Check `url` and `headers`.") from None
            raise _NotNow(f"{cause} Check `url`, and that the server is running.") from None
