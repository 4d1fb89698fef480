"""The side of a worker on which users' code runs. `python -m rlcli.workers.host` is a worker process.

A session is an object that is made in the worker and stays there, such as a reward with its state. Each request calls
a method of one session, and its reply carries its id, so replies may come in any order. A plain method runs on the
main thread and outside any event loop, where `signal.alarm` and `asyncio.run` both work. Coroutines run side by side.
"""

import asyncio
import faulthandler
import inspect
import os
import pickle
import selectors
import socket
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from rlcli.system.errors import UserError, user_traceback
from rlcli.system.streams import surviving_lost_output

OPEN, CANCEL = "<open>", "<cancel>"
CALL = "rlcli call"  # The name of a task that answers a request.
LENGTH_BYTES = 8


class CallFailed(Exception):
    """The user's code raised, crashed or hung. The message says how."""


class Request(NamedTuple):
    id: int
    session: int
    method: str
    argument: Any


def send(writer: asyncio.StreamWriter, message: object) -> None:
    data = pickle.dumps(message)
    writer.write(len(data).to_bytes(LENGTH_BYTES) + data)


async def receive(reader: asyncio.StreamReader) -> Any:
    length = int.from_bytes(await reader.readexactly(LENGTH_BYTES))
    return pickle.loads(await reader.readexactly(length))


def then(result: Any, finish: Callable[[Any], Any]) -> Any:
    """Apply `finish` to what a user's function gave, whether that function is plain or async."""

    async def later() -> Any:
        return finish(await result)

    return later() if inspect.iscoroutine(result) else finish(result)


@contextmanager
def _ending_forks() -> Iterator[None]:
    """If the user's code forks, the child ends where it would come back to ours, and so never answers a request."""
    parent, status = os.getpid(), 0
    try:
        yield
    except BaseException as error:
        status = 1
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            status = error.code or 0
        raise
    finally:
        if os.getpid() != parent:
            os._exit(status)


class _ParentsSelector(selectors.DefaultSelector):
    """An `await` also leads back to our code: to the event loop, where a child would take the parent's events."""

    def __init__(self) -> None:
        super().__init__()
        self._parent = os.getpid()

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if os.getpid() != self._parent:
            os._exit(0)
        return super().select(timeout)


def new_loop_for_users_code() -> asyncio.AbstractEventLoop:
    return asyncio.SelectorEventLoop(_ParentsSelector())


class Host:
    def __init__(self, sessions: dict[int, Any] | None = None) -> None:
        self._sessions = sessions or {}

    def handle(self, request: Request) -> Any:
        """The result, or a coroutine that gives it. A failure is returned, not raised."""
        try:
            with _ending_forks():
                if request.method == OPEN:
                    self._sessions[request.session] = request.argument()
                    return None
                result = getattr(self._sessions[request.session], request.method)(request.argument)
        except (Exception, SystemExit) as error:
            return _as_failure(error)
        return _awaited(result) if inspect.iscoroutine(result) else result


async def _awaited(result: Awaitable[Any]) -> Any:
    try:
        with _ending_forks():
            return await result
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        return _as_failure(error)


def _as_failure(error: BaseException) -> Exception:
    return UserError(*map(str, error.args)) if isinstance(error, UserError) else CallFailed(user_traceback(error))


def _disconnect(handle: int) -> None:
    """A forked child that kept the connection could read requests, and would hide its parent's death."""
    with socket.socket(socket.AF_UNIX) as unconnected:
        os.dup2(unconnected.fileno(), handle, inheritable=False)


def serve(connection: socket.socket, host: Host, loop: asyncio.AbstractEventLoop) -> None:
    os.register_at_fork(after_in_child=partial(_disconnect, connection.fileno()))
    running: dict[int, asyncio.Task[None]] = {}
    reader, writer = loop.run_until_complete(asyncio.open_connection(sock=connection))
    sys.path[:] = loop.run_until_complete(receive(reader)) or sys.path

    async def reply_later(request: Request, result: Awaitable[Any]) -> None:
        send(writer, (request.id, await result))
        del running[request.id]

    while True:
        request = loop.run_until_complete(receive(reader))  # Coroutines run while we wait here.
        if request.method == CANCEL:
            if task := running.get(request.argument):
                task.cancel()
            send(writer, (request.id, None))
        elif inspect.iscoroutine(result := host.handle(request)):
            running[request.id] = loop.create_task(reply_later(request, result), name=CALL)
        else:
            send(writer, (request.id, result))


if __name__ == "__main__":
    from rlcli.workers import host as this_module  # So that its exceptions are pickled under a name that others know.

    faulthandler.enable()
    os.set_inheritable(handle := int(sys.argv[1]), False)
    with surviving_lost_output(), suppress(EOFError, ConnectionError):  # The trainer has hung up.
        this_module.serve(socket.socket(fileno=handle), this_module.Host(), new_loop_for_users_code())
