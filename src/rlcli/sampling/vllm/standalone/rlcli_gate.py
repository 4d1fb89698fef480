"""ASGI middleware for `vllm serve`. It runs in vLLM's environment, so it imports only the standard library.

It adds:
- A token, on every route but /health. vLLM's own --api-key leaves open the routes that replace the model.
- A lease, held for as long as one connection stays open, so that one run at a time uses the server and a killed
  run frees it at once. If that run was halfway through a weight update, the server exits to be started anew.
- Two routes that a weight sync needs: the checksums of every replica, and whether the server can see a file.
"""

import asyncio
import hmac
import json
import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

TOKEN_VARIABLE = "RLCLI_VLLM_TOKEN"
LEASE_ROUTE, CHECKSUMS_ROUTE, SIGHT_ROUTE = "/rlcli/lease", "/rlcli/checksums", "/rlcli/sees"
CHANGED_HEADER = "x-rlcli-weights-changed"
ROUTES_THAT_CHANGE_WEIGHTS = ("/collective_rpc", "/update_weights")
ROUTES_THAT_BEGIN_AN_UPDATE = ("/collective_rpc", "/init_weight_transfer_engine", "/start_weight_update")
ROUTES_THAT_END_AN_UPDATE = ("/collective_rpc", "/init_weight_transfer_engine", "/finish_weight_update")
RESTART_STATUS = 75
HEARTBEAT_SECONDS = 30

Event = dict[str, Any]
Receive = Callable[[], Awaitable[Event]]
Send = Callable[[Event], Awaitable[None]]


class Gate:
    def __init__(self, app: Callable[[Event, Receive, Send], Awaitable[None]]) -> None:
        self._app = app
        self._token = os.environ.get(TOKEN_VARIABLE, "")
        self._is_leased = False
        self._weights_changed = False
        self._is_updating = False

    async def __call__(self, scope: Event, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] == "/health":
            await self._app(scope, receive, send)
        elif not self._is_authorised(scope):
            await _refuse(scope, send, 401, f"This server needs the token in {TOKEN_VARIABLE}.")
        elif scope["path"] == CHECKSUMS_ROUTE:
            await _answer(send, 200, await _checksums(scope["app"].state, _query(scope).get("adapter")))
        elif scope["path"] == SIGHT_ROUTE:
            await _answer(send, 200, Path(_query(scope)["path"]).is_dir())
        elif scope["path"] != LEASE_ROUTE:
            await self._pass_on(scope, receive, send)
        elif self._is_leased:
            await _refuse(scope, send, 409, "Another run is using this server.")
        else:
            await self._hold_lease(receive, send)

    def _is_authorised(self, scope: Event) -> bool:
        given = dict(scope["headers"]).get(b"authorization", b"")
        return not self._token or hmac.compare_digest(given, f"Bearer {self._token}".encode())

    async def _pass_on(self, scope: Event, receive: Receive, send: Send) -> None:
        self._weights_changed |= scope["path"] in ROUTES_THAT_CHANGE_WEIGHTS
        self._is_updating |= self._is_leased and scope["path"] in ROUTES_THAT_BEGIN_AN_UPDATE

        async def noting_success(event: Event) -> None:
            if event.get("status") == 200 and scope["path"] in ROUTES_THAT_END_AN_UPDATE:
                self._is_updating = False
            await send(event)

        await self._app(scope, receive, noting_success)

    async def _hold_lease(self, receive: Receive, send: Send) -> None:
        self._is_leased = True
        try:
            headers = [(CHANGED_HEADER.encode(), json.dumps(self._weights_changed).encode())]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            hung_up = asyncio.ensure_future(_disconnect(receive))
            while not hung_up.done():
                # Writing is how TCP notices that a trainer's machine has gone.
                await send({"type": "http.response.body", "body": b".", "more_body": True})
                await asyncio.wait([hung_up], timeout=HEARTBEAT_SECONDS)
        finally:
            self._is_leased = False
        if self._is_updating:
            # The workers may be waiting in a broadcast that never comes, and no route can get them out.
            print("The run left in the middle of a weight update, so this server exits.", flush=True)
            os._exit(RESTART_STATUS)


async def _checksums(state: Any, adapter: str | None) -> list[Any]:
    """For each replica, what each of its workers holds. vLLM's /collective_rpc reports only the first replica."""
    number = None
    if adapter:
        request = state.openai_serving_models.lora_requests.get(adapter)
        number = request.lora_int_id if request else -1
    engines = state.engine_client.engine_core
    return list(await engines.call_utility_all_async("collective_rpc", "rlcli_checksums", None, (number,), None))


def _query(scope: Event) -> dict[str, str]:
    return dict(parse_qsl(scope["query_string"].decode()))


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _refuse(scope: Event, send: Send, status: int, reason: str) -> None:
    if scope["type"] == "websocket":
        await send({"type": "websocket.close"})
    else:
        await _answer(send, status, {"error": reason})


async def _answer(send: Send, status: int, content: object) -> None:
    await send({"type": "http.response.start", "status": status, "headers": [(b"content-type", b"application/json")]})
    await send({"type": "http.response.body", "body": json.dumps(content).encode()})
