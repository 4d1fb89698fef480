"""Run tool calls in worker processes. Whatever goes wrong becomes text for the model."""

import queue
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple

from rlcli.config.code_paths import is_function_path
from rlcli.config.schema import Config
from rlcli.system.errors import Problems, UserError
from rlcli.system.secrets import hide_in_text
from rlcli.tools.host import ToolHost, shortened
from rlcli.workers.calling import CallFailed, CallTimedOut
from rlcli.workers.remote import Remote

Schema = dict[str, Any]


class Result(NamedTuple):
    tool: str
    text: str
    is_error: bool = False

    @classmethod
    def error(cls, tool: str, cause: str) -> "Result":
        return cls(tool, f"Error: {cause}", is_error=True)


class Toolbox:
    def __init__(self, schemas: Sequence[Schema], workers: Sequence[Remote], config: Config) -> None:
        self._names = [schema["function"]["name"] for schema in schemas]
        self._settings = config.rollout
        self._idle: queue.LifoQueue[Remote] = queue.LifoQueue()
        for worker in workers:
            self._idle.put(worker)

    def run(self, calls: Sequence[dict[str, Any]]) -> list[Result]:
        """Each call has a `name` and `arguments`, as the model wrote them."""
        with ThreadPool(self._settings.tool_workers) as threads:
            return threads.map(self._run, calls, chunksize=1)

    def _run(self, call: dict[str, Any]) -> Result:
        name, arguments = call["name"], call["arguments"]
        if not isinstance(arguments, dict):
            return Result.error(name, 'Write a call as {"name": ..., "arguments": {...}}.')
        if name not in self._names:
            return Result.error(name, f"There is no such tool, only {', '.join(self._names)}.")
        worker, index = self._idle.get(), self._names.index(name)
        try:
            worker.load(index)
            return Result(name, hide_in_text(worker.call((index, arguments), self._settings.tool_timeout)))
        except CallTimedOut:
            return Result.error(name, f"The tool did not finish within {self._settings.tool_timeout:g} seconds.")
        except CallFailed as failure:
            # The exception alone: the frames above it would teach the model this machine's paths.
            lines = [line for line in str(failure).splitlines() if not line.startswith(("  ", "Traceback"))]
            return Result.error(name, shortened(hide_in_text("\n".join(lines)), self._settings.max_tool_output))
        finally:
            self._idle.put(worker)


def describe_tools(config: Config, problems: Problems) -> list[Schema]:
    """The schemas of the tools that load."""
    schemas: dict[str, Schema] = {}
    with closing(Remote(partial(ToolHost, config, describes=True), is_quiet=True)) as worker:
        for index, entry in enumerate(config.rollout.tools):
            try:
                if is_function_path(entry.path):
                    schema = worker.load(index)
                    if schemas.setdefault(name := schema["function"]["name"], schema) is not schema:
                        problems.add(f"`rollout.tools[{index}]`: two tools are named `{name}`. Rename one.")
            except CallFailed as failure:
                problems.add(f"`rollout.tools[{index}]`: cannot load `{entry.path}`. {failure}")
            except UserError as error:
                problems.add(*error.args)
    return list(schemas.values())


@contextmanager
def open_toolbox(config: Config, schemas: Sequence[Schema]) -> Iterator[Toolbox]:
    with ExitStack() as stack:
        make_host = partial(ToolHost, config, describes=False)
        workers = [
            stack.enter_context(closing(Remote(make_host, is_quiet=False))) for _ in range(config.rollout.tool_workers)
        ]
        yield Toolbox(schemas, workers, config)
