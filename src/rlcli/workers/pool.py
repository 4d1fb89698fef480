"""Processes that are each lent to one user at a time. They are forks of one worker, as `forking.py` explains."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from itertools import count
from typing import Any

from rlcli.system.errors import UserError
from rlcli.system.event_loop import LASTING
from rlcli.system.network import allow_many_open_files
from rlcli.workers.forking import SESSION, Forkable, Forker
from rlcli.workers.host import CallFailed, Request
from rlcli.workers.worker import RemoteProcess, Session, Worker, WorkerProcess

MOST_USES = 100  # Then a process is replaced, so that what the user's code leaks does not pile up.


class Fork(RemoteProcess):
    def __init__(self, ours: socket.socket, pid: int, parent: Session) -> None:
        super().__init__(ours, import_path=None)
        self.uses = 0
        self.is_busy = False  # A call was begun, and has had no reply.
        self._pid = pid
        self._parent = parent
        self._ids = count()
        self._stopping: asyncio.Task[Any] | None = None

    async def call(self, method: str, argument: object, timeout: float | None) -> Any:
        if not self.is_alive:
            raise CallFailed("Its process has ended.")
        self.is_busy = True
        result = await self.ask(Request(next(self._ids), SESSION, method, argument), timeout)
        self.is_busy = False
        if isinstance(result, UserError | CallFailed):
            raise result
        return result

    async def _stop(self, patience: float) -> int | None:
        if self._stopping is None:
            self._stopping = asyncio.create_task(self._parent.call("stop", (self._pid, patience)), name=LASTING)
        await asyncio.wait([self._stopping])
        if self._stopping.cancelled() or self._stopping.exception():  # It then ends with its parent.
            return None
        return int(self._stopping.result())


class _Parent:
    def __init__(self, make: Callable[[], Forkable], is_quiet: bool) -> None:
        self._sockets, theirs = socket.socketpair()
        with theirs:
            self.process = process = WorkerProcess(is_quiet, [theirs.fileno()])
            self._session = Session(Worker(lambda: process), partial(Forker, make, theirs.fileno()))

    async def fork(self) -> Fork:
        await self._session.open()
        ours, theirs = socket.socketpair()
        try:
            with theirs:
                socket.send_fds(self._sockets, [b"."], [theirs.fileno()])
            return Fork(ours, await self._session.call("fork"), self._session)
        except BaseException:
            ours.close()
            raise

    async def close(self) -> None:
        self._sockets.close()
        await self.process.close()


class Pool:
    def __init__(
        self, make: Callable[[], Forkable], timeout: float, report: Callable[[Exception], None], is_quiet: bool = False
    ) -> None:
        """`timeout` is for a session's `end`, and `report` is told if that fails."""
        allow_many_open_files()
        self._new_parent = partial(_Parent, make, is_quiet)
        self._timeout = timeout
        self._report = report
        self._parent: _Parent | None = None
        self._forking = asyncio.Lock()
        self._idle: list[Fork] = []

    @asynccontextmanager
    async def borrowed(self) -> AsyncIterator[Fork]:
        fork = await self._take()
        try:
            yield fork
        finally:
            await self._take_back(fork)

    async def close(self) -> None:
        await asyncio.gather(*(fork.close() for fork in self._idle))
        if self._parent:
            await self._parent.close()

    async def _take(self) -> Fork:
        while self._idle:
            if (fork := self._idle.pop()).is_alive:
                return fork
        async with self._forking:
            if self._parent and not self._parent.process.is_alive:
                await self._parent.close()
                self._parent = None
            self._parent = self._parent or self._new_parent()
            try:
                return await self._parent.fork()
            except OSError as error:
                raise CallFailed(f"It got no process: {error}. Lower `rollout.max_concurrent_episodes`.") from None

    async def _take_back(self, fork: Fork) -> None:
        fork.uses += 1
        if fork.is_alive and not fork.is_busy:
            try:
                await fork.call("end", None, self._timeout)
            except (CallFailed, UserError) as failure:
                self._report(failure)
                fork.uses = MOST_USES
        if fork.is_alive and not fork.is_busy and fork.uses < MOST_USES:
            self._idle.append(fork)
        else:
            await fork.close()
