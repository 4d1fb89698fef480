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
from collections.abc import Callable, Sequence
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
from rlcli.tools.failure import ToolFailure
from rlcli.workers.host import CallFailed, then
from rlcli.workers.importing import import_callable, with_variables
from rlcli.workers.worker import CallTimedOut, Session, SessionLost, Worker, WorkerProcess

log = logging.getLogger(__name__)

NOTEWORTHY_WAIT_SECONDS = 5


class Tool(NamedTuple):
    name: str
    schema: dict[str, Any]
    is_async: bool
    entry_index: int  # In `rollout.tools`, where one entry may give several tools.


class ToolResult(NamedTuple):
    tool: str
    text: str
    is_error: bool = False

    @classmethod
    def error(cls, tool: str, cause: str) -> "ToolResult":
        return cls(tool, f"Error: {cause}", is_error=True)


class ToolFunction:
    """An entry of `rollout.tools` as it lives in a worker: one tool, or the list that a factory returned."""

    def __init__(self, entry: FunctionSpec, max_output: int) -> None:
        self._entry = entry
        self._max_output = max_output
        self._function = import_callable(entry)
        try:
            if entry.kwargs is not None or "Callable" in str(inspect.signature(self._function).return_annotation):
                self._function = self._function(**with_variables(entry) or {})
        except UserError as error:
            raise UserError(f"`{entry.key}`: {error}") from None
        except ConnectionError:
            raise  # A server that is away while a worker starts costs one call, and not the run.
        except Exception as error:
            cause = f"`{entry.path}` failed. Check its `kwargs`.\n{user_traceback(error)}"
            raise UserError(f"`{entry.key}`: {cause}") from None

    @property
    def _functions(self) -> Sequence[Callable[..., Any]]:
        if isinstance(self._function, list | tuple):
            return self._function
        return [self._function]

    def describe(self, entry_index: int) -> list[Tool]:
        if not self._functions:
            raise UserError(f"`{self._entry.key}`: `{self._entry.path}` returned no tools. Check its `kwargs`.")
        return [
            Tool(_name_of(function), self._schema_of(function), _is_async(function), entry_index)
            for function in self._functions
        ]

    def call(self, request: tuple[str, dict[str, Any]]) -> Any:
        # By name, as a server may list its tools in another order for each worker.
        name, arguments = request
        for function in self._functions:
            if _name_of(function) == name:
                return then(function(**arguments), partial(self._as_result, name))
        return ToolResult.error(name, "This tool is no longer offered.")

    def _schema_of(self, function: Callable[..., Any]) -> dict[str, Any]:
        if schema := _own_schema(function):
            if not _name_of(function):
                raise UserError(
                    f"`{self._entry.key}`: a tool's `schema` does not name it. Write the schema as "
                    '{"type": "function", "function": {"name": ..., "description": ..., "parameters": ...}}.'
                )
            return schema

        from transformers.utils.chat_template_utils import get_json_schema  # Slow, and only needed once.

        try:
            return get_json_schema(function)
        except Exception as error:  # It has several exceptions, none of them public.
            raise UserError(
                f"`{self._entry.key}`: {first_line(error)}. A tool needs a type hint on each argument, and a "
                "docstring that describes each under `Args:`."
            ) from None

    def _as_result(self, name: str, result: Any) -> ToolResult:
        if isinstance(result, ToolFailure):
            return ToolResult.error(name, _for_the_model(result.cause, self._entry, self._max_output))
        if not isinstance(result, str):
            result = json.dumps(result, default=str, ensure_ascii=False, skipkeys=True)
        return ToolResult(name, _for_the_model(result, self._entry, self._max_output))


def _own_schema(function: Callable[..., Any]) -> dict[str, Any] | None:
    schema = getattr(function, "schema", None)
    return schema if isinstance(schema, dict) else None


def _name_of(function: Callable[..., Any]) -> str:
    if schema := _own_schema(function):
        return str(schema.get("function", {}).get("name", ""))
    return str(getattr(function, "__name__", ""))


def _is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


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
        self._entry_indices = [tool.entry_index for tool in tools]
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
            return await self._call(index, arguments)
        except CallTimedOut:
            return ToolResult.error(name, f"The tool did not finish within {self._spec.tool_timeout:g} seconds.")
        except CallFailed as failure:
            # Only the exception is kept, as the frames above it would teach the model this machine's paths.
            lines = [line for line in str(failure).splitlines() if not line.startswith(("  ", "Traceback"))]
            entry = self._spec.functions[self._entry_indices[index]]
            cause = _for_the_model("\n".join(lines), entry, self._spec.max_tool_output)
            return ToolResult.error(name, cause)

    async def close(self) -> None:
        await asyncio.gather(*(worker.close() for worker in self._workers))

    async def _call(self, index: int, arguments: dict[str, Any]) -> ToolResult:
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

    async def _call_in(self, worker: _ToolWorker, index: int, arguments: dict[str, Any]) -> ToolResult:
        session = worker.sessions[self._entry_indices[index]]
        await session.open()
        result: ToolResult = await session.call("call", (self._names[index], arguments), self._spec.tool_timeout)
        return result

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

    async def describe(index: int, entry: FunctionSpec) -> None:
        session = worker.sessions[index]
        try:
            await session.open()
            described = await session.call("describe", index)
        except CallFailed as failure:
            raise UserError(f"`{entry.key}`: cannot load `{entry.path}`. {failure}") from None
        for tool in described:
            if tools.setdefault(tool.name, tool) is not tool:
                raise UserError(f"`{entry.key}`: two tools are named `{tool.name}`. Rename one, or leave one out.")

    with closing(EventLoop()) as loop:
        try:
            for index, entry in enumerate(spec.functions):
                if is_function_path(entry.path):
                    problems.attempt(loop.run, describe(index, entry))
        finally:
            loop.run(worker.close())
    return list(tools.values())
