"""Run tool calls in worker processes. Whatever goes wrong becomes text for the model.

A plain function has a process to itself for each call. Calls of async functions share processes, so any number of
them can wait at once. If a shared process dies or is blocked, its calls are made again, each alone, so that a call's
result never depends on which others ran beside it.
"""

import asyncio
import inspect
import json
import logging
import time
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

from rlcli.config.code_paths import is_function_path
from rlcli.config.specs import FunctionSpec, ToolsSpec
from rlcli.system.errors import Problems, UserError, first_line, user_traceback
from rlcli.system.event_loop import EventLoop
from rlcli.system.secrets import HIDDEN, Secrets, secret_values
from rlcli.system.text import shortened
from rlcli.workers.host import CallFailed, then
from rlcli.workers.importing import import_callable
from rlcli.workers.worker import CallTimedOut, Session, SessionLost, Worker, WorkerProcess

log = logging.getLogger(__name__)

NOTEWORTHY_WAIT_SECONDS = 5


class Tool(NamedTuple):
    name: str
    schema: dict[str, Any]
    is_async: bool


class ToolResult(NamedTuple):
    tool: str
    text: str
    is_error: bool = False

    @classmethod
    def error(cls, tool: str, cause: str) -> "ToolResult":
        return cls(tool, f"Error: {cause}", is_error=True)


class ToolFunction:
    """A tool as it lives in a worker."""

    def __init__(self, entry: FunctionSpec, max_output: int) -> None:
        self._entry = entry
        self._max_output = max_output
        self._function = import_callable(entry)
        try:
            if entry.kwargs is not None or "Callable" in str(inspect.signature(self._function).return_annotation):
                self._function = self._function(**entry.kwargs or {})
        except UserError as error:
            raise UserError(f"`{entry.key}`: {error}") from None
        except Exception as error:
            cause = f"`{entry.path}` failed. Check its `kwargs`.\n{user_traceback(error)}"
            raise UserError(f"`{entry.key}`: {cause}") from None

    def describe(self, _: None) -> Tool:
        from transformers.utils.chat_template_utils import get_json_schema  # Slow, and only needed once.

        try:
            schema = get_json_schema(self._function)
        except Exception as error:  # It has several exceptions, none of them public.
            raise UserError(
                f"`{self._entry.key}`: {first_line(error)}. A tool needs a type hint on each argument, and a "
                "docstring that describes each under `Args:`."
            ) from None
        return Tool(schema["function"]["name"], schema, inspect.iscoroutinefunction(self._function))

    def call(self, arguments: dict[str, Any]) -> Any:
        return then(self._function(**arguments), self._as_text)

    def _as_text(self, result: Any) -> str:
        if not isinstance(result, str):
            result = json.dumps(result, default=str, ensure_ascii=False, skipkeys=True)
        return _for_the_model(result, self._entry, self._max_output)


def _for_the_model(text: str, entry: FunctionSpec, limit: int) -> str:
    """A model can learn a key by heart, and its weights are a file too. This comes before the cut can split one."""
    text = Secrets.in_environment_and(secret_values(entry.kwargs or {})).without_keys(text)
    return shortened(text, limit, marker="[...]").encode(errors="replace").decode()


class _ToolWorker(Worker):
    def __init__(self, spec: ToolsSpec, is_quiet: bool = False) -> None:
        super().__init__(partial(WorkerProcess, is_quiet))
        self.sessions = [Session(self, partial(ToolFunction, entry, spec.max_tool_output)) for entry in spec.functions]


