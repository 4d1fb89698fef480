"""A tool worker's lasting connection to an MCP server.

The connection lives on an event loop of its own, because the worker's loop stands still while a plain function runs.
Nothing closes it at the end: the worker's watchdog ends the server along with the worker.
"""

import asyncio
import json
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from tempfile import TemporaryFile
from typing import Any, TextIO

import httpx2
from mcp import (
    Client,
    ConnectionClosedError,
    MCPError,
    SessionNotFoundError,
    StdioServerParameters,
    stdio_client,
    types,
)
from mcp.client.streamable_http import streamable_http_client

from rlcli.system.errors import first_line
from rlcli.system.event_loop import EventLoop
from rlcli.system.secrets import Secrets, hide_in_text, secret_values
from rlcli.tools.failure import ToolFailure

log = logging.getLogger(__name__)

LOG_TAIL_CHARACTERS = 1500


@dataclass
class LocalServer:
    command: str
    args: list[str]
    env: dict[str, str]

    advice = "Check `command`, `args` and `env`."

    def __str__(self) -> str:
        return f"the MCP server `{self.command}`"

    @asynccontextmanager
    async def connect(self, timeout: float) -> AsyncIterator[Client]:
        parameters = StdioServerParameters(command=self.command, args=self.args, env=self.env)
        # Servers log every request, which would bury the run's own output.
        with TemporaryFile("w+") as server_log:
            try:
                async with _entered(Client(stdio_client(parameters, server_log)), timeout) as client:
                    yield client
            except Exception as error:
                error.add_note(self._last_lines(server_log))
                raise

    def _last_lines(self, server_log: TextIO) -> str:
        """They are indented, as the toolbox keeps such lines from the model."""
        size = os.fstat(server_log.fileno()).st_size
        text = os.pread(server_log.fileno(), size, 0).decode(errors="replace")
        text = Secrets.in_environment_and(secret_values(self.env)).without_any(text)
        return "".join(f"\n  {line}" for line in text[-LOG_TAIL_CHARACTERS:].splitlines())


@dataclass
class HttpServer:
    url: str
    headers: dict[str, str]

    advice = "Check `url` and `headers`, and that the server is running."

    def __str__(self) -> str:
        return f"the MCP server at {hide_in_text(self.url)}"

    @asynccontextmanager
    async def connect(self, timeout: float) -> AsyncIterator[Client]:
        # `rollout.tool_timeout` limits a call, and any number of calls may wait at once.
        limits = httpx2.Limits(max_connections=None)
        async with httpx2.AsyncClient(headers=self.headers, timeout=None, limits=limits) as http:
            transport = streamable_http_client(self.url, http_client=http, keep_open_on_network_error=True)
            async with _entered(Client(transport), timeout) as client:
                yield client


@asynccontextmanager
async def _entered(client: Client, timeout: float) -> AsyncIterator[Client]:
    """The timeout is for the handshake only."""
    async with asyncio.timeout(timeout) as limit, client:
        limit.reschedule(None)
        yield client


class Connection:
    def __init__(self, server: LocalServer | HttpServer, connect_timeout: float) -> None:
        self._server = server
        self._connect_timeout = connect_timeout
        self._loop = EventLoop()
        self._link: _Link | None = None
        self._retrying = asyncio.Lock()

    def list_tools(self) -> list["ServerTool"]:
        return [ServerTool(self, tool) for tool in self._loop.run(self._list_tools())]

    async def call(self, name: str, arguments: dict[str, Any]) -> str | ToolFailure:
        """May be awaited on any event loop."""
        try:
            json.dumps(arguments, ensure_ascii=False).encode()
        except UnicodeError:  # Half of a surrogate pair would break the connection for all calls.
            return ToolFailure("The arguments are not valid Unicode.")
        try:
            result = await asyncio.wrap_future(self._loop.submit(self._call_or_retry(name, arguments)))
        except (ConnectionClosedError, ConnectionError):
            return ToolFailure("The connection to the tool's server was lost.")
        except MCPError as error:
            return ToolFailure(str(error))
        if result.is_error:
            return ToolFailure(_as_text(result))
        return _as_text(result)

    async def _list_tools(self) -> list[types.Tool]:
        client = await self._current_link().client()
        page = await client.list_tools()
        tools = list(page.tools)
        while page.next_cursor:
            page = await client.list_tools(cursor=page.next_cursor)
            tools += page.tools
        return tools

    async def _call_or_retry(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        try:
            return await self._call(name, arguments)
        except (ConnectionClosedError, SessionNotFoundError):
            # One at a time, so that a call which crashes the server does not fail the others again.
            async with self._retrying:
                return await self._call(name, arguments)

    async def _call(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        link = self._current_link()
        client = await link.client()
        try:
            return await client.call_tool(name, arguments)
        except SessionNotFoundError:
            link.give_up()
            raise
        except ConnectionClosedError:
            if isinstance(self._server, LocalServer):  # Over HTTP only this one request is lost.
                link.give_up()
            raise

    def _current_link(self) -> "_Link":
        if self._link is None or self._link.is_lost:
            self._link = _Link(self._server, self._connect_timeout)
        return self._link


class _Link:
    """One client. A task holds it open, since the library must be left by the task that entered it."""

    def __init__(self, server: LocalServer | HttpServer, connect_timeout: float) -> None:
        self._server = server
        self._connect_timeout = connect_timeout
        self._client: asyncio.Future[Client] = asyncio.Future()
        self._lost = asyncio.Event()
        self._holding = asyncio.create_task(self._hold())

    @property
    def is_lost(self) -> bool:
        return self._lost.is_set()

    async def client(self) -> Client:
        return await asyncio.shield(self._client)  # A call that times out must not cancel it for the others.

    def give_up(self) -> None:
        self._lost.set()

    async def _hold(self) -> None:
        try:
            async with self._server.connect(self._connect_timeout) as client:
                self._client.set_result(client)
                await self._lost.wait()
                raise ConnectionError("it has ended or has dropped the session")
        except Exception as error:
            self._lost.set()
            self._report(error)

    def _report(self, error: Exception) -> None:
        server_log = "".join(getattr(error, "__notes__", []))
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        cause = first_line(error.__cause__ or error)
        if isinstance(error, TimeoutError):
            cause = f"no answer within the `connect_timeout` of {self._connect_timeout:g} seconds"
        if self._client.done():
            log.warning(f"Connecting again to {self._server}: {cause}.{server_log}")
        else:
            message = f"cannot connect to {self._server}: {cause}. {self._server.advice}{server_log}"
            self._client.set_exception(ConnectionError(message))


class ServerTool:
    def __init__(self, connection: Connection, tool: types.Tool) -> None:
        self._connection = connection
        self.name = tool.name
        parameters = {"properties": {}, **tool.input_schema}  # Some chat templates fail without this key.
        described = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
        self.schema = {"type": "function", "function": described}

    async def __call__(self, /, **arguments: Any) -> str | ToolFailure:
        return await self._connection.call(self.name, arguments)


def _as_text(result: types.CallToolResult) -> str:
    if not result.content and result.structured_content is not None:
        return json.dumps(result.structured_content, ensure_ascii=False)
    return "\n".join(map(_block_as_text, result.content))


def _block_as_text(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent(text=text) | types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.ResourceLink(uri=uri):
            return str(uri)
    return f"[{block.type} left out]"
