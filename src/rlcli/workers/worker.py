"""The trainer's side of a worker. Its methods run on the event loop. `host.py` explains requests and sessions."""

import asyncio
import copy
import inspect
import io
import signal
import socket
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Sequence
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from functools import partial
from itertools import count
from typing import Any

from rlcli.system.errors import UserError
from rlcli.system.event_loop import LASTING, EventLoop
from rlcli.system.watchdog import WatchedProcess, helper_environment
from rlcli.workers.host import CANCEL, OPEN, CallFailed, Host, Request, new_loop_for_users_code, receive, send

IMPORT_SECONDS = 600
EXIT_SECONDS = 2  # For the user's files to be flushed.
CANCEL_SECONDS = 2

_ids = count()


class CallTimedOut(CallFailed):
    """The call took longer than it was given."""


class SessionLost(CallFailed):
    """The process ended while it served several calls, so this one may not be at fault."""


class RemoteProcess(ABC):
    """A process that runs `host.serve` at the other end of a socket."""

    def __init__(self, ours: socket.socket, import_path: list[str] | None) -> None:
        self._import_path = import_path
        self.is_alive = True
        self._socket = ours
        self._replies: dict[int, asyncio.Future[Any]] = {}
        self._writer: asyncio.Future[asyncio.StreamWriter] = asyncio.Future()
        self._reading = asyncio.create_task(self._read_replies(), name=LASTING)

    async def ask(self, request: Request, timeout: float | None) -> Any:
        if reply := await self._reply_within(request, timeout):
            return reply.result()
        cause = f"It did not finish within {timeout:g} s"
        # The other calls in this process can go on, unless this one blocks it.
        if is_shared := bool(self._replies):
            reply = await self._reply_within(Request(next(_ids), 0, CANCEL, request.id), CANCEL_SECONDS)
            if reply:
                return reply.result() or CallTimedOut(f"{cause}.")
        await self._end(patience=0)
        self._fail_all(SessionLost("Another call blocked its process."))
        return (SessionLost if is_shared else CallTimedOut)(f"{cause}, so its process was ended.")

    async def close(self) -> None:
        await self._end(EXIT_SECONDS)

    async def _reply_within(self, request: Request, timeout: float | None) -> asyncio.Future[Any] | None:
        self._replies[request.id] = reply = asyncio.Future[Any]()
        try:
            send(await asyncio.shield(self._writer), request)
            await asyncio.wait([reply], timeout=timeout)
        finally:
            del self._replies[request.id]
        return reply if reply.done() else None

    async def _read_replies(self) -> None:
        reader, writer = await asyncio.open_connection(sock=self._socket)
        send(writer, self._import_path)
        self._writer.set_result(writer)
        try:
            with suppress(EOFError, OSError):
                while True:
                    request_id, result = await receive(reader)
                    if request_id in self._replies:
                        self._replies[request_id].set_result(result)
        finally:
            writer.close()
        if self.is_alive:
            failure = SessionLost if len(self._replies) > 1 else CallFailed
            status = await self._end(EXIT_SECONDS)
            self._fail_all(failure(f"Its process {_ending(status)}."))

    async def _end(self, patience: float) -> int | None:
        self.is_alive = False
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        return await self._stop(patience)

    @abstractmethod
    async def _stop(self, patience: float) -> int | None:
        """End the process unless it does so itself within `patience`. Returns its status, as a shell reports it."""

    def _fail_all(self, failure: CallFailed) -> None:
        for reply in self._replies.values():
            if not reply.done():
                reply.set_result(failure)


class WorkerProcess(RemoteProcess):
    def __init__(self, is_quiet: bool, handles: Sequence[int] = ()) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-uP", "-m", "rlcli.workers.host", str(theirs.fileno())]
            output = subprocess.DEVNULL if is_quiet else None
            self._process = WatchedProcess(command, helper_environment(), output, [theirs.fileno(), *handles])
        super().__init__(ours, sys.path)

    async def _stop(self, patience: float) -> int | None:
        await asyncio.to_thread(self._process.stop, patience)
        return self._process.exit_code


def _ending(status: int | None) -> str:
    with suppress(ValueError):
        return f"was ended by {signal.Signals((status or 0) - 128).name}"
    return f"exited with status {status}"


class TrainersProcess:
    """Runs users' code on the trainer's own main thread, where it has no timeout."""

    is_alive = True

    def __init__(self, loop: EventLoop, is_quiet: bool) -> None:
        self._loop = loop
        self._is_quiet = is_quiet
        self._host = Host()
        self._own_loop = new_loop_for_users_code()  # One for the whole run, as users' HTTP clients bind to it.

    async def ask(self, request: Request, timeout: float | None) -> Any:
        if request.method != OPEN:  # A function that edits its arguments must change no episode.
            request = copy.deepcopy(request)
        return await self._loop.on_main_thread(partial(self._handle, request))

    async def close(self) -> None:
        self._own_loop.close()

    def _handle(self, request: Request) -> Any:
        with ExitStack() as stack:
            if self._is_quiet:
                stack.enter_context(redirect_stdout(io.StringIO()))
                stack.enter_context(redirect_stderr(io.StringIO()))
            result = self._host.handle(request)
            return self._finish(result) if inspect.iscoroutine(result) else result

    def _finish(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        with suppress(RuntimeError):
            asyncio.get_running_loop()
            return self._loop.run(coroutine)  # A notebook's own loop has the main thread.
        return self._own_loop.run_until_complete(coroutine)


Process = WorkerProcess | TrainersProcess


class Worker:
    """A place for sessions. Its process starts when it is first needed, and again after it has hung or died."""

    def __init__(self, start: Callable[[], Process]) -> None:
        self._start = start
        self._process: Process | None = None

    def process(self) -> Process:
        if self._process is None or not self._process.is_alive:
            self._process = self._start()
        return self._process

    async def close(self) -> None:
        if self._process:
            await self._process.close()


class Session:
    """An object that `make` builds in a worker's process, and that all calls then reach in that process."""

    def __init__(self, worker: Worker, make: Callable[[], object]) -> None:
        self._worker = worker
        self._make = make
        self._id = next(_ids)
        self._process: Process | None = None
        self._opening = asyncio.Lock()

    @property
    def is_open(self) -> bool:
        return self._process is not None and self._process.is_alive

    async def open(self, timeout: float | None = IMPORT_SECONDS) -> None:
        """Build the object, unless it is still there."""
        async with self._opening:
            if not self.is_open:
                process = self._worker.process()
                await self._ask(process, OPEN, self._make, timeout)
                self._process = process

    async def call(self, method: str, argument: object = None, timeout: float | None = IMPORT_SECONDS) -> Any:
        if not (self._process and self.is_open):
            raise SessionLost("Its process has ended.")
        return await self._ask(self._process, method, argument, timeout)

    async def _ask(self, process: Process, method: str, argument: object, timeout: float | None) -> Any:
        result = await process.ask(Request(next(_ids), self._id, method, argument), timeout)
        if isinstance(result, UserError | CallFailed):
            raise result
        return result