class Toolbox:
    def __init__(self, spec: ToolsSpec, tools: Sequence[Tool]) -> None:
        self._spec = spec
        self._names = [tool.name for tool in tools]
        self._may_share = [tool.is_async for tool in tools]
        self._workers = [_ToolWorker(spec) for _ in range(2 * spec.tool_workers)]  # Each starts when it is needed.
        self._shared = cycle(self._workers[spec.tool_workers :])
        self._idle: asyncio.LifoQueue[_ToolWorker] = asyncio.LifoQueue()
        for worker in self._workers[: spec.tool_workers]:
            self._idle.put_nowait(worker)
        self._has_noted_wait = False
        self._has_noted_key = False

    async def run(self, name: str, arguments: Any) -> ToolResult:
        """The name and the arguments are as the model wrote them."""
        result = await self._result(name, arguments)
        if HIDDEN in result.text and HIDDEN not in str(arguments) and not self._has_noted_key:
            self._has_noted_key = True
            log.warning(
                f"`{name}` returned a key from the environment or its `kwargs`, and the model reads `{HIDDEN}` in its "
                "place. Keep the key out of the result. If it is no secret, give it a name that does not say so."
            )
        return result

    async def _result(self, name: str, arguments: Any) -> ToolResult:
        if not isinstance(arguments, dict):
            return ToolResult.error(name, 'Write a call as {"name": ..., "arguments": {...}}.')
        if name not in self._names:
            return ToolResult.error(name, f"There is no such tool, only {', '.join(self._names)}.")
        index = self._names.index(name)
        try:
            return ToolResult(name, await self._call(index, arguments))
        except CallTimedOut:
            return ToolResult.error(name, f"The tool did not finish within {self._spec.tool_timeout:g} seconds.")
        except CallFailed as failure:
            # Only the exception is kept, as the frames above it would teach the model this machine's paths.
            lines = [line for line in str(failure).splitlines() if not line.startswith(("  ", "Traceback"))]
            cause = _for_the_model("\n".join(lines), self._spec.functions[index], self._spec.max_tool_output)
            return ToolResult.error(name, cause)

    async def close(self) -> None:
        await asyncio.gather(*(worker.close() for worker in self._workers))

    async def _call(self, index: int, arguments: dict[str, Any]) -> str:
        if self._may_share[index]:
            try:
                return await self._call_in(next(self._shared), index, arguments)
            except SessionLost:
                self._stop_sharing(index)
        worker = await self._idle_worker()
        try:
            return await self._call_in(worker, index, arguments)
        finally:
            self._idle.put_nowait(worker)

    async def _call_in(self, worker: _ToolWorker, index: int, arguments: dict[str, Any]) -> str:
        await worker.sessions[index].open()
        text: str = await worker.sessions[index].call("call", arguments, self._spec.tool_timeout)
        return text

    def _stop_sharing(self, index: int) -> None:
        if self._may_share[index]:
            self._may_share[index] = False
            log.warning(
                f"A process crashed or was blocked while it ran several calls of `{self._names[index]}`. They are "
                "made again, and each later call gets a process to itself."
            )

    async def _idle_worker(self) -> _ToolWorker:
        started = time.monotonic()
        worker = await self._idle.get()
        if (waited := time.monotonic() - started) > NOTEWORTHY_WAIT_SECONDS and not self._has_noted_wait:
            self._has_noted_wait = True
            log.info(
                f"A tool call waited {waited:.0f} s for a free process. Raise `rollout.tool_workers`, or write the "
                "tool with `async def`."
            )
        return worker


def describe_tools(spec: ToolsSpec, problems: Problems) -> list[Tool]:
    """The tools that load."""
    tools: dict[str, Tool] = {}
    worker = _ToolWorker(spec, is_quiet=True)

    async def describe(entry: FunctionSpec, session: Session) -> None:
        try:
            await session.open()
            tool = await session.call("describe")
        except CallFailed as failure:
            raise UserError(f"`{entry.key}`: cannot load `{entry.path}`. {failure}") from None
        if tools.setdefault(tool.name, tool) is not tool:
            raise UserError(f"`{entry.key}`: two tools are named `{tool.name}`. Rename one.")

    with closing(EventLoop()) as loop:
        try:
            for entry, session in zip(spec.functions, worker.sessions, strict=True):
                if is_function_path(entry.path):
                    problems.attempt(loop.run, describe(entry, session))
        finally:
            loop.run(worker.close())
    return list(tools.values())
