"""The OpenAI-compatible server for agents. It listens on loopback, and each episode has its own path and key.

It generates nothing itself. It hands each request to its episode's coroutine, and waits for that one's answer.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import count

from aiohttp import web
from pydantic import ValidationError

from rlcli.environments.chat_api import MODEL, Answer, ChatRequest, Question, Refusal, as_event_stream
from rlcli.environments.responses_api import ResponsesRequest, response_id
from rlcli.system.network import LOOPBACK, url
from rlcli.types import Message

MAX_REQUEST_BYTES = 2**24
BACKLOG = 4096


@dataclass(frozen=True)
class Waiting:
    question: Question
    answer: asyncio.Future[Answer | Refusal]  # It is cancelled if the agent hangs up.


@dataclass
class Line:
    """One episode's part of the server."""

    base_url: str
    api_key: str = field(default_factory=secrets.token_urlsafe, repr=False)
    requests: asyncio.Queue[Waiting | None] = field(default_factory=asyncio.Queue)
    responses: dict[str, list[Message]] = field(default_factory=dict)  # The conversation up to each, by its id.
    unanswered: set[asyncio.Future[Answer | Refusal]] = field(default_factory=set)

    async def ask(self, question: Question) -> Answer:
        future: asyncio.Future[Answer | Refusal] = asyncio.Future()
        self.unanswered.add(future)
        self.requests.put_nowait(Waiting(question, future))
        try:
            answer = await future
        finally:
            self.unanswered.remove(future)
        if isinstance(answer, Refusal):
            raise answer
        return answer


class Endpoint:
    def __init__(self) -> None:
        self._lines: dict[str, Line] = {}
        self._numbers = count()
        self._starting = asyncio.Lock()
        app = web.Application(client_max_size=MAX_REQUEST_BYTES, middlewares=[_errors_as_openai_gives_them])
        app.router.add_post("/{episode}/v1/chat/completions", self._chat)
        app.router.add_post("/{episode}/v1/responses", self._respond)
        app.router.add_get("/{episode}/v1/models", self._models)
        self._server = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)

    @asynccontextmanager
    async def line(self) -> AsyncIterator[Line]:
        async with self._starting:
            if not self._server.sites:
                await self._server.setup()
                await web.TCPSite(self._server, LOOPBACK, 0, backlog=BACKLOG).start()
        name = str(next(self._numbers))
        self._lines[name] = line = Line(f"{url(*self._server.addresses[0])}/{name}/v1")
        try:
            yield line
        finally:
            del self._lines[name]
            for future in line.unanswered:
                if not future.done():
                    future.set_result(_no_such_episode())

    async def close(self) -> None:
        await self._server.cleanup()

    async def _chat(self, request: web.Request) -> web.Response:
        line, body = await self._read(request)
        asked = ChatRequest.model_validate_json(body)
        return _reply(asked, await line.ask(asked.question()))

    async def _respond(self, request: web.Request) -> web.Response:
        line, body = await self._read(request)
        asked = ResponsesRequest.model_validate_json(body)
        answer = await line.ask(asked.question(line.responses))
        line.responses[response_id(answer)] = [*asked.history(line.responses), answer.message]
        return _reply(asked, answer)

    async def _models(self, request: web.Request) -> web.Response:
        self._line_of(request)
        model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "rlcli"}
        return web.json_response({"object": "list", "data": [model]})

    async def _read(self, request: web.Request) -> tuple[Line, bytes]:
        self._line_of(request)
        body = await request.read()
        return self._line_of(request), body  # The episode may have ended meanwhile.

    def _line_of(self, request: web.Request) -> Line:
        line, given = self._lines.get(request.match_info["episode"]), request.headers.get("Authorization", "")
        if not line or not given.isascii() or not secrets.compare_digest(given, f"Bearer {line.api_key}"):
            raise _no_such_episode()
        return line


def _no_such_episode() -> Refusal:
    message = "No running episode has this address and key. Use the `base_url` and `api_key` that this call was given."
    return Refusal(message, "invalid_api_key", status=401)


def _reply(asked: ChatRequest | ResponsesRequest, answer: Answer) -> web.Response:
    if asked.stream:
        return web.Response(text=as_event_stream(asked.events(answer)), content_type="text/event-stream")
    return web.json_response(asked.reply(answer))


@web.middleware
async def _errors_as_openai_gives_them(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    try:
        return await handler(request)
    except Refusal as own:
        refusal = own
    except ValidationError as error:
        first = error.errors()[0]
        refusal = Refusal(f"`{'.'.join(map(str, first['loc'])) or 'The body'}`: {first['msg']}.")
    except web.HTTPRequestEntityTooLarge:
        refusal = Refusal(f"A request may have at most {MAX_REQUEST_BYTES >> 20} MiB.", "request_too_large", 413)
    except web.HTTPException as error:
        served = "POST /chat/completions, POST /responses and GET /models"
        refusal = Refusal(f"This endpoint serves {served}, under the `base_url` as it is.", "unknown_url", error.status)
    body = {"message": str(refusal), "type": "invalid_request_error", "param": None, "code": refusal.code}
    return web.json_response({"error": body}, status=refusal.status)
