"""The tools of a Model Context Protocol (MCP) server."""

from collections.abc import Callable
from typing import Any

from rlcli.system.errors import UserError, did_you_mean
from rlcli.system.extras import needing_extra


def mcp(
    command: str | None = None,
    args: list[str] | None = None,
    env: dict[str, str] | None = None,
    url: str | None = None,
    headers: dict[str, str] | None = None,
    tools: list[str] | None = None,
    connect_timeout: float = 60,
) -> list[Callable[..., Any]]:
    """Start a server with `command`, or reach one at `url`. `tools` chooses some of its tools by name."""
    with needing_extra("mcp"):
        from rlcli.tools.mcp_connection import Connection, HttpServer, LocalServer

    for key, words in {"args": args, "tools": tools}.items():
        if not isinstance(words, list | None):
            raise UserError(f"`{key}` is not a list. Write it as `{key}: [first, second]`.")
    server: LocalServer | HttpServer
    if command and not (url or headers):
        server = LocalServer(command, list(map(str, args or [])), _as_texts(env, "env"))
    elif url and not (command or args or env):
        server = HttpServer(url, _as_texts(headers, "headers"))
    else:
        raise UserError("in `kwargs`, give either `command` (with `args` and `env`) or `url` (with `headers`).")

    offered = {tool.name: tool for tool in Connection(server, connect_timeout).list_tools()}
    if not offered:
        raise UserError(f"{server} has no tools. Choose another server.")
    for name in tools or []:
        if name not in offered:
            advice = did_you_mean(str(name), offered)
            raise UserError(f"{server} has no tool `{name}`.{advice} It has: {', '.join(offered)}.")
    return [offered[name] for name in tools or offered]


def _as_texts(values: dict[str, str] | None, key: str) -> dict[str, str]:
    if not isinstance(values, dict | None):
        raise UserError(f"`{key}` is not a mapping. Write it as `{key}: {{NAME: value}}`.")
    return {name: str(value) for name, value in (values or {}).items()}
