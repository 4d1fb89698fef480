"""Gives a real server the faults that the file named in SABOTAGE lists."""

import asyncio
import os
import shutil
from pathlib import Path

from asgi import answer, read_json, with_body


class Saboteur:
    def __init__(self, app):
        self._app = app
        self._orders = Path(os.environ["SABOTAGE"])
        self._last_adapter = self._orders.with_name("last-adapter")

    async def __call__(self, scope, receive, send):
        faults, route = self._orders.read_text().split(), scope.get("path")
        if route == "/rlcli/checksums" and "no-checksums" in faults:
            await answer(send, 404)
        elif route == "/v1/load_lora_adapter":
            await self._app(scope, with_body(self._adapter_to_load(await read_json(receive), faults), receive), send)
        elif route == "/v1/completions" and "samples-from-base" in faults:
            base = scope["app"].state.openai_serving_models.base_model_paths[0].name
            await self._app(scope, with_body(await read_json(receive) | {"model": base}, receive), send)
        elif route != "/collective_rpc":
            await self._app(scope, receive, send)
        elif "ignores-updates" in faults:
            await answer(send, 200)
        elif "updates-one-replica" in faults:
            request, engines = await read_json(receive), scope["app"].state.engine_client.engine_core
            call = request["method"], None, (), request["kwargs"]
            await engines._call_utility_async("collective_rpc", *call, engine=engines.core_engines[0])
            await answer(send, 200)
        elif "hangs" in faults:
            await self._app(scope, asyncio.Event().wait, send)
        else:
            await self._app(scope, receive, send)

    def _adapter_to_load(self, request, faults):
        if "ignores-updates" not in faults:
            shutil.copytree(request["lora_path"], self._last_adapter, dirs_exist_ok=True)
            return request
        return request | {"lora_path": str(self._last_adapter)}
