"""Servers on the real `openenv` and `mcp` libraries. Run as a script, this is the MCP server on stdio."""

import asyncio
import os
import socket
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import uvicorn

TOKEN = "sk-0123456789"


@contextmanager
def serving(app, port=0):
    """Yields the URL. The socket listens from the start, so a client that comes early waits."""
    with socket.create_server(("127.0.0.1", port)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def nobody_listening():
    """The URL of a port that is ours and refuses connections."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


def behind_token(app):
    async def guarded(scope, receive, send):
        if scope["type"] == "lifespan" or (b"authorization", f"Bearer {TOKEN}".encode()) in scope["headers"]:
            await app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 401})
            await send({"type": "http.response.body"})

    return guarded


def guessing_app(max_sessions=4, shows_turns=False):
    from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
    from pydantic import field_validator

    class Guess(Action):
        number: int
        player: str
        notes: list[str] | None = None

        @field_validator("number")
        @classmethod
        def is_not_unlucky(cls, number):
            if number == 13:
                raise ValueError("unlucky")
            return number

    class Hint(Observation):
        hint: str

    class CountedHint(Hint):
        turns: int

    class Guessing(Environment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        state = State()

        def reset(self, seed=None, top=10):
            self.secret, self.turns = seed % top, 0
            return self.observe(f"Guess below {top}.")

        def step(self, action):
            if action.number < 0:
                raise ValueError("Negative numbers are illegal.")
            self.turns += 1
            if action.number == self.secret:
                return self.observe(f"Right, {action.player}.", reward=True, done=True)
            return self.observe("Wrong.", reward=-0.25)

        def observe(self, hint, **fields):
            fields["metadata"] = {"secret": self.secret}
            if shows_turns:
                return CountedHint(hint=hint, turns=self.turns, **fields)
            return Hint(hint=hint, **fields)

    return create_fastapi_app(Guessing, Guess, Hint, max_concurrent_envs=max_sessions)


def mcp_server():
    from mcp import types
    from mcp.server import MCPServer
    from mcp.server.mcpserver.exceptions import ToolError

    class OneToolAPage(MCPServer):
        async def _handle_list_tools(self, context, params):
            tools = await self.list_tools()
            index = int(getattr(params, "cursor", None) or 0)
            cursor = str(index + 1) if index + 1 < len(tools) else None
            return types.ListToolsResult(tools=[tools[index]], next_cursor=cursor)

    server = OneToolAPage("toy")
    meeting = asyncio.Barrier(3)

    @server.tool()
    def multiply(a: int, b: int) -> int:
        """Multiply two numbers."""
        return a * b

    @server.tool()
    async def meet() -> str:
        """Wait until three calls are here."""
        await meeting.wait()
        return "met"

    @server.tool(structured_output=False)
    def misbehave(how: str):
        """Fail."""
        if how == "crash":
            os._exit(3)
        if how == "leak":
            return os.environ["SHOP_API_KEY"]
        if how == "draw":
            return ["Look:", types.ImageContent(data="AAAA", mime_type="image/png")]
        raise ToolError("Out of stock.")

    return server


if __name__ == "__main__":
    with Path(sys.argv[1]).open("a") as process_ids:
        print(os.getpid(), file=process_ids)
    mcp_server().run()
    threading.Event().wait()  # Like a server that takes no notice when its client has gone.
